"""Range attention's forward pass for TPU.

One grid step owns a tile of rows, and runs an online softmax over the blocks of keys that they see. The
matrix unit bounds wide heads, and the exponentials narrow ones.

It follows FlashAttention-2 (arXiv:2307.08691).
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.args.range_attention import RangeAttentionArgs
from jaxops._core.chunks import Chunk, map_chunks
from jaxops._core.pool import TPU_LANES
from jaxops._core.sizes import round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.common.softmax import FLOOR
from jaxops.pallas_kernels.tpu.lib.launch import HBM, Ref, laid_out_as_whole, launch
from jaxops.pallas_kernels.tpu.lib.softmax import Softmax
from jaxops.pallas_kernels.tpu.lib.tiles import multiply
from jaxops.pallas_kernels.tpu.range_attention.tiling import (
    BlockCopies,
    CopyScratch,
    Tiling,
    for_each_block,
    masked_logits,
    seen_blocks,
)


def range_attention(args: RangeAttentionArgs, target: Target) -> tuple[Array, Array]:
    tiling = Tiling.of(args, target)
    stored = tiling.stored_keys(args)
    sinks = tiling.as_rows(jnp.broadcast_to(args.sinks[:, None], (*tiling.chunk, len(args.sinks), 1)))
    widths = (round_up(args.value_dim, TPU_LANES), 1)
    results = [
        jax.ShapeDtypeStruct((*sinks.shape[:3], width), dtype)
        for width, dtype in zip(widths, (tiling.dtype, jnp.float32), strict=True)
    ]

    def attend(chunk: Chunk) -> tuple[Array, Array]:
        blocks, ranges = tiling.masks(args, chunk)
        by_row = (ranges, sinks, tiling.as_operand(chunk.queries_of(args.q)))
        out, lse = launch(
            functools.partial(_kernel, soft_cap=args.soft_cap),
            name="range_attention",
            target=target,
            out_shape=results,
            num_scalar_prefetch=3,
            grid=tiling.grid,
            parallel_axes=3,
            in_specs=[*map(tiling.tile_of, by_row), [HBM] * len(stored)],
            out_specs=list(map(tiling.tile_of, results)),
            scratch_shapes=[
                tiling.key_buffers(stored),
                *(pltpu.VMEM((tiling.block_rows, width), jnp.float32) for width in (1, 1, widths[0])),
            ],
        )(blocks, chunk.corner[0][None], args.scale[None], *by_row, stored)
        out = laid_out_as_whole(tiling.as_queries(out, args.value_dim), target)
        return out.astype(args.q.dtype), tiling.as_queries(lse, 1)[..., 0]

    return map_chunks(attend, args.q.shape, tiling.chunk)


def _kernel(
    blocks_ref: Ref,
    first_sequence_ref: Ref,
    scale_ref: Ref,
    ranges_ref: Ref,
    sinks_ref: Ref,
    q_ref: Ref,
    stored_refs: list[Ref],
    out_ref: Ref,
    lse_ref: Ref,
    key_scratch: CopyScratch,
    max_ref: Ref,
    denominator_ref: Ref,
    accumulator_ref: Ref,
    *,
    soft_cap: float | None,
) -> None:
    # A sink is a logit with no value, so it is the softmax's initial state.
    max_ref[...] = jnp.maximum(sinks_ref[...], FLOOR)
    denominator_ref[...] = jnp.exp(sinks_ref[...] - max_ref[...])
    accumulator_ref[...] = jnp.zeros(accumulator_ref.shape, jnp.float32)

    def step(block: Array, k: Array, v: Array) -> None:
        softmax = Softmax(max_ref, denominator_ref)
        update = softmax.add(masked_logits(q_ref[...], k, block, ranges_ref, scale_ref[0], soft_cap))
        max_ref[...] = update.running_max
        denominator_ref[...] = softmax.denominator_after(update)
        accumulator_ref[...] = accumulator_ref[...] * update.rescale + multiply(update.weights[0], v, (1, 0))

    keys = BlockCopies.of(stored_refs, key_scratch, first_sequence_ref)
    for_each_block(step, *seen_blocks(blocks_ref), keys, out_ref.shape[1])

    denominator = denominator_ref[...]
    out = jnp.where(ranges_ref[:, 1:] > 0, accumulator_ref[...] * (1 / denominator), 0.0)
    out_ref[...] = out.astype(out_ref.dtype)
    lse_ref[...] = max_ref[...] + jnp.log(denominator)
