"""Reads single tokens out of a pool and writes whole pages into it, in any layout."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.pool import PageLayout, Pool
from jaxops._core.target import automatic_devices, find_mesh
from jaxops._parallel.axes import has_slots
from jaxops._parallel.page_share import PageShare, count_shares
from jaxops._parallel.per_shard import per_shard


def bits_type(dtype: DTypeLike) -> np.dtype[np.generic]:
    return np.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")


def find_pages(pool: Pool, table: Array, sequence: Array, entry: Array) -> Array:
    """The pages at these entries of the table, and -1 past its end."""
    if pool.own_pages:
        return jnp.where(entry == 0, sequence, -1)
    return table.at[sequence, entry].get(mode="fill", fill_value=-1)


def read(
    pool: Pool, table: Array, layer: Array, sequence: Array, positions: Array, as_bits: bool = False
) -> Array:
    """`[..., G, D]`, for indices that broadcast to `[...]`. `positions` has that rank."""
    on_shard: Callable[..., Array] = functools.partial(_read_shard, as_bits=as_bits)
    # Along automatic axes XLA would add up the devices' rows, which keeps their values but not all their
    # bits.
    is_automatic = as_bits and has_slots(pool.labels) and automatic_devices(find_mesh(pool)) > 1
    if is_automatic or count_shares(pool) > 1:
        labels = {"pages": pool.labels, "page_table": "**", "layer": "", "sequence": "", "positions": ""}
        on_shard = per_shard("read", on_shard, labels, "*" * positions.ndim + "H", is_reference=not as_bits)
    return on_shard(pool, table, layer, sequence, positions)


def _read_shard(
    pool: Pool, table: Array, layer: Array, sequence: Array, positions: Array, as_bits: bool
) -> Array:
    if share := PageShare.of(pool):
        own = share.to_own(positions)
        rows = _read_shard(share.own_pool(pool), table, layer, sequence, jnp.maximum(own, 0), as_bits)
        is_own = jnp.broadcast_to(own >= 0, rows.shape[:-2])
        return share.combine(_from_holders, (rows, is_own), is_own.shape)[0]

    entry, slot = jnp.divmod(positions, pool.layout.page_size)
    page = find_pages(pool, table, sequence, entry)
    layout = _as_bits(pool.layout) if as_bits else pool.layout
    heads = jax.typeof(pool.data).sharding.spec.partitions[2]
    rows = pool.data.at[layer, page, :, slot // layout.fold].get(
        mode="clip", out_sharding=_sharding(pool, jax.P(*[None] * slot.ndim, heads))
    )
    rows = lax.bitcast_convert_type(rows, layout.dtype) if as_bits else rows
    side_by_side = layout.decode(rows[..., None, :])
    tokens = side_by_side[..., 0, :]
    for phase in range(1, layout.fold):
        tokens = jnp.where(
            (slot % layout.fold == phase)[..., None, None], side_by_side[..., phase, :], tokens
        )
    return tokens


def _from_holders(rows: Array, is_own: Array) -> list[Array]:
    """Each of `[devices, n, G, D]` rows, from the device that holds it."""
    return [rows[is_own.argmax(0), jnp.arange(rows.shape[1])]]


def write_pages(pool: Pool, pages: Array, tokens: Array) -> Array:
    """The pool's data, with `[layers, n, rows, G, D]` bits at the start of `[n]` pages. -1 is skipped."""
    layout = _as_bits(pool.layout)
    by_head = tokens.swapaxes(2, 3)
    blocks = layout.encode(by_head) if pool.own_pages else layout.encode_pages(by_head)
    # Otherwise jax 0.11.2 on a CPU transposes them as bfloat16, and that flushes subnormal values to 0.
    blocks = lax.optimization_barrier(blocks)
    layer = jnp.arange(len(pool.data), dtype=jnp.int32)[:, None]
    return pool.data.at[layer, jnp.where(pages >= 0, pages, pool.pages)[None], :, : blocks.shape[3]].set(
        lax.bitcast_convert_type(blocks, pool.data.dtype),
        mode="drop",
        out_sharding=_sharding(pool, jax.typeof(pool.data).sharding.spec),
    )


def write_first_rows(pool: Pool, layer: Array, pages: Array, rows: Array) -> Array:
    """The pool's data, with `[n, G, D]` rows at the start of `[n]` pages of one layer. -1 is skipped."""
    return pool.data.at[layer, jnp.where(pages >= 0, pages, pool.pages), :, 0].set(
        pool.layout.encode(rows),
        mode="drop",
        out_sharding=_sharding(pool, jax.typeof(pool.data).sharding.spec),
    )


def _as_bits(layout: PageLayout) -> PageLayout:
    return dataclasses.replace(layout.raw, dtype=bits_type(layout.dtype), as_bits=False)


def _sharding(pool: Pool, spec: jax.P) -> jax.NamedSharding | None:
    mesh = jax.typeof(pool.data).sharding.mesh
    return jax.NamedSharding(mesh, spec) if mesh.explicit_axes else None
