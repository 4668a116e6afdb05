"""Ring attention (arXiv:2310.01889): each device keeps its queries, and the shards of keys visit it in turn.

A *visit* is an attention of its own, over one shard, and the result is the merge of the visits. The shard for
the next visit is sent during this one. The shards go only as far as some query's range reaches.

The backward pass is that of the merge, and saves nothing from the forward pass. It makes two trips:

    out:   device i --> i + 1 --> ...    each visit's log-sum-exp and `dout · out`, which give its cotangents
    back:  device i <-- i + 1 <-- ...    each visit's gradients; `dk` and `dv` go home beside their shard

The first trip costs two products a pair. For that, each visit is a whole softmax to the kernels, so their
corrections of 16-bit rounding hold. A visit's keys and values are centred, as `attention/centred.py`
explains.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.attention_grad import Cotangents, Gradients
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeAttentionGradArgs
from jaxops._core.merge import merge
from jaxops._ops.attention.centred import centre, for_each_head
from jaxops._ops.attention.derivative import Pair
from jaxops._parallel.ring import Ring

Forward = Callable[[RangeAttentionArgs], Pair]
Backward = Callable[[RangeAttentionGradArgs], Gradients]
_Shard = tuple[Array, Array | None]
"""Keys and any values, or their gradients."""
_State = TypeVar("_State")


def attend(ring: Ring, forward: Forward, args: RangeAttentionArgs) -> Pair:
    def add_visit(hop: Array, shard: _Shard, merged: Pair) -> Pair:
        return _merge_two(merged, forward(_visit(ring, args, hop, shard)))

    (out, lse), _ = _go_out(ring, args, _hops(ring, args), add_visit, _only_sinks(args, args.value_dim))
    return out.astype(args.q.dtype), lse


class _Visits(NamedTuple):
    """What the trip out finds. An *effect* is `dout · out`, and all of these are float32."""

    lses: Array
    """`[hops, B, T, H]`."""
    effects: Array
    merged: Pair
    """The effect of the whole attention, `[B, T, H, 1]`, and its log-sum-exp."""


def gradients(ring: Ring, forward: Forward, backward: Backward, args: RangeAttentionGradArgs) -> Gradients:
    call = args.forward
    hops = _hops(ring, call)
    sees = (call.end > 0)[..., None]
    dout = jnp.where(sees[..., None], args.cotangents.dout, 0)

    def survey(hop: Array, shard: _Shard, visits: _Visits) -> _Visits:
        visit = _Centred.of(_visit(ring, call, hop, shard))
        out, lse = forward(visit.args)
        lse, effect = lse + visit.lse_offset(), _dot(dout, out) + visit.effect_offset(dout)
        merged = _merge_two(visits.merged, (effect[..., None], lse))
        return _Visits(visits.lses.at[hop].set(lse), visits.effects.at[hop].set(effect), merged)

    unvisited = jnp.zeros((ring.size, *dout.shape[:3]), jnp.float32)
    visits, furthest = _go_out(ring, call, hops, survey, _Visits(unvisited, unvisited, _only_sinks(call, 1)))
    effect_of_all, lse_of_all = visits.merged[0][..., 0], visits.merged[1]

    def differentiate(hop: Array, shard: _Shard) -> tuple[Array, _Shard]:
        visit = _Centred.of(_visit(ring, call, hop, shard))
        lse, effect = visits.lses[hop], visits.effects[hop]
        has_weight = lse != -jnp.inf
        share = jnp.where(has_weight, jnp.exp(lse - lse_of_all), 0)
        dlse = jnp.where(has_weight, share * (effect - effect_of_all + args.cotangents.dlse), 0)
        cotangents = Cotangents(
            dout=(share[..., None] * dout.astype(jnp.float32)).astype(dout.dtype),
            dlse=dlse,
            out=args.cotangents.out,  # Only `delta` is found from it.
            lse=lse - visit.lse_offset(),
            delta=share * (effect - visit.effect_offset(dout)) - dlse,
        )
        dq, dk, dv = backward(args.replace(cotangents=cotangents, forward=visit.args))
        dq = dq.astype(jnp.float32) + (call.scale * dlse)[..., None] * visit.key_offset
        return dq, jax.tree.map(lambda x: x.astype(jnp.float32), (dk, dv))

    def step_back(taken: Array, state: tuple[_Shard, Array, _Shard]) -> tuple[_Shard, Array, _Shard]:
        shard, dq, sums = state
        next_shard, arrived = ring.send((shard, sums), -1)
        own_dq, own = differentiate(hops - 1 - taken, shard)
        return next_shard, dq + own_dq, jax.tree.map(jnp.add, arrived, own)

    first = (ring.send(furthest, -1), *differentiate(hops, furthest))
    _, dq, (dk, dv) = lax.fori_loop(jnp.int32(0), hops, step_back, first)
    return dq.astype(call.q.dtype), dk, dv


def _go_out(
    ring: Ring,
    args: RangeAttentionArgs,
    hops: Array,
    visit: Callable[[Array, _Shard, _State], _State],
    state: _State,
) -> tuple[_State, _Shard]:
    """Visits this device's own shard and the `hops` before it. It returns the last of those too."""

    def step(hop: Array, carry: tuple[_Shard, _State]) -> tuple[_Shard, _State]:
        shard, state = carry
        return ring.send(shard, 1), visit(hop, shard, state)

    shard, state = lax.fori_loop(jnp.int32(0), hops, step, ((args.k, args.v), state))
    return visit(hops, shard, state), shard


def _hops(ring: Ring, args: RangeAttentionArgs) -> Array:
    """How far the shards must go for every query to meet its keys. It is the same on each device."""
    first, last = args.start // args.spec.keys, (args.end - 1) // args.spec.keys
    # The shard after a device's own is the last to reach it.
    needed = jnp.where((first <= ring.place) & (ring.place < last), -1, ring.place - first) % ring.size
    return ring.largest(jnp.where(args.end > 0, needed, 0).max())


def _visit(ring: Ring, args: RangeAttentionArgs, hop: Array, shard: _Shard) -> RangeAttentionArgs:
    """The attention over the shard that is here after `hop` hops."""
    first = (ring.place - hop) % ring.size * args.spec.keys
    return args.on_keys(*shard, first).replace(sinks=jnp.full_like(args.sinks, -jnp.inf))


def _only_sinks(args: RangeAttentionArgs, channels: int) -> Pair:
    """The attention before any visit."""
    rows = args.q.shape[:3]
    return jnp.zeros((*rows, channels), jnp.float32), jnp.broadcast_to(args.sinks, rows)


def _merge_two(one: Pair, other: Pair) -> Pair:
    return merge(*zip(one, other, strict=True))


def _dot(a: Array, b: Array) -> Array:
    return (a.astype(jnp.float32) * b.astype(jnp.float32)).sum(3)


class _Centred(NamedTuple):
    """A visit without the offsets that its keys and its values share, which are `[B, 1, H, channels]`."""

    args: RangeAttentionArgs
    key_offset: Array
    value_offset: Array

    @classmethod
    def of(cls, args: RangeAttentionArgs) -> "_Centred":
        if args.q.dtype == jnp.float32:  # Nothing is rounded, so the offsets may stay.
            zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
            return cls(args, zeros((1, 1, 1, args.spec.dim)), zeros((1, 1, 1, args.value_dim)))
        k, v, *offsets = centre(args.k, args.v, args.start, args.end)
        key_offset, value_offset = (for_each_head(x, args.q) for x in offsets)
        return cls(args.replace(k=k, v=v), key_offset, value_offset[..., : args.value_dim])

    def lse_offset(self) -> Array:
        sees = (self.args.end > 0)[..., None]  # A query with no key may hold NaN.
        return jnp.where(sees, self.args.scale * _dot(self.args.q, self.key_offset), 0)

    def effect_offset(self, dout: Array) -> Array:
        return _dot(dout, self.value_offset)
