"""Binds `native/selection.h`: the lightning indexer for few queries, the indexer of blocks, and `top_k`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import listed_ranks
from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.args.top_k import Selection, TopKArgs, TopKSpec
from jaxops._core.block_ranks import select_blocks
from jaxops._core.listed_ranks import Ranker
from jaxops._core.pool import Pool, as_pool
from jaxops._core.sizes import ceil_div
from jaxops._core.target import Support, Target
from jaxops._cpu import library

_MOST_ROWS = 64
_LEAST_WIDTH = 512
_MOST_RANKS = 1 << 19  # They stay in the cache until they are selected from.


def indexer_support(spec: IndexerSpec, target: Target) -> Support:
    rows = spec.q.shape[1] * spec.q.shape[2]
    drawback = f"{rows} query rows share each key, so the matmul bounds the call"
    is_slower = rows > _MOST_ROWS and not spec.listed and not target.batch_invariant
    return Support(library.unreadable(spec.k), drawback if is_slower else None)


def any_rows_support(spec: IndexerSpec, target: Target) -> Support:
    return Support(library.unreadable(spec.k))


def top_k_support(spec: TopKSpec, target: Target) -> Support:
    return Support(
        drawback=f"XLA is as fast on rows of under {_LEAST_WIDTH}" if spec.width < _LEAST_WIDTH else None
    )


def paged_lightning_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    if args.candidates is not None:
        return listed_ranks.select_keys(args, _ranker(target), functools.partial(_select, args.selection))
    scores, indices = _index(args, _results(*args.start.shape, args.selection.k), target)
    return scores, indices


def block_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    blocks = ceil_div(args.capacity, args.block_size)

    def rank_blocks(part: IndexerArgs) -> Array:
        return _index(part, _only_ranks(part, blocks), target, block_size=part.block_size)[1]

    select = functools.partial(_select, args.selection)
    most_rows = min(_MOST_RANKS // blocks, _MOST_RANKS // args.q.shape[3])
    return select_blocks(args, args.block_size, rank_blocks, select, most_rows, multiple=_MOST_ROWS)


def best_keys(args: IndexerArgs, target: Target) -> Array:
    return listed_ranks.best_keys(args, _ranker(target))


def _ranker(target: Target) -> Ranker:
    def rank_slots(part: IndexerArgs) -> Array:
        positions = listed_ranks.positions_of(part)
        return _index(part, _only_ranks(part, positions.shape[2]), target, positions)[1]

    return Ranker(rank_slots, _MOST_RANKS)


def _index(
    args: IndexerArgs,
    results: list[jax.ShapeDtypeStruct],
    target: Target,
    listed: Array | None = None,
    block_size: int = 0,
) -> list[Array]:
    """With `listed` positions or a `block_size`, the second result is their ranks."""
    weights = jnp.zeros(0, jnp.float32) if args.selects_blocks else args.head_weights
    scales = _float32_scales(args)
    return library.call(
        "jaxops_indexer",
        results,
        *(
            args.q.astype(jnp.float32),
            weights,
            args.k.data,
            args.layer,
            args.page_table,
            args.start,
            args.end,
        ),
        *(jnp.zeros(0, jnp.int32) if listed is None else listed, scales.data),
        layout=library.describe(args.k),
        scale_layout=library.describe(scales),
        block_size=np.int64(block_size),
        sorted=args.selection.sorted,
        batch_invariant=target.batch_invariant,
        most_lanes=library.most_lanes(target),
    )


def _only_ranks(args: IndexerArgs, width: int) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct((0,), jnp.float32),
        jax.ShapeDtypeStruct((*args.start.shape, width), jnp.int32),
    ]


def _select(selection: Selection, x: Array, ranges: Array) -> tuple[Array, Array]:
    """`x` is ranks, or float32 if `ranges` is empty."""
    values, indices = library.call(
        "jaxops_top_k", _results(len(x), selection.k), x, ranges, sorted=selection.sorted
    )
    return values, indices


def _float32_scales(args: IndexerArgs) -> Pool:
    """A pool, which is empty for no scales. Of another type, only this layer is converted."""
    if args.k_scale is None:
        return as_pool(jnp.zeros((0,) * 5, jnp.float32))
    pool = args.k_scale if isinstance(args.k_scale, Pool) else as_pool(args.k_scale[:, :, None, :, None])
    return pool if pool.dtype == jnp.float32 else as_pool(pool.read_layer(args.layer).astype(jnp.float32))


def top_k(args: TopKArgs, target: Target) -> tuple[Array, Array]:
    _, indices = _select(args.selection, args.x.astype(jnp.float32), jnp.zeros(0, jnp.int32))
    # The kernel's own values have lost the signs of zeros.
    return jnp.where(indices >= 0, jnp.take_along_axis(args.x, indices, -1), -jnp.inf), indices


def _results(*shape: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.float32, jnp.int32)]
