"""The normalised forms of sparse attention's calls, which every implementation takes. No array is empty."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.chunks import Chunk
from jaxops._core.pool import Pool


class Heads(NamedTuple):
    """What a kernel needs to know to say whether it supports a call."""

    q_dtype: jnp.dtype
    k_dtype: jnp.dtype
    v_dtype: jnp.dtype | None
    """None if the values are the keys' first channels, or if there are none."""
    groups: int
    ratio: int
    dim: int
    value_dim: int
    slots: int
    rows: int
    """How many vectors of `dim` channels the keys hold in all."""

    @classmethod
    def of(cls, q: Any, k: Any, v: Any, value_dim: int, slots: int, groups: int) -> "Heads":
        dtypes, (heads, dim) = (q.dtype, k.dtype, None if v is None else v.dtype), q.shape[2:]
        return cls(*dtypes, groups, heads // groups, dim, value_dim, slots, math.prod(k.shape[:-1]))


class Sparse(NamedTuple):
    q: Array
    """`[B, T, H, D]`."""
    k: Array
    """`[B, S, G, D]`."""
    v: Array | None
    """None if the values are the keys' first channels, or if there are none."""
    indices: Array
    """`[B, T, K]`, as the caller gave them."""
    scale: Array
    sinks: Array
    """`[H]`, -inf where there is none."""

    @property
    def filled(self) -> Array:
        return (self.indices >= 0) & (self.indices < self.k.shape[1])

    def heads(self, value_dim: int) -> Heads:
        return Heads.of(self.q, self.k, self.v, value_dim, self.indices.shape[2], self.k.shape[2])


class Cotangents(NamedTuple):
    """With `dweights = dout · v`, a slot's logit has the gradient `weight * (dweights - delta)`."""

    dout: Array
    dlse: Array
    out: Array
    lse: Array
    delta: Array
    """float32 `[B, T, H]`: `dout · out - dlse`. A 16-bit `out` makes this only an estimate."""

    def part(self, chunk: Chunk) -> "Cotangents":
        return Cotangents(*map(chunk.queries_of, self))

    def logits_total(self, sinks: Array) -> Array:
        """What the gradients of a head's logits add up to. With no sink and no `dlse`, it is 0."""
        return self.dlse + sink_weights(sinks, self.lse) * self.delta

    def corrected(self, excess: Array, sinks: Array) -> "Cotangents":
        """With the `delta` that makes them add up to that. `excess` is their sum under this `delta`.

        Where one key has nearly all the weight, or all share an offset, `dweights - delta` is a small
        difference of large numbers, which the rounding of `out` would swamp.
        """
        return self._replace(delta=self.delta + (excess - self.logits_total(sinks)))


def sink_weights(sinks: Array, lse: Array) -> Array:
    """Each head's share for its sink, like `lse`. It is 0 where there is none."""
    sinks = jnp.broadcast_to(sinks, lse.shape)
    exponent = jnp.where(sinks == -jnp.inf, -jnp.inf, sinks - lse)
    return jnp.exp(jnp.where(exponent > 0, 0, exponent))  # Rounding can put `lse` below a huge sink.


class PagedSparse(NamedTuple):
    q: Array
    k: Pool
    v: Pool | None
    layer: Array
    page: Array
    """`[B, T, K]`: each slot's page, or -1 if it is empty."""
    offset: Array
    """Each slot's token within its page."""
    logit_scale: Array
    """`[G]`: the softmax scale times the keys' fp8 scale."""
    v_scale: Array
    sinks: Array

    def heads(self, value_dim: int) -> Heads:
        return Heads.of(self.q, self.k, self.v, value_dim, self.page.shape[2], self.k.heads)


def filled_tiles(filled: Array, tile: int) -> Array:
    """How many tiles of `tile` slots reach the last filled one, along the last axis."""
    ends = jnp.arange(filled.shape[-1], dtype=jnp.int32) // tile + 1
    return jnp.where(filled, jnp.broadcast_to(ends, filled.shape), 0).max(-1)
