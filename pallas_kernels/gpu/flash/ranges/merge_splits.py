"""Combines the partial results of attention over disjoint sets of keys, by their log-sum-exps.

One block owns up to 128 channels of 8 rows of one head of one unit. It reads that unit's partials,
a few at a time and in a fixed order, from L2, where the attention kernel just left them. Latency bounds it.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.sizes import ceil_pow2
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash.ranges.block import Results
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Grid
from jaxops.pallas_kernels.gpu.lib import tiles
from jaxops.pallas_kernels.gpu.lib.launch import launch, load
from jaxops.pallas_kernels.gpu.lib.tiles import Ref

_ROWS = 8
_MOST_IN_FLIGHT = 16


def merge_splits(grid: Grid, partials: Results, dtype: DTypeLike, target: Target) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp, in the order of the queries' table."""
    threads = grid.geometry.operands.threads
    width = partials.out.shape[1]
    shape = (_ROWS, math.gcd(width, 128))
    layout = tiles.tile_layout(shape, 4)
    column_tiles = width // shape[1]
    in_flight = min(max(ceil_pow2(pl.cdiv(grid.parts, grid.units)), 4), _MOST_IN_FLIGHT)
    per_row = layout.reduce(1)
    inner = (grid.heads, grid.tile_rows // _ROWS, column_tiles)

    def broadcast_rows(x: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [0]), layout)

    def body(partials: Results, out_ref: Ref, lse_ref: Ref) -> None:
        unit, head, band, column_tile = tiles.block_index(*inner)
        assert partials.items is not None
        first, count = partials.items[unit, 0], partials.items[unit, 1]

        def add_parts(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, running_max, denominator = state
            parts = []
            for i in range(in_flight):
                index = step * in_flight + i
                block = (first + jnp.minimum(index, count - 1)) * grid.heads + head
                rows = pl.ds(block * grid.tile_rows + band * _ROWS, _ROWS)
                lse = load(partials.lse.at[rows], per_row)
                part = load(partials.out.at[rows, pl.ds(column_tile * shape[1], shape[1])], layout)
                parts.append((part, jnp.where(index < count, lse, -jnp.inf)))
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
            0, tiles.div(count + in_flight - 1, in_flight), add_parts, state
        )
        out *= broadcast_rows(jnp.where(denominator == 0, 0.0, 1 / denominator))

        rows = (
            grid.first_row(unit)
            + band * _ROWS
            + plgpu.broadcasted_iota(jnp.int32, (_ROWS,), 0, layout=per_row)
        )
        places = grid.places(tiles.div(unit, grid.row_tiles), head, rows)
        threads.store_rows(out_ref, places, out.astype(dtype), layout, column_tile * shape[1])
        lse = running_max + jnp.log(denominator)
        pl.when(column_tile == 0)(lambda: threads.store_rows(lse_ref, places, lse, per_row))

    return launch(
        body,
        name="merge_splits",
        target=target,
        blocks=grid.units * math.prod(inner),
        out_type=(
            jax.ShapeDtypeStruct((grid.table_rows, width), dtype),
            jax.ShapeDtypeStruct((grid.table_rows,), jnp.float32),
        ),
        auto_barriers=False,
    )(partials)
