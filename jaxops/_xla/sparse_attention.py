"""Sparse attention over chunks of queries: gather each one's keys, multiply, and backwards scatter-add.

A CPU takes chunks whose gathered keys stay in its cache. An accelerator takes larger ones, since each trip
costs it kernel launches.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import key_offsets
from jaxops._core.args.losses import AttentionMassArgs
from jaxops._core.args.sparse import (
    PagedSparseAttentionArgs,
    SparseAttentionArgs,
    SparseAttentionGradArgs,
    SparseSpec,
)
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks, scan_chunks
from jaxops._core.config import config_for, setting
from jaxops._core.pool import Pool
from jaxops._core.scaled_rows import from_codes
from jaxops._core.sizes import pad_to
from jaxops._core.soft_cap import scaled_logits, through_cap
from jaxops._core.target import Target
from jaxops._xla.steps import add_rows, as_operand, gather_tokens, product


@dataclasses.dataclass(frozen=True)
class Config:
    elements: int | None = setting(None, (1 << 18, 1 << 20, 1 << 22, 1 << 26))
    """How many are gathered at a time. By default it depends on the device."""


def sparse_attention(args: SparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    def attend(chunk: Chunk) -> tuple[Array, Array]:
        rows, filled = _find_rows(args, chunk)
        k = _gather(args.k, rows, filled, target)
        v = k[..., : args.value_dim] if args.v is None else _gather(args.v, rows, filled, target)
        logits = _logits(chunk.queries_of(args.q), k, filled, args.scale, args.soft_cap, target)
        out, lse = _attend(logits, v, args.sinks, args.q.dtype, target)
        return lax.collapse(out, 2, 4).astype(args.q.dtype), lse

    return map_chunks(attend, args.q.shape, _chunks(args.q, args.spec, target))


def paged_sparse_attention(args: PagedSparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    def attend(chunk: Chunk) -> tuple[Array, Array]:
        part = args.part(chunk)
        q = part.q
        page, offset = map(_by_list, part.locate_slots())
        gather = functools.partial(_gather_from_pages, args.layer, page, offset, target)
        k = gather(args.k, args.k_scales)
        filled = page >= 0
        v = k[..., : args.value_dim] if args.v is None else gather(args.v, args.v_scales)
        logits = _logits(q, k, filled, args.logit_scale, args.soft_cap, target)
        out, lse = _attend(logits, v, args.sinks, q.dtype, target)
        return lax.collapse(out * args.v_scale.reshape(1, 1, -1, 1, 1), 2, 4).astype(q.dtype), lse

    return map_chunks(attend, args.q.shape, _chunks(args.q, args.spec, target))


def attention_mass(args: AttentionMassArgs, target: Target) -> Array:
    attention = args.attention
    heads = 3 if attention.spec.per_group else (2, 3)

    def mass(chunk: Chunk) -> Array:
        rows, filled = _find_rows(attention, chunk)
        k = _gather(attention.k, rows, filled, target)
        logits = _logits(
            chunk.queries_of(attention.q), k, filled, attention.scale, attention.soft_cap, target
        )
        if args.lse is None:
            weights, _ = _softmax(logits, attention.sinks)
        else:
            weights = jnp.exp(logits - chunk.queries_of(args.lse).reshape(*logits.shape[:4], 1))
        return attention.lists(chunk).entry_sums(weights.sum(heads))

    return map_chunks(mass, attention.q.shape, _chunks(attention.q, attention.spec, target))


def sparse_attention_grad(args: SparseAttentionGradArgs, target: Target) -> tuple[Array, Array, Array | None]:
    forward = args.forward
    spec = forward.spec
    stored = [x for x in (forward.k, forward.v) if x is not None]

    def step(sums: list[Array], chunk: Chunk) -> tuple[list[Array], Array]:
        rows, filled = _find_rows(forward, chunk)
        q = chunk.queries_of(forward.q)
        k = _gather(forward.k, rows, filled, target)
        v = k[..., : spec.value_dim] if forward.v is None else _gather(forward.v, rows, filled, target)
        logits = _logits(q, k, filled, forward.scale, forward.soft_cap, target)
        known = args.cotangents.part(chunk)

        def by_group(x: Array) -> Array:
            return x.reshape(*logits.shape[:4], -1)

        q = by_group(q)
        dout = by_group(known.dout)
        weights = jnp.exp(logits - by_group(known.lse))
        difference = product("btgrd,btgjd->btgrj", dout, v, target) - by_group(known.delta)
        excess = (weights * difference).sum(4).reshape(known.delta.shape)
        dlogits = weights * (difference - by_group(known.shortfall(excess, forward.sinks)))
        dlogits = through_cap(dlogits, logits, forward.soft_cap) * forward.scale
        weights, exact = (jnp.where(filled[..., None, :], x, 0) for x in (weights, dlogits))
        # A gradient can be too small for float16.
        dtype = jnp.bfloat16 if k.dtype == q.dtype == jnp.bfloat16 else jnp.float32
        weights = weights.astype(dtype)
        dlogits = (key_offsets.rounded(exact) if dtype == jnp.bfloat16 else exact).astype(dtype)
        terms = [product("btgrj,btgrd->btgjd", *pair, target) for pair in ((dlogits, q), (weights, dout))]
        if forward.v is None:
            terms = [terms[0] + pad_to(terms[1], {-1: spec.dim})]
        rows = jnp.where(filled & chunk.fresh[..., None, None], rows, spec.rows)
        sums = [
            add_rows(total, rows, x, args.deterministic, target) for total, x in zip(sums, terms, strict=True)
        ]
        dq = product("btgrj,btgjd->btgrd", dlogits, k, target)
        if dtype == jnp.bfloat16:
            missed = (exact - key_offsets.rounded(exact)).sum(4, keepdims=True)
            typical = key_offsets.typical_of_lists(chunk.sequences_of(forward.k), forward.lists(chunk))
            dq += missed * typical[:, :, :, None]
        return sums, lax.collapse(dq, 2, 4).astype(q.dtype)

    zeros = [jnp.zeros((spec.rows, x.shape[3]), jnp.float32) for x in stored]
    sums, dq = scan_chunks(step, zeros, forward.q.shape, _chunks(forward.q, spec, target, 2))
    dk, *dv = (total.reshape(x.shape) for total, x in zip(sums, stored, strict=True))
    return dq, dk, dv[0] if dv else None


def _chunks(q: Array, spec: SparseSpec, target: Target, passes: int = 1) -> tuple[int, int]:
    if target.batch_invariant:  # XLA orders a product's sums by its shape.
        return 1, 1
    per_query = passes * spec.slots * spec.groups * (spec.dim + spec.value_dim + spec.ratio)
    elements = config_for(Config, target).elements or 1 << (20 if target.platform == "cpu" else 26)
    return chunk_shape(q.shape, max(elements // per_query, 1))


def _by_list(x: Array) -> Array:
    """`[b, t, lists, slots]`, with one list for all key heads or one for each."""
    return x if x.ndim == 4 else x[:, :, None]


def _find_rows(args: SparseAttentionArgs, chunk: Chunk) -> tuple[Array, Array]:
    """Each slot's row of the `B * S * G` keys, `[b, t, G, slots]`, and by list whether it is filled."""
    _, keys, groups, _ = args.k.shape
    indices = _by_list(args.lists(chunk).keys())
    sequence = chunk.corner[0] + jnp.arange(chunk.shape[0], dtype=jnp.int32).reshape(-1, 1, 1, 1)
    group = jnp.arange(groups, dtype=jnp.int32).reshape(1, 1, -1, 1)
    return (sequence * keys + indices) * groups + group, (indices >= 0) & (indices < keys)


def _gather(x: Array, rows: Array, filled: Array, target: Target) -> Array:
    return _operand(lax.collapse(x, 0, 3).at[rows].get(mode="clip"), filled, target)


def _gather_from_pages(
    layer: Array, page: Array, offset: Array, target: Target, pool: Pool, scales: Pool | None
) -> Array:
    group = jnp.arange(pool.heads, dtype=jnp.int32).reshape(1, 1, -1, 1)
    tokens = gather_tokens(pool, layer, page, group, offset)
    if scales is not None:
        tokens = from_codes(tokens, gather_tokens(scales, layer, page, group, offset))
    return _operand(tokens, page >= 0, target)


def _operand(rows: Array, filled: Array, target: Target) -> Array:
    rows = as_operand(rows, target)
    return jnp.where(filled[..., None], rows, jnp.zeros((), rows.dtype))


def _logits(q: Array, k: Array, filled: Array, scale: Array, soft_cap: float | None, target: Target) -> Array:
    """`[b, t, G, ratio, K]`, -inf in empty slots."""
    products = product("btgrd,btgjd->btgrj", q.reshape(*k.shape[:3], -1, q.shape[3]), k, target)
    logits = scaled_logits(products, scale.reshape(1, 1, -1, 1, 1), soft_cap)
    return jnp.where(filled[..., None, :], logits, -jnp.inf)


def _attend(logits: Array, v: Array, sinks: Array, q_dtype: DTypeLike, target: Target) -> tuple[Array, Array]:
    weights, lse = _softmax(logits, sinks)
    weights = weights if v.dtype == jnp.float32 else weights.astype(q_dtype)
    return product("btgrj,btgjd->btgrd", weights, v, target), lax.collapse(lse, 2, 4)


def _softmax(logits: Array, sinks: Array) -> tuple[Array, Array]:
    sinks = sinks.reshape(1, 1, *logits.shape[2:4], 1)
    # A finite floor keeps `logits - row_max` defined in a row that has nothing.
    row_max = jnp.maximum(jnp.maximum(logits.max(4, keepdims=True), sinks), jnp.finfo(jnp.float32).min)
    weights = jnp.exp(logits - row_max)
    denominator = weights.sum(4, keepdims=True) + jnp.exp(sinks - row_max)
    return weights * jnp.where(denominator == 0, 0, 1 / denominator), (row_max + jnp.log(denominator))[..., 0]
