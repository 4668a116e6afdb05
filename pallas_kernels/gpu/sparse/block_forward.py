"""Hopper's kernel of sparse attention's forward pass for blocks of 8 keys or more.

A piece's keys are consecutive, so one thread fetches them with one TMA, and no warpgroup is needed to gather.
The kernel is then a single warpgroup with the portable kernel's loop, and wgmma. An SM holds two, so that
one's softmax, start and end lie under the other's products.

Reading the keys from L2 bounds it, so what counts is how many queries share a tile: see `piece_lists`.
"""

import dataclasses
import functools

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.tile_ring import RingShape, TileRing
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, div, rem
from jaxops.pallas_kernels.gpu.sparse.geometry import TILE, SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.piece_work import PieceWork
from jaxops.pallas_kernels.gpu.sparse.plan import Tables
from jaxops.pallas_kernels.gpu.sparse.portable_forward import (
    MOST_STAGES,
    PortableForward,
    Scratch,
    query_bytes,
)
from jaxops.pallas_kernels.gpu.sparse.walk import WIDEST, Walk

_LEAST_PIECE = 8  # The rows of one swizzle, which a TMA cannot fill in part.


def with_boxes(geometry: SparseGeometry, tables: Tables) -> Tables:
    boxes = [x.reshape(len(x), -1, geometry.piece, geometry.token_stride, x.shape[2]) for x in tables.stored]
    return tables._replace(boxes=boxes)


@dataclasses.dataclass(frozen=True)
class BlockForward(PortableForward):
    @classmethod
    def choose(cls, geometry: SparseGeometry, other_bytes: int) -> "BlockForward | None":
        """Returns None for pages that need converting and for wide values, which take more warpgroups."""
        operands = geometry.operands
        if geometry.piece < _LEAST_PIECE or operands.staged or geometry.value_lanes > WIDEST:
            return None
        stored = [(lanes, operands.dtype) for lanes in geometry.stored_lanes]
        other_bytes += query_bytes(geometry)
        ring = RingShape.choose(operands, stored, other_bytes, MOST_STAGES, (TILE,))
        return None if ring is None or ring.steps == 1 else cls(geometry, ring, other_bytes)

    def scratch(self) -> Scratch:
        copies = self.geometry.operands.kv_terms * TILE // self.geometry.piece
        landed = plgpu.Barrier(num_arrivals=copies, num_barriers=self.ring.stages)
        return super().scratch()._replace(barriers=[landed] * len(self.ring.stored))

    def open_ring(self, work: Walk, scratch: Scratch, index: int, tiles: Array) -> TileRing:
        assert isinstance(work, PieceWork)

        def rows_of(tile: Array) -> Array:
            return work.rows_of(work.load_slots(tile))

        ring = (self.ring, scratch.ring, work.stored, rows_of, tiles, work.threads.sync)
        return _BoxRing(*ring, work=work, landed=scratch.barriers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BoxRing(TileRing):
    """A tile with an empty slot is gathered by rows after all, which leaves zeros in that slot."""

    work: PieceWork
    landed: list[Ref]
    """For each array, a barrier for each stage."""

    def start(self) -> None:
        super().start()
        self.shape.operands.wait_for_fetches()  # For the queries.

    def take(self, tile: Array, index: int) -> Ref:
        self.meet()
        self._fetch(tile, index + self.shape.steps - 1)
        stage = rem(tile, self.shape.stages)
        wait_for_boxes = functools.partial(plgpu.barrier_wait, self.landed[index].at[stage])
        lax.cond(self.work.is_full(tile), wait_for_boxes, self.shape.operands.wait_for_fetches)
        return self.buffers.landing[index].at[stage]

    def _fetch(self, tile: Array, step: int) -> None:
        later, index = divmod(step, len(self.sources))
        tile += later
        stage = rem(tile, self.shape.stages)
        buffer = self.buffers.landing[index].at[stage]
        terms = range(buffer.shape[0])

        def fetch_boxes() -> None:
            assert self.work.tables.boxes is not None
            piece, stride = self.work.geometry.piece, self.work.geometry.token_stride
            for i, row in enumerate(self.work.first_rows(tile)):
                for term in terms:
                    box = self.work.tables.boxes[index].at[
                        term, div(row, piece * stride), :, rem(row, stride)
                    ]
                    to = buffer.at[term, pl.ds(i * piece, piece)]
                    plgpu.copy_gmem_to_smem(box, to, self.landed[index].at[stage])

        def fetch_rows() -> None:
            rows = self.rows_of(tile)
            for term in terms:
                self.work.threads.fetch_rows(self.sources[index].at[term], rows, buffer.at[term])

        pl.when(tile < self.num_tiles)(lambda: lax.cond(self.work.is_full(tile), fetch_boxes, fetch_rows))
