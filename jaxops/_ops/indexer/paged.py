"""`paged_lightning_indexer`: the lightning indexer over a paged cache of its keys."""

import math
from typing import Any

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
from jaxops._ops.attention.tree import Branches, as_tree_mask
from jaxops._ops.indexer import indexer_checks, packed, tree
from jaxops._ops.indexer.lightning import ForwardPlan, select_keys
from jaxops._ops.indexer.operators import PAGED_LIGHTNING_INDEXER
from jaxops._ops.masks import as_key_range, clamp_lengths, visible_keys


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
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    k_scale: ArrayLike | Pool | None = None,
    sorted: bool = True,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`lightning_indexer` with its keys in pages, for decode and chunked prefill.

    Query `i` of sequence `b` stands at position `lengths[b] - q_lengths[b] + i`. A key on a missing page is
    never selected.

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
            `q_offsets[b]` up to `q_offsets[b + 1]`. `weights`, `key_range` and the results then have
            `tokens` in place of `B, T` too.
        key_range: `(start, end)`, each `[B, T]`: a query sees only the positions `start <= s < end`.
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
    table, source = checks.as_page_table(page_table)
    lengths = checks.as_per_sequence("lengths", lengths, len(table), source)
    rows = checks.as_rows("q", queries, "H", "q_lengths", q_lengths, q_offsets, len(table), source)
    masks = (lengths, *rows, as_key_range(key_range, queries.shape[:-2]))
    scale = _as_key_scale(k_scale, k_pages)
    selection, causal = indexer_checks.as_selection(top_k, sorted), checks.as_flag("causal", causal)
    tree_mask = as_tree_mask(tree_mask, queries, len(table), causal)

    batch = queries.shape[:2] if q_offsets is None else packed.batch_shape(len(queries), len(table))
    q_type = jax.ShapeDtypeStruct((*batch, *queries.shape[-2:]), queries.dtype)
    asked = tree.with_spares(selection, tree_mask)
    spec = IndexerSpec(q_type, layout_of(k_pages), table.shape[1], asked, math.prod(k_pages.shape[:-3]))
    plan = choose(PAGED_LIGHTNING_INDEXER, implementation, (queries, k_pages), spec)
    arrays = (queries, k_pages, weights, table, index, scale, *masks)
    if tree_mask is None:
        return call(_index, plan, (selection, causal), *arrays)
    return call(_index_in_tree, plan, selection, tree_mask, *arrays)


def _as_key_scale(k_scale: Any, k_pages: Pages) -> Any:
    if k_scale is None:
        return None
    per_key = (*k_pages.shape[:-3], k_pages.shape[-2])
    is_pool = isinstance(k_scale, Pool)
    scale = checks.as_written("k_scale", k_scale) if is_pool else checks.as_array("k_scale", k_scale)
    shapes = [(*k_pages.shape[:-1], 1)] if is_pool else [(), per_key]
    if jnp.issubdtype(scale.dtype, jnp.complexfloating) or scale.shape not in shapes:
        raise ValueError(
            f"k_scale is {scale.dtype}{list(scale.shape)}; expected one real number per key of k_pages, "
            f"{list(per_key)}, a pool with one head of size 1, or a scalar"
        )
    return scale


def _index_in_tree(
    plan: ForwardPlan, selection: Selection, tree_mask: Array, *arrays: Any
) -> tuple[Array, Array]:
    """`arrays` are those of `_index`."""
    q, k_pages, _, page_table, _, _, lengths, q_lengths, q_offsets, _ = arrays
    scores, indices = _index(plan, (tree.with_spares(selection, tree_mask), False), *arrays)
    if 0 in (scores.size, tree_mask.size):
        return scores[..., : selection.k], indices[..., : selection.k]
    capacity = page_table.shape[1] * layout_of(k_pages).page_size
    lengths = checks.clamp_counts("lengths", lengths, len(page_table), capacity)
    runs = None if q_offsets is None else checks.clamp_offsets("q_offsets", q_offsets, len(q))
    branches = Branches.of(tree_mask, lengths, q, q_lengths, runs)
    return tree.best_on_branches(plan, selection, branches, scores, indices)


def _index(
    plan: ForwardPlan,
    options: tuple[Selection, bool],
    q: Array,
    k_pages: Pages,
    weights: Array,
    page_table: Array,
    layer: Array | None,
    k_scale: Pages | None,
    lengths: Array,
    q_lengths: Array | None,
    q_offsets: Array | None,
    key_range: tuple[Array, Array] | None,
) -> tuple[Array, Array]:
    selection, causal = options
    k = as_pool(k_pages)
    page_size = k.layout.page_size
    layer, exists = checks.clamp_layer(layer, k.shape[0])
    lengths = checks.clamp_counts("lengths", lengths, len(page_table), page_table.shape[1] * page_size)
    lengths = jnp.where(exists, lengths, 0)
    weights, scale = _place_scale(weights, k_scale)
    if q_offsets is not None:
        rows = checks.clamp_offsets("q_offsets", q_offsets, len(q))
        page_table = checks.check_page_ids(page_table, k.pages, page_size, 0, lengths)
        keys = (k, page_table, layer, scale)
        return packed.select_keys(plan, selection, causal, q, weights, keys, lengths, rows, key_range)
    q_lengths = clamp_lengths("q_lengths", q_lengths, q)
    page_table = checks.check_page_ids(page_table, k.pages, page_size, 0, lengths)
    start, end = visible_keys(q.shape[1], q_lengths, lengths, causal, key_range)
    return select_keys(plan, IndexerArgs(q, weights, start, end, k, page_table, layer, scale, selection))


def _place_scale(weights: Array, k_scale: Pages | None) -> tuple[Array, Pages | None]:
    """A scalar goes into the weights. Other scales stay in their pages, and are read beside the keys."""
    if k_scale is None or isinstance(k_scale, Pool):
        return weights, k_scale
    if k_scale.ndim == 0:
        return weights.astype(jnp.float32) * k_scale.astype(jnp.float32), None
    return weights, k_scale if k_scale.ndim == 3 else k_scale[None]
