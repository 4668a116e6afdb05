"""One thread's PTX for pages with a scale for each token: its copies, and the widening of what has landed.

A swizzled tile is made of *pieces* of 8 rows of 64 channels. In each piece a thread owns 16 channels of one
row, which are two *chunks* of 16 bytes once they are bfloat16. Until then the same two chunks hold what they
are made from:

    fetched    | 16 codes        | scale, unused   |
    widened    | channels 0 to 7 | 8 to 15         |

So codes need no shared memory of their own, and a thread waits for nobody's copies but its own. Wide channels
are bfloat16 already, and land where they stay.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core.scaled_rows import CodeLayout, ScaledLayout
from jaxops.pallas_kernels.gpu.lib import ptx
from jaxops.pallas_kernels.gpu.lib.ptx import Fragment, Scalar, Value

PIECE = 64
OWNED = 16
"""The channels of a piece's row that one thread owns. They must share a scale."""
_PIECE_BYTES = 8 * PIECE * 2
_HALVES = ".reg .b16 low, high; mov.b32 {low, high}, $2;"

Chunks = tuple[Value, Value]
"""The addresses of a thread's two chunks in a row's first piece."""


def own_chunks(tile: Value) -> Iterator[Chunks]:
    """Yields them for each of the two rows that a thread holds in `PER_ROW`."""
    warp, lane = ptx.warp_and_lane()
    for band in range(2):
        row = (warp * 2 + band) * ptx.row_stride(tile) + lane // 4 * PIECE
        first, second = (ptx.address(tile, row + ((lane % 4 * 2 + i) ^ (lane // 4)) * 8) for i in range(2))
        yield first, second


@dataclasses.dataclass(frozen=True)
class OwnRow:
    """A thread's share of one row of a tile."""

    layout: CodeLayout
    channels: range
    """The first channel of each of the tile's pieces."""
    terms: Sequence[Chunks]
    """Its chunks in each term of the tile."""

    def fetch(self, table: Value, scales: Value | None, row: Fragment) -> None:
        """Starts its copies from a row of the tables. They give zeros if `row` is negative."""
        layout, exists, row = self.layout, row >= 0, row.max(ptx.integer(0))
        own = ptx.warp_and_lane()[1] % 4 * OWNED

        def within(first: int, end: int) -> tuple[Fragment, Fragment]:
            """Returns whether its channels from `first` on exist, and how far on they are, or else 0."""
            if first + PIECE <= end:
                return exists, own
            inside = own + first < end
            return exists & inside, inside.select(own, ptx.integer(0))

        def byte(index: Fragment) -> Value:
            return ptx.address(table, index, row=row, stride=ptx.row_stride(table))

        for piece, first in enumerate(self.channels):
            offset = piece * _PIECE_BYTES
            if first < layout.coded:
                present, further = within(first, layout.coded)
                _copy(self.terms[0][0], offset, byte(further), first, 16, present)
                if self._has_new_scale(piece):
                    is_shared = layout.scale_block % PIECE == 0
                    block = ptx.integer(0 if is_shared else further + first) // layout.scale_block
                    skipped = 4 * (first // layout.scale_block) * is_shared
                    if isinstance(layout, ScaledLayout):
                        scale, skipped = byte(block * 4), skipped + layout.scales_offset
                    else:
                        assert scales is not None
                        scale = ptx.address(scales, block, row=row, stride=layout.blocks)
                    _copy(self.terms[0][1], offset, scale, skipped, 4, present)
                continue
            assert isinstance(layout, ScaledLayout)
            start = layout.wide_offset + 2 * (first - layout.coded)
            present, further = within(first, layout.coded + layout.wide_channels)
            for term, chunks in enumerate(self.terms):  # The first term holds all of a bfloat16.
                for i, chunk in enumerate(chunks):
                    _copy(chunk, offset, byte(further * 2), start + 16 * i, 16, None if term else present)

    def widen(self, converts_fp8: bool) -> None:
        """Turns the codes that have landed into the terms of their real values."""
        for piece, first in enumerate(self.channels):
            if first >= self.layout.coded:
                return
            offset = piece * _PIECE_BYTES
            if self._has_new_scale(piece):
                scale = _emit(f"ld.shared.b32 $0, [$1+{offset}];", self.terms[0][1])
            load = f"ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];"
            words = ptx.asm_with_results(load, 4, self.terms[0][0])
            for i in range(2):
                codes = [x for word in words[2 * i : 2 * i + 2] for x in self._floats(word, converts_fp8)]
                values = [_emit("mul.f32 $0, $1, $2;", code, scale) for code in codes]
                pairs = [_split(values[at], values[at + 1], len(self.terms)) for at in range(0, 8, 2)]
                for chunks, term in zip(self.terms, zip(*pairs, strict=True), strict=True):
                    ptx.asm(f"st.shared.v4.b32 [$0+{offset}], {{$1, $2, $3, $4}};", chunks[i], *term)

    def _has_new_scale(self, piece: int) -> bool:
        """A block of several whole pieces has its scale fetched for only the first."""
        block = self.layout.scale_block
        return piece == 0 or block % PIECE != 0 or self.channels[piece] % block == 0

    def _floats(self, word: Value, converts_fp8: bool) -> list[Value]:
        """Returns the float32 bits of four codes."""
        if self.layout.dtype != jnp.int8:
            pairs = float16_pairs(word, self.layout.dtype, converts_fp8)
            widen = f"{{ {_HALVES} cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }}"
            return [x for pair in pairs for x in ptx.asm_with_results(widen, 2, pair)]
        # A conversion runs at an eighth of the rate of an addition. So each code, plus 128, becomes the low
        # byte of the float 2^23, whose unit is 1.
        unsigned = _emit("xor.b32 $0, $1, 0x80808080;", word)
        shifted = (_emit(f"prmt.b32 $0, $1, 0x4B000000, {0x7540 + i:#x};", unsigned) for i in range(4))
        return [_emit("sub.f32 $0, $1, 0f4B000080;", x) for x in shifted]


def float16_pairs(word: Value, dtype: DTypeLike, converts_fp8: bool = True) -> list[Value]:
    """Returns four fp8 values as two registers of float16. `tiles.widened` explains the older cards' way."""
    is_e5m2 = dtype == jnp.float8_e5m2
    if converts_fp8:
        convert = f"cvt.rn.f16x2.{'e5m2' if is_e5m2 else 'e4m3'}x2"
        return ptx.asm_with_results(f"{{ {_HALVES} {convert} $0, low; {convert} $1, high; }}", 2, word)
    upper_bytes = [_emit(f"prmt.b32 $0, $1, 0, {selector};", word) for selector in ("0x1404", "0x3424")]

    def from_e4m3(pair: Value) -> Value:
        size = (ptx.integer(pair) >> 1) & 0x3F803F80
        is_nan = (size + 0x00800080) & 0x40004000
        bits = ptx.integer(_emit("and.b32 $0, $1, 0x80008000;", pair)) | size | is_nan
        return _emit("mul.f16x2 $0, $1, $2;", bits, 0x5C005C00)  # Both halves times 256.

    return upper_bytes if is_e5m2 else list(map(from_e4m3, upper_bytes))


def _split(low: Value, high: Value, terms: int) -> list[Value]:
    """Does `Operands.split` for two float32 values, whose terms each share a register."""
    head = _emit("cvt.rn.bf16x2.f32 $0, $2, $1;", low, high)
    if terms == 1:
        return [head]
    rounded = (ptx.integer(head) << 16, ptx.integer(head) & -0x10000)
    low, high = (_emit("sub.f32 $0, $1, $2;", *pair) for pair in zip((low, high), rounded, strict=True))
    return [head, *_split(low, high, terms - 1)]


def _copy(to: Value, to_offset: int, source: Value, offset: int, size: int, present: Fragment | None) -> None:
    """Starts to copy `size` bytes, or zeros unless they are `present`. Only 16 can go around L1."""
    count = 0 if present is None else present.select(ptx.integer(size), ptx.integer(0))
    places = f"[$0+{to_offset}], [$1+{offset}]"
    ptx.asm(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global {places}, {size}, $2;", to, source, count)


def _emit(text: str, *operands: Scalar) -> Value:
    return ptx.asm(text, *operands, result_bits=32)
