"""The candidate that calls cuBLAS or cuDNN through PyTorch; see csrc/aten/vendor.h. An epilogue then runs by itself."""

import dataclasses

from torch_singa._gpu.trial import OPS, epilogue_alone
from torch_singa_triton.codegen.program import HALVES
from torch_singa_triton.elementwise.epilogue import result_matrix, with_result
from torch_singa_triton.elementwise.map import add_map
from torch_singa_triton.ir.attributes import AttentionOptions
from torch_singa_triton.ir.task import ANCHOR_RESULT, Target, Task
from torch_singa_triton.launch.launches import Launches
from torch_singa_triton.reduction.reduce import add_reduction

_WIDEST_HEAD, _HEAD_UNIT = 128, 8  # that cuDNN's attention takes on every GPU


def _suits_cudnn(task: Task) -> bool:
    options, (query, key) = task.attributes_as(AttentionOptions), task.inputs[:2]
    is_plain = not options.masked and not options.drops and query.sizes == key.sizes and query.dtype in HALVES
    return is_plain and query.sizes[3] <= _WIDEST_HEAD and query.sizes[3] % _HEAD_UNIT == 0


def _rounds_result(task: Task) -> bool:
    """Whether the result is used only after it has been rounded to the factors' dtype, as the vendor's is."""
    if task.op != "matmul":
        return True  # PyTorch's convolutions have no wider result
    program = with_result(task)
    loads = {number for number, step in enumerate(program) if step.kind == "load" and step.index == ANCHOR_RESULT}
    uses = [step for step in program if loads.intersection(step.arguments)]
    return all(step.kind != "apply" and not step.function and step.dtype == task.inputs[0].dtype for step in uses)


def candidate(task: Task, target: Target) -> Launches | None:
    # cuDNN plans anew for each size. PyTorch's setting for TF32 may have changed since a task in float32 was recorded.
    if task.op not in OPS or task.sizes_vary or not (task.inputs[0].dtype in HALVES or task.tf32):
        return None
    launches, dtype = Launches(task), task.inputs[0].dtype
    if not (_suits_cudnn(task) if task.op.startswith("attention") else task.tf32 or _rounds_result(task)):
        return None
    if not task.program:
        launches.vendor_result = launches.output(0)
        return launches
    program, matrix = with_result(task), result_matrix(task)
    last = program[-1]
    only_rounds = all(
        step.index == ANCHOR_RESULT if step.kind == "load" else step.kind == "cast" for step in program[:-1]
    )
    is_dense = not last.function and (last.index == 0 or task.outputs[last.index].strides == matrix.strides)
    if only_rounds and is_dense and {step.dtype for step in program} <= {dtype, "float32"}:
        launches.vendor_result = launches.output(last.index)
        return launches

    launches.vendor_result = launches.scratch(dtype, matrix.numel)
    alone = epilogue_alone(task, dtype)
    pointers = launches.operands()[len(task.inputs) - task.epilogue_inputs :]
    pointers.insert(task.epilogue_inputs, launches.vendor_result)
    aliases = task.aliases[len(task.inputs) - task.epilogue_inputs :]
    add = add_reduction if alone.op == "reduce" else add_map
    add(launches, dataclasses.replace(alone, aliases=aliases), pointers, target)
    return launches
