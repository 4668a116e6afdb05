"""The lightning indexer for TPU: for each chunk of queries, `_index_scores` and then the top-k kernel.

A chunk's scores pass through HBM, at 4 bytes for 16,384 operations at the published sizes. The matrix unit
bounds the first kernel, and the vector units the second.
"""

import jax
from jax import Array

from jaxops._core.args.indexer import Scoring, Selection
from jaxops._core.config import config_for
from jaxops._core.pool import PageLayout
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.stored_keys import score_and_select
from jaxops.pallas_kernels.tpu.indexer.scores import Config, Tiling, index_scores
from jaxops.pallas_kernels.tpu.lib.launch import refusal
from jaxops.pallas_kernels.tpu.top_k import top_k

_MOST_PAGES = 1 << 16  # Two rows of the page table are in scalar memory at once.


def support(
    target: Target, q: jax.ShapeDtypeStruct, k: PageLayout, max_pages: int, selection: Selection
) -> Support:
    if max_pages > _MOST_PAGES:
        return Support(f"page_table has {max_pages} columns; at most {_MOST_PAGES} fit in scalar memory")
    if max(q.shape[2:]) > 1024:
        return Support("more than 1024 heads, or heads larger than 1024, do not fit in vector memory")
    return Support(
        refusal(target, q.dtype, k.dtype) or top_k.refusal(target, max_pages * k.page_size, selection)
    )


def lightning_indexer(problem: Scoring, selection: Selection, *, target: Target) -> tuple[Array, Array]:
    tiling = Tiling.choose(problem.q, problem.k.layout, target, problem.capacity)
    return score_and_select(
        problem._replace(k=problem.k.converted(tiling.k)),
        lambda part: index_scores(part, tiling, target),
        lambda ranks, ranges: top_k.select(ranks, ranges, selection, target),
        tiling.queries,
        config_for(Config, target).chunk_queries,
    )
