"""A mask in doubt raises with the fix, on every operator, and each fix gives the right keys."""

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.support.marks import usual_on
from tests.support.oracle import F32

pytestmark = pytest.mark.usefixtures("quick_compiles")


def count(keys):
    """Keys that hold 1, 2, ... Queries are zeros, so an output is the mean of what it sees."""
    return np.arange(1, keys + 1, dtype=F32).reshape(1, keys, 1, 1)


def zeros(queries):
    return np.zeros((1, queries, 1, 1), F32)


def attend(q, k, **masks):
    return jaxops.range_attention(q, k, k, **masks)


def select(q, k, **masks):
    return jaxops.lightning_indexer(q, k[:, :, 0], q[..., 0], top_k=2, **masks)


def warm_up(q, k, **masks):
    return jaxops.indexer_warmup_loss(q, k[:, :, 0], q[..., 0], q, k, **masks)


ONE_LENGTH, UNSEEN = (
    "pass both, as a right-padded batch needs, or pass q_positions",
    "pass q_positions to say",
)


@pytest.mark.parametrize("operator", [attend, select, warm_up])
@pytest.mark.parametrize(
    ("queries", "keys", "masks", "message"),
    [
        (6, 6, dict(q_lengths=[4]), ONE_LENGTH),
        (6, 6, dict(k_lengths=[4]), ONE_LENGTH),
        (6, 9, dict(q_lengths=[4], key_range=(0, 9)), ONE_LENGTH),
        (6, 3, dict(q_lengths=[1], compression=2), ONE_LENGTH),
        (1, 8, dict(compression=2), UNSEEN),
        (1, 1, dict(compression=2), UNSEEN),
        (1, 8, dict(compression=2, k_lengths=[3]), UNSEEN),
        (6, 4, dict(compression=2), UNSEEN),
    ],
)
def test_a_doubt_raises_eagerly_and_under_jit(operator, queries, keys, masks, message):
    lengths = {name: np.int32(x) for name, x in masks.items() if name.endswith("lengths")}
    with pytest.raises(ValueError, match=message):
        operator(zeros(queries), count(keys), **masks)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: operator(zeros(queries), count(keys), **masks | x), lengths)


def test_lengths_that_leave_compressed_keys_unseen_are_found_by_value():
    def padded_decode(q_lengths):
        return attend(zeros(6), count(3), q_lengths=q_lengths, k_lengths=3, compression=2)

    with pytest.raises(ValueError, match=UNSEEN):
        padded_decode(1)
    traced = jax.jit(checkify.checkify(padded_decode))
    assert UNSEEN in traced(1)[0].get() and traced(5)[0].get() is None


@pytest.mark.parametrize(
    ("queries", "keys", "masks", "means"),
    [
        (6, 6, dict(q_lengths=[4], k_lengths=[4]), [1, 1.5, 2, 2.5, 0, 0]),
        (6, 6, dict(q_lengths=[4], q_positions=np.arange(6)), [1, 1.5, 2, 2.5, 0, 0]),
        (6, 6, dict(k_lengths=[4], causal=False), [2.5] * 6),
        (2, 6, dict(k_lengths=[4]), [2, 2.5]),  # A step that ends at the length of a longer buffer.
        (1, 8, dict(compression=2, q_positions=[15]), [4.5]),
        (5, 3, dict(compression=2), [0, 1, 1, 1.5, 1.5]),  # The last key is of an unfinished group.
        (4, 8, dict(compression=2, k_lengths=[2]), [0, 1, 1, 1.5]),
    ],
)
def test_what_is_clear_is_taken(queries, keys, masks, means):
    out = attend(zeros(queries), count(keys), **masks, implementation="reference")
    np.testing.assert_allclose(out.ravel(), means, atol=1e-6)


def test_blocks_need_a_mask():
    with pytest.raises(ValueError, match="pass causal=True to hide them, a key_range, or causal=False"):
        jaxops.sparse_attention(zeros(4), count(4), 1, np.zeros((1, 4, 1), int), block_size=4)


CUT, WHOLE = [2, 2.5], [2.5, 2.5]


@usual_on("xla")
@pytest.mark.parametrize(
    ("block_size", "masks", "means"),
    [
        (4, dict(causal=True), CUT),
        (4, dict(causal=False), WHOLE),
        (4, dict(causal=True, key_range=(1, 4)), [2.5, 3]),
        (1, dict(causal=True), CUT),
        (1, dict(), WHOLE),
    ],
)
def test_causal_on_the_sparse_attentions(implementation, block_size, masks, means):
    """The queries are the last two of four tokens, and both list all four."""
    q, k, indices = zeros(2), count(4), np.tile(np.arange(4 // block_size), (1, 2, 1))
    options = dict(block_size=block_size, **masks)
    pages = (k.reshape(1, 1, 4, 1), 1, [[0]], [4])
    for out in (
        jaxops.sparse_attention(q, k, 1, indices, **options),
        jaxops.paged_sparse_attention(q, *pages, indices, **options),
        jaxops.paged_sparse_attention(q[0], *pages, indices[0], q_offsets=[0, 2], **options),
    ):
        np.testing.assert_allclose(out.ravel(), means, atol=1e-3)
