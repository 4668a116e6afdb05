"""Ten times the length, the batch or the pool: the program stays the same size, and so does its scratch."""

import jax
import pytest

import jaxops
from tests.support.devices import H100, V5E, on
from tests.support.growth import AXES, USUAL, at_size, grown
from tests.support.implementations import skip_if_jax_is_too_old_for
from tests.support.marks import in_the_rest
from tests.support.operator_table import OPERATORS, each_operator, only_xla


def lowered(name, sizes):
    call, arguments = at_size(name, sizes)
    return jax.jit(call, donate_argnums=0).lower(*arguments)


def equations(jaxpr):
    """What compile time follows. A kernel's body counts too."""
    return len(jaxpr.eqns) + sum(map(equations, jax.extend.core.subjaxprs(jaxpr)))


def program_size(name, sizes):
    call, arguments = at_size(name, sizes)
    return equations(jax.make_jaxpr(call)(*arguments).jaxpr)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    "chip",
    ["xla", *(pytest.param(x, marks=[pytest.mark.kernel, in_the_rest]) for x in ("gpu", "tpu"))],
)
def test_the_program_does_not_grow(chip, name):
    skip_if_jax_is_too_old_for(chip)
    # The TPU's top-k is unrolled over a tile of up to 4096 entries, which blocks fill only with more keys.
    usual = USUAL | ({"S": 32768, "N": 512} if name.endswith("block_indexer") else {})
    with on({"gpu": H100, "tpu": V5E, "xla": ("cpu", "cpu")}[chip]), jaxops.use_implementation(chip):
        small, large = (program_size(name, sizes) for sizes in (usual, grown(*AXES, usual=usual)))
    assert large <= 1.5 * small + 100  # A loop over chunks.


@only_xla
@each_operator(OPERATORS, xla=["paged_cache_store", "paged_attention", "paged_sparse_attention"])
@pytest.mark.usefixtures("quick_compiles")
def test_scratch_ignores_the_pool_and_grows_no_faster_than_the_rest(implementation, name):
    def scratch(*ways):
        return lowered(name, grown(*ways)).compile().memory_analysis().temp_size_in_bytes

    usual = scratch() + (1 << 20)
    assert scratch("pool", "length") <= 11 * usual and scratch("batch") <= 11 * usual
    assert "P" not in "".join(x.axes for x in OPERATORS[name].arrays.values()) or scratch("pool") <= usual


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("device", "name", "sizes", "reason"),
    [
        (H100, "top_k", {"K": 8193, "S": 16384}, "8192"),
        (V5E, "lightning_indexer", {"K": 8193, "S": 16384}, "8192"),
        (H100, "paged_attention", {"D": 512}, "256"),
        (H100, "sparse_attention", {"D": 1024}, "do not fit"),
        (H100, "paged_sparse_attention", {"P": 1 << 24}, "32-bit"),
        (V5E, "paged_sparse_attention", {"K": 16385}, "16384"),
        (V5E, "paged_attention", {"N": 32769}, "32768"),
    ],
)
def test_a_size_past_a_kernels_limit_is_refused_or_goes_to_xla(device, name, sizes, reason):
    skip_if_jax_is_too_old_for(device[1])
    call, arguments = at_size(name, USUAL | sizes)
    with on(device):
        with jaxops.use_implementation(device[1]), pytest.raises(jaxops.UnsupportedError, match=reason):
            jax.eval_shape(call, *arguments)
        choice = jaxops.explain(call, *arguments)[0]
    assert choice.implementation == "xla" and reason in choice.reason
