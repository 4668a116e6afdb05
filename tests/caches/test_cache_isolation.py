"""A sequence never sees another's data. `test_allocator.py` tries random orders of calls on tiny caches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.support.devices import laid_out_for
from tests.support.marks import unusual, unusual_but, unusual_case
from tests.support.meshes import make_mesh, place, sent
from tests.support.oracle import F32, FP8, f64

pytestmark = pytest.mark.usefixtures("quick_compiles")
SIZES = {"layers": 2, "sequences": 2, "max_len": 160, "kv_heads": 2, "head_dim": 32}
CREATE = {
    "paged": functools.partial(jaxops.PagedKVCache.create, pages=10, page_size=32, **SIZES),
    "contiguous": functools.partial(jaxops.KVCache.create, **SIZES),
}
trees = pytest.mark.parametrize("tree", CREATE)
contiguous_by_default = pytest.mark.parametrize("tree", unusual_but(["contiguous"], CREATE))
SECRET = 448


def rows(count, value):
    return np.full((2, count, 2, 32), value, F32)


@functools.cache
def used(tree, dtype=F32, platform="cpu"):
    """Both sequences are full of `SECRET`."""
    with laid_out_for(platform):
        cache = CREATE[tree](dtype=dtype)
    return jax.jit(lambda cache, k: cache.append(k, k)[0])(cache, np.stack([rows(160, SECRET)] * 2))


def runs(*pairs):
    """One sequence's tokens, as `(count, value)` and then zeros."""
    tokens = np.concatenate([np.full(count, value, np.float64) for count, value in pairs])
    return np.broadcast_to(np.pad(tokens, (0, 160 - len(tokens)))[:, None, None], (160, 2, 32))


def reuse(cache, counts):
    """The first sequence is new and the second goes back. Both reserve rows, and nothing is written."""
    return cache.free(0).rewind(np.int32([0, 153])).extend(counts)[0]


@pytest.mark.parametrize(
    ("tree", "dtype", "platform"),
    [
        pytest.param("paged", F32, "tpu", id="folded-paged"),
        unusual_case("contiguous", F32, "tpu", id="padded-contiguous"),
        unusual_case("paged", FP8, "cpu", id="bits-paged"),
        pytest.param("contiguous", FP8, "cpu", id="bits-contiguous"),
    ],
)
def test_reserved_rows_are_zero_in_every_layout(tree, dtype, platform):
    cache = jax.jit(reuse)(used(tree, dtype, platform), np.int32([131, 70]))
    assert cache.lengths.tolist() == [131, 77]
    for layer in range(2):
        for got in cache.read(layer):
            np.testing.assert_array_equal(f64(got), [runs((0, 0)), runs((7, SECRET))])


@trees
@unusual
def test_freeing_one_sequence_leaves_the_others_step_open(tree):
    cache = used(tree).free([0, 1]).extend([4, 4])[0].free(1).write(0, rows(4, 1), rows(4, 1))
    np.testing.assert_array_equal(cache.read(0)[1], [runs((4, 1)), runs((0, 0))])


@contiguous_by_default
@pytest.mark.parametrize("kind", [AxisType.Explicit, unusual_case(AxisType.Auto)], ids=["explicit", "auto"])
def test_each_device_clears_its_own_shard_in_place(tree, kind):
    mesh = make_mesh(kind)
    specs = used(tree).partition_specs(heads="y", sequences="x" if tree == "contiguous" else None)
    with jax.set_mesh(mesh):
        cache, counts = place(jax.device_get(used(tree)), specs, mesh), np.int32([131, 70])
        compiled = jax.jit(reuse, donate_argnums=0, out_shardings=specs).lower(cache, counts).compile()
        shard_bytes = cache.keys.data.addressable_shards[0].data.nbytes
        cache = jax.device_get(compiled(cache, counts))
    np.testing.assert_array_equal(cache.read(1)[0], [runs((0, 0)), runs((7, SECRET))])
    assert all(size <= 2 for _, size in sent(compiled))
    assert compiled.memory_analysis().temp_size_in_bytes < shard_bytes


@contiguous_by_default
def test_each_cache_under_vmap_clears_its_own_rows_in_place(tree):
    caches, counts = (
        jax.tree.map(lambda x: jnp.stack([x] * 3), used(tree)),
        np.int32([[131, 70], [0, 0], [1, 1]]),
    )
    compiled = jax.jit(jax.vmap(reuse), donate_argnums=0).lower(caches, counts).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < caches.keys.nbytes
    caches = compiled(caches, counts)
    for index in range(3):
        cache = jax.tree.map(lambda x, index=index: x[index], caches)
        np.testing.assert_array_equal(cache.read(1)[0], [runs((0, 0)), runs((7, SECRET))])


@contiguous_by_default
def test_forgotten_tokens_get_no_gradient(tree):
    def total(k):
        cache = CREATE[tree](dtype=F32).extend(9)[0].write(0, k, k)
        return reuse(cache.extend(151)[0], 3).read(0)[0].sum()

    want = [np.zeros((9, 2, 32)), runs((7, 1))[:9]]
    np.testing.assert_array_equal(jax.jit(jax.grad(total))(rows(9, 1)), want)


@trees
@unusual
def test_eager_steps_copy_the_storage_once_after_a_free(tree):
    first = used(tree).free([0, 1]).extend(1)[0]
    later = first.extend(100)[0]
    assert later.keys.data is first.keys.data
    assert not np.any(later.read(1))


def with_index():
    return CREATE["paged"]().with_pool("index", heads=1, head_dim=1, scaled=True)


KV = np.stack([rows(3, 1)] * 2)
INDEX = np.broadcast_to(F32([[1, 3, 2], [6, 4, 5]])[:, None, :, None, None], (2, 2, 3, 1, 1))


def test_append_fills_a_further_pool_in_every_layer_and_keeps_the_caches_type():
    def step(cache, index):
        return cache.append(KV, KV, pools={"index": index})[0], None

    @jax.jit
    def run(cache):
        cache, _ = jax.lax.scan(step, cache, np.stack([INDEX, -INDEX]))
        ones = np.ones((2, 3, 1, 1), F32)
        return cache.lengths, [cache.select("index", x, ones, ones[..., 0], top_k=3) for x in range(2)]

    lengths, selected = run(with_index())
    assert lengths.tolist() == [6, 6]
    assert [indices[1, 2].tolist() for _, indices in selected] == [[1, 2, 0], [0, 2, 1]]
    np.testing.assert_allclose(selected[1][0][1, 2], [6, 5, 4], rtol=1e-2)


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        (None, r"pools has rows for \[\], but .* \['index'\]; give append the rows of each"),
        ({"index": INDEX, "other": INDEX}, r"pools has rows for \['index', 'other'\]"),
        (INDEX, "pools is a ndarray; expected a dict"),
        ({"index": INDEX[0]}, r"pools\['index'\] has shape .* all layers"),
        ({"index": INDEX[:, :, :2]}, "k has 3 rows for each sequence; v and pools must have as many"),
        ({"index": KV}, r"pools\['index'\] has shape .* 1 heads of 1"),
    ],
)
def test_append_refuses_to_leave_a_pool_without_its_rows(pools, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: with_index().append(KV, KV, pools=pools))
