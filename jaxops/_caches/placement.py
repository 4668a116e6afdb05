"""Which axes of a cache's arrays a mesh divides."""

import math

import jax
from jax.sharding import AbstractMesh

from jaxops._caches.groups import Store
from jaxops._caches.state import State
from jaxops._core.pool import Pool
from jaxops._core.sizes import round_up
from jaxops._core.target import find_mesh
from jaxops._parallel.page_share import layout_of_share
from jaxops._parallel.partition import names_of

MeshAxes = str | tuple[str, ...] | None


def partition_specs(state: State, heads: MeshAxes, sequences: MeshAxes, positions: MeshAxes) -> State:
    if sequences is not None and state.tables:
        raise ValueError(
            f"sequences is {sequences!r}, but a PagedKVCache's sequences share their pages. Shard it by "
            "head or by position, or give each device a cache of its own, under jax.vmap or jax.shard_map."
        )
    if positions is not None and not state.tables:
        raise ValueError(
            f"positions is {positions!r}, but a KVCache has no pages to divide. Shard it by head or by "
            "sequence, or use a PagedKVCache."
        )
    mesh = find_mesh(state)
    pools = []
    for group, store in state.stores:
        slots = None if group.kind == "states" else positions
        _check_heads(store, heads, mesh)
        _check_positions(store, heads, slots, mesh)
        pools += [_pool_specs(pool, sequences, heads, slots) for pool in store.pools]
    _check_sequences(state.step.sequences, sequences, mesh)

    per_head = jax.P(None, heads if state.scale_heads > 1 else None)
    k_scale, v_scale = jax.tree.map(lambda _: per_head, (state.k_scale, state.v_scale))
    specs = jax.tree.map(lambda _: jax.P(sequences), state)
    return specs.with_pools(pools).replace(k_scale=k_scale, v_scale=v_scale)


def _pool_specs(pool: Pool, sequences: MeshAxes, heads: MeshAxes, slots: MeshAxes) -> Pool:
    axes = (None, sequences, heads if pool.heads > 1 else None)
    return jax.tree.map(lambda _: jax.P(*axes) if slots is None else jax.P(*axes, slots), pool)


def _devices(axes: MeshAxes, mesh: AbstractMesh) -> int:
    return math.prod(mesh.shape.get(x, 1) for x in names_of(axes))


def _check_heads(store: Store, heads: MeshAxes, mesh: AbstractMesh) -> None:
    """JAX would refuse these specs only where they are used, and would name neither the cause nor a fix."""
    count, devices = store.keys.heads, _devices(heads, mesh)
    if count == 1 or count % devices == 0:
        return
    total = math.lcm(count, devices)
    cause = f"{store.name!r} has {count} heads. Shard"
    if store.name is None:
        cause = (
            f"the cache has {count} key heads. Create it with kv_heads={total}, and write "
            f"jnp.repeat(x, {total // count}, axis=-2) of the keys and the values, which changes no result. "
            "Or shard"
        )
    raise ValueError(
        f"heads is {heads!r}, which has {devices} devices, but {cause} the heads over fewer devices."
    )


def _check_positions(store: Store, heads: MeshAxes, positions: MeshAxes, mesh: AbstractMesh) -> None:
    if store.keys.heads > 1 and set(names_of(heads)) & set(names_of(positions)):
        raise ValueError(
            f"heads is {heads!r} and positions is {positions!r}, but one mesh axis cannot divide both in "
            f"storage with {store.keys.heads} heads. Give each axes of its own."
        )
    for pool in store.pools:
        layout_of_share(pool.layout, _devices(positions, mesh))


def _check_sequences(count: int, sequences: MeshAxes, mesh: AbstractMesh) -> None:
    devices = _devices(sequences, mesh)
    if count % devices:
        raise ValueError(
            f"sequences is {sequences!r}, which has {devices} devices, but the cache has {count} "
            f"sequences. Create it with sequences={round_up(count, devices)}, some of them idle."
        )
