"""Runs a test's calls on a named implementation: on its chip, in its interpreter or on the PTX machine."""

import contextlib
import functools

import jax
import pytest

import jaxops
from jaxops._core.config import using_configs
from jaxops._core.jax_internals import INTERPRETERS_NEED, KERNELS_NEED
from jaxops._cpu import library
from jaxops._dispatch.operator import OPERATORS

KERNELS = [pytest.param(name, marks=pytest.mark.kernel) for name in ("gpu", "tpu")]
CPU = pytest.param("cpu", marks=pytest.mark.cpu)
PORTABLE = pytest.param("portable", marks=pytest.mark.kernel)
CPU_OPERATORS = [
    name for name, operator in OPERATORS.items() if operator.has_kernel("cpu") and not operator.forward
]

_as_ptx = None


def execute_gpu_kernels_as_ptx(gpu):
    """From now on `running("gpu")` uses the PTX machine. That needs the GPU compiler."""
    global _as_ptx
    from tests.support.ptx.launch import as_ptx

    _as_ptx = functools.partial(as_ptx, gpu)


def skip_if_jax_is_too_old_for(name):
    if name not in ("gpu", "tpu") or (name == "gpu" and _as_ptx):
        return
    needed = KERNELS_NEED if jax.default_backend() == name else INTERPRETERS_NEED
    if jax.__version_info__ < needed:
        pytest.skip(f"the {name} kernels need jax {needed} here; this is {jax.__version__}")


def skip_unless_on_a_cpu_with_its_kernels():
    if jax.default_backend() != "cpu":
        pytest.skip("the default device is no CPU")
    try:
        library.load()
    except jaxops.UnsupportedError as missing:
        pytest.skip(str(missing))


@contextlib.contextmanager
def running(name, shipped=False):
    """Names an implementation. A kernel runs on its chip if that is the default device, else interpreted.

    The interpreter is slow, so there a kernel gets a small config, unless the `shipped` one is asked for.
    `"portable"` stands for the GPU kernels that every card but Hopper takes, and gives `"gpu"`.
    """
    portable = name == "portable"
    name = "gpu" if portable else name
    skip_if_jax_is_too_old_for(name)
    if name == "cpu":
        skip_unless_on_a_cpu_with_its_kernels()
    with contextlib.ExitStack() as stack:
        stack.enter_context(jaxops.use_implementation(jaxops.Tuned(name, portable=1) if portable else name))
        if name == "gpu":  # These kernels keep 16 bits at the default precision, which is how users run them.
            stack.enter_context(jax.default_matmul_precision(None))
        if name == "gpu" and _as_ptx:
            stack.enter_context(_as_ptx())
        elif name in ("gpu", "tpu") and jax.default_backend() != name:
            stack.enter_context(_interpreted(shipped, portable))
        yield name


@contextlib.contextmanager
def _interpreted(shipped, portable):
    # These import Pallas's interpreters and the kernels, which an older jax cannot load.
    from tests.support import interpreters
    from tests.support.small_configs import AMPERE, CARD, SMALL

    with (
        jax.default_device(jax.devices("cpu")[0]),
        jaxops.interpret(),
        interpreters.checked(),
        without_llvm_optimiser(),
        using_configs(AMPERE if portable else CARD, *() if shipped else SMALL),
    ):
        yield


@contextlib.contextmanager
def without_llvm_optimiser():
    """Compiles faster, into slower code. XLA's own passes stay the usual ones."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
