"""Lets the running Python import this checkout from any folder, and find its entry points, with no compiling.

Given a folder, it writes there and not into the environment, and prints the PYTHONPATH that is then needed.
"""

import site
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = Path(sys.argv[1] if sys.argv[1:] else site.getsitepackages()[0]).resolve()
    packages.mkdir(parents=True, exist_ok=True)
    folders = [ROOT, *((ROOT / path).parent for path in settings["tool"]["setuptools"]["package-dir"].values())]
    (packages / "torch_singa_checkout.pth").write_text("".join(f"{folder}\n" for folder in folders))

    record = packages / "torch_singa_checkout-0.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_singa_checkout\nVersion: 0\n")
    lines = []
    for group, points in settings["project"]["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (record / "entry_points.txt").write_text("\n".join(lines) + "\n")
    if sys.argv[1:]:
        print(*folders, packages, sep=":")
