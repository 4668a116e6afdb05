"""`tree_mask` in `paged_lightning_indexer` and `paged_sparse_attention`, on padded and on packed rows."""

import numpy as np
import pytest

import jaxops
from tests.support import indexer_oracle, sparse_oracle
from tests.support.attention_checks import random_trees
from tests.support.indexer_oracle import assert_near, assert_selects
from tests.support.marks import unusual_case, usual_on
from tests.support.oracle import BF16, normal, paginate

pytestmark = [pytest.mark.has_cpu_kernel, pytest.mark.has_portable_kernel]

COUNTS, LENGTHS = np.array([6, 0, 4]), np.array([19, 9, 5])
TABLE = np.array([[4, 1], [0, 2], [5, 3]])
IS_LIVE = np.arange(6) < COUNTS[:, None]
TREES = random_trees(3, 6)
TREES[0, 1, 4], TREES[0, 5, 5] = True, False  # Any mask is accepted.
TREES[2, :, 4:] = True  # These rows are padding.


def visible_pairs():
    visible = np.zeros((3, 6, 32), bool)
    for b, t in np.argwhere(IS_LIVE):
        first = LENGTHS[b] - COUNTS[b]
        visible[b, t, :first] = True
        visible[b, t, first : LENGTHS[b]] = TREES[b, t, : COUNTS[b]]
    return visible


def as_rows(packed, *arrays):
    """The arguments for the rows, and the arrays in their form. No sequence owns the last packed row."""
    if not packed:
        return {"q_lengths": COUNTS}, arrays
    return {"q_offsets": np.cumsum([0, *COUNTS])}, [np.concatenate([x[IS_LIVE], x[1, :1]]) for x in arrays]


@usual_on("xla")
@pytest.mark.parametrize(("packed", "in_order"), [(False, True), (True, False)])
def test_a_draft_selects_from_its_own_branch(implementation, packed, in_order):
    q, k, weights = indexer_oracle.operands(3, 6, 32, 2, 32, BF16)
    q[0, 3] = 0  # All its scores tie.
    visible = visible_pairs() & (np.arange(32) >= 1)
    expected = indexer_oracle.top_k(indexer_oracle.scores(q, k, weights), 4, in_order, visible)
    rows, (q, weights, *expected) = as_rows(packed, q, weights, *expected)
    options = dict(top_k=4, sorted=in_order, tree_mask=TREES, key_range=(1, 32), layer=1, **rows)
    pages = paginate(k, TABLE, 6, 16)[:, :, None]
    assert_selects(jaxops.paged_lightning_indexer(q, pages, weights, TABLE, LENGTHS, **options), expected)


@usual_on("xla")
@pytest.mark.parametrize(
    ("packed", "block_size", "lists"),
    [(False, 4, (2,)), (True, 1, ()), unusual_case(False, 1, ()), unusual_case(True, 4, (2,))],
)
def test_a_draft_attends_to_no_other_branch_whatever_it_lists(implementation, packed, block_size, lists):
    lists = () if implementation == "cpu" else lists  # Its kernel takes one list for all key heads.
    q, k, v, _ = sparse_oracle.operands(3, 6, 32, 1, (4, 2), (64, 64), BF16)
    indices = np.random.default_rng(0).integers(-1, 20 // block_size, (3, 6, *lists, 16 // block_size))
    keys = sparse_oracle.listed_singly(indices, block_size)
    visible = np.expand_dims(visible_pairs(), tuple(range(2, keys.ndim - 1)))
    keys, sinks = np.where(np.take_along_axis(visible, keys, -1), keys, -1), normal(0, 4)
    expected = sparse_oracle.sparse_attention(q, k, v, keys, sinks=sinks)
    rows, (q, indices, *expected) = as_rows(packed, q, indices, *expected)
    pages = (paginate(x, TABLE, 6, 16).swapaxes(2, 3) for x in (k, v))
    options = dict(block_size=block_size, tree_mask=TREES, sinks=sinks, layer=1, return_lse=True, **rows)
    assert_near(jaxops.paged_sparse_attention(q, *pages, TABLE, LENGTHS, indices, **options), expected, 2e-2)


def test_a_tree_that_is_not_causal_is_refused():
    q, pages, options = np.zeros((3, 6, 1, 8), BF16), np.zeros((6, 1, 16, 8), BF16), dict(tree_mask=TREES)
    with pytest.raises(ValueError, match="tree_mask was given with causal=False"):
        jaxops.paged_lightning_indexer(q, pages, q[..., 0], TABLE, LENGTHS, causal=False, **options)
    with pytest.raises(ValueError, match="tree_mask was given with causal=False"):
        indices = np.zeros((3, 6, 1), int)
        jaxops.paged_sparse_attention(q, pages, 8, TABLE, LENGTHS, indices, causal=False, **options)
