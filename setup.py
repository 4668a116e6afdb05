"""Builds the CPU kernels. The rest of the package is described in pyproject.toml."""

import importlib.resources
import pathlib
import sysconfig

from setuptools import Extension, setup

XLA_HEADERS = importlib.resources.files("jaxlib") / "include"
# No -march and no -ffast-math: the instruction set is chosen at run time, and a NaN must show.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-fvisibility=hidden"]
# ctypes loads the library, so one wheel serves every Python with the stable ABI: all but free-threaded ones.
IS_STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "jaxops._cpu._kernels",
    sources=["jaxops/_cpu/native/kernels.cc"],
    depends=sorted(path.as_posix() for path in pathlib.Path("jaxops/_cpu/native").iterdir()),
    extra_compile_args=[*FLAGS, "-isystem", str(XLA_HEADERS)],
    optional=True,  # With no compiler the install goes on, and every call runs on `xla`.
    py_limited_api=IS_STABLE,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {})
