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
from jaxops.pallas_kernels.gpu.lib.launch import launch, load, store
from jaxops.pallas_kernels.gpu.lib.tiles import Ref

_ROWS = 8
_IN_FLIGHT = 4


def merge_splits(
    out: Array, lse: Array, units: Array, dtype: DTypeLike, target: Target
) -> tuple[Array, Array]:
    """Merges `out`, `[items, heads, rows, D]`, by `lse`, `[items, heads, >= rows]`.

    `units` is `Splits.units`, which says which items belong together.
    """
    _, num_heads, num_rows, width = out.shape
    tile_width = math.gcd(width, 128)
    layout = tiles.tile_layout((_ROWS, tile_width), 4)

    def broadcast_rows(per_row: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (_ROWS, tile_width), [0]), layout)

    def body(parts_ref: Ref, part_lse_ref: Ref, units_ref: Ref, out_ref: Ref, lse_ref: Ref) -> None:
        unit, head, row_tile, column_tile = tiles.block_index(
            num_heads, num_rows // _ROWS, width // tile_width
        )
        band = pl.ds(row_tile * _ROWS, _ROWS)
        columns = pl.ds(column_tile * tile_width, tile_width)
        first, count = units_ref[unit, 0], units_ref[unit, 1]

        def add_parts(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, running_max, denominator = state
            parts = []
            for i in range(_IN_FLIGHT):
                index = step * _IN_FLIGHT + i
                item = first + jnp.minimum(index, count - 1)
                lse = load(part_lse_ref.at[item, head, band], layout.reduce(1))
                part = tiles.load_tile(parts_ref.at[item, head, band, columns], 4)
                parts.append((part, lse + jnp.where(index < count, 0.0, -jnp.inf)))
            for part, lse in parts:
                new_max = jnp.maximum(running_max, lse)
                rescale = jnp.exp(running_max - new_max)
                weight = jnp.exp(lse - new_max)
                out = out * broadcast_rows(rescale) + part * broadcast_rows(weight)
                running_max = new_max
                denominator = denominator * rescale + weight
            return out, running_max, denominator

        zeros = plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), layout.reduce(1))
        state = (broadcast_rows(zeros), zeros + jnp.finfo(jnp.float32).min, zeros)
        out, running_max, denominator = lax.fori_loop(
            0, tiles.div(count + _IN_FLIGHT - 1, _IN_FLIGHT), add_parts, state
        )
        out *= broadcast_rows(jnp.where(denominator == 0, 0.0, 1 / denominator))
        store(out_ref.at[unit, head, band, columns], out.astype(dtype))
        pl.when(column_tile == 0)(
            lambda: store(lse_ref.at[unit, head, band], running_max + jnp.log(denominator))
        )

    shape = (len(units), num_heads, num_rows)
    return launch(
        body,
        name="merge_splits",
        target=target,
        blocks=len(units) * num_heads * (num_rows // _ROWS) * (width // tile_width),
        out_type=(jax.ShapeDtypeStruct((*shape, width), dtype), jax.ShapeDtypeStruct(shape, jnp.float32)),
        auto_barriers=False,
    )(out, lse, units)
