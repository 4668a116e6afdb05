"""A ring of key and value tiles that a portable kernel fills for itself, on a `CopyRing`.

There is no producer warpgroup: before Hopper it could not lend its registers. As in FlashAttention-2, the
keys and the values of a tile are steps of their own, so even one stage has one land while the other is used.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.lib.copy_pipeline import CopyRing
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.scaled_table import ScaledTable, Table
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, rem, shared, swizzled


class RingBuffers(NamedTuple):
    """Each list has an entry for the keys, and one for the values if they are stored apart."""

    landing: list[Ref]
    """Where tiles are fetched to, `[stages, terms, rows, lanes]`."""
    converted: list[Ref]
    """The tile in use, `[terms, rows, lanes]`, if the pages need converting."""


@dataclasses.dataclass(frozen=True)
class RingShape:
    operands: Operands
    stored: tuple[tuple[int, jnp.dtype], ...]
    """The width and the type of each array. A width is padded to whole swizzles of 64."""
    rows: int
    stages: int

    @classmethod
    def choose(
        cls,
        operands: Operands,
        stored: Iterable[tuple[int, jnp.dtype]],
        other_bytes: int,
        max_stages: int,
        heights: Sequence[int] = (64, 32, 16),
    ) -> "RingShape | None":
        """Returns the best ring that fits beside `other_bytes`, or None.

        What counts most is that a fetch overlaps a product, then that an SM holds two blocks, which hide
        each other's softmax, then tall tiles, and then many stages.
        """
        padded = tuple((round_up(lanes, 64), dtype) for lanes, dtype in stored)
        shapes = [
            cls(operands, padded, rows, stages)
            for rows in heights
            for stages in range(1, max_stages + 1)
            if rows >= 32 or not operands.staged  # `Operands.convert` takes 32 rows at a time.
        ]

        def merit(shape: RingShape) -> tuple[int, ...]:
            resident = operands.card.resident_blocks(other_bytes + shape.smem_bytes) if shape.rows > 16 else 0
            return shape.steps > 1, resident, shape.rows, shape.stages

        fitting = (x for x in shapes if other_bytes + x.smem_bytes <= operands.card.smem_bytes)
        return max(fitting, key=merit, default=None)

    @property
    def steps(self) -> int:
        """The number of fetches that the ring holds."""
        return self.stages * len(self.stored)

    @property
    def smem_bytes(self) -> int:
        operand = 2 * self.operands.kv_terms * sum(lanes for lanes, _ in self.stored)
        if not self.operands.staged:
            return self.rows * self.stages * operand
        return self.rows * (operand + self.stages * sum(n * dtype.itemsize for n, dtype in self.stored))

    def scratch(self) -> RingBuffers:
        operands = self.operands
        tiles = [(operands.kv_terms, self.rows, lanes) for lanes, _ in self.stored]
        if not operands.staged:
            return RingBuffers([swizzled((self.stages, *tile), operands.dtype) for tile in tiles], [])
        return RingBuffers(
            [shared((self.stages, 1, self.rows, lanes), dtype) for lanes, dtype in self.stored],
            [swizzled(tile, operands.dtype) for tile in tiles],
        )


@dataclasses.dataclass(frozen=True)
class TileRing:
    """One warpgroup's view of the ring. Call `start`, then `take` for each array of each tile, then `end`."""

    shape: RingShape
    buffers: RingBuffers
    sources: Sequence[Table]
    """The tables of rows that tiles are gathered from."""
    rows_of: Callable[[Array], Array]
    """Gives a tile's rows of the tables in `PER_ROW`, with -1 for a row of zeros."""
    num_tiles: Array
    copies: CopyRing
    """Its depth is `shape.steps`."""

    def start(self) -> None:
        self.copies.start(lambda step: self._fetch(jnp.int32(0), step))

    def take(self, tile: Array, index: int) -> Ref:
        """Returns array `index` of a tile, `[terms, rows, lanes]`. The one taken before is given up."""
        operands = self.shape.operands
        self.copies.advance(lambda: self._fetch(tile, index + self.copies.ahead))
        landed = self.buffers.landing[index].at[rem(tile, self.shape.stages)]
        source = self.sources[index]
        if not (operands.staged or operands.scaled):
            return landed
        converted = landed if operands.scaled else self.buffers.converted[index]
        if self.copies.fetches and isinstance(source, ScaledTable):
            operands.threads.widen_codes(source.layout, landed, operands.card.converts_fp8)
        elif self.copies.fetches:
            operands.convert(landed.at[0], converted)
        self.copies.meet()
        return converted

    def end(self) -> None:
        self.copies.end()

    def _fetch(self, tile: Array, step: int) -> None:
        """Starts the fetch that comes `step` after this tile's first, if there is one."""
        threads = self.shape.operands.threads
        later, index = divmod(step, len(self.sources))
        tile += later
        source = self.sources[index]
        fetch = threads.fetch_plain_rows if self.shape.operands.staged else threads.fetch_rows

        @pl.when(tile < self.num_tiles)
        def _() -> None:
            rows = self.rows_of(tile)
            stage = self.buffers.landing[index].at[rem(tile, self.shape.stages)]
            if isinstance(source, ScaledTable):
                threads.fetch_codes(source, rows, stage)
                return
            for term in range(source.shape[0]):
                fetch(source.at[term], rows, stage.at[term])
