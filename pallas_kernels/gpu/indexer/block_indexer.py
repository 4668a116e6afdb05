"""The indexer of blocks for any GPU from Ampere on: the best rank of each unit of keys, and then top-k.

One block owns up to 256 heads of queries and a range of key tiles, which it fetches with `cp.async`. As in
attention, the heads are the products' rows, so the maximum over keys stays within a thread but for two
shuffles. Only a tile that some head does not see whole is masked. Prefill is bound by the tensor cores, and
decode by reading the keys: a tile of 16 KiB leaves 4 bytes for each head.

The indexer is MiniMax-M3's.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.block_ranks import select_blocks
from jaxops._core.config import config_for
from jaxops._core.pool import PageLayout, copy_drawback
from jaxops._core.ranks import HIDDEN, rank
from jaxops._core.sizes import ceil_div, pad_to
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common import stored_keys
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.gpu.indexer import key_stream
from jaxops.pallas_kernels.gpu.indexer.score_block import ScoreBlock
from jaxops.pallas_kernels.gpu.indexer.score_tiling import BLOCK_KV, Config, ScoreTiling, readable
from jaxops.pallas_kernels.gpu.indexer.scores import ScoreGrid
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.launch import load
from jaxops.pallas_kernels.gpu.lib.operands import Operands, Tile, terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    broadcast_along,
    div,
    move_support,
)
from jaxops.pallas_kernels.gpu.top_k import top_k

_BAND = 64  # The rows of one product.
_CHUNK_RANKS = 1 << 25  # 128 MiB.


def support(spec: IndexerSpec, target: Target) -> Support:
    if refusal := move_support(target, spec.q.dtype).refusal or move_support(target, spec.k.dtype).refusal:
        return Support(refusal)
    if _tiling(spec.q, spec.k, target) is None:
        return Support(card_for(target).no_room(f"{spec.q.dtype} heads of size {spec.k.head_dim}"))
    if spec.pool_pages * readable(spec.k).rows >= 1 << 31:
        return Support("there are too many keys, counting each layer's, for 32-bit row numbers")
    blocks = ceil_div(spec.max_pages * spec.k.page_size, spec.block_size)
    return Support(top_k.selection_refusal(target, blocks, spec.selection))


def paged_support(spec: IndexerSpec, target: Target) -> Support:
    return Support(support(spec, target).refusal, copy_drawback(spec.k, readable(spec.k)))


def _tiling(q: Shaped, k: PageLayout, target: Target) -> ScoreTiling | None:
    """Hopper takes four bands, or L2 could not feed it."""
    operands = Operands.of(target, q.dtype, k.dtype, k.dtype)
    most = 2 if operands.card.portable else 4
    bands = min(ceil_div(max(q.shape[1] * q.shape[2], 1), _BAND), most)
    return ScoreTiling.with_ring(operands, readable(k), 1, range(bands * _BAND, 0, -_BAND), target)


def block_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    args = args.replace(k=args.k.converted(readable(args.k.layout)))
    unit = stored_keys.unit_of(args, BLOCK_KV)
    tiling = _tiling(args.q, args.k.layout, target)
    assert tiling is not None
    return select_blocks(
        args,
        unit,
        functools.partial(_rank_units, tiling, unit, target),
        functools.partial(top_k.select, selection=args.selection, target=target),
        min(_CHUNK_RANKS * unit // args.capacity, config_for(Config, target).chunk_queries * args.q.shape[2]),
        tiling.block_q,
    )


def _rank_units(tiling: ScoreTiling, unit: int, target: Target, args: IndexerArgs) -> Array:
    grid = ScoreGrid(args, tiling, target)
    batch, rows = args.start.shape
    ranges = pad_to(jnp.stack(stored_keys.stored_ranges(args)), {2: grid.padded_queries})
    start, end = ranges.reshape(2, batch, -1, tiling.block_q)
    common = jnp.stack([start.max(2), jnp.where(end > start, end, grid.width).min(2)])
    # A unit's ranks lie side by side, so that a warp writes whole sectors.
    ranks = grid.run(
        "block_scores",
        functools.partial(_score, unit),
        key_stream.scratch(tiling),
        (batch, grid.width // unit, rows),
        fetched_queries=4 * tiling.block_q // _BAND,
        key_ranges=(ranges, common),
    )
    return stored_keys.by_position(ranks.swapaxes(1, 2), args, unit)


def _score(unit: int, block: ScoreBlock, shared: key_stream.Scratch) -> None:
    tiling, operands = block.tiling, block.tiling.operands
    assert block.refs.key_ranges is not None
    ranges, common = block.refs.key_ranges
    ring = key_stream.start(tiling, shared, block.queries, block.refs.k, block.pool_rows, block.num_tiles)
    common_start, common_end = (common[i, block.sequence, div(block.query, tiling.block_q)] for i in range(2))
    row = plgpu.broadcasted_iota(jnp.int32, (_BAND,), 0, layout=PER_ROW)

    @pl.loop(0, block.num_tiles)
    def _(step: Array) -> None:
        first_key = (block.first_tile + step) * BLOCK_KV
        present = block.look_up(step).present
        scale = block.load_scale(step, PER_COLUMN)
        keys = terms_of(ring.take(step, 0), transposed=True)

        def score_band(is_masked: bool, index: Array) -> None:
            first_row = index * _BAND
            band = [Tile(shared.q.at[term, pl.ds(first_row, _BAND)]) for term in range(operands.q_terms)]
            products = operands.multiply(band, keys)
            if scale is not None:
                products *= broadcast_along(scale, products.shape, 1)
            own = block.query + first_row
            if is_masked:
                key = plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=MATRIX)
                bounds = (load(ranges.at[i, block.sequence, pl.ds(own, _BAND)], PER_ROW) for i in range(2))
                start, end = (broadcast_along(x - first_key, products.shape, 0) for x in bounds)
                is_seen = (key >= start) & (key < end) & block.paging.is_present(present, key)
                best = _unit_maxima(jnp.where(is_seen, rank(products), HIDDEN), unit, HIDDEN)
            else:
                best = list(map(rank, _unit_maxima(products, unit, -jnp.inf)))
            rows = jnp.where(own + row < block.out.shape[1], own + row, -1)
            for place, ranks in enumerate(best):
                operands.threads.store_rows(block.out.at[div(first_key, unit) + place], rows, ranks, PER_ROW)

        def score_bands(is_masked: bool) -> None:
            # Unrolled, the bands' descriptors take so many registers that ptxas serialises wgmma.
            pl.loop(0, tiling.block_q // _BAND)(functools.partial(score_band, is_masked))

        is_whole = (first_key >= common_start) & (first_key + BLOCK_KV <= common_end)
        is_whole &= block.paging.is_whole(present)
        lax.cond(is_whole, lambda: score_bands(False), lambda: score_bands(True))

    ring.end()


def _unit_maxima(x: Array, unit: int, least: float) -> list[Array]:
    """Returns the maximum of each `unit` columns. A slice of registers has a multiple of 8."""
    maxima = []
    for first in range(0, BLOCK_KV, unit):
        part = x[:, first // 8 * 8 : first // 8 * 8 + max(unit, 8)]
        if unit < 8:
            column = plgpu.broadcasted_iota(jnp.int32, part.shape, 1, layout=MATRIX) - first % 8
            part = jnp.where((column >= 0) & (column < unit), part, least)
        maxima.append(part.max(axis=1))
    return maxima
