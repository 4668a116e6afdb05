import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.pool import as_pool
from tests.support import indexer_oracle as oracle
from tests.support.indexer_oracle import assert_selects, grid, operands
from tests.support.marks import unusual
from tests.support.oracle import BF16, F32, FP8, paginate

pytestmark = [pytest.mark.has_cpu_kernel, pytest.mark.has_portable_kernel]


@pytest.mark.parametrize(
    ("page_size", "dim", "dtype"),
    [(16, 64, BF16), pytest.param(5, 20, F32, marks=unusual), pytest.param(128, 128, FP8, marks=unusual)],
)
def test_missing_pages_and_stale_tails_are_never_selected(implementation, page_size, dim, dtype):
    width = -(-330 // page_size)
    q, k, weights = operands(3, 2, width * page_size, 4, dim, BF16, dtype)
    scale = grid(np.random.default_rng(2), F32, *k.shape[:2])
    table = np.random.default_rng(0).permutation(3 * width).reshape(3, width)
    table[0, 1], table[1, 0] = -1, 3 * width
    options = {"q_lengths": np.array([2, 1, 2]), "k_lengths": np.array([329, 257, 1])}
    for b, length in enumerate(options["k_lengths"]):
        k[b, length:] = scale[b, length:] = np.nan
    stored = np.repeat((table >= 0) & (table < 3 * width), page_size, 1)
    expected = oracle.lightning_indexer(q, k, weights, 300, k_scale=scale, stored=stored, **options)

    pool = as_pool(jnp.asarray(paginate(k, table, 3 * width, page_size)[:, :, None]))
    pool = pool.converted(pool.layout.for_platform("tpu" if implementation == "tpu" else "cpu"))
    scale, lengths = paginate(scale, table, 3 * width, page_size), options.pop("k_lengths")
    got = jaxops.paged_lightning_indexer(
        q, pool, weights, table, lengths, top_k=300, k_scale=scale, layer=1, **options
    )
    assert_selects(got, expected)


@unusual
@pytest.mark.parametrize("form", ["scalar", "array", "pool"])
def test_a_scale_of_any_form_and_type_is_read_in_its_layer(implementation, form):
    q, k, weights = operands(1, 1, 48, 4, 32, BF16)
    scale = grid(np.random.default_rng(1), BF16, 1, 48)
    table = np.array([[2, 0, 1]])
    scales = jnp.asarray(paginate(scale, table, 3, 16))
    given = {"scalar": -2, "array": scales, "pool": as_pool(scales[:, :, None, :, None])}[form]
    pages = paginate(k, table, 3, 16)[:, :, None]
    got = jaxops.paged_lightning_indexer(q, pages, weights, table, 48, top_k=5, k_scale=given, layer=1)
    want = oracle.lightning_indexer(q, k, weights, 5, k_scale=-2 if form == "scalar" else scale.astype(F32))
    assert_selects(got, want)


@unusual
def test_chunked_prefill_and_decode_select_what_one_call_selects(implementation):
    q, k, weights = operands(1, 12, 12, 4, 32, BF16)
    scale = grid(np.random.default_rng(1), F32, 1, 12)
    full = oracle.lightning_indexer(q, k, weights, 5, k_scale=scale)
    cache = jaxops.PagedKVCache.create(
        layers=1, pages=3, sequences=1, max_len=16, kv_heads=1, head_dim=8, page_size=8
    )
    cache = cache.with_pool("keys", heads=1, head_dim=32).with_pool("scales", heads=1, head_dim=1, dtype=F32)

    @jax.jit
    def step(cache, count, q, k, weights, scale):
        cache, _ = cache.extend(count[None])
        cache = cache.write_pool("keys", 0, k[:, :, None], implementation="xla")
        cache = cache.write_pool("scales", 0, scale[:, :, None, None], implementation="xla")
        options = {"top_k": 5, "q_lengths": count, "k_scale": cache.pools["scales"], "layer": 0}
        return cache, jaxops.paged_lightning_indexer(
            q, cache.pools["keys"], weights, cache.page_table, cache.lengths, **options
        )

    for start, count in ((0, 4), (4, 3), (7, 1), (8, 1), (9, 3)):
        cache, got = step(
            cache, jnp.int32(count), *(np.roll(x, -start, 1)[:, :4] for x in (q, k, weights, scale))
        )
        assert_selects([x[:, :count] for x in got], [x[:, start : start + count] for x in full])


@pytest.mark.usefixtures("quick_compiles")
def test_a_layer_out_of_range_and_an_empty_pool_select_nothing():
    q, k, weights = operands(1, 2, 8)
    args = (weights, np.zeros((1, 1), int), 8)
    index = jax.jit(
        lambda layer: jaxops.paged_lightning_indexer(q, k[None, None], *args, top_k=3, layer=layer)[1]
    )
    assert (index(0) >= 0).all() and (index(1) == -1).all()
    assert (jaxops.paged_lightning_indexer(q, k[None][:0], *args, top_k=3, k_scale=2.0)[1] == -1).all()


@pytest.mark.usefixtures("quick_compiles")
def test_its_derivative_is_that_of_the_unpaged_indexer():
    args = operands(1, 4, 8)
    table = np.zeros((1, 1), int)
    paged = jax.grad(
        lambda q, k, w: jaxops.paged_lightning_indexer(q, k[None], w, table, 8, top_k=3)[0].sum(), (0, 1, 2)
    )
    indices = oracle.lightning_indexer(*args, 3)[1]
    oracle.assert_near(paged(*args), oracle.lightning_indexer_grad(*args, indices, np.ones((1, 4, 3))), 0)
