"""The attention call of vLLM's tpu-inference and of MaxText, on their own pool."""

import functools
from typing import NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.alignment import aligned
from jaxops._core.fused_pool import FusedPool
from jaxops._core.jax_internals import checked
from jaxops._core.ragged import find_runs
from jaxops._core.scaling import is_fp8, quantize
from jaxops._core.sizes import ceil_div, pad_to, round_up
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.paged import paged_attention
from jaxops._ops.cache.paged import paged_cache_store
from jaxops._parallel.sharding import gathered, is_concrete, mesh_of, shard_of, sharded_like

_LANES = 128


class _Tuning(TypedDict, total=False):
    """The source's keywords that only tune or debug its TPU kernel."""

    chunk_prefill_size: object
    d_block_sizes: object
    debug_mode: object
    disable_bounds_checks: object
    disable_semaphore_checks: object
    m_block_sizes: object
    mask_value: object
    num_kv_pages_per_block: object
    num_queries_per_block: object
    p_block_sizes: object
    skip_kv_mask: object
    vmem_limit_bytes: object


@refuses_symbolic_sizes
def ragged_paged_attention(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    kv_cache: ArrayLike,
    kv_lens: ArrayLike,
    page_indices: ArrayLike,
    cu_q_lens: ArrayLike,
    distribution: ArrayLike,
    *,
    use_causal_mask: bool = True,
    update_kv_cache: bool = True,
    sm_scale: ArrayLike = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    out_dtype: DTypeLike | None = None,
    q_scale: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    implementation: Implementation | None = None,
    **tuning: Unpack[_Tuning],
) -> tuple[Array, Array]:
    """Version 3 of tpu-inference's call: stores a step's keys and values, and then attends to the pool.

    It is `jaxops.paged_cache_store` and `jaxops.paged_attention` on the servers' pool, which is not copied if
    the caller's `jit` donates it. Entries past the live sequences, in any argument, may hold anything.

    A bad length, offset or page id raises in an eager call. Under `jit` the rows that it concerns are NaN and
    are not stored, and `checkify` names the cause. Unlike the source, this donates nothing by itself, keeps
    its logits in float32, and takes no integer pool.

    Args:
        queries: `[tokens, H, D]`, one sequence's after another's.
        keys: `[tokens, G, D]`, in the type of `kv_cache`. They are each sequence's last tokens.
        values: The same.
        kv_cache: `[P, page_size, ceil(2 * G / n), n, D rounded up to 128]`, where `n` of its numbers fill
            four bytes. Its heads run K0, V0, K1, V1, and its padding is zeros.
        kv_lens: `[B]`, each sequence's tokens, this step's included.
        page_indices: `[B * max_pages]`, the page table, flat.
        cu_q_lens: `[B + 1]`: sequence `b` owns the rows from `cu_q_lens[b]` up to `cu_q_lens[b + 1]`.
        distribution: `[3]`. The last entry counts the live sequences, and the others are not read.
        use_causal_mask: Whether a query sees only the positions up to its own.
        update_kv_cache: False stores nothing, for a layer that shares another's keys and values.
        sm_scale: The logits' factor. It is 1 by default, and not `D ** -0.5`.
        sliding_window: A query sees only so many last positions, its own included. Static.
        soft_cap: Scaled logits `x` become `soft_cap * tanh(x / soft_cap)`. Static.
        out_dtype: The output's type; by default that of `queries`.
        q_scale: With it, `queries / q_scale` is rounded to the pool's type, as the source does for speed.
        k_scale: A scalar or `[G]`; real keys are `stored * k_scale`.
        v_scale: The same for values.
        implementation: `"gpu"`, `"cpu"`, `"xla"`, `"reference"`, or None to choose by device.
        **tuning: The source's block sizes, debugging switches and `mask_value`. They have no effect.

    Returns:
        The output, `[tokens, H, D]` and zero in the rows of no live sequence, and the new pool.

    Examples:
        >>> pool, ones = jnp.zeros((4, 1, 2, 1, 128)), jnp.ones((2, 1, 1))
        >>> values = jnp.array([1.0, 3.0]).reshape(2, 1, 1)
        >>> step = dict(kv_lens=[2], page_indices=[3, 0], cu_q_lens=[0, 2], distribution=[0, 0, 1])
        >>> out, pool = jaxops.compat.ragged_paged_attention(ones, ones, values, pool, **step)
        >>> out.ravel().tolist(), pool[:, 0, 1, 0, 0].tolist()
        ([1.0, 2.0], [3.0, 0.0, 0.0, 1.0])
    """
    if unknown := tuning.keys() - _Tuning.__annotations__.keys():
        raise TypeError(f"ragged_paged_attention has no argument {min(unknown)}")
    q, k, v, cache = _as_floats(queries, keys, values, kv_cache)
    tables = _as_tables(kv_lens, page_indices, cu_q_lens, distribution)
    tokens, heads, head_dim = k.shape
    rules = _Rules(
        tokens=tokens,
        pages=len(cache),
        page_size=cache.shape[1],
        causal=checks.as_flag("use_causal_mask", use_causal_mask),
        stores=checks.as_flag("update_kv_cache", update_kv_cache),
        window=None if sliding_window is None else checks.as_static_int("sliding_window", sliding_window, 1),
    )
    if rules.window is not None and not rules.causal:
        raise ValueError("sliding_window was given with use_causal_mask=False; a window ends at the query")
    dtype = q.dtype if out_dtype is None else checks.as_float_dtype("out_dtype", out_dtype)
    if is_fp8(dtype):
        raise TypeError(f"out_dtype is {dtype}; expected float32, bfloat16 or float16")
    scale = checks.as_per_head("sm_scale", sm_scale)
    k_scale = checks.as_per_head("k_scale", k_scale, heads, "keys")
    v_scale = checks.as_per_head("v_scale", v_scale, heads, "values")
    if q_scale is not None:
        q_scale = checks.as_per_head("q_scale", q_scale).reshape(())
        q, scale = _rounded(q, q_scale, cache.dtype), scale * q_scale

    step, verdicts = _schedule(*tables, rules)
    for message, is_sound in zip(_errors(step.page_table, rules), verdicts, strict=True):
        if is_concrete(is_sound) and not is_sound:
            raise ValueError(message)

    pool = FusedPool.whole(aligned(cache))
    if rules.stores:
        rows = _side_by_side(k, v, pool.heads, cache.shape[4])
        stored = paged_cache_store(
            pool,
            step.page_table,
            rows,
            step.first,
            q_offsets=step.offsets,
            layer=0,
            implementation=implementation,
        )
        pool = pool.with_data(stored.data)
    out = paged_attention(
        q.astype(dtype) if dtype == jnp.float32 else q,
        *pool.halves(heads, head_dim),
        step.page_table,
        step.lengths,
        q_offsets=step.offsets,
        causal=rules.causal,
        window=rules.window,
        scale=scale,
        soft_cap=soft_cap,
        k_scale=k_scale,
        v_scale=v_scale,
        layer=0,
        implementation=implementation,
    )
    return _marked(out, step.failed, dtype), jnp.asarray(pool.data)


def _as_floats(queries: object, keys: object, values: object, kv_cache: object) -> tuple[Array, ...]:
    q = checks.as_floats("queries", queries)
    k, v, cache = (
        checks.as_floats(name, checks.as_array(name, x), fp8=True)
        for name, x in (("keys", keys), ("values", values), ("kv_cache", kv_cache))
    )
    checks.check_rank("queries", q, "tokens, H, D")
    if k.ndim != 3 or k.shape[::2] != q.shape[::2]:
        raise ValueError(f"keys has shape {k.shape} but queries has {q.shape}; expected [tokens, G, D]")
    if v.shape != k.shape:
        raise ValueError(f"values has shape {v.shape} but keys has {k.shape}; expected the same")
    _, heads, head_dim = k.shape
    attention_checks.check_heads(q, heads, "keys ([tokens, G, D])")
    for name, x in (("keys", k), ("values", v)):
        if x.dtype != cache.dtype:
            raise TypeError(f"{name} is {x.dtype} but kv_cache is {cache.dtype}; convert {name} first")
    packing = 4 // cache.dtype.itemsize
    token = (ceil_div(2 * heads, packing), packing, round_up(head_dim, _LANES))
    if cache.shape[2:] != token or 0 in cache.shape:
        raise ValueError(
            f"kv_cache has shape {cache.shape}; for {heads} heads of size {head_dim} in {cache.dtype}, "
            f"expected [P, page_size, {', '.join(map(str, token))}], with at least one token"
        )
    shard = shard_of(cache).shape
    parts = cache.shape[2] // shard[2]
    if shard != (*cache.shape[:2], shard[2], *cache.shape[3:]) or heads % parts:
        raise ValueError(
            f"kv_cache has shape {cache.shape} and shards of {shard}; shard only its axis 2, over "
            f"a number of devices that divides its {heads} heads, or make this call inside jax.shard_map"
        )
    return q, k, v, cache


def _as_tables(kv_lens: object, page_indices: object, cu_q_lens: object, distribution: object) -> list[Array]:
    lengths, table = checks.as_indices("kv_lens", kv_lens), checks.as_indices("page_indices", page_indices)
    offsets, counts = (
        checks.as_indices("cu_q_lens", cu_q_lens),
        checks.as_indices("distribution", distribution),
    )
    if lengths.ndim != 1 or not lengths.size:
        raise ValueError(f"kv_lens has shape {lengths.shape}; expected [B], with at least one sequence")
    sequences = len(lengths)
    if table.ndim != 1 or not table.size or table.size % sequences:
        raise ValueError(
            f"page_indices has shape {table.shape}; expected a flat table, with as many entries for each of "
            f"the {sequences} sequences of kv_lens"
        )
    if offsets.shape != (sequences + 1,):
        raise ValueError(f"cu_q_lens has shape {offsets.shape}; expected [{sequences + 1}]")
    if counts.shape != (3,):
        raise ValueError(f"distribution has shape {counts.shape}; expected [3]")
    return [lengths, table, offsets, counts]


class _Rules(NamedTuple):
    """What is static of a call."""

    tokens: int
    pages: int
    page_size: int
    causal: bool
    stores: bool
    window: int | None


class _Step(NamedTuple):
    """A server's step as the operators take it. A sequence that is not live, or not sound, has no keys."""

    page_table: Array
    lengths: Array
    offsets: Array
    first: Array
    """The position of each sequence's first row, or -1 if it stores none."""
    failed: Array
    """`[tokens]`, the rows that a bad value concerns."""


def _errors(table: Array, rules: _Rules) -> list[str]:
    sequences, width = table.shape
    return [
        f"distribution[2] is outside [0, {sequences}], the sequences of kv_lens",
        f"cu_q_lens of the live sequences must not decrease, and must lie in [0, {rules.tokens}]",
        "kv_lens has a live entry that is below its sequence's rows in cu_q_lens, or above the "
        f"{width * rules.page_size} tokens that its part of page_indices holds",
        f"page_indices has an id outside [0, {rules.pages}) for a token that is seen",
    ]


@functools.partial(jax.jit, static_argnames="rules")
def _schedule(
    lengths: Array, table: Array, offsets: Array, distribution: Array, rules: _Rules
) -> tuple[_Step, list[Array]]:
    """Returns the step, and for each of `_errors` whether the step is free of it."""
    with mesh_of((lengths, table, offsets, distribution)):
        lengths, table, offsets, distribution = gathered((lengths, table, offsets, distribution))
        sequences, live = len(lengths), distribution[2]
        table = table.reshape(sequences, -1)
        capacity = min(table.shape[1] * rules.page_size, 2**31 - 1)

        # If either of these is wrong, no row is known to be a sequence's.
        offsets = offsets[jnp.minimum(jnp.arange(sequences + 1, dtype=jnp.int32), jnp.maximum(live, 0))]
        is_counted = (live >= 0) & (live <= sequences)
        rises = (live == 0) | (lax.cummax(offsets.clip(0, rules.tokens)) == offsets).all()
        offsets = jnp.where(is_counted & rises & (live > 0), offsets, 0)
        counts = jnp.diff(offsets)

        fits = (lengths >= (counts if rules.causal or rules.stores else 0)) & (lengths <= capacity)
        lengths = jnp.where(fits & (counts > 0), lengths, 0)
        has_pages = _has_pages(table, lengths, counts, rules)
        verdicts = [is_counted, rises, (fits | (counts == 0)).all(), has_pages.all()]
        for message, is_sound in zip(_errors(table, rules), verdicts, strict=True):
            lengths = checked(lengths, is_sound, message)

        is_sound = fits & has_pages
        sequence, _, is_owned = find_runs(offsets[:-1], counts, rules.tokens)
        step = _Step(
            page_table=table,
            lengths=jnp.where(is_sound, lengths, 0),
            offsets=offsets,
            first=jnp.where(is_sound, lengths - counts, -1),
            failed=~(is_counted & rises) | (is_owned & ~is_sound[sequence]),
        )
        return step, verdicts


def _has_pages(table: Array, lengths: Array, counts: Array, rules: _Rules) -> Array:
    """Whether each sequence has a page for every token that it sees. Those behind its window may be gone."""
    entry = jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    is_seen = entry < ceil_div(lengths, rules.page_size)[:, None]
    if rules.window is not None:
        first = jnp.maximum(lengths - counts, 0) - min(rules.window - 1, 2**31 - 1)
        is_seen &= entry >= first[:, None] // rules.page_size
    return (~is_seen | ((table >= 0) & (table < rules.pages))).all(1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _side_by_side(k: Array, v: Array, heads: int, lanes: int) -> Array:
    """The tokens as the pool holds them: `[tokens, heads, 2 * lanes]`."""
    with mesh_of((k, v)):
        return jnp.concatenate([pad_to(x, {1: heads, 2: lanes}) for x in (k, sharded_like(v, k))], 2)


@functools.partial(jax.jit, static_argnums=2)
def _rounded(q: Array, scale: Array, dtype: DTypeLike) -> Array:
    with mesh_of(q):  # Without the barrier, XLA may drop a cast that is undone at once.
        return lax.optimization_barrier(quantize(q, scale, dtype)).astype(q.dtype)


@functools.partial(jax.jit, static_argnums=2)
def _marked(out: Array, failed: Array, dtype: DTypeLike) -> Array:
    with mesh_of(out):
        return jnp.where(failed[:, None, None], jnp.nan, out.astype(dtype))
