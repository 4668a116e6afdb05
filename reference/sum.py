"""The sum over some axes. The input is cast to `dtype` first, and floats add up in at least float32."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def sum(x: Array, axes: tuple[int, ...], dtype: DTypeLike) -> Array:
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    wide = jnp.float32 if narrow else dtype
    return jnp.sum(x.astype(dtype).astype(wide), axes, wide).astype(dtype)
