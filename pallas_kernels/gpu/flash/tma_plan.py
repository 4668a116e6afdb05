"""The static sizes of the forward loop that Hopper runs on whole pages."""

import dataclasses
import math
from typing import Self

from jaxops.pallas_kernels.gpu.flash.geometry import TILE, TileGeometry
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.tiles import swizzle_bytes

WIDEST_COPY = 256  # The elements of a TMA's box along one axis.


def shortest_band(lanes: int, swizzle: int) -> int:
    """Returns the fewest rows of 16-bit values whose 8-row swizzle tiles divide evenly among four warps."""
    return 32 // math.gcd(4, 2 * lanes // swizzle)


@dataclasses.dataclass(frozen=True)
class TmaPlan:
    geometry: TileGeometry
    """Its widths are the pages' own, which are multiples of 32."""
    consumers: int
    block_kv: int
    stages: int
    """The depth of the ring that pages land in."""
    overlap: bool
    """Whether a consumer starts a tile's products before it adds the values of the tile before."""
    resident_blocks = 1

    @classmethod
    def choose(
        cls, geometry: TileGeometry, num_rows: int, tallest: int, most_stages: int, overlap: bool
    ) -> Self | None:
        """Returns the largest tiles that fit in registers and shared memory, for `num_rows` per key head."""
        operands = geometry.operands
        one_term = operands.q_terms == operands.kv_terms == 1
        shortest = shortest_band(geometry.lanes, swizzle_bytes(geometry.lanes, operands.dtype))
        candidates = (
            cls(geometry, consumers, block_kv, stages, overlap)
            for depths in (range(most_stages, 1, -1), (1,))
            for consumers in ((2, 1) if num_rows > TILE and one_term else (1,))
            for block_kv in (128, 64, 32, 16)
            for stages in depths
            if shortest <= block_kv <= tallest // (1 if one_term else 2)
        )
        return next((plan for plan in candidates if plan.smem_bytes <= operands.card.smem_bytes), None)

    @property
    def operands(self) -> Operands:
        return self.geometry.operands

    @property
    def warpgroups(self) -> int:
        return self.consumers + 1

    @property
    def swizzles(self) -> tuple[int, int]:
        """The keys' and the values', in bytes. wgmma sums over a whole span, so that must fit in a tile."""
        spans = (self.geometry.lanes, math.gcd(self.geometry.value_lanes, self.block_kv))
        return swizzle_bytes(spans[0], self.operands.dtype), swizzle_bytes(spans[1], self.operands.dtype)

    @property
    def operand_stages(self) -> int:
        """The depth of the ring that the consumers read."""
        return min(self.stages, 2) if self.operands.staged else self.stages

    @property
    def smem_bytes(self) -> int:
        geometry = self.geometry
        ring = 2 * self.operand_stages * self.operands.kv_terms * sum(geometry.stored_lanes)
        raw = self.stages * sum(lanes * dtype.itemsize for lanes, dtype in geometry.stored)
        return self.consumers * geometry.query_bytes + self.block_kv * (ring + raw * self.operands.staged)
