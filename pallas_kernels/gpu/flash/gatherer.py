"""The warpgroup that gathers keys and values into a ring of 16-bit tiles, for others to multiply."""

import dataclasses
from typing import NamedTuple

from jax import Array
from jax.experimental import pallas as pl

from jaxops.pallas_kernels.gpu.flash.geometry import TILE, Stored, TileGeometry
from jaxops.pallas_kernels.gpu.flash.interfaces import KeySource
from jaxops.pallas_kernels.gpu.lib import copy_pipeline
from jaxops.pallas_kernels.gpu.lib.copy_pipeline import CopyRing
from jaxops.pallas_kernels.gpu.lib.scaled_table import ScaledTable
from jaxops.pallas_kernels.gpu.lib.stages import Handoff
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, rem, shared

_RAW_STAGES = 2
FIRST_PART = 256


def _converted(geometry: TileGeometry) -> tuple[Stored, ...]:
    """Returns the arrays that need converting, and that have a ring of their own for it."""
    return geometry.stored if geometry.operands.staged and not geometry.widens_in_place else ()


def choose_stages(geometry: TileGeometry, other_bytes: int = 0) -> int:
    """Returns the ring's depth, or 0 if no tile fits. Narrow heads leave room for a second block."""
    operands = geometry.operands
    raw = _RAW_STAGES * TILE * sum(lanes * dtype.itemsize for lanes, dtype in _converted(geometry))
    fixed = other_bytes + geometry.query_bytes + raw
    stage = 2 * TILE * operands.kv_terms * sum(geometry.stored_lanes)
    # Codes fill only half of a stage, so it takes a deeper ring to have as many bytes on their way.
    blocks = 1 if operands.scaled else operands.card.resident_blocks(fixed + 2 * stage)
    room = operands.card.smem_bytes // blocks
    return max(min((room - fixed) // stage, 2 if raw else 4), 0)


class GatherRing(NamedTuple):
    """The shared memory and the barriers through which the gatherer feeds the other warpgroups."""

    q: Ref
    """The queries, which their readers fetch."""
    tiles: list[Ref]
    """The keys, and the values if they are stored apart. Each is `[stages, terms, slots, lanes]`."""
    raw: list[Ref]
    """The same tiles in the pages' type, if they need converting."""
    handoffs: list[Handoff]
    """One for each of `parts`."""

    @classmethod
    def scratch(cls, geometry: TileGeometry, stages: int, readers: int, parts: int) -> "GatherRing":
        operands = geometry.operands
        return cls(
            geometry.buffer(operands.q_terms, geometry.lanes),
            [geometry.buffer(stages, operands.kv_terms, lanes) for lanes in geometry.stored_lanes],
            [shared((_RAW_STAGES, 1, TILE, lanes), dtype) for lanes, dtype in _converted(geometry)],
            [Handoff.scratch(stages, readers)] * parts,
        )

    @property
    def parts(self) -> list[slice]:
        """The keys' channels in each part. A stage that comes in two is filled and freed half at a time."""
        lanes = self.tiles[0].shape[3]
        return (
            [slice(0, lanes)] if len(self.handoffs) == 1 else [slice(0, FIRST_PART), slice(FIRST_PART, lanes)]
        )

    @property
    def stages(self) -> int:
        return self.tiles[0].shape[0]

    def at(self, tile: Array) -> list[Ref]:
        return [ring.at[rem(tile, self.stages)] for ring in self.tiles]


@dataclasses.dataclass(frozen=True)
class Gatherer:
    """The producer warpgroup. Rows come by `cp.async`, since each slot has an address of its own."""

    work: KeySource
    ring: GatherRing

    def run(self) -> None:
        num_tiles = self.steps()
        pl.when(num_tiles > 0)(lambda: (self.convert_tiles if self.ring.raw else self.pass_tiles)(num_tiles))

    def steps(self) -> Array:
        return self.work.tiles()

    def load_slots(self, step: Index) -> Array:
        return self.work.load_slots(step)

    def buffers(self, step: Array, part: int) -> list[Ref]:
        stage = self.ring.at(step)
        return stage if len(self.ring.parts) == 1 else [stage[0].at[:, :, self.ring.parts[part]]]

    def fetch(self, step: Array, part: int, slots: Array) -> None:
        columns = None if len(self.ring.parts) == 1 else self.ring.parts[part]
        self.work.fetch_slots(slots, self.buffers(step, part), columns)

    def widen(self, step: Array, part: int) -> None:
        work = self.work
        for index, table in enumerate(work.stored):
            if isinstance(table, ScaledTable):
                buffer, first = self.buffers(step, part)[index], self.ring.parts[part].start
                work.threads.widen_codes(table.layout, buffer, work.operands.card.converts_fp8, first)
            elif work.geometry.widens_in_place:
                work.threads.widen_rows(self.buffers(step, part)[index].at[0], table.dtype)

    def pass_tiles(self, num_tiles: Array) -> None:
        # With any more lag, announcing a tile would wait for the readers to finish the tile before.
        lag = max(self.ring.stages - 2, 0)
        steps = (self.load_slots, self.fetch, self.widen)
        copy_pipeline.produce(self.work.operands, self.ring.handoffs, num_tiles, *steps, lag=lag)

    def convert_tiles(self, num_tiles: Array) -> None:
        operands = self.work.operands
        (handoff,) = self.ring.handoffs
        copies = CopyRing(operands, _RAW_STAGES, operands.commit)

        def raw_of(tile: Index) -> list[Ref]:
            return [raw.at[rem(tile, _RAW_STAGES)] for raw in self.ring.raw]

        def step(tile: Array, following: Array) -> None:
            def fetch_next() -> None:
                pl.when(tile + 1 < num_tiles)(lambda: self.work.fetch_slots(following, raw_of(tile + 1)))

            copies.advance(fetch_next)
            handoff.wait_until_free(tile)
            for raw, converted in zip(raw_of(tile), self.ring.at(tile), strict=True):
                operands.convert(raw.at[0], converted)
            operands.commit()
            handoff.announce(tile)

        copies.start(lambda tile: self.work.fetch_slots(self.load_slots(tile), raw_of(tile)))
        copy_pipeline.for_steps(num_tiles, lambda tile: self.load_slots(tile + 1), step)
