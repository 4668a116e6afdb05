"""The warpgroup that gathers a unit's keys and values into a ring of 16-bit tiles, for others to multiply."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, rem
from jaxops.pallas_kernels.gpu.sparse.plan import TILE, SparseGeometry, UnitWork

_RAW_STAGES = 2


def _raw_types(geometry: SparseGeometry) -> list[Any]:
    """Returns the types of the pages that need converting."""
    spec = geometry.spec
    return [x for x in (spec.k_dtype, spec.v_dtype) if x is not None and geometry.operands.staged]


def choose_stages(geometry: SparseGeometry, other_bytes: int = 0) -> int:
    """Returns the ring's depth, or 0 if no tile fits. Narrow heads leave room for a second block."""
    operands = geometry.operands
    lanes = geometry.stored_lanes
    raw = _RAW_STAGES * sum(n * dtype.itemsize for n, dtype in zip(lanes, _raw_types(geometry), strict=False))
    fixed = other_bytes + TILE * (2 * operands.q_terms * lanes[0] + raw)
    stage = 2 * TILE * operands.kv_terms * sum(lanes)
    room = operands.card.smem_bytes // operands.card.resident_blocks(fixed + 2 * stage)
    return max(min((room - fixed) // stage, 2 if operands.staged else 4), 0)


class GatherRing(NamedTuple):
    """The shared memory and the barriers through which the gatherer feeds the other warpgroups."""

    q: Ref
    """The queries, which have landed when the first tile has."""
    tiles: list[Ref]
    """The keys, and the values if they are stored apart. Each is `[stages, terms, slots, lanes]`."""
    raw: list[Ref]
    """The same tiles in the pages' type, if they need converting."""
    full: Ref
    free: Ref

    @classmethod
    def scratch(cls, geometry: SparseGeometry, stages: int, readers: int) -> "GatherRing":
        operands = geometry.operands
        lanes = geometry.stored_lanes
        return cls(
            geometry.buffer(operands.q_terms, lanes[0]),
            [geometry.buffer(stages, operands.kv_terms, n) for n in lanes],
            [
                plgpu.SMEM((_RAW_STAGES, 1, TILE, n), dtype)
                for n, dtype in zip(lanes, _raw_types(geometry), strict=False)
            ],
            plgpu.Barrier(num_barriers=stages),
            plgpu.Barrier(num_arrivals=readers, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.tiles[0].shape[0]

    def at(self, tile: Array) -> list[Ref]:
        return [ring.at[rem(tile, self.stages)] for ring in self.tiles]

    def wait(self, tile: Array) -> None:
        plgpu.barrier_wait(self.full.at[rem(tile, self.stages)])

    def release(self, tile: Array, num_tiles: Array) -> None:
        pl.when(tile + self.stages < num_tiles)(
            lambda: plgpu.barrier_arrive(self.free.at[rem(tile, self.stages)])
        )


@dataclasses.dataclass(frozen=True)
class Gatherer:
    """The producer warpgroup. Rows come by `cp.async`, since each slot has an address of its own."""

    work: UnitWork
    ring: GatherRing

    def run(self) -> None:
        num_tiles = self.steps()

        @pl.when(num_tiles > 0)
        def _() -> None:
            self.fetch_queries()
            (self.convert_tiles if self.ring.raw else self.pass_tiles)(num_tiles)

    def steps(self) -> Array:
        return self.work.tiles()

    def fetch_queries(self) -> None:
        self.work.fetch_heads(self.work.tables.q, self.ring.q)

    def load_slots(self, step: Index) -> Array:
        return self.work.load_slots(step)

    def fetch(self, step: Array, slots: Array) -> None:
        self.work.fetch_slots(slots, self.ring.at(step))

    def pass_tiles(self, num_tiles: Array) -> None:
        # A tile is announced this many steps after it is started. Any later, and announcing it would wait for
        # the readers to finish the tile before.
        lag = max(self.ring.stages - 2, 0)
        operands = self.work.operands

        def step(tile: Array, slots: Array) -> None:
            self.wait_until_free(tile)
            self.fetch(tile, slots)
            operands.threads.end_group_of_fetches()
            operands.wait_for_fetches(but_groups=lag)
            pl.when(tile >= lag)(lambda: self.announce(tile - lag))

        self.for_tiles(0, num_tiles, step)
        if lag:
            operands.wait_for_fetches()
            pl.loop(jnp.maximum(num_tiles - lag, 0), num_tiles)(self.announce)

    def convert_tiles(self, num_tiles: Array) -> None:
        def raw_of(tile: Array | int) -> list[Ref]:
            return [raw.at[rem(tile, _RAW_STAGES)] for raw in self.ring.raw]

        def step(tile: Array, following: Array) -> None:
            self.work.operands.wait_for_fetches()
            pl.when(tile + 1 < num_tiles)(lambda: self.work.fetch_slots(following, raw_of(tile + 1)))
            self.wait_until_free(tile)
            for raw, converted in zip(raw_of(tile), self.ring.at(tile), strict=True):
                self.work.operands.convert(raw.at[0], converted)
            self.work.operands.commit()
            self.announce(tile)

        self.work.fetch_slots(self.work.load_slots(0), raw_of(0))
        self.for_tiles(1, num_tiles, step)

    def for_tiles(self, ahead: int, num_tiles: Array, step: Callable[[Array, Array], None]) -> None:
        """Calls `step(tile, the slots of tile + ahead)` for each tile. The slots are loaded a step early."""

        def body(tile: Array, slots: Array) -> Array:
            following = self.load_slots(tile + ahead + 1)
            step(tile, slots)
            return following

        lax.fori_loop(jnp.int32(0), num_tiles, body, self.load_slots(ahead))

    def wait_until_free(self, tile: Array) -> None:
        stages = self.ring.stages
        pl.when(tile >= stages)(lambda: plgpu.barrier_wait(self.ring.free.at[rem(tile, stages)]))

    def announce(self, tile: Array) -> None:
        plgpu.barrier_arrive(self.ring.full.at[rem(tile, self.ring.stages)])
