"""The indexer's scores on a GPU, as int32 ranks.

One block owns a few queries and a range of key tiles. The queries stay in shared memory and the keys stream
through a ring. Keys are the products' rows and (query, head) pairs their columns, so the sum over heads stays
within a thread but for two shuffles. Prefill is bound by the tensor cores, and decode by reading the keys.
`hopper_scores` and `portable_scores` are the kernels.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.config import config_for
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.common import stored_keys
from jaxops.pallas_kernels.gpu.indexer import hopper_scores, key_stream, portable_scores
from jaxops.pallas_kernels.gpu.indexer.score_block import Inputs, ScoreBlock
from jaxops.pallas_kernels.gpu.indexer.score_tiling import BLOCK_KV, Config, ScoreTiling
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.pages import Paging
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, block_index, div

Scratch = TypeVar("Scratch")


def index_scores(args: IndexerArgs, tiling: ScoreTiling, target: Target) -> Array:
    """Returns `[B, >= T, >= capacity]` ranks, which are defined where a query sees a key.

    The pool must have the layout `tiling.k`.
    """
    grid = ScoreGrid(args, tiling, target)
    shape = (len(args.q), grid.padded_queries, grid.width)
    if tiling.ring:
        ranks = grid.run(
            "index_scores", portable_scores.run, key_stream.scratch(tiling), shape, tiling.block_q
        )
    else:
        ranks = grid.run(
            "index_scores", hopper_scores.run, hopper_scores.scratch(tiling), shape, tiling.block_q
        )
    return stored_keys.by_position(ranks, args)


@dataclasses.dataclass(frozen=True)
class ScoreGrid:
    """Shares the queries, and the tiles of keys that they see, among the blocks of a scoring kernel."""

    args: IndexerArgs
    tiling: ScoreTiling
    target: Target

    @property
    def padded_queries(self) -> int:
        return round_up(self.args.q.shape[1], self.tiling.block_q)

    @property
    def width(self) -> int:
        """The stored rows of a sequence, in whole tiles."""
        return round_up(self.args.page_table.shape[1] * self.tiling.k.rows, BLOCK_KV)

    def run(
        self,
        name: str,
        body: Callable[[ScoreBlock, Scratch], None],
        scratch: Scratch,
        shape: tuple[int, ...],
        fetched_queries: int,
        key_ranges: tuple[Array, Array] | None = None,
    ) -> Array:
        """Returns the int32 that the blocks write. A block's queries cost as much as `fetched_queries`."""
        args, tiling, config = self.args, self.tiling, config_for(Config, self.target)
        batch, heads = len(args.q), args.q.shape[2]
        paging = Paging(BLOCK_KV, tiling.k.rows, args.k.pages)
        query_tiles = self.padded_queries // tiling.block_q
        shortest = config.least_tiles + config.least_tiles_per_query * fetched_queries
        wanted = pl.cdiv(config.waves * tiling.operands.card.multiprocessors, batch * query_tiles)
        splits = max(min(wanted, self.width // BLOCK_KV // shortest), 1)

        def kernel(refs: Inputs, out: Ref, shared: Scratch) -> None:
            sequence, later, split = block_index(query_tiles, splits)
            query_tile = query_tiles - 1 - later  # The last queries see the most keys, so they start first.
            first, stop = (refs.tile_ranges[i, sequence, query_tile] for i in range(2))
            span = jnp.maximum(div(stop - first + splits - 1, splits), shortest)
            first_tile = first + split * span
            num_tiles = jnp.minimum(stop - first - split * span, span)
            query = query_tile * tiling.block_q + lax.axis_index("warpgroup") * tiling.warpgroup_queries
            block = ScoreBlock(
                tiling, heads, paging, refs, out.at[sequence], sequence, query, first_tile, num_tiles
            )
            pl.when(num_tiles > 0)(lambda: body(block, shared))

        inputs = self._inputs()._replace(key_ranges=key_ranges)
        return launch(
            kernel,
            name=name,
            target=self.target,
            blocks=batch * query_tiles * splits,
            out_type=jax.ShapeDtypeStruct(shape, jnp.int32),
            scratch_types=(scratch,),
            pools=() if args.k.own_pages else (inputs.k,),  # Unpaged keys can be cut anywhere.
            resident_blocks=tiling.resident_blocks,
            num_threads=tiling.warpgroups,
            thread_name="warpgroup",
            auto_barriers=False,
        )(inputs)

    def _inputs(self) -> Inputs:
        args, tiling = self.args, self.tiling
        batch, sizes = len(args.q), {1: self.padded_queries, 2: tiling.heads}
        q = pad_to(args.q, sizes | {3: tiling.k.lanes}).reshape(batch, -1, tiling.k.lanes)
        return Inputs(
            q=jnp.stack(tiling.operands.split_outside_kernel(q)),
            weights=None if args.selects_blocks else pad_to(args.head_weights, sizes).reshape(batch, -1),
            k=args.k.data.reshape(1, -1, tiling.k.lanes) if tiling.ring else args.k.data,
            k_scale=stored_keys.scales(args, self.width),
            page_table=args.page_table,
            layer=args.layer[None],
            tile_ranges=stored_keys.tile_ranges(args, tiling.block_q, BLOCK_KV),
        )
