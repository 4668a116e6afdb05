"""The arguments of an attention's backward pass, whichever keys it takes."""

from typing import Generic, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import Record, ResultAxes, axes, nested, static
from jaxops._core.chunks import Chunk

Gradients = tuple[Array, Array, Array | None]
"""`dq`, `dk` and any `dv`. The last two may be float32, so that devices add them up before rounding."""


class Trainable(Protocol):
    """What the forward records of range attention and of sparse attention have in common."""

    @property
    def q(self) -> Array: ...
    @property
    def k(self) -> Array: ...
    @property
    def v(self) -> Array | None: ...
    @property
    def scale(self) -> Array: ...
    @property
    def sinks(self) -> Array: ...
    @property
    def value_dim(self) -> int: ...
    def replace(self, **changes: object) -> Self: ...


Forward = TypeVar("Forward", bound=Trainable)


class Cotangents(Record):
    """With `dweights = dout · v`, a slot's logit has the gradient `weight * (dweights - delta)`.

    With a soft cap, that and all below is said of the capped logits.
    """

    dout: Array = axes("BTH")
    dlse: Array = axes("BTH")
    out: Array = axes("BTH")
    lse: Array = axes("BTH")
    delta: Array = axes("BTH")
    """float32 `[B, T, H]`: `dout · out - dlse`. A 16-bit `out` makes this only an estimate."""

    def part(self, chunk: Chunk) -> Self:
        return jax.tree.map(chunk.queries_of, self)

    def logits_total(self, sinks: Array) -> Array:
        """What the gradients of a head's logits add up to. With no sink and no `dlse`, it is 0."""
        return self.dlse + sink_weights(sinks, self.lse) * self.delta

    def shortfall(self, excess: Array, sinks: Array) -> Array:
        """What `delta` lacks for them to add up to that. `excess` is their sum under this `delta`.

        Where one key has nearly all the weight, or all share an offset, `dweights - delta` is a small
        difference of large numbers, which the rounding of `out` would swamp. Subtract the shortfall from
        that difference: added to a large `delta`, its own last bits would be lost.
        """
        return excess - self.logits_total(sinks)


def sink_weights(sinks: Array, lse: Array) -> Array:
    """Each head's share for its sink, like `lse`. It is 0 where there is none."""
    sinks = jnp.broadcast_to(sinks, lse.shape)
    exponent = jnp.where(sinks == -jnp.inf, -jnp.inf, sinks - lse)
    return jnp.exp(jnp.where(exponent > 0, 0, exponent))  # Rounding can put `lse` below a huge sink.


class AttentionGradArgs(Generic[Forward], Record):
    cotangents: Cotangents = nested()
    forward: Forward = nested()
    deterministic: bool = static()

    @property
    def result_axes(self) -> ResultAxes:
        return "=q", "=k", None if self.forward.v is None else "=v"
