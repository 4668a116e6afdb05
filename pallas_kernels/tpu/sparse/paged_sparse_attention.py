"""Paged sparse attention for TPU: `sparse_attention`'s kernel, reading the pool where it lies.

A slot's DMA brings the two 16-bit or four 8-bit tokens that share its words. The scalar unit bounds it.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.sparse import Heads, PagedSparse
from jaxops._core.chunks import Chunk, map_chunks
from jaxops._core.pool import TPU_LANES, PageLayout, copy_drawback
from jaxops._core.sizes import round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.sparse.plan import Geometry, Lists, sparse_refusal
from jaxops.pallas_kernels.tpu.sparse.sparse_attention import attend, chunks


def support(target: Target, heads: Heads, layouts: list[PageLayout]) -> Support:
    drawback = next(filter(None, (copy_drawback(x, x.tiled_for_tpu()) for x in layouts)), None)
    return Support(sparse_refusal(target, heads), drawback)


def paged_sparse_attention(problem: PagedSparse, value_dim: int, *, target: Target) -> tuple[Array, Array]:
    pools = [x.converted(x.layout.tiled_for_tpu()) for x in (problem.k, problem.v) if x is not None]
    value_lanes = slice(0, round_up(value_dim, TPU_LANES))
    geometry = Geometry.of(problem.heads(value_dim), [x.layout for x in pools], value_lanes, target)
    stored = [lax.collapse(x.data, 0, 2) for x in pools]

    def of_chunk(chunk: Chunk) -> tuple[Array, Array]:
        q, page, offset = map(chunk.queries_of, (problem.q, problem.page, problem.offset))
        lists = Lists.of(geometry, problem.layer * problem.k.pages + jnp.maximum(page, 0), offset, page >= 0)
        factors = (problem.logit_scale, problem.v_scale, problem.sinks)
        return attend(geometry, q, stored, lists, factors, target, paged=True)

    return map_chunks(of_chunk, problem.q.shape, chunks(geometry, problem.q))
