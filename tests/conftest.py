"""Every test runs under strict promotion, and every operator test on each implementation."""

import contextlib
import gc
import os

import hypothesis
import hypothesis.strategies
import jax
import pytest

import jaxops
from jaxops._core.config import using_configs
from jaxops._core.jax_internals import INTERPRETERS_NEED, KERNELS_NEED

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)
# Otherwise a GPU multiplies float32 in TF32 and a TPU in bfloat16, which no tolerance here allows for.
jax.config.update("jax_default_matmul_precision", "highest")
# For this process and those that it starts: several share a GPU, so none may take its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Tracing makes many objects that live on in jax's caches, and each full collection walks them all.
gc.set_threshold(100_000, 50, 100)

hypothesis.settings.register_profile(
    "jaxops",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("jaxops")

as_ptx = None


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption(
        "--thorough", action="store_true", help="run the tests marked thorough on every implementation"
    )
    parser.addoption(
        "--sweep", type=int, default=3, help="accepted calls of each kernel in the compile check"
    )
    parser.addoption("--tf32", action="store_true", help="multiply float32 on the CPU as a GPU does")
    parser.addoption(
        "--ptx", action="store_true", help="execute the GPU kernels' PTX; needs the GPU compiler"
    )


def pytest_configure(config):
    global as_ptx
    if config.getoption("--ptx"):
        from tests.support.ptx.launch import as_ptx
    if config.getoption("--tf32"):
        from tests.support import tf32

        tf32.emulate()


def pytest_sessionfinish():
    gc.freeze()  # Or the collections at exit take longer than xdist waits for a worker.


def waits_for_thorough(item):
    marker = item.get_closest_marker("thorough")
    if marker is None or any(text in item.name for text in marker.kwargs.get("but", ())):
        return False
    on_xla = hasattr(item, "callspec") and item.callspec.params.get("implementation") == "xla"
    return not (on_xla and marker.kwargs.get("xla", True))


def is_left_out_on_a_chip(item):
    """The other chip's kernels would only be interpreted, as they are on any CPU."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    named = {params.get(x) for x in ("implementation", "kernel")} & {"gpu", "tpu"}
    return bool(named - {jax.default_backend()})


def pytest_collection_modifyitems(config, items):
    """Each new shape takes seconds to compile, so on a CPU the less usual cases run only on `xla`."""
    if config.getoption("--thorough"):
        return
    left_out = set(
        filter(waits_for_thorough if jax.default_backend() == "cpu" else is_left_out_on_a_chip, items)
    )
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[-1]}"
    return report


@contextlib.contextmanager
def running(name, shipped=False):
    """Names an implementation. A kernel runs on its chip if that is the default device, else interpreted.

    The interpreter is slow, so there a kernel gets a small config, unless the `shipped` one is asked for.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(jaxops.use_implementation(name))
        if name == "gpu":  # These kernels keep 16 bits at the default precision, which is how users run them.
            stack.enter_context(jax.default_matmul_precision(None))
        if name == "gpu" and as_ptx:
            stack.enter_context(as_ptx())
        elif name in ("gpu", "tpu"):
            on_chip = jax.default_backend() == name
            needed = KERNELS_NEED if on_chip else INTERPRETERS_NEED
            if jax.__version_info__ < needed:
                pytest.skip(f"the {name} kernels need jax {needed} here; this is {jax.__version__}")
            if not on_chip:
                stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
                stack.enter_context(jaxops.interpret())
                stack.enter_context(interpreter_checks())
                stack.enter_context(without_llvm_optimiser())
                stack.enter_context(configs(shipped))
        yield name


@contextlib.contextmanager
def interpreter_checks():
    from tests.support import interpreters

    with interpreters.checked():
        yield


def configs(shipped):
    from tests.support.small_configs import CARD, SMALL

    return using_configs(CARD, *() if shipped else SMALL)


KERNELS = [pytest.param(name, marks=pytest.mark.kernel) for name in ("gpu", "tpu")]


@pytest.fixture(params=["reference", "xla", *KERNELS])
def implementation(request):
    with running(request.param, bool(request.node.get_closest_marker("shipped"))) as name:
        yield name


@pytest.fixture(params=KERNELS)
def kernel(request):
    with running(request.param, bool(request.node.get_closest_marker("shipped"))) as name:
        yield name


@pytest.fixture
def for_examples(implementation):
    """Calls a function with hypothesis's `data`. Kernels compile slowly, so they get fewer examples."""

    def run(check):
        count = 4 if implementation in ("gpu", "tpu") else 8
        hypothesis.settings(max_examples=count)(hypothesis.given(hypothesis.strategies.data())(check))()

    return run


@contextlib.contextmanager
def without_llvm_optimiser():
    """XLA's own passes stay the usual ones."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def quick_compiles():
    """For suites of many tiny programs."""
    with without_llvm_optimiser():
        yield


@pytest.fixture(scope="session")
def subprocess_env():
    """The environment in which a child process imports this checkout."""
    checkout = os.path.dirname(os.path.dirname(__file__))
    return {**os.environ, "PYTHONPATH": checkout, "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
