"""One warpgroup's queries in shared memory, and the tiles of keys that it fetches for them with `cp.async`.

It works on every card. The products are wgmma's on Hopper, and `mma`'s elsewhere.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.indexer.score_tiling import BLOCK_KV, ScoreTiling
from jaxops.pallas_kernels.gpu.lib.copy_pipeline import CopyRing
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingBuffers, TileRing
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, swizzled


class Scratch(NamedTuple):
    q: Ref
    k: RingBuffers


def scratch(tiling: ScoreTiling) -> Scratch:
    assert tiling.ring is not None
    shape = (tiling.operands.q_terms, tiling.columns, round_up(tiling.k.lanes, 64))
    return Scratch(swizzled(shape, tiling.operands.dtype), tiling.ring.scratch())


def start(
    tiling: ScoreTiling, shared: Scratch, q: Ref, k: Ref, rows_of: Callable[[Array], Array], num_tiles: Array
) -> TileRing:
    """Starts to fetch `q`, `[terms, columns, lanes]`, and the first tiles. The first `take` has both."""
    operands = tiling.operands
    assert tiling.ring is not None
    row = plgpu.broadcasted_iota(jnp.int32, (BLOCK_KV,), 0, layout=PER_ROW)
    for term in range(operands.q_terms):
        for first in range(0, tiling.columns, 64):
            size = min(tiling.columns - first, 64)
            rows = jnp.where(row < size, first + row, -1)
            operands.threads.fetch_rows(q.at[term], rows, shared.q.at[term, pl.ds(first, size)])
    copies = CopyRing(operands, tiling.ring.steps, operands.commit)
    ring = TileRing(tiling.ring, shared.k, [k], rows_of, num_tiles, copies)
    ring.start()
    return ring
