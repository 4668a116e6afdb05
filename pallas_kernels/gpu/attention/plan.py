"""The static sizes of the paged attention kernel, and the key ranges that its blocks work on."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.args.attention import Masking
from jaxops._core.config import config_for, setting
from jaxops._core.pool import PageLayout
from jaxops._core.sizes import ceil_div, ceil_pow2, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingShape
from jaxops.pallas_kernels.gpu.lib.tiles import Index, div, rem, swizzle_bytes

ROWS = 64  # The query rows of one warpgroup, which are wgmma's M.
WIDEST_COPY = 256  # The elements of a TMA's box along one axis.


@dataclasses.dataclass(frozen=True)
class Config:
    keys: int = setting(128, (64, 128))
    stages: int = setting(4, (2, 3, 4))
    waves: int | None = setting(None, (1, 2, 4))
    """The waves of blocks when keys are split. The default is one, or two if the parts' sizes can differ."""
    overlap: int = setting(1, (0, 1))
    """Whether a warpgroup on Hopper starts a tile's products before it adds the values of the tile before."""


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
    """The query rows that a consumer has: 64, or fewer in decode."""
    ring: RingShape | None = None
    """The portable kernel's ring. It is None for Hopper's kernel."""
    overlap: bool = False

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
        return q + ring + raw * self.operands.staged


def _portable_query_bytes(operands: Operands, k: PageLayout) -> int:
    return operands.q_terms * ROWS * round_up(k.lanes, 64) * 2


def choose_tiling(
    q_dtype: np.dtype[Any], k: PageLayout, v: PageLayout, num_rows: int, has_tree: bool, target: Target
) -> AttentionTiling | None:
    """Returns the largest tiles that fit in registers and shared memory, for `num_rows` per key head."""
    config = config_for(Config, target)
    operands = Operands.of(target, q_dtype, k.dtype, v.dtype).fitting(q_dtype, k.dtype, v.dtype)
    k = readable(k)
    v = readable(v)
    rows = min(round_up(num_rows, 8), ROWS)
    tallest = config.keys if v.lanes <= 128 else 64  # A wider output takes the logits' registers.
    if operands.card.portable:
        stored = [(x.lanes, x.dtype) for x in (k, v)]
        # Its tiles are half as tall as Hopper's, since the keys pass through registers too.
        heights = [n for n in (64, 32, 16) if n <= tallest // 2]
        ring = RingShape.choose(operands, stored, _portable_query_bytes(operands, k), config.stages, heights)
        if ring is None:
            return None
        return AttentionTiling(operands, k, v, 1, ring.rows, ring.stages, rows, ring)

    tallest = min(tallest, 64) if has_tree else tallest  # So does a tree's mask.
    simple = operands.q_terms == operands.kv_terms == 1
    max_block_kv = tallest // (1 if simple else 2)
    candidates = (
        AttentionTiling(operands, k, v, consumers, block_kv, stages, rows, overlap=bool(config.overlap))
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
    has_tree: bool = False
    has_ranges: bool = False
    """Whether each query comes with a range of keys. Then pages have no padding, and nothing is split."""

    @property
    def padded(self) -> bool:
        return self.tiling.k.rows != self.tiling.k.page_size

    def slot_of(self, position: Array) -> Array:
        page = self.tiling.k
        if not self.padded:
            return position
        return div(position, page.page_size) * page.rows + rem(position, page.page_size)

    def visible(self, row: Index, length: Array, q_length: Array) -> tuple[Array, Array]:
        """Returns the slots `[start, end)` that a row of a live query sees. A tree hides some of them."""
        if self.has_tree:  # The root's window reaches back the furthest.
            start = length * 0 if self.masking.window is None else length - q_length + 1 - self.masking.window
            return self.slot_of(jnp.maximum(start, 0)), self.slot_of(length)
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


@dataclasses.dataclass(frozen=True)
class Grid:
    """Blocks are (item, key head). An item is a unit, a sequence's tile of rows, or a split of one."""

    geometry: AttentionGeometry
    sequences: int
    queries: int
    heads: int
    parts: int = 0
    """About how many parts the live keys of all units are cut into."""

    @property
    def split(self) -> bool:
        return self.parts > 1

    @property
    def tile_rows(self) -> int:
        return self.geometry.tiling.consumers * self.geometry.tiling.consumer_rows

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.queries * self.geometry.ratio, self.tile_rows)

    @property
    def units(self) -> int:
        return self.sequences * self.row_tiles

    @property
    def blocks(self) -> int:
        """Each unit's last part can be short."""
        return (self.units + self.parts - 1 if self.split else self.units) * self.heads

    @property
    def table_rows(self) -> int:
        return self.sequences * self.queries * self.heads * self.geometry.ratio

    def first_row(self, unit: Array) -> Array:
        """The last rows of a causal prefill have the most keys, so they come first."""
        return (self.row_tiles - 1 - rem(unit, self.row_tiles)) * self.tile_rows

    def places(self, sequence: Array, head: Array, rows: Array) -> Array:
        """Returns where these rows are among `[B * T * H]`, or -1 for padding."""
        ratio = self.geometry.ratio
        query = div(rows, ratio)
        places = ((sequence * self.queries + query) * self.heads + head) * ratio + rem(rows, ratio)
        return jnp.where(query < self.queries, places, -1)
