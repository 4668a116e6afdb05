"""`merge_attention`: joins attentions over disjoint sets of keys. It has no kernel: XLA fuses it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.merge import merge
from jaxops._dispatch import checks
from jaxops._ops.attention.centred import centred_parts
from jaxops._ops.attention.derivative import Pair
from jaxops._ops.attention.origins import Call, Origin, origin_of, remember
from jaxops._parallel.sharding import mesh_of

_PullBack = Callable[[Pair], tuple[Origin]]


def merge_attention(*parts: tuple[ArrayLike, ArrayLike]) -> tuple[Array, Array]:
    """The attention over the keys of all the parts: `Σ_i exp(lse_i - lse) * out_i`, and its `lse`.

    A part whose log-sum-exp is -inf adds nothing, whatever its output holds. Where all are such, the result
    is `(0, -inf)` and every gradient is 0. A sink is a key too, so give it to one part only.

    For an exact 16-bit gradient, pass the results of `range_attention`, `sparse_attention` or this function
    as they are, within one traced function. The merge is then differentiated together with those calls.

    Args:
        parts: `(out, lse)` pairs, as any attention here gives with `return_lse=True`. Each `out` is
            `[..., Dv]` and each `lse` is `[...]`.

    Returns:
        The output, in the parts' type or in float32 if they differ, and the float32 log-sum-exp.

    Examples:
        >>> near, far = (jnp.array([[1.0]]), jnp.array([0.0])), (jnp.array([[5.0]]), jnp.array([0.0]))
        >>> jaxops.merge_attention(near, far)[0].item()
        3.0
    """
    if not parts:
        raise TypeError("merge_attention got no parts; expected at least one pair (out, lse)")
    outs, lses = zip(*(_as_part(f"parts[{i}]", part) for i, part in enumerate(parts)), strict=True)
    for i, out in enumerate(outs):
        if out.shape != outs[0].shape:
            raise ValueError(
                f"out of parts[{i}] has shape {out.shape} but that of parts[0] has {outs[0].shape}"
            )
    origin = [source for part in zip(outs, lses, strict=True) for source in origin_of(*part)]
    if not any(isinstance(source, Call) for source in origin):
        return _merge(outs, lses)
    # Each call's queries, by the first call that has the same.
    queries = [id(source.operands.q) if isinstance(source, Call) else None for source in origin]
    out, lse = _merge_calls(tuple(map(queries.index, queries)), origin, *lax.stop_gradient((outs, lses)))
    remember(out, lse, origin)
    return out, lse


def _as_part(name: str, part: object) -> Pair:
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise TypeError(
            f"{name} is a {type(part).__name__}; expected a pair (out, lse), from return_lse=True"
        )
    out, lse = checks.as_floats(f"out of {name}", part[0]), checks.as_floats(f"lse of {name}", part[1])
    if not out.ndim or lse.shape != out.shape[:-1]:
        raise ValueError(
            f"lse of {name} has shape {lse.shape} but its out has {out.shape}; expected [...] and [..., Dv]"
        )
    return out, lse


def _merged_type(outs: tuple[Array, ...]) -> DTypeLike:
    return outs[0].dtype if all(out.dtype == outs[0].dtype for out in outs) else jnp.float32


@jax.jit
def _merge(outs: tuple[Array, ...], lses: tuple[Array, ...]) -> Pair:
    with mesh_of((outs, lses)):
        out, lse = merge(outs, lses)
        return out.astype(_merged_type(outs)), lse


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _merge_calls(
    same_queries: tuple[int, ...], origin: Origin, outs: tuple[Array, ...], lses: tuple[Array, ...]
) -> Pair:
    """`_merge(outs, lses)`, with the derivative of their `origin`."""
    return _merge(outs, lses)


def _forward(
    same_queries: tuple[int, ...], origin: Origin, outs: tuple[Array, ...], lses: tuple[Array, ...]
) -> tuple[Pair, _PullBack]:
    """The calls' own results go unused, so under `jit` each attention still runs once."""
    return jax.vjp(functools.partial(_merge_centred, same_queries, _merged_type(outs)), origin)


def _backward(_: tuple[int, ...], pull_back: _PullBack, cotangents: Pair) -> tuple[Origin, None, None]:
    return *pull_back(cotangents), None, None


_merge_calls.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _merge_centred(same_queries: tuple[int, ...], dtype: DTypeLike, origin: Origin) -> Pair:
    with mesh_of(origin):
        queries = {i: x.operands.q.astype(jnp.float32) for i, x in enumerate(origin) if isinstance(x, Call)}
        parts = []
        for source, first in zip(origin, same_queries, strict=True):
            parts += centred_parts(source, queries[first]) if isinstance(source, Call) else [source]
        out, lse = _merge(*zip(*parts, strict=True))
        return out.astype(dtype), lse
