"""Writes token rows into pages, in place.

A DMA moves whole tiles of 8 rows, so the rows are first lined up with the aligned windows that they land in.
One grid step owns up to 32 windows: it reads those that are only partly new, merges, and writes them all
back, with all the DMAs of each phase in flight together. Latency bounds decode, bandwidth prefill.

The page table follows PagedAttention (arXiv:2309.06180).
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.args.cache import PagedStoreArgs, PagedStoreSpec
from jaxops._core.config import config_for
from jaxops._core.fused_pool import FusedLayout
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.ragged import Writes, find_runs, starts_of
from jaxops._core.sizes import largest_divisor, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib import tiles
from jaxops.pallas_kernels.tpu.lib.launch import HBM, Ref, launch, pages_drawback, refusal

_MOST_WINDOWS = 1 << 15  # Per launch: their coordinates must fit in scalar memory, with room to spare.
_WIDEST = 1 << 16


@dataclasses.dataclass(frozen=True)
class Config:
    step_bytes: int = 2 << 20
    step_windows: int = 32
    window_rows: int = 256


class _Window(NamedTuple):
    stored: Ref
    start: Array
    """The window's new tokens are `[start, end)`."""
    end: Array
    exists: Array
    partial: Array


def support(spec: PagedStoreSpec, target: Target) -> Support:
    if isinstance(spec.layout, FusedLayout):
        return Support("the kernel does not write the servers' pool")
    if spec.layout.lanes > _WIDEST:
        return Support(
            f"rows of {spec.layout.lanes} elements do not fit in vector memory; the limit is {_WIDEST}"
        )
    return Support(refusal(target, spec.layout.dtype), pages_drawback(spec.layout))


def paged_cache_store(args: PagedStoreArgs, target: Target) -> Pool:
    rows, writes = args.rows_and_writes()
    stored = args.pool.converted(args.pool.layout.tiled_for_tpu())
    layout = stored.layout
    sequences = len(writes.starts)
    config = config_for(Config, target)
    row_bytes = layout.lanes * layout.dtype.itemsize
    mean_rows = len(rows) // sequences // layout.fold
    window = tiles.rows_within_a_page(
        layout, min(mean_rows // 2, config.window_rows, config.step_bytes // row_bytes)
    )
    heads = largest_divisor(args.pool.heads, config.step_bytes // (window * row_bytes))
    max_windows = min(len(rows), len(rows) // min(window * layout.fold, layout.page_size) + 2 * sequences)
    if layout.rows * layout.fold != layout.page_size:  # Each page then ends in a short window.
        max_windows = min(len(rows), max_windows + len(rows) // layout.page_size)
    step_windows = min(
        max(config.step_bytes // (heads * window * row_bytes), 1), config.step_windows, max_windows
    )
    places, source = _find_windows(stored, writes, window * layout.fold, round_up(max_windows, step_windows))
    new = layout.encode(rows).at[source].get(mode="clip").swapaxes(1, 2)
    new = new.reshape(len(places), args.pool.heads, window, layout.lanes)

    data = stored.data
    per_launch = _MOST_WINDOWS // step_windows * step_windows
    for first in range(0, len(places), per_launch):
        part = slice(first, first + per_launch)
        data = _write_windows(data, layout, new[part], places[part], args.layer, step_windows, heads, target)
    return stored.with_data(data).converted(args.pool.layout)


def _find_windows(pool: Pool, writes: Writes, tokens: int, size: int) -> tuple[Array, Array]:
    """Returns each window's `(page or -1, first row, start, end of its new tokens)`, and its source rows."""
    page_size = pool.layout.page_size
    per_page = pl.cdiv(page_size, tokens)

    def window_of(position: Array) -> Array:
        return position // page_size * per_page + position % page_size // tokens

    first = window_of(writes.steps)
    counts = jnp.where(writes.counts > 0, window_of(writes.steps + writes.counts - 1) - first + 1, 0)
    sequence, index, live = find_runs(starts_of(counts), counts, size)
    entry, part = jnp.divmod(jnp.where(live, first[sequence] + index, 0), per_page)
    page = writes.page_table[sequence, entry]
    page = jnp.where(live & (page >= 0) & (page < pool.pages), page, -1)
    start = writes.steps[sequence] - (entry * page_size + part * tokens)
    end = jnp.minimum(start + writes.counts[sequence], page_size - part * tokens)
    source = (writes.starts[sequence] - start)[:, None] + jnp.arange(tokens, dtype=jnp.int32)[None]
    return jnp.stack([page, part * tokens // pool.layout.fold, start, end], 1), jnp.maximum(source, 0)


def _write_windows(
    data: Array,
    layout: PageLayout,
    new: Array,
    places: Array,
    layer: Array,
    step_windows: int,
    heads: int,
    target: Target,
) -> Array:
    window = new.shape[2]
    # Sequences that share a page can write into one window. A step that holds such a pair goes one by one.
    ids = places[:, :2].reshape(-1, step_windows, 2)
    same = (
        (ids[:, :, None] == ids[:, None]).all(-1)
        & (ids[:, :, None, 0] >= 0)
        & ~jnp.eye(step_windows, dtype=bool)[None]
    )
    together = jnp.where(same.any((1, 2)), 1, step_windows).astype(jnp.int32)

    def body(
        places_ref: Ref,
        together_ref: Ref,
        layer_ref: Ref,
        new_ref: Ref,
        _aliased: Ref,
        pool_ref: Ref,
        old: Ref,
        dma: Ref,
    ) -> None:
        head_range = pl.ds(pl.program_id(0) * heads, heads)
        step = pl.program_id(1)

        def find(i: Array) -> _Window:
            page, row, start, end = (places_ref[(step * step_windows + i) * 4 + field] for field in range(4))
            rows = pl.ds(pl.multiple_of(row, 8), window)
            partial = (page >= 0) & ((start > 0) | (end < window * layout.fold))
            stored = pool_ref.at[layer_ref[0], jnp.maximum(page, 0), head_range, rows]
            return _Window(stored, start, end, page >= 0, partial)

        def read(i: Array) -> None:
            found = find(i)
            pl.when(found.partial)(pltpu.make_async_copy(found.stored, old.at[i], dma.at[i]).start)

        def merge(i: Array) -> None:
            found = find(i)
            pl.when(found.partial)(pltpu.make_async_copy(found.stored, old.at[i], dma.at[i]).wait)

            @pl.when(found.exists)
            def _() -> None:
                is_new = tiles.in_token_range(old.shape[1:], layout, found.start, found.end)
                old[i] = jnp.where(is_new, tiles.widen(new_ref[i]), tiles.widen(old[i])).astype(old.dtype)
                pltpu.make_async_copy(old.at[i], found.stored, dma.at[i]).start()

        def finish(i: Array) -> None:
            found = find(i)
            pl.when(found.exists)(pltpu.make_async_copy(old.at[i], found.stored, dma.at[i]).wait)

        count = together_ref[step]

        @pl.loop(0, jnp.where(count == 1, step_windows, 1))
        def _(first: Array) -> None:
            for phase in (read, merge, finish):
                pl.loop(first, first + count)(phase)

    block = (step_windows, heads, window, layout.lanes)
    return launch(
        body,
        name="paged_cache_store",
        target=target,
        out_shape=jax.ShapeDtypeStruct(data.shape, data.dtype),
        aliases={4: 0},
        num_scalar_prefetch=3,
        grid=(new.shape[1] // heads, len(new) // step_windows),
        in_specs=[pl.BlockSpec(block, lambda group, step, *_: (step, group, 0, 0)), HBM],
        out_specs=HBM,
        scratch_shapes=[pltpu.VMEM(block, data.dtype), pltpu.SemaphoreType.DMA((step_windows,))],
    )(places.reshape(-1), together, layer[None], new, data)
