"""The parts of a backward rule that are the same for every softmax attention, whichever keys it takes."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxops._core.args.sparse import Cotangents, sink_weights
from jaxops._core.chunks import chunk_shape, map_chunks
from jaxops._dispatch.call import call
from jaxops._dispatch.plan import Plan
from jaxops._ops import checkpoint_names
from jaxops._parallel.sharding import as_cotangent

_CPU_CHUNK = 1 << 18  # There XLA stores the terms of a sum before it adds them.
_LEAST_EXPONENT = -6  # Under a scale of 2^-7 or more, `dq` is within float16's range.


class _Differentiable(Protocol):
    """The fields of an attention's arguments that have a gradient."""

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
    def replace(self, **changes: Any) -> Self: ...


_Args = TypeVar("_Args", bound=_Differentiable)


def is_traced(scale: Any) -> bool:
    """Whether the scale, as the caller gave it, can have a gradient."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(scale))


def named_results(out: Array, lse: Array) -> tuple[Array, Array]:
    """A forward rule returns and saves these, so that a checkpoint policy can keep them."""
    return checkpoint_name(out, checkpoint_names.ATTENTION), checkpoint_name(lse, checkpoint_names.ATTENTION)


def gather_cotangents(plan: Plan[Any, Any], out: Array, lse: Array, dout: Array, dlse: Array) -> Cotangents:
    return Cotangents(dout, dlse, out, lse, delta=call(_dot, plan, None, out, dout) - dlse)


def all_gradients(
    plan: Plan[Any, Any],
    args: _Args,
    known: Cotangents,
    differentiate: Callable[[_Args], tuple[Array, Array, Array | None]],
    scale_is_traced: bool,
) -> dict[str, Any]:
    """Each gradient as a backward rule returns it, by its field. `differentiate` gives `dq`, `dk` and `dv`.

    The logits are linear in the scale and in the queries, so the scale's gradient follows from theirs. A
    small scale would leave nothing of that, so where it may have a gradient, most of it moves into them.
    """
    scale, factor = _split_scale(args.scale) if scale_is_traced else (args.scale, None)
    dq, dk, dv = differentiate(args.replace(q=_times(args.q, factor), scale=scale))
    has_no_sink = args.sinks[None, None] == -jnp.inf
    dsinks = -jnp.where(has_no_sink, 0, sink_weights(args.sinks, known.lse) * known.delta)
    dscale = call(_dot, plan, None, dq, args.q).sum() / scale
    return {
        "q": as_cotangent(_times(dq, factor), args.q),
        "k": as_cotangent(dk, args.k),
        "v": as_cotangent(dv, args.v),
        "scale": as_cotangent(dscale, args.scale),
        "sinks": as_cotangent(dsinks.sum((0, 1)), args.sinks),
    }


def _split_scale(scale: Array) -> tuple[Array, Array]:
    """A scale that is not small, and the factor that makes it the given one: a power of two, or 0."""
    _, exponent = jnp.frexp(lax.stop_gradient(scale))
    power = jnp.ldexp(jnp.float32(1), jnp.minimum(exponent - _LEAST_EXPONENT, 0))
    return jnp.where(scale == 0, 1, scale / power), jnp.where(scale == 0, scale, power)


def _times(x: Array, factor: Array | None) -> Array:
    return x if factor is None else (x.astype(jnp.float32) * factor).astype(x.dtype)


def _dot(plan: Plan[Any, Any], _: None, result: Array, given: Array) -> Array:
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
