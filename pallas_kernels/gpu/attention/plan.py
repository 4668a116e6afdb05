"""The static sizes of the paged attention kernel, and the key ranges that its blocks work on."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.args.attention import Masking
from jaxops._core.config import setting
from jaxops._core.pool import PageLayout
from jaxops._core.ragged import find_runs, starts_of
from jaxops._core.sizes import ceil_pow2, round_up
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.tiles import SMEM_BYTES, Index, div, rem, swizzle_bytes

ROWS = 64  # wgmma's M: the query rows of one warpgroup.
WIDEST_COPY = 256  # The elements of a TMA's box along one axis.
_SHORTEST_SPLIT = 2  # Tiles. Below this a block is all prologue.


@dataclasses.dataclass(frozen=True)
class Config:
    block_kv: int = setting("keys", 128, (64, 128))
    stages: int = setting("stages", 4, (2, 3, 4))
    waves: int | None = setting("waves", None, (1, 2, 4))
    """Of blocks, when keys are split. By default one, or two if the parts' sizes can differ."""
    regrouped_queries: int = 1024
    """From this many on, queries are read where they lie, since regrouping them takes a pass."""


def readable(layout: PageLayout) -> PageLayout:
    """The layout that TMA can tile: a page is a whole number of tiles, or a tile of pages."""
    rows = layout.rows * layout.fold
    return layout.padded(rows if rows % 128 == 0 else max(ceil_pow2(rows), 8), round_up(layout.head_dim, 32))


def shortest_band(lanes: int, swizzle: int) -> int:
    """The fewest rows of 16-bit values whose 8-row swizzle tiles divide evenly among four warps."""
    return 32 // math.gcd(4, 2 * lanes // swizzle)


@dataclasses.dataclass(frozen=True)
class Tiling:
    operands: Operands
    k: PageLayout
    v: PageLayout
    consumers: int
    keys: int
    stages: int
    """Of the ring that TMA fills."""
    rows: int
    """The query rows that a consumer reads and writes: 64, or fewer in decode."""

    @property
    def piece(self) -> int:
        """The keys of one TMA: a tile or a page, whichever is smaller."""
        return min(self.keys, self.k.rows)

    @property
    def pieces(self) -> int:
        return self.keys // self.piece

    @property
    def k_swizzle(self) -> int:
        return swizzle_bytes(self.k.lanes, self.operands.dtype)

    @property
    def v_swizzle(self) -> int:
        """wgmma sums over a whole swizzle span at once, which must not exceed the tile's keys."""
        return swizzle_bytes(math.gcd(self.v.lanes, self.keys), self.operands.dtype)

    @property
    def operand_stages(self) -> int:
        return min(self.stages, 2) if self.operands.staged else self.stages

    @property
    def smem_bytes(self) -> int:
        q = self.consumers * self.operands.q_terms * ROWS * self.k.lanes * 2
        ring = self.operand_stages * self.operands.kv_terms * self.keys * (self.k.lanes + self.v.lanes) * 2
        raw = self.stages * self.keys * sum(x.lanes * x.dtype.itemsize for x in (self.k, self.v))
        out = (self.rows < ROWS) * ROWS * self.v.lanes * 4  # It takes the place of the queries.
        return max(q, out) + ring + raw * self.operands.staged


def choose_tiling(
    q_dtype: np.dtype[Any], k: PageLayout, v: PageLayout, rows: int, config: Config
) -> Tiling | None:
    """The largest tiles that fit in registers and shared memory, for `rows` query rows per key head."""
    operands, k, v = Operands.of(q_dtype, k.dtype, v.dtype), readable(k), readable(v)
    simple = operands.q_terms == operands.kv_terms == 1
    most_keys = (config.block_kv if v.lanes <= 128 else 64) // (1 if simple else 2)
    live_rows = min(round_up(rows, 8), ROWS) if simple else ROWS
    candidates = (
        Tiling(operands, k, v, consumers, keys, stages, live)
        for live in (live_rows, ROWS)
        for depths in (range(config.stages, 1, -1), (1,))
        for consumers in ((2, 1) if rows > ROWS and simple else (1,))
        for keys in (128, 64, 32, 16)
        for stages in depths
        if shortest_band(k.lanes, swizzle_bytes(k.lanes, operands.dtype)) <= keys <= most_keys
    )
    return next((tiling for tiling in candidates if tiling.smem_bytes <= SMEM_BYTES), None)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Relates query rows, positions and tiles. A slot is a position counted in stored, padded pages."""

    tiling: Tiling
    masking: Masking
    ratio: int
    """Consecutive rows that belong to one query."""

    @property
    def padded(self) -> bool:
        return self.tiling.k.rows != self.tiling.k.page_size

    def slot_of(self, position: Array) -> Array:
        page = self.tiling.k
        if not self.padded:
            return position
        return div(position, page.page_size) * page.rows + rem(position, page.page_size)

    def visible(self, row: Index, length: Array, q_length: Array) -> tuple[Array, Array]:
        """The slots `[start, end)` that a row of a live query sees."""
        end = jnp.maximum(length - q_length + div(row, self.ratio) + 1, 0) if self.masking.causal else length
        start = end * 0 if self.masking.window is None else jnp.maximum(end - self.masking.window, 0)
        return self.slot_of(start), self.slot_of(end)

    def tile_range(self, first_row: Array, length: Array, q_length: Array) -> tuple[Array, Array]:
        """The first key tile of the block of rows from `first_row`, and how many it needs."""
        keys = self.tiling.keys
        stop_row = jnp.minimum(first_row + self.tiling.consumers * ROWS, q_length * self.ratio)
        start, _ = self.visible(first_row, length, q_length)
        _, end = self.visible(jnp.maximum(stop_row - 1, 0), length, q_length)
        first = div(start, keys)
        return first, jnp.where((stop_row > first_row) & (end > start), div(end + keys - 1, keys) - first, 0)


class Splits(NamedTuple):
    """Units of work (a sequence's tile of queries) cut into items of about equal numbers of key tiles."""

    items: Array
    """`[items, 4]`: the unit or -1, the first key tile, how many, and whether this is the unit's first."""
    units: Array
    """`[units, 2]`: the first item, and how many."""


def spare_items(units: int, heads: int, most_tiles: int, multiprocessors: int, config: Config) -> int:
    """Into about how many parts to cut all the live keys."""
    parts = multiprocessors * (config.waves or min(units, 2)) // heads
    return min(parts, units * (most_tiles // _SHORTEST_SPLIT)) if most_tiles > _SHORTEST_SPLIT else 0


def split_work(first: Array, tiles: Array, parts: int) -> Splits:
    """Follows the live lengths, so one long sequence beside short ones still fills the GPU."""
    longest = jnp.maximum(div(tiles.sum() + parts - 1, parts), _SHORTEST_SPLIT)
    counts = jnp.maximum((tiles + longest - 1) // longest, 1)
    starts = starts_of(counts)
    unit, index, live = find_runs(starts, counts, len(tiles) + parts - 1)
    begin, end = (tiles[unit] * i // counts[unit] for i in (index, index + 1))
    items = [jnp.where(live, unit, -1), first[unit] + begin, end - begin, jnp.int32(index == 0)]
    return Splits(jnp.stack(items, 1), jnp.stack([starts, counts], 1))
