"""The arithmetic of the GPU model: what tasks cost at stated rates, and when the driver's calls would take effect."""

import bisect
import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_singa_triton.ir.task import DTYPES, Task, View


class Rates(NamedTuple):
    """Those of an H100 SXM. They are assumptions: shares of the data sheet's peaks, and usual costs of calls."""

    memory_gb_per_s: float = 2700  # 80% of 3,350
    bus_gb_per_s: float = 50  # PCIe 5, from locked pages
    product_tflops: float = 550  # of 989 in 16 bits. TF32 gets half.
    convolution_tflops: float = 400
    attention_tflops: float = 300
    float32_tflops: float = 45
    kernel_us: float = 2  # the least that a kernel takes
    # On the host.
    launch_us: float = 3
    graph_launch_us: float = 10
    node_update_us: float = 1
    node_build_us: float = 10
    copy_us: float = 3
    event_us: float = 1


class Kind(enum.IntEnum):
    """As in csrc/cuda/emulator/log.h."""

    LAUNCH = 0
    LAUNCH_GRAPH = 1
    BUILD_GRAPH = 2
    UPDATE_GRAPH = 3
    UPLOAD = 4
    COPY = 5
    DOWNLOAD = 6
    RECORD_EVENT = 7
    HOLD_UP_STREAM = 8
    WAIT_FOR_EVENT = 9
    WAIT_FOR_STREAM = 10


class Call(NamedTuple):
    kind: Kind
    seconds: float  # of the host's time, from the step's start
    stream: int
    amount: int


class Work(NamedTuple):
    task: Task
    launch: int  # the number of the step's launches before it
    scratch_bytes: int

    @property
    def moved_bytes(self) -> int:
        """Each operand once, and scratch memory twice. No cache is assumed, within a task or between two."""
        task = self.task
        is_stored = task.keeps_result or any(step.kind == "store" and step.index == 0 for step in task.program)
        return sum(map(_distinct_bytes, task.inputs + task.outputs[not is_stored :])) + 2 * self.scratch_bytes

    @property
    def operations(self) -> float:
        """Those of products. Elementwise arithmetic is taken to hide behind the memory's traffic."""
        task = self.task
        options: Any = task.attributes
        if task.op == "matmul":
            return 2 * task.outputs[0].numel * task.inputs[0].sizes[-1]
        if task.op.startswith("conv"):
            windows = task.outputs[0] if task.op == "conv" else task.inputs[0]
            weight = task.outputs[0] if task.op == "conv_weight_grad" else task.inputs[1]
            return 2 * windows.numel * math.prod(weight.sizes[1:])
        if task.op.startswith("attention"):
            products = 2 if task.op == "attention" else 7  # backward makes two of its five twice
            return products * task.inputs[0].numel * task.inputs[1].sizes[2] * (1 if options.causal else 2)
        return 0

    def seconds(self, rates: Rates) -> float:
        task = self.task
        tflops = rates.product_tflops
        if task.op.startswith(("conv", "attention")):
            tflops = rates.convolution_tflops if task.op.startswith("conv") else rates.attention_tflops
        if task.inputs and task.inputs[0].dtype == "float32":
            tflops = tflops / 2 if task.tf32 else rates.float32_tflops
        return max(self.moved_bytes / rates.memory_gb_per_s / 1e9, self.operations / tflops / 1e12)

    def described(self, rates: Rates) -> str:
        task = self.task
        inputs, outputs = (", ".join(f"{v.dtype}{list(v.sizes)}" for v in side) for side in (task.inputs, task.outputs))
        return f"{self.moved_bytes / 1e6:8.1f} MB {self.seconds(rates) * 1e6:6.0f} us  {task.op}({inputs}) -> {outputs}"


def _distinct_bytes(view: View) -> int:
    shown = math.prod(size for size, stride in zip(view.sizes, view.strides, strict=True) if stride or view.indirect)
    return shown * DTYPES[view.dtype][1]


def _host_microseconds(call: Call, rates: Rates) -> float:
    return {
        Kind.LAUNCH: rates.launch_us,
        Kind.LAUNCH_GRAPH: rates.graph_launch_us,
        Kind.BUILD_GRAPH: rates.node_build_us * call.amount,
        Kind.UPDATE_GRAPH: rates.node_update_us,
        Kind.UPLOAD: rates.copy_us,
        Kind.COPY: rates.copy_us,
        Kind.DOWNLOAD: rates.copy_us,
    }.get(call.kind, rates.event_us)


def model_step(calls: Sequence[Call], work: Sequence[Work], host_seconds: float, rates: Rates) -> dict[str, float]:
    """The host makes the calls when it did, later by their cost and its waits. Each stream runs its own in order.

    A wait is a call that blocks the host on kernels which it has not already waited for.
    """
    firsts, sums = [each.launch for each in work], [0, *itertools.accumulate(each.seconds(rates) for each in work)]
    idle_from: dict[int, float] = defaultdict(float)  # by stream
    events: dict[int, tuple[float, int]] = defaultdict(lambda: (0, 0))  # when each passes, and after how many launches
    launches = replayed = awaited = waits = 0
    driver = blocked = gpu = 0.0
    for call in calls:
        driver += _host_microseconds(call, rates) / 1e6
        now, busy = call.seconds + driver + blocked, 0.0
        if call.kind in (Kind.LAUNCH, Kind.LAUNCH_GRAPH):
            before, after = (sums[bisect.bisect_left(firsts, count)] for count in (launches, launches + call.amount))
            busy = after - before + call.amount * rates.kernel_us / 1e6
            launches += call.amount
            replayed += call.amount * (call.kind == Kind.LAUNCH_GRAPH)
            gpu += busy
        elif call.kind in (Kind.UPLOAD, Kind.DOWNLOAD):
            busy = call.amount / rates.bus_gb_per_s / 1e9
        elif call.kind == Kind.COPY:
            busy = 2 * call.amount / rates.memory_gb_per_s / 1e9
            gpu += busy
        elif call.kind == Kind.HOLD_UP_STREAM:
            now = max(now, events[call.amount][0])
        if call.kind != Kind.WAIT_FOR_EVENT:
            idle_from[call.stream] = max(idle_from[call.stream], now) + busy
        if call.kind == Kind.RECORD_EVENT:
            events[call.amount] = idle_from[call.stream], launches if call.stream == 0 else 0
        elif call.kind in (Kind.DOWNLOAD, Kind.WAIT_FOR_EVENT, Kind.WAIT_FOR_STREAM):
            end, covered = events[call.amount] if call.kind == Kind.WAIT_FOR_EVENT else (idle_from[0], launches)
            blocked += max(0, end - now)
            waits += covered > awaited
            awaited = max(awaited, covered)
    return {
        "launches": launches,
        "replayed_launches": replayed,
        "waits": waits,
        "gigabytes": sum(each.moved_bytes for each in work) / 1e9,
        "host_ms": (host_seconds + driver) * 1e3,
        "gpu_ms": gpu * 1e3,
        "modelled_ms": max(host_seconds + driver + blocked, *idle_from.values()) * 1e3,
    }
