"""Paged sparse attention for TPU: `sparse_attention`'s kernel, reading the pool where it lies.

A slot's DMA brings the two 16-bit or four 8-bit tokens that share its words. The scalar unit bounds it.

The operator is the sparse attention of DeepSeek-V3.2 (arXiv:2512.02556), over the pages of PagedAttention
(arXiv:2309.06180).
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.sparse import PagedSparseAttentionArgs, PagedSparseSpec
from jaxops._core.chunks import Chunk, map_chunks
from jaxops._core.pool import TPU_LANES, copy_drawback
from jaxops._core.sizes import round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.sparse.plan import GatherGeometry, SlotLists, sparse_refusal
from jaxops.pallas_kernels.tpu.sparse.sparse_attention import attend, chunks


def support(spec: PagedSparseSpec, target: Target) -> Support:
    drawback = next(filter(None, (copy_drawback(x, x.tiled_for_tpu()) for x in spec.layouts)), None)
    return Support(sparse_refusal(target, spec.sparse), drawback)


def paged_sparse_attention(args: PagedSparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    pages_of_slots, offsets = args.locate_slots()
    pools = [x.converted(x.layout.tiled_for_tpu()) for x in (args.k, args.v) if x is not None]
    value_lanes = slice(0, round_up(args.value_dim, TPU_LANES))
    geometry = GatherGeometry.of(args.spec, [x.layout for x in pools], value_lanes, target)
    stored = [lax.collapse(x.data, 0, 2) for x in pools]

    def of_chunk(chunk: Chunk) -> tuple[Array, Array]:
        q, page, offset = map(chunk.queries_of, (args.q, pages_of_slots, offsets))
        lists = SlotLists.of(geometry, args.layer * args.k.pages + jnp.maximum(page, 0), offset, page >= 0)
        factors = (args.logit_scale, args.v_scale, args.sinks)
        return attend(geometry, q, stored, lists, factors, target, paged=True)

    return map_chunks(of_chunk, args.q.shape, chunks(geometry, args.q))
