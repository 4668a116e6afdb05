"""`block_indexer`, its gradient, and its paged form."""

import functools

import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.pool import as_pool
from tests.support import indexer_oracle as oracle
from tests.support.indexer_oracle import assert_near, assert_selects, grid, operands
from tests.support.marks import in_ci, in_the_rest, unusual, unusual_case, usual_on
from tests.support.oracle import BF16, F32, FP8, paginate

pytestmark = [pytest.mark.has_cpu_kernel, pytest.mark.has_portable_kernel]


def check(q, k, block_size, top_k, **options):
    got = jaxops.block_indexer(q, k, block_size=block_size, top_k=top_k, **options)
    chex.assert_type(got, [jnp.float32, jnp.int32])
    assert_selects(got, oracle.block_indexer(q, k, block_size, top_k, **options))
    return got


def test_lengths_at_tile_edges_and_padding_that_holds_nan(implementation):
    q, k, _ = operands(3, 3, 330, heads=4, dim=32, dtype=BF16)
    q_lengths, k_lengths = np.array([3, 2, 0]), np.array([321, 129, 64])
    for b in range(3):
        q[b, q_lengths[b] :] = k[b, k_lengths[b] :] = np.nan
    check(q, k, 128, 2, q_lengths=q_lengths, k_lengths=k_lengths)


@in_the_rest
@pytest.mark.parametrize(
    ("block_size", "dtype"), [(4, BF16), (7, F32), (16, FP8), (96, BF16), (10**12, BF16)]
)
def test_blocks_of_any_size(implementation, block_size, dtype):
    q, k, _ = operands(1, 5, 130, heads=2, dtype=dtype)
    got = jaxops.block_indexer(q, k, block_size=block_size, top_k=3, sorted=False)
    assert_selects(got, oracle.block_indexer(q, k, min(block_size, 130), 3, sorted=False))


@unusual
def test_many_heads_of_queries_in_chunks_with_ranges_and_kept_blocks(implementation):
    q, k, _ = operands(1, 70, 400, heads=3, dim=32, dtype=BF16)
    start = np.random.default_rng(0).integers(-20, 50, (1, 70))
    check(q, k, 32, 4, keep_first=1, keep_last=2, key_range=(start, np.where(start > 45, 0, 390)))


@in_the_rest
def test_a_score_is_not_rectified_and_one_that_is_not_finite_keeps_its_block(implementation):
    k = np.array([-3, -2, -np.inf, -np.inf, 1, np.nan, 0, np.inf], BF16).repeat(4).reshape(1, 32, 1)
    scores, blocks = check(np.ones((1, 1, 1, 1), BF16), k, 8, 5)
    assert blocks.ravel().tolist() == [2, 3, 0, 1, -1] and scores.ravel()[2:4].tolist() == [-2, -np.inf]


@pytest.mark.parametrize("sizes", [(0, 2, 5, 3), (2, 0, 5, 3), (2, 2, 0, 3), (2, 2, 5, 0)])
@usual_on("xla")
def test_empty_sizes(implementation, sizes):
    q, k, _ = operands(*sizes[:3])
    check(q, k, 2, sizes[3])
    index = functools.partial(jaxops.block_indexer, block_size=2, top_k=sizes[3])
    gradients = jax.grad(lambda q, k: index(q, k)[0].sum(), (0, 1))(q, k)
    chex.assert_trees_all_equal(gradients, (np.zeros_like(q), np.zeros_like(k)))


@in_the_rest
def test_any_sizes_and_masks(implementation, for_examples):
    def example(data):
        limits = {"batch": 2, "queries": 20, "keys": 200, "heads": 5, "dim": 140}
        sizes = {name: data.draw(st.integers(1, limit), label=name) for name, limit in limits.items()}
        lengths = st.lists(st.integers(-1, 210), min_size=sizes["batch"], max_size=sizes["batch"])
        options = {name: data.draw(st.booleans(), label=name) for name in ("causal", "sorted")}
        options |= {name: data.draw(st.integers(0, 1), label=name) for name in ("keep_first", "keep_last")}
        q, k, _ = operands(**sizes, dtype=data.draw(st.sampled_from([F32, BF16])))
        block_size, top_k = data.draw(st.sampled_from([8, 24, 32, 128])), data.draw(st.integers(2, 9))
        check(q, k, block_size, top_k, q_lengths=sizes["queries"], k_lengths=data.draw(lengths), **options)

    for_examples(example)


@pytest.mark.parametrize(
    ("block_size", "dtype"),
    [pytest.param(32, BF16, marks=[in_ci, usual_on("xla", "cpu")]), pytest.param(5, F32, marks=in_the_rest)],
)
def test_the_gradient_goes_to_each_blocks_first_best_key(implementation, block_size, dtype):
    """Many products tie, a head is zero, and the padding and the empty slots' cotangents hold NaN."""
    q, k, _ = operands(2, 3, 100, heads=2, dim=4, dtype=dtype)
    masks = {"q_lengths": np.array([3, 2]), "k_lengths": np.array([100, 40])}
    q[0, 0, 0], q[1, 2], k[1, 40:] = 0, np.nan, np.nan
    blocks = oracle.block_indexer(q, k, block_size, 3, **masks)[1]
    dy = np.where(blocks >= 0, grid(np.random.default_rng(1), F32, *blocks.shape), np.nan)

    @jax.jit
    def gradients(q, k):
        index = functools.partial(jaxops.block_indexer, block_size=block_size, top_k=3, **masks)
        return jax.vjp(lambda q, k: index(q, k)[0], q, k)[1](dy)

    got = gradients(q, k)
    chex.assert_trees_all_equal_shapes_and_dtypes(got, (q, k))
    assert_near(got, oracle.block_indexer_grad(q, k, block_size, blocks, dy, **masks), 0)


@pytest.mark.parametrize(
    ("page_size", "dim", "dtype", "block_size"),
    [
        unusual_case(16, 64, BF16, 32),
        pytest.param(24, 20, F32, 16, marks=in_the_rest),
        pytest.param(128, 128, FP8, 64, marks=in_the_rest),
    ],
)
def test_packed_queries_on_pages_that_are_missing_scaled_or_stale(
    implementation, page_size, dim, dtype, block_size
):
    width = -(-270 // page_size)
    q, k, _ = operands(2, 2, width * page_size, 4, dim, BF16, dtype)
    scale = grid(np.random.default_rng(2), F32, *k.shape[:2])
    table = np.random.default_rng(0).permutation(2 * width).reshape(2, width)
    table[0, :2], table[1, 0] = -1, 2 * width
    options = {"q_lengths": np.array([2, 1]), "k_lengths": np.array([269, 140])}
    for b, length in enumerate(options["k_lengths"]):
        k[b, length:] = scale[b, length:] = np.nan
    stored = np.repeat((table >= 0) & (table < 2 * width), page_size, 1)
    expected = oracle.block_indexer(q, k, block_size, 9, k_scale=scale, stored=stored, **options)

    pool = as_pool(jnp.asarray(paginate(k, table, 2 * width, page_size)[:, :, None]))
    pool = pool.converted(pool.layout.for_platform("tpu" if implementation == "tpu" else "cpu"))
    given = {"k_scale": paginate(scale, table, 2 * width, page_size), "layer": 1, "q_offsets": [0, 2, 3]}
    got = jaxops.paged_block_indexer(
        q.reshape(4, 4, dim), pool, table, options["k_lengths"], block_size=block_size, top_k=9, **given
    )
    assert_selects(got, [x.reshape(4, 4, 9) for x in expected])


@in_the_rest
@pytest.mark.parametrize("implementation", ["cpu", "xla"], indirect=True)
def test_a_long_sequence_is_cut_into_parts_that_end_inside_blocks(implementation):
    q, k, _ = operands(1, 1, 9000, heads=4, dim=8)
    pages = k.reshape(90, 1, 100, 8)
    got = jaxops.paged_block_indexer(
        q, pages, np.arange(90)[None], 8999, block_size=5, top_k=1800, k_scale=-2
    )
    assert_selects(got, oracle.block_indexer(q, k, 5, 1800, k_scale=-2, k_lengths=8999))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, "block_size is 0"),
        ({"keep_first": 2, "keep_last": 2}, "4 together, but they count within top_k"),
        ({"keep_last": -1}, "keep_last is -1"),
        ({"k": np.zeros((1, 8, 3, 20), F32)}, "all heads share one key"),
    ],
)
def test_bad_input_is_named(options, message):
    q, k, _ = operands(1, 2, 8)
    with pytest.raises(ValueError, match=message):
        jaxops.block_indexer(**{"q": q, "k": k, "block_size": 2, "top_k": 3} | options)


def test_fp8_scores_have_no_derivative():
    q, k, _ = operands(1, 2, 8, k_dtype=FP8)
    with pytest.raises(TypeError, match="with k in float8"):
        jax.eval_shape(jax.grad(lambda q: jaxops.block_indexer(q, k, block_size=2, top_k=3)[0].sum()), q)
