"""The implementations of the indexers and of their gradients."""

import dataclasses

from jaxops._core.args.indexer import IndexerGradSpec, IndexerSpec
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._xla import block_indexer as xla_blocks
from jaxops._xla import lightning_indexer as xla
from jaxops._xla import lightning_indexer_grad as xla_grad
from jaxops._xla import listed_keys as xla_listed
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
    invariant=("gpu", "cpu", "xla"),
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


BLOCK_INDEXER = Operator(
    "block_indexer",
    spec=IndexerSpec,
    reference=reference.block_indexer,
    xla=xla_blocks.block_indexer,
    gpu=LazyKernel("indexer.block_indexer:block_indexer", config="indexer.score_tiling:Config"),
    tpu=LazyKernel("indexer.block_indexer:block_indexer"),
    cpu=LazyKernel("selection:block_indexer", support="any_rows_support"),
    xla_config=xla.Config,
    multiplies=True,
)


PAGED_BLOCK_INDEXER = dataclasses.replace(
    BLOCK_INDEXER,
    name="paged_block_indexer",
    gpu=LazyKernel(
        "indexer.block_indexer:block_indexer", support="paged_support", config="indexer.score_tiling:Config"
    ),
    invariant=("gpu", "cpu", "xla"),
)


# Its implementations find the best key of each selected block, and the rest is common to them.
BLOCK_INDEXER_GRAD = Operator(
    "block_indexer_grad",
    spec=IndexerSpec,
    reference=reference.best_keys,
    xla=xla_listed.best_keys,
    gpu=LazyKernel("indexer.listed_keys:best_keys"),
    tpu=LazyKernel("indexer.listed_keys:best_keys"),
    cpu=LazyKernel("selection:best_keys", support="any_rows_support"),
    forward=BLOCK_INDEXER,
    multiplies=True,
)
