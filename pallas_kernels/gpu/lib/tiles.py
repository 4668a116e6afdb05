"""Steps shared by the kernels that move memory through registers.

Mosaic GPU has no masked load, so an extent is cut into whole tiles and a remainder of powers of two.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.scaling import is_fp8
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common import types
from jaxops.pallas_kernels.gpu.lib.card import Card, card_refusal
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, load, row_major_layout

# The vectors that one block has in flight: eight per thread, or 16 KiB at full width.
BLOCK_VECTORS = 8 * 128

# MATRIX is the layout of the tensor cores' results. The other two hold one value for each row or column.
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
BLOCKED = plgpu.Layout.TILED(plgpu.Tiling(((128, 4), (32, 4))), (-4,), (-2,), -1)
"""In this layout, thread `i` of the warpgroup holds row `i` of 128."""
WARPS, WARP_ROWS = 4, 16
"""Each warp of a warpgroup holds so many consecutive rows of a `MATRIX`."""

Index = Array | int
Ref = types.Ref


def div(x: Index, n: int) -> Array:
    """Returns `x // n` for `x >= 0`, without the sign corrections of `//`."""
    return lax.div(jnp.asarray(x, jnp.int32), jnp.int32(n))


def rem(x: Index, n: int) -> Array:
    return lax.rem(jnp.asarray(x, jnp.int32), jnp.int32(n))


def block_index(*inner: int) -> list[Array]:
    """Returns the block's coordinates in a row-major grid, given the sizes of all axes but the outermost."""
    coordinates = [lax.axis_index("block")]
    for size in reversed(inner):
        coordinates[:1] = div(coordinates[0], size), rem(coordinates[0], size)
    return coordinates


def pieces(size: int, tile: int) -> list[tuple[int, int]]:
    """Returns the `(start, size)` of as many whole tiles as fit, and then of falling powers of two."""
    found = []
    start = 0
    while start < size:
        while start + tile > size:
            tile //= 2
        found.append((start, tile))
        start += tile
    return found


def for_pieces(size: int, tile: int, body: Callable[[Index, int], None]) -> None:
    """Calls `body(start, size)` for each of `pieces`, with the whole tiles in a loop."""
    looped = size // tile if size >= 2 * tile else 0
    if looped:
        pl.loop(0, looped)(lambda i: body(i * tile, tile))
    for start, piece in pieces(size - looped * tile, tile):
        body(looped * tile + start, piece)


def vector_length(dtype: DTypeLike, *offsets: int) -> int:
    """Returns the most elements, up to 16 bytes, that one access can move at multiples of these offsets."""
    return math.gcd(16 // jnp.dtype(dtype).itemsize, *offsets)


def tile_layout(shape: tuple[int, ...], vector: int) -> RegisterLayout:
    rows, columns = shape
    return row_major_layout(rows, columns, min(vector, columns))


def load_tile(ref: Ref, vector: int) -> Array:
    if ref.shape == (1, 1):  # Mosaic stores one element only if it is held as a scalar.
        return jnp.full((1, 1), ref[0, 0])
    return load(ref, tile_layout(ref.shape, vector))


def row_index(shape: tuple[int, ...], vector: int) -> Array:
    """Returns the row number of each element of a tile from `load_tile`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=tile_layout(shape, vector))


def broadcast_along(x: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Broadcasts a `PER_ROW` (axis 0) or `PER_COLUMN` (axis 1) vector to a `MATRIX` of `shape`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), MATRIX)


def zeros(*shape: int) -> Array:
    """Returns float32 zeros: a `MATRIX`, or a vector in `PER_ROW`."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX if len(shape) == 2 else PER_ROW)


def widened(x: Array, card: Card) -> Array:
    """Returns `x`, as float16 if it is fp8 and the card has no instruction that converts it."""
    if card.converts_fp8 or not is_fp8(x.dtype):
        return x
    # The sign is extended, so that it lands on float16's sign whichever way the bits are shifted.
    bits = lax.bitcast_convert_type(x, jnp.int8).astype(jnp.int16)
    if x.dtype == jnp.float8_e5m2:  # It is the upper half of a float16.
        return lax.bitcast_convert_type(bits << 8, jnp.float16)
    # e4m3's exponent has one bit less, so its bias is 8 less. Its NaN, with all seven bits set, is the one
    # value that carries into an eighth, which then sets the bit that float16's exponent lacks.
    is_nan = ((bits & 0x7F) + 1) & 0x80
    return lax.bitcast_convert_type(((bits & ~0x80) | is_nan) << 7, jnp.float16) * 256


def swizzle_bytes(columns: int, dtype: DTypeLike) -> int:
    return math.gcd(128, columns * jnp.dtype(dtype).itemsize)


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    """Describes plain shared memory. Like the next two, it is typed as what the kernel gets in its place."""
    return cast(Ref, plgpu.SMEM(shape, dtype))


def barriers(count: int = 1, arrivals: int = 1) -> Ref:
    """Describes barriers in shared memory, each of which opens after so many `arrivals`."""
    return cast(Ref, plgpu.Barrier(num_arrivals=arrivals, num_barriers=count))


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int | None = None) -> Ref:
    """Describes shared memory in the tiling that the tensor cores read, which is free of bank conflicts."""
    swizzle = swizzle or swizzle_bytes(shape[-1], dtype)
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))
    return cast(Ref, plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle))))


def keep(mask: Array, x: Array) -> Array:
    """Returns `x` where `mask` is True, and zero elsewhere."""
    if x.dtype.itemsize > 1:
        return jnp.where(mask, x, jnp.zeros_like(x))
    # Bytes have only bitwise operations.
    ones = (-mask.astype(jnp.int32)).astype(jnp.int8)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int8) & ones, x.dtype)


def move_support(target: Target, dtype: DTypeLike) -> Support:
    """Says whether a kernel can move values of this type on this GPU."""
    if refusal := card_refusal(target):
        return Support(refusal)
    names = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
    if jnp.dtype(dtype).name not in (*names, "int8", "int16", "int32", "uint8", "uint16", "uint32"):
        return Support(f"Mosaic GPU cannot move {jnp.dtype(dtype)} values")
    return Support()


def unhoistable(buffers: Any, step: Array) -> Any:
    """Returns the same buffers, at an offset of 0 that the compiler cannot tell from a loop's `step`.

    Otherwise it makes wgmma's descriptors before the loop, and spills them.
    """
    return jax.tree.map(lambda ref: ref.at[pl.ds(step >> 24, ref.shape[0])], buffers)
