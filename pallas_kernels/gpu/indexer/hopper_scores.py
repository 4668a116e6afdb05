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
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, Ref, barriers, swizzled
from jaxops.pallas_kernels.gpu.lib.tma_pipeline import TmaRing


class Scratch(NamedTuple):
    q: Ref
    q_landed: Ref
    k: TmaRing
    turn: Ref


def scratch(tiling: ScoreTiling) -> Scratch:
    operands = tiling.operands
    return Scratch(
        swizzled((tiling.warpgroups, operands.q_terms, tiling.columns, tiling.k.lanes), operands.dtype),
        barriers(tiling.warpgroups, arrivals=operands.q_terms),
        TmaRing.scratch(
            swizzled((tiling.stages, 1, BLOCK_KV, tiling.k.lanes), tiling.k.dtype), BLOCK_KV // tiling.piece
        ),
        barriers(arrivals=tiling.warpgroups),
    )


def run(block: ScoreBlock, shared: Scratch) -> None:
    _Warpgroup(block, shared).run()


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    block: ScoreBlock
    shared: Scratch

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
            self.shared.k.fetch(
                step, block.paging.boxes(block.look_up(step), block.refs.k, block.refs.layer[0], 0)
            )

    def score_tile(self, q: Ref, weights: Array, step: Array) -> None:
        tiling = self.block.tiling
        operands = tiling.operands
        present = self.block.look_up(step).present
        scale = self.block.load_scale(step)
        self.shared.k.wait(step)
        tile = self.shared.k.at(step).at[0]
        k: list[Ref] | list[Array] = [tile]
        if operands.staged:
            k = operands.split(load(tile, MATRIX), operands.kv_terms)
            plgpu.commit_smem()  # Orders these reads before the TMA that fills the slot again.

        def multiply(products: Ref) -> Array:
            for i, j in operands.products:
                plgpu.wgmma(products, k[j], q.at[i].transpose((1, 0)))
            self.take_turns()  # Now everyone is done with the tile before this one.
            self.fetch(step + tiling.stages - 1)
            return products[...]

        products = pl.run_scoped(multiply, plgpu.ACC((BLOCK_KV, tiling.columns), jnp.float32))
        self.block.write(step, products, weights, scale, present)
        if tiling.warpgroups == 2:
            self.take_turns()
