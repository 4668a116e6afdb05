"""Sparse attention's forward pass for TPU.

One grid step owns a query, with all its heads, and runs an online softmax over tiles of its slots. If the
sequence's keys fit in vector memory they stay there, and the matrix unit and the row moves share the time.
Otherwise the next tile's rows arrive from HBM, one DMA each, and the scalar unit that starts them bounds it.
Blocks always come from HBM, one DMA each, and then reading them bounds it.

The operator is the sparse attention of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.sparse import SparseAttentionArgs, SparseSpec
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks
from jaxops._core.pool import TPU_LANES
from jaxops._core.sizes import round_up
from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref
from jaxops.pallas_kernels.tpu.lib.softmax import Softmax
from jaxops.pallas_kernels.tpu.sparse.fetched_rows import unpack
from jaxops.pallas_kernels.tpu.sparse.grid import AnyGather, for_each_query
from jaxops.pallas_kernels.tpu.sparse.groups import map_groups, one_group
from jaxops.pallas_kernels.tpu.sparse.plan import (
    GatherGeometry,
    SlotLists,
    one_pool,
    selection_drawback,
    sparse_refusal,
)


def support(spec: SparseSpec, target: Target) -> Support:
    return Support(sparse_refusal(target, spec), selection_drawback(spec))


def sparse_attention(args: SparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    if args.spec.per_group:
        return map_groups(lambda group: sparse_attention(one_group(args, group), target), args.spec.groups)
    args = in_whole_pieces(args)
    geometry, pool = one_pool(args, target)

    def of_chunk(chunk: Chunk) -> tuple[Array, Array]:
        lists = SlotLists.of_sequences(geometry, chunk.corner[0], args.lists(chunk).keys())
        factors = (args.scale, jnp.float32(1), args.sinks)
        return attend(geometry, chunk.queries_of(args.q), [pool], lists, factors, target, paged=False)

    return map_chunks(of_chunk, args.q.shape, chunks(geometry, args.q))


def in_whole_pieces(args: SparseAttentionArgs) -> SparseAttentionArgs:
    """Pads the keys, so that no DMA runs past their end."""
    return args.with_keys_padded(math.gcd(args.block_size, TPU_LANES))


def chunks(geometry: GatherGeometry, q: Array) -> tuple[int, int]:
    """Returns the sequences and the queries of one chunk."""
    spec = geometry.spec
    lanes = sum(x.lanes for x in geometry.layouts)
    per_query = spec.groups * geometry.rows * (lanes + TPU_LANES) + 4 * spec.slots
    return chunk_shape(q.shape, max(geometry.config.chunk_elements // per_query, 1))


def per_head(geometry: GatherGeometry, *columns: Array) -> Array:
    """Stacks `[b, t, H]` arrays as `[n, G, rows, len(columns)]`. Heads of padding get 0."""
    return geometry.by_group(jnp.stack(jnp.broadcast_arrays(*columns), 3), len(columns))


def logits_of(geometry: GatherGeometry, q: Array, k: Array, scale: Array, marks: Array) -> Array:
    """Returns the scaled logits, `[G, rows, tile]`, with -inf in empty slots."""
    products = geometry.multiply("grd,gsd->grs", q, k[..., : q.shape[2]])
    return jnp.where(marks[None] >= 0, scaled_logits(products, scale, geometry.spec.soft_cap), -jnp.inf)


def attend(
    geometry: GatherGeometry,
    q: Array,
    pools: Sequence[Array],
    lists: SlotLists,
    factors: tuple[Array, Array, Array],
    target: Target,
    paged: bool,
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp of one chunk of queries.

    `factors` are the logits' and the values' scales, scalars or `[G]`, and the sinks.
    """
    spec = geometry.spec
    k_layout, v_layout = geometry.layouts[0], geometry.layouts[-1]
    scales = (jnp.broadcast_to(x, spec.groups).repeat(spec.ratio) for x in factors[:2])
    constants = per_head(geometry, *(x[None, None] for x in (*scales, factors[2])))[0]
    queries = geometry.by_group(jnp.tile(q, k_layout.fold), round_up(spec.dim, TPU_LANES))

    def kernel(gather: AnyGather, q_ref: Ref, constants_ref: Ref, out_ref: Ref, lse_ref: Ref) -> None:
        scale, v_scale, sinks = (constants_ref[:, :, i : i + 1] for i in range(3))

        def step(tile: Array, marks: Array, rows: list[Array], state: tuple[Array, ...]) -> tuple[Array, ...]:
            if paged and geometry.piece == 1:
                rows = [unpack(*pair, marks) for pair in zip(rows, geometry.layouts, strict=True)]
            running_max, denominator, out = state
            softmax = Softmax(running_max, denominator)
            rows = [x.astype(geometry.dtype) for x in rows]
            update = softmax.add(logits_of(geometry, q_ref[...], rows[0], scale, marks))
            values = geometry.multiply("grs,gsd->grd", update.weights[0], rows[-1][..., geometry.value_lanes])
            return update.running_max, softmax.denominator_after(update), out * update.rescale + values

        state: tuple[Array, ...] = (*Softmax.start(sinks), jnp.zeros(out_ref.shape, jnp.float32))
        running_max, denominator, out = gather.fold(step, state)
        out_ref[...] = (out * jnp.where(denominator == 0, 0.0, v_scale / denominator)).astype(out_ref.dtype)
        lse_ref[...] = Softmax(running_max, denominator).lse

    shape = queries.shape[:3]
    lanes = geometry.value_lanes.stop - geometry.value_lanes.start
    results = [
        jax.ShapeDtypeStruct((*shape, lanes), q.dtype if v_layout.fold == 1 else jnp.float32),
        jax.ShapeDtypeStruct((*shape, 1), jnp.float32),
    ]
    out, lse = for_each_query(
        kernel,
        "sparse_attention",
        geometry,
        target,
        lists,
        pools,
        sequences=len(q),
        per_query=[queries],
        shared=[constants],
        results=results,
    )
    if v_layout.fold > 1:
        out = out.reshape(*shape, v_layout.fold, -1).sum(3).astype(q.dtype)
    return geometry.by_head(out, q.shape[:2], spec.value_dim), geometry.by_head(lse, q.shape[:2], 1)[..., 0]
