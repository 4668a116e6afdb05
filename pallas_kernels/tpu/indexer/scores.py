"""The indexer's scores for TPU, as int32 ranks.

One grid step owns a tile of one sequence's queries, and loops over the blocks of keys that they see. While
one block is multiplied, the next is fetched and the last one's ranks are written. Rows are (query, head)
pairs, so one query fills the sublanes too. Prefill is bound by the matrix unit, and decode by reading the
keys.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.config import config_for
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES, PageLayout
from jaxops._core.ranks import HIDDEN, rank
from jaxops._core.sizes import ceil_pow2, floor_pow2, pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.common import stored_keys
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.tpu.lib.launch import HBM, Ref, launch
from jaxops.pallas_kernels.tpu.lib.tiles import div, rem


@dataclasses.dataclass(frozen=True)
class Config:
    block_q: int = 32
    block_rows: int = 2048
    """The most rows in one tile, counted as queries times heads."""
    block_kv: int = 4096
    block_products: int = 1 << 20
    block_elements: int = 1 << 19
    """The elements in a block of keys. That is 1 MiB in bfloat16, enough to amortise a loop trip."""
    chunk_queries: int = 4096


def readable(layout: PageLayout) -> PageLayout:
    """Returns a layout whose pages are a whole number of blocks, or whose blocks are whole pages."""
    layout = layout.tiled_for_tpu()
    if layout.rows % 512 == 0 or layout.rows == ceil_pow2(layout.rows):
        return layout
    rows = round_up(layout.page_size, 512) if layout.page_size > 512 else max(ceil_pow2(layout.page_size), 8)
    return layout.padded(rows, layout.lanes)


@dataclasses.dataclass(frozen=True)
class ScoreTiling:
    """The tile sizes of the scoring kernel, and the page layout that it reads."""

    k: PageLayout
    heads: int
    """The number of heads, padded to whole sublanes."""
    block_q: int
    block_kv: int

    @classmethod
    def choose(cls, q: Shaped, k: PageLayout, target: Target, capacity: int = 1 << 30) -> "ScoreTiling":
        config = config_for(Config, target)
        k = readable(k)
        heads = round_up(q.shape[2], TPU_SUBLANES)
        block_q = min(floor_pow2(min(config.block_rows // heads, config.block_q)), ceil_pow2(q.shape[1]))
        max_block_kv = min(
            config.block_products // (block_q * heads), config.block_elements // k.lanes, config.block_kv
        )
        return cls(k, heads, block_q, max(min(floor_pow2(max_block_kv), ceil_pow2(capacity)), TPU_LANES))

    @property
    def piece(self) -> int:
        """The number of stored rows that one DMA copies."""
        return math.gcd(self.block_kv // self.k.fold, self.k.rows)

    @property
    def pieces(self) -> int:
        return self.block_kv // self.k.fold // self.piece


class Refs(NamedTuple):
    tile_ranges: Ref
    layer: Ref
    table: Ref
    q: Ref
    per_row: Ref
    """Numbers for each row of `q`, `[n, rows]`: its head's weight, or for blocks its start and its end."""
    k: Ref
    per_key: Ref
    """Each key's scale, and whether it is on a page, as `[B, 2, keys]`."""
    ranks: Ref
    k_buffer: Ref
    per_key_buffer: Ref
    ranks_buffer: Ref
    row_weights: Ref
    unfolded: Ref
    dma: Ref


def stored_width(args: IndexerArgs, tiling: ScoreTiling) -> int:
    """Returns the tokens that a sequence's pages have room for, in whole blocks of keys."""
    return round_up(args.page_table.shape[1] * tiling.k.rows * tiling.k.fold, tiling.block_kv)


def index_scores(args: IndexerArgs, tiling: ScoreTiling, target: Target) -> Array:
    """Returns `[B, >= T, >= capacity]` ranks, which are defined where a query sees a key.

    The pool must have the layout `tiling.k`.
    """
    batch, num_queries, num_heads, _ = args.q.shape
    padded_queries = round_up(num_queries, tiling.block_q)
    num_rows = tiling.block_q * tiling.heads
    width = stored_width(args, tiling)
    weights = pad_to(args.head_weights, {1: padded_queries, 2: tiling.heads}).reshape(batch, -1, 1, num_rows)
    weights = pad_to(weights, {3: round_up(num_rows, TPU_LANES)})

    def kernel(refs: Refs) -> None:
        def prepare() -> None:
            refs.row_weights[...] = jnp.broadcast_to(refs.per_row[...], refs.row_weights.shape[::-1]).T

        def rank_block(block: Array, slot: Array) -> Array:
            scores = _score_block(refs, tiling, num_heads, slot)
            per_key = refs.per_key_buffer[slot]
            return jnp.where(per_key[1:] > 0, rank(scores * per_key[:1]), HIDDEN)

        stream_keys(refs, tiling, rank_block, lambda block: (slice(None), keys_of(tiling, block)), prepare)

    ranks = run_on_tiles(
        kernel,
        "index_scores",
        args,
        tiling,
        target,
        weights,
        ranks_of_tile=(tiling.block_q, width),
        ranks_of_block=(tiling.block_q, tiling.block_kv),
    )
    return stored_keys.by_position(ranks.reshape(batch, padded_queries, width), args)


def run_on_tiles(
    kernel: Callable[[Refs], None],
    name: str,
    args: IndexerArgs,
    tiling: ScoreTiling,
    target: Target,
    per_row: Array,
    ranks_of_tile: tuple[int, ...],
    ranks_of_block: tuple[int, int],
) -> Array:
    """Runs `kernel` once for each tile of queries. Returns `[B, tiles, *ranks_of_tile]`."""
    k = tiling.k
    batch, num_q_tiles = per_row.shape[:2]
    width = stored_width(args, tiling)
    sizes = {1: num_q_tiles * tiling.block_q, 2: tiling.heads, 3: k.lanes}
    q = pad_to(jnp.tile(args.q, k.fold), sizes).reshape(batch, num_q_tiles, -1, k.lanes)
    exists = (args.page_table >= 0) & (args.page_table < args.k.pages)
    table = jnp.where(exists, args.page_table, 0)[:, None]
    exists = pad_to(jnp.repeat(exists.astype(jnp.float32), k.rows * k.fold, 1), {1: width})
    scale = stored_keys.scales(args, width)
    per_key = jnp.stack([exists if scale is None else scale, exists], 1)

    def of_tile(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, *x.shape[2:]), lambda sequence, tile, *_: (sequence, tile, 0, 0))

    return launch(
        lambda *refs: kernel(Refs(*refs)),
        name=name,
        target=target,
        out_shape=jax.ShapeDtypeStruct((batch, num_q_tiles, *ranks_of_tile), jnp.int32),
        num_scalar_prefetch=2,
        grid=(batch, num_q_tiles),
        parallel_axes=2,
        in_specs=[
            pl.BlockSpec(
                (None, *table.shape[1:]), lambda sequence, *_: (sequence, 0, 0), memory_space=pltpu.SMEM
            ),
            *(of_tile(q), of_tile(per_row), HBM, HBM),
        ],
        out_specs=HBM,
        scratch_shapes=[
            pltpu.VMEM((2, tiling.pieces, tiling.piece, k.lanes), k.dtype),
            pltpu.VMEM((2, 2, tiling.block_kv), jnp.float32),
            pltpu.VMEM((2, *ranks_of_block), jnp.int32),
            None if args.selects_blocks else pltpu.VMEM((per_row.shape[3], TPU_LANES), jnp.float32),
            pltpu.VMEM((tiling.block_kv, k.lanes), jnp.float32) if k.fold > 1 else None,
            pltpu.SemaphoreType.DMA((2, 2)),
        ],
    )(
        stored_keys.tile_ranges(args, tiling.block_q, tiling.block_kv).reshape(-1),
        *(args.layer[None], table, q, per_row, args.k.data, per_key),
    )


def keys_of(tiling: ScoreTiling, block: Array) -> pl.Slice:
    return pl.ds(pl.multiple_of(block * tiling.block_kv, tiling.block_kv), tiling.block_kv)


def stream_keys(
    refs: Refs,
    tiling: ScoreTiling,
    rank_block: Callable[[Array, Array], Array],
    place_of: Callable[[Array], tuple[object, ...]],
    prepare: Callable[[], None] = lambda: None,
) -> None:
    """Writes `rank_block(block, its buffer)` at `place_of(block)`. `prepare` runs beside the first fetch."""
    sequence, tile = pl.program_id(0), pl.program_id(1)
    step, steps = sequence * pl.num_programs(1) + tile, pl.num_programs(0) * pl.num_programs(1)
    first, stop = refs.tile_ranges[step], refs.tile_ranges[steps + step]

    def fetch(block: Array) -> None:
        slot = block & 1
        per_page = tiling.k.rows // tiling.piece
        pltpu.async_copy(
            refs.per_key.at[sequence, :, keys_of(tiling, block)],
            refs.per_key_buffer.at[slot],
            refs.dma.at[0, slot],
        )

        @pl.loop(0, tiling.pieces, unroll=min(tiling.pieces, 8))
        def _(i: Array) -> None:
            piece = block * tiling.pieces + i
            page = refs.table[0, jnp.minimum(div(piece, per_page), refs.table.shape[1] - 1)]
            rows = pl.ds(pl.multiple_of(rem(piece, per_page) * tiling.piece, tiling.piece), tiling.piece)
            pltpu.async_copy(
                refs.k.at[refs.layer[0], page, 0, rows], refs.k_buffer.at[slot, i], refs.dma.at[0, slot]
            )

    def write(block: Array) -> Any:
        source = refs.ranks_buffer.at[block & 1]
        done = refs.dma.at[1, block & 1]
        return pltpu.make_async_copy(source, refs.ranks.at[sequence, tile, *place_of(block)], done)

    pl.when(first < stop)(lambda: fetch(first))
    prepare()

    @pl.loop(first, stop)
    def _(block: Array) -> None:
        slot = block & 1
        pl.when(block + 1 < stop)(lambda: fetch(block + 1))
        # A wait needs only the size of what it waits for.
        for buffer in (refs.k_buffer, refs.per_key_buffer):
            pltpu.make_async_copy(buffer.at[slot], buffer.at[slot], refs.dma.at[0, slot]).wait()
        pl.when(block >= first + 2)(lambda: write(block - 2).wait())
        refs.ranks_buffer[slot] = rank_block(block, slot)
        write(block).start()

    pl.loop(jnp.maximum(stop - 2, first), stop)(lambda block: write(block).wait())


def multiply(refs: Refs, tiling: ScoreTiling, slot: Array, keys_first: bool = False) -> Array:
    """Returns the products of the tile's rows with a block of keys, `[rows, keys]` or `[keys, rows]`."""
    narrow = jnp.float32 not in (refs.q.dtype, tiling.k.dtype)
    dtype, precision = (jnp.bfloat16, lax.Precision.DEFAULT) if narrow else (jnp.float32, None)
    k = refs.k_buffer[slot].astype(jnp.float32 if tiling.k.fold > 1 else dtype).reshape(-1, tiling.k.lanes)
    if tiling.k.fold > 1:  # Each token gets a row to itself, in which it keeps its lanes.
        phase_of_lane = div(lax.broadcasted_iota(jnp.int32, k.shape, 1), tiling.k.head_dim)
        for phase in range(tiling.k.fold):
            refs.unfolded[pl.ds(phase, len(k), stride=tiling.k.fold), :] = jnp.where(
                phase_of_lane == phase, k, 0.0
            )
        k = refs.unfolded[...].astype(dtype)
    q = refs.q[...].astype(dtype)
    left, right = (k, q) if keys_first else (q, k)
    return lax.dot_general(
        left, right, (((1,), (1,)), ((), ())), precision, preferred_element_type=jnp.float32
    )


def _score_block(refs: Refs, tiling: ScoreTiling, heads: int, slot: Array) -> Array:
    products = multiply(refs, tiling, slot)
    weights = jnp.concatenate([refs.row_weights[: len(products)]] * (tiling.block_kv // TPU_LANES), 1)
    terms = (jnp.maximum(products, 0.0) * weights).reshape(tiling.block_q, tiling.heads, tiling.block_kv)
    if heads < tiling.heads:  # A head of padding gives NaN for an infinite key.
        terms = jnp.where(lax.broadcasted_iota(jnp.int32, terms.shape, 1) < heads, terms, 0.0)
    return terms.sum(1)
