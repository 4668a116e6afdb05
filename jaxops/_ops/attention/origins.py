"""Remembers which call gave a 16-bit `(out, lse)` while it is traced, for `merge_attention`'s derivative.

The derivative of a merge needs more than the pair holds. It subtracts the parts' outputs from each other, and
adds up their `dq`. An offset that the values or the keys share cancels in both, but only after each part has
been rounded with it. So the merge differentiates the calls themselves, with the offsets taken out.

The pair must stay a plain tuple of arrays, which JAX matches against cotangents, carries and shardings. So
its origin is kept beside it, until its tracer is gone. A pair that has passed through any other operation,
such as the boundary of a `jit`, has none.
"""

import weakref
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import Record, static
from jaxops._ops.attention.derivative import KeyChoice, Operands, Pair, Passes, attend


class Call(Record):
    """One call of an attention, which can be made again on other operands."""

    keys: KeyChoice
    operands: Operands
    passes: Passes = static()

    def run(self) -> Pair:
        return attend(self.passes, self.keys, self.operands)

    def on(self, **operands: Array | None) -> Self:
        return self.replace(operands=self.operands.replace(**operands))


Origin = Sequence[Call | Pair]
"""What a pair is the merge of."""

_origins: dict[int, tuple[Array, Origin]] = {}  # By the `id` of `out`, since tracers have no hash.


def attend_and_remember(call: Call, return_lse: bool) -> Array | Pair:
    """What an attention returns. Only a pair can be merged, and an empty call has no offsets."""
    out, lse = call.run()
    if not return_lse:
        return out
    if call.operands.q.size and call.operands.k.size:
        remember(out, lse, [call])
    return out, lse


def remember(out: Array, lse: Array, origin: Origin) -> None:
    """Only a tracer can be differentiated, and float32 loses nothing that matters."""
    if isinstance(out, jax.core.Tracer) and out.dtype != jnp.float32:
        _origins[id(out)] = lse, origin
        weakref.finalize(out, _origins.pop, id(out), None)


def origin_of(out: Array, lse: Array) -> Origin:
    known_lse, origin = _origins.get(id(out), (None, ()))
    return origin if known_lse is lse else [(out, lse)]
