"""Keeps one path of a step's tree of draft tokens, by moving its rows to the start of the step."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._caches import tokens
from jaxops._caches.bookkeeping import table_step
from jaxops._caches.groups import Group
from jaxops._caches.requirements import Requirements
from jaxops._caches.state import State
from jaxops._core.pool import Pool
from jaxops._parallel.per_shard import per_shard
from jaxops._parallel.sharding import variance, vary


@table_step
def keep(requirements: Requirements, state: State, rows: Array) -> tuple[State, None]:
    step = state.step
    previous = jnp.pad(rows, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    is_wrong = (rows <= previous) | (rows >= step.pending[:, None])
    is_kept = jnp.cumsum(is_wrong, 1, dtype=jnp.int32) == 0  # The rest must be padding.
    is_valid = (is_kept | (rows == -1)).all(1) | (step.pending == 0)
    message = "rows must ascend, lie among the sequence's rows of this step, and be padded with -1"
    is_valid = requirements.require(is_valid, message, rows=rows, **{"the step's count": step.pending})
    counts = is_kept.sum(1, dtype=jnp.int32)
    is_valid &= _spares_what_cannot_move(requirements, state, rows, is_kept)

    if rows.size:
        positions = step.first[:, None] + jnp.maximum(rows, 0)
        start = jnp.where(counts > 0, step.first, -1)
        state = state.with_pools(
            pool.with_data(_move(group, pool.raw, positions, start, counts).data)
            if group.has_token_rows
            else pool
            for group, store in state.stores
            for pool in store.pools
        )
    lost = step.pending - counts
    step = step.end(step.granted > 0).shorten(lost > 0, step.lengths - lost)
    return state.trimmed_to(step.fail(~is_valid)), None


def _spares_what_cannot_move(requirements: Requirements, state: State, rows: Array, is_kept: Array) -> Array:
    """`[B]`: whether no state and no remaining entry was made from a row that is forgotten."""
    step, counts = state.step, is_kept.sum(1, dtype=jnp.int32)
    if state.states:
        message = "rows leaves out some of the step's rows, but a state cannot go back"
        return requirements.require(counts == step.pending, message, rows=rows)
    unmoved = (is_kept & (rows == jnp.arange(rows.shape[1], dtype=jnp.int32)[None])).sum(1, dtype=jnp.int32)
    ok = jnp.ones_like(step.failed)
    for group in state.groups:
        if group.compression > 1:
            message = (
                f"rows moves a token into a whole group of the compressed pool {group.stores[0].name!r}, "
                "whose entry was made from other tokens. Keep only the rows before that group's last, and "
                "give the others to the next step"
            )
            entries = group.rows_for(step.first + counts), group.rows_for(step.first + unmoved)
            ok &= requirements.require(entries[0] == entries[1], message, rows=rows)
    return ok


def _move(group: Group, pool: Pool, positions: Array, start: Array, counts: Array) -> Pool:
    def move_layer(pool: Pool, layer: Array) -> tuple[Pool, None]:
        pages = group.as_pages(pool)
        labels = {"pages": pages.labels, "page_table": "B*", "positions": "B*", "layer": ""}
        read = per_shard("keep", _read_rows, labels, "B*Hd", is_reference=True)
        rows = read(pages, group.page_table, positions, layer)
        return group.put(pool, rows, start, (counts, None), layer=layer), None

    layers = jnp.arange(len(pool.data), dtype=jnp.int32)
    return lax.scan(move_layer, vary(pool, variance((pool, positions))), layers)[0]


def _read_rows(pool: Pool, table: Array, positions: Array, layer: Array) -> Array:
    return tokens.read(pool, table, layer, jnp.arange(len(table), dtype=jnp.int32)[:, None], positions)
