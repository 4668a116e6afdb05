"""Selects the best of eight rows at once, one row in each sublane.

Bisection finds the rank of the last to be selected, one bit a pass. A last pass numbers the winners with a
triangular matmul, moves each to its slot's lane with a gather inside its vector register, and merges that
into the register of results that holds the slot. A bitonic sort may follow.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core.pool import TPU_LANES as LANES
from jaxops._core.pool import TPU_SUBLANES as ROWS
from jaxops._core.ranks import HIDDEN, rank, unrank
from jaxops.pallas_kernels.tpu.lib.launch import Ref

_SIGN = -(2**31)
_MERGED = 16  # Registers of results that are merged into at once.


class SelectionRefs(NamedTuple):
    x: Ref
    """The rows, `[8, N]`, as floats or as their int32 ranks."""
    origins: Ref
    """The index to report for each entry of `x`, or -1 to hide it. None stands for its position."""
    bounds: Ref
    """Each row's `start`, its `end`, and what to add to its positions, as `[3, 8, 1]`."""
    out_values: Ref
    """The winners in 32 bits and then padding, `[8, a power of two]`."""
    out_indices: Ref
    values: Ref
    """Scratch for the results, `[n, 8, 128]`, which is indexed a register at a time."""
    indices: Ref
    ranks: Ref
    """Scratch for the ranks, shaped like `x`."""


def _pieces(tile: Array) -> list[Array]:
    return [tile[:, first : first + LANES] for first in range(0, tile.shape[1], LANES)]


def _stack(tile: Array) -> Array:
    """Turns `[8, n * 128]` into `[n * 8, 128]`, which only renames registers."""
    return jnp.concatenate(_pieces(tile))


def _take(x: Array, lanes: Array) -> Array:
    return jnp.take_along_axis(x, lanes, 1, mode="promise_in_bounds")


def _bits(x: Array) -> Array:
    return x if x.dtype == jnp.int32 else lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)


def _number(mask: Array, before: Array) -> tuple[Array, Array, Array]:
    """Counts a stacked mask: up to each lane within its register, before each register, and in all."""
    row, column = (lax.broadcasted_iota(jnp.int32, (LANES, 2 * LANES), axis) for axis in range(2))
    ones = (jnp.where(x, 1.0, 0.0).astype(jnp.bfloat16) for x in (mask, row <= column))
    sums = jnp.dot(*ones, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32).astype(
        jnp.int32
    )
    starts = [before]
    for first in range(0, len(mask), ROWS):
        starts.append(starts[-1] + sums[first : first + ROWS, LANES:])
    return sums[:, :LANES], jnp.concatenate(starts[:-1]), starts[-1]


@dataclasses.dataclass(frozen=True)
class Selector:
    refs: SelectionRefs
    k: int
    tile: int
    first: Array
    """The tiles `[first, stop)` hold all that the rows see."""
    stop: Array

    def columns(self, tile: Array) -> tuple[slice, pl.Slice]:
        return slice(None), pl.ds(pl.multiple_of(tile * self.tile, self.tile), self.tile)

    def run(self, sorted: bool) -> None:
        pl.loop(self.first, self.stop)(self.rank_tile)
        threshold = self.find_threshold()
        ties = jnp.where(threshold > HIDDEN, self.k - self.count_from(threshold + 1), 0)
        self.refs.values[...] = jnp.full(self.refs.values.shape, HIDDEN, jnp.int32)
        self.refs.indices[...] = jnp.full(self.refs.indices.shape, -1, jnp.int32)
        state = (jnp.zeros_like(ties), ties)
        lax.fori_loop(self.first, self.stop, lambda tile, state: self.keep(threshold, tile, *state), state)
        results = tuple(ref[...].reshape(-1, LANES) for ref in (self.refs.values, self.refs.indices))
        results = self.sort(*results) if sorted else results
        for ref, x in zip((self.refs.out_values, self.refs.out_indices), results, strict=True):
            ref[...] = jnp.concatenate([x[first : first + ROWS] for first in range(0, len(x), ROWS)], 1)

    def rank_tile(self, tile: Array) -> None:
        x = self.refs.x[self.columns(tile)]
        bounds = self.refs.bounds[...]
        position = tile * self.tile + lax.broadcasted_iota(jnp.int32, x.shape, 1)
        visible = (position >= bounds[0]) & (position < bounds[1])
        if self.refs.origins is not None:
            visible &= self.refs.origins[self.columns(tile)] >= 0
        self.refs.ranks[self.columns(tile)] = jnp.where(
            visible, x if x.dtype == jnp.int32 else rank(x), HIDDEN
        )

    def count_from(self, lowest: Array) -> Array:
        """Counts each row's ranks of at least `lowest`. Both are `[8, 128]`, the same in every lane."""

        def add(tile: Array, total: Array) -> Array:
            counts = [(x >= lowest).astype(jnp.int32) for x in _pieces(self.refs.ranks[self.columns(tile)])]
            while len(counts) > 1:
                counts = [*counts[2:], counts[0] + counts[1]]
            return total + counts[0]

        total = lax.fori_loop(self.first, self.stop, add, jnp.zeros_like(lowest)).astype(jnp.float32)
        return jnp.broadcast_to(total.sum(1, keepdims=True), lowest.shape).astype(jnp.int32)

    def find_threshold(self) -> Array:
        """Returns each row's `k`-th best rank, found one bit at a time."""

        def try_bit(i: Array, lowest: Array) -> Array:
            trial = lowest ^ (1 << (31 - i))
            return jnp.where(self.count_from(trial) >= self.k, trial, lowest)

        return jnp.maximum(lax.fori_loop(0, 32, try_bit, jnp.full((ROWS, LANES), _SIGN, jnp.int32)), HIDDEN)

    def keep(self, threshold: Array, tile: Array, placed: Array, ties: Array) -> tuple[Array, Array]:
        """Moves a tile's winners to their slots. Returns how many are placed, and how many ties are left."""
        registers = self.tile // LANES
        ranks = _stack(self.refs.ranks[self.columns(tile)])
        threshold = jnp.concatenate([threshold] * registers)
        within, before, after = _number(ranks == threshold, -ties)
        wins = (ranks > threshold) | ((ranks == threshold) & (within + before <= 0))
        within, before, placed = _number(wins, placed)

        # Lane `l` takes the winner whose slot is `l` modulo 128, which it finds by bisection.
        lane = lax.broadcasted_iota(jnp.int32, ranks.shape, 1)
        nth = (lane - before) & (LANES - 1)
        source = jnp.zeros_like(lane)
        for step in (64, 32, 16, 8, 4, 2, 1):
            source = jnp.where(_take(within, source + (step - 1)) <= nth, source + step, source)
        target = jnp.where(_take(within, source) > nth, (before + nth) >> 7, -1)
        values = _take(_stack(_bits(self.refs.x[self.columns(tile)])), source)
        if self.refs.origins is None:
            register = lax.broadcasted_iota(jnp.int32, ranks.shape, 0) >> 3
            indices = (
                jnp.concatenate([self.refs.bounds[2]] * registers)
                + tile * self.tile
                + register * LANES
                + source
            )
        else:
            indices = _take(_stack(self.refs.origins[self.columns(tile)]), source)

        count = min(len(self.refs.values), _MERGED)

        @pl.loop(0, pl.cdiv(self.k, count * LANES))
        def _(step: Array) -> None:
            group = pl.ds(step * count, count)
            register = step * count + lax.broadcasted_iota(jnp.int32, (count, ROWS, LANES), 0)
            merged = [self.refs.values[group], self.refs.indices[group]]
            for rows in (slice(first, first + ROWS) for first in range(0, len(ranks), ROWS)):
                here = target[None, rows] == register
                merged = [
                    jnp.where(here, new[None, rows], old)
                    for new, old in zip((values, indices), merged, strict=True)
                ]
            self.refs.values[group], self.refs.indices[group] = merged

        return placed, jnp.maximum(-after, 0)

    def sort(self, values: Array, indices: Array) -> tuple[Array, Array]:
        if self.refs.x.dtype == jnp.int32:
            return _bitonic_sort(values, indices, self.k)
        # The sign rides in the index's lowest bit, since a rank forgets that of a zero.
        ranks = jnp.where(indices >= 0, rank(lax.bitcast_convert_type(values, jnp.float32)), HIDDEN)
        ranks, tags = _bitonic_sort(ranks, indices * 2 + (values < 0).astype(jnp.int32), self.k)
        return _bits(unrank(ranks)) | (tags << 31), tags >> 1


def _bitonic_sort(ranks: Array, indices: Array, count: int) -> tuple[Array, Array]:
    """Sorts at least the first `count` slots of stacked rows: by falling rank, then by index."""
    lane = lax.broadcasted_iota(jnp.int32, ranks.shape, 1)
    registers = len(ranks) // ROWS
    slot = (lax.broadcasted_iota(jnp.int32, ranks.shape, 0) >> 3) * LANES + lane

    def exchange(run: Array, stride: Array | int, own: tuple[Array, Array]) -> tuple[Array, Array]:
        if isinstance(stride, int):
            starts = [(i ^ stride // LANES) * ROWS for i in range(registers)]
            other = [jnp.concatenate([x[start : start + ROWS] for start in starts]) for x in own]
        else:
            other = [_take(x, lane ^ stride) for x in own]
        ahead = (own[0] > other[0]) | ((own[0] == other[0]) & (own[1] < other[1]))
        swap = ahead ^ ((slot & stride) == 0) ^ ((slot & run) != 0)
        return jnp.where(swap, other[0], own[0]), jnp.where(swap, other[1], own[1])

    def merge_runs(level: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        run = 2 << level
        widest = jnp.minimum(level, 6)
        for stride in (LANES << i for i in reversed(range(registers.bit_length() - 1))):
            state = lax.cond(stride < run, functools.partial(exchange, run, stride), lambda same: same, state)
        return lax.fori_loop(0, widest + 1, lambda i, state: exchange(run, 1 << (widest - i), state), state)

    return lax.fori_loop(0, (count - 1).bit_length(), merge_runs, (ranks, indices))
