"""A `PagedKVCache` that is sharded by position gives, in every method, what it gives on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from jaxops._cli.bench import sharded_cache
from tests.support import indexer_oracle, oracle
from tests.support.devices import H100, laid_out_for, on
from tests.support.marks import in_ci, in_the_rest, needs_the_kernels
from tests.support.meshes import make_mesh, sent
from tests.support.oracle import normal

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
B, T, D = 3, 13, 8
WITH_HEADS = dict(positions="x", heads="y")
pytestmark = pytest.mark.usefixtures("quick_compiles")


def create(**changes):
    sizes = dict(layers=2, pages=64, sequences=B, max_len=32, page_size=8, kv_heads=2, head_dim=D)
    return jaxops.PagedKVCache.create(**(sizes | dict(dtype=jnp.float32) | changes))


def placed(make, **axes):
    return jax.jit(make, out_shardings=jax.eval_shape(make).partition_specs(**axes))()


def grid(seed, *shape):
    return indexer_oracle.grid(np.random.default_rng(seed), np.float32, *shape)


def with_every_pool():
    cache = create(windows=[None, 5], window_pages=64, prefixes=1)
    cache = cache.with_pool("index", heads=1, head_dim=D, scaled=True)
    return cache.with_pool("recent", heads=2, head_dim=D, window=3, pages=64)


def decode_drafts_and_share(cache):
    """A prompt, a fork, a packed tree of drafts, a prefix and a snapshot. Gives the cache and all results."""
    found = {}
    kv, index = normal(0, (2, B, T, 2, D)), np.sign(grid(1, 2, B, T, 1, D))
    kv[..., 0] = 0  # So the values have a -0, which a snapshot must keep.
    cache, _ = cache.append(kv, -kv, np.int32([13, 6, 0]), pools={"index": index, "recent": kv})
    found["prefill"] = cache.attend(1, normal(2, (B, T, 4, D)), sinks=normal(3, (4,)), return_lse=True)
    cache = cache.fork(0, 2)

    tree = np.broadcast_to(
        np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool), (B, 4, 4)
    )
    found["admits"] = cache.admits(np.int32([4, 27, 3]))
    cache, _ = cache.extend(np.int32([4, 1, 3]))
    q, rows = normal(4, (9, 4, D)), grid(5, 9, 2, D)
    cache = cache.write(0, rows, rows[::-1]).write_pool("index", 0, np.sign(rows[:, :1]))
    found["tree"] = cache.attend(0, q, tree_mask=tree, soft_cap=3.0)
    scores, indices = cache.select("index", 0, grid(6, 9, 2, D), grid(7, 9, 2), top_k=6, tree_mask=tree)
    found["selected"] = scores, indices, cache.attend(0, q, indices=indices, tree_mask=tree)
    cache = cache.keep(np.int32([[0, 2, 3], [0, -1, -1], [0, 2, -1]]))
    found["rows"] = cache.read_pool("recent", 1, np.arange(B)[:, None], np.arange(-1, 18)[None])

    cache = cache.save_prefix(0, 0).rewind(np.int32([0, 0, 1])).reorder(np.int32([2, 0, -1]))
    found["snapshot"] = cache.snapshot(1, max_len=20)
    cache, found["restored"] = cache.free(np.int32([2])).restore(2, found["snapshot"])
    cache, _ = cache.load_prefix(1, 0).free_prefix(0).extend(3)  # These rows are cleared, and not written.
    return cache, found | {"read": (cache.read(0), cache.read(1)), "pages": cache.pages_free}


def with_compression_and_a_state():
    cache = create(kv_heads=1, latent=True, v_head_dim=4)
    return cache.with_pool("entries", heads=1, head_dim=D, compression=2).with_state(
        "state", (2, 3), jnp.float32
    )


def compress_and_select_blocks(cache):
    cache, _ = cache.extend(np.int32([13, 6, 1]))
    cache = cache.write(1, grid(0, B, T, 1, D)).write_pool("entries", 1, grid(1, 12, 1, D))
    cache = cache.write_state("state", 1, normal(2, (B, 2, 3))).fork(0, 2)
    cache, _ = cache.extend(3)
    cache = cache.write(1, grid(3, B, 3, 1, D)).write_pool("entries", 1, grid(4, B, 2, 1, D))
    q, weights = grid(5, B, 3, 4, D), grid(6, B, 3, 4)
    scores, entries = cache.select("entries", 1, q, weights, top_k=3, sorted=False)
    _, blocks = cache.select_blocks("entries", 1, q[:, :, :1], block_size=4, top_k=1)
    return cache, {
        "entries": (scores, entries, cache.attend(1, q, pool="entries", indices=entries)),
        "blocks": (blocks, cache.attend(1, q, pool="entries", indices=blocks, block_size=4)),
        "dense": (cache.attend(1, q, pool="entries"), cache.attend(1, q)),
        "own keys": cache.select(None, 1, q, weights, top_k=5, keep_last=1),
        "state": cache.state("state", 1),
        "new entries": cache.read_pool("entries", 1, *cache.new_entries("entries", 6)),
    }


def with_deepseeks_latent():
    rows = dict(dtype=jnp.float8_e4m3fn, scale_block=128, wide_channels=64)
    cache = create(layers=1, kv_heads=1, head_dim=576, v_head_dim=512, latent=True, **rows)
    assert cache.keys.layout.row_bytes == 656
    return cache


def move_scaled_rows(cache):
    cache, _ = cache.extend(np.int32([13, 6, 1]))
    cache, q = cache.write(0, normal(0, (B, T, 1, 576))), normal(1, (B, T, 2, 576))
    indices = np.random.default_rng(0).integers(-1, T, (B, T, 4), np.int32)
    found = {"dense": cache.attend(0, q), "sparse": cache.attend(0, q, indices=indices)}
    cache = cache.keep(np.int32([[1, 7, 12], [0, 5, -1], [0, -1, -1]]))
    found["snapshot"] = cache.snapshot(0, max_len=4)
    cache, _ = cache.restore(2, found["snapshot"])
    return cache, found | {"read": cache.read(0)}


LIVES = {
    "scaled": (with_deepseeks_latent, move_scaled_rows),
    "drafts": (with_every_pool, decode_drafts_and_share),
    "compressed": (with_compression_and_a_state, compress_and_select_blocks),
}


@functools.cache
def on_one_device(life):
    make, live = LIVES[life]
    return jax.device_get(jax.jit(live)(make()))


def assert_same_results(got, expected):
    def check(path, x, y):
        tolerance = 1e-5 if jnp.issubdtype(y.dtype, jnp.floating) else 0
        np.testing.assert_allclose(oracle.f64(x), oracle.f64(y), rtol=0, atol=tolerance, err_msg=str(path))

    jax.tree.map_with_path(check, jax.device_get(got), expected)


@in_the_rest
@pytest.mark.parametrize(
    ("life", "kinds", "axes"),
    [
        pytest.param("scaled", (EXPLICIT, EXPLICIT), dict(positions=("x", "y")), id="656 bytes"),
        pytest.param("drafts", (EXPLICIT, EXPLICIT), WITH_HEADS, id="drafts"),
        pytest.param("drafts", (AUTO, AUTO), WITH_HEADS, id="drafts, auto"),
        pytest.param("compressed", (EXPLICIT, EXPLICIT), dict(positions=("x", "y")), id="compressed"),
        pytest.param("compressed", (EXPLICIT, AUTO), WITH_HEADS, id="compressed, auto heads"),
        pytest.param("compressed", (AUTO, EXPLICIT), WITH_HEADS, id="compressed, auto positions"),
    ],
)
def test_every_method_gives_the_unsharded_result_and_moves_no_pool(life, kinds, axes):
    (make, live), expected = LIVES[life], on_one_device(life)
    with jax.set_mesh(make_mesh(*kinds)):
        cache = jax.device_put(make(), make().partition_specs(**axes))
        compiled = jax.jit(live).lower(cache).compile()
        got = compiled(cache)
    assert_same_results(got, expected)
    for before, after in zip(cache._state.pools, got[0]._state.pools, strict=True):
        assert after.data.sharding.is_equivalent_to(before.data.sharding, 5)
    assert max(size for _, size in sent(compiled)) < cache.keys.data.addressable_shards[0].data.size


def test_eager_calls_follow_the_queries_whose_heads_share_the_axis():
    """A latent has one head, so the devices that divide the queries' heads can divide its tokens."""
    q, k = normal(0, (B, T, 4, D)), normal(1, (B, T, 1, D))
    with jax.set_mesh(make_mesh()):
        cache = placed(lambda: create(kv_heads=1, latent=True, v_head_dim=4), positions=("x", "y"))
        sharded_q = jax.device_put(q, P(None, None, "y"))
        out = cache.extend(T)[0].write(1, k).attend(1, sharded_q)
    assert jax.typeof(out).sharding == jax.typeof(sharded_q).sharding
    assert cache.keys.data.addressable_shards[0].data.size * 4 == cache.keys.data.size
    expected, _ = oracle.paged_attention(q, k.swapaxes(1, 2), 4, np.arange(B)[:, None], np.full(B, T))
    np.testing.assert_allclose(out, expected, atol=1e-5)


@in_the_rest
def test_a_cache_with_folded_rows_keeps_its_tokens_when_it_is_sharded():
    kv, q = normal(0, (2, B, 45, 2, 64)), normal(1, (B, 45, 2, 64))
    with laid_out_for("tpu"):
        cache, _ = create(head_dim=64, page_size=32, max_len=64).append(kv, kv)
    assert cache.keys.layout.fold == 2

    def results(cache):
        return cache.write(1, q, q).attend(1, q), cache.attend(0, q), cache.snapshot(1, max_len=45)

    expected = jax.device_get(jax.jit(results)(cache))
    with jax.set_mesh(make_mesh()):
        got = jax.jit(results)(jax.device_put(cache, cache.partition_specs(positions=("x", "y"))))
    assert_same_results(got, expected)


@in_the_rest
def test_no_rows_can_be_read():
    def read_nothing(cache):
        return cache.snapshot(0, max_len=0)["keys.float32"], cache.read_pool("index", 0, 0, np.int32([]))

    with jax.set_mesh(make_mesh()):
        cache = placed(lambda: create().with_pool("index", heads=1, head_dim=D), positions="x")
        assert [x.shape for x in jax.jit(read_nothing)(cache)] == [(2, 0, 2, D), (0, 1, D)]


@in_the_rest
def test_a_stack_of_caches_runs_under_vmap():
    q, kv = normal(0, (2, B, T, 4, D)), normal(1, (2, B, T, 2, D))

    @jax.jit
    @jax.vmap
    def step(cache, q, kv):
        cache = cache.extend(T)[0].write(0, kv, kv)
        return cache.attend(0, q), cache.snapshot(0, max_len=T)

    stack = jax.tree.map(lambda x: np.stack([x, x]), create())
    expected = jax.device_get(step(stack, q, kv))
    with jax.set_mesh(make_mesh()):
        specs = jax.tree.map(lambda spec: P("y", *spec), create().partition_specs(positions="x"))
        got = step(jax.device_put(stack, specs), *jax.device_put((q, kv), P("y")))
    assert_same_results(got, expected)


@in_the_rest
def test_a_query_keeps_its_bits_in_another_batch():
    q, kv = normal(0, (B, T, 4, D)), normal(1, (B, T, 2, D))

    def attend(cache, counts, first, rows):
        cache = cache.append(*[np.stack([kv, kv])] * 2, np.minimum(counts, first))[0]
        cache = cache.extend(np.minimum(counts, rows))[0].write(0, *[kv[:, first : first + rows]] * 2)
        return cache.attend(0, q[:, first : first + rows])

    with jax.set_mesh(make_mesh()), jaxops.batch_invariant():
        cache = placed(create, positions=("x", "y"))
        together = jax.jit(lambda x: attend(x, np.int32([T, T, T]), 0, T))(cache)
        alone = jax.jit(lambda x: attend(x, np.int32([0, T, 0]), T - 1, 1))(cache)
    oracle.assert_same(np.asarray(alone)[1, 0], np.asarray(together)[1, -1])


@in_the_rest
@pytest.mark.parametrize("name", sharded_cache.STEPS)
def test_each_of_eight_devices_holds_its_part_and_the_traffic_does_not_follow_the_length(name):
    short, long = sharded_cache.measure_on_cpus(name)
    assert 1 <= long.over_its_part <= short.over_its_part <= 1.1
    assert 0 < short.received == long.received


@needs_the_kernels
@in_ci
@pytest.mark.parametrize(("page_size", "expected"), [(32, "gpu"), (16, "xla")])
def test_the_choice_is_made_for_one_devices_part_of_a_page(page_size, expected):
    """The GPU kernel would copy pages of 4 tokens."""

    def attend(q):
        cache = create(page_size=page_size, head_dim=64, dtype=jnp.bfloat16)
        return jax.reshard(cache, cache.partition_specs(positions="x")).attend(0, q)

    with on(H100, 4, EXPLICIT):
        (choice,) = jaxops.explain(attend, jax.ShapeDtypeStruct((B, 1, 4, 64), jnp.bfloat16))
    assert choice.implementation == expected


@pytest.mark.parametrize(
    ("make", "axes", "message"),
    [
        (
            lambda: create(page_size=6),
            dict(positions=("x", "y")),
            "over 4 devices, .* their 6 tokens; use a page_size",
        ),
        (create, dict(positions="x", heads="x"), "one mesh axis cannot divide both"),
        (
            lambda: jaxops.KVCache.create(layers=1, sequences=2, max_len=8, kv_heads=1, head_dim=D),
            dict(positions="x"),
            "a KVCache has no pages to divide",
        ),
    ],
    ids=["page_size", "heads", "KVCache"],
)
def test_a_division_that_cannot_be_made_is_refused(make, axes, message):
    with jax.set_mesh(make_mesh()), pytest.raises(ValueError, match=message):
        jax.eval_shape(make).partition_specs(**axes)


@in_ci
@pytest.mark.parametrize(
    "method",
    [
        lambda cache: cache.extend(1)[1],
        lambda cache: cache.attend(0, jnp.zeros((B, 1, 2, D))),
        lambda cache: cache.snapshot(0, max_len=4),
    ],
    ids=["extend", "attend", "snapshot"],
)
def test_a_shard_map_over_the_positions_is_refused(method):
    with jax.set_mesh(make_mesh()):
        specs = jax.eval_shape(create).partition_specs(positions="x")
        mapped = jax.shard_map(method, in_specs=(specs,), out_specs=P())
        with pytest.raises(ValueError, match=r"positions are divided by a jax\.shard_map"):
            jax.eval_shape(lambda: mapped(jax.reshard(create(), specs)))
