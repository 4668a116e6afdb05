"""The indexer's scores of listed keys for TPU.

One grid step owns a query, and gathers its keys by DMA, as paged sparse attention does. The scalar unit,
which starts one DMA for each piece of a block, bounds it.

It is the second stage of the lightning indexer, and finds the keys that get a block's gradient.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core import listed_ranks
from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.args.sparse import SparseSpec
from jaxops._core.listed_ranks import Places, Ranker
from jaxops._core.pool import PageLayout
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.tpu.lib.launch import Ref
from jaxops.pallas_kernels.tpu.sparse.fetched_rows import unpack
from jaxops.pallas_kernels.tpu.sparse.grid import AnyGather, for_each_query
from jaxops.pallas_kernels.tpu.sparse.plan import GatherGeometry, SlotLists, sparse_refusal

_CHUNK_SLOTS = 1 << 23


def support(spec: IndexerSpec, target: Target) -> Support:
    assert spec.listed is not None
    untried = "for listed keys the kernel has not been through the TPU compiler; name it to run it"
    return Support(sparse_refusal(target, _as_sparse(spec.q, spec.k, spec.listed, spec.block_size)), untried)


def best_keys(args: IndexerArgs, target: Target) -> Array:
    tiled = args.k.converted(args.k.layout.tiled_for_tpu())
    return listed_ranks.best_keys(args.replace(k=tiled), ranker(target))


def ranker(target: Target) -> Ranker:
    """It takes a pool that is tiled."""
    return Ranker(functools.partial(_rank_slots, target=target), _CHUNK_SLOTS)


def _as_sparse(q: Shaped, k: PageLayout, slots: int, block_size: int) -> SparseSpec:
    """The attention that would gather the same keys, if it had no values."""
    return SparseSpec(
        q.dtype,
        k.dtype,
        None,
        groups=1,
        ratio=q.shape[2],
        dim=k.head_dim,
        value_dim=0,
        slots=slots,
        rows=0,
        block_size=block_size,
    )


def _rank_slots(args: IndexerArgs, target: Target) -> Array:
    layout, places = args.k.layout, Places.of(args)
    slots, heads = places.page.shape[2], args.q.shape[2]
    geometry = GatherGeometry.of(
        _as_sparse(args.q, layout, slots, args.block_size), [layout], slice(0), target
    )
    pages = args.layer * args.k.pages + jnp.maximum(places.page, 0)
    lists = SlotLists.of(geometry, pages, places.offset, places.page >= 0)
    per_query = [geometry.by_group(jnp.tile(args.q, layout.fold), layout.lanes)]
    if not args.selects_blocks:
        per_query.append(geometry.by_group(args.head_weights[..., None], 1))

    def kernel(gather: AnyGather, q_ref: Ref, *refs: Ref) -> None:
        *weights, scores_ref = refs

        def step(tile: Array, marks: Array, rows: list[Array], _: None) -> None:
            k = unpack(rows[0], layout, marks) if geometry.piece == 1 else rows[0]
            terms = geometry.multiply("grd,gsd->grs", q_ref[...], k)
            if weights:
                terms = jnp.maximum(terms, 0.0) * weights[0][...]
            # A head of padding gives NaN for an infinite key.
            terms = jnp.where(lax.broadcasted_iota(jnp.int32, terms.shape, 1) < heads, terms, 0.0)
            scores_ref[pl.ds(tile, 1)] = terms.sum(0).sum(0, keepdims=True)

        gather.fold(step, None)

    (scores,) = for_each_query(
        kernel,
        "listed_scores",
        geometry,
        target,
        lists,
        [lax.collapse(args.k.data, 0, 2)],
        sequences=len(args.q),
        per_query=per_query,
        results=[jax.ShapeDtypeStruct(lists.marks.shape, jnp.float32)],
    )
    # A tile's slots are ordered by their place within a fetched row.
    scores = scores.reshape(*scores.shape[:2], geometry.phases, -1).swapaxes(2, 3)
    return places.ranks(args, scores.reshape(*args.start.shape, -1)[..., :slots])
