"""One warpgroup selects the best of a range of one row, and leaves them in shared memory.

A radix search finds the rank of the last to be selected: each pass counts 11 bits of the ranks that are still
in doubt, and the search stops as soon as a whole bin is needed. One more pass keeps what is better, and
the first of the ties, and places them in index order by a prefix sum. A stable merge sort may follow.
"""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.ranks import HIDDEN, rank
from jaxops._core.sizes import ceil_pow2
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, load, row_major_layout, store
from jaxops.pallas_kernels.gpu.lib.tiles import BLOCKED, Ref, div, rem

PER_THREAD = 16
_TILE_SHAPE = (128, PER_THREAD)
TILE = 128 * PER_THREAD
_RADIX_BITS = 11  # One tile of bins.
State = TypeVar("State")


class SelectionScratch(NamedTuple):
    """The shared memory of one selection: the histogram, the winners, and the prefix sum's scratch."""

    bins: Ref
    ranks: Ref
    """The winners' ranks and then `HIDDEN`, `[copies, rows, 128]`. Sorting alternates between the copies."""
    indices: Ref
    """The winners' indices and then -1, laid out like `ranks`."""
    sums: Ref

    @classmethod
    def scratch(cls, k: int, sorted: bool) -> "SelectionScratch":
        kept = plgpu.SMEM((1 + sorted, max(ceil_pow2(k) // 128, 1), 128), jnp.int32)
        return cls(plgpu.SMEM(_TILE_SHAPE, jnp.int32), kept, kept, plgpu.SMEM((4,), jnp.int32))

    @property
    def smem_bytes(self) -> int:
        return 4 * sum(math.prod(buffer.shape) for buffer in self)


class _Search(NamedTuple):
    """The state of the radix search.

    The `2 ** bits` ranks up to `highest` are in doubt. `found` entries have such a rank, and `needed` of them
    get in.
    """

    highest: Array
    bits: Array
    needed: Array
    found: Array


def _positions(shape: tuple[int, int], layout: RegisterLayout) -> Array:
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in range(2))
    return row * shape[1] + column


def _shift_right(x: Array, bits: Array) -> Array:
    return lax.shift_right_logical(x, jnp.broadcast_to(bits, x.shape))


@dataclasses.dataclass(frozen=True)
class Selector:
    threads: ModuleType
    shared: SelectionScratch
    row: Ref
    """The row as `[N / 16, 16]` floats or int32 ranks. It is at least one tile long."""
    start: Array
    end: Array
    k: int

    def for_tiles(
        self, layout: RegisterLayout, body: Callable[[Array, Array, State], State], state: State
    ) -> State:
        """Calls `body(ranks, indices, state)` on each tile, with the next one on its way."""
        first = div(self.start, PER_THREAD)
        num_tiles = jnp.where(self.end > self.start, div(self.end - first * PER_THREAD + TILE - 1, TILE), 0)

        def first_row_of(tile: Array | int) -> Array:  # The last tile moves back to fit in the row.
            return jnp.minimum(first + tile * 128, self.row.shape[0] - 128)

        def load_ranks(tile: Array | int) -> Array:
            return load(self.row.at[pl.ds(first_row_of(tile), 128)], layout)

        def step(tile: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
            values, state = carry
            ahead = load_ranks(jnp.minimum(tile + 1, num_tiles - 1))
            index = first_row_of(tile) * PER_THREAD + _positions(_TILE_SHAPE, layout)
            visible = (index >= jnp.maximum(self.start, first * PER_THREAD + tile * TILE)) & (
                index < self.end
            )
            ranks = jnp.where(visible, values if values.dtype == jnp.int32 else rank(values), HIDDEN)
            return ahead, body(ranks, index, state)

        return lax.fori_loop(0, num_tiles, step, (load_ranks(0), state))[1]

    def find_threshold(self) -> tuple[Array, Array]:
        """Returns the rank above which all entries get in, and how many entries of that rank do."""
        size = self.end - self.start
        search = _Search(jnp.int32(2**31 - 1), jnp.int32(32), jnp.minimum(size, self.k), size)
        search = lax.while_loop(lambda s: (s.bits > 0) & (s.found > s.needed), self.narrow, search)
        below = search.highest - (jnp.int32(1) << jnp.minimum(search.bits, 31))
        threshold = jnp.where(search.found > search.needed, search.highest, below)
        threshold = jnp.where(size > self.k, jnp.maximum(threshold, HIDDEN), HIDDEN)
        return threshold, jnp.where((search.found > search.needed) & (threshold > HIDDEN), search.needed, 0)

    def narrow(self, search: _Search) -> _Search:
        """Counts the next `_RADIX_BITS` bits, and narrows the search to the bin that holds the threshold."""
        bins = self.shared.bins
        layout = row_major_layout(*_TILE_SHAPE, 16 // self.row.dtype.itemsize)
        shift = jnp.maximum(search.bits - _RADIX_BITS, 0)
        store(bins, plgpu.layout_cast(jnp.zeros(_TILE_SHAPE, jnp.int32), row_major_layout(*_TILE_SHAPE, 4)))

        def count(ranks: Array, *_: Any) -> None:
            # A rank above `highest` wraps round to a bin past the last.
            bin = _shift_right(search.highest - ranks, shift)
            in_doubt = (bin & -(jnp.int32(1) << (search.bits - shift))) == 0
            self.threads.count(bins, bin, layout, in_doubt)

        self.for_tiles(layout, count, None)
        self.threads.sync()
        counts = load(bins, BLOCKED)
        passed = self.prefix_sum(counts)[0] + counts < search.needed
        bin, better = (
            self.prefix_sum(x)[1] for x in (passed.astype(jnp.int32), jnp.where(passed, counts, 0))
        )
        in_bin = bins[div(bin, PER_THREAD), rem(bin, PER_THREAD)]
        return _Search(search.highest - (bin << shift), shift, search.needed - better, in_bin)

    def prefix_sum(self, x: Array) -> tuple[Array, Array]:
        return self.threads.prefix_sum(x, self.shared.sums)

    def select(self) -> None:
        """Fills the first copy with the winners, in index order."""
        kept = (self.shared.ranks.at[0], self.shared.indices.at[0])
        layout = row_major_layout(kept[0].shape[0], 128, 4)
        for ref, padding in zip(kept, (HIDDEN, -1), strict=True):
            store(ref, plgpu.layout_cast(jnp.full(ref.shape, padding, jnp.int32), layout))
        threshold, ties = self.find_threshold()

        def keep(ranks: Array, index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            placed, ties = state
            better, tied = ranks > threshold, ranks == threshold
            # One prefix sum counts both: the better in the low half of a word, and the tied in the high half.
            before, total = self.prefix_sum(better.astype(jnp.int32) | tied.astype(jnp.int32) << 16)
            ties_before = _shift_right(before, jnp.int32(16))
            slot = placed + (before & 0xFFFF) + jnp.minimum(ties_before, ties)
            for ref, values in zip(kept, (ranks, index), strict=True):
                self.threads.scatter(ref, slot, values, BLOCKED, better | (tied & (ties_before < ties)))
            taken = jnp.minimum(total >> 16, ties)
            return placed + (total & 0xFFFF) + taken, ties - taken

        self.for_tiles(BLOCKED, keep, (jnp.int32(0), ties))
        self.threads.sync()

    def for_kept(self, copy: Array | int, body: Callable[[Array, Array, Array, Any], None]) -> None:
        """Calls `body(slots, ranks, indices, layout)` on one copy, a tile at a time."""
        rows = min(self.shared.ranks.shape[1], PER_THREAD)
        layout = row_major_layout(rows, 128, 1)

        @pl.loop(0, self.shared.ranks.shape[1] // rows)
        def _(tile: Array) -> None:
            ranks, indices = (
                load(ref.at[copy, pl.ds(tile * rows, rows)], layout)
                for ref in (self.shared.ranks, self.shared.indices)
            )
            body(tile * rows * 128 + _positions((rows, 128), layout), ranks, indices, layout)

    def sort(self) -> int:
        """Puts the best first, and returns the copy that holds them."""
        levels = (self.k - 1).bit_length()

        @pl.loop(0, levels)
        def _(level: Array) -> None:
            copy = level & 1
            run = jnp.int32(1) << level

            def merge(slot: Array, ranks: Array, indices: Array, layout: RegisterLayout) -> None:
                # Each finds by bisection how many of the neighbouring run go before it. Ties go left.
                neighbour = (slot ^ run) & -run
                bound = ranks - (_shift_right(slot, level) & 1)

                def bisect(i: Array, at: Array) -> Array:
                    step = jnp.maximum(run >> (i + 1), 1)
                    probe = self.threads.gather(self.shared.ranks.at[copy], at + (step - 1), layout)
                    return jnp.where(probe > bound, at + step, at)

                place = (slot & ~run) + lax.fori_loop(0, level + 1, bisect, neighbour) - neighbour
                for ref, values in ((self.shared.ranks, ranks), (self.shared.indices, indices)):
                    self.threads.scatter(ref.at[1 - copy], place, values, layout)

            self.for_kept(copy, merge)
            self.threads.sync()

        return levels & 1
