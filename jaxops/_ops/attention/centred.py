"""An attention whose results keep float32's precision beside large offsets, from its own 16-bit kernels.

With `k = k' + a` and `v = v' + b`, the weights are those of `k'`, so

    out = out' + b
    lse = lse' + scale * q · a

The kernels see only `k'` and `v'`, and the offsets are added, and differentiated, in float32.

Under a soft cap the weights do depend on `a`. Such a call runs with float32 queries instead, which is slower.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._dispatch.choice import resumed
from jaxops._ops.attention.derivative import Pair
from jaxops._ops.attention.origins import Call
from jaxops._parallel.per_shard import per_shard

_EXPONENT_BITS = 0x7F800000


def centred_parts(call: Call, q: Array) -> list[Pair]:
    """float32 parts whose merge is the call's result: its keys', and its sink's.

    `q` is the call's queries in float32, in which the calls that share them add up their gradients.
    """
    if wide := call.passes.in_float32:
        with resumed(wide.forward):
            return [call.replace(passes=wide).on(q=q).run()]
    given = call.operands
    k, v, key_offset, value_offset = centre(given.k, given.v, *call.keys.ranges(given.q, given.k))
    no_sinks = jnp.full_like(given.sinks, -jnp.inf)
    out, lse = call.on(q=q.astype(given.q.dtype), k=k, v=v, sinks=no_sinks).run()

    labels = {"out": "BTH", "lse": "BTH", "q": "BTH", "k": "BH", "v": "BH", "scale": ""}
    restore = per_shard("merge_attention", _with_offsets, labels, ("BTH", "BTH"), is_reference=True)
    out, lse = restore(out, lse, q, key_offset, value_offset[..., : out.shape[3]], given.scale)
    return [(out, lse), (jnp.zeros_like(out), jnp.zeros_like(lse) + given.sinks[None, None])]


def centre(k: Array, v: Array | None, start: Array, end: Array) -> tuple[Array, Array | None, Array, Array]:
    """The keys and any values without their offsets, and then those. The queries' ranges are `[B, ...]`."""
    lists = tuple(range(1, start.ndim))
    key = jnp.arange(k.shape[1], dtype=jnp.int32)[None]
    first = jnp.where(end > start, start, key.size).min(lists, initial=key.size)
    is_seen = (key >= first[:, None]) & (key < end.max(lists, initial=0)[:, None])

    k, key_offset = _centred(k, is_seen)
    v, value_offset = (None, key_offset) if v is None else _centred(v, is_seen)
    return k, v, key_offset, value_offset


def for_each_head(x: Array, q: Array) -> Array:
    """`[B, G, D]` as `[B, 1, H, D]`."""
    return jnp.repeat(x, q.shape[2] // x.shape[1], 1)[:, None]


def _centred(x: Array, is_seen: Array) -> tuple[Array, Array]:
    """`x`, `[B, S, G, D]`, less an offset, `[B, G, D]`, that is subtracted from the seen rows exactly.

    A channel's offset is its value that is nearest to 0, or 0 if it has both signs, cut to a multiple of the
    spacing at its largest value. Each difference is then a smaller multiple of its own row's spacing.
    """
    wide = x.astype(jnp.float32)
    known = lax.stop_gradient(wide)
    counts = is_seen[..., None, None] & jnp.isfinite(known) & (known != 0)  # 0 less the offset is exact too.
    lowest, highest = jnp.where(counts, known, jnp.inf).min(1), jnp.where(counts, known, -jnp.inf).max(1)
    bits = lax.bitcast_convert_type(jnp.maximum(-lowest, highest), jnp.int32)
    spacing = lax.bitcast_convert_type(bits & _EXPONENT_BITS, jnp.float32) * float(jnp.finfo(x.dtype).eps)
    offset = jnp.trunc(jnp.clip(0.0, lowest, highest) / spacing) * spacing
    offset = jnp.where(jnp.isfinite(offset), offset, 0)
    return (wide - offset[:, None]).astype(x.dtype), offset


def _with_offsets(
    out: Array, lse: Array, q: Array, key_offset: Array, value_offset: Array, scale: Array
) -> Pair:
    a, b = (for_each_head(x, q) for x in (key_offset, value_offset))
    q = jnp.where((lse == -jnp.inf)[..., None], 0, q)  # A query with no key may hold NaN.
    return out.astype(jnp.float32) + b, lse + scale * (q * a).sum(3)
