"""A long compiled graph of inference leaves the buffer as one window, whose batch is kept between calls."""

import copy
import threading

import pytest
import torch
import transformers
from support import assert_same, randn, thread_count
from torch import nn

from torch_singa._extension import native


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 16)
        self.layers = nn.Sequential(*[m for _ in range(40) for m in (nn.Linear(16, 16), nn.LayerNorm(16))])
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, x):
        self.calls += 1
        return self.layers(self.table(ids) + x)


@pytest.fixture(scope="module")
def models():
    torch._dynamo.reset()
    model = Deep()
    return model, torch.compile(copy.deepcopy(model).to("singa"), backend="singa")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad(), thread_count(2):
        yield


IDS = torch.tensor([1, 9, 4])


def call(model, x, ids=IDS):
    return model(ids.to(x.device), x)


@pytest.mark.parametrize("threads", [1, 2])
def test_each_call_is_one_window_and_gives_the_same_bits(models, threads):
    x = randn(3, 16)
    with thread_count(threads):
        call(models[1], x * 2).cpu()
        torch.singa.empty_cache()  # so that the next call is a capture
        first = call(models[1], x * 2).mean().cpu()
        for _ in range(3):
            torch.singa.reset_stats()
            again = call(models[1], x * 2).mean().cpu()
            assert torch.equal(again, first)
            assert (native.windows_cut(), torch.singa.stats()["plan_misses"]) == (2, 0)
    assert_same(first, call(models[0], x.cpu() * 2).mean())


def test_calls_without_a_read_on_a_moving_slice(models):
    def outcome(model, data):
        before = model.calls.item()
        results = [call(model, data[start : start + 3]) for start in (0, 0, 4, 8, 8, 0)]
        for _ in range(3):
            results.append(call(model, results[-1]))
        return results, model.calls.item() - before

    data = torch.randn(12, 16)
    assert_same(outcome(models[1], data.to("singa")), outcome(models[0], data), atol=1e-3)


def test_it_keeps_no_input_or_result_alive(models):
    call(models[1], randn(3, 16)).cpu()
    before = torch.singa.memory_allocated()
    call(models[1], randn(100_000, 16)[:3]).cpu()
    assert torch.singa.memory_allocated() <= before


def test_a_write_to_a_weight_is_seen(models):
    x = torch.randn(3, 16)
    for model, device in zip(models, ("cpu", "singa"), strict=True):
        call(model, x.to(device))
        model.layers[-1].bias[3:].add_(1)
    assert_same(call(models[1], x.to("singa")), call(models[0], x), atol=1e-3)


def test_a_failed_call_leaves_the_next_one_whole(models):
    x = randn(3, 16)
    expected = call(models[1], x).cpu()
    failed = call(models[1], x, IDS + 5)
    for _ in range(2):
        with pytest.raises(IndexError):
            failed.cpu()
    assert torch.equal(call(models[1], x).cpu(), expected)


def test_threads_share_a_graph(models):
    inputs, results = torch.randn(4, 3, 16), {}

    @torch.no_grad()
    def serve(index):
        results[index] = [call(models[1], inputs[index].to("singa")).cpu() for _ in range(20)]

    serve(0)
    threads = [threading.Thread(target=serve, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(inputs):
        assert_same(results[index], [call(models[0], x)] * 20, atol=1e-3)


def test_a_read_from_a_window_leaves_later_work_pending():
    x = randn(3)
    assert_same(native.read_from_window(x.exp().mul_(0)), torch.zeros(3))  # which is in no window
    torch.singa.reset_stats()
    early = x * 2
    native.end_window()
    late = x + 1
    assert_same(native.read_from_window(early), x.cpu() * 2)
    assert not torch.singa.stats()["flushes"]
    assert_same(late, x.cpu() + 1)


def test_a_read_from_a_window_raises_its_error():
    picked = randn(3)[torch.tensor([5], device="singa")]
    native.end_window()
    with pytest.raises(IndexError):
        native.read_from_window(picked)


class Collector:
    def __init__(self):
        self.tokens = []

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        pass


@pytest.mark.parametrize("compiles", [False, True])
def test_generate_stops_a_step_late_and_leaves_no_trace_of_it(compiles):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    text = model.generate(prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False)[0].tolist()
    moved = copy.deepcopy(model).to("singa")
    if compiles:
        moved.forward = torch.compile(moved.forward, backend="singa", dynamic=False)

    def outcome(model, end):
        streamer = Collector()
        options = {"cache_implementation": "static", "return_dict_in_generate": True, "output_scores": True}
        found = model.generate(
            prompt.to(model.device), max_new_tokens=12, eos_token_id=end, pad_token_id=0, streamer=streamer, **options
        )
        cache = next(value for value in found.values() if isinstance(value, transformers.Cache))
        return found.sequences, found.scores, streamer.tokens, int(cache.get_seq_length())

    for end in (text[3], text[4], text[9], text[-1], next(token for token in range(50) if token not in text)):
        assert_same(outcome(moved, end), outcome(model, end))
