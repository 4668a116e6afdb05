"""The lightning indexer on a GPU: for each chunk of queries, `scores` and then the top-k kernel.

A chunk's scores pass through global memory. That is 4 bytes for 16,384 operations at the published sizes, so
the tensor cores bound the whole.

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
from jaxops.pallas_kernels.gpu.indexer import listed_keys
from jaxops.pallas_kernels.gpu.indexer.score_tiling import MOST_HEADS, Config, ScoreTiling, readable
from jaxops.pallas_kernels.gpu.indexer.scores import index_scores
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.tiles import move_support
from jaxops.pallas_kernels.gpu.top_k import top_k


def support(spec: IndexerSpec, target: Target) -> Support:
    if refusal := move_support(target, spec.q.dtype).refusal or move_support(target, spec.k.dtype).refusal:
        return Support(refusal)
    if spec.q.shape[2] > MOST_HEADS:
        return Support(
            f"{spec.q.shape[2]} heads do not fit in a warpgroup's registers; the limit is {MOST_HEADS}"
        )
    if spec.listed:
        refusal = listed_keys.support(spec, target).refusal
        return Support(refusal or top_k.selection_refusal(target, spec.listed, spec.selection))
    if ScoreTiling.choose(spec.q, spec.k, target) is None:
        heads = f"{spec.q.shape[2]} {spec.q.dtype} heads of size {spec.k.head_dim}"
        return Support(card_for(target).no_room(heads))
    if card_for(target).portable and spec.pool_pages * readable(spec.k).rows >= 1 << 31:
        return Support("there are too many keys, counting each layer's, for 32-bit row numbers")
    return Support(top_k.selection_refusal(target, spec.max_pages * spec.k.page_size, spec.selection))


def paged_support(spec: IndexerSpec, target: Target) -> Support:
    """Like `support`. The same kernels read pages, but copy a cache whose layout they cannot read."""
    needed = listed_keys.readable(spec.k) if spec.listed else readable(spec.k)
    return Support(support(spec, target).refusal, copy_drawback(spec.k, needed))


def lightning_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    select = functools.partial(top_k.select, selection=args.selection, target=target)
    if args.candidates is not None:
        args = args.replace(k=args.k.converted(listed_keys.readable(args.k.layout)))
        return select_keys(args, listed_keys.ranker(target), select)
    tiling = ScoreTiling.choose(args.q, args.k.layout, target)
    assert tiling is not None
    return score_and_select(
        args.replace(k=args.k.converted(tiling.k)),
        lambda part: index_scores(part, tiling, target),
        select,
        tiling.block_q,
        config_for(Config, target).chunk_queries,
    )
