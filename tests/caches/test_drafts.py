"""Trees of draft tokens: their positions, their attention, and `keep`."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.support import oracle
from tests.support.devices import laid_out_for
from tests.support.marks import in_ci
from tests.support.oracle import F32, FP8, f64, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = {"layers": 2, "sequences": 2, "max_len": 64, "kv_heads": 1, "head_dim": 32}
PATHS = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
"""The rows from the root to each row."""
TREE = np.array([[[row in path for row in range(5)] for path in PATHS]] * 2)


@in_ci
def test_a_tree_is_attended_by_depth_and_its_kept_path_moves_in_every_pool():
    windows, before = (None, 4), 30  # The step crosses a page.
    with laid_out_for("tpu"):
        cache = jaxops.PagedKVCache.create(**SIZES, pages=4, page_size=32, dtype=FP8, windows=windows)
        cache = cache.with_pool("index", heads=1, head_dim=32, scaled=True)
    q, (k, v) = normal(0, (2, 5, 2, 32)), normal(1, (2, 2, 35, 1, 32), FP8).astype(F32)

    @jax.jit
    def write(cache, k, v):
        def write_layer(layer, cache):
            return cache.write(layer, k, v).write_pool("index", layer, k)

        return jax.lax.fori_loop(0, 2, write_layer, cache)

    @jax.jit
    def stored(cache):
        pools = (cache.pools["index"], cache.pool_scales["index"])
        index = [jaxops.paged_cache_load(x, cache.page_table, cache.lengths, layer=1) for x in pools]
        return *cache.read(0), *cache.read(1), *index

    @jax.jit
    def verify(cache):
        positions = [cache.positions(shape, tree_mask=TREE) for shape in ((2, 5), (11,))]
        out = [cache.attend(layer, q, tree_mask=TREE) for layer in range(2)]
        return positions, out, cache.keep(np.int32([PATHS[4], [0, -1, -1]]))

    cache = write(cache.extend(before)[0], k, v)
    cache = write(cache.extend(5)[0], *(np.roll(x, -before, 1) for x in (k, v)))
    positions, out, kept = verify(cache)
    depths = [before + len(path) - 1 for path in PATHS]
    assert [x.tolist() for x in positions] == [[depths] * 2, [*depths, *depths, -1]]
    for layer, window in enumerate(windows):
        for row, path in enumerate(PATHS):
            seen = [*range(before), *(before + x for x in path)][-(window or 64) :]
            want = oracle.attend(q[1, row], k[1, seen], v[1, seen])[0]
            np.testing.assert_allclose(out[layer][1, row], want, atol=2e-2)
    assert kept.lengths.tolist() == [33, 31] and kept.pages_used == 3
    for old, new in zip(map(f64, stored(cache)), map(f64, stored(kept.extend(4)[0])), strict=True):
        np.testing.assert_array_equal(new[0, 30:33], old[0, [30, 32, 34]])
        np.testing.assert_array_equal(new[1, :31], old[1, :31])
        assert old[0, 34].any() and not new[0, 33:].any() and not new[1, 31:].any()


@functools.cache
def drafted():
    return jaxops.KVCache.create(**SIZES).extend([3, 0])[0]


@pytest.mark.parametrize("rows", [[1, 0], [1, 1], [0, 3], [-1, 0], [0, -2]])
def test_wrong_rows_raise(rows):
    with pytest.raises(ValueError, match="rows must ascend"):
        drafted().keep([rows, [-1, -1]])


def test_under_jit_a_wrong_row_fails_its_sequence_and_checkify_reports_it():
    error, cache = jax.jit(checkify.checkify(jaxops.KVCache.keep))(drafted(), np.int32([[1, 3], [0, 1]]))
    assert cache.failed.tolist() == [True, False] and "rows must ascend" in error.get()


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"rows has shape \(2,\)"):
        drafted().keep([0, 1])
    with pytest.raises(ValueError, match=r"tree_mask is bool\[2, 5, 5\].*\[2, 3, 3\]"):
        drafted().positions((2, 3), tree_mask=TREE)


def test_only_the_kept_rows_get_a_gradient():
    def total(k):
        cache = jaxops.KVCache.create(**SIZES, dtype=F32, latent=True).extend(3)[0].write(0, k)
        return cache.keep([[0, 2], [1, -1]]).read(0)[0].sum()

    assert jax.jit(jax.grad(total))(np.ones((2, 3, 1, 32), F32))[..., 0, 0].tolist() == [[1, 0, 1], [0, 1, 0]]
