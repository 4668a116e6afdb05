"""Sums over any axes, reading the input where it lies.

With neighbouring axes of one kind merged, one of the last two is summed and the other kept. One block owns
a tile's worth of the kept one, and a run of steps along all summed axes. A step loads 16 KiB and folds it
into an accumulator that stays in registers; threads are combined once, at the end. Where the results alone
would not fill the GPU, the steps are split over blocks, and a second launch adds their 32-bit partial sums.
There are no atomics, so the order is fixed. Each byte is read once, so memory bandwidth bounds it.

Mosaic GPU has no masked load, so a ragged end is a tile that overlaps the one before. Along the summed axis
the overlap is left out of the sum, and along the kept axis it is not stored.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.args.sum import SumArgs, SumSpec
from jaxops._core.config import config_for, setting
from jaxops._core.sizes import floor_pow2
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common import summing
from jaxops.pallas_kernels.common.summing import LONGEST_AXIS, Axis
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.launch import (
    RegisterLayout,
    launch,
    load,
    row_major_layout,
    store,
)
from jaxops.pallas_kernels.gpu.lib.reductions import store_result, threads_per_row
from jaxops.pallas_kernels.gpu.lib.tiles import (
    Index,
    Ref,
    block_index,
    div,
    keep,
    move_support,
    pieces,
    rem,
    vector_length,
)


@dataclasses.dataclass(frozen=True)
class Config:
    waves: int = setting(32, (8, 16, 32, 64))
    """The blocks for each SM. It is several times what an SM holds, so the last wave is a small share."""
    least_per_partial: int = 256
    """The fewest inputs for each partial sum, which keeps the partial sums' traffic under 2% at 16 bits."""
    steps_worth_a_launch: int = 8


def support(spec: SumSpec, target: Target) -> Support:
    longest = max(axis.size for axis in _view(spec.x.shape, spec.summed))
    if longest > LONGEST_AXIS:
        return Support(f"indices are 32-bit, and an axis of {longest} elements has no factors to split into")
    refusal = move_support(target, spec.dtype).refusal or summing.type_refusal(spec.dtype)
    return Support(refusal, "XLA also reads x once, and no measurement shows the kernel ahead")


def _view(shape: tuple[int, ...], summed: tuple[int, ...]) -> list[Axis]:
    """Returns at least two axes, each within 32 bits where it can be, the last two of different kinds."""
    axes = []
    for size, kind in summing.merge_axes(Axis(n, a in summed) for a, n in enumerate(shape)):
        factors = range(pl.cdiv(size, LONGEST_AXIS), math.isqrt(size) + 1)
        outer = next((f for f in factors if size % f == 0), 1)
        axes += [Axis(outer, kind)] * (outer > 1) + [Axis(size // outer, kind)]
    *axes, last = axes or [Axis(1, True)]
    if not axes or axes[-1].summed == last.summed:
        axes.append(Axis(1, not last.summed))
    return [*axes, last]


@dataclasses.dataclass(frozen=True)
class _Blocking:
    """How the last two axes are tiled, and how a tile is divided among a block's threads."""

    outer: tuple[Axis, ...]
    sizes: tuple[int, int]
    """The sizes of the last two axes."""
    along: int
    """This says which of the last two axes is summed, 0 or 1."""
    tile: tuple[int, int]
    unit: tuple[int, int]
    """The shape that one access by all threads covers."""
    vector: int

    @property
    def layout(self) -> RegisterLayout:
        return row_major_layout(*self.unit, self.vector)

    @property
    def shares_columns(self) -> bool:
        """Whether several threads add to the same column's sum."""
        return self.along == 0 and self.unit[0] > 1

    def tiles(self, axis: int) -> int:
        return pl.cdiv(self.sizes[axis], self.tile[axis])

    def outer_sizes(self, summed: bool) -> list[int]:
        return [axis.size for axis in self.outer if axis.summed == summed]

    @property
    def steps(self) -> int:
        return math.prod(self.outer_sizes(True)) * self.tiles(self.along)

    @property
    def owners(self) -> int:
        return math.prod(self.outer_sizes(False)) * self.tiles(1 - self.along)

    @property
    def folded(self) -> tuple[int, int]:
        """The accumulator's shape."""
        return (self.unit[0], self.tile[1]) if self.along == 0 else (self.tile[0], self.unit[1])


def _side(size: int, at_most: int, at_least: int) -> int:
    """Returns a power of two whose tiles overlap by at most an eighth of `size`, if one is in range."""
    side = min(floor_pow2(size), at_most)
    while side > at_least and -size % side > size // 8:
        side //= 2
    return side


def _choose_blocking(axes: list[Axis], dtype: DTypeLike) -> _Blocking:
    *outer, (height, down), (width, _) = axes
    vector = vector_length(dtype, width)
    # Mosaic counts the vectors from a tile's corner in 32 bits, which very long rows would pass.
    reach = min(height, (2**31 - 1) * vector // width)
    elements = 128 * min(max(8 * vector, 32), 64)
    if down:  # A warp reads across a row, and the others read the rows below.
        columns = _side(width, max(32 * vector, elements // floor_pow2(reach)), 8 * vector)
        rows = _side(reach, elements // columns, max(128 * vector // columns, 1))
        threads = min(columns // vector, max(32, 128 // rows))
    else:  # Each warp has rows of its own if there are four. Fewer threads to a row need fewer shuffles.
        columns = _side(width, elements // min(floor_pow2(reach), 4), 8 * vector)
        rows = _side(reach, elements // columns, 1)
        wanted = max(min(columns // vector // 4, 32), 8, 128 // rows)
        threads = threads_per_row(wanted, columns // vector)
    unit = (min(128 // threads, rows), threads * vector)
    return _Blocking(tuple(outer), (height, width), int(not down), (rows, columns), unit, vector)


def _choose_splits(blocking: _Blocking, target: Target) -> int:
    config = config_for(Config, target)
    if blocking.steps <= config.steps_worth_a_launch:
        return 1
    wanted = config.waves * card_for(target).multiprocessors // blocking.owners
    least_steps = max(pl.cdiv(config.least_per_partial, blocking.tile[blocking.along]), 2)
    return pl.cdiv(blocking.steps, max(pl.cdiv(blocking.steps, max(wanted, 1)), least_steps))


def sum(args: SumArgs, target: Target) -> Array:
    axes = args.summed
    shape = [n for a, n in enumerate(args.x.shape) if a not in axes]
    x = args.x.astype(summing.streamed_type(args.x.dtype, args.dtype))
    cast: DTypeLike = args.dtype
    while True:
        view = _view(x.shape, axes)
        blocking = _choose_blocking(view, x.dtype)
        splits = _choose_splits(blocking, target)
        written = args.dtype if splits == 1 else summing.accumulator(args.dtype)
        x = _add_up(x.reshape([axis.size for axis in view]), blocking, splits, cast, written, target)
        if splits == 1:
            return x.reshape(shape)
        axes = (0,)
        cast = written


def _add_up(
    x: Array, blocking: _Blocking, splits: int, cast: DTypeLike, written: DTypeLike, target: Target
) -> Array:
    """Runs one launch, and returns its partial sums as `[splits, *kept axes]`."""
    wide = summing.accumulator(cast)
    kept = 1 - blocking.along
    per_split = pl.cdiv(blocking.steps, splits)
    kept_outer = blocking.outer_sizes(False)

    def body(x_ref: Ref, out_ref: Ref, folded_ref: Ref, result_ref: Ref) -> None:
        *place, split, tile = block_index(*kept_outer, splits, blocking.tiles(kept))[1:]

        def add_step(step: Array, total: Array) -> Array:
            values = _load_step(x_ref, blocking, place, tile, step, wide if wide == jnp.int32 else cast)
            return total + _fold(values, blocking)

        total = plgpu.layout_cast(jnp.zeros(blocking.folded, wide), blocking.layout)
        end = jnp.minimum((split + 1) * per_split, blocking.steps)
        total = lax.fori_loop(split * per_split, end, add_step, total)
        result = _combine_threads(total, blocking, folded_ref)
        _write(out_ref.at[split, *place], result, tile, result_ref)

    return launch(
        body,
        name="sum",
        target=target,
        blocks=blocking.owners * splits,
        out_type=jax.ShapeDtypeStruct((splits, *kept_outer, blocking.sizes[kept]), written),
        scratch_types=[
            plgpu.SMEM(blocking.folded if blocking.shares_columns else (1,), wide),
            plgpu.SMEM((blocking.tile[kept] if blocking.sizes[kept] % blocking.tile[kept] else 1,), wide),
        ],
        reduction_bytes=512,
    )(x)


def _load_step(
    x_ref: Ref, blocking: _Blocking, place: list[Array], kept_tile: Array, step: Array, cast: DTypeLike
) -> Array:
    """Loads one tile in 32 bits, with zeros where the step before had the same elements."""
    along = blocking.along
    summed_place: list[Array] = []
    for size in reversed([*blocking.outer_sizes(True), blocking.tiles(along)]):
        summed_place = [rem(step, size), *summed_place]
        step = div(step, size)
    tile_index = (summed_place[-1], kept_tile) if along == 0 else (kept_tile, summed_place[-1])
    starts: list[Index] = [i * side for i, side in zip(tile_index, blocking.tile, strict=True)]
    inside = [
        jnp.minimum(start, size - side) if size % side else start
        for start, size, side in zip(starts, blocking.sizes, blocking.tile, strict=True)
    ]
    places = {True: iter(summed_place), False: iter(place)}
    source = x_ref.at[
        *(next(places[axis.summed]) for axis in blocking.outer), *map(pl.ds, inside, blocking.tile)
    ]
    values = load(source, blocking.layout)
    values = values.astype(cast).astype(summing.accumulator(cast))
    if blocking.sizes[along] % blocking.tile[along]:
        index = plgpu.broadcasted_iota(jnp.int32, blocking.tile, along, layout=blocking.layout)
        values = keep(index >= starts[along] - inside[along], values)
    return values


def _fold(values: Array, blocking: _Blocking) -> Array:
    """Adds a tile's halves until each thread has one vector along the summed axis. Nothing moves."""
    while values.shape != blocking.folded:
        half = list(values.shape)
        half[blocking.along] //= 2
        second = [whole - part for whole, part in zip(values.shape, half, strict=True)]
        values = lax.slice(values, (0, 0), half) + lax.slice(values, second, values.shape)
    return values


def _combine_threads(total: Array, blocking: _Blocking, folded_ref: Ref) -> Array:
    if blocking.shares_columns:  # Through shared memory, after which each thread has whole columns.
        store(folded_ref, total)
        columns = total.shape[1]
        layout = row_major_layout(1, columns, min(pl.cdiv(columns, 128), blocking.vector))
        total = load(folded_ref, layout)
    return total.sum(blocking.along)


def _write(out_ref: Ref, result: Array, tile: Array, result_ref: Ref) -> None:
    side = len(result)
    whole, rest = divmod(out_ref.shape[0], side)
    pl.when(tile < whole)(lambda: store_result(out_ref.at[pl.ds(tile * side, side)], result))
    if not rest:
        return

    @pl.when(tile == whole)
    def _() -> None:
        store(result_ref, result)
        for start, size in pieces(rest, side):
            # Counted from the end, each piece is aligned to its size in shared memory.
            source = side - start - size
            first = out_ref.shape[0] - start - size
            if size == 1:
                out_ref[first] = result_ref[source].astype(out_ref.dtype)
            else:
                layout = row_major_layout(1, size, 1).reduce(0)
                piece = load(result_ref.at[pl.ds(source, size)], layout)
                store_result(out_ref.at[pl.ds(first, size)], piece)
