"""The forward loop for Hopper whose keys are gathered: from lists, or from latent pages.

A block's warpgroups are a gatherer, a scorer that runs the online softmax and, if the values are wide, two
helpers that accumulate the output, so that one tile's logits overlap the last one's values. A latent's 512
channels of output take both helpers' registers, and its tile of keys serves as the values too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.flash.gatherer import FIRST_PART, Gatherer, GatherRing, choose_stages
from jaxops.pallas_kernels.gpu.flash.geometry import TILE, WIDEST, TileGeometry
from jaxops.pallas_kernels.gpu.flash.interfaces import (
    ForEachRows,
    KeySource,
    Mask,
    QueryRows,
    Scored,
    add_values,
    rescaled,
)
from jaxops.pallas_kernels.gpu.lib.launch import block_bytes, load, store
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, barriers, shared, zeros

# Four warpgroups start with 128 registers each. With 104, the scorer's mask spills under jax 0.11.
_REGISTERS = {"gatherer": 48, "scorer": 112, "helper": 176}
# A gatherer that widens its rows needs more to keep its place among several sets of rows.
_REGISTERS_TO_REPEAT = _REGISTERS | {"gatherer": 56, "scorer": 104}


@dataclasses.dataclass(frozen=True)
class GatherForward:
    geometry: TileGeometry
    stages: int
    helpers: int
    parts: int
    most_blocks: int
    """On one SM. Rows whose masks take many registers leave none for a second."""
    repeats: bool = False
    """Whether a block may attend several sets of rows."""
    block_kv = TILE

    @classmethod
    def choose(
        cls, geometry: TileGeometry, halves: bool = True, most_blocks: int = 2
    ) -> "GatherForward | None":
        helpers = 0 if geometry.value_lanes <= WIDEST else 2
        stages = choose_stages(geometry, 2 * geometry.operands.q_terms * TILE * TILE if helpers else 0)
        is_converted = geometry.operands.staged and not geometry.widens_in_place
        in_halves = halves and helpers and len(geometry.stored) == 1 and not is_converted
        return cls(geometry, stages, helpers, 2 if in_halves else 1, most_blocks) if stages else None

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
        return min(operands.card.blocks_that_fit(block_bytes(self.scratch())), self.most_blocks)

    def scratch(self) -> "Scratch":
        ring = GatherRing.scratch(self.geometry, self.stages, self.helpers or 1, self.parts)
        return Scratch(ring, _Handover.scratch(self.geometry) if self.helpers else None)

    def gather(self, source: KeySource, ring: GatherRing) -> None:
        Gatherer(source, ring).run()

    def run(self, rows: QueryRows[Mask], scratch: "Scratch") -> None:
        def once(attend: Callable[[QueryRows[Mask]], None]) -> None:
            attend(rows)

        self.run_each(once, scratch)

    def run_each(self, for_each: ForEachRows[Mask], scratch: "Scratch") -> None:
        """Each warpgroup keeps its role, and so its registers, from one set of rows to the next."""
        roles: list[tuple[str, Callable[[_Block[Mask]], None]]] = [
            ("gatherer", lambda block: self.gather(block.rows.source, block.ring)),
            ("scorer", _Block.score),
        ]
        roles += [("helper", functools.partial(_Block.help, index=i)) for i in range(self.helpers)]

        def play(role: str, run: Callable[[_Block[Mask]], None]) -> None:
            if self.helpers:
                is_tight = self.repeats and self.geometry.widens_in_place
                registers = (_REGISTERS_TO_REPEAT if is_tight else _REGISTERS)[role]
                plgpu.set_max_registers(registers, action="increase" if registers > 128 else "decrease")
            for_each(lambda rows: run(_Block(rows, *scratch)))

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
    def scratch(cls, geometry: TileGeometry) -> "_Handover":
        weights = geometry.buffer(geometry.operands.q_terms, TILE)
        return cls(weights, shared((TILE,), jnp.float32), offered=barriers(), taken=barriers(arrivals=2))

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


class Scratch(NamedTuple):
    ring: GatherRing
    handover: _Handover | None


@dataclasses.dataclass(frozen=True)
class _Block(Generic[Mask]):
    rows: QueryRows[Mask]
    ring: GatherRing
    handover: _Handover | None

    def score(self) -> None:
        rows = self.rows
        tiles = rows.source.tiles()
        operands = rows.source.operands
        rows.fetch_queries(self.ring.q)
        start = rows.start()
        operands.wait_for_fetches()
        q_scale = operands.fit_queries(self.ring.q)
        columns = slice(0, rows.source.geometry.value_lanes)

        def score_tile(tile: Array, softmax: Softmax) -> tuple[Scored, list[Array]]:
            mask = rows.look_up(tile, TILE)
            products = None
            for handoff, channels in zip(self.ring.handoffs, self.ring.parts, strict=True):
                handoff.wait(tile)
                keys = terms_of(self.ring.at(tile)[0], channels, transposed=True)
                products = operands.multiply(terms_of(self.ring.q, channels), keys, products)
            assert products is not None
            scored = rows.add_products(softmax, products, tile, mask, q_scale)
            return scored, operands.split(scored.weights, operands.q_terms)

        def step_alone(tile: Array, state: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            scored, weights = score_tile(tile, state[0])
            out = add_values(operands, state[1], scored, weights, terms_of(self.ring.at(tile)[-1], columns))
            self.ring.handoffs[0].release(tile, tiles)
            return scored.softmax, out

        if handover := self.handover:

            def step_with_helpers(tile: Array, softmax: Softmax) -> Softmax:
                scored, weights = score_tile(tile, softmax)
                assert scored.takes_part is None
                handover.offer(tile, scored.rescale, weights)
                return scored.softmax

            softmax = lax.fori_loop(jnp.int32(0), tiles, step_with_helpers, start)
            handover.offer(tiles, rows.normalizer(softmax), [])
        else:
            softmax, out = lax.fori_loop(jnp.int32(0), tiles, step_alone, (start, zeros(TILE, columns.stop)))
            rows.write(out, rows.normalizer(softmax), columns)
        rows.write_lse(softmax)

    def help(self, index: int) -> None:
        """Accumulates half of the output's channels: half of those in each part of the ring."""
        rows = self.rows
        handover = self.handover
        tiles = rows.source.tiles()
        assert handover is not None
        # Nor may any instruction name more registers than a warpgroup starts with.
        stop, width = rows.source.geometry.value_lanes, FIRST_PART // 2
        halves = [slice(at, min(at + width, stop)) for at in range(index * width, stop, FIRST_PART)]
        handoffs = self.ring.handoffs

        def step(tile: Array, out: list[Array]) -> list[Array]:
            rescale = handover.take()

            def add(half: int) -> Array:
                values = terms_of(self.ring.at(tile)[-1], halves[half])
                return rows.source.operands.multiply(
                    terms_of(handover.weights), values, rescaled(out[half], rescale)
                )

            added = [add(0)]
            if len(handoffs) == 2:
                handoffs[0].release(tile, tiles)
            if len(halves) == 2:
                added.append(add(1))
            plgpu.barrier_arrive(handover.taken)
            handoffs[-1].release(tile, tiles)
            return added

        out = lax.fori_loop(jnp.int32(0), tiles, step, [zeros(TILE, x.stop - x.start) for x in halves])
        factor = handover.take()
        for values, columns in zip(out, halves, strict=True):
            rows.write(values, factor, columns)
