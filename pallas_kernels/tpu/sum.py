"""Sums over any axes, reading the input in the order and the tiles in which XLA stores it.

One grid step owns about 512K elements, which it reduces while the pipeline fetches the next. The steps along
summed axes come last in the grid and run in order, adding to a 32-bit accumulator in vector memory. Lanes
and sublanes are combined in a second stage, after the last of them. Each byte is read once, so memory
bandwidth bounds it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jaxops._core.args.sum import SumArgs, SumSpec
from jaxops._core.config import config_for, setting
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES
from jaxops._core.sizes import floor_pow2, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common import summing
from jaxops.pallas_kernels.common.summing import LONGEST_AXIS, Axis
from jaxops.pallas_kernels.tpu.lib.launch import Ref, launch, refusal
from jaxops.pallas_kernels.tpu.lib.stored_order import stored_order

_FLAT_TILE = TPU_SUBLANES * TPU_LANES


@dataclasses.dataclass(frozen=True)
class Config:
    elements: int = setting(1 << 19, (1 << 18, 1 << 19, 1 << 20))


def support(spec: SumSpec, target: Target) -> Support:
    streamed = summing.streamed_type(spec.x.dtype, spec.dtype)
    longest = max(axis.size for axis in _view(spec.x.shape, streamed, spec.summed)[1])
    if longest > LONGEST_AXIS:
        return Support(f"indices are 32-bit, and x is stored with an axis of {longest} elements")
    objection = refusal(target, streamed, spec.dtype) or summing.type_refusal(spec.dtype)
    return Support(objection, "XLA also reads x once, and no measurement shows the kernel ahead")


def _view(shape: tuple[int, ...], dtype: DTypeLike, summed: tuple[int, ...]) -> tuple[list[int], list[Axis]]:
    """Returns the stored order and the axes to reshape it to. The two tiled axes cannot merge for free."""
    order = stored_order(shape, dtype)
    axes = [Axis(shape[a], a in summed) for a in order] or [Axis(1, True)]
    if len(axes) == 1 and axes[0].size % _FLAT_TILE == 0:
        axes = [Axis(axes[0].size // TPU_LANES, True), Axis(TPU_LANES, True)]
    return order, [*summing.merge_axes(axes[:-2]), *axes[-2:]]


def _choose_block(axes: list[Axis], elements: int) -> list[int]:
    """Takes whole axes from the innermost outward, so that a block is contiguous where it can be."""
    if len(axes) == 1:
        return [min(round_up(axes[0].size, _FLAT_TILE), elements)]
    *outer, (height, down), (width, along_rows) = axes
    # The sums of rows leave as one row, so a block has a whole tile of lanes of them.
    least_rows = min(round_up(height, TPU_SUBLANES), TPU_LANES if along_rows else 32)
    lanes = min(round_up(width, TPU_LANES), floor_pow2(elements // least_rows))
    room = elements // lanes
    rows = round_up(height, TPU_SUBLANES) if down and height > TPU_SUBLANES else height
    block = [min(rows, floor_pow2(room)), lanes]
    room //= round_up(block[0], TPU_SUBLANES)
    for size, _ in reversed(outer):
        block.insert(0, max(min(size, room), 1))
        room //= block[0]
    return block


def sum(args: SumArgs, target: Target) -> Array:
    x = args.x.astype(summing.streamed_type(args.x.dtype, args.dtype))
    order, view = _view(x.shape, x.dtype, args.summed)
    total = _add_up(x.transpose(order).reshape([axis.size for axis in view]), view, args.dtype, target)
    kept = [a for a in order if a not in args.summed]
    total = total.reshape([x.shape[a] for a in kept]).astype(args.dtype)
    return total.transpose([kept.index(a) for a in sorted(kept)])


def _add_up(x: Array, axes: list[Axis], dtype: DTypeLike, target: Target) -> Array:
    """Returns the sums, in the order of the kept axes."""
    block = _choose_block(axes, config_for(Config, target).elements)
    wide = summing.accumulator(dtype)
    counts = [pl.cdiv(axis.size, side) for axis, side in zip(axes, block, strict=True)]
    grid = sorted(range(len(axes)), key=lambda a: axes[a].summed)
    kept = [a for a in grid if not axes[a].summed]
    # The result has two tiled axes too. Where the input's are not both kept, the first has size 1.
    tiled = [a for a in kept if a >= len(axes) - 2]
    out_axes: list[int | None] = [*kept[: len(kept) - len(tiled)], *[None] * (2 - len(tiled)), *tiled]
    written = dtype if len(tiled) == 2 else wide  # A single row takes 32 bits an element in any type.

    def body(x_ref: Ref, out_ref: Ref, total_ref: Ref) -> None:
        place = {a: pl.program_id(i) for i, a in enumerate(grid) if axes[a].summed}

        @pl.when(functools.reduce(jnp.logical_and, [i == 0 for i in place.values()]))
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        values = x_ref[...].astype(wide)
        if wide == jnp.float32 and dtype not in (wide, x.dtype):
            values = values.astype(dtype).astype(wide)
        live = {a: axes[a].size - i * block[a] for a, i in place.items() if axes[a].size % block[a]}
        total_ref[...] += _fold(_mask(values, live), axes)

        @pl.when(functools.reduce(jnp.logical_and, [i == counts[a] - 1 for a, i in place.items()]))
        def _() -> None:
            out_ref[...] = _finish(total_ref[...], axes).reshape(out_ref.shape).astype(out_ref.dtype)

    folded = jax.eval_shape(lambda v: _fold(_mask(v, {}), axes), jax.ShapeDtypeStruct(block, wide))
    return launch(
        body,
        name="sum",
        target=target,
        out_shape=jax.ShapeDtypeStruct([1 if a is None else axes[a].size for a in out_axes], written),
        parallel_axes=len(kept),
        num_scalar_prefetch=0,
        grid=tuple(counts[a] for a in grid),
        in_specs=[pl.BlockSpec(block, lambda *at: [at[grid.index(a)] for a in range(len(axes))])],
        out_specs=pl.BlockSpec(
            [1 if a is None else block[a] for a in out_axes],
            lambda *at: [0 if a is None else at[grid.index(a)] for a in out_axes],
        ),
        scratch_shapes=[pltpu.VMEM(folded.shape, wide)],
    )(x)


def _mask(values: Array, live: dict[int, Array]) -> Array:
    """Zeroes all past `live[axis]` entries, where a block overhangs the array. A flat block becomes rows."""
    index = functools.partial(lax.broadcasted_iota, jnp.int32)
    flat = values.ndim == 1
    values = values.reshape(-1, TPU_LANES) if flat else values
    for axis, count in live.items():
        position = (
            index(values.shape, 0) * TPU_LANES + index(values.shape, 1) if flat else index(values.shape, axis)
        )
        values = jnp.where(position < count, values, jnp.zeros_like(values))
    return values


def _fold(values: Array, axes: list[Axis]) -> Array:
    """Does the part of the reduction that adds whole registers. Summed axes shrink to one tile, or vanish."""
    for a in reversed(range(len(axes) - 2)):
        if axes[a].summed:
            values = values.sum(a)
    *outer, rows, lanes = values.shape
    if axes[max(len(axes) - 2, 0)].summed and rows % TPU_SUBLANES == 0:
        values = values.reshape(*outer, rows // TPU_SUBLANES, TPU_SUBLANES, lanes).sum(-3)
    odd_tiles = []
    while axes[-1].summed and (lanes := values.shape[-1]) > TPU_LANES:
        half = lanes // TPU_LANES // 2 * TPU_LANES
        if lanes > 2 * half:
            odd_tiles.append(values[..., 2 * half :])
        values = values[..., :half] + values[..., half : 2 * half]
    return functools.reduce(jnp.add, odd_tiles, values)


def _finish(total: Array, axes: list[Axis]) -> Array:
    down, across = axes[max(len(axes) - 2, 0)].summed, axes[-1].summed
    if across and not down:  # Turned first, the rows' sums come out side by side.
        return total.swapaxes(-1, -2).sum(-2, keepdims=True)
    if down:
        total = total.sum(-2, keepdims=True)
    return total.sum(-1, keepdims=True) if across else total
