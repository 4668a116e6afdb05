"""Argument checks that the attentions and the indexer's losses share."""

import math

import numpy as np
from jax import Array

from jaxops._core.args.sparse import SparseSpec
from jaxops._core.jax_internals import checked
from jaxops._core.pool import Pages
from jaxops._core.sizes import ceil_div
from jaxops._dispatch import checks
from jaxops._parallel.sharding import shard_of


def as_queries_and_keys(queries: object, keys: object) -> tuple[Array, Array]:
    q, k = checks.as_floats("q", queries), checks.as_floats("k", keys)
    checks.check_rank("q", q, "B, T, H, D")
    if k.ndim != 4 or (len(k), k.shape[3]) != (len(q), q.shape[3]):
        expected = f"[B, S, G, D], here [{len(q)}, S, G, {q.shape[3]}]"
        raise ValueError(f"k has shape {k.shape} but q has {q.shape}; expected {expected}")
    if math.prod(k.shape[:3]) >= 1 << 31:
        raise ValueError(f"k has shape {k.shape}; B * S * G must be below 2**31, so split the batch")
    check_heads(q, k.shape[2], "k ([B, S, G, D])")
    return q, k


def check_heads(q: Array, groups: int, source: str) -> None:
    if 0 in q.shape[-2:]:
        raise ValueError(f"q has shape {q.shape}; expected at least one head, of a size above 0")
    if groups == 0 or q.shape[-2] % groups:
        raise ValueError(f"q has {q.shape[-2]} heads, which is not a multiple of the {groups} in {source}")


def on_one_device(spec: SparseSpec, q: Array) -> SparseSpec:
    """What a kernel gets when the heads of `q` are sharded."""
    parts = q.shape[-2] // shard_of(q).shape[-2]
    if spec.groups == 1:
        return spec._replace(ratio=spec.ratio // parts)
    groups = max(spec.groups // parts, 1)
    return spec._replace(groups=groups, rows=spec.rows // spec.groups * groups)


def as_values(v: object, k: Array) -> tuple[Array | None, int]:
    """The values, or None if they are the keys' first channels, and their size."""
    if (channels := checks.as_channels("v", v, k.shape[3])) is not None:
        return None, channels
    values = checks.as_floats("v", v)
    check_same_tokens("v", values, "k", k)
    if values.shape[3] == 0:
        raise ValueError(f"v has shape {values.shape}; expected heads of a size above 0")
    return values, values.shape[3]


def check_same_tokens(name: str, v: Pages, k_name: str, k: Pages) -> None:
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"{name} has shape {v.shape} but {k_name} has {k.shape}; only the last axis may differ"
        )


def as_lists(given: object, block_size: object, q: Array, groups: int) -> tuple[Array, int]:
    """The indices and the block size. The indices have an axis of key heads only if there are several."""
    indices = checks.as_indices("indices", given)
    rows = q.shape[:-2]
    if indices.shape[:-1] not in (rows, (*rows, groups)):
        names, sizes = "B, T" if len(rows) == 2 else "tokens", ", ".join(map(str, rows))
        expected = f"[{names}, K] or [{names}, G, K], here [{sizes}, K] or [{sizes}, {groups}, K]"
        raise ValueError(f"indices has shape {indices.shape} but q has {q.shape}; expected {expected}")
    block_size = checks.as_static_int("block_size", block_size, 1)
    if block_size * max(indices.shape[-1], 1) >= 1 << 31:
        raise ValueError(f"block_size is {block_size}; a list of indices must stand for under 2**31 keys")
    return indices.squeeze(-2) if indices.shape[:-1] == (*rows, 1) else indices, block_size


def as_softmax(scale: object, sinks: object, q: Array) -> tuple[Array, Array]:
    """The scale, a float32 scalar, and the sinks, `[H]` with -inf for none."""
    heads, dim = q.shape[-2:]
    factor = checks.as_per_head("scale", dim**-0.5 if scale is None else scale).reshape(())
    logits = checks.as_per_head("sinks", -np.inf if sinks is None else sinks, heads, "q")
    return factor, logits if logits.shape == (heads,) else logits.reshape(1).repeat(heads)


def as_soft_cap(soft_cap: object) -> float | None:
    if soft_cap is None:
        return None
    checks.check_static("soft_cap", soft_cap)
    cap = checks.as_per_head("soft_cap", soft_cap).item()
    if not 0 < cap < math.inf:
        raise ValueError(f"soft_cap is {cap}; expected a finite number above 0, or None for no cap")
    return cap


def as_lse(given: object, q: Array) -> Array | None:
    if given is None:
        return None
    lse = checks.as_floats("lse", given)
    if lse.shape != q.shape[:3]:
        raise ValueError(f"lse has shape {lse.shape}; expected [B, T, H], here {list(q.shape[:3])}")
    return lse.astype(np.float32)


def check_indices(indices: Array, keys: int, block_size: int = 1) -> Array:
    blocks = ceil_div(keys, block_size)
    message = f"indices has an entry outside [0, {blocks}) that is not -1"
    return checked(indices, (indices >= -1) & (indices < blocks), message)
