"""Ascend's lightning indexer and its gradient. Every layout, mode and band becomes one `key_range`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.jax_internals import checked
from jaxops._core.ragged import find_runs
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.indexer.lightning import lightning_indexer, lightning_indexer_grad
from jaxops._ops.indexer.paged import paged_lightning_indexer
from jaxops._parallel.sharding import gathered

_QUERY_AXES = {"BSND": "B, T, H, D", "TND": "tokens, H, D"}
_KEY_AXES = {"BSND": "B, S, 1, D", "TND": "keys, 1, D", "PA_BSND": "P, page_size, 1, D"}
_UNBOUNDED = 2**30  # Beyond any position, and a position can be added to it in 32 bits.


@refuses_symbolic_sizes
def npu_lightning_indexer(
    query: ArrayLike,
    key: ArrayLike,
    weights: ArrayLike,
    *,
    actual_seq_lengths_query: ArrayLike | None = None,
    actual_seq_lengths_key: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int | None = None,
    next_tokens: int | None = None,
    return_value: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`jaxops.lightning_indexer` or `jaxops.paged_lightning_indexer`, as Ascend's operator takes them.

    Query `t` of a sequence stands at position `t + key length - query length`. Any `H`, `D`, page size and
    `sparse_count` work, but only one key head. The band of `pre_tokens` and `next_tokens`, which includes
    both ends, is an addition to the source's operator, whose scores also have the type of `query`.

    The scores have the hand-written gradient. With `"PA_BSND"` they have that of the plain formula, which
    stores every score. With those keys and `"TND"` queries of several sequences, each query reads its keys by
    itself. That suits decoding; for a long prompt, pass one sequence a call, or use `"BSND"`.

    Args:
        query: `[B, T, H, D]` as `"BSND"`, or `[tokens, H, D]` as `"TND"`.
        key: `[B, S, 1, D]` as `"BSND"`, `[keys, 1, D]` as `"TND"`, `[P, page_size, 1, D]` as `"PA_BSND"`.
        weights: The shape of `query` without its last axis.
        actual_seq_lengths_query: `[B]`. As `"TND"` it is required, and cumulative with no leading 0.
        actual_seq_lengths_key: The same for the keys. As `"PA_BSND"` it is required, and not cumulative.
        block_table: `[B, max_pages]`, with `"PA_BSND"` only.
        layout_query: `"BSND"` or `"TND"`.
        layout_key: The same as `layout_query`, or `"PA_BSND"`.
        sparse_count: `K`, how many keys each query selects.
        sparse_mode: 0 for no mask, or 3 to hide the keys after a query's position.
        pre_tokens: How far before its position a query sees. None and 2^63 - 1 mean no bound.
        next_tokens: How far after it, likewise.
        return_value: Whether the caller needs the scores. They are returned either way.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        int32 indices, counted from each sequence's start, and float32 scores, best first. Each is
        `[B, T, 1, K]` or `[tokens, 1, K]`, padded with -1 and -inf.
    """
    _check_choice("layout_query", layout_query, *_QUERY_AXES)
    _check_choice(f"layout_key, with layout_query={layout_query!r},", layout_key, layout_query, "PA_BSND")
    q, k, w = _as_operands(query, key, weights, layout_query, layout_key, fp8=True)
    table = _as_block_table(block_table, layout_key)
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    seen = _find_visible(
        q, k, table, lengths, (layout_query, layout_key), sparse_mode, pre_tokens, next_tokens
    )
    checks.as_flag("return_value", return_value)
    count = checks.as_static_int("sparse_count", sparse_count, 1)
    options: dict[str, Any] = {"top_k": count, "causal": False, "implementation": implementation}

    shape = (*q.shape[:-2], 1, count)
    if layout_query == "TND":
        q, w = q[None], w[None]
    if table is None:
        keys = k[:, :, 0] if layout_key == "BSND" else k[None, :, 0]
        key_range = (seen.first + seen.start, seen.first + seen.end)
        values, indices = lightning_indexer(q, keys, w, key_range=key_range, **options)
        indices = jnp.where(indices < 0, -1, indices - seen.first[..., None])
    else:
        start, end = seen.start, seen.end
        if len(table) > len(q):  # Packed sequences have no common length, so each query is one of its own.
            table = gathered(jnp.asarray(table))[seen.sequence[0]]
            q, w, start, end = (x.swapaxes(0, 1) for x in (q, w, start, end))
        values, indices = paged_lightning_indexer(
            q, k.swapaxes(1, 2), w, table, end.max(1, initial=0), key_range=(start, end), **options
        )
    return indices.reshape(shape), values.reshape(shape)


@refuses_symbolic_sizes
def npu_lightning_indexer_grad(
    query: ArrayLike,
    key: ArrayLike,
    dy: ArrayLike,
    sparse_indices: ArrayLike,
    weights: ArrayLike,
    actual_seq_lengths_query: ArrayLike | None = None,
    actual_seq_lengths_key: ArrayLike | None = None,
    layout: str | None = "BSND",
    sparse_mode: int | None = 0,
    pre_tokens: int | None = None,
    next_tokens: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> tuple[Array, Array, Array]:
    """`jaxops.lightning_indexer_grad`, with the arguments of `npu_lightning_indexer`.

    `layout` is `"BSND"` or `"TND"`, for queries and keys alike. `dy` and `sparse_indices` are shaped like
    that function's results, with or without the head axis. A slot that the lengths, the mode or the band
    hides is empty. Returns `(dq, dk, dweights)`, shaped like `query`, `key` and `weights`. `dk` has the same
    bits on every run.

    As in the source, a `layout` of None is `"BSND"`, and a `sparse_mode` of None is 0.
    """
    layout = "BSND" if layout is None else layout
    sparse_mode = 0 if sparse_mode is None else sparse_mode
    _check_choice("layout", layout, *_QUERY_AXES)
    q, k, w = _as_operands(query, key, weights, layout, layout, fp8=False)
    slots = _without_head("sparse_indices", checks.as_indices("sparse_indices", sparse_indices), q)
    cotangent = _without_head("dy", checks.as_floats("dy", dy), q)
    if cotangent.shape != slots.shape:
        raise ValueError(
            f"dy has {cotangent.shape[-1]} slots a query but sparse_indices has {slots.shape[-1]}"
        )
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    seen = _find_visible(q, k, None, lengths, (layout, layout), sparse_mode, pre_tokens, next_tokens)

    arrays = (q, k[..., 0, :], w, slots, cotangent)
    queries, keys, factors, slots, cotangent = (x[None] if layout == "TND" else x for x in arrays)
    slots = _as_positions(slots, seen, keys.shape[1])
    dq, dk, dw = lightning_indexer_grad(
        queries, keys, factors, slots, cotangent, implementation=implementation
    )
    return dq.reshape(q.shape), dk.reshape(k.shape), dw.reshape(w.shape)


def _check_choice(name: str, value: object, *allowed: object) -> None:
    if not isinstance(value, str | int) or value not in allowed:
        raise ValueError(f"{name} is {value!r}; only {' and '.join(map(repr, allowed))} are supported")


def _as_operands(
    query: ArrayLike, key: ArrayLike, weights: ArrayLike, layout_query: str, layout_key: str, fp8: bool
) -> tuple[Array, Array, Array]:
    q, k = (checks.as_floats(n, checks.as_array(n, x), fp8=fp8) for n, x in (("query", query), ("key", key)))
    w = checks.as_floats("weights", weights)
    checks.check_rank(f"query, as {layout_query},", q, _QUERY_AXES[layout_query])
    checks.check_rank(f"key, as {layout_key},", k, _KEY_AXES[layout_key])
    if k.shape[-2:] != (1, q.shape[-1]) or (layout_key == "BSND" and len(k) != len(q)):
        expected = f"[{_KEY_AXES[layout_key]}]: only one key head is supported"
        raise ValueError(f"key has shape {k.shape} but query has {q.shape}; expected {expected}")
    if w.shape != q.shape[:-1]:
        raise ValueError(f"weights has shape {w.shape} but query has {q.shape}; expected {q.shape[:-1]}")
    return q, k, w


def _as_block_table(block_table: ArrayLike | None, layout_key: str) -> Array | None:
    if (block_table is None) == (layout_key == "PA_BSND"):
        state = "missing" if block_table is None else "given"
        raise ValueError(f"block_table is {state} with layout_key={layout_key!r}; it goes with 'PA_BSND'")
    if block_table is None:
        return None
    table = checks.as_indices("block_table", block_table)
    checks.check_rank("block_table", table, "B, max_pages")
    return table


def _without_head(name: str, x: Array, q: Array) -> Array:
    queries = q.shape[:-2]
    if x.shape[:-1] not in (queries, (*queries, 1)):
        sizes = ", ".join(map(str, queries))
        raise ValueError(f"{name} has shape {x.shape}; expected [{sizes}, K] or [{sizes}, 1, K]")
    return x.reshape(*queries, x.shape[-1])


class _Visible(NamedTuple):
    """For each query, `[B, T]` or `[1, tokens]`: it sees its sequence's keys from `start` up to `end`."""

    sequence: Array
    first: Array
    """Where that sequence starts among packed keys, else 0."""
    start: Array
    end: Array


def _find_visible(
    q: Array,
    k: Array,
    table: Array | None,
    lengths: tuple[ArrayLike | None, ArrayLike | None],
    layouts: tuple[str, str],
    sparse_mode: int,
    pre_tokens: int | None,
    next_tokens: int | None,
) -> _Visible:
    mode = checks.as_static_int("sparse_mode", sparse_mode)
    _check_choice("sparse_mode", mode, 0, 3)
    before = _as_bound("pre_tokens", pre_tokens)
    after = _as_bound("next_tokens", next_tokens)
    q_lengths = _as_lengths("actual_seq_lengths_query", lengths[0], layouts[0], q)
    k_lengths = _as_lengths("actual_seq_lengths_key", lengths[1], layouts[1], k)
    source = "query" if layouts[0] == "BSND" else "actual_seq_lengths_query"
    sequences = len(q) if layouts[0] == "BSND" else len(q_lengths)
    named = {"actual_seq_lengths_query": q_lengths, "actual_seq_lengths_key": k_lengths, "block_table": table}
    for name, x in named.items():
        if x is not None and len(x) != sequences:
            raise ValueError(f"{name} has {len(x)} sequences but {source} has {sequences}")
    if not sequences and layouts[0] == "TND":
        raise ValueError("actual_seq_lengths_query is empty; expected at least one sequence")
    sizes = (q.shape[-3], k.shape[-3] * (1 if table is None else table.shape[1]))
    return _locate(q_lengths, k_lengths, layouts, sizes, before, min(after, 0) if mode == 3 else after)


def _as_bound(name: str, tokens: int | None) -> int:
    if tokens is None:
        return _UNBOUNDED
    return min(max(checks.as_static_int(name, tokens), -_UNBOUNDED), _UNBOUNDED)


def _as_lengths(name: str, lengths: ArrayLike | None, layout: str, x: Array) -> Array:
    if lengths is None:
        if layout != "BSND":
            raise ValueError(f"{name} is required with the layout {layout!r}")
        return jnp.full(len(x), x.shape[1], jnp.int32)
    lengths = checks.as_indices(name, lengths)
    checks.check_rank(name, lengths, "B")
    return lengths


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _locate(
    q_lengths: Array,
    k_lengths: Array,
    layouts: tuple[str, str],
    sizes: tuple[int, int],
    before: int,
    after: int,
) -> _Visible:
    def starts_and_counts(name: str, lengths: Array, layout: str, size: int) -> tuple[Array, Array]:
        if layout == "TND":
            return checks.clamp_offsets(name, jnp.pad(lengths, (1, 0)), size)
        return jnp.zeros_like(lengths), checks.clamp_counts(name, lengths, len(lengths), size)

    q_lengths, k_lengths = gathered((q_lengths, k_lengths))
    q_starts, q_counts = starts_and_counts("actual_seq_lengths_query", q_lengths, layouts[0], sizes[0])
    k_starts, k_counts = starts_and_counts("actual_seq_lengths_key", k_lengths, layouts[1], sizes[1])
    if layouts[0] == "TND":
        sequence, index, _ = (x[None] for x in find_runs(q_starts, q_counts, sizes[0]))
    else:
        sequence, index = jnp.indices((len(q_counts), sizes[0]), jnp.int32)
    later = q_counts[sequence] - 1 - index
    length = k_counts[sequence]
    position = length - 1 - later
    start = jnp.maximum(position - before, 0)
    end = jnp.minimum(position + after + 1, length)
    sees = (later >= 0) & (start < end)
    return _Visible(sequence, k_starts[sequence], jnp.where(sees, start, 0), jnp.where(sees, end, 0))


@functools.partial(jax.jit, static_argnums=2)
def _as_positions(slots: Array, seen: _Visible, keys: int) -> Array:
    """Indices into a row of keys, and -1 for the slots that are hidden."""
    message = f"sparse_indices has an entry outside [0, {keys}) that is not -1"
    slots = checked(slots, (slots >= -1) & (slots < keys), message)
    visible = (slots >= seen.start[..., None]) & (slots < seen.end[..., None])
    return jnp.where(visible, slots + seen.first[..., None], -1)
