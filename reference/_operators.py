"""Each operator's reference: its formula, applied to its argument record.

The formulas take plain arrays. Here pools become arrays, and limits become masks.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.attention import PagedAttentionArgs
from jaxops._core.args.cache import KVCacheArgs, PagedLoadArgs, PagedStoreArgs
from jaxops._core.args.indexer import IndexerArgs, IndexerGradArgs
from jaxops._core.args.losses import AttentionMassArgs, WarmupArgs, WarmupGradArgs
from jaxops._core.args.norm import NormArgs, NormResults
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeAttentionGradArgs
from jaxops._core.args.sparse import PagedSparseAttentionArgs, SparseAttentionArgs, SparseAttentionGradArgs
from jaxops._core.args.sum import SumArgs
from jaxops._core.args.top_k import TopKArgs
from jaxops._core.key_lists import KeyLists
from jaxops._core.pool import Pool
from jaxops._core.ragged import find_runs
from jaxops._core.scaled_rows import from_codes
from jaxops._core.scaling import dequantize
from jaxops.reference import block_indexer as blocks
from jaxops.reference import indexer_loss, kv_cache, paged_cache
from jaxops.reference import lightning_indexer as indexer
from jaxops.reference import paged_attention as attention
from jaxops.reference import quant_rms_norm as norm
from jaxops.reference import range_attention as dense
from jaxops.reference import sparse_attention as sparse
from jaxops.reference import sum as summation
from jaxops.reference import top_k as selection

_Result = TypeVar("_Result")


def kv_cache_update(args: KVCacheArgs) -> Array:
    cache = kv_cache.kv_cache_update(args.stack[args.layer], args.update, args.step, args.axis)
    return args.stack.at[args.layer].set(cache)


def kv_cache_shift(args: KVCacheArgs) -> Array:
    cache = kv_cache.kv_cache_shift(args.stack[args.layer], args.update, args.step, args.axis)
    return args.stack.at[args.layer].set(cache)


def paged_cache_load(args: PagedLoadArgs) -> Array:
    pages = args.pool.read_layer(args.layer)
    tokens, _ = paged_cache.paged_cache_load(pages, args.page_table, args.lengths, args.max_len)
    tokens = dequantize(tokens, None if args.scale is None else args.scale.reshape(1, 1, -1, 1), args.dtype)
    return tokens.transpose(["BSGD".index(axis) for axis in args.layout])


def paged_cache_store(args: PagedStoreArgs) -> Pool:
    """Each row goes to the formula as a sequence of its own."""
    rows, writes = args.rows_and_writes()
    sequence, index, live = find_runs(writes.starts, writes.counts, len(rows))
    pages = paged_cache.paged_cache_store(
        args.pool.read_layer(args.layer),
        writes.page_table[sequence],
        rows[:, None],
        writes.steps[sequence] + index,
        jnp.int32(live),
    )
    return args.pool.write_layer(args.layer, pages)


def _keys_and_values(args: PagedAttentionArgs | PagedSparseAttentionArgs) -> tuple[Array, Array]:
    """One layer's pages, `[P, G, page_size, D]`, times any scales that their tokens have."""

    def read(pool: Pool, scales: Pool | None) -> Array:
        pages = pool.read_layer(args.layer)
        return pages if scales is None else from_codes(pages, scales.read_layer(args.layer))

    k = read(args.k, args.k_scales)
    return k, k[..., : args.value_dim] if args.v is None else read(args.v, args.v_scales)


def paged_attention(args: PagedAttentionArgs) -> tuple[Array, Array]:
    capacity = args.page_table.shape[1] * args.k.layout.page_size
    visible = _in_range(args.start, args.end, capacity)
    if args.tree_mask is not None:
        row = jnp.arange(capacity, dtype=jnp.int32)[None, None] - args.step_starts[:, None, None]
        visible &= (row < 0) | jnp.take_along_axis(args.tree_mask, jnp.clip(row, 0, args.q.shape[1] - 1), 2)
    return attention.paged_attention(
        args.q,
        *_keys_and_values(args),
        args.page_table,
        args.lengths,
        visible,
        logit_scale=args.logit_scale,
        v_scale=args.v_scale,
        sinks=args.sinks,
        soft_cap=args.soft_cap,
    )


def top_k(args: TopKArgs) -> tuple[Array, Array]:
    return selection.top_k(args.x, *args.selection)


def _in_range(start: Array, end: Array, keys: int) -> Array:
    key = jnp.arange(keys, dtype=jnp.int32)[None, None]
    return (key >= start[..., None]) & (key < end[..., None])


def range_attention(args: RangeAttentionArgs) -> tuple[Array, Array]:
    v = args.k[..., : args.value_dim] if args.v is None else args.v
    visible = _in_range(args.start, args.end, args.k.shape[1])
    return dense.range_attention(args.q, args.k, v, visible, args.scale, args.sinks, args.soft_cap)


def range_attention_grad(args: RangeAttentionGradArgs) -> tuple[Array, Array, Array | None]:
    def attend(q: Array, k: Array, v: Array | None) -> tuple[Array, Array]:
        return range_attention(args.forward.replace(q=q, k=k, v=v))

    operands = (args.forward.q, args.forward.k, args.forward.v, args.cotangents.dout)
    q, k, v, dout = jax.tree.map(lambda x: x.astype(jnp.float32), operands)
    return jax.vjp(attend, q, k, v)[1]((dout, args.cotangents.dlse))


def _indexed_keys(args: IndexerArgs) -> tuple[Array, Array]:
    """The keys, `[B, S, D]`, and which of them each query sees."""
    pages = args.k.read_layer(args.layer)
    k, stored = paged_cache.paged_cache_load(pages, args.page_table, args.end.max(1), args.capacity)
    return k[:, :, 0], stored[:, None] & _in_range(args.start, args.end, args.capacity)


def lightning_indexer(args: IndexerArgs) -> tuple[Array, Array]:
    k, visible = _indexed_keys(args)
    if args.candidates is not None:
        keys = KeyLists(args.candidates, args.block_size, None, args.capacity).keys()
        keys = jnp.where(keys >= 0, keys, args.capacity)
        visible &= jnp.put_along_axis(jnp.zeros_like(visible), keys, True, 2, inplace=False, mode="drop")
    k_scale = args.scales_by_position()
    return indexer.lightning_indexer(args.q, k, args.head_weights, visible, k_scale, *args.selection)


def block_indexer(args: IndexerArgs) -> tuple[Array, Array]:
    operands = (args.q, *_indexed_keys(args), args.scales_by_position())
    return blocks.block_indexer(*operands, args.block_size, *args.selection)


def best_keys(args: IndexerArgs) -> Array:
    assert args.candidates is not None
    _, best = blocks.block_scores(args.q, *_indexed_keys(args), None, args.block_size)
    return jnp.where(args.candidates >= 0, jnp.take_along_axis(best[:, :, 0], args.candidates, 2), -1)


def lightning_indexer_grad(args: IndexerGradArgs) -> tuple[Array, Array, Array]:
    return indexer.lightning_indexer_grad(
        args.q, args.k, args.weights, args.indices, args.dy, args.q_lengths, args.k_lengths
    )


def _sparse_operands(args: SparseAttentionArgs) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    v = args.k[..., : args.value_dim] if args.v is None else args.v
    keys = args.lists().keys()
    return args.q, args.k, v, keys, (keys >= 0) & (keys < args.k.shape[1]), args.scale, args.sinks


def _for_each_list(formula: Callable[..., _Result], *operands: Array, soft_cap: float | None) -> _Result:
    """Applies a sparse formula once, or to each key head by itself if each has a list of its own."""
    q, k, v, indices, filled, scale, sinks, *cotangents = operands
    formula = functools.partial(formula, soft_cap=soft_cap)
    if indices.ndim == 3:
        return formula(*operands)
    groups = k.shape[2]
    calls = zip(
        *(jnp.split(x, groups, 2) for x in (q, k, v)),
        *(jnp.unstack(x, axis=2) for x in (indices, filled)),
        jnp.unstack(jnp.broadcast_to(scale, groups)),
        jnp.split(sinks, groups),
        *(jnp.split(x, groups, 2) for x in cotangents),
        strict=True,
    )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), *(formula(*call) for call in calls))


def sparse_attention(args: SparseAttentionArgs) -> tuple[Array, Array]:
    return _for_each_list(sparse.sparse_attention, *_sparse_operands(args), soft_cap=args.soft_cap)


def sparse_attention_grad(args: SparseAttentionGradArgs) -> tuple[Array, Array, Array | None]:
    operands = (*_sparse_operands(args.forward), args.cotangents.dout, args.cotangents.dlse)
    dq, dk, dv = _for_each_list(sparse.sparse_attention_grad, *operands, soft_cap=args.forward.soft_cap)
    if args.forward.v is None:
        return dq, dk.at[..., : args.forward.value_dim].add(dv), None
    return dq, dk, dv


def paged_sparse_attention(args: PagedSparseAttentionArgs) -> tuple[Array, Array]:
    """The whole layer counts as one sequence, which all the queries share."""

    def as_sequence(pages: Array) -> Array:
        tokens = pages.swapaxes(1, 2).astype(jnp.float32)
        return tokens.reshape(1, -1, *tokens.shape[2:])

    page, offset = args.locate_slots()
    token = (page * args.k.layout.page_size + offset).reshape(1, -1, *page.shape[2:])
    q = args.q.reshape(1, -1, *args.q.shape[2:])
    k, v = map(as_sequence, _keys_and_values(args))
    v *= args.v_scale.reshape(1, 1, -1, 1)
    out, lse = _for_each_list(
        sparse.sparse_attention,
        q,
        k,
        v,
        token,
        token >= 0,
        args.logit_scale,
        args.sinks,
        soft_cap=args.soft_cap,
    )
    return out.reshape(*args.q.shape[:3], -1), lse.reshape(args.q.shape[:3])


def slot_logits(args: SparseAttentionArgs) -> Array:
    def of_list(
        q: Array,
        k: Array,
        _: Array,
        keys: Array,
        filled: Array,
        scale: Array,
        sinks: Array,
        soft_cap: float | None,
    ) -> Array:
        return sparse.slot_logits(q, k, keys, filled, scale, soft_cap)

    return _for_each_list(of_list, *_sparse_operands(args), soft_cap=args.soft_cap)


def attention_mass(args: AttentionMassArgs) -> Array:
    attention = args.attention
    logits = slot_logits(attention)
    lists = attention.spec.groups if attention.spec.per_group else 1
    weights = indexer_loss.attention_weights(logits, attention.sinks, args.lse)
    mass = weights.reshape(*logits.shape[:2], lists, -1, logits.shape[3]).sum(3)
    return indexer_loss.block_sums(mass, attention.block_size).reshape(attention.indices.shape)


def indexer_warmup_loss(args: WarmupArgs) -> tuple[Array, Array]:
    visible = _in_range(args.start, args.end, args.k.shape[1])
    return indexer_loss.indexer_warmup_loss(
        args.index_q,
        args.index_k,
        args.weights,
        args.q,
        args.k,
        visible,
        args.scale,
        args.sinks,
        args.lse,
        args.soft_cap,
        args.block_size,
    )


def indexer_warmup_loss_grad(args: WarmupGradArgs) -> tuple[Array, Array, Array]:
    def loss(index_q: Array, index_k: Array, weights: Array) -> Array:
        return indexer_warmup_loss(args.forward.replace(index_q=index_q, index_k=index_k, weights=weights))[0]

    _, backward = jax.vjp(loss, args.forward.index_q, args.forward.index_k, args.forward.weights)
    return backward(args.dloss)


def quant_rms_norm(args: NormArgs) -> NormResults:
    return norm.quant_rms_norm(
        args.x, args.residual, args.gamma, args.beta, args.scale, args.offset, args.eps, args.dtype
    )


def sum(args: SumArgs) -> Array:
    return summation.sum(args.x, args.summed, args.dtype)
