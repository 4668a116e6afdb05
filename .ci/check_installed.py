"""Checks the jaxops that this Python has installed against its source.

The arguments are the source folder, and the implementation that a decode step must get: cpu or xla.
"""

import importlib.metadata
import pathlib
import re
import sys
import sysconfig

import numpy as np
from jax._src import xla_bridge

import jaxops

SITE = pathlib.Path(sysconfig.get_path("purelib"))
FOLDERS = {"jaxops": "jaxops", "reference": "jaxops/reference", "pallas_kernels": "jaxops/pallas_kernels"}


def check_import() -> None:
    assert pathlib.Path(jaxops.__file__).is_relative_to(SITE), jaxops.__file__
    assert not xla_bridge.backends_are_initialized(), "importing jaxops started a back end"
    kernels = [name for name in sys.modules if name.startswith(("jaxops.pallas", "jax.experimental.pallas"))]
    assert not kernels, f"importing jaxops imported {kernels}"


def check_files(source: pathlib.Path, is_built: bool) -> None:
    """Every source file is installed, and nothing else but the metadata and the command."""
    expected = {"jaxops/py.typed"} | {
        f"{installed}/{path.relative_to(source / folder).as_posix()}"
        for folder, installed in FOLDERS.items()
        for path in (source / folder).rglob("*.py")
    }
    expected |= {"jaxops/_cpu/_kernels.abi3.so"} if is_built else set()
    files = {path.as_posix() for path in importlib.metadata.files("jaxops") or ()}
    others = (f"jaxops-{jaxops.__version__}.dist-info/", "../../../bin/jaxops")
    found = {path for path in files if not path.startswith(others)}
    assert found == expected, f"missing: {sorted(expected - found)}; stray: {sorted(found - expected)}"


def check_accelerator_extras() -> None:
    """From the metadata, since jax loads an installed libtpu, and that must not happen without a TPU."""
    offered = importlib.metadata.metadata("jax").get_all("Provides-Extra") or ()
    required = "\n".join(importlib.metadata.requires("jaxops") or ())
    for extra in ("cuda", "tpu"):
        asked = re.search(rf'^jax\[({extra}\w*)\].*extra == "{extra}"', required, re.M)
        assert asked and asked[1] in offered, f"the extra {extra} asks for none of jax's: {offered}"


def check_an_operator(implementation: str) -> None:
    q, values = np.zeros((1, 1, 1, 1), np.float32), np.float32([1, 3, np.nan, np.inf]).reshape(1, 1, 4, 1)
    for name in ("reference", None):
        assert jaxops.paged_attention(q, values, values, [[0]], [2], implementation=name).item() == 2
    [choice] = jaxops.explain(jaxops.paged_attention, q, values, values, [[0]], [2])
    assert choice.implementation == implementation, choice
    assert implementation == "cpu" or "C++17 compiler" in choice.reason, choice


if __name__ == "__main__":
    check_import()
    check_files(pathlib.Path(sys.argv[1]), is_built=sys.argv[2] == "cpu")
    check_accelerator_extras()
    check_an_operator(sys.argv[2])
