"""What a compressor and a linear-attention layer ask of a cache: new entries, single rows, and states."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._caches import layers, routes, step_rows, tokens
from jaxops._caches.groups import Group, Store
from jaxops._caches.requirements import require
from jaxops._caches.state import State
from jaxops._caches.step import Step
from jaxops._dispatch import checks
from jaxops._parallel.sharding import gathered, mesh_of


def new_entries(state: State, name: str, size: int) -> tuple[Array, Array]:
    if state.find("pool", name)[0].compression == 1:
        raise ValueError(f"name is {name!r}, which has no compression, and so has a row for each token")
    step = layers.step_of(state, name)
    needed = gathered(step.requested).sum()
    require(
        needed <= size, f"size is {size}, but this step completes more entries", **{"their number": needed}
    )
    return step_rows.owners(step, size), step_rows.positions(step, (size,), None)


def read_pool(state: State, name: str, layer: ArrayLike, sequences: ArrayLike, positions: ArrayLike) -> Array:
    group, store = state.find("pool", name)
    indices = checks.as_indices("sequences", sequences), checks.as_indices("positions", positions)
    try:
        np.broadcast_shapes(*(x.shape for x in indices))
    except ValueError:
        shapes = f"sequences has shape {indices[0].shape} and positions {indices[1].shape}"
        raise ValueError(f"{shapes}; expected two that broadcast") from None
    taken = routes.find(state, name, layer)
    return _read(state.step, group, store, taken.each[0].layer, taken.exists, *indices)


def read_state(state: State, name: str, layer: ArrayLike) -> Array:
    group, store = state.find("state", name)
    taken, count = routes.find(state, name, layer), state.step.sequences
    rows = _read(state.step, group, store, taken.each[0].layer, taken.exists, np.arange(count), np.int32(0))
    with mesh_of(rows):
        return rows.reshape(count, *_local_shape(store))


def write_state(state: State, name: str, layer: ArrayLike, value: ArrayLike) -> State:
    group, store = state.find("state", name)
    step, pool = state.step, store.keys
    given, expected = checks.as_array("value", value), (step.sequences, *_local_shape(store))
    if given.shape != expected:
        raise ValueError(f"value has shape {given.shape}; expected {expected}, a state for each sequence")
    if given.dtype != pool.dtype and not all(
        jnp.issubdtype(x, jnp.floating) for x in (given.dtype, pool.dtype)
    ):
        raise TypeError(f"value is {given.dtype}, but the state {name!r} is {pool.dtype}")
    taken = routes.find(state, name, layer)
    data = _write_state(step, group, store, taken.each[0].layer, taken.exists, given)
    unserved = step_rows.find_unserved(step, taken.exists, shapes=())
    return state.with_store(store.replace(keys=pool.with_data(data))).replace(step=step.fail(unserved))


def _local_shape(store: Store) -> tuple[int, ...]:
    """A state's shape. In a `shard_map`, its first axis has only this device's heads."""
    if not store.shape:
        return ()
    size = store.keys.heads * store.keys.layout.head_dim
    return (size // int(np.prod(store.shape[1:])), *store.shape[1:])


@jax.jit
def _read(
    step: Step, group: Group, store: Store, layer: Array, exists: Array, sequences: Array, positions: Array
) -> Array:
    """Zeros for a row that is absent, and NaN if the layer is."""
    with mesh_of((step, store, sequences, positions)):
        sequences, positions = jnp.broadcast_arrays(*gathered((sequences, positions)))
        is_held = (sequences >= 0) & (sequences < step.sequences) & (positions >= 0)
        sequences, positions = jnp.where(is_held, sequences, 0), jnp.where(is_held, positions, 0)
        is_held &= positions < group.rows_for(step.lengths)[sequences]
        if group.pool_window:  # Whether an older row is still there would depend on the page size.
            is_held &= positions >= (step.lengths - step.pending - group.pool_window)[sequences]
        entries = positions // store.keys.layout.page_size
        is_held &= tokens.find_pages(store.keys, group.page_table, sequences, entries) >= 0

        read = functools.partial(tokens.read, table=group.page_table, layer=layer, sequence=sequences)
        rows = read(store.keys, positions=positions)
        if store.scales is not None:
            rows = rows.astype(jnp.float32) * read(store.scales, positions=positions)
        rows = jnp.where(lax.expand_dims(is_held, (-2, -1)), rows, jnp.zeros((), rows.dtype))
        mark = jnp.nan if jnp.issubdtype(rows.dtype, jnp.floating) else -1
        return jnp.where(exists, rows, jnp.asarray(mark, rows.dtype))


@jax.jit
def _write_state(step: Step, group: Group, store: Store, layer: Array, exists: Array, value: Array) -> Array:
    pool = store.keys
    with mesh_of((step, store, value)):
        pages = jnp.where(exists & (step.pending > 0), group.page_table[:, 0], -1)
        rows = value.astype(pool.dtype).reshape(len(value), pool.heads, -1)
        return tokens.write_first_rows(pool, layer, pages, rows)
