"""Shifts a contiguous cache by one update.

Each sequence is a `[rows, lanes]` matrix that moves down by a fixed number of rows. One grid step owns one
block of the result: it rotates one old block, and takes the rows that wrapped around from the step before.
Each byte is read once and written once, so memory bandwidth bounds it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.args.cache import KVCacheArgs, KVCacheSpec
from jaxops._core.config import config_for
from jaxops._core.pool import TPU_LANES
from jaxops._core.sizes import ceil_div, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref, launch, refusal
from jaxops.pallas_kernels.tpu.lib.tiles import div, widen


@dataclasses.dataclass(frozen=True)
class Config:
    block_elements: int = 1 << 18


def support(spec: KVCacheSpec, target: Target) -> Support:
    return Support(
        refusal(target, spec.cache.dtype),
        "XLA also shifts in one pass, and no measurement shows the kernel ahead",
    )


def kv_cache_shift(args: KVCacheArgs, target: Target) -> Array:
    stack = args.stack
    step = args.step
    sequences, lanes = (
        math.prod(args.update.shape[: args.axis]),
        math.prod(args.update.shape[args.axis + 1 :][-1:]),
    )
    rows, new = (math.prod(shape[args.axis :]) // lanes for shape in (stack.shape[1:], args.update.shape))
    block_lanes = min(round_up(lanes, TPU_LANES), 1024)
    block_rows = min(round_up(rows, 32), config_for(Config, target).block_elements // block_lanes // 32 * 32)
    skipped, rotation = divmod(new, block_rows)

    def step_of(sequence: Array, step_ref: Ref) -> Array:
        return step_ref[div(sequence, sequences // step.size)]

    def body(step_ref: Ref, _layer: Ref, old_ref: Ref, update_ref: Ref, out_ref: Ref, wrapped: Ref) -> None:
        step, first_row = step_of(pl.program_id(0), step_ref), pl.program_id(2) * block_rows

        @pl.when(step < 0)
        def _() -> None:
            out_ref[...] = old_ref[...]

        @pl.when(step >= 0)
        def _() -> None:
            row = lax.broadcasted_iota(jnp.int32, out_ref.shape, 0)
            old = widen(old_ref[...])
            if rotation:
                rotated = pltpu.roll(old, rotation, 0)
                old = jnp.where(row < rotation, wrapped[...], rotated)
                wrapped[...] = rotated
            old = jnp.where(step == 0, jnp.zeros_like(old), old)
            out_ref[...] = jnp.where(first_row + row < new, widen(update_ref[...]), old).astype(out_ref.dtype)

    def old_block(
        sequence: Array, column: Array, i: Array, step_ref: Ref, layer_ref: Ref
    ) -> tuple[Array, ...]:
        source = jnp.where(step_of(sequence, step_ref) < 0, i, jnp.maximum(i - skipped, 0))
        return layer_ref[0], sequence, source, column

    block = (None, block_rows, block_lanes)
    last_new = max(new - 1, 0) // block_rows  # Later steps name this block again, so it is not fetched again.
    flat_update = (
        args.update.reshape(sequences, new, lanes) if new else jnp.zeros((sequences, 1, lanes), stack.dtype)
    )
    shifted = launch(
        body,
        name="kv_cache_shift",
        target=target,
        out_shape=jax.ShapeDtypeStruct((sequences, rows, lanes), stack.dtype),
        parallel_axes=2,
        num_scalar_prefetch=2,
        grid=(sequences, ceil_div(lanes, block_lanes), ceil_div(rows, block_rows)),
        in_specs=[
            pl.BlockSpec((None, *block), old_block),
            pl.BlockSpec(block, lambda sequence, column, i, *_: (sequence, jnp.minimum(i, last_new), column)),
        ],
        out_specs=pl.BlockSpec(block, lambda sequence, column, i, *_: (sequence, i, column)),
        scratch_shapes=[pltpu.VMEM(block[1:], jax.eval_shape(widen, stack).dtype)],
    )(step.reshape(-1), args.layer[None], stack.reshape(len(stack), sequences, rows, lanes), flat_update)
    return stack.at[args.layer].set(shifted.reshape(stack.shape[1:]))
