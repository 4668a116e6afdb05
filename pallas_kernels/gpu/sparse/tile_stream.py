"""Streams tiles of queries past a tile of keys, or the reverse, and hands their products to a step.

A set is the one or two tiles that stay in shared memory, and share each streamed one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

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
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.operands import Operands, terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, div, rem, swizzled

TILE = 64
Step = Callable[[Any, Array, Ref, Any], Any]
"""A step maps what `load` gave, the products, the streamed tile and the state to the next state."""


def _operands(target: Target, q: Shaped, k: Shaped) -> tuple[Operands, int]:
    # A gradient can be too small for float16.
    operands = Operands.of(target, q.dtype, k.dtype, k.dtype, allow_float16=False)
    return operands, max(operands.q_terms, operands.kv_terms)


def _tiles_that_fit(target: Target, q: Shaped, k: Shaped) -> int:
    operands, terms = _operands(target, q, k)
    return operands.card.smem_bytes // (2 * terms * TILE * round_up(q.shape[-1], TILE))


def fits(target: Target, q: Shaped, k: Shaped, resident: int = 1) -> bool:
    """A portable kernel makes do with a ring of one tile, if only then one other tile fits beside it."""
    least_stages = 1 if resident == 1 and card_for(target).portable else 2
    return resident + least_stages <= _tiles_that_fit(target, q, k)


@dataclasses.dataclass(frozen=True)
class TileStream:
    """One block's view of the operands, with its resident tiles and a ring of one or two streamed ones."""

    operands: Operands
    q: Ref
    """The queries, `[terms, B, T, H, lanes]`."""
    k: Ref
    tile_ranges: Ref
    """The range of key tiles that each tile of queries sees, `[2, B, query tiles]`."""
    scale: Ref
    resident: list[Ref]
    ring: Ref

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
    def key_sets(self) -> int:
        return pl.cdiv(self.k.shape[2], TILE * len(self.resident))

    @property
    def head_sets(self) -> int:
        return self.heads // len(self.resident)

    def members(self, index: Array) -> list[Array]:
        """Returns the numbers of the tiles, or of the heads, in the `index`-th set."""
        return [index * len(self.resident) + i for i in range(len(self.resident))]

    def sees(self, sequence: Array, tile: Array, key_tiles: Array) -> Array:
        members = self.members(key_tiles)
        first, stop = (self.tile_ranges[i, sequence, tile] for i in range(2))
        return (members[-1] >= first) & (members[0] < stop)

    def over_keys(
        self, sequence: Array, heads: Array, tile: Array, step: Step, state: Any, load: Callable[[Array], Any]
    ) -> list[Any]:
        """Folds `step` over the keys that a tile of queries sees, for each head of the `heads`-th set.

        Queries are the rows.
        """
        bounds = [self.tile_ranges[i, sequence, tile] for i in range(2)]
        members = self.members(heads)
        resident = [(self.q, sequence, head, tile) for head in members]
        group = div(members[0], self.ratio)
        states = [state] * len(members)
        return self._fold(resident, lambda i: (self.k, sequence, group, i), bounds, load, step, states, True)

    def over_heads(
        self,
        sequence: Array,
        tile: Array,
        key_tiles: Array,
        load: Callable[[Array], Any],
        step: Step,
        states: list[Any],
        keys_first: bool = False,
    ) -> list[Any]:
        """Folds `step` over the heads, for each tile of the `key_tiles`-th set, if the queries see any.

        `keys_first` makes keys the rows.
        """
        count = self.sees(sequence, tile, key_tiles).astype(jnp.int32) * self.ratio

        def of_group(group: Array, states: list[Any]) -> list[Any]:
            resident = [(self.k, sequence, group, key_tile) for key_tile in self.members(key_tiles)]
            bounds = [group * self.ratio, group * self.ratio + count]
            return self._fold(
                resident, lambda i: (self.q, sequence, i, tile), bounds, load, step, states, keys_first
            )

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.k.shape[3]), of_group, states)

    def _fold(
        self,
        resident: list[tuple[Any, ...]],
        streamed: Callable[[Array], tuple[Any, ...]],
        bounds: list[Array],
        load: Callable[[Array], Any],
        step: Step,
        states: list[Any],
        resident_first: bool,
    ) -> list[Any]:
        first, stop = bounds
        stages = self.ring.shape[0]

        def fetch_next(i: Array) -> None:
            pl.when(i + 1 < stop)(lambda: self._fetch(streamed(i + 1), self.ring.at[rem(i + 1, stages)]))

        @pl.when(first < stop)
        def _() -> None:
            self.operands.threads.sync()  # Every warp is done with the buffers.
            for place, buffer in zip(resident, self.resident, strict=True):
                self._fetch(place, buffer)
            self._fetch(streamed(first), self.ring.at[rem(first, stages)])

        def body(i: Array, states: list[Any]) -> list[Any]:
            loaded = load(i)
            tile = self.ring.at[rem(i, stages)]
            self.operands.wait_for_fetches()
            if stages == 2:
                fetch_next(i)

            def advance(buffer: Ref, state: Any) -> Any:
                rows, columns = (buffer, tile) if resident_first else (tile, buffer)
                return step(
                    loaded,
                    self.operands.multiply(terms_of(rows), terms_of(columns, transposed=True)),
                    tile,
                    state,
                )

            states = list(map(advance, self.resident, states))
            if stages == 1:
                self.operands.threads.sync()
                fetch_next(i)
            return states

        return lax.fori_loop(first, stop, body, states)

    def _fetch(self, place: tuple[Any, ...], buffer: Ref) -> None:
        source, sequence, head, tile = place
        token = tile * TILE + plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)
        rows = jnp.where(token < source.shape[2], token, -1)
        for term in range(buffer.shape[0]):
            self.operands.threads.fetch_rows(source.at[term, sequence, :, head], rows, buffer.at[term])


def run_streams(
    name: str,
    kernel: Callable[..., None],
    pairs: Pairs,
    inputs: Sequence[Array],
    result: jax.ShapeDtypeStruct,
    blocks: int,
    resident: int,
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

    stages = min(_tiles_that_fit(target, pairs.q, pairs.k) - resident, 2)
    buffer, ring = (swizzled((*outer, terms, TILE, lanes), operands.dtype) for outer in ((), (stages,)))

    def body(tables: list[Ref], inputs: Sequence[Ref], result: Ref, resident: list[Ref], ring: Ref) -> None:
        q, k, ranges, scale = tables
        kernel(TileStream(operands, q, k, ranges, scale, resident, ring), *inputs, result)

    return launch(
        body,
        name=name,
        target=target,
        blocks=blocks,
        out_type=result,
        scratch_types=([buffer] * resident, ring),
        approx_math=terms == 1,
        auto_barriers=False,
    )([q, k, jnp.stack(tile_range(start, end, TILE)), pairs.scale[None]], inputs)
