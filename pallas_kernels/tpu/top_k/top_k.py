"""Exact top-k for TPU.

One grid step owns eight rows, which stay in vector memory while `selection` passes over them. Rows that are
too long for it, or too few to fill the sublanes, are cut into parts, whose winners in index order are the
rows of a further launch. The vector and cross-lane units bound it.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.args.indexer import tile_range
from jaxops._core.args.top_k import Selection, TopKArgs, TopKSpec
from jaxops._core.config import config_for
from jaxops._core.pool import TPU_LANES as LANES
from jaxops._core.pool import TPU_SUBLANES as ROWS
from jaxops._core.ranks import unrank
from jaxops._core.sizes import ceil_pow2, pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref, launch, refusal
from jaxops.pallas_kernels.tpu.top_k.selection import SelectionRefs, Selector

_MOST_KEPT = 8192
_LONGEST_ROW = 1 << 29


@dataclasses.dataclass(frozen=True)
class Config:
    block_columns: int = 4096
    """The columns in one tile, which are enough independent registers to hide the cross-lane latency."""
    longest_part: int = 1 << 17
    """The most columns in one part. Each copy of eight such rows takes 4 MiB."""


def selection_refusal(target: Target, width: int, selection: Selection) -> str | None:
    if min(selection.k, width) > _MOST_KEPT:
        return f"{selection.k} selected entries are too many for the kernel's sort; the limit is {_MOST_KEPT}"
    if width > _LONGEST_ROW:
        return f"a row of {width} entries is too long for 32-bit positions; the limit is {_LONGEST_ROW}"
    return refusal(target)


def support(spec: TopKSpec, target: Target) -> Support:
    return Support(refusal(target, spec.dtype) or selection_refusal(target, spec.width, spec.selection))


def top_k(args: TopKArgs, target: Target) -> tuple[Array, Array]:
    whole = jnp.broadcast_to(jnp.array([[0], [args.x.shape[1]]], jnp.int32), (2, len(args.x)))
    values, indices = select(args.x, whole, args.selection, target)
    return values.astype(args.x.dtype), indices


def select(x: Array, ranges: Array, selection: Selection, target: Target) -> tuple[Array, Array]:
    """Returns the best of each row of floats or int32 ranks, within `ranges`, `[2, rows]`, in float32."""
    num_rows = len(x)
    k = min(selection.k, x.shape[1])
    origins = None
    while (parts := _count_parts(num_rows, x.shape[1], k, config_for(Config, target))) > 1:
        size = round_up(pl.cdiv(x.shape[1], parts), LANES)
        offset = jnp.broadcast_to(jnp.arange(parts, dtype=jnp.int32) * size, (1, num_rows, parts))
        bounds = jnp.concatenate([jnp.clip(ranges[..., None] - offset, 0, size), offset]).reshape(3, -1)
        x = _cut(x, parts, size)
        origins = None if origins is None else _cut(origins, parts, size)
        x, origins = (y.reshape(num_rows, -1) for y in _run(x, origins, bounds, Selection(k, False), target))
        ranges = jnp.broadcast_to(jnp.array([[0], [parts * k]], jnp.int32), (2, num_rows))
    values, indices = _run(x, origins, pad_to(ranges, {0: 3}), Selection(k, selection.sorted), target)
    values = jnp.where(indices >= 0, unrank(values) if x.dtype == jnp.int32 else values, -jnp.inf)
    return pad_to(values, {1: selection.k}, -jnp.inf), pad_to(indices, {1: selection.k}, -1)


def _cut(rows: Array, parts: int, size: int) -> Array:
    return pad_to(rows, {1: parts * size}).reshape(-1, size)


def _count_parts(num_rows: int, width: int, k: int, config: Config) -> int:
    to_fill_sublanes = min(ROWS // num_rows, width // (4 * max(k, 1024)))
    return max(pl.cdiv(width, config.longest_part), to_fill_sublanes if to_fill_sublanes >= 4 else 1)


def _run(
    x: Array, origins: Array | None, bounds: Array, selection: Selection, target: Target
) -> tuple[Array, Array]:
    num_rows = len(x)
    k = selection.k
    tile = min(ceil_pow2(max(x.shape[1], LANES)), config_for(Config, target).block_columns)
    padded_rows = round_up(num_rows, ROWS)
    width = round_up(x.shape[1], tile)
    bounds = pad_to(bounds, {1: padded_rows})
    registers = pl.cdiv(ceil_pow2(k), LANES)

    def kernel(first: Ref, stop: Ref, *refs: Ref) -> None:
        step = pl.program_id(0)
        Selector(SelectionRefs(*refs), k, tile, first[step], stop[step]).run(selection.sorted)

    # A block may reach past its array. What it holds there is outside every row's range.
    block = pl.BlockSpec((ROWS, width), lambda step, *_: (step, 0))
    results = launch(
        kernel,
        name="top_k",
        target=target,
        out_shape=[jax.ShapeDtypeStruct((padded_rows, registers * LANES), jnp.int32)] * 2,
        num_scalar_prefetch=2,
        grid=(padded_rows // ROWS,),
        parallel_axes=1,
        in_specs=[
            block,
            origins if origins is None else block,
            pl.BlockSpec((3, ROWS, 1), lambda step, *_: (0, step, 0)),
        ],
        out_specs=[pl.BlockSpec((ROWS, registers * LANES), lambda step, *_: (step, 0))] * 2,
        scratch_shapes=[
            pltpu.VMEM(shape, jnp.int32) for shape in [(registers, ROWS, LANES)] * 2 + [(ROWS, width)]
        ],
    )(
        *tile_range(bounds[0].reshape(-1, ROWS), bounds[1].reshape(-1, ROWS), tile),
        x,
        origins,
        bounds[..., None],
    )
    values, indices = (y[:num_rows, :k] for y in results)
    return values if x.dtype == jnp.int32 else lax.bitcast_convert_type(values, jnp.float32), indices
