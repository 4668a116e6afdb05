"""The norm on a CPU, where XLA stores a float32 copy of `x` for each reduction.

Large inputs go through in chunks of rows, so that those copies stay in the cache. Elsewhere XLA fuses the
formula, which then runs as it is.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.args.norm import NormArgs, NormResults
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks
from jaxops._core.norm_steps import add, row_scale
from jaxops._core.rounding import fp8_bits, round_to, saturate
from jaxops._core.scaling import is_fp8
from jaxops._core.target import Target

_CHUNK_ELEMENTS = 1 << 19
_MOST_IN_ONE_PIECE = 1 << 22  # Below this, the loop's slices cost more than they save.


def is_the_reference(target: Target) -> bool:
    """Whether the reference is the fastest that XLA has for this target."""
    return target.platform != "cpu" or target.devices > 1


def quant_rms_norm(args: NormArgs, target: Target) -> NormResults:
    x = args.x
    total = None if args.residual is None else add(x, args.residual)
    rows = x if total is None else total

    def normalize(rows: Array) -> tuple[Array, Array | None]:
        def per_channel(parameter: Array) -> Array:
            return lax.expand_dims(parameter.astype(jnp.float32), range(rows.ndim - 1))

        rows = rows.astype(jnp.float32)
        y = rows * lax.rsqrt(jnp.mean(rows * rows, -1, keepdims=True) + args.eps) * per_channel(args.gamma)
        y = y if args.beta is None else y + per_channel(args.beta)
        if args.scale is None:
            own = row_scale(jnp.abs(y).max(-1, keepdims=True), args.dtype)
            return _round_to_bytes(y * (1 / own), args.dtype), own
        y *= 1 / per_channel(args.scale)
        return _round_to_bytes(
            saturate(y if args.offset is None else y + per_channel(args.offset), args.dtype), args.dtype
        ), None

    if x.size <= _MOST_IN_ONE_PIECE:
        values, scales = normalize(rows)
        return lax.bitcast_convert_type(values, args.dtype), scales, total
    flat = rows.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])

    def normalize_chunk(chunk: Chunk) -> tuple[Array, Array | None]:
        return normalize(chunk.queries_of(flat))

    chunk = chunk_shape(flat.shape, max(_CHUNK_ELEMENTS // x.shape[-1], 1))
    results = map_chunks(normalize_chunk, flat.shape, chunk)
    values, scales = jax.tree.map(lambda result: result.reshape(*x.shape[:-1], -1), results)
    return lax.bitcast_convert_type(values, args.dtype), scales, total


def _round_to_bytes(y: Array, dtype: DTypeLike) -> Array:
    """XLA is slow to round to fp8, and would convert a whole fp8 result to write each chunk of it."""
    return fp8_bits(y) if is_fp8(dtype) else round_to(y, dtype)
