"""The contiguous cache. `step` is a scalar or has one entry per entry of axis 0."""

import jax.numpy as jnp
from jax import Array, lax


def kv_cache_update(cache: Array, update: Array, step: Array, axis: int) -> Array:
    step = lax.expand_dims(step, range(step.ndim, cache.ndim))
    row = lax.broadcasted_iota(jnp.int32, cache.shape, axis) - step
    written = (step >= 0) & (row >= 0) & (row < update.shape[axis])
    return jnp.where(written, jnp.take_along_axis(update, row, axis, mode="clip"), cache)


def kv_cache_shift(cache: Array, update: Array, step: Array, axis: int) -> Array:
    step = lax.expand_dims(step, range(step.ndim, cache.ndim))
    kept = jnp.where(step == 0, jnp.zeros_like(cache), cache)
    shifted = lax.slice_in_dim(jnp.concatenate([update, kept], axis), 0, cache.shape[axis], axis=axis)
    return jnp.where(step < 0, cache, shifted)
