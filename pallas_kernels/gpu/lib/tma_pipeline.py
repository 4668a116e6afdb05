"""The pipeline of Hopper's TMA, with which one thread copies a box of consecutive rows.

It takes no registers for addresses, and a barrier counts the bytes as they land, so any warpgroup can wait
for them. It cannot gather single rows, nor put zeros in the place of one. Those need `copy_pipeline`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.tiles import Ref, barriers, rem


class TmaRing(NamedTuple):
    """Step `n` uses stage `n % stages`. Whoever fetches must know that its last readers are done."""

    tiles: Ref
    """`[stages, terms, rows, lanes]`."""
    landed: Ref

    @classmethod
    def scratch(cls, tiles: Ref, pieces: int) -> "TmaRing":
        stages, terms = tiles.shape[:2]
        return cls(tiles, barriers(stages, arrivals=terms * pieces))

    def at(self, step: Array) -> Ref:
        return self.tiles.at[rem(step, self.tiles.shape[0])]

    def fetch(self, step: Array, pieces: Sequence[Ref], term: int = 0, among: str | None = None) -> None:
        """Starts to copy the boxes in global memory that make up one term of a tile.

        `among` is the axis of a `Cluster` whose blocks all do so.
        """
        size = self.tiles.shape[2] // len(pieces)
        for i, piece in enumerate(pieces):
            place = self.at(step).at[term, pl.ds(i * size, size)]
            plgpu.copy_gmem_to_smem(piece, place, self._landed_at(step), collective_axes=among)

    def wait(self, step: Array) -> None:
        plgpu.barrier_wait(self._landed_at(step))

    def _landed_at(self, step: Array) -> Ref:
        return self.landed.at[rem(step, self.landed.shape[0])]
