"""The static sizes of the indexer's scoring kernels."""

import dataclasses
from collections.abc import Iterable

from jaxops._core.config import config_for, setting
from jaxops._core.pool import PageLayout
from jaxops._core.scaling import is_fp8
from jaxops._core.sizes import ceil_pow2, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingShape

BLOCK_KV = 64  # The keys of a tile, which are wgmma's M.
MOST_HEADS = 256  # wgmma's largest N.


@dataclasses.dataclass(frozen=True)
class Config:
    stages: int = setting(4, (2, 3, 4))
    waves: int = setting(8, (4, 8, 16))
    """The blocks fill the GPU up to this many times. Many waves even out their lengths."""
    least_tiles: int = 4
    least_tiles_per_query: int = 4
    """A block has this many more tiles of keys for each of its queries, to pay for fetching them."""
    chunk_queries: int = 4096
    """The queries that are scored at once, which are enough to fill a GPU several times."""


def readable(layout: PageLayout) -> PageLayout:
    """Returns a layout that TMA can tile: a page is a whole number of tiles, or a tile of pages."""
    rows = layout.page_size
    return layout.padded(
        round_up(rows, BLOCK_KV) if rows > BLOCK_KV else max(ceil_pow2(rows), 8),
        round_up(layout.head_dim, 32),
    )


def _portable_query_bytes(operands: Operands, columns: int, k: PageLayout) -> int:
    return 2 * operands.q_terms * columns * round_up(k.lanes, 64)


@dataclasses.dataclass(frozen=True)
class ScoreTiling:
    """The tile sizes of the scoring kernel, and the page layout that it reads."""

    operands: Operands
    k: PageLayout
    heads: int
    """The number of heads, padded to wgmma's multiple of 8."""
    warpgroup_queries: int
    """The number of queries that one warpgroup scores."""
    warpgroups: int
    stages: int
    ring: RingShape | None = None
    """The ring of a warpgroup that fetches for itself. It is None for Hopper's kernel with TMA."""

    @property
    def columns(self) -> int:
        return self.warpgroup_queries * self.heads

    @property
    def block_q(self) -> int:
        return self.warpgroups * self.warpgroup_queries

    @property
    def piece(self) -> int:
        """The number of keys in a tile that surely lie in one page, and that one TMA copies."""
        return min(self.k.rows, BLOCK_KV)

    @property
    def smem_bytes(self) -> int:
        """The shared memory of Hopper's kernel."""
        q = self.warpgroups * self.operands.q_terms * self.columns * self.operands.dtype.itemsize
        return (q + self.stages * BLOCK_KV * self.k.dtype.itemsize) * self.k.lanes

    @property
    def resident_blocks(self) -> int | None:
        """What the portable kernel's ring was chosen for."""
        if self.ring is None:
            return None
        q_bytes = _portable_query_bytes(self.operands, self.columns, self.k)
        return self.operands.card.resident_blocks(q_bytes + self.ring.smem_bytes)

    @classmethod
    def choose(cls, q: Shaped, k: PageLayout, target: Target) -> "ScoreTiling | None":
        """Takes as many queries as fit, since L2 cannot feed the tensor cores if a key meets few columns."""
        operands = Operands.of(target, q.dtype, k.dtype, k.dtype)
        heads = round_up(q.shape[2], 8)
        max_stages = config_for(Config, target).stages
        if is_fp8(q.dtype) and is_fp8(k.dtype) and not operands.card.portable:
            operands = dataclasses.replace(operands, dtype=q.dtype, staged=False)
        # Keys that are multiplied from registers leave fewer for the products.
        from_registers = operands.staged or operands.card.portable
        max_queries = max(min((128 if from_registers else 256) // heads, 8, q.shape[1]), 1)
        if operands.card.portable:
            return cls.with_ring(operands, readable(k), heads, range(max_queries, 0, -1), target)
        candidates = (
            cls(operands, readable(k), heads, num_queries, warpgroups, stages)
            for num_queries in range(max_queries, 0, -1)
            for warpgroups in ((2, 1) if q.shape[1] > num_queries else (1,))
            for stages in range(max_stages, 1, -1)
        )
        return next((tiling for tiling in candidates if tiling.smem_bytes <= operands.card.smem_bytes), None)

    @classmethod
    def with_ring(
        cls, operands: Operands, k: PageLayout, heads: int, query_counts: Iterable[int], target: Target
    ) -> "ScoreTiling | None":
        """One warpgroup that fetches for itself, with the first of `query_counts` that fits."""
        max_stages = config_for(Config, target).stages
        for num_queries in query_counts:
            q_bytes = _portable_query_bytes(operands, num_queries * heads, k)
            if ring := RingShape.choose(operands, [(k.lanes, k.dtype)], q_bytes, max_stages, [BLOCK_KV]):
                return cls(operands, k, heads, num_queries, 1, ring.stages, ring)
        return None
