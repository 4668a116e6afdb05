"""Gathers a query's keys with one DMA a slot, from HBM into a tile in vector memory.

A DMA moves whole 32-bit words, and a word of a narrower type holds several consecutive tokens. So a slot
fetches the row of words that its token is in, and the tile is unpacked afterwards.

With blocks, one DMA brings a piece of consecutive tokens, and each row of words serves all its tokens.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.pool import TPU_LANES, PageLayout
from jaxops._core.scaled_rows import ScaledLayout
from jaxops.pallas_kernels.tpu.lib.launch import Ref
from jaxops.pallas_kernels.tpu.lib.scaled_rows import real_values
from jaxops.pallas_kernels.tpu.lib.tiles import div
from jaxops.pallas_kernels.tpu.sparse.plan import GatherGeometry, SlotLists, tokens_in_row

State = TypeVar("State")


class Sums(NamedTuple):
    """The gradient's sums, laid out like the pool, a buffer for one tile of them, and its semaphore."""

    whole: Ref
    tile: Ref
    moved: Ref


@dataclasses.dataclass(frozen=True)
class DmaGather:
    """Gathers one query's slots inside a kernel, by DMA."""

    geometry: GatherGeometry
    lists: SlotLists
    pools: Sequence[Ref]
    """The pools as 32-bit words, each `[pages, G, rows, lanes]`."""
    buffers: Sequence[Ref]
    """A double buffer for each pool, `[2, G, tile, lanes]`."""
    landed: Ref
    backward: Sums | None = None

    @staticmethod
    def scratch(
        geometry: GatherGeometry, pools: Sequence[Array], sums: Sequence[Array]
    ) -> tuple[object, ...]:
        def tiles(pool: Array, *count: int) -> pl.MemoryRef:
            words = pool.dtype if pool.dtype == jnp.float32 else jnp.uint32
            return pltpu.VMEM((*count, pool.shape[1], geometry.tile // geometry.phases, pool.shape[3]), words)

        for_sums = (tiles(sums[0]), pltpu.SemaphoreType.DMA(())) if sums else ()
        return [tiles(x, 2) for x in pools], pltpu.SemaphoreType.DMA((2,)), *for_sums

    @property
    def sums(self) -> Sums:
        assert self.backward is not None
        return self.backward

    def for_slots(self, tile: Array | int, body: Callable[[pl.Slice, Array, Array], None]) -> None:
        """Calls `body(rows of a buffer, page, token)` for each piece of a tile."""
        size = self.geometry.tile // self.geometry.piece
        rows = self.geometry.piece // self.geometry.phases

        @pl.loop(0, size, unroll=min(self.geometry.config.copies_together, size))
        def _(i: Array) -> None:
            slot = tile * size + i
            body(
                pl.ds(i if rows == 1 else i * rows, rows),
                self.lists.pages[0, slot if self.lists.pages.shape[1] > 1 else 0],
                self.lists.tokens[0, slot],
            )

    def fetch(self, tile: Array | int) -> None:
        def start(row: pl.Slice, page: Array, token: Array) -> None:
            for pool, buffer, layout in zip(self.pools, self.buffers, self.geometry.layouts, strict=True):
                words = pl.ds(div(token, tokens_in_row(layout)), row.size)
                pltpu.async_copy(
                    pool.at[page, :, words], buffer.at[tile & 1, :, row], self.landed.at[tile & 1]
                )

        self.for_slots(tile, start)

    def fold(self, step: Callable[[Array, Array, list[Array], State], State], state: State) -> State:
        """Folds `step(tile, its marks, its rows of each pool, state)`, fetching the next tile meanwhile."""
        tiles = self.lists.tiles[0, 0]
        pl.when(tiles > 0)(lambda: self.fetch(0))

        def body(tile: Array, state: State) -> State:
            pl.when(tile + 1 < tiles)(lambda: self.fetch(tile + 1))
            for buffer in self.buffers:
                wait_for(buffer.at[tile & 1], self.landed.at[tile & 1])
            marks = self.lists.marks[pl.ds(tile, 1)]
            rows = [x[tile & 1] for x in self.buffers]
            if self.geometry.piece > 1:  # The empty slots of a piece hold other tokens.
                rows = [jnp.concatenate([x] * self.geometry.phases, 1) for x in rows]
                rows = [unpack(*pair, marks) for pair in zip(rows, self.geometry.layouts, strict=True)]
            return step(tile, marks, rows, state)

        return lax.fori_loop(jnp.int32(0), tiles, body, state)

    def prepare_sums(self, tile: Array) -> None:
        """Starts to read a tile's rows of the sums, once those of the tile before are written."""
        pl.when(tile > 0)(lambda: wait_for(self.sums.tile, self.sums.moved))
        self._move_sums(tile, write=False)

    def add_to_sums(self, tile: Array, rows: Array) -> None:
        wait_for(self.sums.tile, self.sums.moved)
        if self.geometry.piece > 1:  # Its empty slots add to other tokens' rows.
            rows = unpack(rows, self.geometry.layouts[0], self.lists.marks[pl.ds(tile, 1)])
        self.sums.tile[...] += rows
        self._move_sums(tile, write=True)

    def finish_sums(self) -> None:
        pl.when(self.lists.tiles[0, 0] > 0)(lambda: wait_for(self.sums.tile, self.sums.moved))

    def _move_sums(self, tile: Array, write: bool) -> None:
        def move(row: pl.Slice, page: Array, token: Array) -> None:
            ends = self.sums.whole.at[page, :, pl.ds(token, row.size)], self.sums.tile.at[:, row]
            pltpu.async_copy(*(ends[::-1] if write else ends), self.sums.moved)

        self.for_slots(tile, move)


def wait_for(buffer: Ref, semaphore: Ref) -> None:
    """Waits for all the rows of a buffer at once: a wait needs only the size of what it waits for."""
    pltpu.make_async_copy(buffer, buffer, semaphore).wait()


def unpack(words: Array, layout: PageLayout, marks: Array) -> Array:
    """Returns float32 `[G, tile, lanes]`, zero in empty slots. A token of a folded row keeps its lanes."""
    token = jnp.broadcast_to(marks, (TPU_LANES, marks.shape[1])).T
    token = jnp.concatenate([token] * (layout.lanes // TPU_LANES), 1)
    wanted = token >= 0
    size = layout.dtype.itemsize
    if layout.fold > 1:
        wanted &= div(lax.broadcasted_iota(jnp.int32, token.shape, 1), layout.head_dim) == token & (
            layout.fold - 1
        )
    if size < 4:
        shift = (div(token, layout.fold) & (4 // size - 1)) * (8 * size)
        words >>= shift.astype(words.dtype)[None]
        if isinstance(layout, ScaledLayout):
            values = real_values(lax.collapse(words.astype(jnp.int32), 0, 2), layout)
            return jnp.where(wanted[None, :, : values.shape[1]], values.reshape(*words.shape[:2], -1), 0.0)
        words = lax.bitcast_convert_type(words.astype(f"uint{8 * size}"), layout.dtype).astype(jnp.float32)
    return jnp.where(wanted[None], words, 0.0)
