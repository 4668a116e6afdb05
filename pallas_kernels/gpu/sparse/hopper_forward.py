"""The kernel of sparse attention's forward pass for Hopper.

A block's warpgroups are a gatherer, a scorer that runs the online softmax and, if the values are wide, two
helpers that accumulate the output, so that one tile's logits overlap the last one's values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.launch import load, store
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import PER_COLUMN, PER_ROW, Ref, zeros
from jaxops.pallas_kernels.gpu.sparse.gatherer import Gatherer, GatherRing, choose_stages
from jaxops.pallas_kernels.gpu.sparse.plan import TILE, SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.unit_softmax import WIDEST, UnitSoftmax

# Four warpgroups start with 128 registers each.
_REGISTERS = {"gatherer": 56, "scorer": 104, "helper": 176}


@dataclasses.dataclass(frozen=True)
class HopperForward:
    geometry: SparseGeometry
    stages: int
    helpers: int
    resident_blocks = 1

    @classmethod
    def choose(cls, geometry: SparseGeometry) -> "HopperForward | None":
        helpers = 0 if geometry.value_lanes <= WIDEST else 2
        stages = choose_stages(geometry, 2 * geometry.operands.q_terms * TILE * TILE if helpers else 0)
        return cls(geometry, stages, helpers) if stages else None

    @property
    def warpgroups(self) -> int:
        return 2 + self.helpers

    def scratch(self) -> tuple[GatherRing, "_Handover | None"]:
        ring = GatherRing.scratch(self.geometry, self.stages, readers=self.helpers or 1)
        return ring, _Handover.scratch(self.geometry) if self.helpers else None

    def run(self, unit: UnitSoftmax, scratch: tuple[GatherRing, "_Handover | None"]) -> None:
        block = _Block(unit, *scratch)
        roles = [("gatherer", Gatherer(unit.work, block.ring).run), ("scorer", block.score)]
        roles += [("helper", functools.partial(block.help, i * WIDEST)) for i in range(self.helpers)]
        for index, (role, run) in enumerate(roles):

            @pl.when(lax.axis_index("warpgroup") == index)
            def _(registers: int = _REGISTERS[role], run: Callable[[], None] = run) -> None:
                if self.helpers:
                    plgpu.set_max_registers(registers, action="increase" if registers > 128 else "decrease")
                run()


class _Handover(NamedTuple):
    """What the scorer gives the helpers for each tile.

    `factor` is the tile's rescale factor, and after the last tile it is the normaliser.
    """

    weights: Ref
    factor: Ref
    offered: Ref
    taken: Ref

    @classmethod
    def scratch(cls, geometry: SparseGeometry) -> "_Handover":
        weights = geometry.buffer(geometry.operands.q_terms, TILE)
        factor = plgpu.SMEM((TILE,), jnp.float32)
        return cls(weights, factor, plgpu.Barrier(), plgpu.Barrier(num_arrivals=2))

    def offer(self, tile: Array, factor: Array, weights: list[Array]) -> None:
        pl.when(tile > 0)(lambda: plgpu.barrier_wait(self.taken))
        store(self.factor, factor)
        for term, part in enumerate(weights):
            self.weights[term] = part
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.offered)

    def take(self) -> Array:
        plgpu.barrier_wait(self.offered)
        return load(self.factor, PER_ROW)


@dataclasses.dataclass(frozen=True)
class _Block:
    unit: UnitSoftmax
    ring: GatherRing
    handover: _Handover | None

    def score(self) -> None:
        unit = self.unit
        tiles = unit.work.tiles()
        scale = unit.logit_scale()
        columns = slice(0, unit.work.geometry.value_lanes)

        def step(tile: Array, state: tuple[Softmax, Any]) -> tuple[Softmax, Any]:
            softmax, out = state
            slots = unit.work.load_slots(tile, PER_COLUMN)
            self.ring.wait(tile)
            stored = self.ring.at(tile)
            softmax, rescale, weights = unit.add_keys(softmax, self.ring.q, stored[0], slots, scale)
            if self.handover:
                self.handover.offer(tile, rescale, weights)
                return softmax, None
            out = unit.add_values(out, rescale, weights, stored[-1], columns)
            self.ring.release(tile, tiles)
            return softmax, out

        out = None if self.handover else zeros(TILE, columns.stop)
        softmax, out = lax.fori_loop(jnp.int32(0), tiles, step, (unit.start(), out))
        if self.handover:
            self.handover.offer(tiles, unit.normalizer(softmax), [])
        else:
            unit.write(out, unit.normalizer(softmax), columns)
        unit.write_lse(softmax)

    def help(self, first: int) -> None:
        """Accumulates the output's channels from `first` on."""
        unit = self.unit
        handover = self.handover
        tiles = unit.work.tiles()
        assert handover is not None
        # In halves, since no instruction may name more registers than a warpgroup starts with.
        stop = min(first + WIDEST, unit.work.geometry.value_lanes)
        half = WIDEST // 2
        halves = [slice(start, min(start + half, stop)) for start in range(first, stop, half)]

        def step(tile: Array, out: list[Array]) -> list[Array]:
            rescale = handover.take()
            weights = terms_of(handover.weights)
            values = self.ring.at(tile)[-1]
            out = [
                unit.add_values(x, rescale, weights, values, at) for x, at in zip(out, halves, strict=True)
            ]
            plgpu.barrier_arrive(handover.taken)
            self.ring.release(tile, tiles)
            return out

        out = lax.fori_loop(jnp.int32(0), tiles, step, [zeros(TILE, x.stop - x.start) for x in halves])
        factor = handover.take()
        for values, columns in zip(out, halves, strict=True):
            unit.write(values, factor, columns)
