"""Writes docs/ops.md from the kernels that the built extension registers. `make docs` runs it."""

import collections
import re
from pathlib import Path

import torch

import torch_singa  # noqa: F401

PAGE = Path(__file__).resolve().parent.parent / "docs" / "ops.md"
OPENING = """# Native ops

These ATen ops run on our own code. So does whatever PyTorch composes of them, such as `linear`, `matmul`, `einsum` and
the `_foreach` ops. Any other op is a [fallback](usage.md#fallbacks), as is one of these with a dtype or an option that
its recorder does not take. In-place forms are left out of the list. `make docs` writes this page.

| file in `csrc/aten/` | ops |
|---|---|
"""


def page() -> str:
    names_in = collections.defaultdict(set)
    for overload in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        place = re.search(r"^PrivateUse1: .*csrc/aten/(\S+)\.cpp:", torch._C._dispatch_dump(overload), re.MULTILINE)
        if place and not place[1].startswith("fallback/"):
            names_in[place[1]].add(overload.removeprefix("aten::").split(".")[0])
    rows = []
    for file, names in sorted(names_in.items()):
        listed = sorted(name for name in names if not (name.endswith("_") and name[:-1] in names))
        rows.append(f"| `{file}` | {', '.join(f'`{name}`' for name in listed)} |\n")
    return OPENING + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
