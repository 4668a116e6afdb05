"""The indexer's scoring kernel for any GPU from Ampere on.

A block is one warpgroup, which fetches its own keys with `cp.async` and multiplies with `mma`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.indexer.score_block import ScoreBlock
from jaxops.pallas_kernels.gpu.indexer.score_tiling import BLOCK_KV, ScoreTiling
from jaxops.pallas_kernels.gpu.lib.copy_pipeline import CopyRing
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingBuffers, TileRing
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, swizzled


class Scratch(NamedTuple):
    q: Ref
    k: RingBuffers


def scratch(tiling: ScoreTiling) -> Scratch:
    assert tiling.ring is not None
    shape = (tiling.operands.q_terms, tiling.columns, round_up(tiling.k.lanes, 64))
    return Scratch(swizzled(shape, tiling.operands.dtype), tiling.ring.scratch())


def run(block: ScoreBlock, shared: Scratch) -> None:
    tiling = block.tiling
    operands = tiling.operands
    assert tiling.ring is not None
    row = plgpu.broadcasted_iota(jnp.int32, (BLOCK_KV,), 0, layout=PER_ROW)

    def pool_rows(step: Array) -> Array:
        first_page = block.refs.layer[0] * block.paging.num_pages
        return block.paging.rows(block.look_up(step), lambda page: first_page + page)

    for term in range(operands.q_terms):
        source = block.refs.q.at[term, block.sequence, block.columns]
        for first in range(0, tiling.columns, 64):
            size = min(tiling.columns - first, 64)
            rows = jnp.where(row < size, first + row, -1)
            operands.threads.fetch_rows(source, rows, shared.q.at[term, pl.ds(first, size)])
    copies = CopyRing(operands, tiling.ring.steps, operands.commit)
    ring = TileRing(tiling.ring, shared.k, [block.refs.k], pool_rows, block.num_tiles, copies)
    ring.start()
    weights = block.load_weights()

    @pl.loop(0, block.num_tiles)
    def _(step: Array) -> None:
        present = block.look_up(step).present
        scale = block.load_scale(step)
        products = operands.multiply(terms_of(ring.take(step, 0)), terms_of(shared.q, transposed=True))
        block.write(step, products, weights, scale, present)

    ring.end()
