"""The forward pass that both indexers run on keys in an array."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.indexer import IndexerArgs, IndexerSpec, UnpagedIndexerArgs
from jaxops._core.args.top_k import Selection
from jaxops._core.pool import PageLayout
from jaxops._dispatch.plan import Plan
from jaxops._ops.indexer import indexer_checks, kept
from jaxops._ops.indexer.kept import Found, Request
from jaxops._ops.masks import Masks
from jaxops._parallel.per_shard import run_per_shard

ForwardPlan = Plan[IndexerArgs, Found]


def spec_of(q: Array, k: Array, request: Request, listed: int | None = None) -> IndexerSpec:
    layout = PageLayout.plain(k.dtype, *k.shape[1:])
    queries = jax.ShapeDtypeStruct(q.shape, q.dtype)
    return IndexerSpec(queries, layout, 1, request.selection, len(k), request.block_size, listed)


def nothing_selected(q: Array, weights: Array | None, selection: Selection) -> Found:
    shape = (*q.shape[: -1 if weights is None else -2], selection.k)
    return jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)


def select(
    plan: ForwardPlan,
    request: Request,
    q: Array,
    k: Array,
    weights: Array | None,
    k_scale: Array | None,
    candidates: Array | None,
    masks: Masks,
) -> Found:
    start, end = masks.ranges(q, k)
    if 0 in (start.size, request.selection.k, k.size):
        return nothing_selected(q, weights, request.selection)
    k_scale = None if k_scale is None else jnp.broadcast_to(k_scale, k.shape[:2])
    candidates = indexer_checks.check_candidates(candidates, k.shape[1], request.block_size)
    args = UnpagedIndexerArgs(
        q, weights, start, end, k, k_scale, candidates, request.selection, request.block_size
    )
    on_pages = functools.partial(kept.select, plan.run_on_one_device, request)
    is_reference = plan.implementation == "reference"
    return run_per_shard(plan.operator.name, lambda x: on_pages(x.as_pages()), args, is_reference)
