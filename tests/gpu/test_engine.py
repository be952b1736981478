"""Whole programs on the GPU engine. test_proofs.py runs them in the interpreter, and `make gpu-check` on a GPU."""

import copy
import ctypes
import mmap
import os

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import run_ranks
from support import assert_like_cpu, assert_same, output_of, randn, to_host, train, with_settings
from torch import nn

from torch_singa import _engine
from torch_singa._extension import native

pytestmark = pytest.mark.skipif(_engine.name == "cpu", reason="is for the GPU engine")
interpreted = pytest.mark.skipif(_engine.name != "interpreter", reason="needs the emulated driver")


def assert_trains_like_cpu(model, batches, loss_of):
    assert_same(train(model, batches, loss_of, "singa"), train(model, batches, loss_of, "cpu"), atol=1e-4)


def test_it_trains_a_resnet(strict):
    from torchvision.models.resnet import BasicBlock

    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
    stem = [nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    model = nn.Sequential(*stem, BasicBlock(4, 8, 2, shortcut), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    batches = [(torch.randn(3, 3, 16, 16), torch.randint(5, (3,))) for _ in range(3)]
    assert_trains_like_cpu(model, batches, lambda model, x, y: F.cross_entropy(model(x), y))


def test_it_trains_gpt2():
    import transformers

    drops = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(
        vocab_size=50,
        n_positions=16,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
        **drops,
    )
    batches = [(torch.randint(50, (2, 9)),) for _ in range(3)]
    assert_trains_like_cpu(transformers.GPT2LMHeadModel(config), batches, lambda m, ids: m(ids, labels=ids).loss)


def test_it_trains_an_lstm(strict):
    model = nn.ModuleList([nn.Embedding(20, 6), nn.LSTM(6, 7, bidirectional=True), nn.Linear(14, 20)])
    batches = [(torch.randint(20, (5, 3)),) for _ in range(3)]

    def loss_of(model, words):
        return F.cross_entropy(model[2](model[1](model[0](words[:-1]))[0]).flatten(0, 1), words[1:].flatten())

    assert_trains_like_cpu(model, batches, loss_of)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(9, 20), (7, 20), (7,)]),
        (F.conv2d, [(2, 4, 6, 6), (5, 4, 3, 3), (5,)]),
        (lambda x, w: F.conv2d(x, w, groups=4), [(2, 4, 6, 6), (4, 1, 3, 3)]),
        (F.scaled_dot_product_attention, [(1, 2, 9, 8)] * 3),
    ],
)
def test_narrow_floats_reach_the_kernels(function, shapes, dtype, strict):
    def program(device, wide):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).to(dtype).to(device, wide).requires_grad_() for shape in shapes]
        result = function(*inputs)
        assert result.dtype == wide
        return [each.double() for each in (result, *torch.autograd.grad(result.sum(), inputs))]

    step = torch.finfo(dtype).eps
    assert_same(program("singa", dtype), program("cpu", torch.float64), rtol=step, atol=2 * step)


def test_a_repeated_plan_replays_as_a_graph_with_new_scalars_and_addresses():
    def program(device):
        x, kept = randn(6, 6, device=device), []
        for step in range(5):
            y = x
            for _ in range(4):
                y = (y @ x * (0.1 * step) + step).tanh()
            kept.append(y)
            y.cpu()
        return kept

    before = native.graphs_replayed()
    assert_like_cpu(program)
    assert native.graphs_replayed() - before >= 3


def test_a_moving_slice_changes_its_alignment_under_one_plan():
    assert_like_cpu(
        lambda device: [(x[at : at + 2**16] * 2).cpu() for x in [randn(2**16 + 5, device=device)] for at in range(5)]
    )


def test_uploads_outrun_the_pinned_buffers():
    host = torch.arange(9_000_001, dtype=torch.int32)
    uploads = [host.add_(1).to("singa") for _ in range(3)]
    assert_same(uploads, [host - 2, host - 1, host])


@pytest.mark.parametrize("non_blocking", [False, True])
def test_uploads_from_pinned_memory(non_blocking):
    host = torch.arange(9_000_001, dtype=torch.int32)
    uploads = [(host + step).pin_memory()[1:].to("singa", non_blocking=non_blocking) for step in range(3)]
    assert_same(uploads, [host[1:] + step for step in range(3)])


def test_pinned_memory_is_kept_for_reuse():
    addresses = [torch.empty(size, pin_memory=True).data_ptr() for size in (300_000, 300_001)]
    assert addresses[0] == addresses[1] and addresses[0] % mmap.PAGESIZE == 0


def test_a_growing_cache_replays_its_graph():
    def program(device):
        query, cache, results = randn(1, 2, 1, 16, device=device), randn(1, 2, 125, 16, device=device), []
        for _ in range(7):
            cache = torch.cat([cache, query.tanh()], 2)
            query = F.scaled_dot_product_attention(query, cache, cache) @ cache[:, :, :16]
            results.append(query.cpu())
        return results

    before = native.graphs_replayed()
    assert_like_cpu(program)
    assert native.graphs_replayed() - before >= 3


def test_new_lengths_of_an_lstm_are_not_lowered(monkeypatch):
    lstm, ops, lower = nn.LSTM(3, 5), [], _engine.tuner().lower
    on_device = copy.deepcopy(lstm).to("singa")
    monkeypatch.setattr(_engine.tuner(), "lower", lambda all: ops.extend(r.describe()["op"] for r in all) or lower(all))
    torch.singa.empty_cache()
    for length in (4, 5, 7, 6):
        x = torch.randn(length, 2, 3)
        assert_same(on_device(x.to("singa"))[0], lstm(x)[0])
    assert ops.count("recurrent") == 1


@pytest.fixture
def tf32():
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def test_tf32_rounds_to_nearest(tf32):
    almost_one = torch.full((1, 16, 16, 16), 1 - 2.0**-13, device="singa")  # which truncating would make 1 - 2**-11
    assert (almost_one[0, 0] @ almost_one[0, 1]).eq(16).all()
    assert F.conv2d(almost_one, almost_one[:, :, :2, :2].repeat(16, 1, 1, 1)).eq(64).all()
    scores = torch.zeros_like(almost_one[:, :1])
    assert F.scaled_dot_product_attention(scores, scores, almost_one[:, :1]).eq(1).all()


@pytest.mark.parametrize("windows", [False, True])
def test_autocast_keeps_results_narrow(windows):
    """Through the passes that only this engine has: narrow results, padded rows, and cross-entropy over long rows."""
    import transformers

    activation = transformers.activations.NewGELUActivation()
    model = nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.Linear(9, 19), activation, nn.Linear(19, 5))
    x, labels, spread = torch.randn(20, 6), torch.randint(5, (20,)), torch.randn(5, 16390)
    labels[3] = -100

    def program(device):
        trained = copy.deepcopy(model).to(device)
        with torch.autocast(device, torch.bfloat16):
            hidden = trained(x.to(device))
        loss = F.cross_entropy(hidden.float(), labels.to(device))
        wide = F.cross_entropy(hidden[2:5, :1].float() * spread[:3].to(device), labels[2:5].to(device))
        return [loss, wide, *torch.autograd.grad(loss + wide, list(trained.parameters()))]

    with with_settings(any_size=True, short_windows=windows):
        actual = to_host(program("singa"))
    with torch.singa.config(schedule="eager"):
        assert_same(actual, program("singa"))
    assert_same(actual[:2], program("cpu")[:2], rtol=2**-7)


def test_transfers_of_any_layout():
    host = torch.randn(4, 6, 5, dtype=torch.complex64)
    for source in (host.real.permute(2, 0, 1), host[:, ::2, 1:], host.conj(), host.imag[0, 0].expand(3, 5)):
        assert_same(source.to("singa"), source, rtol=0, atol=0)
    assert_same(host.real.to("singa")[:, 1:4, ::2].double(), host.real[:, 1:4, ::2].double(), rtol=0, atol=0)


def test_fallbacks_write_only_their_own_elements():
    def program(device):
        x = randn(6, 8, device=device)
        x[1::2, 2:5].erfc_()
        torch.cumprod(x[0], 0, out=x[2])
        return x, x.nonzero(), x.long().unique(dim=0), x[:2, :2].inverse(), x.take(torch.tensor([3, 40], device=device))

    assert_like_cpu(program)


@pytest.mark.parametrize("lookup", [torch.Tensor.__getitem__, torch.take], ids=["ours", "fallback"])
def test_an_index_out_of_range_leaves_the_gpu_usable(lookup):
    x = torch.arange(5.0, device="singa")
    with pytest.raises(IndexError):
        lookup(x, torch.tensor([1, 2**40], device="singa")).cpu()
    assert (x + 1).tolist() == [1, 2, 3, 4, 5]


def test_running_out_of_memory():
    torch.singa.set_per_process_memory_fraction(2**25 / torch.singa.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            _kept = [torch.zeros(3 * 2**20).to("singa") for _ in range(3)]
    finally:
        torch.singa.set_per_process_memory_fraction(1.0)
    assert torch.ones(3, device="singa").sum().item() == 3


def test_the_pool_gives_memory_back():
    torch.singa.empty_cache()
    before = torch.singa.memory_reserved()
    large = torch.zeros(2**24).to("singa")
    assert torch.singa.memory_reserved() >= before + large.nbytes
    del large
    torch.singa.empty_cache()
    assert torch.singa.memory_reserved() <= before


def test_both_engines_draw_the_same_numbers():
    script = """
        import torch, torch_singa
        torch.manual_seed(3)
        print(torch.rand(9, device="singa").tolist(), torch.randperm(5, device="singa").tolist())
    """
    assert output_of(script) == output_of(script, SINGA_ENGINE="cpu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["singa", "cpu"])
def test_compiled_graphs(device):
    model, batches = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), [(torch.randn(5, 4),) for _ in range(3)]

    def loss_of(model, x):
        return model(x).sin().mean()

    assert_same(
        train(model, batches, torch.compile(loss_of, backend="singa"), device), train(model, batches, loss_of, "cpu")
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_it_cannot_compute():
    x = torch.ones(3, device="singa")
    if (child := os.fork()) == 0:
        try:
            x.tolist()
        except RuntimeError as error:
            os._exit("spawn" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert x.tolist() == [1, 1, 1]


@interpreted
def test_a_process_drives_the_gpu_that_it_names_first():
    script = """
        import pytest, torch, torch_singa
        layer = torch.nn.Linear(2, 2).to("singa:1")
        layer(torch.randn(2, device="singa")).sum().backward()
        with pytest.raises(RuntimeError, match="one process for each GPU"):
            torch.ones(1, device="singa:0")
        grad = layer.bias.grad
        print(torch.singa.device_count(), torch.singa.current_device(), grad.device, grad.tolist())
    """
    assert output_of(script, CUDA_VISIBLE_DEVICES="0,1") == "2 1 singa:1 [1.0, 1.0]"


@interpreted
@pytest.mark.parametrize(("visible", "expected"), [("0,1", "singa:1"), ("1", "singa:0")])
def test_each_rank_takes_its_own_gpu(visible, expected):
    script = "import torch, torch_singa; print(torch.ones(1, device='singa').device)"
    assert output_of(script, CUDA_VISIBLE_DEVICES=visible, LOCAL_RANK="1") == expected


def exchanging_rank(rank):
    layer, x = nn.Linear(3, 2), torch.full((1, 3), rank + 1.0, device="singa")
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(layer).to("singa"))
    model(x).sum().backward()
    received = torch.empty_like(x)
    for work in [dist.irecv(received, 1 - rank), dist.isend(x, 1 - rank)]:
        work.wait()
    dist.all_reduce(x[:, 1:], async_op=True).wait()
    return model.module.weight.grad.tolist(), received.tolist(), x.tolist()


@interpreted
@pytest.mark.parametrize("mode", ["fp32", "fp16"])
def test_collectives(mode):
    for rank, found in enumerate(run_ranks(exchanging_rank, 2, mode=mode)):
        assert found == ([[1.5] * 3] * 2, [[2 - rank] * 3], [[rank + 1, 3, 3]])


def device_floats(address, count):
    """The emulated driver's memory is the host's, and is closed to it again after each launch."""
    page = address & -mmap.PAGESIZE
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
    return (ctypes.c_float * count).from_address(address)


@interpreted
def test_the_cuda_array_interface_shares_memory():
    x = torch.arange(6.0, device="singa") * 2
    before, description = x + 1, x[2:].view(2, 2).t().__cuda_array_interface__
    assert (description["shape"], description["strides"], description["typestr"]) == ((2, 2), (4, 8), "<f4")
    address = description["data"][0]
    device_floats(address, 4)[0] = -1
    x.add_(1)
    assert (list(device_floats(address, 4)), before[2].item()) == ([0, 7, 9, 11], 5)
    with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
        x.numpy()


@interpreted
def test_dlpack_shares_memory_as_cudas():
    x = torch.arange(3.0, device="singa") * 2
    assert x.__dlpack_device__() == (2, 0)
    capsule = x.__dlpack__(stream=1)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    assert ctypes.c_int32.from_address(managed + 8).value == 2  # a DLTensor begins with its data and its device
    x.neg_()
    assert list(device_floats(ctypes.c_void_p.from_address(managed).value, 3)) == [0, -2, -4]
    assert numpy.from_dlpack(x, device="cpu").tolist() == [0, -2, -4]
