"""Multiplies swizzled tiles with `ldmatrix` and `mma`, inside `plgpu.inline_mgpu`.

`plgpu.mma` issues the same instructions. But it takes whole operands in registers, and its loads keep a
64-bit address for each slice, so our larger kernels spilled. Here a tile has one address, and each
16 x 16 block is loaded where it is used.

Each warp owns 16 rows of the result. `ldmatrix` loads a block as four 8 x 8 quarters, one to a register, and
each lane gives it the address of one row of one quarter.
"""

import itertools

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu

from jaxops.pallas_kernels.gpu.lib import ptx


class Blocks:
    """Loads blocks of a stored tile, for one side of a product whose operand may be its transpose."""

    def __init__(
        self, ref: ptx.Value, is_left: bool, transposed: bool, first_column: int = 0, own_rows: int = 0
    ) -> None:
        """With `own_rows`, each warp's operand is another so many of the stored rows."""
        self.transposed = transposed
        self.first_column = first_column
        self.stride = ptx.row_stride(ref)  # From 8 rows to the next. Within them, 64 columns take 512.
        # `mma` wants the summed axis along a register. The quarters go down the operand, and then across.
        self.modifier = ".trans" if transposed == is_left else ""
        warp, lane = ptx.warp_and_lane()
        down, across = (lane >> 3) & 1, lane >> 4
        if is_left:
            down += warp * 2
        if own_rows == 8 and not transposed:  # The operand is one quarter deep, so they all go across.
            down, across = lane * 0, lane >> 3
        band, chunk = (across, down) if transposed else (down, across)
        if own_rows:
            band += warp * (own_rows // 8)
        row = lane & 7
        self.start = ptx.integer(ptx.address(ref, band * self.stride + row * 64 + (chunk ^ row) * 8))

    def load(self, row: int, column: int, quarters: int = 4) -> list[ptx.Value]:
        """Returns the operand's block at this corner, or with two `quarters` its first 8 columns."""
        column += self.first_column
        if self.transposed:
            row, column = column, row
        offset = 2 * (row // 8 * self.stride + column // 64 * 512)
        results = ", ".join(f"${i}" for i in range(quarters))
        load = f"ldmatrix.sync.aligned.m8n8.x{quarters}{self.modifier}.shared.b16"
        text = f"{load} {{{results}}}, [${quarters}+{offset}];"
        # The swizzle XORs a row's number into the column's bits of the address, so a column is XORed in too.
        return ptx.asm_with_results(text, quarters, self.start ^ (2 * (column % 64)))


def _left_block(term: Blocks | ptx.Fragment, k: int) -> list[ptx.Value]:
    if isinstance(term, Blocks):
        return term.load(0, k)
    # A result's registers are in the order that `mma` wants of its left operand.
    return [mgpu.utils.bitcast(x, ptx.int_type(32)) for x in term.registers.flat[k // 4 : k // 4 + 4]]


def multiply(
    total: ptx.Fragment, left: list[Blocks | ptx.Fragment], right: Blocks, depth: int, dtype: jnp.dtype
) -> ptx.Fragment:
    """Returns `total + sum(left) @ right`. A term is `Blocks`, or an array with the layout of `total`.

    `depth` is a multiple of 16, or else 8, which is padded with zeros.
    """
    kind = "f16" if dtype == jnp.float16 else "bf16"
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    instruction += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    sums = [value for (value,) in ptx.elements(total)]  # Four for each 8 columns.
    width, zero = total.shape[1], mgpu.c(0, ptx.int_type(32))
    for k in range(0, depth, 16):
        blocks = [_left_block(term, k) + [zero] * (2 if depth == 8 else 0) for term in left]
        for n in range(0, width, 32 if depth == 8 else 16):
            b = right.load(k, n, quarters=min(width - n, 16) // 4)
            if depth == 8:
                b = [x for quarter in b for x in (quarter, zero)]
            for a, half in itertools.product(blocks, range(len(b) // 2)):
                own = slice(n // 2 + 4 * half, n // 2 + 4 * half + 4)
                operands = (*a, *b[2 * half : 2 * half + 2], *sums[own])
                sums[own] = ptx.asm_with_results(instruction, 4, *operands, floats=True)
    return ptx.assemble(sums, like=total, dtype=jnp.float32)
