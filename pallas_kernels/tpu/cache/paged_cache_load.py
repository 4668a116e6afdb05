"""Gathers pages into a contiguous array.

One grid step owns about 1 MiB of one sequence: up to 16 pieces of pages, each fetched by the pipeline under
its own page id while the step before is scaled, masked and turned into the result's layout. Each byte is read
once and written once, so memory bandwidth bounds it. Folded or padded pages leave the kernel as they are
stored, because XLA gives a narrow result a layout of its own in any case.

The page table follows PagedAttention (arXiv:2309.06180).
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxops._core.args.cache import PagedLoadArgs, PagedLoadSpec
from jaxops._core.config import config_for, setting
from jaxops._core.pool import TPU_LANES, Pool
from jaxops._core.scaling import cast
from jaxops._core.sizes import largest_divisor
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref, launch, pages_drawback, refusal
from jaxops.pallas_kernels.tpu.lib.tiles import div, in_token_range, rem, rows_within_a_page, widen

_MOST_ENTRIES = 1 << 17  # The page table's entries in one launch, which take half of scalar memory.


@dataclasses.dataclass(frozen=True)
class Config:
    elements: int = setting(1 << 19, (1 << 18, 1 << 19, 1 << 20))


def support(spec: PagedLoadSpec, target: Target) -> Support:
    if spec.max_len > _MOST_ENTRIES * spec.layout.page_size:
        return Support(
            f"one sequence has more than {_MOST_ENTRIES} pages, whose ids must fit in scalar memory"
        )
    return Support(
        refusal(target, spec.layout.dtype, spec.dtype),
        pages_drawback(spec.layout),
    )


def paged_cache_load(args: PagedLoadArgs, target: Target) -> Array:
    pool = args.pool.converted(args.pool.layout.tiled_for_tpu())
    page = pool.layout
    entries = pl.cdiv(args.max_len, pool.layout.page_size)
    elements = config_for(Config, target).elements
    piece = rows_within_a_page(page, elements // (min(pool.heads, 8) * page.lanes))
    heads = largest_divisor(pool.heads, max(elements // (piece * page.lanes), 8))
    pieces = int(np.clip(elements // (heads * piece * page.lanes), 1, 16))
    direct = (page.rows, page.lanes) == (page.page_size, page.head_dim) and {
        "BSGD": heads == pool.heads or heads % 8 == 0,
        "BGSD": True,
        "BGDS": pieces * piece % TPU_LANES == 0,
    }[args.layout]
    num_rows, order = (args.max_len, args.layout) if direct else (entries * page.rows, "BGSD")

    gather = functools.partial(
        _gather, pool, args.layer, args.scale, (heads, pieces, piece), num_rows, order, args.dtype, target
    )
    table = args.page_table[:, :entries]
    per_launch = _MOST_ENTRIES // entries
    parts = [
        gather(table[b : b + per_launch], args.lengths[b : b + per_launch])
        for b in range(0, len(table), per_launch)
    ]
    out = jnp.concatenate(parts)
    if direct:
        return out
    out = lax.collapse(page.decode_pages(out.reshape(*out.shape[:2], entries, page.rows, page.lanes)), 2, 4)
    return out[:, :, : args.max_len].transpose(["BGSD".index(axis) for axis in args.layout])


def _gather(
    pool: Pool,
    layer: Array,
    scale: Array | None,
    blocking: tuple[int, int, int],
    num_rows: int,
    order: str,
    dtype: DTypeLike,
    target: Target,
    page_table: Array,
    lengths: Array,
) -> Array:
    page = pool.layout
    heads, pieces, piece = blocking
    entries = page_table.shape[1]

    def find(sequence: Array, index: Array, table_ref: Ref, lengths_ref: Ref) -> tuple[Array, Array, Array]:
        """Returns a page that is safe to read, the piece's place in it, and its number of live tokens."""
        entry, part = div(index, page.rows // piece), rem(index, page.rows // piece)
        page_id = table_ref[sequence * entries + jnp.minimum(entry, entries - 1)]
        live = lengths_ref[sequence] - entry * page.page_size - part * piece * page.fold
        live = jnp.where((page_id >= 0) & (page_id < pool.pages), live, 0)
        # Dead pieces all name one block, which the pipeline then fetches only once.
        return jnp.where(live > 0, page_id, 0), jnp.where(live > 0, part, 0), live

    def source(i: int, sequence: Array, group: Array, step: Array, *scalars: Ref) -> tuple[Array | int, ...]:
        page_id, part, _ = find(sequence, step * pieces + i, *scalars[:2])
        return scalars[2][0], page_id, group, part, 0

    def body(table_ref: Ref, lengths_ref: Ref, _: Ref, scale_ref: Ref, *refs: Ref) -> None:
        *piece_refs, out_ref = refs
        tiles = []
        for i, ref in enumerate(piece_refs):
            live = find(pl.program_id(0), pl.program_id(2) * pieces + i, table_ref, lengths_ref)[2]
            tile = widen(ref[...])
            tile = tile if scale is None else tile * scale_ref[...]
            tiles.append(jnp.where(in_token_range(tile.shape, page, 0, live), tile, 0.0))
        tile = jnp.concatenate(tiles, 1).transpose(["GSD".index(axis) for axis in order[1:]])
        out_ref[...] = tile.astype(dtype) if scale is None and dtype == pool.dtype else cast(tile, dtype)

    def in_order(*values: Any) -> tuple[Any, ...]:
        return tuple(values["BGSD".index(axis)] for axis in order)

    factors = jnp.ones(pool.heads, jnp.float32) if scale is None else scale
    return launch(
        body,
        name="paged_cache_load",
        target=target,
        out_shape=jax.ShapeDtypeStruct(in_order(len(lengths), pool.heads, num_rows, page.lanes), dtype),
        parallel_axes=3,
        num_scalar_prefetch=3,
        grid=(len(lengths), pool.heads // heads, pl.cdiv(num_rows, pieces * piece)),
        in_specs=[
            pl.BlockSpec((heads, 1, page.lanes), lambda _, group, *__: (group, 0, 0)),
            *(
                pl.BlockSpec((None, None, heads, piece, page.lanes), functools.partial(source, i))
                for i in range(pieces)
            ),
        ],
        out_specs=pl.BlockSpec(
            in_order(None, heads, pieces * piece, page.lanes), lambda *at: in_order(*at[:3], 0)
        ),
    )(
        page_table.reshape(-1),
        lengths,
        layer[None],
        jnp.broadcast_to(factors[:, None, None], (pool.heads, 1, page.lanes)),
        *[pool.data] * pieces,
    )
