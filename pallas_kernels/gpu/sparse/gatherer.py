"""The warpgroup that gathers a unit's keys and values into a ring of 16-bit tiles, for others to multiply."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.tiles import SMEM_BYTES, Index, Ref, rem
from jaxops.pallas_kernels.gpu.sparse.plan import TILE, Geometry, Work

_RAW_STAGES = 2


def _raw_types(geometry: Geometry) -> list[Any]:
    heads = geometry.heads
    return [x for x in (heads.k_dtype, heads.v_dtype) if x is not None and geometry.operands.staged]


def choose_stages(geometry: Geometry, other_bytes: int = 0) -> int:
    """How many tiles the ring gets: 0 if none fits. Narrow heads leave room for a second block."""
    operands, lanes = geometry.operands, geometry.stored_lanes
    raw = _RAW_STAGES * sum(n * dtype.itemsize for n, dtype in zip(lanes, _raw_types(geometry), strict=False))
    fixed, stage = (
        other_bytes + TILE * (2 * operands.q_terms * lanes[0] + raw),
        2 * TILE * operands.kv_terms * sum(lanes),
    )
    room = SMEM_BYTES // 2 if fixed + 2 * stage <= SMEM_BYTES // 2 else SMEM_BYTES
    return max(min((room - fixed) // stage, 2 if operands.staged else 4), 0)


class Ring(NamedTuple):
    q: Ref
    """It has landed when the first tile has."""
    tiles: list[Ref]
    """`[stages, terms, slots, lanes]`, for the keys, and for the values if they are stored apart."""
    raw: list[Ref]
    """The same in the pages' type, if they need converting."""
    full: Ref
    free: Ref

    @classmethod
    def scratch(cls, geometry: Geometry, stages: int, readers: int) -> "Ring":
        operands, lanes = geometry.operands, geometry.stored_lanes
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

    def release(self, tile: Array, tiles: Array) -> None:
        pl.when(tile + self.stages < tiles)(
            lambda: plgpu.barrier_arrive(self.free.at[rem(tile, self.stages)])
        )


@dataclasses.dataclass(frozen=True)
class Gatherer:
    work: Work
    ring: Ring

    def run(self) -> None:
        tiles = self.steps()

        @pl.when(tiles > 0)
        def _() -> None:
            self.fetch_queries()
            (self.convert_tiles if self.ring.raw else self.pass_tiles)(tiles)

    def steps(self) -> Array:
        return self.work.tiles()

    def fetch_queries(self) -> None:
        self.work.fetch_heads(self.work.tables.q, self.ring.q)

    def load_slots(self, step: Index) -> Array:
        return self.work.load_slots(step)

    def fetch(self, step: Array, slots: Array) -> None:
        self.work.fetch_slots(slots, self.ring.at(step))

    def pass_tiles(self, tiles: Array) -> None:
        # A tile is announced this many steps after it is started. Any later, and announcing it would wait for
        # the readers to finish the tile before.
        lag, threads = max(self.ring.stages - 2, 0), self.work.threads

        def step(tile: Array, slots: Array) -> None:
            self.wait_until_free(tile)
            self.fetch(tile, slots)
            threads.end_group_of_fetches()
            threads.wait_for_fetches(but_groups=lag)
            pl.when(tile >= lag)(lambda: self.announce(tile - lag))

        self.for_tiles(0, tiles, step)
        if lag:
            threads.wait_for_fetches()
            pl.loop(jnp.maximum(tiles - lag, 0), tiles)(self.announce)

    def convert_tiles(self, tiles: Array) -> None:
        def raw_of(tile: Array | int) -> list[Ref]:
            return [raw.at[rem(tile, _RAW_STAGES)] for raw in self.ring.raw]

        def step(tile: Array, following: Array) -> None:
            self.work.threads.wait_for_fetches()
            pl.when(tile + 1 < tiles)(lambda: self.work.fetch_slots(following, raw_of(tile + 1)))
            self.wait_until_free(tile)
            for raw, converted in zip(raw_of(tile), self.ring.at(tile), strict=True):
                self.convert(raw.at[0], converted)
            plgpu.commit_smem()
            self.announce(tile)

        self.work.fetch_slots(self.work.load_slots(0), raw_of(0))
        self.for_tiles(1, tiles, step)

    def for_tiles(self, ahead: int, tiles: Array, step: Callable[[Array, Array], None]) -> None:
        """Calls `step(tile, the slots of tile + ahead)`, with those loaded a step early."""

        def body(tile: Array, slots: Array) -> Array:
            following = self.load_slots(tile + ahead + 1)
            step(tile, slots)
            return following

        lax.fori_loop(jnp.int32(0), tiles, body, self.load_slots(ahead))

    def convert(self, raw: Ref, converted: Ref) -> None:
        operands = self.work.geometry.operands
        layout = plgpu.Layout.SMEM_GMEM_COPY((32, TILE), operands.dtype, swizzle=128)

        @pl.loop(0, TILE // 32)
        def _(band: Array) -> None:
            for first in range(0, raw.shape[1], TILE):
                where = (pl.ds(band * 32, 32), pl.ds(first, TILE))
                values = plgpu.load(raw.at[where], layout=layout, optimized=False)
                for term, part in enumerate(operands.split(values, operands.kv_terms)):
                    converted[(term, *where)] = part

    def wait_until_free(self, tile: Array) -> None:
        stages = self.ring.stages
        pl.when(tile >= stages)(lambda: plgpu.barrier_wait(self.ring.free.at[rem(tile, stages)]))

    def announce(self, tile: Array) -> None:
        plgpu.barrier_arrive(self.ring.full.at[rem(tile, self.ring.stages)])
