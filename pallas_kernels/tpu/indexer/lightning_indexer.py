"""The lightning indexer for TPU: for each chunk of queries, `scores` and then the top-k kernel.

A chunk's scores pass through HBM, at 4 bytes for 16,384 operations at the published sizes. The matrix unit
bounds the first kernel, and the vector units the second.

The indexer is that of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import functools

from jax import Array

from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.config import config_for
from jaxops._core.listed_ranks import select_keys
from jaxops._core.pool import copy_drawback
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.stored_keys import score_and_select
from jaxops.pallas_kernels.tpu.indexer import listed_keys
from jaxops.pallas_kernels.tpu.indexer.scores import Config, ScoreTiling, index_scores, readable
from jaxops.pallas_kernels.tpu.lib.launch import refusal
from jaxops.pallas_kernels.tpu.top_k import top_k

_MOST_PAGES = 1 << 16  # Two rows of the page table are in scalar memory at once.


def support(spec: IndexerSpec, target: Target) -> Support:
    if spec.listed:
        scoring = listed_keys.support(spec, target)
        return scoring._replace(
            refusal=scoring.refusal or top_k.selection_refusal(target, spec.listed, spec.selection)
        )
    return Support(streaming_refusal(spec, target, spec.max_pages * spec.k.page_size))


def streaming_refusal(spec: IndexerSpec, target: Target, width: int) -> str | None:
    """Says why the keys cannot be streamed, or the best of `width` ranks selected, if so."""
    if spec.max_pages > _MOST_PAGES:
        return f"page_table has {spec.max_pages} columns; at most {_MOST_PAGES} fit in scalar memory"
    if max(spec.q.shape[2:]) > 1024:
        return "more than 1024 heads, or heads larger than 1024, do not fit in vector memory"
    return refusal(target, spec.q.dtype, spec.k.dtype) or top_k.selection_refusal(
        target, width, spec.selection
    )


def paged_support(spec: IndexerSpec, target: Target) -> Support:
    """Like `support`. The same kernels read pages, but copy a cache whose layout they cannot read."""
    verdict = support(spec, target)
    return verdict._replace(drawback=verdict.drawback or copy_drawback(spec.k, readable(spec.k)))


def lightning_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    select = functools.partial(top_k.select, selection=args.selection, target=target)
    if args.candidates is not None:
        args = args.replace(k=args.k.converted(args.k.layout.tiled_for_tpu()))
        return select_keys(args, listed_keys.ranker(target), select)
    tiling = ScoreTiling.choose(args.q, args.k.layout, target, args.capacity)
    return score_and_select(
        args.replace(k=args.k.converted(tiling.k)),
        lambda part: index_scores(part, tiling, target),
        select,
        tiling.block_q,
        config_for(Config, target).chunk_queries,
    )
