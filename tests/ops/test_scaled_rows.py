"""The paged operators on pages with a scale for each token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import oracle
from tests.support.attention_checks import random_trees
from tests.support.devices import H100, V5E, laid_out_for, on
from tests.support.implementations import CPU
from tests.support.marks import in_ci, in_the_rest, needs_the_kernels
from tests.support.oracle import BF16, F16, F32, FP8, f64, normal
from tests.support.scaled_rows import INT8, PROBLEMS, Problem

ODD = dict(dims=(13, 8), block=5, wide=3, page_size=7)


def cases(test, ci):
    """`test` and `ci` are in those tiers on `xla` and `cpu`. CI has the first on the TPU's kernel too."""
    tiers = dict.fromkeys(PROBLEMS, "rest") | {test: "test"} | dict.fromkeys(ci, "ci")
    return [
        pytest.param(x, marks=pytest.mark.tier("rest", xla=tier, tpu="ci" if x == test else "rest"))
        for x, tier in tiers.items()
    ]


def is_refused(implementation, problem, check):
    """Whether this is a call that a TPU kernel does not take, for which it must then give the reason."""
    if implementation != "tpu" or (problem.form == "cache" and problem.dtype != F16):
        return False
    with pytest.raises(jaxops.UnsupportedError, match=r"a cache's own storage|cannot load float16"):
        check()
    return True


@pytest.mark.has_cpu_kernel
@pytest.mark.has_portable_kernel
@pytest.mark.parametrize("name", cases(test="int8", ci=["plain fp8"]))
def test_attention(implementation, name):
    problem = Problem((150, 0, 37), queries=2, **PROBLEMS[name])
    if not is_refused(implementation, problem, problem.check_attention):
        problem.check_attention()


@pytest.mark.has_cpu_kernel
@pytest.mark.has_portable_kernel
@pytest.mark.parametrize("name", cases(test="DeepSeek's latent", ci=["plain fp8"]))
def test_sparse_attention(implementation, name):
    problem = Problem((150, 37), **PROBLEMS[name])
    if not is_refused(implementation, problem, lambda: problem.check_sparse_attention(slots=140)):
        problem.check_sparse_attention(slots=140)


@in_the_rest
@pytest.mark.has_cpu_kernel
@pytest.mark.has_portable_kernel
@pytest.mark.parametrize("form", ["cache", "plain"])
def test_masks_blocks_and_packed_queries(implementation, form):
    problem = Problem((150, 70), queries=40, form=form)
    if is_refused(implementation, problem, problem.check_attention):
        return
    problem.check_attention(window=50, soft_cap=3.0, sinks=F32([0, 1, 2, 3]))
    problem = Problem((150, 70), queries=3, page_size=64, form=form)
    problem.check_attention(tree_mask=random_trees(2, 3))
    problem.check_sparse_attention(slots=2, block_size=64)
    problem.check_sparse_attention(slots=9, block_size=4, packed=True)


@in_the_rest
@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize("implementation", ["reference", "xla", CPU], indirect=True)
@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_rows_of_any_size_in_each_device_s_layout(implementation, platform):
    with laid_out_for(platform):
        problem = Problem((30, 9), dtype=F32, **ODD)
    assert problem.pages[0].data.shape[-1] == {"cpu": 24, "gpu": 32, "tpu": 128}[platform]
    problem.check_attention()
    problem.check_sparse_attention(slots=12)


@in_the_rest
def test_only_the_keys_have_scales_for_each_token():
    problem = Problem((30, 9), form="plain", codes=FP8, dtype=F32)
    problem.keywords["v_scale"], problem.real[1] = 0.01, f64(problem.pages[1][1]) * 0.01
    problem.check_attention()
    problem.check_sparse_attention(slots=12)


@in_the_rest
@pytest.mark.parametrize(
    "implementation", ["reference", "xla", pytest.param("gpu", marks=pytest.mark.kernel)], indirect=True
)
def test_load_and_store(implementation):
    problem = Problem((30, 9), wide=32)
    pool, table = problem.pages[0], problem.table
    want = oracle.paged_cache_load(problem.real[0], table, [30, 9], 32, "BGDS")
    got = jaxops.paged_cache_load(pool, table, [30, 9], max_len=32, layout="BGDS", scale=2, layer=1)
    assert got.dtype == F32
    np.testing.assert_allclose(got, 2 * want, 1e-6, equal_nan=False)

    rows = normal(0, (2, 2, 2, 64))
    pool = jaxops.paged_cache_store(pool, table, rows, [15, 7], layer=1)
    want = oracle.paged_cache_store(problem.real[0], table, rows, [15, 7])
    got = jaxops.paged_cache_load(pool, table, [30, 9], max_len=32, layer=1)
    np.testing.assert_allclose(got, oracle.paged_cache_load(want, table, [30, 9], 32), atol=0.02)

    codes = np.arange(-128, 128).astype(INT8).reshape(2, 1, 2, 64)
    plain = jaxops.paged_cache_store(np.zeros((4, 2, 16, 64), INT8), table, codes, [15, 7])
    oracle.assert_same(plain, oracle.paged_cache_store(np.zeros(plain.shape), table, codes, [15, 7]))


@in_the_rest
@pytest.mark.parametrize("codes", [INT8, FP8])
def test_an_indexer_scores_the_real_keys(codes):
    problem = Problem((40,), heads=(3, 1), codes=codes, dtype=F32)
    weights = normal(4, (1, 1, 3))
    step = (problem.table, [40])
    scores, indices = jaxops.paged_lightning_indexer(
        problem.q, problem.pages[0], weights, *step, top_k=5, layer=1
    )
    keys = oracle.paged_cache_load(problem.real[0], *step, 40)[0, :, 0]
    want = (keys @ f64(problem.q[0, 0]).T).clip(0) @ weights[0, 0]
    np.testing.assert_allclose(scores[0, 0], np.sort(want)[:-6:-1], 1e-4, 1e-4)
    np.testing.assert_allclose(want[indices[0, 0]], scores[0, 0], 1e-4, 1e-4)


@in_the_rest
def test_plain_pages_under_vmap_and_sharded_by_head_or_by_position():
    problem = Problem((30, 9), form="plain", dtype=F32)
    arrays = (problem.q, *problem.pages, problem.keywords["k_scale"], problem.keywords["v_scale"])

    def attend(q, k, v, k_scale, v_scale):
        return jaxops.paged_attention(
            q, k, v, problem.table, [30, 9], k_scale=k_scale, v_scale=v_scale, layer=1
        )

    want, _ = oracle.paged_attention(problem.q, *problem.real, problem.table, [30, 9])
    mapped = jax.vmap(attend, (None, None, None, None, 0))(*arrays[:4], np.stack([arrays[4], 2 * arrays[4]]))
    np.testing.assert_allclose(mapped, [want, 2 * want], atol=2e-4)
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        out = jax.jit(attend)(*jax.device_put(arrays, jax.P(None, None, "x")))
        by_position = jax.jit(attend)(arrays[0], *jax.device_put(arrays[1:], jax.P(None, None, None, "x")))
    assert out.sharding.spec[2] == "x"
    np.testing.assert_allclose([out, by_position], [want, want], atol=2e-4)


@in_ci
@needs_the_kernels
@pytest.mark.parametrize("device", [H100, V5E])
def test_a_kernel_that_cannot_read_the_scales_is_not_chosen(device):
    problem = Problem((40,), heads=(4, 1), codes=FP8)
    pool, step = problem.pages[0], (problem.table, [40])

    def calls(q):
        jaxops.paged_lightning_indexer(q, pool, q[..., 0], *step, top_k=4, layer=1)
        if device == V5E:
            jaxops.paged_attention(q, pool, pool, *step, layer=1)
            jaxops.paged_sparse_attention(q, pool, pool, *step, [[[0]]], layer=1)

    with on(device):
        choices = jaxops.explain(calls, problem.q)
    assert choices and all(x.implementation == "xla" and "scale for each token" in x.reason for x in choices)


@in_the_rest
@needs_the_kernels
@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        (dict(block=8), "8 channels share a scale"),
        (dict(wide=32), "32 codes and 32 wide channels"),
        (dict(form="plain", codes=FP8), "only one of the keys and the values"),
    ],
)
def test_a_gpu_says_which_rows_it_does_not_take(sizes, reason):
    problem = Problem((40,), **sizes)
    arguments = (problem.q, *problem.pages, problem.table, [40])
    with on(H100):
        (choice,) = jaxops.explain(jaxops.paged_attention, *arguments, **problem.keywords | {"v_scale": None})
    assert choice.implementation == "xla" and reason in choice.reason


def _attend(k=None, v=None, **scales):
    k = np.zeros((3, 2, 4, 8), FP8) if k is None else k
    return jaxops.paged_attention(np.zeros((1, 1, 2, 8), F32), k, k if v is None else v, [[0]], [1], **scales)


def _storage():
    sizes = dict(layers=1, pages=3, sequences=1, max_len=4, kv_heads=2, head_dim=8, page_size=4)
    return jax.eval_shape(lambda: jaxops.PagedKVCache.create(**sizes, dtype=INT8, scale_block=4)).keys


SCALES, CODES = np.ones((3, 2, 4, 2), F32), np.zeros((3, 2, 4, 8), INT8)
BAD_CALLS = {
    r"k_pages is int8, which needs a k_scale of \[3, 2, 4, 8 // n\]": lambda: _attend(CODES, k_scale=0.5),
    "v_pages is int8, which needs a v_scale": lambda: _attend(CODES, k_scale=SCALES),
    r"k_scale has shape \(3, 2, 4, 3\)": lambda: _attend(k_scale=np.ones((3, 2, 4, 3), F32)),
    r"v_scale has shape \(3, 2, 4\)": lambda: _attend(v_scale=SCALES[..., 0]),
    "k_pages is bfloat16; expected fp8 or int8": lambda: _attend(CODES.astype(BF16), k_scale=SCALES),
    "k_scale is bfloat16; expected float32": lambda: _attend(k_scale=SCALES.astype(BF16)),
    "pass k_scale alone": lambda: _attend(v=4, k_scale=SCALES, v_scale=2.0),
    "the keys' first 4 channels": lambda: _attend(v=4, v_scale=SCALES),
    "k_pages is a cache's storage": lambda: _attend(_storage(), k_scale=SCALES[None], layer=0),
    "update is float32, but pages is int8": lambda: jaxops.paged_cache_store(
        CODES, [[0]], jnp.ones((1, 1, 2, 8)), 0
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
