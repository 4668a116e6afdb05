"""The indexer of blocks for TPU: the best rank of each unit of keys, and then the top-k kernel.

The keys stream as in `scores`. Here they are the products' rows, and the heads of queries their lanes, so the
maximum over a unit is one between whole registers. Prefill is bound by the vector unit, which masks and ranks
each product, and decode by reading the keys.

The indexer is MiniMax-M3's.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.block_ranks import select_blocks
from jaxops._core.config import config_for
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES
from jaxops._core.ranks import HIDDEN, rank
from jaxops._core.sizes import ceil_div, ceil_pow2, floor_pow2, pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common import stored_keys
from jaxops.pallas_kernels.tpu.indexer import scores
from jaxops.pallas_kernels.tpu.indexer.lightning_indexer import streaming_refusal
from jaxops.pallas_kernels.tpu.indexer.scores import Config, Refs, ScoreTiling, readable
from jaxops.pallas_kernels.tpu.top_k import top_k

_CHUNK_RANKS = 1 << 25  # 128 MiB.


def support(spec: IndexerSpec, target: Target) -> Support:
    blocks = ceil_div(spec.max_pages * spec.k.page_size, spec.block_size)
    untried = "the kernel has not been through the TPU compiler; name implementation='tpu' to run it"
    return Support(streaming_refusal(spec, target, blocks), untried)


def block_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    config, k = config_for(Config, target), readable(args.k.layout)
    args = args.replace(k=args.k.converted(k))
    most_keys = floor_pow2(min(config.block_elements // k.lanes, config.block_kv))
    tiling = ScoreTiling(k, 1, TPU_LANES, max(min(most_keys, ceil_pow2(args.capacity)), TPU_LANES))
    unit = stored_keys.unit_of(args, tiling.block_kv)
    unit = unit if unit >= TPU_SUBLANES else 1
    # Each sequence's rows are padded to whole lanes.
    rows = args.q.shape[1] * args.q.shape[2]
    most_rows = _CHUNK_RANKS * unit // args.capacity * min(rows, TPU_LANES) // TPU_LANES
    return select_blocks(
        args,
        unit,
        functools.partial(_rank_units, tiling, unit, target),
        functools.partial(top_k.select, selection=args.selection, target=target),
        min(most_rows, config.chunk_queries * args.q.shape[2]),
        TPU_LANES,
    )


def _rank_units(tiling: ScoreTiling, unit: int, target: Target, args: IndexerArgs) -> Array:
    batch, rows = args.start.shape
    ranges = pad_to(jnp.stack(stored_keys.stored_ranges(args), 1), {2: round_up(rows, TPU_LANES)})
    ranges = ranges.reshape(batch, 2, -1, TPU_LANES).swapaxes(1, 2)
    of_block = (tiling.block_kv // unit, TPU_LANES)

    def kernel(refs: Refs) -> None:
        def rank_block(block: Array, slot: Array) -> Array:
            products = scores.multiply(refs, tiling, slot, keys_first=True)
            per_key = refs.per_key_buffer[slot]
            scale, exists = (jnp.broadcast_to(per_key[i : i + 1], products.shape[::-1]).T for i in range(2))
            key = block * tiling.block_kv + lax.broadcasted_iota(jnp.int32, products.shape, 0)
            bounds = refs.per_row[...]
            is_seen = (key >= bounds[:1]) & (key < bounds[1:]) & (exists > 0)
            ranks = jnp.where(is_seen, rank(products * scale), HIDDEN)
            return ranks if unit == 1 else ranks.reshape(-1, unit, TPU_LANES).max(1)

        scores.stream_keys(refs, tiling, rank_block, lambda block: (block,))

    of_tile = (scores.stored_width(args, tiling) // tiling.block_kv, *of_block)
    ranks = scores.run_on_tiles(kernel, "block_scores", args, tiling, target, ranges, of_tile, of_block)
    by_row = lax.collapse(lax.collapse(ranks, 2, 4).swapaxes(2, 3), 1, 3)
    return stored_keys.by_position(by_row[:, :rows], args, unit)
