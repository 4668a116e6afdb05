"""Paged attention's kernel for Hopper, whose warps are specialised as in FlashAttention-3 (arXiv:2407.08608).

A producer warpgroup streams pages into a ring in shared memory with TMA, and one or two consumers run the
online softmax with wgmma.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.attention.block import BlockWork, Grid, Inputs, has_work
from jaxops.pallas_kernels.gpu.attention.consumer import Consumer
from jaxops.pallas_kernels.gpu.attention.plan import ROWS
from jaxops.pallas_kernels.gpu.attention.producer import PageRing, Producer
from jaxops.pallas_kernels.gpu.attention.rows import QueryRows
from jaxops.pallas_kernels.gpu.lib.launch import RefUnion, launch, store
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, swizzled


class _Scratch(NamedTuple):
    rows: Ref
    """The queries. In decode, a union of them and a buffer through which only the live rows are written."""
    q_landed: Ref
    k: PageRing
    v: PageRing
    present: Ref
    turn: Ref


def run(
    grid: Grid, inputs: Inputs, results: tuple[jax.ShapeDtypeStruct, ...], **options: Any
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp, as `results` describes them. `options` are `launch`'s."""
    tiling = grid.geometry.tiling
    q = swizzled((tiling.consumers, tiling.operands.q_terms, ROWS, tiling.k.lanes), tiling.operands.dtype)
    staging = swizzled((ROWS, tiling.v.lanes), results[0].dtype)
    shared = _Scratch(
        rows=RefUnion(q, staging) if tiling.consumer_rows < ROWS else q,
        q_landed=plgpu.Barrier(num_arrivals=tiling.operands.q_terms, num_barriers=tiling.consumers),
        k=PageRing.scratch(tiling, tiling.k, tiling.k_swizzle),
        v=PageRing.scratch(tiling, tiling.v, tiling.v_swizzle),
        present=plgpu.SMEM((round_up(tiling.operand_stages, 4),), jnp.int32),
        turn=plgpu.Barrier(num_arrivals=tiling.consumers),
    )
    return launch(
        lambda inputs, out, lse, shared: _kernel(grid, inputs, out, lse, shared),
        name="paged_attention",
        out_type=results,
        scratch_types=(shared,),
        num_threads=tiling.consumers + 1,
        thread_name="warpgroup",
        **options,
    )(inputs)


def _kernel(grid: Grid, refs: Inputs, out_ref: Ref, lse_ref: Ref, shared: _Scratch) -> None:
    """Each warpgroup finds the block's work for itself, to save registers."""
    tiling = grid.geometry.tiling
    warpgroup = lax.axis_index("warpgroup")
    # Three warpgroups start with 168 registers each. The producer lends what it does not need.
    lent = 112 if tiling.operands.staged else 128

    def produce() -> None:
        if tiling.consumers == 2:
            plgpu.set_max_registers(168 - lent, action="decrease")
        work = BlockWork.find(grid, refs, refs.k.shape)
        Producer(work, refs.layer[0], shared.k, shared.v, shared.present).run()

    def consume() -> None:
        if tiling.consumers == 2:
            plgpu.set_max_registers(168 + lent // 2, action="increase")
        _consume(BlockWork.find(grid, refs, refs.k.shape), out_ref, lse_ref, shared, warpgroup)

    pl.when(has_work(grid, refs))(lambda: lax.cond(warpgroup == tiling.consumers, produce, consume))


def _consume(work: BlockWork, out_ref: Ref, lse_ref: Ref, shared: _Scratch, index: Array) -> None:
    tiling = work.geometry.tiling
    rows = QueryRows.of(work, index)
    queries, staging = shared.rows if tiling.consumer_rows < ROWS else (shared.rows, None)
    q = queries.at[index]
    for term in range(tiling.operands.q_terms):
        source = work.grid.rows_of(work.refs.q, term, work.sequence, head=work.head, first=rows.first_row)
        plgpu.copy_gmem_to_smem(source, q.at[term, : tiling.consumer_rows], shared.q_landed.at[index])

    plgpu.barrier_wait(shared.q_landed.at[index])
    out, lse = Consumer(rows, index, q, shared.k, shared.v, shared.present, shared.turn).run()
    own_out, own_lse = work.destinations(out_ref, lse_ref, rows.first_row)
    store(own_lse, lse)
    _write(out, own_out, staging, q.at[0])


def _write(out: Array, destination: Ref, staging: Ref, spent_queries: Ref) -> None:
    """Writes through TMA if there is a buffer to stage in, and else straight from the registers."""
    out = out.astype(destination.dtype)
    if staging is None and (spent_queries.shape, spent_queries.dtype) == (out.shape, out.dtype):
        staging = spent_queries
    if staging is None:
        store(destination, out)
        return
    staging[...] = out
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging.at[: destination.shape[0]], destination)
    plgpu.wait_smem_to_gmem(0)
