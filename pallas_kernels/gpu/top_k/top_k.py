"""Exact top-k for A100 and later GPUs.

One block owns one row. When rows are too few to fill the GPU, a block has up to four warpgroups, and a long
row is cut into parts, whose winners, in index order, are the row of a further launch. A block reads its
entries twice, as a rule, and keeps a histogram and the candidates in shared memory. With many rows the
integer units bound it, and with few, latency.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxops._core.args.top_k import Selection, TopKArgs, TopKSpec
from jaxops._core.config import config_for, setting
from jaxops._core.ranks import HIDDEN, unrank
from jaxops._core.sizes import floor_pow2, pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.lib.card import card_for, card_refusal
from jaxops.pallas_kernels.gpu.lib.launch import launch, row_major_layout, threads_for
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, block_index, div
from jaxops.pallas_kernels.gpu.top_k.entries import Entries
from jaxops.pallas_kernels.gpu.top_k.merge_sort import MergeSort, Runs
from jaxops.pallas_kernels.gpu.top_k.selection import SelectionScratch, Selector
from jaxops.pallas_kernels.gpu.top_k.team import PER_THREAD, TILE, Team

_MOST_KEPT = 8192
_LONGEST_ROW = 1 << 30
_TILES_OF_A_LAUNCH = 4  # A guess at what a further launch costs, as tiles that a block reads meanwhile.


@dataclasses.dataclass(frozen=True)
class Config:
    waves: int = setting(4, (1, 2, 4, 8))
    """Few rows are shared out until there are this many warpgroups for each SM."""
    warpgroups: int = setting(4, (1, 2, 4))
    """The most that one block takes."""


def selection_refusal(target: Target, width: int, selection: Selection) -> str | None:
    if min(selection.k, width) > _MOST_KEPT:
        return f"{selection.k} selected entries do not fit in shared memory; the limit is {_MOST_KEPT}"
    if width > _LONGEST_ROW:
        return f"a row of {width} entries is too long for 32-bit positions; the limit is {_LONGEST_ROW}"
    card = card_for(target)
    # On every card, what fits with one warpgroup fits with four.
    if SelectionScratch.scratch(min(selection.k, width), selection.sorted).smem_bytes > card.smem_bytes:
        return card.no_room(f"{selection.k} entries that are to be sorted")
    return card_refusal(target)


def support(spec: TopKSpec, target: Target) -> Support:
    short = f"a row of {spec.width} entries would be padded to {TILE}" if spec.width <= TILE // 2 else None
    return Support(selection_refusal(target, spec.width, spec.selection), short)


def top_k(args: TopKArgs, target: Target) -> tuple[Array, Array]:
    return select(args.x, None, args.selection, target)


class _Inputs(NamedTuple):
    rows: Ref
    ranges: Ref | None
    """Each row's start and end, `[2, rows]`, or None for whole rows."""
    origins: Ref | None
    """Each entry's place in the first launch's row, `[rows, N]`, or None in that launch."""
    values: Ref | None
    """The first launch's rows, if they are floats and this launch is the last."""


class _Grid(NamedTuple):
    """How one launch shares out each row."""

    parts: int
    team: Team

    @classmethod
    def of(cls, shape: tuple[int, ...], k: int, target: Target) -> "_Grid":
        rows, width = shape
        config = config_for(Config, target)
        wanted = max(card_for(target).multiprocessors * config.waves // rows, 1)
        warpgroups = floor_pow2(min(config.warpgroups, wanted, max(width // TILE, 1)))
        team = Team(threads_for(target), warpgroups)
        # A part is a tile at least, and leaves a quarter of its entries at most to the next launch.
        parts = max(min(wanted // warpgroups, width // max(team.tile_size, 4 * k)), 1)
        pays = width - width // parts >= _TILES_OF_A_LAUNCH * team.tile_size
        return cls(parts if pays else 1, team)


def select(x: Array, ranges: Array | None, selection: Selection, target: Target) -> tuple[Array, Array]:
    """Returns the best of each row of `x` within `ranges`, `[2, rows]`. int32 ranks give float32 values."""
    k = min(selection.k, x.shape[1])
    source = None if x.dtype == jnp.int32 else x
    inputs = _Inputs(x, ranges, None, None)
    while (grid := _Grid.of(inputs.rows.shape, k, target)).parts > 1:
        ranks, origins = _run(inputs, grid, Selection(k, sorted=False), jnp.int32, target)
        inputs = _Inputs(ranks, None, origins, None)
    dtype = jnp.float32 if source is None else source.dtype
    values, indices = _run(
        inputs._replace(values=source), grid, Selection(k, selection.sorted), dtype, target
    )
    return pad_to(values, {1: selection.k}, -jnp.inf), pad_to(indices, {1: selection.k}, -1)


def _run(
    inputs: _Inputs, grid: _Grid, selection: Selection, dtype: DTypeLike, target: Target
) -> tuple[Array, Array]:
    num_rows, width = inputs.rows.shape
    k = selection.k
    parts, team = grid
    threads, tile_size = team.threads, team.tile_size
    written = min(pl.cdiv(k, team.size), PER_THREAD)  # The results that a thread writes at a time.
    layout = row_major_layout(1, 128, 1)

    def kernel(refs: _Inputs, values_ref: Ref, indices_ref: Ref, shared: SelectionScratch) -> None:
        row, part = block_index(parts)
        start, end = (0, width) if refs.ranges is None else (refs.ranges[0, row], refs.ranges[1, row])
        span = div(end - start + parts * tile_size - 1, parts * tile_size) * tile_size
        start, end = (jnp.minimum(start + i * span, end) for i in (part, part + 1))
        count = Selector(team, shared, k).select(Entries(refs.rows.at[row], start, end))
        first = 0
        if selection.sorted:
            first = MergeSort(team, shared.ranks, shared.indices, Runs.of(k, team.size)).sort(count)

        @pl.loop(0, pl.cdiv(k, written * team.size))
        def write(tile: Array) -> None:
            slot = tile * written * team.size + team.positions((written * team.warpgroups, 128), layout)
            filled = slot < count

            def read(ref: Ref, at: Array) -> Array:
                return threads.gather(ref, at, layout, filled)

            indices = read(shared.indices, first + slot)
            if refs.origins is not None:
                indices = read(refs.origins.at[row], indices)
            if refs.values is not None:  # Ranks forget the sign of a zero and the bits of a NaN.
                values = read(refs.values.at[row], indices)
            else:
                values = read(shared.ranks, first + slot)
                values = values if dtype == jnp.int32 else unrank(values)
            nothing = HIDDEN if dtype == jnp.int32 else -jnp.inf
            for ref, results, padding in ((values_ref, values, nothing), (indices_ref, indices, -1)):
                threads.scatter(
                    ref.at[row, part], slot, jnp.where(filled, results, padding), layout, slot < k
                )

    tiled = pad_to(inputs.rows[...], {1: max(round_up(width, PER_THREAD), TILE)}).reshape(
        num_rows, -1, PER_THREAD
    )
    results = launch(
        kernel,
        name="top_k",
        target=target,
        blocks=num_rows * parts,
        out_type=tuple(jax.ShapeDtypeStruct((num_rows, parts, k), t) for t in (dtype, jnp.int32)),
        scratch_types=(SelectionScratch.scratch(*selection, team.size),),
        num_threads=team.programs,
        thread_name="warpgroup",
    )(inputs._replace(rows=tiled))
    return results[0].reshape(num_rows, -1), results[1].reshape(num_rows, -1)
