"""Loads the compiled extension, but only into the torch that it was built for."""

import json
from pathlib import Path
from typing import Any

import torch

_REBUILD = (
    "To rebuild it, run `make build` in a checkout, or reinstall it from its source folder or git URL:\n"
    "    pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps <source>"
)


def _check_build() -> dict[str, Any]:
    try:
        facts = json.loads(Path(__file__).with_name("_build_info.json").read_text())
        built_for = facts["torch"]
    except (OSError, ValueError, KeyError) as error:
        raise ImportError(f"torch_singa in {Path(__file__).parent} has not been compiled. {_REBUILD}") from error
    # Under another torch the extension may well load, and crash much later.
    if built_for != str(torch.__version__):
        raise ImportError(
            f"torch_singa was built for torch {built_for}, and this is torch {torch.__version__}. {_REBUILD}"
        )
    return dict(facts)


build_info = _check_build()
try:
    import torch_singa._C as native
except ImportError as error:
    raise ImportError(f"torch_singa's compiled extension did not load: {error}. {_REBUILD}") from error

__all__ = ["build_info", "native"]
