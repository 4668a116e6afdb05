"""Shifts a contiguous cache by one update.

With the axes after the sequence axis flattened, each row of the result is the update followed by the start
of the old row. One block owns up to 16 KiB of one of those two parts. Each byte is read once and written
once, so memory bandwidth bounds it.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxops._core.args.cache import KVCacheArgs, KVCacheSpec
from jaxops._core.config import config_for
from jaxops._core.sizes import floor_pow2
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.lib import tiles
from jaxops.pallas_kernels.gpu.lib.launch import launch, store
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref


@dataclasses.dataclass(frozen=True)
class Config:
    block_vectors: int = tiles.BLOCK_VECTORS


def support(spec: KVCacheSpec, target: Target) -> Support:
    if math.prod(spec.cache.shape[spec.axis :]) >= 2**31:
        return Support(
            f"one sequence of {spec.cache.shape} has 2^31 elements or more, and its indices are 32-bit"
        )
    refusal = tiles.move_support(target, spec.cache.dtype).refusal
    return Support(refusal, "XLA also shifts in one pass, and no measurement shows the kernel ahead")


def kv_cache_shift(args: KVCacheArgs, target: Target) -> Array:
    num_rows, width = math.prod(args.update.shape[: args.axis]), math.prod(args.stack.shape[1 + args.axis :])
    new_width = math.prod(args.update.shape[args.axis :])
    rows_per_step = num_rows // args.step.size

    vector = tiles.vector_length(args.stack.dtype, width, new_width)
    budget = config_for(Config, target).block_vectors * vector
    tile_width = min(floor_pow2(width), budget)
    tile_rows = math.gcd(rows_per_step, budget // tile_width)
    new_tiles, old_tiles = pl.cdiv(new_width, tile_width), pl.cdiv(width - new_width, tile_width)

    def body(stack_ref: Ref, update_ref: Ref, step_ref: Ref, layer_ref: Ref, out_ref: Ref) -> None:
        row_tile, tile = tiles.block_index(new_tiles + old_tiles)
        band = pl.ds(row_tile * tile_rows, tile_rows)
        step = step_ref[tiles.div(band.start, rows_per_step)]
        layer = layer_ref[0]

        def move_new(start: Index, size: int) -> None:
            columns = pl.ds(start, size)

            def copy(source: Ref) -> None:
                store(out_ref.at[band, columns], tiles.load_tile(source, vector))

            pl.when(step >= 0)(lambda: copy(update_ref.at[band, columns]))
            pl.when(step < 0)(lambda: copy(stack_ref.at[layer, band, columns]))

        def move_old(start: Index, size: int) -> None:
            source = pl.ds(jnp.where(step < 0, start + new_width, start), size)
            old = tiles.load_tile(stack_ref.at[layer, band, source], vector)
            store(out_ref.at[band, pl.ds(start + new_width, size)], tiles.keep(step != 0, old))

        for move, first, size in ((move_new, 0, new_width), (move_old, new_tiles, width - new_width)):
            whole = size // tile_width
            if whole:
                in_part = (tile >= first) & (tile < first + whole)
                pl.when(in_part)(functools.partial(move, (tile - first) * tile_width, tile_width))
            for start, piece in tiles.pieces(size % tile_width, tile_width):
                pl.when(tile == first + whole)(functools.partial(move, whole * tile_width + start, piece))

    kernel = launch(
        body,
        name="kv_cache_shift",
        target=target,
        blocks=num_rows // tile_rows * (new_tiles + old_tiles),
        out_type=jax.ShapeDtypeStruct((num_rows, width), args.stack.dtype),
        auto_barriers=False,
    )
    flat_stack = args.stack.reshape(len(args.stack), num_rows, width)
    flat_update = (
        args.update.reshape(num_rows, new_width) if new_width else jnp.zeros((1, 1), args.update.dtype)
    )
    shifted = kernel(flat_stack, flat_update, args.step.reshape(-1), args.layer[None])
    return args.stack.at[args.layer].set(shifted.reshape(args.stack.shape[1:]))
