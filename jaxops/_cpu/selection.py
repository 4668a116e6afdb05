"""Binds `native/selection.h`: `paged_lightning_indexer` for few queries, and `top_k`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.args.top_k import TopKArgs, TopKSpec
from jaxops._core.pool import Pool, as_pool
from jaxops._core.target import Support, Target
from jaxops._cpu import library

_MOST_ROWS = 64
_LEAST_WIDTH = 512


def indexer_support(spec: IndexerSpec, target: Target) -> Support:
    rows = spec.q.shape[1] * spec.q.shape[2]
    drawback = f"{rows} query rows share each key, so the matmul bounds the call"
    return Support(library.unreadable(spec.k), drawback if rows > _MOST_ROWS else None)


def top_k_support(spec: TopKSpec, target: Target) -> Support:
    return Support(
        drawback=f"XLA is as fast on rows of under {_LEAST_WIDTH}" if spec.width < _LEAST_WIDTH else None
    )


def paged_lightning_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    k_scale = _float32_scales(args)
    scores, indices = library.call(
        "jaxops_indexer",
        _results(*args.start.shape, args.selection.k),
        *(args.q.astype(jnp.float32), args.weights.astype(jnp.float32), args.k.data, args.layer),
        *(args.page_table, args.start, args.end, k_scale),
        layout=library.describe(args.k.layout),
        sorted=args.selection.sorted,
        most_lanes=library.most_lanes(target),
    )
    return scores, indices


def _float32_scales(args: IndexerArgs) -> Array:
    """A pool's data, which is empty for no scales. Of another type, only this layer is converted."""
    if args.k_scale is None:
        return jnp.zeros((0,) * 5, jnp.float32)
    pool = args.k_scale if isinstance(args.k_scale, Pool) else as_pool(args.k_scale[:, :, None, :, None])
    return pool.data if pool.dtype == jnp.float32 else pool.read_layer(args.layer).astype(jnp.float32)[None]


def top_k(args: TopKArgs, target: Target) -> tuple[Array, Array]:
    results = _results(len(args.x), args.selection.k)
    _, indices = library.call(
        "jaxops_top_k", results, args.x.astype(jnp.float32), sorted=args.selection.sorted
    )
    # The kernel's own values have lost the signs of zeros.
    return jnp.where(indices >= 0, jnp.take_along_axis(args.x, indices, -1), -jnp.inf), indices


def _results(*shape: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.float32, jnp.int32)]
