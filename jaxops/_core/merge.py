"""Joins attentions over disjoint sets of keys by their log-sum-exps, as Flash-Decoding does.

This is the one merge in jnp. The GPU's `merge_splits` and the C++ do the same on parts that they alone can
find, since how many each row has depends on the live lengths.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

_Parts = tuple[list[Array], list[Array]]


def merge(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """The float32 output and log-sum-exp. A part whose log-sum-exp is -inf adds nothing, not even a NaN."""
    lses = [lse.astype(jnp.float32) for lse in lses]
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, lses))
    # An infinite sink outweighs everything, and `inf - inf` would be NaN.
    weights = [jnp.exp(jnp.where(jnp.isinf(largest) & (x == largest), 0, x - largest)) for x in lses]
    denominator = functools.reduce(jnp.add, weights)
    wide = [
        jnp.where((lse == -jnp.inf)[..., None], 0, out.astype(jnp.float32))
        for out, lse in zip(outs, lses, strict=True)
    ]
    merged = _mean(wide, [(weight / denominator)[..., None] for weight in weights])
    return merged, jnp.where(largest == -jnp.inf, -jnp.inf, largest + jnp.log(denominator))


@jax.custom_jvp
def _mean(outs: list[Array], shares: list[Array]) -> Array:
    """`shares` add up to 1."""
    return functools.reduce(jnp.add, map(jnp.multiply, shares, outs))


@_mean.defjvp
def _derivative_of_mean(primals: _Parts, tangents: _Parts) -> tuple[Array, Array]:
    """The shares' tangents add up to 0, so an offset can be taken out of the outputs before they meet.

    It is the output of the heaviest part. The mean would serve too, but XLA would store it whole in float32.
    """
    outs, shares = primals
    heaviest = functools.reduce(jnp.maximum, shares)
    offset = outs[0]
    for out, share in zip(outs[1:], shares[1:], strict=True):
        offset = jnp.where(share == heaviest, out, offset)
    terms = zip(outs, shares, *tangents, strict=True)
    tangent = functools.reduce(jnp.add, (w * dout + dw * (out - offset) for out, w, dout, dw in terms))
    return _mean(outs, shares), tangent
