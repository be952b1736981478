"""Compiles the default kernels of large_tasks.py for an A100 and an H100, and prints their faults.

With `--all` it compiles every candidate, which takes several minutes.
"""

import sys

from large_tasks import RARER_TASKS, TASKS
from lowered import compiled_for, faults_of

from torch_singa_triton import lowering
from torch_singa_triton.ir.task import A100, H100
from torch_singa_triton.launch import compiler

PRODUCTS = ("matmul", "conv", "attention")


def faults(candidate, target):
    task, launches = candidate.task, candidate.launches
    found = [fault for launch in launches for fault in faults_of(launch, target)]
    is_vector = task.op == "matmul" and 1 in task.outputs[0].sizes[-2:]  # memory bounds its speed, and not arithmetic
    if task.op.startswith(PRODUCTS) and not is_vector and (task.tf32 or task.inputs[0].dtype != "float32"):
        is_plain = not any("mma" in compiled_for(launch, target).asm["ptx"] for launch in launches)
        found += ["it uses no tensor cores"] * is_plain
    return [f"{task.op} of {task.inputs[0].dtype}{list(task.inputs[0].sizes)}: {fault}" for fault in found]


if __name__ == "__main__":
    tasks, most = (TASKS + RARER_TASKS, None) if sys.argv[1:] == ["--all"] else (TASKS, 1)
    chosen = [(each, gpu) for task in tasks for gpu in (A100, H100) for each in lowering.candidates(task, gpu)[:most]]
    found = []
    for candidate, target in chosen:
        for fault in faults(candidate, target):
            found.append(fault)
            print(fault, flush=True)
    if found:
        sys.exit(f"{len(found)} faults")
    kernels = {(compiler.variant_of(launch), target) for each, target in chosen for launch in each.launches}
    print(f"{len(chosen)} candidates, with {len(kernels)} kernels\nno faults")
