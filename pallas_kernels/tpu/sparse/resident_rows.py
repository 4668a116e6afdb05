"""Gathers a query's keys from a copy of their sequence in vector memory, which costs far less than DMAs.

A token's channels lie in consecutive rows of 128 lanes, so that one load takes up to eight of them. A strided
store puts them into a buffer in which each 128 channels of a tile of slots are a matrix.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.pool import TPU_LANES, TPU_SUBLANES
from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.tpu.lib.launch import Ref
from jaxops.pallas_kernels.tpu.sparse.fetched_rows import State
from jaxops.pallas_kernels.tpu.sparse.plan import GatherGeometry, SlotLists

_Places = list[tuple[pl.Slice, pl.Slice]]


def _stride(geometry: GatherGeometry) -> int:
    return geometry.tile + 1  # Odd, so that a token's rows fall into different banks.


@dataclasses.dataclass(frozen=True)
class ResidentGather:
    """Gathers one query's slots as `DmaGather` does. Tokens in `lists` are counted in rows."""

    geometry: GatherGeometry
    lists: SlotLists
    copies: Sequence[Ref]
    """The resident copies of one page of the keys, and of their sums if there are any."""
    buffer: Ref

    @staticmethod
    def scratch(
        geometry: GatherGeometry, pools: Sequence[Array], sums: Sequence[Array]
    ) -> tuple[object, ...]:
        pages = (*pools, *sums)
        rows = round_up(geometry.token_rows * _stride(geometry), TPU_SUBLANES)
        return [pltpu.VMEM(x.shape[1:], x.dtype) for x in pages], pltpu.VMEM((rows, TPU_LANES), jnp.float32)

    def fold(self, step: Callable[[Array, Array, list[Array], State], State], state: State) -> State:
        def gather(places: _Places) -> None:
            for slot, token in places:
                self.buffer[slot] = self.copies[0][token]

        def body(tile: Array, state: State) -> State:
            self._for_slots(tile, gather)
            rows = [jnp.concatenate([self.buffer[x] for x in group], 1) for group in self._matrices()]
            return step(tile, self.lists.marks[pl.ds(tile, 1)], [jnp.stack(rows)], state)

        return lax.fori_loop(jnp.int32(0), self.lists.tiles[0, 0], body, state)

    def prepare_sums(self, tile: Array) -> None:
        """Does nothing, since the sums are already in vector memory."""

    def add_to_sums(self, tile: Array, rows: Array) -> None:
        def scatter(places: _Places) -> None:
            # No token comes twice, so all can be loaded before any is stored.
            totals = [self.copies[1][token] + self.buffer[slot] for slot, token in places]
            for (_, token), total in zip(places, totals, strict=True):
                self.copies[1][token] = total

        for group, matrices in enumerate(self._matrices()):
            for i, matrix in enumerate(matrices):
                self.buffer[matrix] = rows[group, :, i * TPU_LANES : (i + 1) * TPU_LANES]
        self._for_slots(tile, scatter)

    def finish_sums(self) -> None:
        """Does nothing, since the sums are written back after their sequence's last query."""

    def _matrices(self) -> list[list[pl.Slice]]:
        """Returns, for each group, the buffer's rows of each 128 channels."""
        geometry = self.geometry
        each = geometry.token_rows // geometry.spec.groups
        found = [pl.ds(i * _stride(geometry), geometry.tile) for i in range(geometry.token_rows)]
        return [found[first : first + each] for first in range(0, len(found), each)]

    def _for_slots(self, tile: Array, body: Callable[[_Places], None]) -> None:
        geometry = self.geometry
        rows = self.geometry.token_rows
        together = pl.cdiv(geometry.config.rows_together, 1 if rows <= TPU_SUBLANES else 4)

        @pl.loop(0, geometry.tile // together)
        def _(i: Array) -> None:
            first = tile * geometry.tile
            slots = [i * together + j for j in range(together)]
            tokens = [pl.ds(self.lists.tokens[0, first + slot], rows) for slot in slots]
            body([(pl.ds(x, rows, _stride(geometry)), token) for x, token in zip(slots, tokens, strict=True)])
