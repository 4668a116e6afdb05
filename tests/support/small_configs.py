"""Configs with which a small input crosses a kernel's tiles and chunks. The other kernels keep their own."""

from jaxops.pallas_kernels.gpu.indexer import lightning_indexer_grad as gpu_indexer_grad
from jaxops.pallas_kernels.gpu.indexer import score_tiling as gpu_scores
from jaxops.pallas_kernels.gpu.lib.card import Card
from jaxops.pallas_kernels.gpu.sparse import indexer_kl_loss as gpu_kl_loss
from jaxops.pallas_kernels.gpu.sparse import indexer_warmup_loss as gpu_warmup
from jaxops.pallas_kernels.gpu.sparse import sparse_attention_grad as gpu_sparse_grad
from jaxops.pallas_kernels.tpu.indexer import lightning_indexer_grad as tpu_indexer_grad
from jaxops.pallas_kernels.tpu.indexer import scores as tpu_scores
from jaxops.pallas_kernels.tpu.range_attention import tiling as tpu_range
from jaxops.pallas_kernels.tpu.sparse import indexer_warmup_loss as tpu_warmup
from jaxops.pallas_kernels.tpu.sparse import plan as tpu_sparse
from jaxops.pallas_kernels.tpu.top_k import top_k as tpu_top_k

# The interpreter runs blocks one after another. On a GPU this small, few blocks do all the work.
CARD = Card(multiprocessors=4)
# It has the fewest instructions, and Hopper's shared memory, so that it refuses none of the suites' shapes.
AMPERE = Card(capability=(8, 0), multiprocessors=4)
SMALL = (
    gpu_scores.Config(least_tiles=2, least_tiles_per_query=0, chunk_queries=32),
    gpu_indexer_grad.Config(group_queries=16),
    gpu_sparse_grad.Config(queries=4),
    gpu_kl_loss.Config(chunk_slots=1 << 12),
    gpu_warmup.Config(chunk_pairs=1),
    tpu_top_k.Config(block_columns=1024),
    tpu_scores.Config(block_q=16, block_kv=256, chunk_queries=32),
    tpu_indexer_grad.Config(
        window_elements=1 << 15, chunk_elements=1 << 16, block_slots=128, rows_together=1
    ),
    tpu_sparse.Config(
        block_slots=8, chunk_elements=1 << 16, resident_keys=16, rows_together=1, copies_together=1
    ),
    tpu_range.Config(block_rows=32, block_kv=32, chunk_elements=3 << 12),
    tpu_warmup.Config(block=64, chunk_pairs=1),
)
