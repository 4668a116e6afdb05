"""Gathers pages into a contiguous array.

One block owns up to 64 tokens of one head. It looks up their pages, issues all its 16-byte loads, and then
scales, masks and stores them. The transposed layout turns 16-bit tiles around in shared memory. Each byte is
read once and written once, so memory bandwidth bounds it; several blocks per SM hide the look-up.

The page table follows PagedAttention (arXiv:2309.06180).
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.args.cache import PagedLoadArgs, PagedLoadSpec
from jaxops._core.config import config_for, setting
from jaxops._core.pool import PageLayout, copy_drawback
from jaxops._core.scaling import cast, dequantize, is_fp8
from jaxops._core.sizes import floor_pow2, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.lib.card import Card, card_for
from jaxops.pallas_kernels.gpu.lib.launch import launch, store
from jaxops.pallas_kernels.gpu.lib.tiles import (
    BLOCK_VECTORS,
    Index,
    Ref,
    block_index,
    div,
    for_pieces,
    keep,
    load_tile,
    move_support,
    pieces,
    rem,
    row_index,
    swizzled,
    vector_length,
    widened,
)


@dataclasses.dataclass(frozen=True)
class Config:
    keys: int = setting(64, (16, 32, 64))


def _readable(layout: PageLayout) -> PageLayout:
    """Returns a layout whose rows have an even length, since Mosaic cannot convert a lone element."""
    return layout.padded(layout.rows * layout.fold, round_up(layout.lanes // layout.fold, 2))


def _rounds_to_fp8(stored: DTypeLike, dtype: DTypeLike, scaled: bool) -> bool:
    return is_fp8(dtype) and (scaled or dtype != stored)


def support(spec: PagedLoadSpec, target: Target) -> Support:
    refusal = move_support(target, spec.layout.dtype).refusal or move_support(target, spec.dtype).refusal
    if _rounds_to_fp8(spec.layout.dtype, spec.dtype, spec.scaled):
        return Support(refusal, "the kernel would take a second pass to round to fp8")
    return Support(refusal, copy_drawback(spec.layout, _readable(spec.layout)))


class _Blocking(NamedTuple):
    layout: str
    width: int
    piece: int
    """The number of tokens that surely lie in one page."""
    span: int
    """The number of tokens in one block."""
    vector: int
    through_smem: bool

    @property
    def tile_width(self) -> int:
        if self.through_smem:
            return 64
        return min(floor_pow2(self.width), BLOCK_VECTORS * self.vector // self.span)

    def direct(self) -> "_Blocking":
        """Returns the blocking that bypasses shared memory.

        A vector along a page's rows is then not one along a transposed result's, so elements go singly.
        """
        return self._replace(vector=1, through_smem=False) if self.layout == "BGDS" else self


def _choose_blocking(page: PageLayout, max_len: int, layout: str, dtype: DTypeLike, tokens: int) -> _Blocking:
    width = round_up(page.head_dim, 2)
    piece = math.gcd(page.page_size, tokens)
    span = min(tokens, 8 * piece)
    vector = min(vector_length(t, width, page.lanes) for t in (page.dtype, dtype))
    whole_tiles = span == 64 and width % 64 == 0 and max_len % 8 == 0 and max_len >= 64
    through_smem = layout == "BGDS" and jnp.dtype(dtype).itemsize == 2 and whole_tiles
    blocking = _Blocking(layout, width, piece, span, vector, through_smem)
    return blocking if through_smem else blocking.direct()


@dataclasses.dataclass(frozen=True)
class _Block:
    """Moves one head's tokens of one sequence, from position `first`."""

    card: Card
    page_size: int
    layer: Array
    sequence: Array
    head: Array
    first: Array
    length: Array
    scale: Array | None
    pool_ref: Ref
    table_ref: Ref
    out_ref: Ref
    smem: tuple[Ref, ...]

    def move(self, tokens: int, blocking: _Blocking) -> None:
        token_pieces = pieces(tokens, blocking.piece)
        pages = [self.find_page(self.first + start) for start, _ in token_pieces]

        def move_columns(column: Index, size: int) -> None:
            columns = pl.ds(column, size)
            tiles = []
            for (start, num_rows), (page, _) in zip(token_pieces, pages, strict=True):
                slots = pl.ds(rem(self.first + start, self.page_size), num_rows)
                source = self.pool_ref.at[self.layer, page, self.head, slots, columns]
                tiles.append(load_tile(source, blocking.vector))
            for (start, num_rows), (_, live), tile in zip(token_pieces, pages, tiles, strict=True):
                tile = keep(row_index(tile.shape, blocking.vector) < live, self.convert(tile))
                store(self.destination(start, num_rows, columns, blocking), tile)
            if blocking.through_smem:
                out = self.out_ref.at[self.sequence, self.head, columns, pl.ds(self.first, tokens)]
                _transpose(self.smem[0], self.smem[1], out)

        for_pieces(blocking.width, blocking.tile_width, move_columns)

    def find_page(self, position: Array) -> tuple[Array, Array]:
        """Returns a page that is safe to read, and how many tokens from `position` on are live."""
        page = self.table_ref[self.sequence, div(position, self.page_size)]
        live = jnp.where((page >= 0) & (page < self.pool_ref.shape[1]), self.length - position, 0)
        return jnp.where(live > 0, page, 0), live

    def convert(self, tile: Array) -> Array:
        if tile.dtype != self.out_ref.dtype:  # fp8 converts to other types only by way of float32.
            tile = widened(tile, self.card).astype(jnp.float32)
        return dequantize(tile, self.scale, self.out_ref.dtype)

    def destination(self, start: int, rows: int, columns: pl.Slice, blocking: _Blocking) -> Ref:
        if blocking.through_smem:
            return self.smem[0].at[pl.ds(start, rows)]
        where = {"B": self.sequence, "S": pl.ds(self.first + start, rows), "G": self.head, "D": columns}
        out = self.out_ref.at[tuple(where[axis] for axis in blocking.layout)]
        return out.transpose((1, 0)) if blocking.layout == "BGDS" else out


def paged_cache_load(args: PagedLoadArgs, target: Target) -> Array:
    pool = args.pool.converted(_readable(args.pool.layout))
    # Mosaic rounds to fp8 only in pairs, and a tile's vectors may be single elements.
    written = jnp.float32 if _rounds_to_fp8(pool.dtype, args.dtype, args.scale is not None) else args.dtype
    blocking = _choose_blocking(
        pool.layout, args.max_len, args.layout, written, config_for(Config, target).keys
    )
    spans = pl.cdiv(args.max_len, blocking.span)
    whole, rest = divmod(args.max_len, blocking.span)

    def body(*refs: Ref) -> None:
        pool_ref, table_ref, lengths_ref, layer_ref, scale_ref, out_ref, *smem = refs
        sequence, span, head = block_index(spans, pool.heads)
        place = (layer_ref[0], sequence, head, span * blocking.span, lengths_ref[sequence])
        factor = None if args.scale is None else scale_ref[head]
        buffers = (pool_ref, table_ref, out_ref, tuple(smem))
        block = _Block(card_for(target), pool.layout.page_size, *place, factor, *buffers)
        if whole:
            pl.when(span < whole)(lambda: block.move(blocking.span, blocking))
        if rest:
            pl.when(span == whole)(lambda: block.move(rest, blocking.direct()))

    sizes = {"B": len(args.lengths), "S": args.max_len, "G": pool.heads, "D": blocking.width}
    kernel = launch(
        body,
        name="paged_cache_load",
        target=target,
        blocks=len(args.lengths) * spans * pool.heads,
        out_type=jax.ShapeDtypeStruct([sizes[axis] for axis in args.layout], written),
        scratch_types=[swizzled((64, 64), written)] * 2 if blocking.through_smem else [],
        pools=[pool.data] if pool.layout.keeps_alignment else [],
        auto_barriers=blocking.through_smem,
    )
    out = kernel(
        pool.data,
        args.page_table,
        args.lengths,
        args.layer[None],
        jnp.ones(1) if args.scale is None else args.scale,
    )
    return cast(lax.slice_in_dim(out, 0, pool.layout.head_dim, axis=args.layout.index("D")), args.dtype)


def _transpose(tile: Ref, transposed: Ref, out_ref: Ref) -> None:
    """Writes a `[64, 64]` tile's transpose. In the matrix layouts, a warp turns 8 x 8 blocks in registers."""
    matrix = plgpu.load(tile, layout=plgpu.Layout.WGMMA)
    transposed.transpose((1, 0))[...] = plgpu.layout_cast(matrix, plgpu.Layout.WGMMA_TRANSPOSED)
    store(out_ref, load_tile(transposed, 8))
