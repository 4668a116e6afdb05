import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import oracle
from tests.support.implementations import running
from tests.support.marks import unusual, unusual_but
from tests.support.oracle import BF16, F32, FP8, assert_same, make_pages, normal

# heads, page size, head size, type
POOLS = {
    "usual": (2, 64, 128, BF16),
    "small_pages": (3, 16, 64, BF16),
    "large_pages": (1, 256, 256, FP8),
    "odd": (3, 5, 20, F32),
}


@pytest.mark.parametrize(
    ("pool", "layout"),
    unusual_but(
        [("usual", "BSGD"), ("odd", "BGDS")],
        [*((pool, layout) for pool in POOLS for layout in ("BSGD", "BGDS")), ("usual", "BGSD")],
    ),
)
def test_load_at_tile_edges(implementation, pool, layout):
    heads, page_size, head_dim, dtype = POOLS[pool]
    lengths = [0, 1, page_size - 1, page_size, page_size + 1] if page_size != 16 else [0, 63, 64, 65]
    pages, table = make_pages(lengths, heads, page_size, head_dim, dtype)
    max_len = max(lengths) + (7 if page_size > 5 else 3)
    got = jaxops.paged_cache_load(pages, table, lengths, max_len=max_len, layout=layout)
    chex.assert_type(got, dtype)
    assert_same(got, oracle.paged_cache_load(pages, table, lengths, max_len, layout))


def test_load_hides_stale_rows_of_the_last_page(implementation):
    pages = F32([1, 3, np.nan, np.inf]).reshape(1, 1, 4, 1)
    assert_same(jaxops.paged_cache_load(pages, [[0]], [2]).ravel(), [1, 3, 0, 0])


def test_load_gives_zeros_for_missing_pages_and_clamps_lengths(implementation):
    pages = normal(0, (4, 2, 8, 128))
    table, lengths = np.array([[3, -1, 0], [4, 1, -9], [2, 2**40, 2], [0, 1, 2]]), [24, 20, 2**40, -3]
    assert_same(
        jaxops.paged_cache_load(pages, table, lengths), oracle.paged_cache_load(pages, table, lengths, 24)
    )


@unusual
def test_load_from_a_packed_table(implementation):
    pages, rows, lengths = normal(0, (7, 2, 8, 16)), [[4, 0, 6], [], [2], [5, 1]], [20, 3, 12, 16]
    got = jaxops.paged_cache_load(
        pages, [4, 0, 6, 2, 5, 1], lengths, table_offsets=[0, 3, 3, 4, 6], max_len=19
    )
    assert_same(got, oracle.paged_cache_load(pages, rows, lengths, 19))


@unusual
@pytest.mark.parametrize(("dtype", "layout"), [(None, "BSGD"), (BF16, "BGDS")])
def test_load_scales_each_head(implementation, dtype, layout):
    pages, table = make_pages([70, 9], 2, 32, 64, FP8)
    got = jaxops.paged_cache_load(pages, table, [70, 9], scale=[0.5, 4], dtype=dtype, layout=layout)
    chex.assert_type(got, dtype or F32)
    real = oracle.f64(pages) * np.reshape([0.5, 4], (2, 1, 1))
    assert_same(got, oracle.paged_cache_load(real, table, [70, 9], 128, layout))


@unusual
def test_load_into_fp8_saturates(implementation):
    pages = F32([1000, -1000, 3]).reshape(1, 1, 3, 1)
    assert_same(jaxops.paged_cache_load(pages, [[0]], [3], dtype=FP8).ravel(), [448, -448, 3])


@pytest.mark.parametrize(
    ("pool", "rows"), unusual_but([("usual", 37)], [("usual", 1), *((pool, 37) for pool in POOLS)])
)
@pytest.mark.has_cpu_kernel
def test_store_writes_its_rows_and_no_others(implementation, pool, rows):
    heads, page_size, head_dim, dtype = POOLS[pool]
    steps, counts = [0, page_size - 1, page_size + 3, 2], [rows, rows, rows // 2, rows]
    _, table = make_pages(np.add(steps, counts), heads, page_size, head_dim)
    pages = normal(0, (table.max() + 2, heads, page_size, head_dim), dtype)
    update = normal(1, (4, rows, heads, head_dim), dtype)
    update[2, counts[2] :] = np.nan
    got = jaxops.paged_cache_store(pages, table, update, steps, counts=counts)
    chex.assert_type(got, dtype)
    assert_same(
        got,
        oracle.paged_cache_store(pages, table, [u[:n] for u, n in zip(update, counts, strict=True)], steps),
    )


def test_store_of_padding_leaves_the_pool_and_its_last_page(implementation):
    pages, update = normal(0, (3, 1, 8, 128)), normal(1, (5, 2, 1, 128))
    got = jaxops.paged_cache_store(pages, [[-1], [2], [3], [1], [0]], update, [0, -1, 0, 8, 2**31 - 1])
    assert_same(got, pages)


@pytest.mark.has_cpu_kernel
def test_store_drops_only_the_rows_without_a_page(implementation):
    pages, update, table = normal(0, (3, 2, 8, 16)), normal(1, (1, 30, 2, 16)), [[2, -1, 0]]
    got = jaxops.paged_cache_store(pages, table, update, 5)
    assert_same(got, oracle.paged_cache_store(pages, table, update, [5]))


def test_sequences_can_write_side_by_side_in_one_page(implementation):
    pages, update, table = normal(0, (2, 1, 8, 128)), normal(1, (3, 2, 1, 128)), [[1], [0], [1]]
    got = jaxops.paged_cache_store(pages, table, update, [0, 1, 2])
    assert_same(got, oracle.paged_cache_store(pages, table, update, [0, 1, 2]))


@unusual
@pytest.mark.kernel
def test_a_batch_too_large_for_a_tpus_scalar_memory_takes_several_launches(monkeypatch):
    pages, update = normal(0, (35, 1, 8, 128)), normal(1, (35, 1, 1, 128))
    table, steps = np.arange(35)[::-1, None], np.arange(35) % 8
    with running("tpu"):
        monkeypatch.setattr("jaxops.pallas_kernels.tpu.cache.paged_cache_store._MOST_WINDOWS", 32)
        monkeypatch.setattr("jaxops.pallas_kernels.tpu.cache.paged_cache_load._MOST_ENTRIES", 2)
        stored = jaxops.paged_cache_store(pages, table, update, steps)
        loaded = jaxops.paged_cache_load(stored, table[:3], [8, 8, 3])
    assert_same(stored, oracle.paged_cache_store(pages, table, update, steps))
    assert_same(loaded, oracle.paged_cache_load(stored, table[:3], [8, 8, 3], 8))


@unusual
@pytest.mark.has_cpu_kernel
def test_store_of_packed_rows(implementation):
    pages, update = normal(0, (8, 2, 16, 64), BF16), normal(1, (30, 2, 64), BF16)
    table, offsets, steps = np.arange(8)[::-1].reshape(4, 2), [2, 3, 3, 25, 27], [31, 4, 9, 15]
    got = jaxops.paged_cache_store(pages, table, update, steps, q_offsets=offsets)
    assert_same(got, oracle.paged_cache_store(pages, table, np.split(update, offsets)[1:-1], steps))


def test_store_scales_and_saturates_fp8(implementation):
    update = F32([[1000, -1000, 3], [1000, -1000, 3]]).reshape(1, 1, 2, 3)
    got = jaxops.paged_cache_store(np.zeros((1, 2, 4, 3), FP8), [[0]], update, 1, scale=[1, 1000 / 64])
    assert_same(got[0, :, 1], [[448, -448, 3], [64, -64, 0.1875]])


@pytest.mark.parametrize("layers", [(), (1,), (2,)])
@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_a_donated_array_of_pages_is_not_copied(layers, dtype):
    def store(pages, rows):
        return jaxops.paged_cache_store(pages, [[0, 1]], rows, [15], layer=0 if layers else None)

    pages, rows = (jax.ShapeDtypeStruct(x, dtype) for x in ((*layers, 1024, 2, 16, 64), (1, 2, 2, 64)))
    compiled = jax.jit(store, donate_argnums=0).lower(pages, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pages.size / 100


@pytest.mark.has_cpu_kernel
def test_a_traced_layer_is_stored_and_loaded(implementation):
    stack, update, table = (
        normal(0, (3, 4, 2, 16, 128), BF16),
        normal(1, (2, 3, 2, 128), BF16),
        [[1, 3], [0, 2]],
    )

    @jax.jit
    def round_trip(layer):
        stored = jaxops.paged_cache_store(stack, table, update, [15, 2], layer=layer)
        return stored, jaxops.paged_cache_load(stored, table, [18, 5], layer=layer)

    want = oracle.f64(stack)
    want[2] = oracle.paged_cache_store(stack[2], table, update, [15, 2])
    stored, loaded = round_trip(2)
    assert_same(stored, want)
    assert_same(loaded, oracle.paged_cache_load(want[2], table, [18, 5], 32))
    stored, loaded = round_trip(3)
    assert_same(stored, stack)
    assert_same(loaded, np.zeros(loaded.shape))


@unusual
def test_gradients_reach_only_live_tokens(implementation):
    pages, update, table = np.full((3, 1, 4, 2), np.nan, F32), normal(0, (1, 6, 1, 2)), [[2, 0]]

    def loss(pages, update):
        stored = jaxops.paged_cache_store(pages, table, update, 0)
        return (jaxops.paged_cache_load(stored, table, 5) ** 2).sum()

    d_pages, d_update = jax.grad(loss, (0, 1))(pages, update)
    assert_same(d_pages, np.zeros(pages.shape))
    assert_same(d_update, 2 * update * (np.arange(6) < 5).reshape(1, 6, 1, 1))


@unusual
def test_generated_stores_and_loads(for_examples):
    @for_examples
    def _(data):
        batch, width, heads, rows = (data.draw(st.integers(0, n)) for n in (3, 3, 3, 11))
        page_size, head_dim = data.draw(st.integers(1, 9)), data.draw(st.sampled_from([1, 3, 32]))
        ids = data.draw(st.permutations(range(-2, batch * width + 1)))
        table = np.reshape(ids[: batch * width], (batch, width)).astype(np.int16)
        steps = data.draw(st.lists(st.integers(-1, width * page_size + 1), min_size=batch, max_size=batch))
        pages, update = (
            normal(0, (batch * width, heads, page_size, head_dim)),
            normal(1, (batch, rows, heads, head_dim)),
        )
        stored = jaxops.paged_cache_store(pages, table, update, steps)
        assert_same(stored, oracle.paged_cache_store(pages, table, update, steps))
        lengths = jnp.asarray(steps, jnp.int32) + rows
        want = oracle.paged_cache_load(stored, table, lengths.tolist(), width * page_size)
        assert_same(jaxops.paged_cache_load(stored, table, lengths), want)
