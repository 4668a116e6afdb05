"""The indexer's gradient over chunks of queries: gather the selected keys, multiply, and scatter-add."""

import jax.numpy as jnp
from jax import Array

from jaxops._core import key_offsets
from jaxops._core.args.indexer import IndexerGradArgs, query_gradients
from jaxops._core.chunks import Chunk, chunk_shape, scan_chunks
from jaxops._core.target import Target
from jaxops._xla.steps import add_rows, product


def lightning_indexer_grad(args: IndexerGradArgs, target: Target) -> tuple[Array, Array, Array]:
    batch, keys, dim = args.k.shape
    on_cpu = target.platform == "cpu"
    per_query = args.indices.shape[2] * max(dim, args.q.shape[2])
    shape = chunk_shape(args.q.shape, max((1 << (19 if on_cpu else 25)) // per_query, 1))
    all_keys = args.k.reshape(batch * keys, dim)
    limits = args.key_limits
    # An accelerator rounds float32 operands too, unless its matmul precision is raised.
    is_rounded = not on_cpu and args.q.dtype == args.k.dtype == jnp.bfloat16
    narrow = is_rounded and args.weights.dtype == jnp.bfloat16
    dtype = jnp.bfloat16 if narrow else jnp.float32

    def step(dk: Array, chunk: Chunk) -> tuple[Array, tuple[Array, Array]]:
        q, weights, indices, dy, limit = map(
            chunk.queries_of, (args.q, args.weights, args.indices, args.dy, limits)
        )
        filled = (indices >= 0) & (indices < limit[..., None])
        rows = (chunk.corner[0] + jnp.arange(shape[0], dtype=jnp.int32))[:, None, None] * keys + indices
        k = jnp.where(filled[..., None], all_keys.at[rows].get(mode="clip").astype(dtype), 0)

        # A NaN counts as active, so that it shows.
        inactive = product("btjd,bthd->btjh", k, q.astype(dtype), target) <= 0
        exact = jnp.where(filled, dy, 0)
        dy = key_offsets.rounded(exact) if is_rounded else exact
        active = jnp.where(inactive, 0, dy[..., None]).astype(dtype)
        weighted = weights.astype(jnp.float32)[..., None] * q.astype(jnp.float32)
        rows = jnp.where(filled & chunk.fresh[..., None], rows, len(dk))
        terms = product("btjh,bthd->btjd", active, weighted.astype(dtype), target)
        dk = add_rows(dk, rows, terms, args.deterministic, target)
        u = product("btjh,btjd->bthd", active, k, target)
        if is_rounded:
            typical = key_offsets.typical_of_slots(chunk.sequences_of(args.k), indices, filled)
            u = key_offsets.restore_in_scores(u, q, (exact - dy).sum(2), typical)
        return dk, query_gradients(u, q, weights)

    dk, (dq, dweights) = scan_chunks(step, jnp.zeros(all_keys.shape, jnp.float32), args.q.shape, shape)
    return dq, dk.reshape(args.k.shape), dweights
