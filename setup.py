"""Hands the extension to buildtools/native_build.py. The rest is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().with_name("buildtools")))

import native_build
import toolchain


class BuildWithNinja(build_ext):
    def run(self) -> None:
        device, group = (Path(self.get_ext_fullpath(f"{name}._C")).parent for name in native_build.PACKAGES)
        native_build.build(device, group)


# The extension loads only under the release that it was built for.
torch = toolchain.find_torch()
setup(
    install_requires=[f"torch=={torch.release}" if torch else "torch>=2.11", "numpy"],
    ext_modules=[Extension("torch_singa._C", sources=[])],
    cmdclass={"build_ext": BuildWithNinja},
)
