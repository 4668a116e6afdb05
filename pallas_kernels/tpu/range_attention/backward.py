"""Range attention's backward pass for TPU.

One grid step owns a tile of rows, as in the forward pass. It keeps their `dq` in vector memory, and adds to
the float32 `dk` and `dv` of each block that they see: the sums are fetched while the block is multiplied, and
written back while the next one is. Tiles run in order, so the result is always repeatable. That is five
products for each block. With 512 rows, moving the sums takes about as long as the matrix unit does.

With 16-bit queries a first walk over the same blocks corrects `delta`, and what rounding drops from the
logits' gradients is multiplied too. That makes eight products, and the matrix unit bounds them.

As in FlashAttention-2 (arXiv:2307.08691), the weights are recomputed from the saved log-sum-exp.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.args.range_attention import RangeAttentionGradArgs
from jaxops._core.chunks import Chunk, scan_chunks
from jaxops._core.soft_cap import through_cap
from jaxops._core.target import Target
from jaxops.pallas_kernels.tpu.lib.launch import HBM, Ref, laid_out_as_whole, launch
from jaxops.pallas_kernels.tpu.lib.tiles import multiply, widen
from jaxops.pallas_kernels.tpu.range_attention.tiling import (
    BlockCopies,
    Tiling,
    for_each_block,
    masked_logits,
    seen_blocks,
)


def range_attention_grad(args: RangeAttentionGradArgs, target: Target) -> tuple[Array, Array, Array | None]:
    forward = args.forward
    spec = forward.spec
    tiling = Tiling.of(forward, target)
    stored = tiling.stored_keys(forward)

    def add_chunk(sums: list[Array], chunk: Chunk) -> tuple[list[Array], Array]:
        blocks, ranges = tiling.masks(forward, chunk)
        known = args.cotangents.part(chunk)
        fresh = jnp.broadcast_to(chunk.fresh[..., None], known.lse.shape).astype(jnp.float32)
        factors = jnp.stack([known.lse, known.delta, known.logits_total(forward.sinks), fresh], 3)
        sees = (chunk.queries_of(forward.end) > 0)[..., None, None]
        factors, q, dout = (jnp.where(sees, x, 0) for x in (factors, chunk.queries_of(forward.q), known.dout))
        q = tiling.as_operand(q)
        by_row = (ranges, tiling.as_rows(factors), q, tiling.as_operand(dout))
        inputs = (blocks, chunk.corner[0][None], forward.scale[None], *by_row, stored, sums)
        first_sum = len(jax.tree.leaves(inputs)) - len(sums)
        dq, *sums = launch(
            functools.partial(_kernel, corrects_delta=spec.q_dtype != jnp.float32, soft_cap=spec.soft_cap),
            name="range_attention_grad",
            target=target,
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, *sums)],
            num_scalar_prefetch=3,
            grid=tiling.grid,
            parallel_axes=2,
            aliases={first_sum + i: 1 + i for i in range(len(sums))},
            in_specs=[*map(tiling.tile_of, by_row), [HBM] * len(stored), [HBM] * len(sums)],
            out_specs=[tiling.tile_of(q), *[HBM] * len(sums)],
            scratch_shapes=[
                tiling.key_buffers(stored),
                tiling.key_buffers(sums),
                *(pltpu.VMEM((tiling.block_rows, width), jnp.float32) for width in (1, q.shape[3])),
            ],
        )(*inputs)
        return sums, laid_out_as_whole(tiling.as_queries(dq, spec.dim), target).astype(spec.q_dtype)

    zeros = [jnp.zeros(x.shape, jnp.float32) for x in stored]
    sums, dq = scan_chunks(add_chunk, zeros, forward.q.shape, tiling.chunk)
    dk, *dv = (
        x[:, :, : spec.keys, :dim].swapaxes(1, 2)
        for x, dim in zip(sums, (spec.dim, spec.value_dim), strict=False)
    )
    return dq, dk, dv[0] if dv else None


def _kernel(
    blocks_ref: Ref,
    first_sequence_ref: Ref,
    scale_ref: Ref,
    ranges_ref: Ref,
    factors_ref: Ref,
    q_ref: Ref,
    dout_ref: Ref,
    stored_refs: list[Ref],
    _: list[Ref],
    dq_ref: Ref,
    *refs: Any,
    corrects_delta: bool,
    soft_cap: float | None,
) -> None:
    """The sums are aliased to the results that follow `dq_ref`, and are read and written through those."""
    *sum_refs, key_scratch, sum_scratch, excess_ref, accumulator_ref = refs
    keys = BlockCopies.of(stored_refs, key_scratch, first_sequence_ref)
    sums = BlockCopies.of(sum_refs, sum_scratch, first_sequence_ref)
    first, stop = seen_blocks(blocks_ref)
    lse, delta, logits_total, fresh = (factors_ref[:, i : i + 1] for i in range(4))
    # A query that an earlier chunk had too must not add to the sums again.
    fresh_q, fresh_dout = ((widen(x[...]) * fresh).astype(x.dtype) for x in (q_ref, dout_ref))

    def recompute(
        block: Array, k: Array, v: Array, shortfall: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """The logits, the weights, and the logits' gradients."""
        logits = masked_logits(q_ref[...], k, block, ranges_ref, scale_ref[0], soft_cap)
        weights = jnp.exp(logits - lse)
        difference = multiply(dout_ref[...], v, (1, 1)) - delta
        return logits, weights, weights * (difference if shortfall is None else difference - shortfall)

    def add_excess(block: Array, k: Array, v: Array) -> None:
        excess_ref[...] += recompute(block, k, v)[2].sum(1, keepdims=True)

    if corrects_delta:  # The excess is `Cotangents.shortfall`.
        excess_ref[...] = -logits_total
        for_each_block(add_excess, first, stop, keys, dout_ref.shape[1])
    shortfall = excess_ref[...] if corrects_delta else None

    def finish_writing(block: Array) -> None:
        pl.when(block >= first)(lambda: sums.wait(block, to_hbm=True))

    def step(block: Array, k: Array, v: Array) -> None:
        finish_writing(block - 2)  # That block had this slot.
        sums.start(block)

        logits, weights, dlogits = recompute(block, k, v, shortfall)
        dlogits = through_cap(dlogits, logits, soft_cap) * scale_ref[0]
        dq = multiply(dlogits, k, (1, 0))
        if k.dtype == jnp.bfloat16:  # An offset that the keys share multiplies what rounding dropped.
            dq += multiply(dlogits - widen(dlogits.astype(jnp.bfloat16)), k, (1, 0))
        accumulator_ref[...] += dq
        dk = multiply(dlogits, fresh_q, (0, 0))
        dv = multiply(weights, fresh_dout, (0, 0))

        sums.wait(block)
        sums.buffers[0][block & 1] += dk
        sums.buffers[-1][block & 1, :, : dv.shape[1]] += dv  # Latent values have the keys' buffer.
        sums.start(block, to_hbm=True)

    accumulator_ref[...] = jnp.zeros(accumulator_ref.shape, jnp.float32)
    for_each_block(step, first, stop, keys, dout_ref.shape[1])
    dq_ref[...] = jnp.where(ranges_ref[:, 1:] > 0, accumulator_ref[...], 0.0).astype(dq_ref.dtype)
    finish_writing(stop - 2)
    finish_writing(stop - 1)
