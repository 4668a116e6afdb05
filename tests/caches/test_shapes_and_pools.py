"""Layers and pools of any shape, states and priorities. `test_allocator.py` tries them in random orders."""

import functools
import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.support import indexer_oracle
from tests.support.devices import laid_out_for
from tests.support.marks import in_ci, in_the_rest
from tests.support.oracle import F32, f64, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

LAYERS = dict(layers=4, kv_heads=[2, 0, 1, 2], head_dim=[4, None, 6, 4], v_head_dim=[4, None, 2, 4])
SIZES = dict(sequences=2, max_len=24, dtype=jnp.float32)


def create(page_size=4, compression=3, window=2, state=(2, 3), pool_layers=(2,), **changes):
    sizes = LAYERS | SIZES | {"pages": 12, "page_size": page_size, "windows": [None, None, None, 5]} | changes
    cache = jaxops.PagedKVCache.create(**sizes)
    cache = cache.with_pool(
        "entries", heads=1, head_dim=6, compression=compression, layers=pool_layers, dtype=F32
    )
    cache = cache.with_pool("recent", heads=2, head_dim=2, window=window, layers=[0, 2], scaled=True)
    return cache.with_state("state", state, F32, layers=[1], by_head=True) if state else cache


def layer_rows(tokens):
    """Token `t` of layer `i` has the key `10 * i + t` and the value `-t`, in both sequences."""
    t = np.arange(tokens, dtype=F32)[None, :, None, None]
    sizes = list(enumerate(zip(*(LAYERS[x] for x in ("kv_heads", "head_dim", "v_head_dim")), strict=True)))
    k = [np.broadcast_to(10 * i + t, (2, tokens, g, d)) if g else None for i, (g, d, _) in sizes]
    return k, [np.broadcast_to(-t, (2, tokens, g, d)) if g else None for _, (g, _, d) in sizes]


def filled(cache):
    """The second sequence gets 11 tokens. Entry `j` is `j + 1`, and token `t`'s recent row is `2 ** t`."""
    t = np.arange(11, dtype=F32)[:, None, None]
    pools = {
        "entries": np.broadcast_to(t[:3] + 1, (1, 2, 3, 1, 6)),
        "recent": np.broadcast_to(2**t, (2, 2, 11, 2, 2)),
    }
    cache, _ = cache.append(*layer_rows(11), [0, 11], pools=pools)
    return cache.write_state("state", 1, np.arange(12, dtype=F32).reshape(2, 2, 3))


@functools.cache
def stored():
    with np.load(pathlib.Path(__file__).with_name("snapshot_further_storage.npz")) as file:
        return dict(file)


@pytest.mark.parametrize(
    "platform", [pytest.param("cpu", marks=in_ci), pytest.param("tpu", marks=in_the_rest)]
)
def test_a_stored_snapshot_of_every_kind_of_storage_opens_at_another_page_size(platform):
    with laid_out_for(platform):
        cache, admitted = create(page_size=5).restore(0, stored())
    assert admitted and cache.lengths.tolist() == [11, 0]
    assert cache.read_pool("entries", 2, 0, np.arange(-1, 5))[:, 0, 0].tolist() == [0, 1, 2, 3, 0, 0]
    np.testing.assert_allclose(
        cache.read_pool("recent", 2, 0, np.arange(8, 12))[:, 1, 1], [0, 512, 1024, 0], 1e-6
    )
    assert cache.state("state", 1).tolist() == [[[6, 7, 8], [9, 10, 11]], [[0] * 3] * 2]
    assert f64(cache.read(2)[0])[0, :11, 0, 5].tolist() == list(range(20, 31))
    chex.assert_trees_all_equal(cache.snapshot(0), stored(), strict=True)


@in_the_rest
def test_that_snapshot_is_written_the_same_eagerly_and_under_jit():
    chex.assert_trees_all_equal(filled(create()).snapshot(1), stored(), strict=True)
    chex.assert_trees_all_equal(jax.jit(lambda x: filled(x).snapshot(1, max_len=11))(create()), stored())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compression": 4}, "its pool_compression.entries differs"),
        ({"compression": 1}, "pool_compression.entries"),
        ({"window": 3}, "its pool_window.recent differs"),
        ({"pool_layers": [0]}, "its pool_layers.entries differs"),
        ({"state": (2, 3, 1)}, "state_shape.state"),
        ({"state": None}, "no pool for.*states.state"),
        ({"head_dim": [4, None, 8, 4]}, "its layer_shapes differs"),
    ],
)
@in_ci
def test_a_snapshot_of_other_storage_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=f"another model.*{message}"):
        create(**changes).restore(0, stored())


def test_no_layer_is_padded_to_another():
    for kind, sizes, tokens in [
        (jaxops.PagedKVCache, {"pages": 64}, 64 * 64),
        (jaxops.KVCache, {}, 2 * 4096),
    ]:
        cache = jax.eval_shape(lambda: kind.create(**LAYERS, **SIZES | {"max_len": 4096}, **sizes))  # noqa: B023
        assert 1 <= cache.nbytes / (tokens * (16 + 8 + 16) * 4) < 1.01


@in_the_rest
@pytest.mark.parametrize("paged", [True, False])
def test_a_traced_layer_is_any_whose_shape_fits_the_rows(paged):
    sizes = LAYERS | SIZES | {"k_scale": [[1], [1], [2], [4]]}
    cache = jaxops.PagedKVCache.create(pages=4, **sizes) if paged else jaxops.KVCache.create(**sizes)

    @jax.jit
    @checkify.checkify
    def step(cache, layer, rows):
        cache = cache.extend(1)[0].write(layer, rows, rows)
        return cache, cache.attend(layer, rows)

    rows = normal(0, (2, 1, 2, 4))
    for layer in (0, 3):
        error, (written, out) = step(cache, layer, rows)
        assert error.get() is None
        np.testing.assert_allclose([out, written.read(layer)[0][:, :1]], [rows, rows], rtol=1e-6)
        assert not written.read(3 - layer)[0].any()
    for layer in (1, 2):
        error, (written, out) = step(cache, layer, rows)
        assert "layer has no keys that the call's rows fit" in error.get()
        assert written.failed.all() and jnp.isnan(out).all()


@in_the_rest
@pytest.mark.parametrize(("compression", "page_size"), [(128, 16), (5, 1), (7, 64)])
def test_a_compressed_pool_of_any_ratio_has_room_whenever_its_tokens_do(compression, page_size):
    """The layer's window does not apply to the entries."""
    sizes = dict(layers=1, kv_heads=1, head_dim=1, windows=[2], sequences=2, max_len=640, dtype=F32)
    cache = jaxops.PagedKVCache.create(pages=1280 // page_size, page_size=page_size, **sizes)
    cache = cache.with_pool("entries", heads=1, head_dim=1, compression=compression, dtype=F32)

    def step(cache, _):
        cache, _ = cache.extend(64)
        _, entries = cache.new_entries("entries", 2 + 128 // compression)
        cache = cache.write_pool("entries", 0, jnp.float32(entries + 1)[:, None, None])
        q = jnp.ones((2, 64, 1, 1))
        return cache, (
            cache.select("entries", 0, q, q[..., 0], top_k=1)[1],
            cache.attend(0, 0 * q, pool="entries"),
        )

    cache, (best, means) = jax.jit(lambda cache: jax.lax.scan(step, cache, length=10))(cache)
    seen = np.arange(1, 641) // compression
    assert cache.lengths.tolist() == [640, 640] and best[:, 1].ravel().tolist() == (seen - 1).tolist()
    np.testing.assert_allclose(means[:, 1].ravel(), (seen + 1) / 2 * (seen > 0), rtol=1e-5)


@in_the_rest
@pytest.mark.has_cpu_kernel
def test_select_reads_the_first_head_of_scaled_keys_in_place(implementation):
    q, k, weights = indexer_oracle.operands(2, 3, 9, dim=32)
    sizes = dict(layers=2, pages=5, page_size=8, kv_heads=3, head_dim=32, k_scale=[2, 1, 1], **SIZES)
    with jaxops.use_implementation("xla"):
        rows = np.stack([k, 0 * k + 9, -k], 2)[None].repeat(2, 0)
        cache, _ = jaxops.PagedKVCache.create(**sizes).append(rows[:, :, :6], rows[:, :, :6])
        cache, _ = cache.append(rows[:, :, 6:], rows[:, :, 6:])
    expected = indexer_oracle.lightning_indexer(q, k, weights, 4)
    indexer_oracle.assert_selects(cache.select(None, 1, q, weights, top_k=4), expected)


@in_ci
def test_a_running_answer_is_served_before_a_new_prompt():
    sizes = dict(layers=1, pages=2, page_size=4, kv_heads=1, head_dim=1, **SIZES)
    cache, _ = jaxops.PagedKVCache.create(**sizes).extend([0, 4])
    assert cache.admits([3, 1]).tolist() == [True, False]
    for priority in (
        [1.7e9, 1.7e9 + 1],
        [2**40, 2**40 + 1],
        cache.lengths > 0,
    ):  # The first two tie in 32 bits.
        assert cache.admits([3, 1], priority=priority).tolist() == [False, True]
    assert cache.extend([3, 1], priority=[0, 1])[0].lengths.tolist() == [0, 5]


@in_the_rest
def test_storage_with_a_table_of_its_own_is_not_added_to_tokens():
    cache, _ = jaxops.PagedKVCache.create(layers=1, pages=2, kv_heads=1, head_dim=1, **SIZES).extend([0, 4])
    with pytest.raises(ValueError, match="the cache holds tokens"):
        cache.with_state("state", (), F32)
    added = jax.jit(lambda cache: cache.with_pool("entries", heads=1, head_dim=1, compression=2))(cache)
    assert added.failed.tolist() == [False, True] and added.free(1).pages_used == 0


POOL = dict(heads=1, head_dim=1)
Q = np.zeros((2, 1, 1, 6), F32)
BAD = {
    "kv_heads has 2 entries": lambda _: create(kv_heads=[1, 1]),
    r"head_dim\[2\] is 0": lambda _: create(head_dim=[4, 4, 0, 4]),
    "at least one layer must have keys": lambda _: create(kv_heads=[0] * 4),
    r"k_scale has shape \(2,\)": lambda _: create(k_scale=[1, 2]),
    r"distinct numbers in \[0, 4\)": lambda x: x.with_pool("new", **POOL, layers=[1, 4]),
    "never slides": lambda x: x.with_pool("new", **POOL, compression=2, window=2),
    "pages was given without": lambda x: x.with_pool("new", **POOL, pages=2),
    "of that name already": lambda x: x.with_state("recent", (), F32),
    "dtype is bool": lambda x: x.with_state("new", (), bool),
    r"layer is 1, which has no keys; .* \[0, 2, 3\]": lambda x: x.attend(1, Q),
    "layer is 0, which has no 'entries'": lambda x: x.read_pool("entries", 0, 0, 0),
    "different shapes; pass a Python int": lambda x: jax.lax.map(x.read, jnp.arange(4)),
    "has no compression": lambda x: x.new_entries("recent", 4),
    "two that broadcast": lambda x: x.read_pool("recent", 0, [0, 1], [0, 1, 2]),
    "the pools added by with_pool are": lambda x: x.read_pool("state", 1, 0, 0),
    "the states added by with_state are": lambda x: x.state("recent", 0),
    r"expected \(2, 2, 3\)": lambda x: x.write_state("state", 1, np.zeros((2, 6), F32)),
    "value is int32": lambda x: x.write_state("state", 1, np.zeros((2, 2, 3), np.int32)),
    "entries of their own": lambda x: x.attend(2, Q, pool="entries", tree_mask=np.ones((2, 1, 1), bool)),
    "one real number for each of the 2": lambda x: x.extend(1, priority=[1, 2, 3]),
    "must list the rows of each": lambda x: x.append(Q[None], Q[None], pools={"entries": 0, "recent": 0}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(BAD[message], jax.eval_shape(create))


def serve(cache):
    cache = filled(cache).fork(1, 0)
    cache, _ = cache.extend(1, priority=jnp.array([0, 1]))
    cache = cache.write_state("state", 1, 2 * cache.state("state", 1))
    sequences, entries = cache.new_entries("entries", 3)
    cache = cache.write_pool(
        "entries", 2, jnp.float32(entries + sequences)[:, None, None] * jnp.ones((1, 1, 6))
    )
    q = jnp.ones((2, 1, 2, 6))
    _, blocks = cache.select_blocks("entries", 2, q[:, :, :1], block_size=2, top_k=1)
    out = cache.attend(2, q, pool="entries", indices=blocks[:, :, 0], block_size=2)
    return cache, (out, cache.state("state", 1), cache.read_pool("recent", 0, 0, jnp.arange(9, 12)))


@in_the_rest
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_mesh_divides_the_heads_of_each(kind):
    _, expected = jax.jit(serve)(create())
    assert expected[1][0, 1].tolist() == [18, 20, 22]
    # The last block's entries are 3 and 3 in the fork, and 3 and 4 in its source.
    np.testing.assert_allclose(expected[0][:, 0, 0, 0], [3, 3 + 1 / (1 + np.exp(-(6**0.5)))], rtol=1e-6)
    with jax.set_mesh(jax.make_mesh((2,), ("heads",), (jax.sharding.AxisType[kind],))):
        cache = create()
        cache = jax.device_put(cache, cache.partition_specs(heads="heads"))
        cache, found = jax.jit(serve, donate_argnums=0)(cache)
    chex.assert_trees_all_close(jax.device_get(found), jax.device_get(expected), rtol=1e-6)
    assert cache.pools["recent"].data.addressable_shards[0].data.shape[2] == 1


@in_the_rest
def test_a_shard_map_gives_each_device_its_heads_of_a_state():
    def step(cache):
        cache, _ = cache.extend(1)
        device = jnp.float32(jax.lax.axis_index("heads"))
        cache = cache.write_state("state", 1, cache.state("state", 1) + device + 1)
        return cache.fork(0, 1)

    with jax.set_mesh(jax.make_mesh((2,), ("heads",), (jax.sharding.AxisType.Explicit,))):
        cache = create()
        specs = cache.partition_specs(heads="heads")
        cache = jax.jit(jax.shard_map(step, in_specs=(specs,), out_specs=specs))(jax.device_put(cache, specs))
        assert cache.state("state", 1).tolist() == [[[1] * 3, [2] * 3]] * 2


@in_the_rest
def test_a_donated_step_copies_no_storage_and_can_be_exported():
    cache = jax.eval_shape(lambda: create(pages=60_000, max_len=2**17))
    compiled = jax.jit(serve, donate_argnums=0).lower(cache).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.pools["entries"].nbytes
    exported = jax.export.export(jax.jit(lambda cache: cache.extend(1)[0]))(create())
    assert jax.export.deserialize(exported.serialize()).call(create()).lengths.tolist() == [1, 1]
