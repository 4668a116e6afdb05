"""Conversion between real values and stored ones: `real = stored * scale`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def is_fp8(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1


def cast(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)`, except that fp8 saturates where a bare cast would give NaN or inf."""
    if is_fp8(dtype) and x.dtype != dtype:
        largest = float(jnp.finfo(dtype).max)
        x = jnp.clip(x.astype(jnp.float32), -largest, largest)
    return x.astype(dtype)


def quantize(x: Array, scale: Array | None, dtype: DTypeLike) -> Array:
    return cast(x if scale is None else x.astype(jnp.float32) / scale, dtype)


def dequantize(x: Array, scale: Array | None, dtype: DTypeLike) -> Array:
    return cast(x if scale is None else x.astype(jnp.float32) * scale, dtype)
