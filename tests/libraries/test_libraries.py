"""Other people's libraries, and PyTorch's less usual features, with the device's name as the only change."""

import copy

import numpy
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from support import assert_like_cpu, assert_same, needs_torchscript, output_of, randn, train
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(scope="module")
def gpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(["The best way to learn is", "Once"], return_tensors="pt", padding=True)

    def generate(device, **options):
        return model.to(device).generate(**copy.deepcopy(prompts).to(device), max_new_tokens=8, **options)

    return generate


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static"}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}],
)
def test_generate(gpt2, options):
    assert_like_cpu(lambda device: gpt2(device, do_sample=False, **options))


def test_sampling_follows_the_seed(gpt2):
    def sample(seed):
        torch.manual_seed(seed)
        return gpt2("singa", do_sample=True, top_k=40, top_p=0.9, temperature=0.8).tolist()

    assert sample(1) == sample(1) != sample(2)


EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
}


@pytest.mark.parametrize("name", EXPERTS)
def test_mixtures_of_experts_train_and_generate(name):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(name, **sizes, **heads, **EXPERTS[name])
    original, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(3, 50, (2, 9))

    def loss(model, ids):
        return model(ids, labels=ids, output_router_logits=True).loss

    assert_like_cpu(lambda device: train(original, [(ids,)] * 2, loss, device))
    assert_like_cpu(lambda device: original.eval().to(device).generate(ids.to(device), max_new_tokens=4))


def test_pipeline():
    assert_like_cpu(lambda device: transformers.pipeline(model=SENTIMENT, device=device)(["A delight.", "Dull."]))


def test_loading_straight_onto_the_device():
    def program(device):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT, device_map=device)
        assert model.device.type == device
        return model(torch.tensor([[101, 1037, 12208, 102]], device=device)).logits

    assert_like_cpu(program, atol=1e-4)


@pytest.mark.parametrize(
    "libraries", ["torch_singa, safetensors.torch, kernels", "kernels, safetensors.torch, torch_singa"]
)
def test_closed_lists_of_devices_open_in_either_order(libraries, tmp_path):
    pytest.importorskip("kernels")
    script = f"""
        import torch, {libraries}
        safetensors.torch.save_file({{"x": torch.ones(2)}}, "saved")
        kernels.kernelize(torch.nn.ReLU(), device="singa", mode=kernels.Mode.TRAINING)
        print(safetensors.torch.load_file("saved", device="singa")["x"].device)
    """
    assert output_of(script, cwd=tmp_path) == "singa:0"


def test_a_users_module_may_have_a_librarys_name(tmp_path):
    (tmp_path / "kernels.py").write_text("kernelize = 3")
    assert output_of("import torch_singa, kernels; print(kernels.kernelize)", cwd=tmp_path) == "3"


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x.clone())
        context.mark_dirty(x.round_())
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0].abs() < 1)


@torch.library.custom_op("singa_tests::sine", mutates_args=(), device_types="cpu")
def numpy_sine(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(numpy.sin(x.numpy()))


@torch.library.custom_op("singa_tests::add_square_", mutates_args=("total",))
def add_square_(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x * x)


numpy_sine.register_autograd(
    lambda context, gradient: gradient * context.x.cos(),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


def test_custom_functions_ops_and_hooks():
    def program(device):
        layer, seen, total = nn.Linear(4, 3).to(device), [], torch.ones(5, 3, device=device)
        layer.register_full_backward_hook(lambda _, inputs, outputs: seen.extend(outputs) or (inputs[0] * 2,))
        layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        x = randn(5, 4, device=device).requires_grad_()
        with torch.autograd.graph.save_on_cpu():
            y = numpy_sine(Rounded.apply(layer(x) * 2))
        add_square_(total, y.detach())
        y.sum().backward()
        return y, total, x.grad, seen

    assert_like_cpu(program)


def test_loader_workers_with_pinning():
    rows, total = torch.arange(64.0).view(16, 4), torch.zeros(4, device="singa")
    for batch in torch.utils.data.DataLoader(rows, batch_size=2, num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        total += batch.to("singa", non_blocking=True).sum(0)
    assert_same(total, rows.sum(0))


def test_torchvisions_own_ops():
    def program(device):
        image, corners = randn(1, 4, 9, 9, device=device).requires_grad_(), torch.rand(12, 2).to(device) * 5
        boxes, weight = torch.cat([corners, corners + 3], 1), randn(3, 4, 3, 3, device=device)
        pooled = torchvision.ops.roi_align(image, [boxes], 2)
        bent = torchvision.ops.deform_conv2d(image, randn(1, 18, 7, 7, device=device), weight)
        kept = torchvision.ops.nms(boxes, randn(12, device=device), 0.3)
        return pooled, bent, kept, torch.autograd.grad(pooled.sum() + bent.square().sum(), image)

    assert_like_cpu(program, atol=1e-4)


def test_torch_func():
    def program(device):
        model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.GELU(), nn.Flatten(), nn.LayerNorm(9), nn.Linear(9, 2)).to(device)
        weights, x = dict(model.named_parameters()), randn(5, 1, 2, 4, device=device)

        def loss(weights, x):
            return torch.func.functional_call(model, weights, (x,)).square().sum()

        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
        return each, torch.func.jacfwd(model)(x[0]), torch.func.hessian(loss, 1)(weights, x[0])

    assert_like_cpu(program)


def test_the_default_device():
    with torch.device("singa"):
        model = nn.Sequential(nn.Embedding(9, 4), nn.LSTM(4, 3))
        result = model(torch.tensor([[1, 2]]))[0]
        batch = next(iter(torch.utils.data.DataLoader(torch.arange(6.0), batch_size=3)))
    assert result.device.type == batch.device.type == "singa"
    assert_same(result, model.cpu()(torch.tensor([[1, 2]]))[0])


@needs_torchscript  # for its import
def test_pytorch_geometric():
    from torch_geometric import nn as graph
    from torch_geometric.data import Data

    layers = [graph.GCNConv(6, 6), graph.GATConv(6, 3, heads=2), graph.SAGEConv(6, 6, "max"), graph.GraphConv(6, 2)]
    data = Data(x=torch.randn(30, 6), edge_index=torch.randint(30, (2, 120)), batch=torch.arange(30) // 10)

    def program(device):
        model, there = copy.deepcopy(nn.ModuleList(layers)).to(device), data.clone().to(device)
        x = there.x
        for layer in model:
            x = F.elu(layer(x, there.edge_index))
        pooled = graph.global_mean_pool(x, there.batch)
        return pooled, torch.autograd.grad(pooled.square().sum(), list(model.parameters()))

    assert_like_cpu(program)


def test_the_trainer_of_transformers(tmp_path):
    script = """
        import os, torch, torch_singa, transformers
        transformers.set_seed(0)
        config = transformers.BertConfig(
            vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
            hidden_dropout_prob=0, attention_probs_dropout_prob=0,
        )
        model = transformers.BertForSequenceClassification(config)
        rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(50, (32, 6))]
        arguments = transformers.TrainingArguments("out", learning_rate=0.01, num_train_epochs=2, save_steps=4)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
        trainer.train(resume_from_checkpoint="out/checkpoint-4")
        print("\\n", model.device.type, loss, trainer.evaluate()["eval_loss"])
    """
    runs = [output_of(script, cwd=tmp_path, ACCELERATE_TORCH_DEVICE=device).split()[-3:] for device in ("singa", "cpu")]
    assert [run[0] for run in runs] == ["singa", "cpu"]
    assert_same(*([float(loss) for loss in run[1:]] for run in runs))


@pytest.mark.parametrize(
    ("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16), ("16-mixed", torch.half)]
)
def test_lightning(precision, dtype, tmp_path):
    import lightning

    from torch_singa.lightning import SingaStrategy

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = nn.Linear(4, 1), set()

        def training_step(self, batch):
            result = self.layer(batch)
            self.seen.add((result.device.type, result.dtype))
            self.log("loss", loss := (result.float() - 1).square().mean() / 8)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    def fit(**options):
        torch.manual_seed(0)
        model, loader = Regression(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8)
        trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, enable_progress_bar=False, **options)
        trainer.fit(model, loader)
        return model.seen, Regression.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict()

    expected = fit(accelerator="cpu")[1]
    for choice in ({"accelerator": "singa"}, {"strategy": SingaStrategy()}):
        seen, state = fit(precision=precision, **choice)
        assert seen == {("singa", dtype)}
        assert_same(state, expected, atol=max(1e-5, 2 * torch.finfo(dtype).eps))
