"""A window on keys that are sharded by position: each device fetches the keys just before its own shard.

Those keys are its *halo*. One ordinary attention then runs on the halo and the shard, and the halo's gradient
goes back to its owners. What the first devices fetch comes from the ring's other end, and no query sees it.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.attention_grad import Gradients
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeAttentionGradArgs
from jaxops._ops.attention.derivative import Pair
from jaxops._ops.range_attention.ring import Backward, Forward
from jaxops._parallel.ring import Ring


def attend(ring: Ring, halo: int, forward: Forward, args: RangeAttentionArgs) -> Pair:
    return forward(_with_halo(ring, halo, args))


def gradients(ring: Ring, halo: int, backward: Backward, args: RangeAttentionGradArgs) -> Gradients:
    dq, *of_keys = backward(args.replace(forward=_with_halo(ring, halo, args.forward)))

    def send_home(gradient: Array) -> Array:
        own, end = gradient[:, halo:], halo
        for distance, keys in _pieces(halo, own.shape[1]):
            own = own.at[:, -keys:].add(ring.send(gradient[:, end - keys : end], -distance))
            end -= keys
        return own

    dk, dv = jax.tree.map(send_home, of_keys)
    return dq, dk, dv


def _with_halo(ring: Ring, halo: int, args: RangeAttentionArgs) -> RangeAttentionArgs:
    shard = args.spec.keys

    def extend(x: Array) -> Array:
        fetched = [ring.send(x[:, -keys:], distance) for distance, keys in _pieces(halo, shard)]
        return jnp.concatenate([*reversed(fetched), x], 1)

    k, v = jax.tree.map(extend, (args.k, args.v))
    return args.on_keys(k, v, first=ring.place * shard - halo)


def _pieces(halo: int, shard: int) -> list[tuple[int, int]]:
    """The distance of each device that has some of the halo, nearest first, and how many keys it has."""
    return [(i + 1, min(shard, left)) for i, left in enumerate(range(halo, 0, -shard))]
