"""The static sizes of the paged attention kernel, and the key ranges that its blocks work on."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.args.attention import Masking
from jaxops._core.config import config_for, setting
from jaxops._core.pool import PageLayout
from jaxops._core.ragged import find_runs, starts_of
from jaxops._core.sizes import ceil_pow2, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingShape
from jaxops.pallas_kernels.gpu.lib.tiles import Index, div, rem, swizzle_bytes

ROWS = 64  # The query rows of one warpgroup, which are wgmma's M.
WIDEST_COPY = 256  # The elements of a TMA's box along one axis.
_SHORTEST_SPLIT = 2  # Tiles. Below this a block is all prologue.


@dataclasses.dataclass(frozen=True)
class Config:
    block_kv: int = setting("keys", 128, (64, 128))
    stages: int = setting("stages", 4, (2, 3, 4))
    waves: int | None = setting("waves", None, (1, 2, 4))
    """The waves of blocks when keys are split. The default is one, or two if the parts' sizes can differ."""
    regrouped_queries: int = 1024
    """From this many queries on, they are read where they lie, since regrouping them takes a pass."""


def readable(layout: PageLayout) -> PageLayout:
    """Returns a layout that TMA can tile: a page is a whole number of tiles, or a tile of pages."""
    rows = layout.rows * layout.fold
    return layout.padded(rows if rows % 128 == 0 else max(ceil_pow2(rows), 8), round_up(layout.head_dim, 32))


def shortest_band(lanes: int, swizzle: int) -> int:
    """Returns the fewest rows of 16-bit values whose 8-row swizzle tiles divide evenly among four warps."""
    return 32 // math.gcd(4, 2 * lanes // swizzle)


@dataclasses.dataclass(frozen=True)
class AttentionTiling:
    """The kernel's tile sizes, and the page layouts that it reads."""

    operands: Operands
    k: PageLayout
    v: PageLayout
    consumers: int
    block_kv: int
    stages: int
    """The depth of the ring that pages land in."""
    consumer_rows: int
    """The query rows that a consumer reads and writes: 64, or fewer in decode."""
    ring: RingShape | None = None
    """The portable kernel's ring. It is None for Hopper's kernel."""

    @property
    def piece(self) -> int:
        """The number of keys that one TMA copies: a tile or a page, whichever is smaller."""
        return min(self.block_kv, self.k.rows)

    @property
    def pieces(self) -> int:
        return self.block_kv // self.piece

    @property
    def k_swizzle(self) -> int:
        return swizzle_bytes(self.k.lanes, self.operands.dtype)

    @property
    def v_swizzle(self) -> int:
        """The values' swizzle in bytes. wgmma sums over a whole span at once, so it must fit in a tile."""
        return swizzle_bytes(math.gcd(self.v.lanes, self.block_kv), self.operands.dtype)

    @property
    def operand_stages(self) -> int:
        return min(self.stages, 2) if self.operands.staged else self.stages

    @property
    def smem_bytes(self) -> int:
        if self.ring:
            return _portable_query_bytes(self.operands, self.k) + self.ring.smem_bytes
        q = self.consumers * self.operands.q_terms * ROWS * self.k.lanes * 2
        ring = (
            self.operand_stages * self.operands.kv_terms * self.block_kv * (self.k.lanes + self.v.lanes) * 2
        )
        raw = self.stages * self.block_kv * sum(x.lanes * x.dtype.itemsize for x in (self.k, self.v))
        out = (self.consumer_rows < ROWS) * ROWS * self.v.lanes * 4  # It takes the place of the queries.
        return max(q, out) + ring + raw * self.operands.staged


def _portable_query_bytes(operands: Operands, k: PageLayout) -> int:
    return operands.q_terms * ROWS * round_up(k.lanes, 64) * 2


def choose_tiling(
    q_dtype: np.dtype[Any], k: PageLayout, v: PageLayout, num_rows: int, target: Target
) -> AttentionTiling | None:
    """Returns the largest tiles that fit in registers and shared memory, for `num_rows` per key head."""
    config = config_for(Config, target)
    operands = Operands.of(target, q_dtype, k.dtype, v.dtype)
    k = readable(k)
    v = readable(v)
    tallest = config.block_kv if v.lanes <= 128 else 64  # A wider output takes the logits' registers.
    if operands.card.portable:
        stored = [(x.lanes, x.dtype) for x in (k, v)]
        # Its tiles are half as tall as Hopper's, since the keys pass through registers too.
        heights = [n for n in (64, 32, 16) if n <= tallest // 2]
        ring = RingShape.choose(operands, stored, _portable_query_bytes(operands, k), config.stages, heights)
        if ring is None:
            return None
        rows = min(round_up(num_rows, 8), ROWS)
        return AttentionTiling(operands, k, v, 1, ring.rows, ring.stages, rows, ring)

    simple = operands.q_terms == operands.kv_terms == 1
    max_block_kv = tallest // (1 if simple else 2)
    live_rows = min(round_up(num_rows, 8), ROWS) if simple else ROWS
    candidates = (
        AttentionTiling(operands, k, v, consumers, block_kv, stages, live)
        for live in (live_rows, ROWS)
        for depths in (range(config.stages, 1, -1), (1,))
        for consumers in ((2, 1) if num_rows > ROWS and simple else (1,))
        for block_kv in (128, 64, 32, 16)
        for stages in depths
        if shortest_band(k.lanes, swizzle_bytes(k.lanes, operands.dtype)) <= block_kv <= max_block_kv
    )
    return next((tiling for tiling in candidates if tiling.smem_bytes <= operands.card.smem_bytes), None)


@dataclasses.dataclass(frozen=True)
class AttentionGeometry:
    """Relates query rows, positions and tiles. A slot is a position counted in stored, padded pages."""

    tiling: AttentionTiling
    masking: Masking
    ratio: int
    """The number of consecutive rows that belong to one query."""

    @property
    def padded(self) -> bool:
        return self.tiling.k.rows != self.tiling.k.page_size

    def slot_of(self, position: Array) -> Array:
        page = self.tiling.k
        if not self.padded:
            return position
        return div(position, page.page_size) * page.rows + rem(position, page.page_size)

    def visible(self, row: Index, length: Array, q_length: Array) -> tuple[Array, Array]:
        """Returns the slots `[start, end)` that a row of a live query sees."""
        end = jnp.maximum(length - q_length + div(row, self.ratio) + 1, 0) if self.masking.causal else length
        start = end * 0 if self.masking.window is None else jnp.maximum(end - self.masking.window, 0)
        return self.slot_of(start), self.slot_of(end)

    def tile_range(self, first_row: Array, length: Array, q_length: Array) -> tuple[Array, Array]:
        """Returns the first key tile that the block of rows from `first_row` sees, and how many it sees."""
        block_kv = self.tiling.block_kv
        stop_row = jnp.minimum(first_row + self.tiling.consumers * ROWS, q_length * self.ratio)
        start, _ = self.visible(first_row, length, q_length)
        _, end = self.visible(jnp.maximum(stop_row - 1, 0), length, q_length)
        first = div(start, block_kv)
        return first, jnp.where(
            (stop_row > first_row) & (end > start), div(end + block_kv - 1, block_kv) - first, 0
        )


class Splits(NamedTuple):
    """Units of work (a sequence's tile of queries) cut into items of about equal numbers of key tiles."""

    items: Array
    """An item's row holds its unit or -1, its first key tile, its tile count, and 1 if it opens the unit."""
    units: Array
    """A unit's row holds its first item and its number of items."""


def spare_items(units: int, heads: int, most_tiles: int, blocks_at_once: int, config: Config) -> int:
    """Returns about how many parts to cut all the live keys into."""
    parts = blocks_at_once * (config.waves or min(units, 2)) // heads
    return min(parts, units * (most_tiles // _SHORTEST_SPLIT)) if most_tiles > _SHORTEST_SPLIT else 0


def split_work(first: Array, tiles: Array, parts: int) -> Splits:
    """Cuts units by their live lengths, so that one long sequence beside short ones still fills the GPU."""
    longest = jnp.maximum(div(tiles.sum() + parts - 1, parts), _SHORTEST_SPLIT)
    counts = jnp.maximum((tiles + longest - 1) // longest, 1)
    starts = starts_of(counts)
    unit, index, live = find_runs(starts, counts, len(tiles) + parts - 1)
    begin, end = (tiles[unit] * i // counts[unit] for i in (index, index + 1))
    items = [jnp.where(live, unit, -1), first[unit] + begin, end - begin, jnp.int32(index == 0)]
    return Splits(jnp.stack(items, 1), jnp.stack([starts, counts], 1))
