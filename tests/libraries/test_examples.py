"""Each program of examples/, at a small size."""

import pytest
from ranks import run_ranks
from support import assert_like_cpu, needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore")


def test_digits(strict):
    import digits

    assert digits.train("singa").accuracy >= 0.97


def test_fine_tune_bert():
    import fine_tune_bert

    assert fine_tune_bert.fine_tune("sentence-transformers/all-MiniLM-L6-v2", steps=30, rate=2e-4) > 0.7


def test_fine_tune_onnx(tmp_path):
    import fine_tune_onnx

    before, after = fine_tune_onnx.fine_tune(fine_tune_onnx.export_resnet(tmp_path), steps=60)
    assert before < 0.3 and after > 0.8


def test_generate_text():
    from generate_text import continuation

    assert_like_cpu(lambda device: continuation("To learn a language,", "distilbert/distilgpt2", device, sample=False))


def test_chat(tmp_path):
    import transformers
    from chat import Chat

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def converse(device):
        chat = Chat(str(tmp_path), device)
        return [chat.reply(text, most_tokens=6) for text in ("Hello.", "Go on.")]

    assert all(converse("singa"))
    assert_like_cpu(converse)


def test_bilstm():
    import bilstm

    assert bilstm.train(steps=100) > 0.7


@needs_torchscript  # for PyTorch Geometric's import
def test_graph_network():
    import graph_network

    assert graph_network.train("singa") == pytest.approx(graph_network.train("cpu"))
    assert graph_network.train("singa") > 0.7


def test_boltzmann_machine():
    import boltzmann_machine

    before, after = boltzmann_machine.train(epochs=10)
    assert before > 0.4 and after < 0.1


def data_parallel_rank(_rank):
    import data_parallel

    return data_parallel.train(epochs=5)


@pytest.mark.parametrize(
    ("mode", "most"), {"fp32": 1, "fp16": 0.51, "bf16": 0.51, "topk": 0.35, "threshold": 0.6, "partial": 0.13}.items()
)
def test_data_parallel(mode, most):
    (accuracy, sent), (other, _) = run_ranks(data_parallel_rank, 2, mode=mode)
    assert accuracy == other > 0.85
    assert sent <= most
