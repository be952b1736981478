"""The group itself: its collectives, what trains on it, how it starts, and how it fails."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import assert_all_raise, outcomes, run_ranks
from support import assert_same, output_of, run_python, to_host
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from torch_singa_distributed import ShardedEmbedding

DEVICES = ["cpu", "singa"]


def every_collective(rank, device):
    size, results = dist.get_world_size(), {}

    def data(*shape):
        return (torch.randn(*shape, generator=torch.Generator().manual_seed(rank)).to(device) * 2).add_(rank)

    def blank(*shape):
        return torch.zeros(shape, device=device)

    def blanks(*shape):
        return [blank(*shape) for _ in range(size)]

    def call(function, output, *arguments, **options):
        function(output, *arguments, **options)
        results[len(results), function.__name__] = to_host(output)

    for op in ("SUM", "AVG", "MAX", "MIN", "PRODUCT"):
        call(dist.all_reduce, data(5), getattr(dist.ReduceOp, op))
    for tensor in (data(0), data(4, 3).t(), data(9)[2:6], data(4).long(), data(4).bfloat16(), data(3).cfloat()):
        call(dist.all_reduce, tensor)
    call(dist.broadcast, data(5), 1)
    call(dist.all_gather, blanks(3), data(3))
    call(dist.all_gather_into_tensor, blank(size * 3), data(3))
    call(dist.reduce_scatter, blank(3), list(data(size, 3)))
    call(dist.reduce_scatter_tensor, blank(3), data(size * 3))
    if torch.__version__ >= "2.14":  # the Gloo of 2.11 has no such collective
        call(dist.all_to_all, blanks(3), list(data(size, 3)))
    call(dist.all_to_all_single, blank(size * 2), data(size * 2))
    call(dist.scatter, blank(3), list(data(size, 3)) if rank == 0 else None)
    dist.gather(data(3), gathered := blanks(3) if rank == 1 else None, 1)
    dist.reduce(reduced := data(3), 0)
    dist.all_reduce(sparse := data(3, 2).relu().to_sparse())
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    results["rooted"] = [gathered, reduced if rank == 0 else None, sparse.to_dense(), objects]
    with dist._coalescing_manager():
        dist.all_reduce(first := data(2)), dist.all_reduce(second := data(3))
    results["coalesced"] = [first, second]

    after, before = (rank + 1) % size, (rank - 1) % size
    request = dist.isend(data(4), after)
    results["source"] = dist.recv(received := blank(4))
    request.wait()
    for request in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, data(2), after), dist.P2POp(dist.irecv, batched := blank(2), before)]
    ):
        request.wait()
    results["received"] = [received + 1, batched]

    future = dist.all_reduce(data(6), async_op=True).get_future()
    results["future"] = future.then(lambda done: done.value()[0] * 2).wait()
    assert results["future"].device.type == device
    dist.all_reduce(data(1000), async_op=True)  # dropped with its tensor, while it runs
    results["functional"] = dist._functional_collectives.all_reduce(data(3), "sum", dist.group.WORLD) + 0
    odd = dist.new_group(list(range(1, size, 2)))
    if rank % 2:
        call(dist.all_reduce, data(3), group=odd)
    dist.barrier()
    dist.group.WORLD.monitored_barrier(timedelta(seconds=30))
    dist.destroy_process_group()
    return to_host(results)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("device", DEVICES)
def test_collectives_equal_gloos_in_a_lossy_mode(device, size):
    expected = run_ranks(every_collective, size, "cpu", backend="gloo")
    assert_same(run_ranks(every_collective, size, device, mode="topk:0.01,warmup=0"), expected, rtol=0, atol=0)


def gather_and_scatter_other_shapes(rank):
    mine = torch.full((1, 2), rank + 1.0, device="singa")
    dist.all_gather_into_tensor(gathered := torch.empty(4, device="singa"), mine)
    dist.reduce_scatter_tensor(mine, gathered)
    return gathered.tolist(), mine.tolist()


def test_gathering_goes_by_the_number_of_elements_as_on_nccl():
    assert run_ranks(gather_and_scatter_other_shapes, 2) == [([1, 1, 2, 2], [[2, 2]]), ([1, 1, 2, 2], [[4, 4]])]


def collectives_in_backward(rank, device):
    x = torch.ones(4, device=device, requires_grad=True)
    seen = []

    def hook(gradient):
        dist.all_reduce(total := gradient * (rank + 1))
        if rank == 0:
            total.tolist()  # only this rank has now started it
        dist.all_reduce(on_host := torch.full((7,), 0.1))
        dist.all_gather_into_tensor(everyones := gradient.new_empty(8), gradient + rank)
        seen.extend([on_host, everyones])
        return total

    x.register_hook(hook)
    x.sum().backward()
    return to_host([x.grad, *seen])


def test_collectives_in_backward_keep_their_order_and_stay_exact():
    expected = run_ranks(collectives_in_backward, 2, "cpu", backend="gloo")
    assert_same(run_ranks(collectives_in_backward, 2, "singa", mode="fp16"), expected, rtol=0, atol=0)


def collective_without_work(rank):
    class Synchronous(torch._C._distributed_c10d.Backend):
        """Like NCCL, it returns no work for a collective that is not asynchronous."""

        def allreduce(self, tensors, options):
            tensors[0].mul_(2)

    group, backend = dist.ProcessGroup(dist.HashStore(), 0, 1), Synchronous(0, 1)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)

    def hook(gradient):
        group.allreduce([total := gradient + 1]).wait()
        return total

    x = torch.ones(3, device="singa", requires_grad=True)
    x.register_hook(hook)
    x.sum().backward()
    return x.grad.tolist()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older releases have no backends in Python")
def test_a_backend_may_return_no_work_in_backward():
    assert run_ranks(collective_without_work, 1) == [[4.0] * 3]


def mix_devices(rank):
    dist.all_gather([torch.zeros(2), torch.zeros(2)], torch.ones(2, device="singa"))


def test_mixed_devices_are_refused():
    assert_all_raise(mix_devices, 2, "Expected all tensors to be on the same device")


def train_wrapped(rank, device, wrapper):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5)).to(device)
    if wrapper == "fsdp":
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh), fully_shard(model, mesh=mesh)
    else:
        model = DDP(model, bucket_cap_mb=1e-4)
    options = {"lr": 0.1, "momentum": 0.9}
    if wrapper == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
    else:
        optimizer = torch.optim.SGD(model.parameters(), **options)
    torch.manual_seed(rank)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(torch.randn(6, 3, 4, 4).to(device)), torch.randint(5, (6,)).to(device)
        ).backward()
        optimizer.step()
    return to_host([p.full_tensor() if wrapper == "fsdp" else p for p in model.parameters()])


@pytest.mark.parametrize("wrapper", ["ddp", "zero", "fsdp"])
def test_wrappers_train_as_on_gloo(wrapper):
    expected = run_ranks(train_wrapped, 4, "cpu", wrapper, backend="gloo")
    assert_same(run_ranks(train_wrapped, 4, "cpu", wrapper), expected, rtol=0, atol=0)
    assert_same(run_ranks(train_wrapped, 4, "singa", wrapper), expected)


def test_no_backend_means_singa_once_the_device_is_imported():
    assert_same(run_ranks(train_wrapped, 2, "singa", "ddp", backend=None), run_ranks(train_wrapped, 2, "cpu", "ddp"))


def explain_step(rank):
    model = DDP(nn.Sequential(*(nn.Linear(600, 600) for _ in range(4))).to("singa"), bucket_cap_mb=1)
    for _ in range(3):
        model.zero_grad()
        torch.singa.synchronize()
        torch.singa.reset_stats()
        with torch.profiler.profile() as profile:
            model(torch.ones(8, 600, device="singa")).sum().backward()
    names = [
        event.name[len("singa::") :].split("(")[0] for event in profile.events() if event.name.startswith("singa::")
    ]
    return torch.singa.stats()["flushes"], names


@pytest.mark.parametrize("mode", ["fp32", "fp16", "topk,warmup=0", "partial"])
def test_a_ddp_step_is_one_graph_and_traffic_overlaps_its_kernels(mode):
    flushes, kernels = run_ranks(explain_step, 2, mode=mode)[0]
    assert flushes == {"collective": 1}
    between = kernels[kernels.index("collective") : kernels.index("wait")]
    assert sum(name.startswith("matmul") for name in between) >= 4


SCRIPT = """
import sys, torch, torch.distributed as dist

def main(rank=-1, store=None):
    dist.init_process_group("singa", store, rank=rank, world_size=2 if store else -1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([1.0001 + 2 * dist.get_rank()])).backward()
    assert "torch_singa" not in sys.modules and not hasattr(torch, "singa")
    sys.stdout.write(f"gradient {model.module.weight.grad.item()}\\n")
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), 2) if sys.argv[1:] else main()
"""


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "mpiexec"])
def test_launchers_need_no_import(launcher, tmp_path):
    if launcher == "mpiexec" and not shutil.which("mpiexec"):
        pytest.skip("Open MPI is not installed")
    (script := tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    command = {
        "torchrun": [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            f"--master-port={port}",
            script,
        ],
        "spawn": [sys.executable, script, f"file://{tmp_path}/store"],
        "mpiexec": ["mpiexec", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable, script],
    }[launcher]
    variables = os.environ | {"SINGA_COMM": " FP16 ", "MASTER_PORT": port}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("gradient 2.0\n") == 2  # fp32 would give 2.0001


def test_mpiexec_on_several_hosts_asks_for_the_first():
    variables = {
        f"OMPI_COMM_WORLD_{name}": value
        for name, value in {"RANK": "0", "SIZE": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "1"}.items()
    }
    assert (
        "-x MASTER_ADDR"
        in run_python("import torch; torch.distributed.init_process_group('singa')", **variables).stderr
    )


def test_other_programs_keep_pytorchs_own_rendezvous():
    handler = (
        "import sys, torch; print(sys.modules['torch.distributed.rendezvous']._rendezvous_handlers['env'].__name__)"
    )
    assert output_of(handler) == "_env_rendezvous_handler"
    variables = {f"OMPI_COMM_WORLD_{name}": "1" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")}
    done = run_python("import torch; torch.distributed.init_process_group('gloo')", **variables)
    assert "environment variable RANK expected" in done.stderr


def test_import_torch_loads_only_the_name():
    code = "import sys, torch; print(torch.distributed.Backend.SINGA, *sorted(m for m in sys.modules if 'singa' in m))"
    assert (
        output_of(code, SINGA_COMM="nonsense") == "singa torch_singa_distributed torch_singa_distributed._registration"
    )


def test_a_failure_to_register_is_only_a_warning(monkeypatch):
    from torch_singa_distributed import _registration

    monkeypatch.delattr(dist, "Backend")
    with pytest.warns(UserWarning, match="process group is not available"):
        _registration.register()


def do_nothing(rank):
    pass


@pytest.mark.parametrize(
    ("modes", "message"),
    [
        (["fp16", "fp61", "fp16"], "'fp61' on rank 1: there is no mode 'fp61'. It must be fp32, fp16, bf16, topk:F"),
        (["topk:2"] * 3, "'2' is not a value of topk. It must be"),
        (["topk:0.01", "TopK : 1e-2", "topk:0.1"], "topk:0.01 on ranks [0, 1]; topk:0.1 on ranks [2]"),
    ],
)
def test_a_wrong_mode_raises_on_every_rank(modes, message):
    assert_all_raise(do_nothing, 3, message, mode=modes)


def train_until(rank, device, kind, fate, linger):
    model, inputs = DDP(nn.Linear(512, 512).to(device)), torch.ones(2, 512, device=device)
    if kind == "table":  # in no DDP model, whose all-reduce would raise first
        model, inputs = ShardedEmbedding(9, 2), torch.arange(9)
    for step in range(1000):
        if step == 3 and rank == dist.get_world_size() - 1:
            time.sleep(0.5)
            if fate == signal.SIGSTOP and os.fork() == 0:
                time.sleep(linger), os.kill(os.getppid(), signal.SIGKILL), os._exit(0)
            os.kill(os.getpid(), fate)
        began = time.monotonic()
        try:
            model(inputs).sum().backward()
        except RuntimeError as error:
            raised = time.monotonic()
            if fate == signal.SIGSTOP:
                return step, raised - began, str(error)
            time.sleep(linger)  # a rank that exited would tell its neighbours
            return step, raised, time.monotonic()


# A rank raises only when it needs another, and in these it may first take a few steps alone.
RUNNING_AHEAD = [
    ("cpu", "async:2", "dense", 6),
    ("cpu", "diloco:4,fragments=2", "dense", 5),
    ("cpu", "fp32", "table", 4),
]


@pytest.mark.parametrize(
    ("device", "mode", "kind", "last_step"),
    [
        *(("cpu", mode, "dense", 3) for mode in ("fp32", "fp16", "int8", "partial")),
        *(("singa", mode, "dense", 3) for mode in ("fp32", "topk,warmup=0")),
        *RUNNING_AHEAD,
    ],
)
def test_a_killed_rank_raises_on_all_others_before_any_of_them_exits(device, mode, kind, last_step):
    *survivors, victim = outcomes(train_until, 4, device, kind, signal.SIGKILL, 2, mode=mode, seconds=150)
    assert victim == -signal.SIGKILL
    steps, raised, left = zip(*survivors, strict=True)
    assert min(steps) >= 3 and max(steps) <= last_step
    assert max(raised) < min(left)


@pytest.mark.parametrize(
    ("device", "mode", "kind", "last_step"),
    [("singa", "fp32", "dense", 3), ("cpu", "bf16", "dense", 3), *RUNNING_AHEAD],
)
def test_a_frozen_rank_raises_at_the_timeout(device, mode, kind, last_step):
    (step, waited, message), _ = outcomes(train_until, 2, device, kind, signal.SIGSTOP, 5, mode=mode, seconds=3)
    assert 3 <= step <= last_step
    assert "timed out" in message.lower() or "timeout" in message.lower()
    assert waited >= 3 or mode.startswith("diloco")  # whose exchange began in an earlier step


def leave_early(rank):
    if rank > 0:
        time.sleep(1)
        (dist.send if rank == 1 else dist.recv)(message := torch.tensor([float(rank)]), 3 - rank)
        return message.item()


def test_a_rank_that_finishes_first_is_no_death():
    assert run_ranks(leave_early, 3) == [None, 1.0, 1.0]
