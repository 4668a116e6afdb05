"""The lightning indexer's `keep_first`, `keep_last` and `candidates`, from arrays and from pages."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops._core.pool import as_pool
from tests.support import indexer_oracle as oracle
from tests.support.attention_checks import random_trees
from tests.support.indexer_checks import check_selection
from tests.support.indexer_oracle import assert_near, assert_selects, grid, operands
from tests.support.marks import in_the_rest, unusual, usual_on
from tests.support.oracle import BF16, F32, FP8, paginate

with_cpu = pytest.mark.has_cpu_kernel
pytestmark = pytest.mark.has_portable_kernel


def random_candidates(blocks, *shape):
    """In no order, with repeats and empty entries."""
    return np.random.default_rng(3).integers(-1, blocks, shape)


def paged(implementation, k, table, page_size):
    pool = as_pool(jnp.asarray(paginate(k, table, table.size, page_size)[:, :, None]))
    return pool.converted(pool.layout.for_platform("tpu" if implementation == "tpu" else "cpu"))


@in_the_rest
@pytest.mark.parametrize(
    ("first", "last", "top_k", "in_order"), [(2, 3, 9, True), (0, 4, 4, False), (70, 0, 71, False)]
)
def test_the_ends_are_taken_with_their_true_scores(implementation, first, last, top_k, in_order):
    q, k, weights = operands(3, 4, 90)
    masks = {
        "q_lengths": np.array([4, 4, 3]),
        "k_lengths": np.array([90, 6, 3]),
        "key_range": ([[11], [0], [0]], 90),
    }
    check_selection(q, k, weights, top_k, keep_first=first, keep_last=last, sorted=in_order, **masks)


@with_cpu
@pytest.mark.parametrize(
    ("page_size", "dim", "dtype", "block_size"),
    [
        pytest.param(16, 64, BF16, 16, marks=usual_on("xla", "cpu", "gpu", "tpu")),
        pytest.param(5, 20, F32, 3, marks=in_the_rest),
        pytest.param(32, 128, FP8, 1, marks=in_the_rest),
    ],
)
def test_only_the_candidates_are_scored_on_pages(implementation, page_size, dim, dtype, block_size):
    """Every other key holds NaN, which would rank first."""
    width = -(-330 // page_size)
    q, k, weights = operands(2, 1, width * page_size, 3, dim, BF16, dtype)
    scale = grid(np.random.default_rng(2), F32, *k.shape[:2])
    table = np.random.default_rng(0).permutation(2 * width).reshape(2, width)
    table[0, 1] = -1
    lengths = np.array([329, 70])
    candidates = random_candidates(330 // block_size, 2, 1, 200 // block_size)
    k[~(candidates[:, 0, :, None] == np.arange(k.shape[1]) // block_size).any(1)] = np.nan
    options = {"candidates": candidates, "block_size": block_size}
    stored = np.repeat(table >= 0, page_size, 1)
    expected = oracle.lightning_indexer(
        q, k, weights, 60, k_scale=scale, stored=stored, k_lengths=lengths, **options
    )

    pool, scale = paged(implementation, k, table, page_size), paginate(scale, table, table.size, page_size)
    got = jaxops.paged_lightning_indexer(
        q, pool, weights, table, lengths, top_k=60, k_scale=scale, layer=1, **options
    )
    assert_selects(got, expected)


@unusual
def test_kept_keys_beside_candidates_and_the_gradient_of_both(implementation):
    args = operands(1, 3, 90, dim=4)
    options = {"candidates": random_candidates(23, 1, 3, 4), "block_size": 4, "keep_first": 2, "keep_last": 3}
    expected = oracle.lightning_indexer(*args, 9, **options)
    dy = grid(np.random.default_rng(1), F32, 1, 3, 9)

    @jax.jit
    def both(*args):
        index = functools.partial(jaxops.lightning_indexer, top_k=9, **options)
        scores, backward, indices = jax.vjp(index, *args, has_aux=True)
        return (scores, indices), backward(dy)

    got, gradients = both(*args)
    assert_selects(got, expected)
    assert_near(gradients, oracle.lightning_indexer_grad(*args, expected[1], dy), 0)


@with_cpu
@in_the_rest
@pytest.mark.parametrize("listed", [False, True])
def test_a_packed_tree_keeps_the_ends_of_each_branch(implementation, listed):
    q, k, weights = operands(2, 5, 32, 2, 32, BF16)
    table, lengths, tree = np.arange(4).reshape(2, 2), np.array([30, 6]), random_trees(2, 5)
    candidates = random_candidates(8, 2, 5, 3) if listed else None
    visible = np.zeros((2, 5, 32), bool)
    for b, length in enumerate(lengths):
        visible[b, :, : length - 5], visible[b, :, length - 5 : length] = True, tree[b]
    eligible = (candidates[..., None] == np.arange(32) // 4).any(2) if listed else None
    expected = oracle.top_k(oracle.scores(q, k, weights), 7, True, visible, (2, 2), eligible)

    options = {
        "top_k": 7,
        "keep_first": 2,
        "keep_last": 2,
        "tree_mask": tree,
        "q_offsets": [0, 5, 10],
        "layer": 1,
    }
    if listed:
        options |= {"candidates": candidates.reshape(10, 3), "block_size": 4}
    pool = paged(implementation, k, table, 16)
    got = jaxops.paged_lightning_indexer(
        q.reshape(10, 2, 32), pool, weights.reshape(10, 2), table, lengths, **options
    )
    assert_selects(got, [x.reshape(10, 7) for x in expected])


@in_the_rest
def test_with_no_candidates_only_the_kept_keys_are_taken():
    options = {"candidates": np.zeros((1, 1, 0), int), "block_size": 4, "keep_last": 1}
    assert check_selection(*operands(1, 1, 8), 2, **options)[1].tolist() == [[[7, -1]]]


@in_the_rest
@pytest.mark.usefixtures("quick_compiles")
def test_checkify_names_a_candidate_that_is_out_of_range():
    index = functools.partial(jaxops.lightning_indexer, top_k=2, block_size=4)
    error, (_, indices) = checkify.checkify(index)(*operands(1, 1, 8), candidates=np.array([[[2]]]))
    assert "candidates has an entry outside [0, 2)" in error.get() and (indices == -1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 4}, "size of the candidates, and none were given"),
        ({"candidates": np.zeros((1, 3), int)}, "candidates has shape"),
        ({"keep_first": 4}, "count within top_k, which is 3"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxops.lightning_indexer(*operands(1, 2, 8), top_k=3, **options)
