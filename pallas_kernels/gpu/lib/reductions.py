"""Steps shared by the kernels that reduce rows."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.sizes import floor_pow2
from jaxops.pallas_kernels.gpu.lib.launch import store
from jaxops.pallas_kernels.gpu.lib.tiles import Ref


def threads_per_row(wanted: int, vectors: int) -> int:
    """Returns a power of two near `wanted`, and no more than the row has vectors.

    In a `row_major_layout`, Mosaic reduces within one warp or across all four, but not across two.
    """
    threads = min(floor_pow2(vectors), 128 if wanted > 32 else wanted)
    return 32 if threads == 64 else threads


def store_result(ref: Ref, tile: Array) -> None:
    """Stores a tile in the ref's type. The tile may be a single element."""
    if tile.size > 1:
        store(ref, tile.astype(ref.dtype))
        return
    # Mosaic stores one element only if it is held as a scalar, and only a reduction makes it one.
    tile = tile.astype(jnp.float32 if jnp.issubdtype(tile.dtype, jnp.floating) else jnp.int32)
    while tile.ndim:
        tile = tile.max(0)
    ref[(0,) * len(ref.shape)] = tile.astype(ref.dtype)
