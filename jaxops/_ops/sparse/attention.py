"""`sparse_attention`: each query attends to its own list of keys, with a hand-written backward pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.sparse import Cotangents, Sparse, sink_weights
from jaxops._core.chunks import chunk_shape, map_chunks
from jaxops._dispatch import checks
from jaxops._dispatch.call import Backward, call
from jaxops._dispatch.choice import Implementation, Plan, choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._ops.sparse import sparse_checks
from jaxops._parallel.per_shard import spread
from jaxops._parallel.sharding import as_cotangent, mesh_of
from jaxops._xla import sparse_attention as xla
from jaxops.reference import sparse_attention as reference

SPARSE_AXES = {"q": "BTH", "k": "BsH", "v": "BsH", "indices": "BT", "scale": "", "sinks": "H"}
_CPU_CHUNK = 1 << 18  # There XLA stores the terms of a sum before it adds them.


@refuses_symbolic_sizes
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | int,
    indices: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = True,
    implementation: Implementation | None = None,
) -> Any:
    """`softmax(scale * q @ k[indices].T) @ v[indices]`, with work and memory that follow `T * K`.

    No mask is applied: the indices are the mask. The reverse derivative covers `q`, `k`, `v`, `scale` and
    `sinks`, from the output and from the log-sum-exp.

    Args:
        q: `[B, T, H, D]`.
        k: `[B, S, G, D]`, with `H % G == 0`.
        v: `[B, S, G, Dv]`; or the int `Dv`, if the values are the keys' first `Dv` channels, as in DeepSeek's
            latent attention. An int is static.
        indices: `[B, T, K]`, one list for all heads, in any order. One outside `[0, S)` is an empty slot,
            and a repeated one counts each time. A row with no key gives 0.
        scale: The logits' factor, by default `D ** -0.5`.
        sinks: `[H]`, one more logit per head that joins the softmax's denominator only.
        return_lse: Whether to return the natural log-sum-exp too: float32 `[B, T, H]`, sinks included.
        deterministic: Whether the gradients of `k` and `v` have the same bits on every run. If False, a GPU
            adds them up with float atomics.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        `[B, T, H, Dv]` in the type of `q`, or that and the log-sum-exp.

    Example:
        >>> q, k = jnp.zeros((1, 1, 1, 1)), jnp.array([1.0, 100.0, 5.0]).reshape(1, 3, 1, 1)
        >>> jaxops.sparse_attention(q, k, k, indices=[[[2, -1, 0]]]).item()
        3.0
    """
    queries, keys = sparse_checks.as_queries_and_keys(q, k)
    values, value_dim = None, sparse_checks.as_channels("v", v, keys.shape[3])
    if value_dim is None:
        values = checks.as_floats("v", v)
        sparse_checks.check_values("v", values, "k", keys)
        value_dim = values.shape[3]
    slots = checks.as_slots("indices", indices, queries)
    problem = Sparse(queries, keys, values, slots, *sparse_checks.as_softmax(scale, sinks, queries))
    return_lse = checks.as_flag("return_lse", return_lse)

    heads = sparse_checks.on_one_device(problem.heads(value_dim), queries)
    plan = choose("sparse_attention", implementation, (queries, keys), heads)
    backward = Backward.choose("sparse_attention_grad", implementation, (queries, keys), heads)
    options = _Options(plan, backward, value_dim, checks.as_flag("deterministic", deterministic))
    out, lse = (_jitted if sinks is None else _jitted_with_sinks)(options, problem)
    return (out, lse) if return_lse else out


@dataclasses.dataclass(frozen=True)
class _Options:
    plan: Plan
    backward: Backward
    value_dim: int
    deterministic: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, problem: Sparse) -> tuple[Array, Array]:
    q, plan = problem.q, options.plan
    if 0 in (problem.indices.size, problem.k.size):
        out = jnp.zeros((*q.shape[:3], options.value_dim), q.dtype)
        return out, jnp.broadcast_to(problem.sinks, q.shape[:3])
    problem = problem._replace(indices=sparse_checks.check_indices(problem.indices, problem.k.shape[1]))
    attend = plan.resolve(functools.partial(xla.sparse_attention, target=plan.target), _attend_by_formula)
    run = spread(
        plan, lambda *fields: attend(Sparse(*fields), options.value_dim), ("BTH", "BTH"), **SPARSE_AXES
    )
    with jax.named_scope(plan.operator):
        return run(*problem)


def _forward(options: _Options, problem: Sparse) -> Any:
    results = _attend(options, problem)
    return results, (problem, *results)


def _backward(options: _Options, saved: tuple[Any, ...], cotangents: tuple[Array, Array]) -> tuple[Sparse]:
    (problem, out, lse), (dout, dlse) = saved, cotangents
    with options.backward.resumed() as plan, mesh_of(saved):
        delta = call(_dot, plan, None, out, dout) - dlse
        known = Cotangents(dout, dlse, out, lse, delta)
        dq, dk, dv = call(_gradient, plan, options.deterministic, problem, known)
        dsinks = -jnp.where(
            problem.sinks[None, None] == -jnp.inf, 0, sink_weights(problem.sinks, lse) * delta
        )
        # The logits are linear in both, so the scale's gradient follows from the queries'.
        dscale = call(_dot, plan, None, dq, problem.q).sum() / problem.scale
        return (Sparse._make(map(as_cotangent, (dq, dk, dv, None, dscale, dsinks.sum((0, 1))), problem)),)


def _dot(plan: Plan, _: None, result: Array, given: Array) -> Array:
    """Over the last axis. Where a row has no key, `result` is 0 and `given` may be NaN."""

    def whole(result: Array, given: Array) -> Array:
        given = jnp.where((result == 0) & ~jnp.isfinite(given), 0, given)
        return (result.astype(jnp.float32) * given.astype(jnp.float32)).sum(-1)

    def in_chunks(*pair: Array) -> Array:
        shape = chunk_shape(pair[0].shape, max(_CPU_CHUNK // pair[0][0, 0].size, 1))
        return map_chunks(lambda chunk: whole(*map(chunk.queries_of, pair)), pair[0].shape, shape)

    if plan.target.platform != "cpu" or plan.implementation != "xla" or result.size <= _CPU_CHUNK:
        return whole(result, given)
    return spread(plan, in_chunks, "BTH", result="BTH", given="BTH")(result, given)


def _gradient(
    plan: Plan, deterministic: bool, problem: Sparse, cotangents: Cotangents
) -> tuple[Array, Array, Array | None]:
    """`dk` and `dv` keep the implementation's type, so that devices add them up before they are rounded."""
    if 0 in (problem.indices.size, problem.k.size):
        return jax.tree.map(jnp.zeros_like, (problem.q, problem.k, problem.v))
    gradient = plan.resolve(
        functools.partial(xla.sparse_attention_grad, target=plan.target), _gradient_by_formula
    )

    def on_shard(*fields: Any) -> Any:
        count = len(cotangents)
        return gradient(Sparse(*fields[count:]), Cotangents(*fields[:count]), deterministic)

    results = ("=q", "=k") if problem.v is None else ("=q", "=k", "=v")
    run = spread(plan, on_shard, results, **dict.fromkeys(Cotangents._fields, "BTH"), **SPARSE_AXES)
    dq, dk, *dv = run(*cotangents, *problem)
    return dq.astype(problem.q.dtype), dk, dv[0] if dv else None


def _operands(problem: Sparse, value_dim: int) -> tuple[Array, Array, Array, Array, Array, Array]:
    v = problem.k[..., :value_dim] if problem.v is None else problem.v
    return problem.q, problem.k, v, problem.indices, problem.filled, problem.scale


def _attend_by_formula(problem: Sparse, value_dim: int) -> tuple[Array, Array]:
    return reference.sparse_attention(*_operands(problem, value_dim), problem.sinks)


def _gradient_by_formula(
    problem: Sparse, cotangents: Cotangents, _: bool
) -> tuple[Array, Array, Array | None]:
    value_dim = cotangents.dout.shape[3]
    dq, dk, dv = reference.sparse_attention_grad(
        *_operands(problem, value_dim), problem.sinks, *cotangents[:2]
    )
    return (dq, dk.at[..., :value_dim].add(dv), None) if problem.v is None else (dq, dk, dv)


@functools.partial(jax.jit, static_argnums=0)
def _jitted_with_sinks(options: _Options, problem: Sparse) -> tuple[Array, Array]:
    with mesh_of(problem):
        return with_finite_sinks(lambda sinks: _attend(options, problem._replace(sinks=sinks)), problem.sinks)


_attend.defvjp(_forward, _backward)
_jitted = jax.jit(_attend, static_argnums=0)
