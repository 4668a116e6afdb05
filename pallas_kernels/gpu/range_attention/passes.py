"""What a block works on in each of range attention's backward kernels, and where its results go."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.launch import load, store
from jaxops.pallas_kernels.gpu.lib.tiles import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    Ref,
    block_index,
    broadcast_along,
    div,
    rem,
)
from jaxops.pallas_kernels.gpu.range_attention.plan import ROWS, PassPlan, Piece
from jaxops.pallas_kernels.gpu.range_attention.sides import Sequence, Stage, Statistics, Tables, tokens_from

Spread = Callable[[str], Array]
"""Gives a field of `Statistics`, or `"key"`, for each pair of a resident row and a streamed one."""


@dataclasses.dataclass(frozen=True)
class Pass(abc.ABC):
    """A `tile` counts the block's resident tiles, and a `step` its streamed ones."""

    sequence: Sequence
    results: list[Ref]
    part_block: Array
    """Which of the blocks on these rows it is."""
    first_row: Array
    num_steps: Array

    @property
    def plan(self) -> PassPlan:
        return self.sequence.plan

    def rows(self, tile: Array, length: int) -> Array:
        """Returns a resident tile's tokens, or -1 from `length` on."""
        tokens = tokens_from(self.first_row + tile * ROWS)
        return jnp.where(tokens < length, tokens, -1)

    def keys_along(self, axis: int, first: Array) -> Array:
        return first + plgpu.broadcasted_iota(jnp.int32, (ROWS, self.plan.height), axis, layout=MATRIX)

    @abc.abstractmethod
    def fetch_resident(self, tile: Array, buffers: list[Ref]) -> None: ...

    @abc.abstractmethod
    def look_up(self, step: Array) -> Any:
        """Loads what `fetch` needs. It may be asked for steps after the last."""

    @abc.abstractmethod
    def fetch(self, step: Array, found: Any, stage: Stage) -> None: ...

    @abc.abstractmethod
    def is_whole(self, step: Array) -> Array:
        """Returns whether every query of this step sees every key of it, as most do."""

    @abc.abstractmethod
    def spreader(self, tile: Array) -> Callable[[Array, Stage], Spread]:
        """Loads what all steps share, and returns the function that gives each its `Spread`."""

    @abc.abstractmethod
    def write(self, tile: Array, piece: Piece, values: Array) -> None: ...


@dataclasses.dataclass(frozen=True)
class QueryPass(Pass):
    """The queries of one head stay, and the keys stream.

    The results are `dq`, `[B, T, H, lanes]`, if the plan has pieces of it, and the sum of each head's logits'
    gradients, `[B, H, T]`.
    """

    head: Array
    group: Array
    first_tile: Array
    common: tuple[Array, Array]

    @classmethod
    def find(cls, plan: PassPlan, tables: Tables, results: list[Ref]) -> "QueryPass":
        groups, blocks = tables.keys[0].shape[3], tables.steps.shape[2]
        ratio = tables.queries[0].shape[3] // groups
        index, group, later, head, part_block = block_index(groups, blocks, ratio, plan.blocks_for_parts)
        block = blocks - 1 - later  # The last queries see the most keys, so they start first.
        first, stop = (tables.steps[i, index, block] for i in range(2))
        common = (tables.common[0, index, block], tables.common[1, index, block])
        shared = (Sequence(plan, tables, index), results, part_block, block * plan.block_rows, stop - first)
        return cls(*shared, group * ratio + head, group, first, common)

    def first_key(self, step: Array) -> Array:
        return (self.first_tile + step) * self.plan.height

    def fetch_resident(self, tile: Array, buffers: list[Ref]) -> None:
        first = self.first_row + tile * ROWS
        self.sequence.fetch_queries(
            first, self.head, self.sequence.look_up_queries(first, self.head), buffers
        )

    def look_up(self, step: Array) -> list[Array]:
        return [
            self.sequence.look_up_keys(self.first_key(step) + i) for i in range(0, self.plan.height, ROWS)
        ]

    def fetch(self, step: Array, found: list[Array], stage: Stage) -> None:
        height = min(self.plan.height, ROWS)
        for i, seen in enumerate(found):
            buffers = [x.at[:, pl.ds(i * ROWS, height)] for x in stage.buffers]
            self.sequence.fetch_keys(self.first_key(step) + i * ROWS, self.group, seen, buffers)

    def is_whole(self, step: Array) -> Array:
        return (self.first_key(step) >= self.common[0]) & (self.first_key(step + 1) <= self.common[1])

    def spreader(self, tile: Array) -> Callable[[Array, Stage], Spread]:
        own = self.sequence.look_up_queries(self.first_row + tile * ROWS, self.head)

        def spread(step: Array, name: str) -> Array:
            if name == "key":
                return self.keys_along(1, self.first_key(step))
            return broadcast_along(getattr(own, name), (ROWS, self.plan.height), 0)

        return lambda step, _: lambda name: spread(step, name)

    def write(self, tile: Array, piece: Piece, values: Array) -> None:
        dq = self.results[0].at[self.sequence.index, :, self.head, piece.columns]
        self.plan.operands.threads.store_rows(dq, self.rows(tile, dq.shape[0]), values.astype(dq.dtype))

    def write_dlogits_sum(self, tile: Array, values: Array) -> None:
        total = self.results[-1].at[self.sequence.index, self.head]
        self.plan.operands.threads.store_rows(total, self.rows(tile, total.shape[0]), values, PER_ROW)


@dataclasses.dataclass(frozen=True)
class KeyPass(Pass):
    """The keys of one head stay, and its group's queries stream: all heads of a tile, then the tile before.

    So all blocks start at the last queries, and find each other's tiles in L2. The results are `dk` and
    `dv`, `[splits, B, S, G, lanes]`. A split takes every so many steps.
    """

    group: Array
    split: Array
    last_tile: Array

    @classmethod
    def find(cls, plan: PassPlan, tables: Tables, results: list[Ref]) -> "KeyPass":
        groups, blocks, splits = tables.keys[0].shape[3], tables.steps.shape[2], results[0].shape[0]
        ratio = tables.queries[0].shape[3] // groups
        index, block, group, split, part_block = block_index(blocks, groups, splits, plan.blocks_for_parts)
        first, stop = (tables.steps[i, index, block] for i in range(2))
        num_steps = div((stop - first) * ratio + splits - 1 - split, splits)
        shared = (Sequence(plan, tables, index), results, part_block, block * plan.block_rows, num_steps)
        return cls(*shared, group, split, stop - 1)

    def tile_and_head(self, step: Array) -> tuple[Array, Array]:
        tables = self.sequence.tables
        ratio = tables.queries[0].shape[3] // tables.keys[0].shape[3]
        count = step * self.results[0].shape[0] + self.split
        return jnp.maximum(self.last_tile - div(count, ratio), 0), self.group * ratio + rem(count, ratio)

    def fetch_resident(self, tile: Array, buffers: list[Ref]) -> None:
        first = self.first_row + tile * ROWS
        self.sequence.fetch_keys(first, self.group, self.sequence.look_up_keys(first), buffers)

    def look_up(self, step: Array) -> Statistics:
        tile, head = self.tile_and_head(step)
        return self.sequence.look_up_queries(tile * self.plan.height, head)

    def fetch(self, step: Array, found: Statistics, stage: Stage) -> None:
        tile, head = self.tile_and_head(step)
        self.sequence.fetch_queries(tile * self.plan.height, head, found, stage.buffers)
        for ref, values in zip(stage.statistics, found, strict=True):
            store(ref, values)

    def is_whole(self, step: Array) -> Array:
        tile, _ = self.tile_and_head(step)
        start, end = (self.sequence.tables.common[i, self.sequence.index, tile] for i in range(2))
        return (self.first_row >= start) & (self.first_row + self.plan.block_rows <= end)

    def spreader(self, tile: Array) -> Callable[[Array, Stage], Spread]:
        height = self.plan.height

        def spread(stage: Stage, name: str) -> Array:
            if name == "key":
                return self.keys_along(0, self.first_row + tile * ROWS)
            per_query = load(getattr(stage.statistics, name).at[pl.ds(0, height)], PER_COLUMN)
            return broadcast_along(per_query, (ROWS, height), 1)

        return lambda _, stage: lambda name: spread(stage, name)

    def write(self, tile: Array, piece: Piece, values: Array) -> None:
        sums = self.results[piece.result].at[self.split, self.sequence.index, :, self.group, piece.columns]
        self.plan.operands.threads.store_rows(sums, self.rows(tile, sums.shape[0]), values)
