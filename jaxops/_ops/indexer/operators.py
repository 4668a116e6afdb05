"""The implementations of the lightning indexer and of its gradient."""

from jaxops._core.args.indexer import IndexerGradSpec, IndexerSpec
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._xla import lightning_indexer as xla
from jaxops._xla import lightning_indexer_grad as xla_grad
from jaxops.reference import _operators as reference

LIGHTNING_INDEXER = Operator(
    "lightning_indexer",
    spec=IndexerSpec,
    reference=reference.lightning_indexer,
    xla=xla.lightning_indexer,
    xla_config=xla.Config,
    gpu=LazyKernel("indexer.lightning_indexer:lightning_indexer", config="indexer.score_tiling:Config"),
    tpu=LazyKernel("indexer.lightning_indexer:lightning_indexer"),
    multiplies=True,
)


PAGED_LIGHTNING_INDEXER = Operator(
    "paged_lightning_indexer",
    spec=IndexerSpec,
    reference=reference.lightning_indexer,
    xla=xla.lightning_indexer,
    xla_config=xla.Config,
    gpu=LazyKernel(
        "indexer.lightning_indexer:lightning_indexer",
        support="paged_support",
        config="indexer.score_tiling:Config",
    ),
    tpu=LazyKernel("indexer.lightning_indexer:lightning_indexer", support="paged_support"),
    cpu=LazyKernel("selection:paged_lightning_indexer", support="indexer_support"),
    multiplies=True,
)


LIGHTNING_INDEXER_GRAD = Operator(
    "lightning_indexer_grad",
    spec=IndexerGradSpec,
    reference=reference.lightning_indexer_grad,
    xla=xla_grad.lightning_indexer_grad,
    gpu=LazyKernel("indexer.lightning_indexer_grad:lightning_indexer_grad"),
    tpu=LazyKernel("indexer.lightning_indexer_grad:lightning_indexer_grad"),
    forward=LIGHTNING_INDEXER,
    multiplies=True,
)
