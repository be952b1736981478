"""Runs and compiles hand-made tasks, with no engine."""

import itertools
import re
import struct
import subprocess
import tempfile

import torch
import triton

from torch_singa_triton import lowering
from torch_singa_triton.ir.task import H100, View
from torch_singa_triton.launch import compiler, interpreter, packing
from torch_singa_triton.launch.launches import Blank, Pointer, Scalar


def view_of(tensor):
    return View(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride())


def steps_of(task):
    """What csrc/cuda/triton.cpp tells each launch of a recurrence."""
    counts, is_backward = task.attributes.batch_sizes, task.op == "recurrent_grad"
    steps = list(zip(itertools.accumulate(counts, initial=0), counts, strict=False))
    steps = steps[:: -1 if task.attributes.reversed != is_backward else 1] + [(0, 0)] * is_backward
    return [(*step, *before) for before, step in itertools.pairwise([(0, 0), *steps])]


def interpret(launches, tensors, scalars=(), failed_checks=0, guarding_checks=0):
    """`tensors` are the inputs and then the outputs, on the CPU. Scratch memory starts as NaN."""
    tensors = [*tensors, *(torch.full((size,), 255, dtype=torch.uint8) for size in launches.scratch_bytes)]
    failed = torch.tensor(failed_checks)

    def value_of(argument, step):
        if isinstance(argument, Pointer):
            return tensors[argument.operand].data_ptr() + argument.offset
        if isinstance(argument, Scalar):
            return scalars[argument.index]
        if isinstance(argument, Blank):
            blanks = {"failed_checks": [failed.data_ptr()], "guarding_checks": [guarding_checks], "step": step}
            return blanks[argument.source][argument.index]
        return argument

    for launch in launches.launches:
        parameters = packing.parameters(launch)
        for step in steps_of(launches.task) if launch.members_in_row else [None]:
            block = struct.pack(packing.layout(parameters), *(value_of(each.value, step) for each in parameters), 0, 0)
            rows = triton.cdiv(max(step[1::2]), launch.members_in_row) if step else 1
            interpreter.run(launch, (launch.grid[0] * rows, *launch.grid[1:]), block)


def run(task, tensors, scalars=(), target=H100):
    interpret(lowering.candidates(task, target)[0], tensors, scalars)


def compiled_for(launch, target):
    return compiler.compile_variant(compiler.variant_of(launch), target.capability)


def faults_of(launch, target):
    """What is wrong with the compiled kernel. It needs a process without TRITON_INTERPRET."""
    compiled = compiled_for(launch, target)
    ptx = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    declared = re.findall(r"\.param \.[a-z](\d+)", re.search(r"\.entry[^)]*\)", ptx)[0])
    layout = packing.layout(packing.parameters(launch))
    checks = {
        "spills": "STACK:0 " not in usage and "__local_depot" not in ptx,  # the sine has an array of its own
        "needs too much shared memory": compiled.metadata.shared > target.shared_bytes,
        "has other parameters": declared != [str(8 * struct.calcsize(code)) for code in layout],
    }
    config = launch.constants.get("config")
    blocks = (config.queries, config.keys, "TMA" * config.uses_tma) if config else launch.constants.get("tile", "")
    name = f"{compiled.name} {blocks} with {launch.warps} warps"
    return [f"{name} for sm_{target.capability} {fault}" for fault, found in checks.items() if found]
