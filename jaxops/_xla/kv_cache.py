"""Writes into a stack of contiguous caches, touching only the rows that change."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.cache import KVCacheArgs
from jaxops._core.target import Target


def kv_cache_update(args: KVCacheArgs, target: Target) -> Array:
    write = _scatter_rows if args.step.ndim else _update_window
    return write(args.stack, args.update, args.step, args.layer, args.axis)


def _update_window(stack: Array, update: Array, step: Array, layer: Array, axis: int) -> Array:
    """`dynamic_update_slice` slides an overhanging window back inside, so that part keeps its old rows."""
    count = update.shape[axis]
    start = jnp.clip(step, 0, stack.shape[1 + axis] - count)
    corner = [layer, *(start if a == axis else jnp.int32(0) for a in range(update.ndim))]
    old = lax.dynamic_slice(stack, corner, (1, *update.shape))[0]
    written = (step >= 0) & (lax.broadcasted_iota(jnp.int32, update.shape, axis) >= step - start)
    window = lax.select(written, jnp.roll(update, step - start, axis), old)
    return lax.dynamic_update_slice(stack, window[None], corner)


def _scatter_rows(stack: Array, update: Array, step: Array, layer: Array, axis: int) -> Array:
    """One window per entry is a scatter. It is written as one, because `vmap` would transpose the stack."""
    length = stack.shape[1 + axis]
    position = step[:, None] + jnp.arange(update.shape[axis], dtype=jnp.int32)[None]
    position = jnp.where(step[:, None] < 0, length, position)
    entry = jnp.arange(len(step), dtype=jnp.int32)[:, None]
    index = (layer, entry, *[slice(None)] * (axis - 1), position)
    return stack.at[index].set(jnp.moveaxis(update, axis, 1), mode="drop")
