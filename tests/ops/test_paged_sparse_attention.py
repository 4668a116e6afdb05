import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.pool import as_pool
from tests.support import sparse_oracle as oracle
from tests.support.indexer_oracle import assert_near, grid
from tests.support.marks import unusual, usual_on
from tests.support.oracle import BF16, F32, FP8, f64, normal, paginate
from tests.support.sparse_checks import TOLERANCE, tile
from tests.support.sparse_oracle import operands

pytestmark = [pytest.mark.has_cpu_kernel, pytest.mark.has_portable_kernel]


@pytest.mark.parametrize(
    ("heads", "dims", "page_size", "q_dtype", "dtype", "latent"),
    [
        ((4, 2), (64, 64), 16, BF16, FP8, False),
        # A GPU converts these pages in a ring of their own.
        pytest.param((2, 2), (64, 64), 16, F32, FP8, False, marks=usual_on("gpu")),
        pytest.param((8, 2), (128, 128), 16, BF16, BF16, False, marks=unusual),
        pytest.param((72, 1), (576, 512), 8, BF16, BF16, True, marks=unusual),
        pytest.param((8, 1), (576, 512), 8, BF16, FP8, True, marks=unusual),
        pytest.param((9, 3), (64, 32), 32, F32, F32, False, marks=unusual),
        pytest.param((3, 3), (20, 7), 5, F32, BF16, False, marks=unusual),
        pytest.param((2, 1), (32, 16), 32, F32, F32, True, marks=unusual),
    ],
)
def test_missing_pages_and_stale_tails_are_empty_slots(
    implementation, heads, dims, page_size, q_dtype, dtype, latent
):
    width, slots = 80 // page_size, 4 * tile(implementation) + 3
    q, k, v, indices = operands(3, 1, width * page_size, slots, heads, dims, dtype, latent)
    q, lengths, sinks = q.astype(q_dtype), np.array([width * page_size - 1, 37, 0]), normal(6, heads[0])
    table = np.random.default_rng(0).permutation(3 * width).reshape(3, width)
    table[0, 1], table[1, 0] = -1, 3 * width
    stored = np.repeat((table >= 0) & (table < 3 * width), page_size, 1)
    stored &= np.arange(width * page_size) < lengths[:, None]
    k_scale = np.linspace(0.5, 1, heads[1], dtype=F32)
    v_scale = None if latent else 3 * k_scale
    filled = np.take_along_axis(stored[:, None], indices.clip(0, stored.shape[1] - 1), 2)
    real = f64(k) * k_scale[:, None], v if latent else f64(v) * v_scale[:, None]
    expected = oracle.sparse_attention(q, *real, np.where(filled, indices, -1), sinks=sinks)

    def pool(x):
        x[~stored] = np.nan
        pages = as_pool(jnp.asarray(paginate(x, table, 3 * width, page_size).swapaxes(2, 3)))
        return pages.converted(
            pages.layout.for_platform({"tpu": "tpu", "gpu": "gpu"}.get(implementation, "cpu"))
        )

    options = {"sinks": sinks, "k_scale": k_scale, "v_scale": v_scale, "layer": 1, "return_lse": True}
    out, lse = jaxops.paged_sparse_attention(
        q, pool(k), v if latent else pool(v), table, lengths, indices, **options
    )
    assert out.dtype == q_dtype
    assert_near([out], expected[:1], TOLERANCE[q_dtype])
    np.testing.assert_allclose(lse, expected[1], atol=1e-4)


@unusual
def test_pages_that_are_folded_for_a_tpu_are_read(implementation):
    q, k, v, indices = operands(1, 2, 32, 9, dims=(32, 64))
    pools = (as_pool(jnp.asarray(x.swapaxes(1, 2))) for x in (k, v))
    pools = [pool.converted(pool.layout.for_tpu()) for pool in pools]
    assert [pool.layout.fold for pool in pools] == [4, 2]
    got = jaxops.paged_sparse_attention(q, *pools, [[0]], 32, indices, layer=0)
    assert_near([got], oracle.sparse_attention(q, k, v, indices)[:1], 1e-4)


@unusual
def test_a_decode_step_is_the_last_row_of_the_full_call(implementation):
    (q, k, v, _), rng = operands(1, 11, 11, 1, dims=(32, 32)), np.random.default_rng(0)
    index_q, index_k, weights = (
        grid(rng, F32, *shape) for shape in ((1, 11, 2, 32), (1, 11, 32), (1, 11, 2))
    )
    full = jaxops.sparse_attention(q, k, v, jaxops.lightning_indexer(index_q, index_k, weights, top_k=4)[1])

    sizes = {"layers": 1, "pages": 3, "sequences": 1, "max_len": 16, "page_size": 8}
    cache = jaxops.PagedKVCache.create(**sizes, kv_heads=2, head_dim=32, dtype=F32)
    cache = cache.with_pool("index", heads=1, head_dim=32, dtype=F32).extend(11)[0]
    cache = cache.write(0, k, v).write_pool("index", 0, index_k[:, :, None])

    @jax.jit
    def step(cache, q, index_q, weights):
        table = cache.page_table, cache.lengths
        _, indices = jaxops.paged_lightning_indexer(
            index_q, cache.pools["index"], weights, *table, top_k=4, layer=0
        )
        return jaxops.paged_sparse_attention(q, cache.keys, cache.values, *table, indices, layer=0)

    assert_near([step(cache, q[:, -1:], index_q[:, -1:], weights[:, -1:])], [f64(full[:, -1:])], 1e-4)


Q, K, V, INDICES = operands(2, 1, 8, 4)
ARGUMENTS = {"q": Q, "k_pages": K.swapaxes(1, 2), "v_pages": V.swapaxes(1, 2)}
ARGUMENTS |= {"page_table": [[0], [1]], "lengths": [8, 8], "indices": INDICES}


@pytest.mark.parametrize(
    "change",
    [
        {"indices": INDICES[..., :0]},
        {"page_table": np.zeros((2, 0), int)},
        {"k_pages": K[:0].swapaxes(1, 2), "v_pages": 16},
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_nothing_to_read_gives_zeros_and_the_sink(change):
    out, lse = jaxops.paged_sparse_attention(**ARGUMENTS | change, sinks=2.0, return_lse=True)
    assert out.shape == (2, 1, 4, 16) and not out.any() and (lse == 2).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[:1]}, "q has 1 sequences but page_table has 2 rows"),
        ({"q": Q[..., :8]}, "q has heads of size 8 and k_pages of size 32"),
        ({"k_pages": K}, "q has 4 heads, which is not a multiple of the 8 in k_pages"),
        ({"v_pages": V}, "v_pages has shape .* only the last axis may differ"),
        ({"v_pages": 64}, "v_pages is 64, but the keys have only 32 channels"),
        ({"indices": INDICES[:, 0]}, r"indices has shape .* expected \[B, T, K\]"),
        ({"k_scale": np.ones(3)}, r"k_scale is .* expected a real scalar or \[2\]"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        jaxops.paged_sparse_attention(**ARGUMENTS | change)
