"""A range of a row, in global or shared memory, which a block reads a tile at a time."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.ranks import HIDDEN, rank
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, load
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, div
from jaxops.pallas_kernels.gpu.top_k.team import PER_THREAD, Team

State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class Entries:
    row: Ref
    """The row as `[N / 16, 16]` floats or int32 ranks. It is at least one tile long."""
    start: Index
    end: Array
    origins: Ref | None = None
    """Each entry's index, laid out like `row`. Without it, an entry's index is its place."""

    def for_tiles(
        self, team: Team, layout: RegisterLayout, body: Callable[[Array, Array, State], State], state: State
    ) -> State:
        """Calls `body(ranks, indices, state)` on each tile, with the next one on its way.

        What a tile holds outside the range has the rank `HIDDEN`.
        """
        first, size = div(self.start, PER_THREAD), team.tile_size
        num_tiles = jnp.where(self.end > self.start, div(self.end - first * PER_THREAD + size - 1, size), 0)

        def first_row_of(tile: Index) -> Array:  # The last tile moves back to fit in the row.
            return jnp.minimum(first + tile * team.size, self.row.shape[0] - team.size)

        def load_tile(ref: Ref, tile: Index) -> Array:
            return load(team.own_rows(ref, first_row_of(tile)), layout)

        def step(tile: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
            values, state = carry
            ahead = load_tile(self.row, jnp.minimum(tile + 1, num_tiles - 1))
            ranks = values if values.dtype == jnp.int32 else rank(values)
            corner = first_row_of(tile) * PER_THREAD
            place = corner + team.positions((team.size, PER_THREAD), layout)
            start = jnp.maximum(self.start, first * PER_THREAD + tile * size)
            ranks = lax.cond(
                (corner >= start) & (corner + size <= self.end),
                lambda: ranks,
                lambda: jnp.where((place >= start) & (place < self.end), ranks, HIDDEN),
            )
            return ahead, body(ranks, place if self.origins is None else load_tile(self.origins, tile), state)

        return lax.fori_loop(0, num_tiles, step, (load_tile(self.row, 0), state))[1]
