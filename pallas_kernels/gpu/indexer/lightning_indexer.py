"""The lightning indexer for Hopper: for each chunk of queries, `_index_scores` and then the top-k kernel.

A chunk's scores pass through global memory. That is 4 bytes for 16,384 operations at the published sizes, so
the tensor cores bound the whole.
"""

import jax
from jax import Array

from jaxops._core.args.indexer import Scoring, Selection
from jaxops._core.config import config_for
from jaxops._core.pool import PageLayout
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.stored_keys import score_and_select
from jaxops.pallas_kernels.gpu.indexer.scores import MOST_HEADS, Config, Tiling, index_scores
from jaxops.pallas_kernels.gpu.lib.launch import generation
from jaxops.pallas_kernels.gpu.lib.tiles import move_support
from jaxops.pallas_kernels.gpu.top_k import top_k


def support(
    target: Target, q: jax.ShapeDtypeStruct, k: PageLayout, max_pages: int, selection: Selection
) -> Support:
    if generation(target) != 9:
        return Support(f"the kernel needs Hopper's wgmma, which {target.kind} lacks")
    if refusal := move_support(target, q.dtype).refusal or move_support(target, k.dtype).refusal:
        return Support(refusal)
    if q.shape[2] > MOST_HEADS:
        return Support(f"{q.shape[2]} heads do not fit in a warpgroup's registers; the limit is {MOST_HEADS}")
    if Tiling.choose(q, k, target) is None:
        return Support(f"{q.shape[2]} {q.dtype} heads of size {k.head_dim} do not fit in shared memory")
    return Support(top_k.refusal(target, max_pages * k.page_size, selection))


def lightning_indexer(problem: Scoring, selection: Selection, *, target: Target) -> tuple[Array, Array]:
    tiling = Tiling.choose(problem.q, problem.k.layout, target)
    assert tiling is not None
    return score_and_select(
        problem._replace(k=problem.k.converted(tiling.k)),
        lambda part: index_scores(part, tiling, target),
        lambda ranks, ranges: top_k.select(ranks, ranges, selection, target),
        tiling.block_queries,
        config_for(Config, target).chunk_queries,
    )
