"""Combines the results of a job's parts, which cover disjoint sets of keys, by their log-sum-exps.

A warpgroup merges one *piece* at a time: up to 128 channels of 8 rows. It reads the parts from L2, a few at a
time and always in the order of their keys, so the bits do not depend on which block ended when. Latency
bounds it.

A unit of few pieces, as in decode, is merged by the block that ends its last part, which a counter tells it.
Larger units are left to a second kernel, with a block for each piece.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import ceil_pow2, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Grid
from jaxops.pallas_kernels.gpu.flash.ranges.splits import Item
from jaxops.pallas_kernels.gpu.lib import tiles
from jaxops.pallas_kernels.gpu.lib.launch import launch, load
from jaxops.pallas_kernels.gpu.lib.small_arrays import SmallArrays
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref

_ROWS = 8
_MOST_IN_FLIGHT = 16


class Results(NamedTuple):
    out: Ref
    lse: Ref

    @classmethod
    def shapes(cls, rows: int, lanes: int, dtype: jnp.dtype) -> "Results":
        return cls._make(jax.ShapeDtypeStruct(*x) for x in (((rows, lanes), dtype), ((rows,), jnp.float32)))


class Outputs(NamedTuple):
    """What the attention kernel writes."""

    whole: Results | None
    """In the order of the queries' table. None if a second kernel merges."""
    partial: Results | None
    """Each item's own rows, from `first_partial_row` on. None if the keys are not split."""
    shares: Ref | None
    """For a second kernel: each job's first share and its last, `[jobs, 2]`."""

    @classmethod
    def shapes(cls, grid: Grid, whole: Results) -> "Outputs":
        if not grid.split:
            return cls(whole, None, None)
        rows = (grid.split.shares + grid.jobs - 1) * grid.team * grid.tile_rows
        partial = Results.shapes(rows, whole.out.shape[1], jnp.dtype(jnp.float32))
        if grid.merges_in_last_block:
            return cls(whole, partial, None)
        return cls._make([None, partial, jax.ShapeDtypeStruct((grid.jobs, 2), jnp.int32)])


def first_partial_row(grid: Grid, job: Array, member: Array, share: Array) -> Array:
    """From one item to the next the share or the job goes up, so their sum numbers the items."""
    return ((share + job) * grid.team + member) * grid.tile_rows


def counters(grid: Grid) -> dict[str, Array]:
    """Returns the small array in which parts are counted. At most one job that is cut starts in each share.

    It comes first among them, and fills whole 16-byte loads, so that no load of another touches it.
    """
    return {"parts_done": jnp.zeros(round_up(grid.blocks, 4), jnp.int32)}


def merge_if_last(grid: Grid, small: SmallArrays, outputs: Outputs, item: Item) -> None:
    """Called by the warpgroup that has just stored an item's results. No block waits for another."""
    part, whole, partial = item.part, outputs.whole, outputs.partial
    assert part is not None and whole is not None and partial is not None
    merge = _Merge(grid, partial, whole, item.job, item.member, *part.shares)
    counter = small.place_of("parts_done", merge.first_share * grid.team + item.member)

    @pl.when(merge.parts > 1)
    def _() -> None:
        @pl.when(grid.warps.arrives_last(small.words, counter, merge.parts))
        def _() -> None:
            pl.loop(0, _pieces(grid, whole))(merge.run)


def note_shares(shares: Ref, item: Item) -> None:
    """Tells the second kernel where a job's parts are. One warpgroup of each block calls this."""
    part = item.part
    assert part is not None
    for column, is_at_that_end in enumerate((part.is_first, part.is_last)):

        @pl.when(is_at_that_end & (item.member == 0))
        def _(column: int = column) -> None:
            shares[item.job, column] = part.share


def merge_splits(grid: Grid, outputs: Outputs, whole: Results, target: Target) -> Results:
    """Launches the second kernel. `whole` has the shapes of its results."""
    pieces = _pieces(grid, whole)

    def body(partial: Results, shares: Ref, whole: Results) -> None:
        job, member, piece = tiles.block_index(grid.team, pieces)
        _Merge(grid, partial, whole, job, member, shares[job, 0], shares[job, 1]).run(piece)

    blocks = grid.jobs * grid.team * pieces
    kernel = launch(
        body, name="merge_splits", target=target, blocks=blocks, out_type=(whole,), auto_barriers=False
    )
    return kernel(outputs.partial, outputs.shares)[0]


def _piece_shape(whole: Results) -> tuple[int, int]:
    return _ROWS, math.gcd(whole.out.shape[1], 128)


def _pieces(grid: Grid, whole: Results) -> int:
    return grid.tile_rows * whole.out.shape[1] // math.prod(_piece_shape(whole))


class _Merge(NamedTuple):
    """The merge of one unit with one key head."""

    grid: Grid
    partial: Results
    whole: Results
    job: Array
    member: Array
    first_share: Array
    last_share: Array

    @property
    def parts(self) -> Array:
        return self.last_share - self.first_share + 1

    def run(self, piece: Index) -> None:
        grid, shape = self.grid, _piece_shape(self.whole)
        assert grid.split
        layout = tiles.tile_layout(shape, 4)
        per_row = layout.reduce(1)
        column_tiles = self.whole.out.shape[1] // shape[1]
        first_row, first_column = (
            tiles.div(piece, column_tiles) * _ROWS,
            tiles.rem(piece, column_tiles) * shape[1],
        )
        in_flight = min(max(ceil_pow2(pl.cdiv(grid.split.shares, grid.jobs)), 4), _MOST_IN_FLIGHT)

        def broadcast_rows(x: Array) -> Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [0]), layout)

        def add_parts(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, running_max, denominator = state
            parts = []
            for i in range(in_flight):
                index = step * in_flight + i
                share = jnp.minimum(self.first_share + index, self.last_share)
                rows = pl.ds(first_partial_row(grid, self.job, self.member, share) + first_row, _ROWS)
                lse = load(self.partial.lse.at[rows], per_row)
                part = load(self.partial.out.at[rows, pl.ds(first_column, shape[1])], layout)
                parts.append((part, jnp.where(index < self.parts, lse, -jnp.inf)))
            new_max = running_max
            for _, lse in parts:
                new_max = jnp.maximum(new_max, lse)
            rescale = jnp.exp(running_max - new_max)
            out, denominator = out * broadcast_rows(rescale), denominator * rescale
            for part, lse in parts:
                weight = jnp.exp(lse - new_max)
                out, denominator = out + part * broadcast_rows(weight), denominator + weight
            return out, new_max, denominator

        zeros = plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), per_row)
        state = (broadcast_rows(zeros), zeros + jnp.finfo(jnp.float32).min, zeros)
        out, running_max, denominator = lax.fori_loop(
            0, tiles.div(self.parts + in_flight - 1, in_flight), add_parts, state
        )
        out *= broadcast_rows(jnp.where(denominator == 0, 0.0, 1 / denominator))

        unit, head = grid.unit_and_head(self.job, self.member)
        rows = (
            grid.first_row(unit) + first_row + plgpu.broadcasted_iota(jnp.int32, (_ROWS,), 0, layout=per_row)
        )
        places = grid.places(tiles.div(unit, grid.row_tiles), head, rows)
        threads = grid.geometry.operands.threads
        threads.store_rows(self.whole.out, places, out.astype(self.whole.out.dtype), layout, first_column)
        lse = running_max + jnp.log(denominator)
        pl.when(first_column == 0)(lambda: threads.store_rows(self.whole.lse, places, lse, per_row))
