"""Pages with a scale for each token through the real compiler, and their forms on the PTX machine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._cli.cases.attention import attention, latent
from jaxops._cli.cases.inputs import FP8, K
from jaxops._cli.cases.scaled import DEEPSEEK, FP8_HEADS, INT8_HEADS, beside_scales, in_storage
from jaxops._cli.cases.sparse import LATENT, Heads, paged
from jaxops.pallas_kernels.gpu.lib.codes import OwnRow
from tests.compile.cases import Case, Spec, for_compiler, ints
from tests.compile.gpu_compiler import automatic_kernels
from tests.support.devices import laid_out_for
from tests.support.marks import in_the_rest, in_the_rest_but
from tests.support.oracle import BF16, F32
from tests.support.ptx.launch import as_ptx
from tests.support.scaled_rows import E5M2, INT8, PROBLEMS, Problem

LONG = [32 * K] * 64
LARGE = {
    "int8 decode": in_storage(attention(LONG, 1), INT8_HEADS),
    "fp8 prefill": in_storage(attention(LONG[:8], 512), FP8_HEADS),
    "plain fp8 decode, heads of 64": beside_scales(attention(LONG, 1, dim=64), FP8, 32),
    "latent decode": in_storage(latent(LONG, 1, 16), DEEPSEEK),
    "sparse latent": in_storage(paged(LONG, 1, 2048, LATENT), DEEPSEEK),
    "sparse plain int8": beside_scales(paged(LONG, 1, 2048, Heads(32, 8, 128)), jnp.int8, 128),
}
PAIRS = [(card, name) for card in ("h100", "rtx4090") for name in LARGE] + [("a100", "latent decode")]


@pytest.mark.parametrize(("card", "name"), in_the_rest_but([("h100", "int8 decode")], PAIRS))
def test_the_automatic_choice_reads_the_pool_where_it_lies_with_no_spills(card, name):
    reports = automatic_kernels(card, for_compiler(LARGE[name]))
    (report,) = (x for x in reports if "attention" in x.name)
    assert report.count(r"LDGSTS\.E\.BYPASS\.128") and report.count("HGMMA" if card == "h100" else "HMMA")
    assert not report.spilled_bytes and not report.warnings


FORMS = [
    *(("h100", x) for x in ("DeepSeek's latent", "plain int8, float32 queries", "heads of 96, pages of 24")),
    *(("h100", x) for x in ("wide channels, float32 queries", "e5m2, float16 queries")),
    *(("rtx4090", x) for x in ("DeepSeek's latent", "plain latent")),
    *(("a100", x) for x in ("plain fp8", "e5m2, float16 queries", "wide channels among the values")),
]


def attend_as_ptx(card, name):
    with laid_out_for("gpu"), as_ptx(card, multiprocessors=1), jaxops.use_implementation("gpu"):
        Problem((150, 37), **PROBLEMS[name]).check_attention()


@pytest.mark.parametrize(("card", "name"), in_the_rest_but(FORMS[:1], FORMS))
def test_attention_on_the_ptx_machine(card, name):
    attend_as_ptx(card, name)


@in_the_rest
def test_a_row_that_keeps_its_first_scale_is_noticed_there(monkeypatch, request):
    """The interpreter has a stand-in for this code, so `tests/mutants` cannot plant the fault."""
    monkeypatch.setattr(OwnRow, "_has_new_scale", lambda _, piece: piece == 0)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        attend_as_ptx(*FORMS[0])


@in_the_rest
@pytest.mark.parametrize(
    ("card", "name"), [("h100", "DeepSeek's latent"), ("h100", "plain fp8"), ("rtx4090", "int8")]
)
def test_sparse_attention_on_the_ptx_machine(card, name):
    with laid_out_for("gpu"), as_ptx(card, multiprocessors=1), jaxops.use_implementation("gpu"):
        Problem((330,), **PROBLEMS[name]).check_sparse_attention(slots=200)


@in_the_rest
@pytest.mark.parametrize(("card", "codes"), [("h100", INT8), ("a100", FP8), ("a100", E5M2)])
def test_every_code_is_widened_exactly(card, codes):
    """With one key, the result is its value. The codes that are not finite are among them."""
    v = np.arange(256, dtype=np.uint8).view(codes).reshape(1, 4, 1, 64).repeat(16, 2)
    scales = np.full((1, 4, 16, 1), 0.25, F32)
    with as_ptx(card), jaxops.use_implementation("gpu"):
        q, k = np.zeros((1, 1, 4, 64), BF16), np.zeros_like(v)
        out = jaxops.paged_attention(q, k, v, [[0]], [1], k_scale=scales, v_scale=scales)
    np.testing.assert_array_equal(np.float32(out[0, 0]), v[0, :, 0].astype(F32) / 4)


@in_the_rest
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_a_query_has_the_same_bits_alone_and_in_a_batch(card):
    with laid_out_for("gpu"), as_ptx(card), jaxops.use_implementation("gpu"), jaxops.batch_invariant():
        problem = Problem((40, 600), queries=3, heads=(4, 1))
        pages, table = problem.pages, problem.table
        batch = jaxops.paged_attention(problem.q, *pages, table, [40, 600], layer=1, return_lse=True)
        alone = jaxops.paged_attention(problem.q[1:, 1:2], *pages, table[1:], [599], layer=1, return_lse=True)
    assert all(
        np.asarray(x[1, 1]).tobytes() == np.asarray(y[0, 0]).tobytes()
        for x, y in zip(batch, alone, strict=True)
    )


@in_the_rest
@pytest.mark.parametrize("kind", [jaxops.PagedKVCache, jaxops.KVCache])
def test_a_donated_step_copies_no_cache(kind):
    def step(cache, k, q, layer):
        cache = cache.extend(1)[0].write(layer, k, k)
        return cache, cache.attend(layer, q)

    sizes = dict(layers=4, sequences=16, max_len=8 * K, kv_heads=8, head_dim=128)
    sizes |= dict(pages=2 * K) if kind is jaxops.PagedKVCache else {}
    with laid_out_for("gpu"):
        cache = jax.eval_shape(lambda: kind.create(**sizes, **INT8_HEADS._asdict()))
    k, q = (Spec((16, 1, heads, 128), BF16) for heads in (8, 32))
    case = Case(step, lambda _: (cache, k, q, ints()), donated=1, scratch=cache.nbytes // 50)
    assert any("attention" in report.name for report in automatic_kernels("h100", case))
