"""Which axes of a cache's arrays a mesh divides."""

import math

import jax
from jax.sharding import AbstractMesh

from jaxops._caches.groups import Store
from jaxops._caches.state import State
from jaxops._core.pool import Pool, is_pool
from jaxops._core.sizes import round_up
from jaxops._core.target import find_mesh
from jaxops._parallel.partition import names_of

MeshAxes = str | tuple[str, ...] | None


def partition_specs(state: State, heads: MeshAxes, sequences: MeshAxes) -> State:
    if sequences is not None and state.tables:
        raise ValueError(
            f"sequences is {sequences!r}, but a PagedKVCache's sequences share their pages. Shard it by "
            "head, or give each device a cache of its own, under jax.vmap or jax.shard_map."
        )
    mesh = find_mesh(state)
    for _, store in state.stores:
        _check_heads(store, heads, mesh)
    _check_sequences(state.step.sequences, sequences, mesh)

    def spec(x: object) -> object:
        if isinstance(x, Pool):
            return jax.tree.map(lambda _: jax.P(None, sequences, heads if x.heads > 1 else None), x)
        return jax.P(sequences)

    per_head = jax.P(None, heads if state.scale_heads > 1 else None)
    k_scale, v_scale = jax.tree.map(lambda _: per_head, (state.k_scale, state.v_scale))
    return jax.tree.map(spec, state, is_leaf=is_pool).replace(k_scale=k_scale, v_scale=v_scale)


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


def _check_sequences(count: int, sequences: MeshAxes, mesh: AbstractMesh) -> None:
    devices = _devices(sequences, mesh)
    if count % devices:
        raise ValueError(
            f"sequences is {sequences!r}, which has {devices} devices, but the cache has {count} "
            f"sequences. Create it with sequences={round_up(count, devices)}, some of them idle."
        )
