"""Sparse attention's backward pass for TPU.

One grid step owns a query, and gathers tiles of its keys and values as `sparse_attention` does. The same rows
of their gradient are read while the tile is multiplied, added to and written back. A repeated key becomes one
slot with a count beforehand, so no row is in flight twice. Queries run in order, so the result is always
repeatable. The scalar unit, which starts three DMAs for each slot, bounds it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._chunks import Chunk, scan_chunks
from jaxops._pool import TPU_LANES
from jaxops._sizes import round_up
from jaxops._sparse_problem import Cotangents, Sparse
from jaxops._target import Target
from jaxops.pallas_kernels.tpu._compat import Ref
from jaxops.pallas_kernels.tpu._sparse_rows import Gather, Lists, for_each_query, one_pool, wait_for
from jaxops.pallas_kernels.tpu._tiles import laid_out_as_whole, merge_repeats
from jaxops.pallas_kernels.tpu.sparse_attention import chunks, logits_of, per_head
from jaxops.pallas_kernels.tpu.sparse_attention import support as support


def sparse_attention_grad(
    problem: Sparse, cotangents: Cotangents, deterministic: bool, *, target: Target
) -> tuple[Array, Array, Array | None]:
    (_, keys, _, dim), value_dim = problem.k.shape, cotangents.dout.shape[3]
    geometry, pool = one_pool(problem, value_dim, target)

    def step(sums: Array, chunk: Chunk) -> tuple[Array, Array]:
        (dout, lse, delta), indices = cotangents.part(chunk), chunk.queries_of(problem.indices)
        indices, counts = merge_repeats(
            jnp.where(indices >= 0, indices, keys), jnp.ones(indices.shape, jnp.float32)
        )
        indices = jnp.where(jnp.diff(indices, axis=2, prepend=jnp.int32(-1)) > 0, indices, -1)
        q = geometry.by_group(chunk.queries_of(problem.q), round_up(dim, TPU_LANES))
        dq, sums = for_each_query(
            _kernel,
            "sparse_attention_grad",
            geometry,
            target,
            Lists.of_sequences(geometry, pool, chunk.corner[0], indices),
            [pool],
            per_query=[
                q,
                geometry.by_group(dout, round_up(value_dim, TPU_LANES)),
                per_head(geometry, problem.scale, lse, delta, chunk.fresh[..., None].astype(jnp.float32)),
                geometry.by_tile(counts, 0),
            ],
            results=[jax.ShapeDtypeStruct(q.shape, q.dtype)],
            updated=sums,
            scratch=[
                pltpu.VMEM((pool.shape[1], geometry.tile, pool.shape[3]), jnp.float32),
                pltpu.SemaphoreType.DMA(()),
            ],
        )
        return sums, laid_out_as_whole(geometry.by_head(dq, chunk.shape, dim), target)

    sums, dq = scan_chunks(step, jnp.zeros_like(pool), problem.q.shape, chunks(geometry, problem.q))
    sums = sums[:, :, :keys].swapaxes(1, 2)
    return (
        dq,
        sums[..., :dim],
        None if problem.v is None else sums[..., geometry.value_lanes][..., :value_dim],
    )


def _kernel(
    gather: Gather,
    q_ref: Ref,
    dout_ref: Ref,
    per_head_ref: Ref,
    counts_ref: Ref,
    dq_ref: Ref,
    sums_ref: Ref,
    buffer: Ref,
    moved: Ref,
) -> None:
    geometry, key_lanes = gather.geometry, slice(0, q_ref.shape[2])
    scale, lse, delta, fresh = (per_head_ref[:, :, i : i + 1] for i in range(4))

    def move(write: bool, row: Any, page: Array, token: Array) -> None:
        ends = sums_ref.at[page, :, pl.ds(token, 1)], buffer.at[:, row]
        pltpu.async_copy(*(ends[::-1] if write else ends), moved)

    def step(tile: Array, marks: Array, rows: list[Array], dq: Array) -> Array:
        pl.when(tile > 0)(lambda: wait_for(buffer, moved))
        gather.for_slots(tile, functools.partial(move, False))
        q, dout, stored = q_ref[...], dout_ref[...], rows[0].astype(geometry.dtype)
        weights = (
            jnp.exp(logits_of(geometry, q, stored, scale, marks) - lse) * counts_ref[pl.ds(tile, 1)][None]
        )
        dweights = geometry.multiply("grd,gsd->grs", dout, stored[..., geometry.value_lanes])
        dlogits = weights * (dweights - delta) * scale
        wait_for(buffer, moved)
        # Empty slots add to spare rows. A query that comes twice adds only once.
        for lanes, factors, heads in ((key_lanes, dlogits, q), (geometry.value_lanes, weights, dout)):
            buffer[:, :, lanes] += geometry.multiply("grs,grd->gsd", factors * fresh, heads)
        gather.for_slots(tile, functools.partial(move, True))
        return dq + geometry.multiply("grs,gsd->grd", dlogits, stored[..., key_lanes])

    dq_ref[...] = gather.fold(step, jnp.zeros(dq_ref.shape, jnp.float32)).astype(dq_ref.dtype)
    pl.when(gather.lists.tiles[0, 0] > 0)(lambda: wait_for(buffer, moved))
