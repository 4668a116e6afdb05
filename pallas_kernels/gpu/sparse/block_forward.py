"""Hopper's kernel of sparse attention's forward pass for blocks of 8 keys or more.

A piece's keys are consecutive, so one thread fetches them with one TMA, and no warpgroup is needed to gather.
The kernel is then a single warpgroup with the portable loop, and wgmma. An SM holds two, so that
one's softmax, start and end lie under the other's products.

Reading the keys from L2 bounds it, so what counts is how many queries share a tile: see `piece_lists`.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops.pallas_kernels.gpu.flash.geometry import TILE, WIDEST
from jaxops.pallas_kernels.gpu.flash.interfaces import KeySource
from jaxops.pallas_kernels.gpu.flash.portable import MOST_STAGES, PortableForward, Ring, Scratch
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingShape
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, div, rem
from jaxops.pallas_kernels.gpu.lib.tma_pipeline import TmaRing
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.piece_work import PieceWork
from jaxops.pallas_kernels.gpu.sparse.plan import Tables

_LEAST_PIECE = 8  # The rows of one swizzle, which a TMA cannot fill in part.


def with_boxes(geometry: SparseGeometry, tables: Tables) -> Tables:
    boxes = [x.reshape(len(x), -1, geometry.piece, geometry.token_stride, x.shape[2]) for x in tables.stored]
    return tables._replace(boxes=boxes)


@dataclasses.dataclass(frozen=True)
class BlockForward(PortableForward):
    geometry: SparseGeometry

    @classmethod
    def for_pieces(cls, geometry: SparseGeometry) -> "BlockForward | None":
        """Returns None for pages that need converting and for wide values, which take more warpgroups."""
        operands = geometry.operands
        is_converted = operands.staged or operands.scaled
        if geometry.piece < _LEAST_PIECE or is_converted or geometry.value_lanes > WIDEST:
            return None
        ring = RingShape.choose(operands, geometry.stored, geometry.query_bytes, MOST_STAGES, (TILE,))
        return None if ring is None or ring.steps == 1 else cls(geometry, ring, geometry.query_bytes)

    def scratch(self) -> Scratch:
        scratch = super().scratch()
        rings = (TmaRing.scratch(tiles, TILE // self.geometry.piece) for tiles in scratch.ring.landing)
        return scratch._replace(barriers=[ring.landed for ring in rings])

    def open_ring(self, source: KeySource, scratch: Scratch, index: int, tiles: Array) -> Ring:
        assert isinstance(source, PieceWork)
        return _BoxRing(
            source, list(map(TmaRing, scratch.ring.landing, scratch.barriers)), self.ring.steps, tiles
        )


@dataclasses.dataclass(frozen=True)
class _BoxRing:
    """A tile with an empty slot is gathered by rows after all, which leaves zeros in that slot."""

    work: PieceWork
    rings: list[TmaRing]
    """One for the keys, and one for the values if they are stored apart."""
    depth: int
    num_tiles: Array

    def start(self) -> None:
        for step in range(self.depth - 1):
            self._fetch(jnp.int32(0), step)
        self.work.operands.wait_for_fetches()  # For the queries.

    def take(self, tile: Array, index: int) -> Ref:
        self.work.threads.sync()  # Every warp is done with the buffer that is fetched into next.
        self._fetch(tile, index + self.depth - 1)
        ring = self.rings[index]
        lax.cond(self.work.is_full(tile), lambda: ring.wait(tile), self.work.operands.wait_for_fetches)
        return ring.at(tile)

    def end(self) -> None:
        """Each fetch has been waited for."""

    def _fetch(self, tile: Array, step: int) -> None:
        """Starts the fetch that comes `step` after this tile's first, if there is one."""
        work = self.work
        later, index = divmod(step, len(self.rings))
        tile += later
        ring = self.rings[index]
        terms = range(work.operands.kv_terms)

        def fetch_boxes() -> None:
            assert work.tables.boxes is not None
            piece, stride = work.geometry.piece, work.geometry.token_stride
            places = [
                (div(row, piece * stride), slice(None), rem(row, stride)) for row in work.first_rows(tile)
            ]
            for term in terms:
                ring.fetch(tile, [work.tables.boxes[index].at[(term, *place)] for place in places], term)

        def fetch_rows() -> None:
            rows = work.rows_of(work.load_slots(tile))
            for term in terms:
                work.threads.fetch_rows(work.stored[index].at[term], rows, ring.at(tile).at[term])

        pl.when(tile < self.num_tiles)(lambda: lax.cond(work.is_full(tile), fetch_boxes, fetch_rows))
