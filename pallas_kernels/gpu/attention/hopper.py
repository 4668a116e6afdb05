"""Paged attention's kernel for Hopper, whose warps are specialised as in FlashAttention-3 (arXiv:2407.08608).

A producer warpgroup streams pages into a ring in shared memory with TMA, and one or two consumers run the
online softmax with wgmma.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.attention.block import BlockWork, Inputs, Results
from jaxops.pallas_kernels.gpu.attention.consumer import Consumer
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, Grid
from jaxops.pallas_kernels.gpu.attention.producer import PageRing, Producer
from jaxops.pallas_kernels.gpu.attention.rows import QueryRows
from jaxops.pallas_kernels.gpu.attention.splits import find_share
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, block_index, swizzled


class _Scratch(NamedTuple):
    q: Ref
    k: PageRing
    v: PageRing
    present: Ref
    turn: Ref
    sums: Ref


def run(grid: Grid, inputs: Inputs, **options: Any) -> Results:
    """`options` are `launch`'s."""
    tiling = grid.geometry.tiling
    shared = _Scratch(
        q=swizzled((tiling.consumers, tiling.operands.q_terms, ROWS, tiling.k.lanes), tiling.operands.dtype),
        k=PageRing.scratch(tiling, tiling.k, tiling.k_swizzle),
        v=PageRing.scratch(tiling, tiling.v, tiling.v_swizzle),
        present=plgpu.SMEM((round_up(tiling.operand_stages, 4),), jnp.int32),
        turn=plgpu.Barrier(num_barriers=2),
        sums=plgpu.SMEM((tiling.consumers + 1, 4), jnp.int32),
    )
    (results,) = launch(
        lambda *refs: _kernel(grid, *refs),
        name="paged_attention",
        scratch_types=(shared,),
        pools=(inputs.k, inputs.v),
        num_threads=tiling.consumers + 1,
        thread_name="warpgroup",
        **options,
    )(inputs)
    return results


def _kernel(grid: Grid, refs: Inputs, results: Results, shared: _Scratch) -> None:
    """Each warpgroup finds the block's work for itself, to save registers."""
    tiling = grid.geometry.tiling
    warpgroup = lax.axis_index("warpgroup")
    share = find_share(grid, refs.small, block_index(grid.heads)[0], shared.sums.at[warpgroup])
    # Three warpgroups start with 168 registers each. The producer lends what it does not need.
    lent = 112 if tiling.operands.staged else 128

    def produce() -> None:
        if tiling.consumers == 2:
            plgpu.set_max_registers(168 - lent, action="decrease")
        work = BlockWork.find(grid, refs, share, refs.k.shape[1])
        Producer(work, refs.layer[0], shared.k, shared.v, shared.present).run()

    def consume() -> None:
        if tiling.consumers == 2:
            plgpu.set_max_registers(168 + lent // 2, action="increase")
        rows = QueryRows.of(BlockWork.find(grid, refs, share, refs.k.shape[1]), warpgroup)
        q = shared.q.at[warpgroup]
        rows.fetch(q)
        consumer = Consumer(
            rows.with_queries(q), warpgroup, q, shared.k, shared.v, shared.present, shared.turn
        )
        rows.write(consumer.run(), results)

    pl.when(share.unit >= 0)(lambda: lax.cond(warpgroup == tiling.consumers, produce, consume))
