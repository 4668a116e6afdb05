"""Gathers pages into a contiguous array.

One block owns up to 64 tokens of one head. It looks up their pages, issues all its 16-byte loads, and then
scales, masks and stores them. The transposed layout turns 16-bit tiles around in shared memory. Each byte
is read once and written once, so memory bandwidth bounds it; a dozen blocks per SM hide the look-up.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._pool import PageLayout, Pool, copy_drawback
from jaxops._sizes import ceil_div, floor_pow2, round_up
from jaxops._target import Support, Target
from jaxops.pallas_kernels.gpu import _tiles
from jaxops.pallas_kernels.gpu._compat import generation, launch, store
from jaxops.pallas_kernels.gpu._tiles import Index, Ref, div, rem
from jaxops.reference.scaling import cast, dequantize, is_fp8

_TOKENS = 64


def _readable(layout: PageLayout) -> PageLayout:
    """Mosaic cannot convert a lone element, so rows have an even length."""
    return layout.padded(layout.rows * layout.fold, round_up(layout.lanes // layout.fold, 2))


def _rounds_to_fp8(stored: DTypeLike, dtype: DTypeLike, scaled: bool) -> bool:
    return is_fp8(dtype) and (scaled or dtype != stored)


def support(
    target: Target, layout: PageLayout, dtype: np.dtype[np.generic], scaled: bool, max_len: int
) -> Support:
    refusal = _tiles.move_support(target, layout.dtype).refusal or _tiles.move_support(target, dtype).refusal
    if (
        generation(target) == 8
        and (is_fp8(layout.dtype) or is_fp8(dtype))
        and (scaled or dtype != layout.dtype)
    ):
        refusal = f"{target.kind} has no instruction that converts fp8"
    if _rounds_to_fp8(layout.dtype, dtype, scaled):
        return Support(refusal, "the kernel would take a second pass to round to fp8")
    return Support(refusal, copy_drawback(layout, _readable(layout)))


def paged_cache_load(
    pool: Pool,
    page_table: Array,
    lengths: Array,
    layer: Array,
    scale: Array | None,
    *,
    max_len: int,
    layout: str,
    dtype: DTypeLike,
    target: Target,
) -> Array:
    pool, result_dtype = pool.converted(_readable(pool.layout)), dtype
    if _rounds_to_fp8(
        pool.dtype, dtype, scale is not None
    ):  # Mosaic rounds only pairs, and a tile may be odd.
        dtype = jnp.float32
    page_size, width = pool.layout.page_size, round_up(pool.layout.head_dim, 2)
    piece = math.gcd(page_size, _TOKENS)  # Tokens that surely lie in one page.
    span = min(_TOKENS, 8 * piece)
    vector = min(_tiles.vector_length(t, width, pool.layout.lanes) for t in (pool.dtype, dtype))
    through_smem = layout == "BGDS" and jnp.dtype(dtype).itemsize == 2 and span == 64
    through_smem &= width % 64 == 0 and max_len % 8 == 0 and max_len >= 64
    if layout == "BGDS" and not through_smem:
        vector = 1  # A vector along the source's rows is not one along the result's.
    tile_width = min(floor_pow2(width), _tiles.BLOCK_VECTORS * vector // span) if not through_smem else 64
    spans = ceil_div(max_len, span)

    def body(
        pool_ref: Ref,
        table_ref: Ref,
        lengths_ref: Ref,
        layer_ref: Ref,
        scale_ref: Ref,
        out_ref: Ref,
        *smem: Ref,
    ) -> None:
        sequence, span_index, head = _tiles.block_index(spans, pool.heads)
        first, length, layer = span_index * span, lengths_ref[sequence], layer_ref[0]
        factor = None if scale is None else scale_ref[head]

        def find_page(position: Array) -> tuple[Array, Array]:
            """A page that is safe to read, and how many tokens from `position` on are live."""
            page = table_ref[sequence, div(position, page_size)]
            live = jnp.where((page >= 0) & (page < pool.pages), length - position, 0)
            return jnp.where(live > 0, page, 0), live

        def move(parts: list[tuple[int, int]], transpose_in_smem: bool) -> None:
            pages = [find_page(first + start) for start, _ in parts]
            access = 1 if layout == "BGDS" and not transpose_in_smem else vector

            def move_columns(column: Index, size: int) -> None:
                columns = pl.ds(column, size)
                tiles = [
                    _tiles.load_tile(
                        pool_ref.at[layer, page, head, pl.ds(rem(first + start, page_size), rows), columns],
                        access,
                    )
                    for (start, rows), (page, _) in zip(parts, pages, strict=True)
                ]
                for (start, rows), (_, live), tile in zip(parts, pages, tiles, strict=True):
                    row = _tiles.row_index(tile.shape, access)
                    if tile.dtype != dtype:  # fp8 converts to other types only by way of float32.
                        tile = tile.astype(jnp.float32)
                    tile = _tiles.keep(row < live, dequantize(tile, factor, dtype))
                    tokens = pl.ds(first + start, rows)
                    if layout == "BSGD":
                        store(out_ref.at[sequence, tokens, head, columns], tile)
                    elif layout == "BGSD":
                        store(out_ref.at[sequence, head, tokens, columns], tile)
                    elif transpose_in_smem:
                        store(smem[0].at[pl.ds(start, rows)], tile)
                    else:
                        store(out_ref.at[sequence, head, columns, tokens].transpose((1, 0)), tile)
                if transpose_in_smem:
                    _transpose(smem[0], smem[1], out_ref.at[sequence, head, columns, pl.ds(first, span)])

            _tiles.for_pieces(width, tile_width, move_columns)

        whole = max_len // span
        if whole:
            pl.when(span_index < whole)(lambda: move(_tiles.pieces(span, piece), through_smem))
        if max_len % span:
            pl.when(span_index == whole)(lambda: move(_tiles.pieces(max_len % span, piece), False))

    sizes = {"B": len(lengths), "S": max_len, "G": pool.heads, "D": width}
    kernel = launch(
        body,
        name="paged_cache_load",
        target=target,
        blocks=len(lengths) * spans * pool.heads,
        out_type=jax.ShapeDtypeStruct([sizes[axis] for axis in layout], dtype),
        scratch_types=[_tiles.swizzled((64, 64), dtype)] * 2 if through_smem else [],
        auto_barriers=through_smem,
    )
    out = kernel(pool.data, page_table, lengths, layer[None], jnp.ones(1) if scale is None else scale)
    return cast(lax.slice_in_dim(out, 0, pool.layout.head_dim, axis=layout.index("D")), result_dtype)


def _transpose(tile: Ref, turned: Ref, out_ref: Ref) -> None:
    """Writes a `[64, 64]` tile's transpose. In the matrix layouts, a warp turns 8 x 8 blocks in registers."""
    matrix = plgpu.load(tile, layout=plgpu.Layout.WGMMA)
    turned.transpose((1, 0))[...] = plgpu.layout_cast(matrix, plgpu.Layout.WGMMA_TRANSPOSED)
    store(out_ref, _tiles.load_tile(turned, 8))
