"""How the paged attention kernel learns what each row sees. A tile is one sequence's `block_q` queries.

Where the ranges follow from the lengths, the scalar unit works them out, and no row carries anything.
Otherwise each row carries its range, and in a tree its mask as bits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxops._core.args.attention import LengthRule, PagedAttentionArgs
from jaxops._core.args.indexer import tile_range
from jaxops._core.sizes import pad_to
from jaxops.pallas_kernels.common.bits import WORD, as_words
from jaxops.pallas_kernels.tpu.lib.launch import Ref
from jaxops.pallas_kernels.tpu.lib.tiles import div, rem

MOST_TREE_ROWS = 128  # In vector memory, each word of each row takes 128 lanes.
_START, _END, _STEP_START, _FIRST_WORD = range(4)


class Seen(NamedTuple):
    """The positions `[start, end)` that a tile or each of its rows sees, if its query is below `live`."""

    start: Array
    end: Array
    live: Array


class LengthMask(NamedTuple):
    rule: LengthRule
    lengths: Ref
    q_lengths: Ref
    row_query: Ref
    block_q: int
    num_q_tiles: int
    head_groups: int

    def of_tile(self, step: Array) -> Seen:
        start, _, live = self._of_query(step, 0)
        return Seen(start, self._of_query(step, self.block_q - 1).end, live)

    def of_rows(self, step: Array) -> Seen:
        return self._of_query(step, self.row_query[...])

    def visible(self, rows: Seen, position: Array, fold: int) -> list[Array]:
        """Returns a `[rows, keys]` mask for each token of the stored rows that begin at `position`."""
        masks = [position + phase < rows.end for phase in range(fold)]
        if self.rule.window is None:
            return masks
        return [mask & (position + phase >= rows.start) for phase, mask in enumerate(masks)]

    def _of_query(self, step: Array, query: Array | int) -> Seen:
        sequence = div(step, self.num_q_tiles * self.head_groups)
        tile = rem(div(step, self.head_groups), self.num_q_tiles)
        length = self.lengths[sequence]
        live = self.q_lengths[sequence] - tile * self.block_q
        end = jnp.minimum(length - live + query + 1, length) if self.rule.causal else length
        start = jnp.int32(0) if self.rule.window is None else jnp.maximum(end - self.rule.window, 0)
        return Seen(start, end, live)


class RangeMask(NamedTuple):
    """Its refs hold what `range_operands` returns."""

    tile_starts: Ref
    tile_ends: Ref
    planes: Ref
    block_q: int
    head_groups: int

    def of_tile(self, step: Array) -> Seen:
        tile = div(step, self.head_groups)
        return Seen(self.tile_starts[tile], self.tile_ends[tile], jnp.int32(self.block_q))

    def of_rows(self, step: Array) -> Seen:
        end = self.planes[_END]
        return Seen(self.planes[_START], end, jnp.where(end > 0, self.block_q, 0))

    def visible(self, rows: Seen, position: Array, fold: int) -> list[Array]:
        position = jnp.broadcast_to(position, (self.planes.shape[1], position.shape[1]))
        return [self._sees(rows, position + phase) for phase in range(fold)]

    def _sees(self, rows: Seen, position: Array) -> Array:
        in_range = (position >= rows.start) & (position < rows.end)
        if self.planes.shape[0] <= _FIRST_WORD:
            return in_range
        step_row = position - self.planes[_STEP_START]
        word = jnp.full_like(step_row, -1)  # Every bit is set for the keys before the step.
        for i in range(self.planes.shape[0] - _FIRST_WORD):
            word = jnp.where(step_row >= i * WORD, self.planes[_FIRST_WORD + i], word)
        return ((word >> (step_row & (WORD - 1))) & 1 == 1) & in_range


def range_operands(args: PagedAttentionArgs, block_q: int, num_rows: int) -> tuple[Array, Array, Array]:
    """Returns each tile's first position and its end, and int32 planes `[B * tiles, n, num_rows, 1]`."""
    batch, queries, heads, _ = args.q.shape
    by_query = jnp.stack([args.start, args.end], 2)
    if args.tree_mask is not None:
        step_starts = jnp.broadcast_to(args.step_starts[:, None, None], (batch, queries, 1))
        by_query = jnp.concatenate([by_query, step_starts, as_words(args.tree_mask)], 2)
    by_query = pad_to(by_query, {1: pl.cdiv(queries, block_q) * block_q})
    by_tile = by_query.reshape(-1, block_q, by_query.shape[2])
    by_row = pad_to(jnp.repeat(by_tile, heads // args.k.heads, 1), {1: num_rows})
    return *tile_range(by_tile[..., _START], by_tile[..., _END], 1), by_row.swapaxes(1, 2)[..., None]
