"""Streams tiles of queries past a tile of keys, or the reverse, and hands their products to a step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._indexer_problem import tile_range
from jaxops._sizes import ceil_div, pad_to, round_up
from jaxops._target import Target
from jaxops._warmup import Pairs
from jaxops.pallas_kernels.gpu._compat import launch, threads_for
from jaxops.pallas_kernels.gpu._operands import Operands, multiply, terms_of
from jaxops.pallas_kernels.gpu._tiles import PER_ROW, SMEM_BYTES, Ref, div, rem, swizzled

TILE = 64
Step = Callable[[Any, Array, Ref, Any], Any]
"""From what `load` gave, the products, the streamed tile and the state, to the next state."""


def _operands(q: Any, k: Any) -> tuple[Operands, int]:
    # A gradient can be too small for float16.
    operands = Operands.of(q.dtype, k.dtype, k.dtype, allow_float16=False)
    return operands, max(operands.q_terms, operands.kv_terms)


def fits(q: Any, k: Any) -> bool:
    return 3 * 2 * _operands(q, k)[1] * TILE * round_up(q.shape[-1], TILE) <= SMEM_BYTES


@dataclasses.dataclass(frozen=True)
class Stream:
    operands: Operands
    threads: Any
    q: Ref
    """`[terms, B, T, H, lanes]`."""
    k: Ref
    tile_ranges: Ref
    """`[2, B, query tiles]`: the tiles of keys that each sees."""
    scale: Ref
    resident: Ref
    ring: Ref

    @property
    def heads(self) -> int:
        return self.q.shape[3]

    @property
    def ratio(self) -> int:
        return self.heads // self.k.shape[3]

    @property
    def query_tiles(self) -> int:
        return ceil_div(self.q.shape[2], TILE)

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.k.shape[2], TILE)

    def sees(self, sequence: Array, tile: Array, key_tile: Array) -> Array:
        return (key_tile >= self.tile_ranges[0, sequence, tile]) & (
            key_tile < self.tile_ranges[1, sequence, tile]
        )

    def over_keys(
        self,
        sequence: Array,
        head: Array,
        tile: Array,
        step: Step,
        state: Any,
        load: Callable[[Array], Any] = lambda i: i,
    ) -> Any:
        """Folds `step` over the keys that a tile of one head's queries sees. Queries are the rows."""
        bounds, group = [self.tile_ranges[i, sequence, tile] for i in range(2)], div(head, self.ratio)
        resident = (self.q, sequence, head, tile)
        return self._fold(resident, lambda i: (self.k, sequence, group, i), bounds, load, step, state, True)

    def over_heads(
        self,
        sequence: Array,
        tile: Array,
        key_tile: Array,
        load: Callable[[Array], Any],
        step: Step,
        state: Any,
        keys_first: bool = False,
    ) -> Any:
        """Folds `step` over the heads, if the queries see the keys. `keys_first` makes keys the rows."""
        count = self.sees(sequence, tile, key_tile).astype(jnp.int32) * self.ratio

        def of_group(group: Array, state: Any) -> Any:
            resident, bounds = (
                (self.k, sequence, group, key_tile),
                [group * self.ratio, group * self.ratio + count],
            )
            return self._fold(
                resident, lambda i: (self.q, sequence, i, tile), bounds, load, step, state, keys_first
            )

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.k.shape[3]), of_group, state)

    def _fold(
        self,
        resident: tuple[Any, ...],
        streamed: Callable[[Array], tuple[Any, ...]],
        bounds: list[Array],
        load: Callable[[Array], Any],
        step: Step,
        state: Any,
        resident_first: bool,
    ) -> Any:
        first, stop = bounds

        @pl.when(first < stop)
        def _() -> None:
            self.threads.sync()  # Every warp is done with the buffers.
            self._fetch(resident, self.resident)
            self._fetch(streamed(first), self.ring.at[rem(first, 2)])

        def body(i: Array, state: Any) -> Any:
            loaded, tile = load(i), self.ring.at[rem(i, 2)]
            self.threads.wait_for_fetches()
            pl.when(i + 1 < stop)(lambda: self._fetch(streamed(i + 1), self.ring.at[rem(i + 1, 2)]))
            rows, columns = (self.resident, tile) if resident_first else (tile, self.resident)
            return step(loaded, multiply(terms_of(rows), terms_of(columns, transposed=True)), tile, state)

        return lax.fori_loop(first, stop, body, state)

    def _fetch(self, place: tuple[Any, ...], buffer: Ref) -> None:
        source, sequence, head, tile = place
        token = tile * TILE + plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)
        rows = jnp.where(token < source.shape[2], token, -1)
        for term in range(buffer.shape[0]):
            self.threads.fetch_rows(source.at[term, sequence, :, head], rows, buffer.at[term])


def run_streams(
    name: str,
    kernel: Callable[..., None],
    pairs: Pairs,
    inputs: Sequence[Array],
    result: Any,
    blocks: int,
    target: Target,
) -> Array:
    """Runs `kernel(stream, *inputs, result)` in each block."""
    (operands, terms), lanes = _operands(pairs.q, pairs.k), round_up(pairs.q.shape[3], TILE)
    q, k = (
        jnp.stack(operands.split_outside_kernel(pad_to(x, {3: lanes}), terms)) for x in (pairs.q, pairs.k)
    )
    start, end = (
        pad_to(x, {1: round_up(x.shape[1], TILE)}).reshape(len(x), -1, TILE) for x in (pairs.start, pairs.end)
    )

    def body(tables: list[Ref], inputs: Sequence[Ref], result: Ref, resident: Ref, ring: Ref) -> None:
        q, k, ranges, scale = tables
        kernel(Stream(operands, threads_for(target), q, k, ranges, scale, resident, ring), *inputs, result)

    return launch(
        body,
        name=name,
        target=target,
        blocks=blocks,
        out_type=result,
        scratch_types=[swizzled((*stages, terms, TILE, lanes), operands.dtype) for stages in ((), (2,))],
        approx_math=terms == 1,
        auto_barriers=False,
    )([q, k, jnp.stack(tile_range(start, end, TILE)), pairs.scale[None]], inputs)
