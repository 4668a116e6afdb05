"""`paged_lightning_indexer` and `paged_block_indexer`: the indexers over a paged cache of their keys."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.pool import Pages, Pool, as_pool, layout_of
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.operator import Operator
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.indexer import indexer_checks, kept, packed, tree
from jaxops._ops.indexer.forward import ForwardPlan, nothing_selected
from jaxops._ops.indexer.kept import Found, Request
from jaxops._ops.indexer.operators import PAGED_BLOCK_INDEXER, PAGED_LIGHTNING_INDEXER
from jaxops._ops.paged_step import Step, as_step


@refuses_symbolic_sizes
def paged_lightning_indexer(
    q: ArrayLike,
    k_pages: Pages,
    weights: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    top_k: int = 2048,
    keep_first: int = 0,
    keep_last: int = 0,
    candidates: ArrayLike | None = None,
    block_size: int = 1,
    causal: bool = True,
    tree_mask: ArrayLike | None = None,
    q_lengths: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    window: int | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    k_scale: ArrayLike | Pool | None = None,
    sorted: bool = True,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`lightning_indexer` with its keys in pages, for decode and chunked prefill.

    By default query `i` of sequence `b` stands at position `lengths[b] - q_lengths[b] + i`. A key on a
    missing page is never selected.

    Args:
        q: `[B, T, H, D]`, or `[tokens, H, D]` with `q_offsets`. It may be fp8, with its scale folded into
            `weights`.
        k_pages: `[P, 1, page_size, D]`, or a pool of a `PagedKVCache` with one head. It may be fp8.
        weights: `[B, T, H]`.
        page_table: `[B, max_pages]`. An id outside `[0, P)` is a missing page.
        lengths: `[B]`, the stored keys, the queries' own included.
        top_k: How many keys each query selects. Static.
        keep_first: How many of a query's first visible keys it always takes. Static.
        keep_last: The same for its last ones. Both count within `top_k`, and keep their true scores.
        candidates: `[B, T, C]`, blocks of keys, with -1 for none. Only their visible keys and the kept ones
            are scored, so the cost follows `C` and not the length. Their order and repeats do not matter.
        block_size: Candidate `j` stands for the keys from `j * block_size` up to the next block. Static.
        causal: Whether a query sees only the positions up to its own.
        tree_mask: bool `[B, T, T]`, as in `paged_attention`, for a step that is a tree of draft tokens. A
            query selects only from the keys before the step, and from the step's rows that it sees.
        q_lengths: `[B]`, how many of its `T` queries each sequence has; by default all.
        q_offsets: `[B + 1]`, in place of `q_lengths`, for packed queries: sequence `b` owns those from
            `q_offsets[b]` up to `q_offsets[b + 1]`. `weights`, the masks and the results then have
            `tokens` in place of `B, T` too.
        window: A causal query sees only the last `window` tokens, its own included. Static.
        key_range: `(start, end)`, each `[B, T]`: a query sees only the positions `start <= s < end`.
        q_positions: `[T]` or `[B, T]`, where each query stands. A negative one sees nothing.
        compression: How many tokens a key stands for, as in `lightning_indexer`. Static; needs `q_positions`.
        k_scale: A factor on each key's score: `[P, page_size]`, with the pages' layer axis if they have
            one; a pool with one head of size 1; or a scalar.
        sorted: Best first. If False, the same keys in ascending order, which is faster.
        layer: Which entry of the pages' leading layer axis to read. It may be traced.
        implementation: `"gpu"`, `"tpu"`, `"cpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 scores and int32 positions in the sequence, each `[B, T, top_k]`, padded with `(-inf, -1)`.
    """
    queries, weights = indexer_checks.as_queries(q, weights, fp8=True, packed=q_offsets is not None)
    k_pages, index = _as_key_pages(k_pages, layer, queries)
    step = as_step(
        queries,
        k_pages,
        index,
        page_table,
        lengths,
        q_lengths=q_lengths,
        q_offsets=q_offsets,
        tree_mask=tree_mask,
        causal=causal,
        window=window,
        key_range=key_range,
        q_positions=q_positions,
        compression=compression,
    )
    request = indexer_checks.as_request(
        top_k, sorted, keep_first, keep_last, block_size, _capacity(step, k_pages)
    )
    listed = indexer_checks.as_candidates(candidates, block_size, queries)
    operands = (queries, k_pages, weights, _as_key_scale(k_scale, k_pages), listed, step)
    return _run(PAGED_LIGHTNING_INDEXER, implementation, request, operands)


@refuses_symbolic_sizes
def paged_block_indexer(
    q: ArrayLike,
    k_pages: Pages,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    block_size: int,
    top_k: int,
    keep_first: int = 0,
    keep_last: int = 0,
    causal: bool = True,
    q_lengths: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    window: int | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    k_scale: ArrayLike | Pool | None = None,
    sorted: bool = True,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`block_indexer` with its keys in pages, for decode and chunked prefill.

    Its time follows the keys that are stored. The queries stand as in `paged_lightning_indexer`, and a key
    on a missing page counts for no block.

    Args:
        q: `[B, T, G, D]`, or `[tokens, G, D]` with `q_offsets`. It may be fp8.
        k_pages: `[P, 1, page_size, D]`, or a pool of a `PagedKVCache` with one head. It may be fp8.
        page_table: `[B, max_pages]`. An id outside `[0, P)` is a missing page.
        lengths: `[B]`, the stored keys, the queries' own included.
        block_size: Block `j` has the keys from `j * block_size` up to the next block. Static.
        top_k: How many blocks each head selects. Static.
        keep_first: How many of a query's first visible blocks it always takes. Static.
        keep_last: The same for its last ones, so 1 takes a causal query's own. Both count within `top_k`,
            and keep their true scores.
        causal: Whether a query sees only the positions up to its own.
        q_lengths: `[B]`, how many of its `T` queries each sequence has; by default all.
        q_offsets: `[B + 1]`, in place of `q_lengths`, for packed queries, as in `paged_lightning_indexer`.
        window: A causal query sees only the last `window` tokens, its own included. Static.
        key_range: `(start, end)`, each `[B, T]`: a query sees only the positions `start <= s < end`.
        q_positions: `[T]` or `[B, T]`, where each query stands. A negative one sees nothing.
        compression: How many tokens a key stands for, as in `lightning_indexer`. Static; needs `q_positions`.
        k_scale: A factor on each key, as in `paged_lightning_indexer`.
        sorted: Best first. If False, the same blocks in ascending order.
        layer: Which entry of the pages' leading layer axis to read. It may be traced.
        implementation: `"gpu"`, `"tpu"`, `"cpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 scores and int32 blocks, each `[B, T, G, top_k]`, padded with `(-inf, -1)`.
    """
    queries = indexer_checks.as_heads(q, "G", fp8=True, packed=q_offsets is not None)
    k_pages, index = _as_key_pages(k_pages, layer, queries)
    step = as_step(
        queries,
        k_pages,
        index,
        page_table,
        lengths,
        q_lengths=q_lengths,
        q_offsets=q_offsets,
        tree_mask=None,
        causal=causal,
        window=window,
        key_range=key_range,
        q_positions=q_positions,
        compression=compression,
    )
    request = indexer_checks.as_request(
        top_k, sorted, keep_first, keep_last, block_size, _capacity(step, k_pages)
    )
    operands = (queries, k_pages, None, _as_key_scale(k_scale, k_pages), None, step)
    return _run(PAGED_BLOCK_INDEXER, implementation, request, operands)


def _as_key_pages(k_pages: Pages, layer: ArrayLike | None, q: Array) -> tuple[Pages, Array | None]:
    k_pages, index = checks.as_pages("k_pages", k_pages, layer)
    if (k_pages.shape[-3], k_pages.shape[-1]) != (1, q.shape[-1]):
        expected = f"[P, 1, page_size, {q.shape[-1]}]: all heads share one key"
        raise ValueError(f"k_pages has shape {k_pages.shape} but q has {q.shape}; expected {expected}")
    return k_pages, index


def _capacity(step: Step, k_pages: Pages) -> int:
    return step.page_table.shape[1] * k_pages.shape[-2]


def _run(
    operator: Operator[IndexerSpec, IndexerArgs, Found],
    implementation: Implementation | None,
    request: Request,
    operands: tuple[Array, Pages, Array | None, Pages | None, Array | None, Step],
) -> Found:
    """`operands` are those of `_index`."""
    q, k_pages, _, _, candidates, step = operands
    sequences, max_pages = step.page_table.shape
    batch = q.shape[:2] if step.q_offsets is None else packed.batch_shape(len(q), sequences)
    asked = tree.with_spares(request, step.tree_mask)
    spec = IndexerSpec(
        q=jax.ShapeDtypeStruct((*batch, *q.shape[-2:]), q.dtype),
        k=layout_of(k_pages),
        max_pages=max_pages,
        selection=asked.selection,
        pool_pages=math.prod(k_pages.shape[:-3]),
        block_size=request.block_size,
        listed=indexer_checks.listed_keys(candidates, asked),
    )
    return call(_index, choose(operator, implementation, (q, k_pages), spec), request, *operands)


def _as_key_scale(k_scale: ArrayLike | Pool | None, k_pages: Pages) -> Pages | None:
    if k_scale is None:
        return None
    per_key = (*k_pages.shape[:-3], k_pages.shape[-2])
    is_pool = isinstance(k_scale, Pool)
    scale = k_scale if isinstance(k_scale, Pool) else checks.as_array("k_scale", k_scale)
    shapes = [(*k_pages.shape[:-1], 1)] if is_pool else [(), per_key]
    if jnp.issubdtype(scale.dtype, jnp.complexfloating) or scale.shape not in shapes:
        raise ValueError(
            f"k_scale is {scale.dtype}{list(scale.shape)}; expected one real number per key of k_pages, "
            f"{list(per_key)}, a pool with one head of size 1, or a scalar"
        )
    return scale


def _index(
    plan: ForwardPlan,
    request: Request,
    q: Array,
    k_pages: Pages,
    weights: Array | None,
    k_scale: Pages | None,
    candidates: Array | None,
    step: Step,
) -> Found:
    k = as_pool(k_pages)
    if 0 in (q.size, request.selection.k, step.page_table.size, k.data.size):
        return nothing_selected(q, weights, request.selection)
    visible = step.visible(q, k)
    if isinstance(k_scale, Array) and k_scale.ndim == 0:  # Other scales are read beside the keys.
        if weights is None:
            q = q.astype(jnp.float32) * k_scale.astype(jnp.float32)
        else:
            weights = weights.astype(jnp.float32) * k_scale.astype(jnp.float32)
        k_scale = None
    asked = tree.with_spares(request, step.tree_mask)
    args = IndexerArgs(
        q=q,
        weights=weights,
        start=visible.start,
        end=visible.end,
        k=k,
        page_table=visible.page_table,
        layer=visible.layer,
        k_scale=k_scale[None] if isinstance(k_scale, Array) and k_scale.ndim == 2 else k_scale,
        selection=asked.selection,
        candidates=indexer_checks.check_candidates(candidates, _capacity(step, k), request.block_size),
        block_size=request.block_size,
    )
    run = functools.partial(kept.select, plan.run_on_one_device, asked)
    if visible.starts is None:
        found = plan.run(args, run)
    else:
        found = packed.select_keys(plan, run, args, visible.starts, visible.q_lengths)
    return (
        found
        if step.tree_mask is None
        else tree.best_on_branches(plan, request, visible.branches, candidates, found)
    )
