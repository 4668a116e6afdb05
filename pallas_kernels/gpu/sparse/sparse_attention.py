"""Sparse attention's forward pass for Hopper.

One block owns up to 64 heads of one query, which stay in shared memory, and walks its slots 64 at a time. One
warpgroup gathers their keys into a ring with asynchronous copies, and a second runs the online softmax.
Values wider than 256 are accumulated by two more, so that one tile's logits overlap the last one's values.
Latent values are read from the keys' own tile. Few queries are cut into parts by slot, which XLA merges.

Each gathered byte meets at most 64 heads, so gathering from L2 bounds it, except in the latent form, where
the tensor cores are about as busy.

The operator is the sparse attention of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.sparse import SparseAttentionArgs, SparseSpec
from jaxops._core.chunks import Chunk
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.sparse import forward
from jaxops.pallas_kernels.gpu.sparse.plan import Lists, SparseGeometry, Tables, refusal, too_large


def support(spec: SparseSpec, target: Target) -> Support:
    return Support(
        refusal(target, spec) or (None if forward.stages(SparseGeometry.of(spec)) else too_large(spec))
    )


def sparse_attention(args: SparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    geometry = SparseGeometry.of(args.spec)
    shape = args.q.shape
    parts = forward.choose_parts(geometry, shape[0] * shape[1], target)
    lists = Lists.of_chunk(args, Chunk.whole(shape), parts)
    v_scale = jnp.ones(geometry.spec.groups, jnp.float32)
    out, lse = forward.attend(geometry, Tables.of(geometry, args), lists, v_scale, args.sinks, target)
    return geometry.by_head(out, shape)[..., : args.value_dim], geometry.by_head(lse, shape)
