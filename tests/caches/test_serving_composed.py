"""Windows, latents, `select`, trees, snapshots and prefixes, under transformations and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.support.marks import in_ci, unusual, unusual_case
from tests.support.meshes import make_mesh, place, sent
from tests.support.operator_table import assert_close, stack
from tests.support.oracle import F32, normal

pytestmark = [in_ci, pytest.mark.usefixtures("quick_compiles")]
P = jax.P

SIZES = {"layers": 2, "sequences": 2, "max_len": 256, "kv_heads": 2, "head_dim": 8, "dtype": F32}


def paged():
    sizes = SIZES | {"pages": 999, "window_pages": 999, "page_size": 4, "v_head_dim": 4}
    cache = jaxops.PagedKVCache.create(**sizes, windows=(2, None), prefixes=1, k_scale=[1, 2])
    return cache.with_pool("index", heads=1, head_dim=8, scaled=True)


def contiguous():
    return jaxops.KVCache.create(**SIZES, latent=True, v_head_dim=4)


def inputs(seed):
    return normal(seed, (2, 6, 2, 8)), normal(seed + 9, (2, 6, 1, 8)), np.int32([[6, 3], [5, 6]][seed])


def serve(cache, k, index, counts):
    """Two steps. Between them, a path is kept, and a sequence goes through a snapshot and a prefix."""
    is_paged = isinstance(cache, jaxops.PagedKVCache)

    def layer(cache, layer):
        if not is_paged:
            cache = cache.write(layer, k)
            return cache, cache.attend(layer, k)
        cache = cache.write(layer, k, k[..., 4:]).write_pool("index", layer, index)
        _, indices = cache.select("index", layer, index, jnp.ones_like(index[..., 0]), top_k=3)
        return cache, cache.attend(layer, k) + cache.attend(layer, k, indices=indices)

    def step(cache, _):
        cache, out = jax.lax.scan(layer, cache.extend(counts)[0], jnp.arange(2))
        cache = cache.keep(np.int32([[0, 1, 2, 3, 4], [0, 2, -1, -1, -1]]))
        cache, _ = cache.restore(1, cache.snapshot(0, max_len=10))
        return cache.save_prefix(0, 1).load_prefix(0, 0) if is_paged else cache, out

    return jax.lax.scan(step, cache, length=2)


@functools.cache
def served(create, seed=0):
    return jax.device_get(jax.jit(serve)(create(), *inputs(seed)))


def layout(create):
    b = "x" if create is contiguous else None
    return jax.eval_shape(create).partition_specs(heads="y", sequences=b), P(b, None, "y"), P(b), P(b)


@pytest.mark.parametrize(
    ("create", "kind"),
    [
        (paged, AxisType.Explicit),
        unusual_case(paged, AxisType.Auto),
        unusual_case(contiguous, AxisType.Explicit),
        (contiguous, AxisType.Auto),
    ],
    ids=["paged-explicit", "paged-auto", "contiguous-explicit", "contiguous-auto"],
)
def test_on_a_mesh_no_pool_is_sent_or_copied(create, kind):
    mesh, specs = make_mesh(kind), layout(create)
    with jax.set_mesh(mesh):
        arguments = place((create(), *inputs(0)), specs, mesh)
        step = jax.jit(serve, donate_argnums=0, out_shardings=(specs[0], None))
        compiled = step.lower(*arguments).compile()
    shard = arguments[0].keys.data.addressable_shards[0].data
    assert all(size < shard.size // 4 for _, size in sent(compiled))
    assert compiled.memory_analysis().temp_size_in_bytes < shard.nbytes
    assert_close(compiled(*arguments), served(create))


@unusual
def test_inside_a_checked_shard_map():
    mesh, specs = make_mesh(), layout(paged)
    with jax.set_mesh(mesh):
        step = jax.shard_map(serve, out_specs=(specs[0], P(None, None, None, None, "y")))
        assert_close(jax.jit(step)(*place((paged(), *inputs(0)), specs, mesh)), served(paged))


@unusual
def test_each_device_can_have_a_cache_of_its_own_in_a_shard_map():
    def own(*arguments):
        return serve(*jax.tree.map(lambda x: x[0], arguments))[1][None]

    mesh, arguments = make_mesh(), stack([(paged(), *inputs(seed)) for seed in range(2)])
    with jax.set_mesh(mesh):
        out = jax.jit(jax.shard_map(own, out_specs=P("x")))(*jax.device_put(arguments, P("x")))
    assert_close(out, stack([served(paged, seed)[1] for seed in range(2)]))


@pytest.mark.parametrize("create", [unusual_case(paged), contiguous])
def test_vmap_gives_each_device_a_cache_and_copies_none(create):
    mesh, arguments = make_mesh(), stack([(create(), *inputs(seed)) for seed in range(2)])
    with jax.set_mesh(mesh):
        arguments = jax.device_put(arguments, P("x"))
        compiled = jax.jit(jax.vmap(serve), donate_argnums=0).lower(*arguments).compile()
    assert_close(compiled(*arguments), stack([served(create, seed) for seed in range(2)]))
    assert compiled.memory_analysis().temp_size_in_bytes < served(create)[0].keys.nbytes


@pytest.mark.parametrize("create", [paged, contiguous])
def test_an_export_keeps_the_caches_type_in_64_bit_mode_too(create):
    pytest.importorskip("flatbuffers", reason="jax serialises with flatbuffers")
    with jax.enable_x64():
        cache = create()
        exported = jax.export.export(jax.jit(serve))(cache, *inputs(0))
        loaded = jax.export.deserialize(exported.serialize())
        after, _ = jax.eval_shape(loaded.call, cache, *inputs(0))
    assert jax.tree.structure(after) == jax.tree.structure(cache)
    assert {x.dtype.itemsize for x in jax.tree.leaves(after) if x.size} <= {1, 4}
