"""RMSNorm over the last axis, quantised to int8 or fp8. Parameters are `[N]` or `[1]`."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.norm_steps import SMALLEST_SCALE, add, row_scale, sum_type
from jaxops._core.scaling import cast, is_fp8

__all__ = ["SMALLEST_SCALE", "add", "quant_rms_norm", "round_to", "row_scale", "sum_type"]


def quant_rms_norm(
    x: Array,
    residual: Array | None,
    gamma: Array,
    beta: Array | None,
    scale: Array | None,
    offset: Array | None,
    eps: Array,
    dtype: DTypeLike,
) -> tuple[Array, Array | None, Array | None]:
    """The values; each row's scale, if none is given; and the sum with the residual, if there is one."""

    def per_channel(parameter: Array | None) -> Array:
        return jnp.broadcast_to(jnp.float32(0 if parameter is None else parameter), x.shape)

    total = None if residual is None else add(x, residual)
    x = (x if total is None else total).astype(jnp.float32)
    y = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * per_channel(gamma) + per_channel(beta)
    if scale is not None:
        return round_to(y / per_channel(scale) + per_channel(offset), dtype), None, total
    scale = row_scale(jnp.max(jnp.abs(y), -1, keepdims=True, initial=0), dtype)
    return round_to(y / scale, dtype), scale, total


def round_to(x: Array, dtype: DTypeLike) -> Array:
    if is_fp8(dtype):
        return cast(x, dtype)
    return jnp.where(jnp.isnan(x), 0, jnp.clip(jnp.round(x), -128, 127)).astype(dtype)
