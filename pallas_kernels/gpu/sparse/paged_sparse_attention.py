"""Paged sparse attention on a GPU: `sparse_attention`'s kernel, whose table of rows is the whole pool.

Pages of another type than the queries land in a ring of their own, and the gathering warpgroup converts them.
Those with a scale for each token are scaled where they land.
Decode is bound by reading the selected tokens, and at a small batch by latency.

The operator is the sparse attention of DeepSeek-V3.2 (arXiv:2512.02556), over the pages of PagedAttention
(arXiv:2309.06180).
"""

from jax import Array

from jaxops._core.args.sparse import PagedSparseAttentionArgs, PagedSparseSpec
from jaxops._core.pool import PageLayout, copy_drawback
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.lib.scaled_table import are_scaled, gathered_lanes, scaling_refusal, table_of
from jaxops.pallas_kernels.gpu.sparse import forward
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.piece_lists import lists_of_pages
from jaxops.pallas_kernels.gpu.sparse.plan import Tables, refusal, too_large


def _readable(layout: PageLayout) -> PageLayout:
    return layout.padded(layout.page_size, gathered_lanes(layout, TILE))


def support(spec: PagedSparseSpec, target: Target) -> Support:
    if refused := scaling_refusal(spec.layouts):
        return Support(refused)
    geometry = SparseGeometry.of(
        target, spec.sparse, spec.layouts[0].page_size, scaled=are_scaled(spec.layouts)
    )
    fits = forward.choose_kernel(geometry, target)
    drawback = next(filter(None, (copy_drawback(x, _readable(x)) for x in spec.layouts)), None)
    return Support(
        refusal(target, spec.sparse) or (None if fits else too_large(target, spec.sparse)), drawback
    )


def paged_sparse_attention(args: PagedSparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    shape = args.q.shape
    geometry = SparseGeometry.of(
        target, args.spec, args.k.layout.page_size, scaled=are_scaled([args.k.layout])
    )
    parts = 1
    if not target.batch_invariant:  # Both of these would order a query's slots by the rest of the call.
        geometry = geometry.shared_among(shape[1])
        parts = forward.choose_parts(geometry, shape, target)
    pools = [pool.converted(_readable(pool.layout)) for pool in (args.k, args.v) if pool is not None]
    tables = Tables(
        geometry.table(geometry.by_unit(args.q), geometry.operands.q_terms),
        list(map(table_of, pools, (args.k_scales, args.v_scales))),
        args.logit_scale,
    )
    lists = lists_of_pages(geometry, args, parts)
    are_pools = all(pool.layout.keeps_alignment for pool in pools)
    out, lse = forward.attend(geometry, tables, lists, args.v_scale, args.sinks, target, are_pools)
    return geometry.by_head(out, shape)[..., : args.value_dim], geometry.by_head(lse, shape)
