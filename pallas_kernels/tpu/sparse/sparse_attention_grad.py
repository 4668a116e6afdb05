"""Sparse attention's backward pass for TPU.

One grid step owns a query, gathers tiles of its keys and values as `sparse_attention` does, and adds to the
same rows of their gradient. A repeated key becomes one slot with a count beforehand, so no row is in flight
twice. Queries run in order, so the result is always repeatable. If a few windows cover the sequence, each
stays in vector memory with its sums, and the matrix unit and the row moves share the time. Otherwise the
scalar unit, which starts three DMAs for each slot, bounds it.

With 16-bit queries a first pass over the same slots corrects `delta`.

As in FlashAttention-2 (arXiv:2307.08691), the weights are recomputed from the saved log-sum-exp.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core.args.sparse import SparseAttentionGradArgs, SparseSpec
from jaxops._core.chunks import Chunk, scan_chunks
from jaxops._core.pool import TPU_LANES
from jaxops._core.sizes import round_up
from jaxops._core.soft_cap import through_cap
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref, laid_out_as_whole
from jaxops.pallas_kernels.tpu.lib.tiles import merge_repeats
from jaxops.pallas_kernels.tpu.sparse.grid import AnyGather, for_each_query
from jaxops.pallas_kernels.tpu.sparse.groups import heads_of, map_groups, one_group
from jaxops.pallas_kernels.tpu.sparse.plan import (
    SlotLists,
    from_one_pool,
    one_pool,
    selection_drawback,
    sparse_refusal,
)
from jaxops.pallas_kernels.tpu.sparse.sparse_attention import chunks, in_whole_pieces, logits_of, per_head


def support(spec: SparseSpec, target: Target) -> Support:
    untried = (
        "for 16-bit queries the kernel has two steps that have not been through the TPU compiler; "
        "name implementation='tpu' to run it"
    )
    drawback = selection_drawback(spec) or (None if spec.q_dtype == jnp.float32 else untried)
    return Support(sparse_refusal(target, spec), drawback)


def sparse_attention_grad(args: SparseAttentionGradArgs, target: Target) -> tuple[Array, Array, Array | None]:
    groups = args.forward.spec.groups

    def of_group(group: Array) -> tuple[Array, Array, Array | None]:
        cotangents = jax.tree.map(lambda x: heads_of(x, group, groups), args.cotangents)
        return _gradients(args.replace(forward=one_group(args.forward, group), cotangents=cotangents), target)

    return map_groups(of_group, groups) if args.forward.spec.per_group else _gradients(args, target)


def _gradients(args: SparseAttentionGradArgs, target: Target) -> tuple[Array, Array, Array | None]:
    forward = in_whole_pieces(args.forward)
    _, num_keys, _, dim = forward.k.shape
    value_dim = args.cotangents.dout.shape[3]
    geometry, pool = one_pool(forward, target, backward=True)
    window_size = geometry.layouts[0].page_size
    windows = geometry.windows

    def step(sums: Array, chunk: Chunk) -> tuple[Array, Array]:
        cotangents = args.cotangents.part(chunk)
        lists = forward.lists(chunk)
        q = geometry.by_group(chunk.queries_of(forward.q), round_up(dim, TPU_LANES))
        dout = geometry.by_group(cotangents.dout, round_up(value_dim, TPU_LANES))
        fresh = chunk.fresh[..., None].astype(jnp.float32)

        def run(
            kernel: Callable[..., None], name: str, window: Array | int, *more: Array, **results: Any
        ) -> list[Array]:
            if geometry.piece == 1:
                first, keys = window * window_size, lists.keys()
                slots, counts = _distinct(
                    jnp.where((keys >= first) & (keys < num_keys), keys - first, window_size)
                )
            else:
                blocks, counts = _distinct(jnp.maximum(lists.indices, -1))
                slots, counts = lists._replace(indices=blocks).keys(), counts.repeat(lists.block_size, 2)
            factors = per_head(geometry, forward.scale, cotangents.lse, cotangents.delta, fresh, *more)
            return for_each_query(
                kernel,
                name,
                geometry,
                target,
                SlotLists.of_sequences(geometry, chunk.corner[0], slots, window),
                [pool],
                sequences=chunk.shape[0],
                per_query=[q, dout, factors, geometry.by_tile(counts, 0)],
                **results,
            )

        def add_excess(window: Array, excess: Array) -> Array:
            result = jax.ShapeDtypeStruct(excess.shape, jnp.float32)
            (part,) = run(_excess_kernel, "sparse_attention_excess", window, results=[result])
            return excess + part

        shortfall = []
        if forward.q.dtype != jnp.float32:
            zeros = jnp.zeros((*q.shape[:3], 1), jnp.float32)
            excess = lax.fori_loop(jnp.int32(0), jnp.int32(windows), add_excess, zeros)
            excess = geometry.by_head(excess, chunk.shape, 1)[..., 0]
            shortfall = [cotangents.shortfall(excess, forward.sinks)]

        def add_window(window: Array | int, state: tuple[Array, Any]) -> tuple[Array, Array]:
            result = jax.ShapeDtypeStruct(q.shape, q.dtype if windows == 1 else jnp.float32)
            dq, sums = run(
                _kernel, "sparse_attention_grad", window, *shortfall, results=[result], sums=state[0]
            )
            return sums, dq if windows == 1 else state[1] + dq

        if windows == 1:
            sums, dq = add_window(0, (sums, None))
        else:
            zeros = jnp.zeros(q.shape, jnp.float32)
            sums, dq = lax.fori_loop(jnp.int32(0), jnp.int32(windows), add_window, (sums, zeros))
        return sums, laid_out_as_whole(geometry.by_head(dq, chunk.shape, dim).astype(q.dtype), target)

    sums, dq = scan_chunks(step, jnp.zeros_like(pool), forward.q.shape, chunks(geometry, forward.q))
    sums = from_one_pool(geometry, sums, args.forward.k)
    return (
        dq,
        sums[..., :dim],
        None if forward.v is None else sums[..., geometry.value_lanes][..., :value_dim],
    )


def _distinct(indices: Array) -> tuple[Array, Array]:
    """Sorts `[b, t, K]` indices, leaves -1 in place of each repeat, and counts how often each came."""
    indices, counts = merge_repeats(indices, jnp.ones(indices.shape, jnp.float32))
    return jnp.where(jnp.diff(indices, axis=2, prepend=jnp.int32(-1)) > 0, indices, -1), counts


def _excess_kernel(
    gather: AnyGather, q_ref: Ref, dout_ref: Ref, per_head_ref: Ref, counts_ref: Ref, excess_ref: Ref
) -> None:
    """Sums each head's `weights * (dweights - delta)`, which `Cotangents.shortfall` takes."""
    geometry = gather.geometry
    scale, lse, delta = (per_head_ref[:, :, i : i + 1] for i in range(3))

    def step(tile: Array, marks: Array, rows: list[Array], excess: Array) -> Array:
        stored = rows[0].astype(geometry.dtype)
        weights = jnp.exp(logits_of(geometry, q_ref[...], stored, scale, marks) - lse)
        weights *= counts_ref[pl.ds(tile, 1)][None]
        dweights = geometry.multiply("grd,gsd->grs", dout_ref[...], stored[..., geometry.value_lanes])
        return excess + (weights * (dweights - delta)).sum(2, keepdims=True)

    excess_ref[...] = gather.fold(step, jnp.zeros(excess_ref.shape, jnp.float32))


def _kernel(
    gather: AnyGather, q_ref: Ref, dout_ref: Ref, per_head_ref: Ref, counts_ref: Ref, dq_ref: Ref
) -> None:
    geometry = gather.geometry
    key_lanes = q_ref.shape[2]
    columns = per_head_ref.shape[2]  # Only 16-bit queries have a fifth.
    scale, lse, delta, fresh, *shortfall = (per_head_ref[:, :, i : i + 1] for i in range(columns))

    def step(tile: Array, marks: Array, rows: list[Array], dq: Array) -> Array:
        gather.prepare_sums(tile)
        q = q_ref[...]
        dout = dout_ref[...]
        stored = rows[0].astype(geometry.dtype)
        logits = logits_of(geometry, q, stored, scale, marks)
        weights = jnp.exp(logits - lse)
        weights *= counts_ref[pl.ds(tile, 1)][None]
        dweights = geometry.multiply("grd,gsd->grs", dout, stored[..., geometry.value_lanes])
        dlogits = weights * (dweights - delta - shortfall[0] if shortfall else dweights - delta)
        dlogits = through_cap(dlogits, logits, geometry.spec.soft_cap) * scale
        dq += geometry.multiply("grs,gsd->grd", dlogits, stored[..., :key_lanes])
        if geometry.dtype == jnp.bfloat16:  # An offset that the keys share multiplies what rounding dropped.
            dropped = dlogits - dlogits.astype(jnp.bfloat16).astype(jnp.float32)
            dq += geometry.multiply("grs,gsd->grd", dropped, stored[..., :key_lanes])
        # Empty slots add to spare rows. A query that comes twice adds only once.
        dk, dv = (geometry.multiply("grs,grd->gsd", x * fresh, y) for x, y in ((dlogits, q), (weights, dout)))
        if geometry.value_lanes.start:
            parts = [dk, dv]
        else:
            shared = dv.shape[2]
            parts = [dk[..., :shared] + dv] + ([dk[..., shared:]] if shared < key_lanes else [])
        gather.add_to_sums(tile, jnp.concatenate(parts, 2))
        return dq

    dq_ref[...] = gather.fold(step, jnp.zeros(dq_ref.shape, jnp.float32)).astype(dq_ref.dtype)
    gather.finish_sums()
