"""Keeps one path of a step's tree of draft tokens, by moving its rows to the start of the step."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._caches import tokens
from jaxops._caches.bookkeeping import end_step, shorten, table_step
from jaxops._caches.failures import fail
from jaxops._caches.requirements import Requirements, jit_with_requirements
from jaxops._caches.state import Cache, CacheState, Part
from jaxops._core.pool import Pool
from jaxops._dispatch import checks
from jaxops._parallel.per_shard import per_shard
from jaxops._parallel.sharding import mesh_of, variance, vary


def keep(cache: Cache, rows: Any) -> Cache:
    rows = checks.as_indices("rows", rows)
    if rows.ndim != 2 or len(rows) != cache.sequences:
        raise ValueError(f"rows has shape {rows.shape}; expected [{cache.sequences}, n], padded with -1")
    for name, part in cache._parts().items():
        checks.as_written(name, part.pool)
    counts, is_valid = _count(cache, rows)
    moved = cache._with_pools(_move_rows(cache, rows, counts)) if rows.size else cache
    return _finish(moved, counts, is_valid)[0]


@jit_with_requirements
def _count(requirements: Requirements, cache: CacheState, rows: Array) -> tuple[Array, Array]:
    """How many of each sequence's `rows` come before the first wrong one, and whether the rest is padding."""
    pending = cache._pending
    previous = jnp.pad(rows, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    is_wrong = (rows <= previous) | (rows >= pending[:, None])
    is_kept = jnp.cumsum(is_wrong, 1, dtype=jnp.int32) == 0
    is_valid = (is_kept | (rows == -1)).all(1) | (pending == 0)
    message = "rows must ascend, lie among the sequence's rows of this step, and be padded with -1"
    is_valid = requirements.require(is_valid, message, rows=rows, **{"the step's count": pending})
    return is_kept.sum(1, dtype=jnp.int32), is_valid


@jax.jit
def _move_rows(cache: CacheState, rows: Array, counts: Array) -> dict[str, Pool]:
    def move(part: Part) -> Pool:
        def move_layer(pool: Pool, layer: Array) -> tuple[Pool, None]:
            pages, table = cache._as_pages(part._replace(pool=pool))
            labels = {"pages": pages.labels, "page_table": "B*", "positions": "B*", "layer": ""}
            read = per_shard("keep", _read_rows, labels, "B*Hd", is_reference=True)
            kept = read(pages.with_marker(None), table, positions, layer)
            return cache._put(part._replace(pool=pool), kept, step, counts=counts, layer=layer), None

        pool = part.pool.with_data(vary(part.pool.data, variance((part.pool, positions))))
        return lax.scan(move_layer, pool, jnp.arange(len(pool.data), dtype=jnp.int32))[0]

    with mesh_of((cache, rows)):
        positions = cache._first[:, None] + jnp.maximum(rows, 0)
        step = jnp.where(counts > 0, cache._first, -1)
        return {name: move(part) for name, part in cache._parts().items()}


def _read_rows(pool: Pool, table: Array, positions: Array, layer: Array) -> Array:
    entry, slot = jnp.divmod(positions, pool.layout.page_size)
    page = tokens.find_pages(pool, table, jnp.arange(len(table), dtype=jnp.int32)[:, None], entry)
    return tokens.gather(pool, layer, page, slot)


@table_step
def _finish(_: Requirements, cache: Cache, counts: Array, is_valid: Array) -> tuple[Cache, None]:
    lost = cache._pending - counts
    cache = shorten(end_step(cache, cache._granted > 0), lost > 0, cache.lengths - lost)
    return fail(cache, ~is_valid)._release(jnp.zeros(cache.sequences, bool)), None
