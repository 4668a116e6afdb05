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

from jaxops.pallas_kernels.gpu.lib.launch import block_bytes, load, store
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, zeros
from jaxops.pallas_kernels.gpu.sparse.gatherer import FIRST_PART, Gatherer, GatherRing, choose_stages
from jaxops.pallas_kernels.gpu.sparse.geometry import TILE, SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.walk import WIDEST, Attender

# Four warpgroups start with 128 registers each.
_REGISTERS = {"gatherer": 56, "scorer": 104, "helper": 176}


@dataclasses.dataclass(frozen=True)
class HopperForward:
    geometry: SparseGeometry
    stages: int
    helpers: int
    parts: int
    tile_slots = TILE

    @classmethod
    def choose(cls, geometry: SparseGeometry, halves: bool) -> "HopperForward | None":
        helpers = 0 if geometry.value_lanes <= WIDEST else 2
        stages = choose_stages(geometry, 2 * geometry.operands.q_terms * TILE * TILE if helpers else 0)
        is_converted = geometry.operands.staged and not geometry.widens_in_place
        in_halves = halves and helpers and geometry.spec.v_dtype is None and not is_converted
        return cls(geometry, stages, helpers, 2 if in_halves else 1) if stages else None

    @property
    def warpgroups(self) -> int:
        return 2 + self.helpers

    @property
    def resident_blocks(self) -> int:
        """A second block needs at most 128 registers, which ptxas keeps to for these 16-bit heads.

        The compile check holds each of its cases to this. It sets how many parts the slots are split into.
        """
        operands, lanes = self.geometry.operands, self.geometry.stored_lanes
        is_narrow = self.geometry.value_lanes <= 128 and (min(lanes) <= 64 or sum(lanes) <= 128)
        if operands.q_terms > 1 or not is_narrow:
            return 1
        return min(operands.card.blocks_that_fit(block_bytes(self.scratch())), 2)

    def scratch(self) -> tuple[GatherRing, "_Handover | None"]:
        ring = GatherRing.scratch(self.geometry, self.stages, self.helpers or 1, self.parts)
        return ring, _Handover.scratch(self.geometry) if self.helpers else None

    def run(self, unit: Attender, scratch: tuple[GatherRing, "_Handover | None"]) -> None:
        block = _Block(unit, *scratch)
        roles = [("gatherer", Gatherer(unit.walk, block.ring).run), ("scorer", block.score)]
        roles += [("helper", functools.partial(block.help, i)) for i in range(self.helpers)]

        def play(role: str, run: Callable[[], None]) -> None:
            if self.helpers:
                registers = _REGISTERS[role]
                plgpu.set_max_registers(registers, action="increase" if registers > 128 else "decrease")
            run()

        # As separate ifs, each role would have to keep in its registers what the later ones need.
        lax.switch(lax.axis_index("warpgroup"), [functools.partial(play, *role) for role in roles])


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
    unit: Attender
    ring: GatherRing
    handover: _Handover | None

    def score(self) -> None:
        unit = self.unit
        tiles = unit.walk.tiles()
        operands = unit.walk.operands
        unit.fetch_queries(self.ring.q)
        start = unit.start()
        operands.wait_for_fetches()
        q_unit = operands.fit_queries(self.ring.q)
        columns = slice(0, unit.walk.geometry.value_lanes)

        def step(tile: Array, state: tuple[Softmax, Any]) -> tuple[Softmax, Any]:
            softmax, out = state
            found = unit.look_up(tile, TILE)
            stored = self.ring.at(tile)
            products: Any = None
            for part, channels in enumerate(self.ring.parts):
                self.ring.wait(tile, part)
                keys = terms_of(stored[0], channels, transposed=True)
                products = operands.multiply(terms_of(self.ring.q, channels), keys, products)
            softmax, rescale, weights = unit.add_products(softmax, products, tile, found, q_unit)
            terms = operands.split(weights, operands.q_terms)
            if self.handover:
                self.handover.offer(tile, rescale, terms)
                return softmax, None
            out = unit.add_values(out, rescale, terms, stored[-1], columns)
            self.ring.release(tile, tiles)
            return softmax, out

        out = None if self.handover else zeros(TILE, columns.stop)
        softmax, out = lax.fori_loop(jnp.int32(0), tiles, step, (start, out))
        if self.handover:
            self.handover.offer(tiles, unit.normalizer(softmax), [])
        else:
            unit.write(out, unit.normalizer(softmax), columns)
        unit.write_lse(softmax)

    def help(self, index: int) -> None:
        """Accumulates half of the output's channels: half of those in each part of the ring."""
        unit = self.unit
        handover = self.handover
        tiles = unit.walk.tiles()
        assert handover is not None
        # Nor may any instruction name more registers than a warpgroup starts with.
        stop, width = unit.walk.geometry.value_lanes, FIRST_PART // 2
        halves = [slice(at, min(at + width, stop)) for at in range(index * width, stop, FIRST_PART)]
        last_part = len(self.ring.parts) - 1

        def step(tile: Array, out: list[Array]) -> list[Array]:
            rescale = handover.take()
            weights = terms_of(handover.weights)
            values = self.ring.at(tile)[-1]
            added = [unit.add_values(out[0], rescale, weights, values, halves[0])]
            if last_part:
                self.ring.release(tile, tiles, 0)
            if len(halves) == 2:
                added.append(unit.add_values(out[1], rescale, weights, values, halves[1]))
            plgpu.barrier_arrive(handover.taken)
            self.ring.release(tile, tiles, last_part)
            return added

        out = lax.fori_loop(jnp.int32(0), tiles, step, [zeros(TILE, x.stop - x.start) for x in halves])
        factor = handover.take()
        for values, columns in zip(out, halves, strict=True):
            unit.write(values, factor, columns)
