"""The paged indexer for Hopper. The kernels of `lightning_indexer` read pages to begin with."""

import jax

from jaxops._core.args.indexer import Selection
from jaxops._core.pool import PageLayout, copy_drawback
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.indexer import lightning_indexer
from jaxops.pallas_kernels.gpu.indexer.scores import readable

paged_lightning_indexer = lightning_indexer.lightning_indexer


def support(
    target: Target, q: jax.ShapeDtypeStruct, k: PageLayout, max_pages: int, selection: Selection
) -> Support:
    refusal = lightning_indexer.support(target, q, k, max_pages, selection).refusal
    return Support(refusal, copy_drawback(k, readable(k)))
