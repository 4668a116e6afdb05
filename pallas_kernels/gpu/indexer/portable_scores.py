"""The indexer's scoring kernel for any GPU from Ampere on.

A block is one warpgroup, which fetches its own keys with `cp.async` and multiplies with `mma`.
"""

from jax import Array
from jax.experimental import pallas as pl

from jaxops.pallas_kernels.gpu.indexer import key_stream
from jaxops.pallas_kernels.gpu.indexer.score_block import ScoreBlock
from jaxops.pallas_kernels.gpu.lib.operands import terms_of


def run(block: ScoreBlock, shared: key_stream.Scratch) -> None:
    operands = block.tiling.operands
    ring = key_stream.start(
        block.tiling, shared, block.queries, block.refs.k, block.pool_rows, block.num_tiles
    )
    weights = block.load_weights()

    @pl.loop(0, block.num_tiles)
    def _(step: Array) -> None:
        present = block.look_up(step).present
        scale = block.load_scale(step)
        products = operands.multiply(terms_of(ring.take(step, 0)), terms_of(shared.q, transposed=True))
        block.write(step, products, weights, scale, present)

    ring.end()
