"""The indexer's scores on a GPU, as int32 ranks.

One block owns a few queries and a range of key tiles. The queries stay in shared memory and the keys stream
through a ring. Keys are the products' rows and (query, head) pairs their columns, so the sum over heads stays
within a thread but for two shuffles. Prefill is bound by the tensor cores, and decode by reading the keys.
`hopper_scores` and `portable_scores` are the kernels.
"""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.config import config_for
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.common import stored_keys
from jaxops.pallas_kernels.gpu.indexer import hopper_scores, portable_scores
from jaxops.pallas_kernels.gpu.indexer.score_block import Inputs, ScoreBlock
from jaxops.pallas_kernels.gpu.indexer.score_tiling import BLOCK_KV, Config, ScoreTiling
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.pages import Paging
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, block_index, div

_Scratch = portable_scores.Scratch | hopper_scores.Scratch


def index_scores(args: IndexerArgs, tiling: ScoreTiling, target: Target) -> Array:
    """Returns `[B, >= T, >= capacity]` ranks, which are defined where a query sees a key.

    The pool must have the layout `tiling.k`.
    """
    batch, num_queries, num_heads, _ = args.q.shape
    paging = Paging(BLOCK_KV, tiling.k.rows, args.k.pages)
    operands = tiling.operands
    padded_queries = round_up(num_queries, tiling.block_q)
    width = round_up(args.page_table.shape[1] * tiling.k.rows, BLOCK_KV)
    q = pad_to(args.q, {1: padded_queries, 2: tiling.heads, 3: tiling.k.lanes}).reshape(
        batch, -1, tiling.k.lanes
    )
    inputs = Inputs(
        jnp.stack(operands.split_outside_kernel(q)),
        pad_to(args.weights.astype(jnp.float32), {1: padded_queries, 2: tiling.heads}).reshape(batch, -1),
        args.k.data.reshape(1, -1, tiling.k.lanes) if tiling.ring else args.k.data,
        stored_keys.scales(args, width),
        args.page_table,
        args.layer[None],
        stored_keys.tile_ranges(args, tiling.block_q, BLOCK_KV),
    )
    config = config_for(Config, target)
    units = batch * padded_queries // tiling.block_q
    shortest = config.least_tiles + config.least_tiles_per_query * tiling.block_q
    splits = max(
        min(pl.cdiv(config.waves * operands.card.multiprocessors, units), width // BLOCK_KV // shortest), 1
    )

    def kernel(refs: Inputs, ranks_ref: Ref, shared: _Scratch) -> None:
        sequence, later, split = block_index(units // batch, splits)
        query_tile = units // batch - 1 - later  # The last queries see the most keys, so they start first.
        first, stop = (refs.tile_ranges[i, sequence, query_tile] for i in range(2))
        span = jnp.maximum(div(stop - first + splits - 1, splits), shortest)
        first_tile = first + split * span
        num_tiles = jnp.minimum(stop - first - split * span, span)
        query = query_tile * tiling.block_q + lax.axis_index("warpgroup") * tiling.warpgroup_queries
        out = ranks_ref.at[sequence, pl.ds(query, tiling.warpgroup_queries)]
        block = ScoreBlock(tiling, num_heads, paging, refs, out, sequence, query, first_tile, num_tiles)

        @pl.when(num_tiles > 0)
        def _() -> None:
            if tiling.ring:
                portable_scores.run(block, cast(portable_scores.Scratch, shared))
            else:
                hopper_scores.run(block, cast(hopper_scores.Scratch, shared))

    ranks = launch(
        kernel,
        name="index_scores",
        target=target,
        blocks=units * splits,
        out_type=jax.ShapeDtypeStruct((batch, padded_queries, width), jnp.int32),
        scratch_types=(portable_scores.scratch(tiling) if tiling.ring else hopper_scores.scratch(tiling),),
        pools=() if args.k.own_pages else (inputs.k,),  # Unpaged keys can be cut anywhere.
        resident_blocks=tiling.resident_blocks,
        num_threads=tiling.warpgroups,
        thread_name="warpgroup",
        auto_barriers=False,
    )(inputs)
    return stored_keys.by_position(ranks, args)
