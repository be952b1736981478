"""Hands the extension to buildtools/native_build.py. The rest is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

native_build = runpy.run_path(str(Path(__file__).parent / "buildtools" / "native_build.py"))


class BuildWithNinja(build_ext):
    def run(self) -> None:
        packages = ("torch_singa", "torch_singa_distributed")
        native_build["build"](*(Path(self.get_ext_fullpath(f"{package}._C")).parent for package in packages))


setup(ext_modules=[Extension("torch_singa._C", sources=[])], cmdclass={"build_ext": BuildWithNinja})
