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
from jaxops._core.sizes import round_up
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
    num_sequences = math.prod(args.update.shape[: args.axis])
    lanes = math.prod(args.update.shape[args.axis + 1 :][-1:])
    num_rows, new_rows = (
        math.prod(shape[args.axis :]) // lanes for shape in (args.stack.shape[1:], args.update.shape)
    )
    block_lanes = min(round_up(lanes, TPU_LANES), 1024)
    block_rows = min(
        round_up(num_rows, 32), config_for(Config, target).block_elements // block_lanes // 32 * 32
    )
    skipped, rotation = divmod(new_rows, block_rows)

    def step_of(sequence: Array, step_ref: Ref) -> Array:
        return step_ref[div(sequence, num_sequences // args.step.size)]

    def body(step_ref: Ref, _layer: Ref, old_ref: Ref, update_ref: Ref, out_ref: Ref, wrapped: Ref) -> None:
        step = step_of(pl.program_id(0), step_ref)
        first_row = pl.program_id(2) * block_rows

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
            merged = jnp.where(first_row + row < new_rows, widen(update_ref[...]), old)
            out_ref[...] = merged.astype(out_ref.dtype)

    def old_block(
        sequence: Array, column: Array, i: Array, step_ref: Ref, layer_ref: Ref
    ) -> tuple[Array, ...]:
        source = jnp.where(step_of(sequence, step_ref) < 0, i, jnp.maximum(i - skipped, 0))
        return layer_ref[0], sequence, source, column

    block = (None, block_rows, block_lanes)
    # Later steps name the update's last block again, so it is not fetched again.
    last_new = max(new_rows - 1, 0) // block_rows
    flat_update = (
        args.update.reshape(num_sequences, new_rows, lanes)
        if new_rows
        else jnp.zeros((num_sequences, 1, lanes), args.stack.dtype)
    )
    shifted = launch(
        body,
        name="kv_cache_shift",
        target=target,
        out_shape=jax.ShapeDtypeStruct((num_sequences, num_rows, lanes), args.stack.dtype),
        parallel_axes=2,
        num_scalar_prefetch=2,
        grid=(num_sequences, pl.cdiv(lanes, block_lanes), pl.cdiv(num_rows, block_rows)),
        in_specs=[
            pl.BlockSpec((None, *block), old_block),
            pl.BlockSpec(block, lambda sequence, column, i, *_: (sequence, jnp.minimum(i, last_new), column)),
        ],
        out_specs=pl.BlockSpec(block, lambda sequence, column, i, *_: (sequence, i, column)),
        scratch_shapes=[pltpu.VMEM(block[1:], jax.eval_shape(widen, args.stack).dtype)],
    )(
        args.step.reshape(-1),
        args.layer[None],
        args.stack.reshape(len(args.stack), num_sequences, num_rows, lanes),
        flat_update,
    )
    return args.stack.at[args.layer].set(shifted.reshape(args.stack.shape[1:]))
