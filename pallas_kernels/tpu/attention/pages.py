"""How the paged attention kernel fetches blocks of pages into its two buffers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.pool import PageLayout
from jaxops.pallas_kernels.tpu.lib.launch import Ref
from jaxops.pallas_kernels.tpu.lib.tiles import div, in_token_range, rem, widen


@dataclasses.dataclass(frozen=True)
class PageBlocking:
    """A block is `pieces` pieces of `piece` stored rows, each one DMA of `heads` heads from one page."""

    k: PageLayout
    v: PageLayout
    heads: int
    piece: int
    pieces: int
    block_q: int
    """The number of queries in one tile."""

    @property
    def piece_tokens(self) -> int:
        return min(self.piece * self.k.fold, self.k.page_size)

    @property
    def tokens(self) -> int:
        return self.pieces * self.piece_tokens


class StepWork(NamedTuple):
    """One grid step: a group of heads of a tile of queries, which see only positions `[start, end)`."""

    first_head: Array
    start: Array
    end: Array


class Piece(NamedTuple):
    """One DMA: its page, its first stored row there, its first position, and whether to start it."""

    page: Array
    row: Array
    position: Array
    needed: Array


@dataclasses.dataclass(frozen=True)
class Fetcher:
    blocking: PageBlocking
    layer: Array
    table_ref: Ref
    """This step's row of the page table, `[1, max_pages]`."""
    next_table_ref: Ref
    pools: Sequence[Ref]
    """The keys, and then the values unless they are latent."""
    buffers: Sequence[Ref]
    """A double buffer for each pool, `[2, pieces, heads, piece, lanes]`."""
    dma: Ref

    def find(self, work: StepWork, block: Array, i: Array | int, in_next_step: Array | None = None) -> Piece:
        blocking = self.blocking
        index = block * blocking.pieces + i
        per_page = blocking.k.rows // blocking.piece
        entry = jnp.minimum(div(index, per_page), self.table_ref.shape[1] - 1)
        page = self.table_ref[0, entry]
        if in_next_step is not None:
            page = jnp.where(in_next_step, self.next_table_ref[0, entry], page)
        position = index * blocking.piece_tokens
        overlaps = (position < work.end) & (position + blocking.piece_tokens > work.start)
        needed = overlaps & (page >= 0) & (page < self.pools[0].shape[1])
        return Piece(page, rem(index, per_page) * blocking.piece, position, needed)

    def start(self, work: StepWork, piece: Piece, slot: Array, i: Array | int) -> None:
        @pl.when(piece.needed)
        def _() -> None:
            rows = pl.ds(pl.multiple_of(piece.row, 8), self.blocking.piece)
            where = (self.layer, piece.page, pl.ds(work.first_head, self.blocking.heads), rows)
            for pages, buffer in zip(self.pools, self.buffers, strict=True):
                pltpu.make_async_copy(pages.at[where], buffer.at[slot, i], self.dma.at[slot]).start()

    def start_first(self, work: StepWork, block: Array, slot: Array) -> None:
        pl.loop(0, self.blocking.pieces)(lambda i: self.start(work, self.find(work, block, i), slot, i))

    def start_next(self, work: StepWork, block: Array, slot: Array, in_next_step: Array) -> None:
        for i in range(self.blocking.pieces):
            self.start(work, self.find(work, block, i, in_next_step), slot, i)

    def finish(self, work: StepWork, block: Array, slot: Array) -> Array:
        """Waits for a block and zeroes its dead tokens. Bit `i` of the result is set if piece `i` came."""
        blocking = self.blocking
        fetched = jnp.int32(0)
        for i in range(blocking.pieces):
            fetched |= self.find(work, block, i).needed.astype(jnp.int32) << i
        first = block * blocking.tokens
        complete = fetched == (1 << blocking.pieces) - 1
        pl.when(complete)(lambda: self._wait(slot))
        inside = complete & (first >= work.start) & (first + blocking.tokens <= work.end)

        @pl.when(~inside)
        def _() -> None:
            # The pieces share a semaphore, so none is known to have landed until all have been waited for.
            @pl.loop(0, blocking.pieces)
            def _(i: Array) -> None:
                pl.when(~complete & ((fetched >> i) & 1 == 1))(lambda: self._wait(slot, i))

            pl.loop(0, blocking.pieces)(functools.partial(self._zero_dead_tokens, work, block, slot))

        return fetched

    def _wait(self, slot: Array, *piece: Array) -> None:
        for buffer in self.buffers:  # A wait needs only the size of what it waits for.
            pltpu.make_async_copy(buffer.at[slot, *piece], buffer.at[slot, *piece], self.dma.at[slot]).wait()

    def _zero_dead_tokens(self, work: StepWork, block: Array, slot: Array, i: Array) -> None:
        """Zeroes a piece's dead tokens, since a weight of 0 would not remove a stale NaN from a product."""
        piece = self.find(work, block, i)
        start, end = work.start - piece.position, jnp.where(piece.needed, work.end - piece.position, 0)

        def zero_head(head: Array) -> None:
            # A folded row of keys meets the zeros in the queries' other lanes, so it needs this too.
            for buffer in self.buffers[::-1] if self.blocking.k.fold > 1 else self.buffers[-1:]:
                rows = buffer.at[slot, i, head]
                live = in_token_range(rows.shape, self.blocking.v, start, end)
                rows[...] = jnp.where(live, widen(rows[...]).astype(jnp.float32), 0.0).astype(rows.dtype)

        pl.when((start > 0) | (end < self.blocking.piece_tokens))(
            lambda: pl.loop(0, self.blocking.heads)(zero_head)
        )


def select_work(condition: Array, a: StepWork, b: StepWork) -> StepWork:
    return jax.tree.map(functools.partial(lax.select, condition), a, b)
