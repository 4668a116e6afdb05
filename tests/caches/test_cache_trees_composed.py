"""The cache pytrees under transformations and on meshes."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.support.marks import in_ci, in_the_rest
from tests.support.meshes import make_mesh, place, sent
from tests.support.operator_table import assert_close, stack
from tests.support.served_caches import CREATE, inputs, serve, served, trees

pytestmark = [in_ci, pytest.mark.usefixtures("quick_compiles")]
P = jax.P


def layout(tree):
    """The specs of `serve`'s arguments and results."""
    b = "x" if tree == "contiguous" else None
    cache, q = jax.eval_shape(CREATE[tree]).partition_specs(heads="y", sequences=b), P(b, None, "y")
    return (cache, q, P(None, b, None, "y"), P(b)), (cache, q)


@trees
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_sharded_cache_stays_where_it_is(tree, kind):
    mesh, (in_specs, out_specs), fork = make_mesh(kind), layout(tree), tree == "paged"
    with jax.set_mesh(mesh):
        arguments = jax.jit(CREATE[tree], out_shardings=in_specs[0])(), *place(inputs(0), in_specs[1:], mesh)
        step = jax.jit(functools.partial(serve, fork=fork), donate_argnums=0, out_shardings=out_specs)
        compiled = step.lower(*arguments).compile()
        if kind == AxisType.Explicit:  # So that it can be a loop's carry.
            after = jax.eval_shape(serve, *arguments)[0]
            assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, arguments[0])
    assert_close(compiled(*arguments), served(tree, fork=fork))
    assert all(size <= 2 for _, size in sent(compiled))


def test_a_fork_crosses_the_shards_of_a_contiguous_cache():
    cache = served("contiguous", fork=False)[0]
    assert_close(place(cache, layout("contiguous")[0][0], make_mesh()).fork(0, 1), cache.fork(0, 1))


@trees
def test_inside_a_checked_shard_map(tree):
    mesh, (in_specs, out_specs), fork = make_mesh(), layout(tree), tree == "paged"
    step = jax.shard_map(functools.partial(serve, fork=fork), mesh=mesh, out_specs=out_specs)
    with jax.set_mesh(mesh):
        assert_close(
            jax.jit(step)(*place((CREATE[tree](), *inputs(0)), in_specs, mesh)), served(tree, fork=fork)
        )


@trees
def test_each_device_can_make_and_fill_a_cache_of_its_own(tree):
    def own(q, kv, counts):
        return serve(CREATE[tree](), q[0], kv[0], counts[0])[1][None]

    mesh = make_mesh()
    with jax.set_mesh(mesh):
        arguments = place(stack([inputs(0), inputs(1)]), (P("x"),) * 3, mesh)
        assert jax.eval_shape(jax.shard_map(own, out_specs=P("x")), *arguments).shape == (2, 2, 1, 4, 8)


@in_the_rest
def test_vmap_gives_each_device_a_paged_cache_and_copies_none():
    mesh, arguments = make_mesh(), stack([(CREATE["paged"](), *inputs(seed)) for seed in range(2)])
    with jax.set_mesh(mesh):
        arguments = jax.device_put(arguments, P("x"))
        compiled = jax.jit(jax.vmap(serve), donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < served("paged")[0].keys.nbytes
    assert_close(compiled(*arguments), stack([served("paged", seed) for seed in range(2)]))
    assert all(size <= 2 for _, size in sent(compiled))


@trees
def test_64_bit_mode_changes_no_type(tree):
    with jax.enable_x64():
        got = jax.eval_shape(lambda *xs: serve(CREATE[tree](), *xs), *inputs(0)[:2], np.int64([3, 2]))
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(
        lambda x: x.dtype, jax.eval_shape(serve, CREATE[tree](), *inputs(0))
    )


def test_a_paged_cache_cannot_be_sharded_by_sequence():
    with pytest.raises(ValueError, match=r"sequences is 'x'.*jax.vmap or jax.shard_map"):
        CREATE["paged"]().partition_specs(sequences="x")


def test_storage_with_one_head_is_replicated():
    specs = CREATE["paged"]().with_pool("index", heads=1, head_dim=8).partition_specs(heads="y")
    assert (specs.keys.data, specs.pools["index"].data) == (P(None, None, "y"), P(None, None, None))


def test_packed_rows_are_not_attended_in_a_cache_that_is_sharded_by_sequence():
    cache = place(CREATE["contiguous"](), layout("contiguous")[0][0], make_mesh())
    with pytest.raises(ValueError, match="Packed rows cannot be divided by sequence"):
        cache.attend(0, np.zeros((3, 4, 8), np.float32))


@trees
def test_eager_bookkeeping_copies_no_storage(tree):
    before = CREATE[tree]()
    after = before.extend(3)[0].rewind(1).free(0)
    after = after.fork(1, 0).reorder([1, 0]) if tree == "paged" else after
    assert after.keys.data is before.keys.data and after.values.data is before.values.data


@trees
def test_positions_follow_the_step(tree):
    cache = CREATE[tree]().extend([31, 5])[0]
    assert cache.extend([1, 2])[0].positions((2, 3)).tolist() == [[31, -1, -1], [5, 6, -1]]
    assert cache.extend([2, 2])[0].positions((5,)).tolist() == [-1, -1, 5, 6, -1]  # The first is refused.
    with pytest.raises(ValueError, match=r"shape is \(3, 1\)"):
        cache.positions((3, 1))


def test_a_cache_describes_itself():
    cache = CREATE["paged"]()
    assert 0 < cache.nbytes - 2 * 2 * 64 * 2 * 4 * 8 * 4 < 1024
    assert (
        repr(cache)
        == "PagedKVCache(layers=2, max_len=32, kv_heads=2, head_dim=8, dtype=float32, lengths=[0 0])"
    )


@trees
def test_attending_to_every_earlier_position_by_index_is_causal_attention(tree):
    q, kv, counts = inputs(0)
    earlier = np.broadcast_to(np.where(np.tri(3, dtype=bool), np.arange(3), -1), (2, 3, 3))

    def both(cache):
        cache, _ = cache.append(kv, kv, counts)
        return cache.attend(1, q, indices=earlier), cache.attend(1, q)

    assert_close(*jax.jit(both)(place(CREATE[tree](), layout(tree)[0][0], make_mesh())))
