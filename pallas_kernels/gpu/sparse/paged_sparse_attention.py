"""Paged sparse attention for Hopper: `sparse_attention`'s kernel, whose table of rows is the whole pool.

Pages of another type than the queries land in a ring of their own, and the gathering warpgroup converts them.
Decode is bound by reading the selected tokens, and at a small batch by latency.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.sparse import Heads, PagedSparse
from jaxops._core.pool import PageLayout, copy_drawback
from jaxops._core.sizes import round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.sparse import forward
from jaxops.pallas_kernels.gpu.sparse.plan import TILE, Geometry, Lists, Tables, refusal, too_large


def _readable(layout: PageLayout) -> PageLayout:
    return layout.padded(layout.page_size, round_up(layout.head_dim, TILE))


def support(target: Target, heads: Heads, layouts: list[PageLayout]) -> Support:
    fits = forward.stages(Geometry.of(heads, layouts[0].page_size))
    drawback = next(filter(None, (copy_drawback(x, _readable(x)) for x in layouts)), None)
    return Support(refusal(target, heads) or (None if fits else too_large(heads)), drawback)


def paged_sparse_attention(problem: PagedSparse, value_dim: int, *, target: Target) -> tuple[Array, Array]:
    (_, pages, groups, page_size, _), shape = problem.k.shape, problem.q.shape
    geometry = Geometry.of(problem.heads(value_dim), page_size)
    stored = [
        pool.converted(_readable(pool.layout)).data for pool in (problem.k, problem.v) if pool is not None
    ]
    tables = Tables(
        geometry.table(geometry.by_unit(problem.q), geometry.operands.q_terms),
        [x.reshape(1, -1, x.shape[-1]) for x in stored],
        problem.logit_scale,
    )
    rows = (problem.layer * pages + problem.page) * (groups * page_size) + problem.offset
    parts = forward.choose_parts(geometry, shape[0] * shape[1], target)
    lists = Lists.of(jnp.where(problem.page >= 0, rows, -1), parts)
    out, lse = forward.attend(geometry, tables, lists, problem.v_scale, problem.sinks, target)
    return geometry.by_head(out, shape)[..., :value_dim], geometry.by_head(lse, shape)
