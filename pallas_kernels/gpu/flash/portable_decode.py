"""The portable loop for at most 16 rows, in which each warp takes its own keys.

`mma` multiplies 16 rows at a time, and the plain loop gives each of four warps 16 of its 64. In decode three
of them would multiply only padding, and each would still read the whole tile. Here the 64 rows are four
copies of the same 16, and each copy meets a quarter of every tile:

    warp 0:  q · k[ 0:16] --> softmax --> weights · v[ 0:16] --\\
    ...                                                         +--> after the last tile, one sum
    warp 3:  q · k[48:64] --> softmax --> weights · v[48:64] --/

That is a quarter of the `mma` and `ldmatrix` instructions, so memory bandwidth should bound the loop. The
sums come in another order than the plain loop's, and so have other bits.
"""

import dataclasses
from collections.abc import Sequence
from types import ModuleType

import jax.numpy as jnp
from jax import Array

from jaxops.pallas_kernels.gpu.flash.geometry import TILE, WIDEST
from jaxops.pallas_kernels.gpu.flash.interfaces import rescaled
from jaxops.pallas_kernels.gpu.flash.portable import PortableForward, Scratch
from jaxops.pallas_kernels.gpu.lib.operands import Operands, Tile, product_terms
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, PER_ROW, WARP_ROWS, WARPS, zeros


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OperandsByWarp(Operands):
    warps: ModuleType

    def multiply(self, a: Sequence[Tile | Array], b: Sequence[Tile], onto: Array | None = None) -> Array:
        """Each warp's rows of `a` meet only its own keys, or values, of `b`."""
        if onto is not None and self.sums_apart:
            return onto + self.multiply(a, b)
        columns = b[0].shape[1] // (WARPS if b[0].transposed else 1)
        total = zeros(TILE, columns) if onto is None else onto
        for i, j in product_terms(len(a), len(b)):
            total = self.warps.mma_by_warp(total, a[i], b[j])
        return total


@dataclasses.dataclass(frozen=True)
class DecodeForward(PortableForward):
    """Its rows must number themselves and their keys in the way above, as `ranges.rows.RowsByWarp` do."""

    warps: ModuleType

    @classmethod
    def instead_of(cls, plain: PortableForward, num_rows: int, warps: ModuleType) -> PortableForward:
        """Returns this loop on the same ring if it can take the call, and otherwise the plain one."""
        geometry = plain.geometry
        if num_rows > WARP_ROWS or plain.block_kv < 8 * WARPS or max(geometry.stored_lanes) > WIDEST:
            return plain
        operands = _OperandsByWarp(**vars(geometry.operands), warps=warps)
        return cls(dataclasses.replace(geometry, operands=operands), plain.ring, plain.other_bytes, warps)

    def finish(self, softmax: Softmax, out: Array, scratch: Scratch) -> tuple[Softmax, Array]:
        """Gives every warp the sums of all four. They pass through the queries' buffer, which is now free."""
        buffer = scratch.q.at[0]
        running_max = self.warps.over_warps(softmax.running_max, PER_ROW, "max", buffer)
        factor = jnp.exp2(softmax.running_max - running_max)
        denominator = self.warps.over_warps(softmax.denominator * factor, PER_ROW, "sum", buffer)
        out = self.warps.over_warps(rescaled(out, factor), MATRIX, "sum", buffer)
        return Softmax(running_max, denominator), out
