"""Combines the partial results of attention over disjoint sets of keys, by their log-sum-exps.

One block owns 8 rows of one head of one unit. It reads that unit's partials, a few at a time and in a fixed
order, from L2, where the attention kernel just left them. Latency bounds it.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.lib import tiles
from jaxops.pallas_kernels.gpu.lib.launch import launch, store
from jaxops.pallas_kernels.gpu.lib.tiles import Ref

_ROWS = 8
_IN_FLIGHT = 4


def merge_splits(
    out: Array, lse: Array, units: Array, dtype: DTypeLike, target: Target
) -> tuple[Array, Array]:
    """`out` is `[items, heads, rows, D]` and `lse` `[items, heads, >= rows]`; `units` is `Splits.units`."""
    _, heads, rows, width = out.shape
    tile_width = math.gcd(width, 128)
    layout = tiles.tile_layout((_ROWS, tile_width), 4)

    def across(per_row: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (_ROWS, tile_width), [0]), layout)

    def body(parts_ref: Ref, part_lse_ref: Ref, units_ref: Ref, out_ref: Ref, lse_ref: Ref) -> None:
        unit, head, row_tile, column_tile = tiles.block_index(heads, rows // _ROWS, width // tile_width)
        band, columns = pl.ds(row_tile * _ROWS, _ROWS), pl.ds(column_tile * tile_width, tile_width)
        first, count = units_ref[unit, 0], units_ref[unit, 1]

        def add_parts(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, top, total = state
            parts = []
            for i in range(_IN_FLIGHT):
                index = step * _IN_FLIGHT + i
                item = first + jnp.minimum(index, count - 1)
                lse = plgpu.load(part_lse_ref.at[item, head, band], layout=layout.reduce(1), optimized=False)
                part = tiles.load_tile(parts_ref.at[item, head, band, columns], 4)
                parts.append((part, lse + jnp.where(index < count, 0.0, -jnp.inf)))
            for part, lse in parts:
                new_top = jnp.maximum(top, lse)
                decay, weight = jnp.exp(top - new_top), jnp.exp(lse - new_top)
                out, top, total = out * across(decay) + part * across(weight), new_top, total * decay + weight
            return out, top, total

        zeros = plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), layout.reduce(1))
        state = (across(zeros), zeros + jnp.finfo(jnp.float32).min, zeros)
        out, top, total = lax.fori_loop(0, tiles.div(count + _IN_FLIGHT - 1, _IN_FLIGHT), add_parts, state)
        out *= across(jnp.where(total == 0, 0.0, 1 / total))
        store(out_ref.at[unit, head, band, columns], out.astype(dtype))
        pl.when(column_tile == 0)(lambda: store(lse_ref.at[unit, head, band], top + jnp.log(total)))

    shape = (len(units), heads, rows)
    return launch(
        body,
        name="merge_splits",
        target=target,
        blocks=len(units) * heads * (rows // _ROWS) * (width // tile_width),
        out_type=(jax.ShapeDtypeStruct((*shape, width), dtype), jax.ShapeDtypeStruct(shape, jnp.float32)),
        auto_barriers=False,
    )(out, lse, units)
