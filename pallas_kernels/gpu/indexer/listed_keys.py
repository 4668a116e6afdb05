"""The indexer's scores of listed keys, for any GPU from Ampere on.

One block owns one query and some tiles of its slots, and gathers each tile's keys with `cp.async`. No key is
shared between queries, so reading them bounds it: from memory in decode, and from L2 in prefill.

It is the second stage of the lightning indexer, and finds the keys that get a block's gradient.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxops._core import listed_ranks
from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.config import config_for
from jaxops._core.listed_ranks import Places, Ranker
from jaxops._core.pool import PageLayout
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.gpu.indexer import key_stream
from jaxops.pallas_kernels.gpu.indexer.score_block import sum_heads, weighted
from jaxops.pallas_kernels.gpu.indexer.score_tiling import BLOCK_KV, Config, ScoreTiling
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.launch import launch, load, store
from jaxops.pallas_kernels.gpu.lib.operands import Operands, terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import PER_COLUMN, PER_ROW, Ref, block_index, move_support

_CHUNK_SLOTS = 1 << 24  # Their rows, scores and ranks take 192 MiB.


def readable(layout: PageLayout) -> PageLayout:
    """Returns a layout whose rows are whole copies of 16 bytes. A page may have any size."""
    return layout.padded(layout.rows if layout.fold == 1 else layout.page_size, round_up(layout.head_dim, 16))


def support(spec: IndexerSpec, target: Target) -> Support:
    if refusal := move_support(target, spec.q.dtype).refusal or move_support(target, spec.k.dtype).refusal:
        return Support(refusal)
    if _tiling(spec.q, spec.k, target) is None:
        heads = f"{spec.q.shape[2]} {spec.q.dtype} heads of size {spec.k.head_dim}"
        return Support(card_for(target).no_room(heads))
    if spec.pool_pages * readable(spec.k).rows >= 1 << 31:
        return Support("there are too many keys, counting each layer's, for 32-bit row numbers")
    return Support()


def best_keys(args: IndexerArgs, target: Target) -> Array:
    return listed_ranks.best_keys(args.replace(k=args.k.converted(readable(args.k.layout))), ranker(target))


def ranker(target: Target) -> Ranker:
    """It takes a pool that is `readable`."""
    return Ranker(functools.partial(_rank_slots, target=target), _CHUNK_SLOTS)


def _tiling(q: Shaped, k: PageLayout, target: Target) -> ScoreTiling | None:
    operands = Operands.of(target, q.dtype, k.dtype, k.dtype)
    return ScoreTiling.with_ring(operands, readable(k), round_up(q.shape[2], 8), [1], target)


class _Inputs(NamedTuple):
    q: Ref
    """`[terms, queries, heads, lanes]`."""
    weights: Ref | None
    k: Ref
    """The pool as a table of rows, `[1, rows, lanes]`."""
    rows: Ref
    """Each slot's row of `k`, or -1: `[queries, slots]`."""


def _rank_slots(args: IndexerArgs, target: Target) -> Array:
    tiling = _tiling(args.q, args.k.layout, target)
    assert tiling is not None
    places = Places.of(args)
    queries, slots, heads = args.start.size, places.page.shape[2], args.q.shape[2]
    rows = (args.layer * args.k.pages + places.page) * tiling.k.rows + places.offset
    rows = jnp.where(places.page >= 0, rows, -1).reshape(queries, slots)
    q = pad_to(args.q, {2: tiling.heads, 3: tiling.k.lanes}).reshape(queries, tiling.heads, -1)
    inputs = _Inputs(
        q=jnp.stack(tiling.operands.split_outside_kernel(q)),
        weights=None
        if args.selects_blocks
        else pad_to(args.head_weights, {2: tiling.heads}).reshape(queries, -1),
        k=args.k.data.reshape(1, -1, tiling.k.lanes),
        rows=pad_to(rows, {1: round_up(slots, BLOCK_KV)}, -1),
    )
    config, tiles = config_for(Config, target), pl.cdiv(slots, BLOCK_KV)
    wanted = pl.cdiv(config.waves * tiling.operands.card.multiprocessors, queries)
    span = min(max(pl.cdiv(tiles, wanted), config.least_tiles), tiles)
    splits = pl.cdiv(tiles, span)

    def kernel(refs: _Inputs, scores: Ref, shared: key_stream.Scratch) -> None:
        query, split = block_index(splits)
        first_tile = split * span
        num_tiles = jnp.minimum(tiles - first_tile, span)

        def own(ref: Ref, step: Array) -> Ref:
            return ref.at[query, pl.ds((first_tile + step) * BLOCK_KV, BLOCK_KV)]

        ring = key_stream.start(
            tiling,
            shared,
            refs.q.at[:, query],
            refs.k,
            lambda step: load(own(refs.rows, step), PER_ROW),
            num_tiles,
        )
        weights = None if refs.weights is None else load(refs.weights.at[query], PER_COLUMN)

        @pl.loop(0, num_tiles)
        def _(step: Array) -> None:
            keys = terms_of(ring.take(step, 0))
            products = tiling.operands.multiply(keys, terms_of(shared.q, transposed=True))
            (sums,) = sum_heads(
                products if weights is None else weighted(products, weights), tiling.heads, heads
            )
            store(own(scores, step), sums)

        ring.end()

    scores = launch(
        kernel,
        name="listed_scores",
        target=target,
        blocks=queries * splits,
        out_type=jax.ShapeDtypeStruct(inputs.rows.shape, jnp.float32),
        scratch_types=(key_stream.scratch(tiling),),
        pools=() if args.k.own_pages else (inputs.k,),
        resident_blocks=tiling.resident_blocks,
        auto_barriers=False,
    )(inputs)
    return places.ranks(args, scores[:, :slots].reshape(places.page.shape))
