"""A tree of draft tokens as bits, of which a thread loads a word for each row and 32 keys.

A query's bits stand for consecutive slots, from the multiple of 128 before the step's first row.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import ceil_div, round_up
from jaxops.pallas_kernels.common.bits import WORD, as_words
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.flash.ranges.block import BlockWork
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Grid
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, PER_ROW, broadcast_along

_ALIGNMENT = 128  # Every tile's size divides it.


class Tree(NamedTuple):
    mask: Array
    """bool `[B, T, T]`: which of the step's rows each query sees, within its range."""
    step_starts: Array
    """`[B]`, the position of the first row."""


def _words(grid: Grid) -> int:
    padding = (ceil_div(grid.queries, grid.page_size) + 1) * (grid.paging.page_rows - grid.page_size)
    return round_up(_ALIGNMENT + grid.queries + padding, _ALIGNMENT) // WORD


def small_arrays(grid: Grid, tree: Tree) -> dict[str, Array]:
    """Returns each query's bits, which are set before the step, and each sequence's slot of the first bit."""
    origin = grid.slot_of(jnp.maximum(tree.step_starts, 0)) & -_ALIGNMENT
    slots = origin[:, None] + jnp.arange(WORD * _words(grid), dtype=jnp.int32)[None]
    entry, offset = jnp.divmod(slots, grid.paging.page_rows)
    row = (entry * grid.page_size + offset - tree.step_starts[:, None])[:, None]
    sees = jnp.take_along_axis(tree.mask, jnp.clip(row, 0, grid.queries - 1), 2) | (row < 0)
    return {"tree": as_words(sees), "tree_origin": origin}


def look_up(work: BlockWork, rows: Array, step: Array) -> Array:
    """Returns which keys of this tile the tree leaves each of `rows`."""
    small, size = work.refs.small, work.grid.paging.block_kv
    first = work.first_slot(step) - small.read("tree_origin", work.sequence)
    first_word = work.grid.query_of(work.sequence, rows) * _words(work.grid) + (jnp.maximum(first, 0) >> 5)

    key = plgpu.broadcasted_iota(jnp.int32, (TILE, min(size, WORD)), 1, layout=MATRIX)
    bits = []
    for i in range(ceil_div(size, WORD)):
        word = jnp.where(first >= 0, small.gather("tree", first_word + i, PER_ROW, work.threads), -1)
        bits.append(broadcast_along(word >> (first & (WORD - 1)), key.shape, 0) & (1 << key))
    return jnp.concatenate(bits, 1) != 0
