"""Launches sparse attention's forward pass, for arrays and for pages. `sparse_attention` gives its plan."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core.config import config_for, setting
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.tiles import Ref
from jaxops.pallas_kernels.gpu.sparse.block_forward import BlockForward, with_boxes
from jaxops.pallas_kernels.gpu.sparse.geometry import TILE, SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.hopper_forward import HopperForward
from jaxops.pallas_kernels.gpu.sparse.piece_work import SharedWork, unit_work
from jaxops.pallas_kernels.gpu.sparse.plan import Lists, Tables
from jaxops.pallas_kernels.gpu.sparse.portable_forward import PortableForward
from jaxops.pallas_kernels.gpu.sparse.unit_softmax import SharedSoftmax, UnitSoftmax
from jaxops.pallas_kernels.gpu.sparse.walk import WIDEST


@dataclasses.dataclass(frozen=True)
class Config:
    waves: int = setting(1, (1, 2, 4))
    """The slots of few queries are cut into parts until the blocks fill the GPU this many times."""
    halves: int = setting(1, (0, 1))
    """Whether Hopper fetches and frees a tile of latent keys half at a time."""


def choose_kernel(
    geometry: SparseGeometry, target: Target, other_bytes: int = 0
) -> HopperForward | PortableForward | None:
    """Returns the card's kernel, or None if it does not fit beside `other_bytes` of shared memory."""
    if geometry.value_lanes > 2 * WIDEST:
        return None
    if geometry.operands.card.portable:
        return PortableForward.choose(geometry, other_bytes)
    halves = bool(config_for(Config, target).halves)
    return BlockForward.choose(geometry, other_bytes) or HopperForward.choose(geometry, halves)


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
        tables: Tables, lists: Lists, v_scale: Ref, sinks: Ref, lse: Ref, out: Ref, scratch: Any
    ) -> None:
        work = unit_work(geometry, tables, lists, lax.axis_index("block"))
        refs = (v_scale, sinks, lse, out)
        unit = SharedSoftmax(work, *refs) if isinstance(work, SharedWork) else UnitSoftmax(work, *refs)
        kernel.run(unit, scratch)

    lse, out = launch(
        body,
        name="sparse_attention",
        target=target,
        blocks=num_queries * parts * geometry.units,
        out_type=results,
        scratch_types=(kernel.scratch(),),
        pools=[*tables.stored, *(tables.boxes or ())] if are_pools else (),
        resident_blocks=kernel.resident_blocks,
        num_threads=kernel.warpgroups,
        thread_name="warpgroup",
        approx_math=geometry.operands.q_terms == 1,
        auto_barriers=False,
    )(tables, lists, v_scale, sinks)
    if parts == 1:
        return out[:, 0], lse[:, 0]
    merged_lse = jax.nn.logsumexp(lse, 1)
    share = jnp.where(lse == -jnp.inf, 0, jnp.exp(lse - merged_lse[:, None]))
    return (out * share[..., None]).sum(1).astype(dtype), merged_lse
