"""The indexer's scoring kernel for Hopper.

TMA streams the keys through a ring. Two warpgroups share each key tile and take turns: one sums while the
other multiplies with wgmma.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.indexer.score_block import ScoreBlock
from jaxops.pallas_kernels.gpu.indexer.score_tiling import BLOCK_KV, ScoreTiling
from jaxops.pallas_kernels.gpu.lib.launch import load
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, Ref, rem, swizzled


class _Scratch(NamedTuple):
    q: Ref
    q_landed: Ref
    k: Ref
    k_landed: Ref
    turn: Ref


def scratch(tiling: ScoreTiling) -> _Scratch:
    operands = tiling.operands
    return _Scratch(
        swizzled((tiling.warpgroups, operands.q_terms, tiling.columns, tiling.k.lanes), operands.dtype),
        plgpu.Barrier(num_arrivals=operands.q_terms, num_barriers=tiling.warpgroups),
        swizzled((tiling.stages, BLOCK_KV, tiling.k.lanes), tiling.k.dtype),
        plgpu.Barrier(num_arrivals=BLOCK_KV // tiling.piece, num_barriers=tiling.stages),
        plgpu.Barrier(num_arrivals=tiling.warpgroups),
    )


def run(block: ScoreBlock, shared: _Scratch) -> None:
    _Warpgroup(block, shared).run()


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    block: ScoreBlock
    shared: _Scratch

    def run(self) -> None:
        block = self.block
        tiling = block.tiling
        index = lax.axis_index("warpgroup")
        for term in range(tiling.operands.q_terms):
            source = block.refs.q.at[term, block.sequence, block.columns]
            plgpu.copy_gmem_to_smem(source, self.shared.q.at[index, term], self.shared.q_landed.at[index])
        pl.loop(0, tiling.stages - 1)(self.fetch)
        weights = block.load_weights()
        plgpu.barrier_wait(self.shared.q_landed.at[index])
        if tiling.warpgroups == 2:
            pl.when(index == 1)(self.take_turns)
        pl.loop(0, block.num_tiles)(functools.partial(self.score_tile, self.shared.q.at[index], weights))
        if tiling.warpgroups == 2:
            pl.when(index == 0)(self.take_turns)

    def take_turns(self) -> None:
        """Waits for every warp of the block. Two warpgroups meet here half a step apart."""
        plgpu.barrier_arrive(self.shared.turn)
        plgpu.barrier_wait(self.shared.turn)

    def fetch(self, step: Array) -> None:
        block = self.block

        @pl.when((step < block.num_tiles) & (lax.axis_index("warpgroup") == 0))
        def _() -> None:
            size = block.tiling.piece
            slot = rem(step, block.tiling.stages)
            for i, (page, row, _) in enumerate(block.look_up(step)):
                source = block.refs.k.at[block.refs.layer[0], page, 0, pl.ds(row, size)]
                plgpu.copy_gmem_to_smem(
                    source, self.shared.k.at[slot, pl.ds(i * size, size)], self.shared.k_landed.at[slot]
                )

    def score_tile(self, q: Ref, weights: Array, step: Array) -> None:
        tiling = self.block.tiling
        operands = tiling.operands
        slot = rem(step, tiling.stages)
        places = self.block.look_up(step)
        scale = self.block.load_scale(step)
        plgpu.barrier_wait(self.shared.k_landed.at[slot])
        k = [self.shared.k.at[slot]]
        if operands.staged:
            k = operands.split(load(k[0], MATRIX), operands.kv_terms)
            plgpu.commit_smem()  # Orders these reads before the TMA that fills the slot again.

        def multiply(products: Ref) -> Array:
            for i, j in operands.products:
                plgpu.wgmma(products, k[j], q.at[i].transpose((1, 0)))
            self.take_turns()  # Now everyone is done with the tile before this one.
            self.fetch(step + tiling.stages - 1)
            return products[...]

        products = pl.run_scoped(multiply, plgpu.ACC((BLOCK_KV, tiling.columns), jnp.float32))
        self.block.write(step, products, weights, scale, places)
        if tiling.warpgroups == 2:
            self.take_turns()
