"""The portable kernels, and those with no matmul, through the real compiler for every card.

On an H100 the portable kernels are named.
"""

import subprocess
import sys

import jax
import pytest

import jaxops
from tests.compile.cases import GROUPS, assert_no_cache_is_copied, cases_of, first_of_each_kind
from tests.compile.gpu_compiler import GPUS, compile_on
from tests.support.marks import in_the_rest_but

CASES = {name: case for group in GROUPS for name, case in cases_of(group, "gpu").items() if case.tuned}
WITHOUT_MATMUL = {"merge_splits", "top_k", "quant_rms_norm", "sum"}
WITHOUT_MATMUL |= {"paged_cache_load", "paged_cache_store", "kv_cache_shift"}
# The KiB of shared memory that the cases need which do not fit every card.
NEEDS = {"training-latent-32K": 227, "warmup-latent-32K": 163, "paged-latent-fp8": 163, "top_k-k8192": 163}
NEEDS |= {"attention-latent-decode-fp8": 163, "range-latent-8K": 163, "range-compressed-32K": 163}
# The bytes that the few kernels spill which do, all on Blackwell: before jax 0.12, and from it on.
SPILLS = {
    ("b200", "training-latent-32K", "sparse_attention_grad"): (56, 8),
    ("b200", "attention-decode-page256-d256", "paged_attention"): (8, 0),
    ("b200", "attention-latent-decode-fp8", "latent_attention"): (40, 24),
    ("b200", "range-grouped-32K", "range_dq"): (24, 16),
    ("rtx5090", "range-grouped-32K", "range_dq"): (0, 24),
}
# One card for each size of shared memory. The others have the plans of one of these, on other instructions.
EVERY_PLAN = ("a100", "rtx4090", "b200")


def each_card_and_case():
    """CI builds the first case of each kind for one of the three, in turn, and fp8 decode for every card."""
    firsts = [name for name in CASES if name in first_of_each_kind(CASES)]
    usual = {(EVERY_PLAN[i % 3], name) for i, name in enumerate(firsts)}
    usual |= {(card, "attention-decode-fp8") for card in GPUS}
    pairs = [(card, name) for card in GPUS for name in (CASES if card in EVERY_PLAN else firsts)]
    return in_the_rest_but(usual, sorted({*pairs, *usual}))


@pytest.mark.parametrize(("card", "name"), each_card_and_case())
def test_builds_with_no_spills_and_no_copy(card, name):
    case = CASES[name]
    named = jaxops.Tuned("gpu", portable=1) if card == "h100" else "gpu"
    if NEEDS.get(name, 0) << 10 > GPUS[card][3]:
        with pytest.raises(jaxops.UnsupportedError, match="shared memory"):
            compile_on(card, case, named)
        return
    compiled, reports = compile_on(card, case, named)
    assert_no_cache_is_copied(compiled, case)
    assert reports
    for report in reports:
        assert not report.warnings, report.name
        allowed = SPILLS.get((card, name, report.name), (0, 0))[jax.__version_info__ >= (0, 12)]
        assert report.spilled_bytes <= allowed, report.name
        assert not report.count("(HGMMA|UTMALDG|UBLKRED|USETMAXREG)")
        if report.name not in WITHOUT_MATMUL:
            assert report.count("HMMA") and report.count("LDSM") and report.count(r"LDGSTS\.E\.BYPASS\.128")


@pytest.mark.parametrize("card", EVERY_PLAN)
def test_decode_with_heads_of_128_has_two_blocks_on_an_sm_and_128_products_a_tile(card):
    _, reports = compile_on(card, CASES["attention-decode-64x8K"])
    (report,) = (x for x in reports if x.name == "paged_attention")
    assert report.resident_blocks(GPUS[card][3]) == 2
    assert 0 < 4 * report.count("HMMA") <= 128  # Each of four warps runs each instruction once a tile.


DESCRIBED_A100 = """
import jax, jax.numpy as jnp, jaxops
from jaxops._cli.described_gpus import devices

sharding = jax.NamedSharding(jax.sharding.Mesh(devices("a100"), ("x",)), jax.P())
pages = (8, 2, 64, 64), jnp.bfloat16
types = [((1, 1, 4, 64), jnp.bfloat16), pages, pages, ((1, 2), jnp.int32), ((1,), jnp.int32)]
arguments = [jax.ShapeDtypeStruct(*x, sharding=sharding) for x in types]
assert "mosaic_gpu" in jax.jit(jaxops.paged_attention).lower(*arguments).compile().as_text()
"""


def test_a_users_process_compiles_for_a_described_a100(subprocess_env):
    """With none of this folder's patches, and with the mesh known only from the arguments."""
    subprocess.run([sys.executable, "-c", DESCRIBED_A100], env=subprocess_env, check=True)
