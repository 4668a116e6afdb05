"""Paged attention's kernel for any GPU from Ampere on, after FlashAttention-2 (arXiv:2307.08691).

A block is one warpgroup, which fetches its own pages with `cp.async` and multiplies with `mma`. A row that is
no live token is fetched as zeros, since a masked weight of 0 would not remove a stale NaN from a product.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.attention.block import BlockWork, Grid, Inputs, has_work, is_present, piece_of
from jaxops.pallas_kernels.gpu.attention.plan import ROWS
from jaxops.pallas_kernels.gpu.attention.rows import Partial, QueryRows
from jaxops.pallas_kernels.gpu.lib.launch import launch, store
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingBuffers, TileRing
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, swizzled


def run(
    grid: Grid, inputs: Inputs, results: tuple[jax.ShapeDtypeStruct, ...], **options: Any
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp, as `results` describes them. `options` are `launch`'s."""
    tiling = grid.geometry.tiling
    assert tiling.ring is not None
    pool_shape = inputs.k.shape

    def kernel(refs: Inputs, out_ref: Ref, lse_ref: Ref, q: Ref, buffers: RingBuffers) -> None:
        @pl.when(has_work(grid, refs))
        def _() -> None:
            _attend(BlockWork.find(grid, refs, pool_shape), pool_shape[2], out_ref, lse_ref, q, buffers)

    q = swizzled((tiling.operands.q_terms, ROWS, round_up(tiling.k.lanes, 64)), tiling.operands.dtype)
    k, v = (pool.reshape(1, -1, pool.shape[-1]) for pool in (inputs.k, inputs.v))
    return launch(
        kernel,
        name="paged_attention",
        out_type=results,
        scratch_types=(q, tiling.ring.scratch()),
        auto_barriers=False,
        **options,
    )(inputs._replace(k=k, v=v))


def _attend(work: BlockWork, kv_heads: int, out_ref: Ref, lse_ref: Ref, q: Ref, buffers: RingBuffers) -> None:
    tiling = work.geometry.tiling
    operands = tiling.operands
    threads = operands.threads
    assert tiling.ring is not None
    rows = QueryRows.of(work)
    rows_of = functools.partial(_pool_rows, work, kv_heads)
    ring = TileRing(tiling.ring, buffers, [work.refs.k, work.refs.v], rows_of, work.num_tiles, threads.sync)

    row = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)
    for term in range(operands.q_terms):
        source = work.grid.rows_of(work.refs.q, term, work.sequence, head=work.head, first=work.first_row)
        threads.fetch_rows(source, jnp.where(row < tiling.consumer_rows, row, -1), q.at[term])
    ring.start()

    def attend_tile(step: Array, state: Partial) -> Partial:
        present = work.look_up(step).present
        logits = operands.multiply(terms_of(q), terms_of(ring.take(step, 0), transposed=True))
        state, weights = rows.add(state, logits, step, present)
        return state._replace(out=operands.multiply(weights, terms_of(ring.take(step, 1)), state.out))

    out, lse = rows.finish(lax.fori_loop(jnp.int32(0), work.num_tiles, attend_tile, rows.start()))
    ring.end()
    own_out, own_lse = work.destinations(out_ref, lse_ref, work.first_row)
    store(own_lse, lse)
    threads.store_first_rows(own_out, out[:, : tiling.v.lanes].astype(out_ref.dtype))


def _pool_rows(work: BlockWork, kv_heads: int, step: Array) -> Array:
    """Returns each key's row in the pool, or -1 if no query may see it."""
    tiling = work.geometry.tiling
    lookup = work.look_up(step)
    key = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)
    rows = key & (tiling.piece - 1)
    for i, (page, first) in enumerate(lookup.places):
        head = (work.refs.layer[0] * work.num_pages + page) * kv_heads + work.kv_head
        rows = jnp.where(piece_of(key, tiling) == i, rows + (head * tiling.k.rows + first), rows)
    start, end = work.live_keys(step)
    return jnp.where((key >= start) & (key < end) & is_present(lookup.present, key, tiling), rows, -1)
