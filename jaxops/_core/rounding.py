"""Rounds float32 values that are in range, or NaN, to int8 and fp8."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.scaling import is_fp8


def saturate(x: Array, dtype: DTypeLike) -> Array:
    return jnp.clip(x, -448.0, 448.0) if is_fp8(dtype) else jnp.clip(x, -128.0, 127.0)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def round_to(x: Array, dtype: DTypeLike) -> Array:
    """Ties go to even. NaN becomes 0 in int8."""
    if is_fp8(dtype):
        return x.astype(dtype)
    # Floats near 1.5 * 2^23 are integers, so adding it rounds, and leaves the result in the low byte. A GPU
    # rounds and converts at an eighth of the rate of an addition, and a TPU takes ten operations for it.
    return _bits(jnp.where(x == x, x, 0.0) + 1.5 * 2**23).astype(jnp.int8)


def fp8_bits(x: Array) -> Array:
    """The bits of `x` rounded to e4m3fn, as int8, for where no instruction does it."""
    size = jnp.abs(x)
    # Drops 20 bits of the fraction, with ties to even, and moves the exponent's bias from 127 to 7.
    normal = ((_bits(size) + 0x7FFFF + ((_bits(size) >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = _bits(size + 2.0**14) & 0xF  # Floats near 2^14 are 2^-9 apart, as subnormal fp8 values are.
    code = jnp.where(x == x, jnp.where(size < 2.0**-6, subnormal, normal), 0x7F)
    return (code | ((_bits(x) >> 24) & 0x80)).astype(jnp.int8)
