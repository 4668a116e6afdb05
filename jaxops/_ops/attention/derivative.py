"""The derivative rule of every trainable attention, whichever keys it takes.

An operator says which keys its queries see, with a `KeyChoice`. The rest is here: the plans of both passes,
the `custom_vjp` that ties them, and the gradients of the scale and of the sinks.
"""

import dataclasses
import functools
from typing import Any, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxops._core.args.attention_grad import AttentionGradArgs, Cotangents, Gradients, Trainable, sink_weights
from jaxops._core.args.range_attention import RangeSpec
from jaxops._core.args.record import Record, static
from jaxops._core.args.sparse import SparseSpec
from jaxops._core.chunks import chunk_shape, map_chunks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose, choose_for_later, resumed
from jaxops._dispatch.operator import Operator
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops import checkpoint_names
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._parallel.ring import Travel
from jaxops._parallel.sharding import as_cotangent, mesh_of

Pair = tuple[Array, Array]
"""An attention's output and its log-sum-exp."""
_Spec = TypeVar("_Spec", RangeSpec, SparseSpec)
_BackwardPlan = Plan[AttentionGradArgs[Any], Gradients]
_Saved = tuple[Trainable, Array, Array]

_CPU_CHUNK = 1 << 18  # There XLA stores the terms of a sum before it adds them.
_LEAST_EXPONENT = -6  # Under a scale of 2^-7 or more, `dq` is within float16's range.


class Operands(Record):
    """What an attention has gradients for."""

    q: Array
    k: Array
    v: Array | None
    """None if the values are the keys' first `value_dim` channels."""
    scale: Array
    sinks: Array
    value_dim: int = static()
    soft_cap: float | None = static()


class KeyChoice(Protocol):
    """A pytree that says which keys each query sees."""

    @property
    def is_empty(self) -> bool: ...

    def arguments(self, operands: Operands) -> Trainable:
        """The record that the operator's implementations take."""

    def ranges(self, q: Array, k: Array) -> tuple[Array, Array]:
        """The start and the end, `[B, ...]`, of ranges that hold all the keys that are seen, or 0 and 0."""


class KeyExchange(Travel, Protocol):
    """Runs the passes on one device, whose keys may be only a shard."""

    def forward(self, passes: "Passes", args: Any) -> Pair: ...

    def backward(self, passes: "Passes", args: AttentionGradArgs[Any]) -> Gradients: ...


@dataclasses.dataclass(frozen=True)
class Passes:
    """How a call runs, forward and backward."""

    forward: Plan[Any, Pair]
    backward: _BackwardPlan
    deterministic: bool
    has_sinks: bool
    scale_is_traced: bool
    exchange: KeyExchange | None
    """None if keys that are sharded by position are always gathered."""
    in_float32: "Passes | None" = None
    """The same for float32 queries, where `centred` needs that."""

    @classmethod
    def choose(
        cls,
        operators: tuple[Operator[_Spec, Any, Pair], Operator[_Spec, Any, Gradients]],
        implementation: Implementation | None,
        operands: Operands,
        spec: _Spec,
        *,
        deterministic: bool,
        sinks: object,
        scale: object,
        exchange: KeyExchange | None = None,
    ) -> Self:
        """`sinks` and `scale` are as the caller gave them."""
        arrays = (operands.q, operands.k)
        passes = cls(
            forward=choose(operators[0], implementation, arrays, spec),
            backward=choose_for_later(operators[1], implementation, arrays, spec),
            deterministic=deterministic,
            has_sinks=sinks is not None,
            scale_is_traced=any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(scale)),
            exchange=exchange,
        )
        if spec.soft_cap is None or spec.q_dtype == jnp.float32:
            return passes
        wide = spec._replace(q_dtype=jnp.dtype(jnp.float32))
        forward = choose_for_later(operators[0], implementation, arrays, wide)
        backward = choose_for_later(operators[1], implementation, arrays, wide)
        in_float32 = dataclasses.replace(passes, forward=forward, backward=backward)
        return dataclasses.replace(passes, in_float32=in_float32)


@functools.partial(jax.jit, static_argnums=0)
def attend(passes: Passes, keys: KeyChoice, operands: Operands) -> Pair:
    q = operands.q
    if keys.is_empty or 0 in (q.size, operands.k.size):
        rows = q.shape[:3]
        return jnp.zeros((*rows, operands.value_dim), q.dtype), jnp.broadcast_to(operands.sinks, rows)
    with mesh_of((operands, keys)):
        args = keys.arguments(operands)
        if not passes.has_sinks:
            return _attend(passes, args)
        return with_finite_sinks(lambda sinks: _attend(passes, args.replace(sinks=sinks)), args.sinks)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(passes: Passes, args: Trainable) -> Pair:
    with jax.named_scope(passes.forward.operator.name):
        if not passes.exchange:
            return passes.forward.run(args)
        return passes.forward.run(args, functools.partial(passes.exchange.forward, passes), passes.exchange)


def _forward(passes: Passes, args: Trainable) -> tuple[Pair, _Saved]:
    """The named results are both returned and saved, so that a checkpoint policy can keep them."""
    out, lse = (checkpoint_name(x, checkpoint_names.ATTENTION) for x in _attend(passes, args))
    return (out, lse), (args, out, lse)


def _backward(passes: Passes, saved: _Saved, cotangents: Pair) -> tuple[Trainable]:
    """The logits depend on the scale times the queries, so the scale's gradient follows from theirs.

    A small scale would leave nothing of that, so where it may have a gradient, most of it moves into them.
    """
    args, out, lse = saved
    dout, dlse = cotangents
    with resumed(passes.backward) as plan, mesh_of(saved):
        known = Cotangents(dout, dlse, out, lse, delta=call(_dot, plan, None, out, dout) - dlse)
        scale, factor = _split_scale(args.scale) if passes.scale_is_traced else (args.scale, None)
        rescaled = args.replace(q=_times(args.q, factor), scale=scale)
        dq, dk, dv = call(_gradients, plan, passes, AttentionGradArgs(known, rescaled, passes.deterministic))
        has_no_sink = args.sinks[None, None] == -jnp.inf
        dsinks = -jnp.where(has_no_sink, 0, sink_weights(args.sinks, lse) * known.delta)
        dscale = call(_dot, plan, None, dq, args.q).sum() / scale
        gradients = jax.tree.map(lambda _: None, args).replace(
            q=as_cotangent(_times(dq, factor), args.q),
            k=as_cotangent(dk, args.k),
            v=as_cotangent(dv, args.v),
            scale=as_cotangent(dscale, args.scale),
            sinks=as_cotangent(dsinks.sum((0, 1)), args.sinks),
        )
        return (gradients,)


_attend.defvjp(_forward, _backward)


def _gradients(plan: _BackwardPlan, passes: Passes, args: AttentionGradArgs[Trainable]) -> Gradients:
    if passes.exchange and plan == passes.backward:  # A second derivative asks for the reference's plan.
        dq, dk, dv = plan.run(args, functools.partial(passes.exchange.backward, passes), passes.exchange)
    else:
        dq, dk, dv = plan.run(args)
    return dq.astype(args.forward.q.dtype), dk, dv


def _split_scale(scale: Array) -> tuple[Array, Array]:
    """A scale that is not small, and the factor that makes it the given one: a power of two, or 0."""
    _, exponent = jnp.frexp(lax.stop_gradient(scale))
    power = jnp.ldexp(jnp.float32(1), jnp.minimum(exponent - _LEAST_EXPONENT, 0))
    return jnp.where(scale == 0, 1, scale / power), jnp.where(scale == 0, scale, power)


def _times(x: Array, factor: Array | None) -> Array:
    return x if factor is None else (x.astype(jnp.float32) * factor).astype(x.dtype)


def _dot(plan: _BackwardPlan, _: None, result: Array, given: Array) -> Array:
    """Over the last axis. Where a row has no key, `result` is 0 and `given` may be NaN."""

    def whole(result: Array, given: Array) -> Array:
        given = jnp.where((result == 0) & ~jnp.isfinite(given), 0, given)
        return (result.astype(jnp.float32) * given.astype(jnp.float32)).sum(-1)

    def in_chunks(*pair: Array) -> Array:
        shape = chunk_shape(pair[0].shape, max(_CPU_CHUNK // pair[0][0, 0].size, 1))
        return map_chunks(lambda chunk: whole(*map(chunk.queries_of, pair)), pair[0].shape, shape)

    if plan.target.platform != "cpu" or plan.implementation != "xla" or result.size <= _CPU_CHUNK:
        return whole(result, given)
    return plan.per_shard(in_chunks, "BTH", result="BTH", given="BTH")(result, given)
