"""The warm-up loss's gradient, from the steps in `indexer_warmup_loss`."""

from jax import Array

from jaxops._core import warmup
from jaxops._core.target import Target
from jaxops._core.warmup import Warmup
from jaxops.pallas_kernels.gpu.sparse.indexer_warmup_loss import Steps
from jaxops.pallas_kernels.gpu.sparse.indexer_warmup_loss import support as support


def indexer_warmup_loss_grad(problem: Warmup, dloss: Array, *, target: Target) -> tuple[Array, Array, Array]:
    return warmup.gradient(Steps(target), problem, dloss)
