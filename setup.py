"""Drives CMakeLists.txt. The metadata is in pyproject.toml."""

import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        options = [
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        # A fresh tree each time: CMake's cache would remember tools from pip's last, deleted, build environment.
        with tempfile.TemporaryDirectory() as tree:
            self.spawn(["cmake", "-S", str(Path(__file__).resolve().parent), "-B", tree, "-G", "Ninja", *options])
            self.spawn(["cmake", "--build", tree])


setup(ext_modules=[Extension("fgvc_fast._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
