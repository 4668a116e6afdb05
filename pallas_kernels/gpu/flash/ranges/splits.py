"""Cuts the keys of few sequences into items of about equal length, so that their blocks fill the GPU.

The cut follows the keys that are seen, so one long sequence beside short ones gets most of the blocks. Each
block works it out for itself, since XLA would take ten launches for it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.flash.ranges.grid import Config, Grid
from jaxops.pallas_kernels.gpu.lib.small_arrays import SmallArrays
from jaxops.pallas_kernels.gpu.lib.tiles import BLOCKED, Ref, div, rem

_SHORTEST = 2  # Tiles. Below this a block is all prologue.
_HULL = ("hull_start", "hull_end")
_MOST_UNITS = 2048  # A block holds every unit's length in its registers.


def choose_parts(units: int, heads: int, most_tiles: int, blocks_at_once: int, config: Config) -> int:
    """Returns about how many parts to cut all the live keys into. Below 2, nothing is cut."""
    if most_tiles <= _SHORTEST or units > _MOST_UNITS:
        return 0
    return min(blocks_at_once * (config.waves or min(units, 2)) // heads, units * (most_tiles // _SHORTEST))


class Share(NamedTuple):
    """An item's place among the items of its unit."""

    unit: Array
    """It is -1 if the cut did not need this item."""
    part: Array
    parts: Array


def find_share(grid: Grid, small: SmallArrays, item: Array, scratch: Ref) -> Share:
    """Every thread of a warpgroup must call this. `scratch` is `prefix_sum`'s."""
    if not grid.split:
        return Share(item, jnp.int32(0), jnp.int32(1))
    threads = grid.geometry.operands.threads

    def items_of(tiles: Array, total: Array) -> Array:
        longest = jnp.broadcast_to(
            jnp.maximum(div(total + grid.parts - 1, grid.parts), _SHORTEST), tiles.shape
        )
        # A part may be a little long, or rounding alone would add an item to every unit, and a wave.
        return jnp.maximum(lax.div(tiles + longest - 1 - (longest >> 3), longest), 1)

    def tiles_of_one(unit: Array) -> Array:
        return grid.tiles_of(*(small.read(name, unit) for name in _HULL))[1]

    if grid.units == 1:
        tiles = tiles_of_one(jnp.int32(0))
        count = items_of(tiles, tiles)
        return Share((item < count).astype(jnp.int32) - 1, item, count)

    shape = (128, 4 * pl.cdiv(grid.units, 512))
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=BLOCKED) for axis in range(2))
    units = row * shape[1] + column
    exists = units < grid.units
    hull = (small.gather(name, jnp.minimum(units, grid.units - 1), BLOCKED, threads) for name in _HULL)
    tiles = jnp.where(exists, grid.tiles_of(*hull)[1], 0)
    _, total = threads.prefix_sum(tiles, scratch)
    counts = jnp.where(exists, items_of(tiles, total), 0)
    index = item - threads.prefix_sum(counts, scratch)[0]
    # At most one unit has the item, so a sum tells every thread which.
    owner = jnp.where((index >= 0) & (index < counts), index * (2 * _MOST_UNITS) + units + 1, 0)
    _, found = threads.prefix_sum(owner, scratch)
    unit = rem(found, 2 * _MOST_UNITS) - 1
    return Share(unit, div(found, 2 * _MOST_UNITS), items_of(tiles_of_one(jnp.maximum(unit, 0)), total))


def own_tiles(share: Share, first: Array, tiles: Array) -> tuple[Array, Array]:
    """Returns the first of a unit's key tiles that an item takes, and how many."""
    each, spare = lax.div(tiles, share.parts), lax.rem(tiles, share.parts)
    first += share.part * each + jnp.minimum(share.part, spare)
    return first, each + (share.part < spare).astype(jnp.int32)
