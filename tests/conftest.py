"""Every test runs under strict promotion, and every operator test on each implementation."""

import gc
import itertools
import os

import hypothesis
import hypothesis.strategies
import jax
import pytest
from hypothesis.internal.conjecture import providers

from jaxops._dispatch.operator import OPERATORS
from tests.support import mappings
from tests.support.implementations import (
    CPU,
    CPU_OPERATORS,
    KERNELS,
    PORTABLE,
    execute_gpu_kernels_as_ptx,
    running,
    without_llvm_optimiser,
)
from tests.tiers.plugin import implementation_of, tier_of

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)
# Otherwise a GPU multiplies float32 in TF32 and a TPU in bfloat16, which no tolerance here allows for.
jax.config.update("jax_default_matmul_precision", "highest")
# For this process and those that it starts: several share a GPU, so none may take its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Nor may the commands that the tests run fill the user's compilation cache, or be served from it.
jax.config.update("jax_enable_compilation_cache", False)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
# Most programs here are tiny, and the workers keep the cores busy, so compiling in pieces only costs time.
os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.environ.get('XLA_FLAGS', '')}"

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
# hypothesis also draws the constants in whichever of our modules are loaded, which differs between workers.
providers._get_local_constants = lambda: providers._local_constants


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption(
        "--sweep", type=int, default=2, help="accepted calls of each kernel in the compile check"
    )
    parser.addoption("--tf32", action="store_true", help="multiply float32 on the CPU as a GPU does")
    parser.addoption("--ptx", metavar="CARD", help="execute the GPU kernels' PTX; needs the GPU compiler")


def pytest_configure(config):
    if config.getoption("--ptx"):
        execute_gpu_kernels_as_ptx(config.getoption("--ptx"))
    if config.getoption("--tf32"):
        from tests.support import tf32

        tf32.emulate()


tests_finished = itertools.count(1)


def pytest_runtest_logfinish():
    if next(tests_finished) % 16 == 0:  # Counting them takes as long as a small test.
        mappings.release_above(40_000)


def pytest_sessionfinish():
    gc.freeze()  # Or the collections at exit take longer than xdist waits for a worker.


def lacks_its_kernel(item):
    """`cpu` runs the tests marked `has_cpu_kernel`, and the rows of the operator table that have one.

    `portable` runs those marked `has_portable_kernel`. A row that is only jnp has no GPU or TPU cases.
    """
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    chip, name = implementation_of(item) or parameters.get("chip"), parameters.get("name")
    if chip in ("gpu", "tpu") and isinstance(name, str) and name in OPERATORS:
        return not OPERATORS[name].has_kernel(chip)
    if implementation_of(item) == "portable":
        return not item.get_closest_marker("has_portable_kernel")
    return implementation_of(item) == "cpu" and not (
        item.get_closest_marker("has_cpu_kernel") or item.callspec.params.get("name") in CPU_OPERATORS
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These are no cases at all: they would only repeat `xla`'s or `gpu`'s."""
    items[:] = [item for item in items if not lacks_its_kernel(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[-1]}"
    return report


def compiles_quickly(implementation, item):
    """LLVM's optimiser takes over half of a compilation, and `xla` is what users run with it.

    The rest gets it on the reference too, since it fuses products into sums, which can change a result.
    """
    if jax.default_backend() != "cpu":
        return False
    return implementation == "cpu" or (implementation == "reference" and tier_of(item) != "rest")


@pytest.fixture(
    params=[
        pytest.param("reference", marks=pytest.mark.reference),
        "xla",
        CPU,
        *KERNELS,
        PORTABLE,
    ]
)
def implementation(request):
    if compiles_quickly(request.param, request.node):
        request.getfixturevalue("quick_compiles")
    with running(request.param, bool(request.node.get_closest_marker("shipped"))) as name:
        yield name


@pytest.fixture(params=[*KERNELS, PORTABLE])
def kernel(request):
    with running(request.param, bool(request.node.get_closest_marker("shipped"))) as name:
        yield name


@pytest.fixture
def for_examples(implementation):
    """Calls a function with hypothesis's `data`. Each example is compiled, so there are few."""

    def run(check):
        hypothesis.settings(max_examples=4)(hypothesis.given(hypothesis.strategies.data())(check))()

    return run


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
