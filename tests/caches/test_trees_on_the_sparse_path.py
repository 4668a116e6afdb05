"""`select` and `attend(indices=)` in a step that is a tree of drafts."""

import jax
import numpy as np
import pytest

import jaxops
from tests.support.marks import in_ci, unusual_case
from tests.support.oracle import F32

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIBLINGS = np.eye(3, dtype=bool)[None]
# 5 -> 6 -> 8 -> 9, and 5 -> 7.
DEEP = np.array([[[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 1, 0, 1, 0], [1, 1, 0, 1, 1]]], bool)


def with_drafts(window, drafts):
    """Layer 0 has the window. The tokens 1 to 4 are stored, and the step's hold 5, 6, ..."""
    sizes = dict(layers=2, pages=2, sequences=1, max_len=16, page_size=8, kv_heads=1, head_dim=1, dtype=F32)
    cache = jaxops.PagedKVCache.create(**sizes, windows=[window, None]).with_pool(
        "index", heads=1, head_dim=1
    )
    for rows in np.split(np.arange(1, 5 + drafts, dtype=F32).reshape(1, -1, 1, 1), [4], axis=1):
        cache = cache.extend(rows.shape[1])[0].write(0, rows, rows).write_pool("index", 0, rows)
    return cache


@pytest.mark.parametrize(
    ("window", "tree", "packed", "seen"),
    [
        (3, SIBLINGS, False, [[3, 4, 5], [3, 4, 6], [3, 4, 7]]),
        unusual_case(3, DEEP, True, [[3, 4, 5], [4, 5, 6], [4, 5, 7], [5, 6, 8], [6, 8, 9]]),
        unusual_case(None, SIBLINGS, True, [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 3, 4, 7]]),
    ],
)
@in_ci
def test_each_draft_gets_what_its_branch_would_alone(window, tree, packed, seen):
    rows = tree.shape[1:2] if packed else tree.shape[:2]
    ones = np.ones((*rows, 1, 1), F32)

    @jax.jit
    def step(layer):
        cache = with_drafts(window, rows[-1])
        _, indices = cache.select("index", layer, ones, ones[..., 0], top_k=5, sorted=False, tree_mask=tree)
        every_key, every_block = (np.broadcast_to(np.arange(n), (*rows, n)) for n in (12, 3))
        lists = [dict(indices=indices), dict(indices=every_key), dict(indices=every_block, block_size=4)]
        return indices, [cache.attend(layer, 0 * ones, tree_mask=tree, **x) for x in lists]

    indices, outputs = step(0)
    assert [[i + 1 for i in row if i >= 0] for row in indices.reshape(-1, 5).tolist()] == seen
    for out in outputs:
        np.testing.assert_allclose(out.ravel(), np.mean(seen, 1), atol=1e-5)


@in_ci
def test_causal_is_counted_from_the_steps_own_rows():
    q, indices = np.zeros((1, 3, 1, 1), F32), np.broadcast_to(np.arange(6), (1, 3, 6))
    out = jax.jit(lambda: with_drafts(None, 2).attend(0, q, indices=indices, causal=True))()
    np.testing.assert_allclose(out.ravel(), [3, 3.5, 0], atol=1e-5)
