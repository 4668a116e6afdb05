"""What a block works on in each of range attention's backward kernels, and where its results go."""

import abc
import dataclasses
from typing import Generic, NamedTuple, TypeVar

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
from jaxops.pallas_kernels.gpu.range_attention.sides import (
    Schedule,
    Sequence,
    Stage,
    Statistics,
    Tables,
    tokens_from,
)

Found = TypeVar("Found")
"""What a pass must load before it can fetch a streamed tile."""


class PairValues(NamedTuple):
    """Gives what is known of a step's queries and keys for each pair of a resident row and a streamed one."""

    statistics: Statistics
    """In registers if the queries are resident, and in shared memory if they stream."""
    query_axis: int
    first_key: Array
    height: int

    def keys(self) -> Array:
        key = plgpu.broadcasted_iota(jnp.int32, (ROWS, self.height), 1 - self.query_axis, layout=MATRIX)
        return self.first_key + key

    def of_queries(self, field: Ref) -> Array:
        """`field` is one of `statistics`."""
        values = load(field.at[pl.ds(0, self.height)], PER_COLUMN) if self.query_axis else field[...]
        return broadcast_along(values, (ROWS, self.height), self.query_axis)


@dataclasses.dataclass(frozen=True)
class Pass(abc.ABC, Generic[Found]):
    """A `tile` counts the block's resident tiles, and a `step` its streamed ones."""

    sequence: Sequence
    schedule: Schedule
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

    @abc.abstractmethod
    def fetch_resident(self, tile: Array, buffers: list[Ref]) -> None: ...

    @abc.abstractmethod
    def look_up(self, step: Array) -> Found:
        """Loads what `fetch` needs. It may be asked for steps after the last."""

    @abc.abstractmethod
    def fetch(self, step: Array, found: Found, stage: Stage) -> None: ...

    @abc.abstractmethod
    def is_whole(self, step: Array) -> Array:
        """Returns whether every query of this step sees every key of it, as most do."""

    def look_up_resident(self, tile: Array) -> Statistics | None:
        """Loads the statistics that all steps share, if the queries are resident."""
        return None

    @abc.abstractmethod
    def pair_values(
        self, tile: Array, resident: Statistics | None, step: Array, stage: Stage
    ) -> PairValues: ...

    @abc.abstractmethod
    def write(self, tile: Array, piece: Piece, values: Array) -> None: ...


@dataclasses.dataclass(frozen=True)
class QueryPass(Pass[list[Array]]):
    """The queries of one head stay, and the keys stream.

    The results are `dq`, `[B, T, H, lanes]`, if the plan has pieces of it, and the sum of each head's logits'
    gradients, `[B, H, T]`.
    """

    head: Array
    group: Array
    first_tile: Array
    common: tuple[Array, Array]

    @classmethod
    def find(cls, plan: PassPlan, tables: Tables, schedule: Schedule, results: list[Ref]) -> "QueryPass":
        groups, blocks = tables.keys[0].shape[3], schedule.steps.shape[2]
        ratio = tables.queries[0].shape[3] // groups
        index, group, later, head, part_block = block_index(groups, blocks, ratio, plan.blocks_for_parts)
        block = blocks - 1 - later  # The last queries see the most keys, so they start first.
        first, stop = (schedule.steps[i, index, block] for i in range(2))
        common = (schedule.common[0, index, block], schedule.common[1, index, block])
        shared = (
            Sequence(plan, tables, index),
            schedule,
            results,
            part_block,
            block * plan.block_rows,
            stop - first,
        )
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

    def look_up_resident(self, tile: Array) -> Statistics:
        return self.sequence.look_up_queries(self.first_row + tile * ROWS, self.head)

    def pair_values(self, tile: Array, resident: Statistics | None, step: Array, stage: Stage) -> PairValues:
        assert resident is not None
        return PairValues(resident, 0, self.first_key(step), self.plan.height)

    def write(self, tile: Array, piece: Piece, values: Array) -> None:
        dq = self.results[0].at[self.sequence.index, :, self.head, piece.columns]
        self.plan.operands.threads.store_rows(dq, self.rows(tile, dq.shape[0]), values.astype(dq.dtype))

    def write_dlogits_sum(self, tile: Array, values: Array) -> None:
        total = self.results[-1].at[self.sequence.index, self.head]
        self.plan.operands.threads.store_rows(total, self.rows(tile, total.shape[0]), values, PER_ROW)


@dataclasses.dataclass(frozen=True)
class KeyPass(Pass[Statistics]):
    """The keys of one head stay, and its group's queries stream: all heads of a tile, then the tile before.

    So all blocks start at the last queries, and find each other's tiles in L2. The results are `dk` and
    `dv`, `[splits, B, S, G, lanes]`. A split takes every so many steps.
    """

    group: Array
    split: Array
    last_tile: Array

    @classmethod
    def find(cls, plan: PassPlan, tables: Tables, schedule: Schedule, results: list[Ref]) -> "KeyPass":
        groups, blocks, splits = tables.keys[0].shape[3], schedule.steps.shape[2], results[0].shape[0]
        ratio = tables.queries[0].shape[3] // groups
        index, block, group, split, part_block = block_index(blocks, groups, splits, plan.blocks_for_parts)
        first, stop = (schedule.steps[i, index, block] for i in range(2))
        num_steps = div((stop - first) * ratio + splits - 1 - split, splits)
        shared = (
            Sequence(plan, tables, index),
            schedule,
            results,
            part_block,
            block * plan.block_rows,
            num_steps,
        )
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
            store(ref, values[...])

    def is_whole(self, step: Array) -> Array:
        tile, _ = self.tile_and_head(step)
        start, end = (self.schedule.common[i, self.sequence.index, tile] for i in range(2))
        return (self.first_row >= start) & (self.first_row + self.plan.block_rows <= end)

    def pair_values(self, tile: Array, resident: Statistics | None, step: Array, stage: Stage) -> PairValues:
        return PairValues(stage.statistics, 1, self.first_row + tile * ROWS, self.plan.height)

    def write(self, tile: Array, piece: Piece, values: Array) -> None:
        sums = self.results[piece.result].at[self.split, self.sequence.index, :, self.group, piece.columns]
        self.plan.operands.threads.store_rows(sums, self.rows(tile, sums.shape[0]), values)
