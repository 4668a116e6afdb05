"""`paged_lightning_indexer`: the lightning indexer over a paged cache of its keys."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.args.top_k import Selection
from jaxops._core.pool import Pages, Pool, as_pool, layout_of
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.indexer import indexer_checks, packed, tree
from jaxops._ops.indexer.lightning import ForwardPlan, nothing_selected
from jaxops._ops.indexer.operators import PAGED_LIGHTNING_INDEXER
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
    k_pages, index = checks.as_pages("k_pages", k_pages, layer)
    if (k_pages.shape[-3], k_pages.shape[-1]) != (1, queries.shape[-1]):
        expected = f"[P, 1, page_size, {queries.shape[-1]}]: all heads share one key"
        raise ValueError(f"k_pages has shape {k_pages.shape} but q has {queries.shape}; expected {expected}")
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
    scale = _as_key_scale(k_scale, k_pages)
    selection = indexer_checks.as_selection(top_k, sorted)

    sequences, max_pages = step.page_table.shape
    batch = queries.shape[:2] if q_offsets is None else packed.batch_shape(len(queries), sequences)
    q_type = jax.ShapeDtypeStruct((*batch, *queries.shape[-2:]), queries.dtype)
    asked = tree.with_spares(selection, step.tree_mask)
    spec = IndexerSpec(q_type, layout_of(k_pages), max_pages, asked, math.prod(k_pages.shape[:-3]))
    plan = choose(PAGED_LIGHTNING_INDEXER, implementation, (queries, k_pages), spec)
    return call(_index, plan, selection, queries, k_pages, weights, scale, step)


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
    selection: Selection,
    q: Array,
    k_pages: Pages,
    weights: Array,
    k_scale: Pages | None,
    step: Step,
) -> tuple[Array, Array]:
    k = as_pool(k_pages)
    if 0 in (q.size, selection.k, step.page_table.size, k.data.size):
        return nothing_selected(q.shape[:-2], selection)
    visible = step.visible(q, k)
    weights, scale = _place_scale(weights, k_scale)
    args = IndexerArgs(
        q=q,
        weights=weights,
        start=visible.start,
        end=visible.end,
        k=k,
        page_table=visible.page_table,
        layer=visible.layer,
        k_scale=scale,
        selection=tree.with_spares(selection, step.tree_mask),
    )
    if visible.starts is None:
        found = plan.run(args)
    else:
        found = packed.select_keys(plan, args, visible.starts, visible.q_lengths)
    return (
        found if step.tree_mask is None else tree.best_on_branches(plan, selection, visible.branches, *found)
    )


def _place_scale(weights: Array, k_scale: Pages | None) -> tuple[Array, Pages | None]:
    """A scalar goes into the weights. Other scales stay in their pages, and are read beside the keys."""
    if k_scale is None or isinstance(k_scale, Pool):
        return weights, k_scale
    if k_scale.ndim == 0:
        return weights.astype(jnp.float32) * k_scale.astype(jnp.float32), None
    return weights, k_scale if k_scale.ndim == 3 else k_scale[None]
