"""Runs a sparse kernel once for each query, with the gather that its geometry asks for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.target import Target
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.tpu.lib.launch import HBM, Ref, launch, words_outside
from jaxops.pallas_kernels.tpu.lib.tiles import rem
from jaxops.pallas_kernels.tpu.sparse.fetched_rows import DmaGather, Sums
from jaxops.pallas_kernels.tpu.sparse.plan import GatherGeometry, SlotLists
from jaxops.pallas_kernels.tpu.sparse.resident_rows import ResidentGather

AnyGather = DmaGather | ResidentGather


def for_each_query(
    kernel: Callable[..., None],
    name: str,
    geometry: GatherGeometry,
    target: Target,
    lists: SlotLists,
    pools: Sequence[Array],
    *,
    sequences: int,
    per_query: Sequence[Array],
    shared: Sequence[Array] = (),
    results: Sequence[jax.ShapeDtypeStruct],
    sums: Array | None = None,
    scratch: Sequence[Any] = (),
) -> list[Array]:
    """Runs `kernel(gather, *per_query, *shared, *results, *scratch)` on each query's blocks.

    `sums`, laid out like the pool, are changed in place by one query after another, and returned last.
    """
    pools = [words_outside(x, target) for x in pools]
    in_place = [] if sums is None else [sums]
    queries_per_sequence = len(lists.tiles) // sequences

    def own(x: Ref | Shaped, **options: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda query: (query, *[0] * (len(x.shape) - 1)), **options)

    def body(lists: SlotLists, pools: list[Any], inputs: list[Ref], *refs: Any) -> None:
        *rest, buffers = refs[len(in_place) :]
        sums = [rest.pop(len(results)) for _ in in_place]
        if not geometry.resident:
            pools = [x if x.dtype.itemsize == 4 else x.bitcast(jnp.uint32) for x in pools]
            backward = Sums(sums[0], *buffers[2:]) if sums else None
            kernel(DmaGather(geometry, lists, pools, buffers[0], buffers[1], backward), *inputs, *rest)
            return
        pages = [x.at[lists.pages[0, 0]] for x in (*pools, *sums)]
        query = rem(pl.program_id(0), queries_per_sequence)
        pl.when(query == 0)(lambda: pltpu.sync_copy(pages, buffers[0]))
        kernel(ResidentGather(geometry, lists, *buffers), *inputs, *rest)
        if sums:
            pl.when(query == queries_per_sequence - 1)(lambda: pltpu.sync_copy(buffers[0][1], pages[1]))

    if geometry.resident:
        lists = lists._replace(tokens=lists.tokens[...] * geometry.token_rows)
    buffers = (ResidentGather if geometry.resident else DmaGather).scratch(geometry, pools, in_place)
    inputs = (lists, list(pools), [*per_query, *shared], *in_place)
    return launch(
        body,
        name=name,
        target=target,
        out_shape=[*results, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in in_place)],
        resident_bytes=sum(4 * x[0].size for x in (*pools, *in_place) if geometry.resident),
        num_scalar_prefetch=0,
        grid=(len(lists.tiles),),
        parallel_axes=int(sums is None and not geometry.resident),
        aliases={len(jax.tree.leaves(inputs)) - 1: len(results)} if in_place else None,
        in_specs=[
            SlotLists._make([*(own(x, memory_space=pltpu.SMEM) for x in lists[:3]), own(lists.marks)]),
            [HBM] * len(pools),
            [*map(own, per_query), *(pl.BlockSpec(x.shape, lambda _, x=x: (0,) * x.ndim) for x in shared)],
            *[HBM] * len(in_place),
        ],
        out_specs=[*map(own, results), *[HBM] * len(in_place)],
        scratch_shapes=[*scratch, buffers],
    )(*inputs)
