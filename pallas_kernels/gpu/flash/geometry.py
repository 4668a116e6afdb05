"""The widths and the types of a call's heads, as a forward loop holds them in shared memory."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from jaxops._core.scaling import is_fp8
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, swizzled

TILE = 64
"""The rows of a warpgroup, which are wgmma's M. A gathered tile has as many slots, and a swizzle channels."""
WIDEST = 256
"""The channels of the output that one warpgroup's registers hold."""


class Stored(NamedTuple):
    """An array of keys or of values."""

    lanes: int
    """Its channels, padded as a tile holds them."""
    dtype: jnp.dtype


@dataclasses.dataclass(frozen=True)
class TileGeometry:
    operands: Operands
    stored: tuple[Stored, ...]
    """The keys, and then the values if they are stored apart."""
    value_lanes: int

    @property
    def lanes(self) -> int:
        """Those of the keys, and so of the queries."""
        return self.stored[0].lanes

    @property
    def stored_lanes(self) -> list[int]:
        return [x.lanes for x in self.stored]

    @property
    def query_bytes(self) -> int:
        """The shared memory of one warpgroup's queries."""
        return 2 * self.operands.q_terms * TILE * self.lanes

    @property
    def widens_in_place(self) -> bool:
        """Whether gathered fp8 pages land in the tile that they become, and so need no ring of their own."""
        in_float16 = self.operands.staged and self.operands.dtype == jnp.float16
        return in_float16 and all(is_fp8(x.dtype) for x in self.stored) and not self.operands.card.portable

    def buffer(self, *shape: int) -> Ref:
        """Describes shared memory for `[..., 64, lanes]` operands, given all sizes but the 64."""
        return swizzled((*shape[:-1], TILE, shape[-1]), self.operands.dtype)


def paged_operands(
    target: Target, q: jnp.dtype, stored: tuple[Stored, ...], may_share_queries: bool, scaled: bool = False
) -> Operands:
    """Two portable warpgroups that share their queries could not each convert them for fp8 pages."""
    if scaled:
        return Operands.of_codes(target, q)
    k, v = stored[0].dtype, stored[-1].dtype
    operands = Operands.of(target, q, k, v)
    return operands if may_share_queries and operands.card.portable else operands.fitting(q, k, v)
