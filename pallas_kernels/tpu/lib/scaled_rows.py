"""Turns a tile of a cache's rows with their own scales, which are bytes, into its real values.

A row's scales and wide channels lie byte by byte along the lanes, across which the vector unit cannot gather.
The matrix unit can: a product with a matrix of zeros, ones and 256s brings each channel 16 bits from any two
bytes of its row, exactly. Two such products make each channel's *factor*, which is its scale or, if it is a
wide channel, its whole value.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.pool import TPU_LANES, PageLayout
from jaxops._core.scaled_rows import CodeLayout, ScaledLayout
from jaxops._core.sizes import round_up
from jaxops._core.target import Support
from jaxops.pallas_kernels.tpu.lib.tiles import div, multiply, widen

_NOWHERE = -2  # Neither this byte nor the next is in a row.


def scaling_support(layouts: Sequence[PageLayout]) -> Support:
    """What the scales of these pages, if they have any, say against a kernel."""
    scaled = [x for x in layouts if isinstance(x, CodeLayout)]
    if not all(isinstance(x, ScaledLayout) for x in scaled):
        return Support("the kernel reads a scale for each token only from a cache's own storage")
    untried = (
        "with a scale for each token the kernel has not been through the TPU compiler; name it to run it"
    )
    return Support(drawback=untried if scaled else None)


def real_lanes(layout: PageLayout) -> int:
    """Returns the width of a tile of these rows as it is multiplied."""
    if isinstance(layout, ScaledLayout):
        return min(layout.lanes, round_up(layout.head_dim, TPU_LANES))
    return layout.lanes


def real_values(rows: Array, layout: ScaledLayout) -> Array:
    """Returns float32 `[n, real_lanes]` for int32 `[n, lanes]` rows, with a byte in each lane's low bits."""
    lanes, first = real_lanes(layout), layout.coded // TPU_LANES * TPU_LANES
    tail = (rows[:, first:] & 0xFF).astype(jnp.float32).astype(jnp.bfloat16)
    byte, channel = (lax.broadcasted_iota(jnp.int32, (tail.shape[1], lanes), axis) for axis in range(2))

    def two_bytes(at: Array) -> Array:
        weights = jnp.where(first + byte == at, 1.0, jnp.where(first + byte == at + 1, 256.0, 0.0))
        return multiply(tail, weights.astype(jnp.bfloat16), (1, 0)).astype(jnp.int32)

    scale = layout.scales_offset + 4 * div(channel, layout.scale_block)
    wide = jnp.where(channel < layout.head_dim, layout.wide_offset + 2 * (channel - layout.coded), _NOWHERE)
    upper = two_bytes(jnp.where(channel < layout.coded, scale + 2, wide))
    lower = two_bytes(jnp.where(channel < layout.coded, scale, _NOWHERE))
    factors = lax.bitcast_convert_type(upper << 16 | lower, jnp.float32)
    codes = widen(lax.bitcast_convert_type(rows[:, :lanes].astype(jnp.int8), layout.dtype)).astype(
        jnp.float32
    )
    return jnp.where(lax.broadcasted_iota(jnp.int32, codes.shape, 1) < layout.coded, codes * factors, factors)
