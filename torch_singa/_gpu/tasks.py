"""Makes a `Task` from the description that csrc/python/gpu.cpp gives. A field that Python does not know raises."""

from typing import Any

from torch_singa_triton.ir import attributes
from torch_singa_triton.ir.task import Instruction, Task, View


def read(description: dict[str, Any]) -> Task:
    fields: dict[str, Any] = dict(description, misaligned=frozenset(description["misaligned"]))
    for operands in ("inputs", "outputs"):
        fields[operands] = tuple(View(**view) for view in fields[operands])
    fields["program"] = tuple(Instruction(**instruction) for instruction in fields["program"])
    type_name = fields.pop("attribute_type")
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in fields["attributes"].items()}
    fields["attributes"] = getattr(attributes, type_name)(**values) if type_name else None
    return Task(**fields)
