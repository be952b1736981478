"""Each check is one way in which scripts name CUDA. It prints the error of each that fails, as JSON."""

import io
import json
import multiprocessing
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

SINGA = torch.device("singa", 0)


def check_device_names():
    assert torch.device("cuda") == torch.device("singa")
    made = [torch.ones(2, device="cuda"), torch.tensor([1.0], device=0), torch.ones(2).new_zeros(1, device="cuda:0")]
    made += [torch.ones(2).cuda(), torch.ones(2).cuda(0), torch.ones(2).to("cuda:3"), torch.ones(2).cuda(2)]
    with torch.device("cuda"):
        made.append(nn.Linear(1, 1).weight)
    assert {tensor.device for tensor in made} == {SINGA}
    assert made[0].to("cuda") is made[0]
    assert made[0].cuda() is made[0]
    assert made[0].is_cuda
    assert not torch.ones(2).is_cuda
    assert torch.Generator("cuda").device.type == "singa"
    with pytest.raises(RuntimeError, match="must be cuda device"):
        made[0].cuda("cpu")


def check_old_tensor_types():
    assert torch.cuda.FloatTensor(2, 3).shape == (2, 3)
    assert torch.cuda.LongTensor([1, 2]).tolist() == [1, 2]
    for kind in (torch.cuda.DoubleTensor, "torch.cuda.DoubleTensor"):
        converted = torch.ones(2).type(kind)
        assert (converted.device, converted.dtype) == (SINGA, torch.float64)
        assert isinstance(converted, torch.cuda.DoubleTensor)


def check_streams_events_and_memory():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.Stream()
    torch.cuda.reset_peak_memory_stats(device="cuda")
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream), torch.cuda.nvtx.range("work"):
        x = torch.ones(1000, device="cuda") * 2
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    torch.cuda.synchronize("cuda:0")
    assert start.elapsed_time(end) > 0
    assert torch.cuda.max_memory_allocated() >= torch.cuda.memory.memory_allocated() >= x.nbytes
    assert "max_memory_allocated" in torch.cuda.memory_summary()
    assert torch.cuda.get_device_capability()[0] == torch.cuda.get_device_properties("cuda").major == 8
    assert torch.ones(2).pin_memory().is_pinned()
    with pytest.raises(NotImplementedError, match="no CUDA graphs"):
        torch.cuda.CUDAGraph()


def check_random_state():
    torch.cuda.manual_seed(3)
    state = torch.cuda.get_rng_state()
    with torch.random.fork_rng(devices=[0], device_type="cuda"):
        expected = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), expected)
    torch.cuda.random.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda"), expected)


def check_cpu_generators():
    def draws(device):
        options = {"generator": torch.Generator().manual_seed(1)}
        odds = torch.full((3, 20), 0.5, device=device)
        made = [torch.randn(20, device=device, **options), torch.randperm(9, device=device, **options)]
        made += [odds.bernoulli(**options), odds.multinomial(2, **options), odds.t().uniform_(**options), odds]
        made.append(torch.randint(9, (5,), out=torch.empty(0, dtype=torch.long, device=device), **options))
        assert {tensor.device.type for tensor in made} == {torch.device(device).type}
        return [tensor.tolist() for tensor in made]

    assert draws("cuda") == draws("cpu")


def check_autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    x = torch.ones(2, 2, device="cuda")
    with torch.cuda.amp.autocast():
        assert (x @ x).dtype == torch.float16
        assert Square.apply(x.half()).dtype == torch.float32
        with torch.autocast("cpu", enabled=False):
            assert (x @ x).dtype == torch.float16
        with torch.amp.autocast("cuda", enabled=False):
            assert (x @ x).dtype == torch.float32
    assert torch.cuda.amp.GradScaler().scale(x).sum().item() == 4 * 2**16


def check_cpu_autocast():
    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    for context in (torch.autocast("cpu"), torch.cpu.amp.autocast()):
        with context:
            assert (x @ x).dtype == (x.cpu() @ x.cpu()).dtype == torch.bfloat16
            with torch.autocast("cpu", enabled=False):
                assert (x @ x).dtype == torch.float32
            with torch.autocast("cuda", enabled=False):  # backward must not cast what this has not
                checkpoint(torch.mm, x, x, use_reentrant=False).sum().backward()
        assert (x @ x).dtype == torch.float32
    assert torch.autocast("cpu")(torch.mm)(x, x).dtype == torch.bfloat16


def check_loading():
    torch.save(torch.arange(3.0), file := io.BytesIO())
    for place in ("cuda", "cuda:1", torch.device("cuda"), {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(0)):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert (loaded.device, loaded.tolist()) == (SINGA, [0, 1, 2])


def check_safetensors():
    import tempfile

    from safetensors.torch import load_file, save_file

    with tempfile.NamedTemporaryFile() as file:
        save_file({"x": torch.ones(2)}, file.name)
        assert load_file(file.name, device="cuda")["x"].device == SINGA


def check_data_parallel():
    layer, x = nn.Linear(2, 2), torch.ones(3, 2)
    expected = layer(x)
    torch.testing.assert_close(nn.DataParallel(layer.cuda())(x.cuda()).cpu(), expected)


def check_compile():
    @torch.compile
    def step(x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return x.cuda() @ torch.ones(2, 2, device="cuda" if torch.cuda.is_available() else "cpu")

    for _ in range(2):
        result = step(torch.ones(2, 2, device="cuda"))
        assert (result.device, result.dtype, result.sum().item()) == (SINGA, torch.bfloat16, 8)


def check_backends():
    assert dist.is_nccl_available()
    for backend in ("nccl", "cpu:gloo,cuda:nccl", "gloo", None):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=[0])
            model(torch.ones(2)).backward()
            assert model.module.weight.grad.tolist() == [[1, 1]]
            dist.all_reduce(torch.ones(2, device="cuda"), group=dist.new_group(backend="nccl"))
            assert dist.init_device_mesh("cuda", (1,)).device_type == "singa"
        finally:
            dist.destroy_process_group()


def device_of_a_child():
    return str(torch.ones(1).cuda().device)


def check_spawned_processes():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(device_of_a_child) == "singa:0"


if __name__ == "__main__":
    errors = {}
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            try:
                errors[name] = check()
            except (Exception, pytest.fail.Exception):
                errors[name] = traceback.format_exc()
    print(json.dumps(errors))
