"""Paged attention's kernel for any GPU from Ampere on, after FlashAttention-2 (arXiv:2307.08691).

A block is one warpgroup, which fetches its own pages with `cp.async` and multiplies with `mma`. A row that is
no live token is fetched as zeros, since a masked weight of 0 would not remove a stale NaN from a product.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.attention.block import BlockWork, Inputs, Results
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, Grid
from jaxops.pallas_kernels.gpu.attention.rows import Partial, QueryRows, rescaled
from jaxops.pallas_kernels.gpu.attention.splits import find_share
from jaxops.pallas_kernels.gpu.lib.launch import RefUnion, launch
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingBuffers, TileRing
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, block_index, swizzled


def run(grid: Grid, inputs: Inputs, **options: Any) -> Results:
    """`options` are `launch`'s."""
    tiling = grid.geometry.tiling
    assert tiling.ring is not None
    num_pages = inputs.k.shape[1]

    def kernel(refs: Inputs, results: Results, q_or_sums: Ref, buffers: RingBuffers) -> None:
        q, sums = q_or_sums
        share = find_share(grid, refs.small, block_index(grid.heads)[0], sums)
        if grid.split and grid.units > 1:
            tiling.operands.threads.sync()  # Every warp has read the sums, over which the queries now land.

        @pl.when(share.unit >= 0)
        def _() -> None:
            _attend(BlockWork.find(grid, refs, share, num_pages), results, q, buffers)

    q = swizzled((tiling.operands.q_terms, ROWS, round_up(tiling.k.lanes, 64)), tiling.operands.dtype)
    k, v = (pool.reshape(1, -1, pool.shape[-1]) for pool in (inputs.k, inputs.v))
    (results,) = launch(
        kernel,
        name="paged_attention",
        # In a buffer of their own, the 16 bytes of sums would cost heads of 128 their second block.
        scratch_types=(RefUnion(q, plgpu.SMEM((4,), jnp.int32)), tiling.ring.scratch()),
        pools=(k, v),
        auto_barriers=False,
        **options,
    )(inputs._replace(k=k, v=v))
    return results


def _attend(work: BlockWork, results: Results, q: Ref, buffers: RingBuffers) -> None:
    tiling = work.geometry.tiling
    operands = tiling.operands
    assert tiling.ring is not None
    rows = QueryRows.of(work)
    sources = [work.refs.k, work.refs.v]
    ring = TileRing(tiling.ring, buffers, sources, work.pool_rows, work.num_tiles, operands.threads.sync)

    rows.fetch(q)
    operands.threads.end_group_of_fetches()
    ring.start()
    rows = rows.with_queries(q, later_fetches=tiling.ring.steps - 1)

    def attend_tile(step: Array, state: Partial) -> Partial:
        present = work.look_up(step).present
        products = operands.multiply(terms_of(q), terms_of(ring.take(step, 0), transposed=True))
        softmax, rescale, weights = rows.add(state.softmax, products, step, present)
        out, terms = rescaled(state.out, rescale), operands.split(weights, operands.q_terms)
        return Partial(operands.multiply(terms, terms_of(ring.take(step, 1)), out), softmax)

    state = lax.fori_loop(jnp.int32(0), work.num_tiles, attend_tile, rows.start())
    ring.end()
    rows.write(state, results)
