"""The rules of the quantised norm that every implementation applies alike."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.scaling import is_fp8

SMALLEST_SCALE = 2.0**-126  # The least normal float32, whose reciprocal is still finite.


def sum_type(x: DTypeLike, residual: DTypeLike) -> DTypeLike:
    return x if x == residual else jnp.float32


def add(x: Array, residual: Array) -> Array:
    return (x.astype(jnp.float32) + residual.astype(jnp.float32)).astype(sum_type(x.dtype, residual.dtype))


def row_scale(largest: Array, dtype: DTypeLike) -> Array:
    return jnp.maximum(largest / (448 if is_fp8(dtype) else 127), SMALLEST_SCALE)
