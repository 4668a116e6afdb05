"""Streams tiles of queries past a tile of keys, or the reverse, and hands their products to a step.

A tile has 64 queries of one head, or 64 or 128 keys. A set is the one or two heads whose queries stay in
shared memory together, and share each streamed tile of keys. A block is one or two warpgroups. Each has a
set, or a tile of keys, of its own, and they share the streamed tiles, which the first one fetches.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.args.indexer import tile_range
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Target
from jaxops._core.warmup import Pairs
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.copy_pipeline import CopyRing
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.operands import Operands, terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Index, Ref, barriers, div, rem, swizzled

TILE = 64
State = TypeVar("State")
Step = Callable[[Array, Array, Ref, State], State]
"""A step maps what `load` gave, the products, the streamed tile and the state to the next state."""


class _Place(NamedTuple):
    """One tile of one head of the queries or of the keys."""

    source: Ref
    sequence: Array
    head: Array
    tile: Array


def _operands(target: Target, q: Shaped, k: Shaped) -> tuple[Operands, int]:
    # A gradient can be too small for float16.
    operands = Operands.of(target, q.dtype, k.dtype, k.dtype, allow_float16=False)
    return operands, max(operands.q_terms, operands.kv_terms)


def _tiles_that_fit(target: Target, q: Shaped, k: Shaped) -> int:
    operands, terms = _operands(target, q, k)
    return operands.card.smem_bytes // (2 * terms * TILE * round_up(q.shape[-1], TILE))


class StreamShape(NamedTuple):
    keys: int
    """The keys in a tile."""
    heads: int = 0
    """The heads in a set, past which keys stream. With 0 the keys stay, and the heads stream."""
    warpgroups: int = 1
    rereads: bool = False
    """Whether a step reads the streamed tile after the products."""

    @property
    def block_heads(self) -> int:
        return self.heads * self.warpgroups

    @property
    def block_keys(self) -> int:
        """The keys that a block works on at once."""
        return self.keys if self.heads else self.keys * self.warpgroups

    @property
    def heights(self) -> tuple[list[int], int]:
        """The rows of each of a warpgroup's resident tiles, and of a streamed one."""
        return ([TILE] * self.heads, self.keys) if self.heads else ([self.keys], TILE)

    def stages(self, target: Target, q: Shaped, k: Shaped) -> int:
        """Returns how many streamed tiles the ring holds: two, unless fewer fit."""
        resident, streamed = self.heights
        return min((_tiles_that_fit(target, q, k) * TILE - self.warpgroups * sum(resident)) // streamed, 2)


def fits(target: Target, q: Shaped, k: Shaped) -> bool:
    """A portable kernel makes do with a ring of one tile."""
    return StreamShape(TILE).stages(target, q, k) >= (1 if card_for(target).portable else 2)


@dataclasses.dataclass(frozen=True)
class TileStream:
    """One warpgroup's view of the operands, its resident tiles, and the ring of one or two streamed ones."""

    operands: Operands
    shape: StreamShape
    q: Ref
    """The queries, `[terms, B, T, H, lanes]`."""
    k: Ref
    tile_ranges: Ref
    """The range of blocks of keys that each tile of queries sees, `[2, B, query tiles]`."""
    scale: Ref
    resident: list[Ref]
    ring: Ref
    meeting: Ref
    warpgroup: Index

    @property
    def heads(self) -> int:
        return self.q.shape[3]

    @property
    def ratio(self) -> int:
        return self.heads // self.k.shape[3]

    @property
    def query_tiles(self) -> int:
        return pl.cdiv(self.q.shape[2], TILE)

    @property
    def key_blocks(self) -> int:
        return pl.cdiv(self.k.shape[2], self.shape.block_keys)

    @property
    def head_blocks(self) -> int:
        return self.heads // self.shape.block_heads

    def own(self, block: Array) -> Array:
        """Returns this warpgroup's set in a block of heads, or its tile in a block of keys."""
        return block * self.shape.warpgroups + self.warpgroup

    def members(self, head_block: Array) -> list[Array]:
        return [self.own(head_block) * self.shape.heads + i for i in range(self.shape.heads)]

    def sees(self, sequence: Array, tile: Array, key_block: Array) -> Array:
        first, stop = (self.tile_ranges[i, sequence, tile] for i in range(2))
        return (key_block >= first) & (key_block < stop)

    def over_keys(
        self,
        sequence: Array,
        heads: Array,
        tile: Array,
        step: Step[State],
        state: State,
        load: Callable[[Array], Array],
    ) -> list[State]:
        """Folds `step` over the keys that a tile of queries sees, for each of `members(heads)`.

        Queries are the rows.
        """
        bounds = [self.tile_ranges[i, sequence, tile] for i in range(2)]
        members = self.members(heads)
        resident = [_Place(self.q, sequence, head, tile) for head in members]
        group = div(members[0], self.ratio)
        states = [state] * len(members)
        return self._fold(
            resident, lambda i: _Place(self.k, sequence, group, i), bounds, load, step, states, True
        )

    def over_heads(
        self,
        sequence: Array,
        tile: Array,
        key_block: Array,
        load: Callable[[Array], Array],
        step: Step[State],
        state: State,
        keys_first: bool = False,
    ) -> State:
        """Folds `step` over the heads, if the queries see this block. `keys_first` makes keys the rows."""
        count = self.sees(sequence, tile, key_block).astype(jnp.int32) * self.ratio

        def of_group(group: Array, state: State) -> State:
            resident = [_Place(self.k, sequence, group, self.own(key_block))]
            bounds = [group * self.ratio, group * self.ratio + count]
            return self._fold(
                resident, lambda i: _Place(self.q, sequence, i, tile), bounds, load, step, [state], keys_first
            )[0]

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.k.shape[3]), of_group, state)

    def _fold(
        self,
        resident: list[_Place],
        streamed: Callable[[Array], _Place],
        bounds: list[Array],
        load: Callable[[Array], Array],
        step: Step[State],
        states: list[State],
        resident_first: bool,
    ) -> list[State]:
        first, stop = bounds
        stages = self.ring.shape[0]

        def fetch(i: Array) -> None:
            pl.when(i < stop)(lambda: self._fetch(streamed(i), self.ring.at[rem(i, stages)]))

        def show_to_both() -> None:
            self.operands.commit()
            self._meet()

        def land_resident() -> None:
            copies.end()
            show_to_both()

        copies = CopyRing(self.operands, stages, show_to_both)

        @pl.when(first < stop)
        def _() -> None:
            self.operands.threads.sync()  # Every warp is done with the buffers.
            self._meet()
            for place, buffer in zip(resident, self.resident, strict=True):
                self._fetch(place, buffer)
            self._only_in(0, lambda: copies.start(lambda step: fetch(first + step)))
            self._only_in(1, land_resident)

        def body(i: Array, states: list[State]) -> list[State]:
            loaded = load(i)
            tile = self.ring.at[rem(i, stages)]
            self._only_in(0, lambda: copies.advance(lambda: fetch(i + copies.ahead)))

            def release() -> None:
                """The second warpgroup meets the first as soon as it is done with the tile.

                Then its exponentials run under the other's products.
                """
                self._only_in(1, lambda: pl.when(i + 1 < stop)(self._meet))

            def advance(buffer: Ref, state: State) -> State:
                rows, columns = (buffer, tile) if resident_first else (tile, buffer)
                z = self.operands.multiply(terms_of(rows), terms_of(columns, transposed=True))
                if buffer is self.resident[-1] and not self.shape.rereads:
                    release()
                return step(loaded, z, tile, state)

            states = list(map(advance, self.resident, states))
            if self.shape.rereads:
                release()
            return states

        return lax.fori_loop(first, stop, body, states)

    def _only_in(self, warpgroup: int, run: Callable[[], None]) -> None:
        if warpgroup < self.shape.warpgroups:
            pl.when(self.warpgroup == warpgroup)(run)

    def _meet(self) -> None:
        if self.shape.warpgroups == 2:
            plgpu.barrier_arrive(self.meeting)
            plgpu.barrier_wait(self.meeting)

    def _fetch(self, place: _Place, buffer: Ref) -> None:
        source, sequence, head, tile = place
        height = buffer.shape[1]
        for first in range(0, height, TILE):
            token = tile * height + first + plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)
            rows = jnp.where(token < source.shape[2], token, -1)
            for term in range(buffer.shape[0]):
                band = buffer.at[term, first : first + TILE]
                self.operands.threads.fetch_rows(source.at[term, sequence, :, head], rows, band)


def run_streams(
    name: str,
    kernel: Callable[..., None],
    pairs: Pairs,
    inputs: Sequence[Array],
    result: jax.ShapeDtypeStruct,
    blocks: int,
    shape: StreamShape,
    target: Target,
) -> Array:
    """Runs `kernel(stream, *inputs, result)` in each block."""
    operands, terms = _operands(target, pairs.q, pairs.k)
    lanes = round_up(pairs.q.shape[3], TILE)
    q, k = (
        jnp.stack(operands.split_outside_kernel(pad_to(x, {3: lanes}), terms)) for x in (pairs.q, pairs.k)
    )
    start, end = (
        pad_to(x, {1: round_up(x.shape[1], TILE)}).reshape(len(x), -1, TILE) for x in (pairs.start, pairs.end)
    )

    resident, streamed = shape.heights
    buffers = [swizzled((shape.warpgroups, terms, rows, lanes), operands.dtype) for rows in resident]
    ring = swizzled((shape.stages(target, pairs.q, pairs.k), terms, streamed, lanes), operands.dtype)

    def body(
        tables: list[Ref], inputs: Sequence[Ref], result: Ref, resident: list[Ref], ring: Ref, meeting: Ref
    ) -> None:
        q, k, ranges, scale = tables
        index = lax.axis_index("warpgroup") if shape.warpgroups == 2 else 0
        own = [x.at[index] for x in resident]
        kernel(TileStream(operands, shape, q, k, ranges, scale, own, ring, meeting, index), *inputs, result)

    return launch(
        body,
        name=name,
        target=target,
        blocks=blocks,
        out_type=result,
        scratch_types=(buffers, ring, barriers(arrivals=2) if shape.warpgroups == 2 else None),
        num_threads=shape.warpgroups,
        thread_name="warpgroup",
        approx_math=terms == 1,
        auto_barriers=False,
    )([q, k, jnp.stack(tile_range(start, end, shape.block_keys)), pairs.scale[None]], inputs)
