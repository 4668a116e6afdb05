"""Argument checks that the indexer's functions share."""

from jax import Array

from jaxops._core.args.top_k import Selection
from jaxops._dispatch import checks


def as_queries(queries: object, factors: object, *, fp8: bool, packed: bool = False) -> tuple[Array, Array]:
    q = checks.as_floats("q", checks.as_array("q", queries), fp8=fp8)
    weights = checks.as_floats("weights", factors)
    rows = "tokens" if packed else "B, T"
    checks.check_rank("q, with q_offsets," if packed else "q", q, f"{rows}, H, D")
    if weights.shape != q.shape[:-1]:
        expected = f"[{rows}, H], here {list(q.shape[:-1])}"
        raise ValueError(f"weights has shape {weights.shape} but q has {q.shape}; expected {expected}")
    if 0 in q.shape[-2:]:
        raise ValueError(f"q has shape {q.shape}; expected at least one head, of a size above 0")
    return q, weights


def as_keys(keys: object, q: Array, *, fp8: bool) -> Array:
    k = checks.as_floats("k", checks.as_array("k", keys), fp8=fp8)
    if k.ndim != 3 or (len(k), k.shape[2]) != (len(q), q.shape[3]):
        expected = f"[B, S, D], here [{len(q)}, S, {q.shape[3]}]: all heads share one key"
        raise ValueError(f"k has shape {k.shape} but q has {q.shape}; expected {expected}")
    return k


def as_selection(top_k: object, sorted: object) -> Selection:
    return Selection(checks.as_static_int("top_k", top_k, 0), checks.as_flag("sorted", sorted))
