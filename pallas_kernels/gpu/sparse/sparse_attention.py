"""Sparse attention's forward pass on a GPU.

One block owns up to 64 heads of one query, which stay in shared memory, and walks its slots a tile at a time.
Their keys are gathered into a ring with asynchronous copies, under the online softmax of the tile before.
Latent values are read from the keys' own tile. Few queries are cut into parts by slot, which XLA merges.
`flash` has the loops, and `block_forward` is Hopper's for blocks of keys.

Each gathered byte meets at most 64 heads, so gathering from L2 bounds it, except in the latent form, where
the tensor cores are about as busy.

The operator is the sparse attention of DeepSeek-V3.2 (arXiv:2512.02556), and with blocks the selected
attention of NSA (arXiv:2502.11089).
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.sparse import SparseAttentionArgs, SparseSpec
from jaxops._core.chunks import Chunk
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.sparse import forward
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.piece_lists import lists_of_chunk
from jaxops.pallas_kernels.gpu.sparse.plan import Tables, refusal, too_large


def support(spec: SparseSpec, target: Target) -> Support:
    return Support(
        refusal(target, spec)
        or (
            None
            if forward.choose_kernel(SparseGeometry.of(target, spec), target)
            else too_large(target, spec)
        )
    )


def sparse_attention(args: SparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    shape = args.q.shape
    geometry = SparseGeometry.of(target, args.spec).shared_among(shape[1])
    args = args.with_keys_padded(geometry.piece)  # TMA takes the keys as an array of pieces.
    parts = forward.choose_parts(geometry, shape, target)
    lists = lists_of_chunk(geometry, args, Chunk.whole(shape), parts)
    v_scale = jnp.ones(geometry.spec.groups, jnp.float32)
    out, lse = forward.attend(geometry, Tables.of(geometry, args), lists, v_scale, args.sinks, target)
    return geometry.by_head(out, shape)[..., : args.value_dim], geometry.by_head(lse, shape)
