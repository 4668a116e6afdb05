"""The implementations of sparse attention and of the indexer's losses."""

from jaxops._core.args.losses import WarmupSpec
from jaxops._core.args.sparse import PagedSparseSpec, SparseSpec
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._xla import indexer_warmup_loss as xla_warmup
from jaxops._xla import sparse_attention as xla
from jaxops.reference import _operators as reference

SPARSE_ATTENTION = Operator(
    "sparse_attention",
    spec=SparseSpec,
    reference=reference.sparse_attention,
    xla=xla.sparse_attention,
    xla_config=xla.Config,
    # The backward pass has the settings.
    gpu=LazyKernel("sparse.sparse_attention:sparse_attention", config="sparse.sparse_attention_grad:Config"),
    tpu=LazyKernel("sparse.sparse_attention:sparse_attention", config="sparse.plan:Config"),
    multiplies=True,
)


SPARSE_ATTENTION_GRAD = Operator(
    "sparse_attention_grad",
    spec=SparseSpec,
    reference=reference.sparse_attention_grad,
    xla=xla.sparse_attention_grad,
    gpu=LazyKernel("sparse.sparse_attention_grad:sparse_attention_grad"),
    tpu=LazyKernel("sparse.sparse_attention_grad:sparse_attention_grad"),
    forward=SPARSE_ATTENTION,
    multiplies=True,
)


PAGED_SPARSE_ATTENTION = Operator(
    "paged_sparse_attention",
    spec=PagedSparseSpec,
    reference=reference.paged_sparse_attention,
    xla=xla.paged_sparse_attention,
    xla_config=xla.Config,
    gpu=LazyKernel("sparse.paged_sparse_attention:paged_sparse_attention", config="sparse.forward:Config"),
    tpu=LazyKernel("sparse.paged_sparse_attention:paged_sparse_attention"),
    cpu=LazyKernel("attention:paged_sparse_attention", support="sparse_support"),
    multiplies=True,
    invariant=("gpu", "cpu", "xla"),
    scaled_rows=("gpu", "tpu", "cpu"),
)


INDEXER_KL_LOSS = Operator(
    "indexer_kl_loss",
    spec=SparseSpec,
    reference=reference.attention_mass,
    xla=xla.attention_mass,
    xla_config=xla.Config,
    gpu=LazyKernel("sparse.indexer_kl_loss:attention_mass"),
    tpu=LazyKernel("sparse.indexer_kl_loss:attention_mass", config="sparse.plan:Config"),
    multiplies=True,
)


INDEXER_WARMUP_LOSS = Operator(
    "indexer_warmup_loss",
    spec=WarmupSpec,
    reference=reference.indexer_warmup_loss,
    xla=xla_warmup.indexer_warmup_loss,
    gpu=LazyKernel("sparse.indexer_warmup_loss:indexer_warmup_loss", config="Config"),
    tpu=LazyKernel("sparse.indexer_warmup_loss:indexer_warmup_loss"),
    multiplies=True,
)


INDEXER_WARMUP_LOSS_GRAD = Operator(
    "indexer_warmup_loss_grad",
    spec=WarmupSpec,
    reference=reference.indexer_warmup_loss_grad,
    xla=xla_warmup.indexer_warmup_loss_grad,
    gpu=LazyKernel("sparse.indexer_warmup_loss:indexer_warmup_loss_grad"),
    tpu=LazyKernel("sparse.indexer_warmup_loss:indexer_warmup_loss_grad"),
    forward=INDEXER_WARMUP_LOSS,
    multiplies=True,
)
