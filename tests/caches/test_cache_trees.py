import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import oracle
from tests.support.devices import laid_out_for
from tests.support.marks import unusual
from tests.support.oracle import BF16, F32, FP8, assert_same, f64, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

PAGED = functools.partial(jaxops.PagedKVCache.create, pages=12, page_size=16)
KINDS = pytest.mark.parametrize("create", [PAGED, jaxops.KVCache.create], ids=["paged", "contiguous"])
SIZES = {"layers": 2, "sequences": 3, "max_len": 40, "kv_heads": 2, "head_dim": 64}


@unusual
@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize(
    ("create", "dtype", "layout"),
    [(PAGED, FP8, "tpu"), (jaxops.KVCache.create, BF16, None)],
    ids=["paged-folded", "contiguous"],
)
def test_prefill_then_decode_equals_dense_attention(implementation, create, dtype, layout):
    scales = {"k_scale": F32([[1, 1], [0.5, 2]]), "v_scale": 0.25} if dtype == FP8 else {}
    with laid_out_for(layout or jax.default_backend()):
        cache = create(**SIZES, dtype=dtype, **scales)
    q, counts = normal(0, (3, 20, 4, 64), BF16), [17, 0, 4]
    k, v = (normal(seed, (3, 20, 2, 64), FP8).astype(BF16) for seed in (1, 2))

    @jax.jit
    def step(cache, counts, q, k, v):
        cache = cache.extend(counts)[0].write(1, k, v)
        return cache, cache.attend(1, q)

    cache, prefilled = step(cache, jnp.array(counts), q[:, :19], k[:, :19], v[:, :19])
    cache, decoded = step(cache, 1, *(x[np.arange(3), counts, None] for x in (q, k, v)))
    for b, count in enumerate(counts):
        want = [oracle.attend(q[b, t], k[b, : t + 1], v[b, : t + 1])[0] for t in range(count + 1)]
        np.testing.assert_allclose(f64(jnp.concatenate([prefilled[b, :count], decoded[b]])), want, atol=3e-2)
        assert not f64(prefilled[b, count:]).any()


@KINDS
def test_a_refused_sequence_keeps_its_rows_in_a_packed_batch(create):
    cache = create(**SIZES, dtype=F32)
    q, k, v = (normal(seed, (46, 2, 64)) for seed in range(3))
    cache, admitted = cache.extend([2, 41, 3])
    cache = cache.write(0, k, v)
    assert admitted.tolist() == [True, False, True]
    assert cache.lengths.tolist() == [2, 0, 3]
    assert_same(cache.read(0)[0][2, :3], k[43:])
    out = cache.attend(0, q)
    assert not f64(out[2:43]).any()
    np.testing.assert_allclose(out[45], oracle.attend(q[45], k[43:], v[43:])[0], atol=2e-2)


def test_a_dropped_write_is_flagged_until_the_sequence_is_freed():
    cache, _ = jaxops.KVCache.create(**SIZES).extend([40, 39, 0])
    cache, _ = cache.extend(1)
    assert cache.extend(0)[0].dropped.tolist() == [True, False, False]
    assert cache.reorder([1, 0, 0]).dropped.tolist() == [False, True, True]
    assert not cache.free(0).dropped.any()


def test_forks_share_pages_and_copy_only_a_last_page_that_they_write():
    rows = normal(0, (2, 3, 20, 2, 64), BF16)
    cache, _ = PAGED(**SIZES).append(rows, rows, [20, 0, 0])
    cache = cache.fork(0, [1, 2])
    assert cache.pages_used == 2
    cache, _ = cache.extend(1)
    assert cache.pages_used == 4  # The last of the three keeps the page.
    assert len(set(cache.page_table[:, 0].tolist())) == 1


def test_a_write_after_a_fork_cannot_reach_the_shared_page():
    rows = normal(0, (3, 5, 2, 64), BF16)
    cache = PAGED(**SIZES).extend([5, 0, 0])[0].write(0, rows, rows).fork(0, 1)
    chex.assert_trees_all_equal(cache.write(0, -rows, -rows).read(0), cache.read(0))


def test_a_further_pool_follows_forks():
    cache = PAGED(**SIZES).with_pool("index", heads=1, head_dim=8, dtype=FP8)
    rows = normal(0, (3, 6, 1, 8), FP8)
    cache = cache.extend([5, 0, 0])[0].write_pool("index", 1, rows[:, :5]).fork(0, 2)
    cache = cache.extend([1, 0, 1])[0].write_pool("index", 1, rows[:, 5:])
    got = jaxops.paged_cache_load(cache.pools["index"], cache.page_table, cache.lengths, layer=1, max_len=6)
    assert_same(got[0], rows[0])
    assert_same(got[2], np.concatenate([rows[0, :5], rows[2, 5:]]))


@unusual
@pytest.mark.parametrize(("name", "layout"), [("kv_cache_update", "cpu"), ("kv_cache_shift", "tpu")])
def test_the_contiguous_operators_take_a_kv_caches_storage(implementation, name, layout):
    with laid_out_for(layout):
        cache = jaxops.KVCache.create(**SIZES, dtype=FP8)
    rows, update = normal(0, (2, 3, 40, 2, 64), FP8), normal(1, (3, 3, 2, 64), FP8)
    with jaxops.use_implementation("xla"):
        cache, _ = cache.append(rows, rows)
    keys = getattr(jaxops, name)(cache.keys, update, [0, 38, -1], layer=1)
    got, _ = cache.with_storage(keys=keys).read(1, implementation="xla")
    assert_same(got, getattr(oracle, name)(rows[1], update, [0, 38, -1]))


def test_with_storage_refuses_what_is_not_the_caches_own():
    cache = jaxops.KVCache.create(**SIZES, v_head_dim=8)
    latent = jaxops.KVCache.create(**SIZES, latent=True)
    for target, storage in [
        (cache, {"keys": cache.values}),
        (cache, {"keys": cache.keys.data}),
        (cache, {"keys": jaxops.KVCache.create(**SIZES | {"layers": 1}).keys}),
        (latent, {"values": latent.keys}),
    ]:
        with pytest.raises(ValueError, match="is not what an operator returns for this cache's"):
            target.with_storage(**storage)


@KINDS
@pytest.mark.parametrize("dtype", [F32, BF16, FP8])
def test_a_donated_step_copies_no_pool(create, dtype):
    sizes = SIZES | {"max_len": 8192} | ({"pages": 1536} if create is PAGED else {})
    cache, q = create(**sizes, dtype=dtype, k_scale=2.0, v_scale=2.0), normal(0, (3, 1, 2, 64))

    def step(cache, q):
        def layer(cache, index):
            cache = cache.write(index, q, q)
            return cache, cache.attend(index, q)

        cache, out = jax.lax.scan(layer, cache.extend(1)[0], jnp.arange(2))
        return cache.rewind([0, 1, 0]).free(2), out

    compiled = jax.jit(step, donate_argnums=0).lower(cache, q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.keys.nbytes // 2
    assert compiled(cache, q)[0].lengths.tolist() == [1, 0, 0]
    assert cache.keys.data.is_deleted()


@KINDS
def test_new_lengths_and_tables_do_not_retrace(create):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def step(cache, counts, source, q):
        cache = cache.extend(counts)[0].write(0, q, q)
        return cache.fork(source, 2).free(cache.lengths > 8), cache.attend(0, q)

    cache = create(**SIZES)
    for counts in ([5, 0, 1], [4, 2, 0], [1, 1, 1]):
        cache, _ = step(cache, jnp.array(counts), counts[2], normal(0, (3, 5, 2, 64), BF16))
    assert cache.lengths.tolist() == [1, 3, 0]
