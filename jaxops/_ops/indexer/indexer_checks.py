"""Argument checks that the indexers' functions share."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.top_k import Selection
from jaxops._core.jax_internals import checked
from jaxops._core.sizes import ceil_div
from jaxops._dispatch import checks
from jaxops._ops.indexer.kept import Request


def as_queries(queries: object, factors: object, *, fp8: bool, packed: bool = False) -> tuple[Array, Array]:
    q = as_heads(queries, "H", fp8=fp8, packed=packed)
    weights = checks.as_floats("weights", factors)
    rows = "tokens" if packed else "B, T"
    if weights.shape != q.shape[:-1]:
        expected = f"[{rows}, H], here {list(q.shape[:-1])}"
        raise ValueError(f"weights has shape {weights.shape} but q has {q.shape}; expected {expected}")
    return q, weights


def as_keys(keys: object, q: Array, *, fp8: bool) -> Array:
    k = checks.as_floats("k", checks.as_array("k", keys), fp8=fp8)
    if k.ndim != 3 or (len(k), k.shape[2]) != (len(q), q.shape[3]):
        expected = f"[B, S, D], here [{len(q)}, S, {q.shape[3]}]: all heads share one key"
        raise ValueError(f"k has shape {k.shape} but q has {q.shape}; expected {expected}")
    return k


def as_heads(queries: object, heads: str, *, fp8: bool, packed: bool = False) -> Array:
    q = checks.as_floats("q", checks.as_array("q", queries), fp8=fp8)
    checks.check_rank(
        "q, with q_offsets," if packed else "q", q, f"{'tokens' if packed else 'B, T'}, {heads}, D"
    )
    if 0 in q.shape[-2:]:
        raise ValueError(f"q has shape {q.shape}; expected at least one head, of a size above 0")
    return q


def as_request(
    top_k: object, sorted: object, keep_first: object, keep_last: object, block_size: object, capacity: int
) -> Request:
    """A block that is larger than the `capacity` holds the same keys as one of that size."""
    request = Request(
        Selection(checks.as_static_int("top_k", top_k, 0), checks.as_flag("sorted", sorted)),
        checks.as_static_int("keep_first", keep_first, 0),
        checks.as_static_int("keep_last", keep_last, 0),
        min(checks.as_static_int("block_size", block_size, 1), max(capacity, 1)),
    )
    if request.kept > request.selection.k:
        raise ValueError(
            f"keep_first and keep_last are {request.kept} together, but they count within top_k, "
            f"which is {top_k}"
        )
    return request


def as_candidates(candidates: object, block_size: object, q: Array) -> Array | None:
    if candidates is None:
        if checks.as_static_int("block_size", block_size, 1) > 1:
            raise ValueError(
                f"block_size is {block_size}, but it is the size of the candidates, and none were given; "
                "to select whole blocks, pool their keys and pass compression, or use block_indexer"
            )
        return None
    listed = checks.as_slots("candidates", candidates, q)
    return listed if listed.shape[-1] else jnp.full((*listed.shape[:-1], 1), -1, jnp.int32)


def listed_keys(candidates: Array | None, request: Request) -> int | None:
    """The longest list that an implementation is given."""
    if candidates is None:
        return None
    return max(candidates.shape[-1] * request.block_size, request.keep_first, request.keep_last)


def check_candidates(candidates: Array | None, capacity: int, block_size: int) -> Array | None:
    if candidates is None:
        return None
    blocks = ceil_div(capacity, block_size)
    message = f"candidates has an entry outside [0, {blocks}) that is not -1"
    return checked(candidates, (candidates >= -1) & (candidates < blocks), message)
