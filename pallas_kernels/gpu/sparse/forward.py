"""Launches sparse attention's forward pass, for arrays and for pages. `sparse_attention` gives its plan."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core.config import config_for, setting
from jaxops._core.merge import merge
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash import hopper_gather, portable
from jaxops.pallas_kernels.gpu.flash.geometry import TILE, WIDEST
from jaxops.pallas_kernels.gpu.flash.hopper_gather import GatherForward
from jaxops.pallas_kernels.gpu.flash.portable import PortableForward
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.scaled_table import pools_among
from jaxops.pallas_kernels.gpu.lib.tiles import Ref
from jaxops.pallas_kernels.gpu.sparse.block_forward import BlockForward, with_boxes
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.list_rows import ListRows
from jaxops.pallas_kernels.gpu.sparse.piece_work import unit_work
from jaxops.pallas_kernels.gpu.sparse.plan import Lists, Tables

_Scratch = portable.Scratch | hopper_gather.Scratch


@dataclasses.dataclass(frozen=True)
class Config:
    waves: int = setting(1, (1, 2, 4))
    """The slots of few queries are cut into parts until the blocks fill the GPU this many times."""
    halves: int = setting(1, (0, 1))
    """Whether Hopper fetches and frees a tile of latent keys half at a time."""


def choose_kernel(geometry: SparseGeometry, target: Target) -> GatherForward | PortableForward | None:
    """Returns the card's loop, or None if it does not fit."""
    if geometry.value_lanes > 2 * WIDEST:
        return None
    if geometry.operands.card.portable:
        return PortableForward.choose(geometry)
    halves = bool(config_for(Config, target).halves)
    return BlockForward.for_pieces(geometry) or GatherForward.choose(geometry, halves)


def choose_parts(geometry: SparseGeometry, queries: tuple[int, ...], target: Target) -> int:
    """Returns into how many parts, of two tiles or more, to cut the slots so that the GPU is full.

    The shape of the `queries` begins with `[B, T]`.
    """
    num_queries = queries[0] * pl.cdiv(queries[1], geometry.sharers)
    tiles = pl.cdiv(geometry.spec.slots, TILE)
    kernel = choose_kernel(geometry, target)
    assert kernel is not None
    blocks = (
        config_for(Config, target).waves * geometry.operands.card.multiprocessors * kernel.resident_blocks
    )
    max_parts = max(min(blocks // (num_queries * geometry.units), tiles // 2), 1)
    return pl.cdiv(tiles, pl.cdiv(tiles, max_parts))


def attend(
    geometry: SparseGeometry,
    tables: Tables,
    lists: Lists,
    v_scale: Array,
    sinks: Array,
    target: Target,
    are_pools: bool = False,
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp, both laid out by unit. `are_pools` is said of the keys."""
    num_queries, parts = lists.rows.shape[:2]
    kernel = choose_kernel(geometry, target)
    assert kernel is not None
    if isinstance(kernel, BlockForward):
        tables = with_boxes(geometry, tables)
    shape = (num_queries, parts, *geometry.heads_shape)
    dtype = geometry.spec.q_dtype
    # A sink counts once, in the first part.
    sinks = geometry.by_unit(jnp.broadcast_to(sinks, (1, geometry.sharers, len(sinks))))
    sinks = jnp.where(jnp.arange(parts)[:, None, None] == 0, sinks, -jnp.inf)
    results = [
        jax.ShapeDtypeStruct(shape, jnp.float32),
        jax.ShapeDtypeStruct((*shape, geometry.value_lanes), dtype if parts == 1 else jnp.float32),
    ]

    def body(
        tables: Tables, lists: Lists, v_scale: Ref, sinks: Ref, lse: Ref, out: Ref, scratch: _Scratch
    ) -> None:
        work = unit_work(geometry, tables, lists, lax.axis_index("block"))
        rows = ListRows(work, v_scale, sinks, lse, out)
        if isinstance(kernel, GatherForward):
            kernel.run(rows, cast(hopper_gather.Scratch, scratch))
        else:
            kernel.run(rows, cast(portable.Scratch, scratch))

    lse, out = launch(
        body,
        name="sparse_attention",
        target=target,
        blocks=num_queries * parts * geometry.units,
        out_type=results,
        scratch_types=(kernel.scratch(),),
        pools=[*pools_among(tables.stored), *(tables.boxes or ())] if are_pools else (),
        resident_blocks=kernel.resident_blocks,
        num_threads=kernel.warpgroups,
        thread_name="warpgroup",
        approx_math=geometry.operands.q_terms == 1,
        auto_barriers=False,
    )(tables, lists, v_scale, sinks)
    if parts == 1:
        return out[:, 0], lse[:, 0]
    out, lse = merge(jnp.unstack(out, axis=1), jnp.unstack(lse, axis=1))
    return out.astype(dtype), lse
