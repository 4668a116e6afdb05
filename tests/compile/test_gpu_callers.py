"""Every GPU kernel compiled inside callers' programs. `compile_on` checks the buffers that each is given."""

from unittest import mock

import jax
import pytest

from jaxops._cli.check.callers import inside_callers
from jaxops._cli.check.catalogue import OPERATORS
from tests.compile.cases import Case
from tests.compile.gpu_compiler import compile_on

IN_CALLERS = {
    f"{operator}/{caller}": case
    for operator, cases in OPERATORS.items()
    for caller, case in inside_callers(cases["plain"]).items()
}


def for_the_compiler(case):
    specs = [x.spec("gpu") for x in case.inputs]
    return Case(case, lambda _: specs, len(specs) * case.donated, highest=case.precision == "highest")


def on_every_jax(name):
    """The operators whose kernels alias an operand, in the programs where XLA has dropped that."""
    operator, caller = name.split("/")
    aliased = ("paged_cache_store", "kv_cache_update", "lightning_indexer", "sparse_attention")
    return operator in aliased and caller in ("beside-slices", "under-scan", "repeated-operands")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.every_jax] * on_every_jax(name)) for name in IN_CALLERS]
)
def test_every_aliased_operand_is_its_results_buffer(name):
    compiled, _ = compile_on("h100", for_the_compiler(IN_CALLERS[name]))
    assert "mosaic_gpu" in compiled.as_text()


def test_the_check_sees_a_kernel_whose_aliasing_is_dropped():
    jax.clear_caches()
    with (
        mock.patch.object(jax.lax, "optimization_barrier", lambda x: x),
        pytest.raises(AssertionError, match="drops its aliasing"),
    ):
        compile_on("h100", for_the_compiler(IN_CALLERS["paged_cache_store/beside-slices"]))
    jax.clear_caches()
