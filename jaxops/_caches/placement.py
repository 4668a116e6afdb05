"""Which axes of a cache's arrays a mesh divides."""

import math

import jax
from jax.sharding import AbstractMesh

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
    num_heads = state.main_store.keys.heads
    _check_division(num_heads, heads, state.step.sequences, sequences, find_mesh(state))

    def spec(x: object) -> object:
        if isinstance(x, Pool):
            return jax.tree.map(lambda _: jax.P(None, sequences, heads if x.heads > 1 else None), x)
        return jax.P(sequences)

    per_head = jax.P(None, heads if num_heads > 1 else None)
    k_scale, v_scale = jax.tree.map(lambda _: per_head, (state.k_scale, state.v_scale))
    return jax.tree.map(spec, state, is_leaf=is_pool).replace(k_scale=k_scale, v_scale=v_scale)


def _check_division(
    num_heads: int, heads: MeshAxes, num_sequences: int, sequences: MeshAxes, mesh: AbstractMesh
) -> None:
    """JAX would refuse these specs only where they are used, and would name neither the cause nor a fix."""
    by_head, by_sequence = (
        math.prod(mesh.shape.get(x, 1) for x in names_of(axes)) for axes in (heads, sequences)
    )
    if num_heads > 1 and num_heads % by_head:
        total = math.lcm(num_heads, by_head)
        raise ValueError(
            f"heads is {heads!r}, which has {by_head} devices, but the cache has {num_heads} key heads. "
            f"Create it with kv_heads={total}, and write jnp.repeat(x, {total // num_heads}, axis=-2) of the "
            "keys and the values, which changes no result. Or shard the heads over fewer devices."
        )
    if num_sequences % by_sequence:
        raise ValueError(
            f"sequences is {sequences!r}, which has {by_sequence} devices, but the cache has {num_sequences} "
            f"sequences. Create it with sequences={round_up(num_sequences, by_sequence)}, some of them idle."
        )
