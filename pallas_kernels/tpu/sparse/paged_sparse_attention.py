"""Paged sparse attention for TPU: `sparse_attention`'s kernel, reading the pool where it lies.

A slot's DMA brings the two 16-bit or four 8-bit tokens that share its words. The scalar unit bounds it.

The operator is the sparse attention of DeepSeek-V3.2 (arXiv:2512.02556), over the pages of PagedAttention
(arXiv:2309.06180).
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.sparse import PagedSparseAttentionArgs, PagedSparseSpec, SparseSpec
from jaxops._core.chunks import Chunk, map_chunks
from jaxops._core.pool import TPU_LANES, Pool, copy_drawback
from jaxops._core.sizes import round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.scaled_rows import scaling_support
from jaxops.pallas_kernels.tpu.sparse.groups import heads_of, map_groups
from jaxops.pallas_kernels.tpu.sparse.plan import (
    GatherGeometry,
    SlotLists,
    selection_drawback,
    sparse_refusal,
)
from jaxops.pallas_kernels.tpu.sparse.sparse_attention import attend, chunks


def support(spec: PagedSparseSpec, target: Target) -> Support:
    drawback = next(filter(None, (copy_drawback(x, x.tiled_for_tpu()) for x in spec.layouts)), None)
    scaling = scaling_support(spec.layouts)
    refusal = scaling.refusal or sparse_refusal(target, spec.sparse)
    return Support(refusal, scaling.drawback or drawback or selection_drawback(spec.sparse))


def paged_sparse_attention(args: PagedSparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    pools = [x.converted(x.layout.tiled_for_tpu()) for x in (args.k, args.v) if x is not None]
    groups = args.k.heads
    if not args.spec.per_group:
        return _attend(args, args.spec, pools, lambda page: page, target)
    # Each head of each page counts as a page.
    heads = [x.with_data(x.data.reshape(len(x.data), -1, 1, *x.data.shape[3:])) for x in pools]

    def of_group(group: Array) -> tuple[Array, Array]:
        logit_scale, v_scale, sinks = (
            heads_of(x, group, groups, axis=0) for x in (args.logit_scale, args.v_scale, args.sinks)
        )
        own = args.replace(q=heads_of(args.q, group, groups), indices=args.indices[:, :, group])
        own = own.replace(logit_scale=logit_scale, v_scale=v_scale, sinks=sinks)
        return _attend(own, args.spec._replace(groups=1), heads, lambda page: page * groups + group, target)

    return map_groups(of_group, groups)


def _attend(
    args: PagedSparseAttentionArgs,
    spec: SparseSpec,
    pools: list[Pool],
    place_of: Callable[[Array], Array],
    target: Target,
) -> tuple[Array, Array]:
    """`place_of` turns the number of a page, counted through the layers, into its place in `pools`."""
    value_lanes = slice(0, round_up(args.value_dim, TPU_LANES))
    geometry = GatherGeometry.of(spec, [x.layout for x in pools], value_lanes, target)
    stored = [lax.collapse(x.data, 0, 2) for x in pools]
    # The slots of blocks are many times the indices, so those are located a chunk at a time.
    located = args.locate_slots() if spec.block_size == 1 else None

    def of_chunk(chunk: Chunk) -> tuple[Array, Array]:
        q = chunk.queries_of(args.q)
        page, offset = map(chunk.queries_of, located) if located else args.part(chunk).locate_slots()
        places = place_of(args.layer * args.k.pages + jnp.maximum(page, 0))
        lists = SlotLists.of(geometry, places, offset, page >= 0)
        factors = (args.logit_scale, args.v_scale, args.sinks)
        return attend(geometry, q, stored, lists, factors, target, paged=True)

    return map_chunks(of_chunk, args.q.shape, chunks(geometry, args.q))
