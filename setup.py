"""Builds the CPU kernels. The rest of the package is described in pyproject.toml."""

import importlib.resources
import pathlib

from setuptools import Extension, setup

XLA_HEADERS = importlib.resources.files("jaxlib") / "include"
# No -march and no -ffast-math: the instruction set is chosen at run time, and a NaN must show.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-fvisibility=hidden"]

kernels = Extension(
    "jaxops._cpu._kernels",
    sources=["jaxops/_cpu/native/kernels.cc"],
    depends=sorted(path.as_posix() for path in pathlib.Path("jaxops/_cpu/native").iterdir()),
    extra_compile_args=[*FLAGS, "-isystem", str(XLA_HEADERS)],
    optional=True,  # With no compiler the install goes on, and every call runs on `xla`.
    py_limited_api=True,  # ctypes loads it, so one build serves every Python.
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
