"""The lightning indexer's gradient on a GPU.

One block, a single warpgroup, owns 64 heads of one query, and walks its slots 64 at a time. It gathers the
next tile's keys while it multiplies this one's three times: for `z`, for `u = Σ dy * (z > 0) * k`, and for
each slot's row of `dk`. At the end `dq = weights * u` and `dweights = q · u`. The rows of `dk` go to L2 as
atomic additions, whose rate bounds the kernel. They are floats, or `fixed_point` integers, whose sum
does not depend on their order. A first kernel finds the integers' units from the size of each slot's row.

The indexer is that of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core import fixed_point
from jaxops._core.args.indexer import IndexerGradArgs, IndexerGradSpec
from jaxops._core.config import config_for
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.gpu.indexer.gradient_block import (
    BAND,
    HEADS,
    SLOTS,
    GradBlock,
    GradTiling,
    IndexerGradScratch,
)
from jaxops.pallas_kernels.gpu.lib.card import card_for, card_refusal
from jaxops.pallas_kernels.gpu.lib.launch import launch, launch_in_place
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, div, rem


@dataclasses.dataclass(frozen=True)
class Config:
    group_queries: int = 4096
    """The queries in one group. Each has its own integer sums, since rounding error grows with the terms."""
    sums_bytes: int = 512 << 20
    """The most memory that the sums of all the groups may take."""
    most_terms: int = fixed_point.MOST_TERMS
    """A call whose groups would have more is made for each half of its queries."""


def support(spec: IndexerGradSpec, target: Target) -> Support:
    if refusal := card_refusal(target):
        return Support(refusal)
    if spec.q.shape[3] > 256:
        return Support(
            f"heads of size {spec.q.shape[3]} do not fit in a warpgroup's registers; the limit is 256"
        )
    if GradTiling.choose(target, spec.q, spec.k, jnp.float32) is None:
        return Support(card_for(target).no_room(f"tiles of {spec.k.dtype} keys of size {spec.q.shape[3]}"))
    if spec.deterministic and _terms(spec.q, spec.slots, 1) > config_for(Config, target).most_terms:
        return Support(f"{spec.slots} slots are too many to add up in 32-bit integers")
    return Support()


def _limbs(k: Shaped) -> int:
    return 2 if k.dtype == jnp.float32 else 1


def _group_size(q: Shaped, k: Shaped, target: Target) -> int:
    config = config_for(Config, target)
    affordable = config.sums_bytes // max(4 * _limbs(k) * k.size, 1)
    return pl.cdiv(q.shape[1], max(min(pl.cdiv(q.shape[1], config.group_queries), affordable), 1))


def _terms(q: Shaped | Ref, slots: int, group_size: int) -> int:
    return group_size * slots * pl.cdiv(q.shape[2], HEADS)


class _Inputs(NamedTuple):
    q: Ref
    k: Ref
    """The keys, `[terms, B, S, lanes]`."""
    weights: Ref
    indices: Ref
    dy: Ref
    limits: Ref
    per_unit: Ref | None
    """This is 1 over each key's fixed-point unit, `[groups, B, S]`, or None for float sums."""


def lightning_indexer_grad(args: IndexerGradArgs, target: Target) -> tuple[Array, Array, Array]:
    terms = _terms(args.q, args.indices.shape[2], _group_size(args.q, args.k, target))
    if not args.deterministic or terms <= config_for(Config, target).most_terms:
        return _gradients(args, target)
    half = args.q.shape[1] // 2
    parts = (
        lightning_indexer_grad(_queries_of(args, x), target) for x in (slice(0, half), slice(half, None))
    )
    dq, dk, dweights = zip(*parts, strict=True)
    return jnp.concatenate(dq, 1), dk[0] + dk[1], jnp.concatenate(dweights, 1)


def _queries_of(args: IndexerGradArgs, queries: slice) -> IndexerGradArgs:
    q, weights, indices, dy = (x[:, queries] for x in (args.q, args.weights, args.indices, args.dy))
    part = args.replace(q=q, weights=weights, indices=indices, dy=dy, query=args.query[queries])
    return part.replace(q_lengths=args.q_lengths - queries.start)


def _gradients(args: IndexerGradArgs, target: Target) -> tuple[Array, Array, Array]:
    q = args.q
    batch, num_keys, dim = args.k.shape
    tiling = GradTiling.choose(target, q, args.k, args.weights.dtype)
    assert tiling is not None
    k = jnp.stack(
        tiling.operands.split_outside_kernel(pad_to(args.k, {2: tiling.lanes}), tiling.operands.kv_terms)
    )
    inputs = _Inputs(q, k, args.weights.astype(jnp.float32), args.indices, args.dy, args.key_limits, None)
    if not args.deterministic:
        dq, dk, dweights = _run(
            inputs, jnp.zeros((1, batch, num_keys, tiling.lanes), jnp.float32), q.shape[1], tiling, target
        )
        return dq, dk[0, ..., :dim], dweights

    group_size = _group_size(q, args.k, target)
    limbs = _limbs(args.k)
    terms = _terms(q, args.indices.shape[2], group_size)
    unit = _units(args, _measure(inputs, tiling, target), group_size, terms)
    zeros = jnp.zeros((*unit.shape, limbs * tiling.lanes), jnp.int32)
    dq, sums, dweights = _run(inputs._replace(per_unit=1 / unit), zeros, group_size, tiling, target)
    if not tiling.adds_in_bulk:
        sums = tiling.operands.threads.separate_pairs(sums)
    bands = sums.reshape(*unit.shape, -1, limbs, BAND)
    sums_by_limb = [bands[..., limb, :].reshape(*unit.shape, -1)[..., :dim] for limb in range(limbs)]
    return dq, fixed_point.decode(sums_by_limb, unit, terms).sum(0), dweights


def _units(args: IndexerGradArgs, sizes: Array, group_size: int, terms: int) -> Array:
    """Returns each key's fixed-point unit, `[groups, B, S]`, from the measured sizes of its rows.

    A bound that held whichever heads are active could swamp a key's other terms.
    """
    batch, num_keys, _ = args.k.shape
    _, num_queries, slots = args.dy.shape
    group = jnp.arange(num_queries, dtype=jnp.int32)[None] // group_size
    num_groups = pl.cdiv(num_queries, group_size)
    num_rows = num_groups * batch * num_keys
    first_row = (group * batch + jnp.arange(batch, dtype=jnp.int32)[:, None]) * num_keys
    filled = (args.indices >= 0) & (args.indices < args.key_limits[..., None])
    row = jnp.where(filled, first_row[..., None] + args.indices, num_rows)
    magnitude = args.dy * sizes[..., :slots].astype(jnp.float32).sum(2)
    return fixed_point.units(row, magnitude, num_rows, terms).reshape(num_groups, batch, num_keys)


def _place(refs: _Inputs, item: Array) -> tuple[Array, Array, Array]:
    """Returns an item's sequence, query and tile of heads."""
    _, num_queries, num_heads, _ = refs.q.shape
    head_tiles = pl.cdiv(num_heads, HEADS)
    return div(item, num_queries * head_tiles), rem(div(item, head_tiles), num_queries), rem(item, head_tiles)


def _block(
    refs: _Inputs,
    item: Array,
    tiling: GradTiling,
    shared: IndexerGradScratch,
) -> GradBlock:
    sequence, query, head_tile = _place(refs, item)
    q, weights, indices, dy = (
        ref.at[sequence, query] for ref in (refs.q, refs.weights, refs.indices, refs.dy)
    )
    keys = refs.k.at[:, sequence]
    limit = refs.limits[sequence, query]
    return GradBlock(tiling, shared, q, weights, indices, dy, keys, limit, head_tile * HEADS)


def _measure(inputs: _Inputs, tiling: GradTiling, target: Target) -> Array:
    """Returns the size of each slot's row of `dk`, as `[B, T, tiles of heads, >= K]`.

    The sums have a bit to spare, so bfloat16 is exact enough.
    """
    batch, num_queries, num_heads, _ = inputs.q.shape
    shape = (batch, num_queries, pl.cdiv(num_heads, HEADS), round_up(inputs.indices.shape[2], SLOTS))

    def kernel(refs: _Inputs, sizes_ref: Ref, shared: IndexerGradScratch) -> None:
        item = lax.axis_index("block")
        _block(refs, item, tiling, shared).measure(sizes_ref.at[_place(refs, item)])

    return launch(
        kernel,
        name="lightning_indexer_sizes",
        target=target,
        blocks=math.prod(shape[:3]),
        out_type=jax.ShapeDtypeStruct(shape, jnp.bfloat16),
        scratch_types=(IndexerGradScratch.scratch(tiling),),
        auto_barriers=False,
    )(inputs)


def _run(
    inputs: _Inputs, sums: Array, group_size: int, tiling: GradTiling, target: Target
) -> tuple[Array, Array, Array]:
    batch, num_queries, num_heads, _ = inputs.q.shape
    items = batch * num_queries * pl.cdiv(num_heads, HEADS)
    threads = tiling.operands.threads
    terms = _terms(inputs.q, inputs.indices.shape[2], group_size)

    def kernel(
        refs: _Inputs, sums_ref: Ref, dq_ref: Ref, dweights_ref: Ref, shared: IndexerGradScratch
    ) -> None:
        def work_on(item: Array) -> None:
            sequence, query, _ = _place(refs, item)
            group = (div(query, group_size), sequence)
            per_unit = None if refs.per_unit is None else refs.per_unit.at[group]
            block = _block(refs, item, tiling, shared)
            block = dataclasses.replace(block, target_sums=sums_ref.at[group], per_unit=per_unit, terms=terms)
            block.run(dq_ref.at[sequence, query], dweights_ref.at[sequence, query])

        threads.for_own_items(items, work_on)

    sums, (dq, dweights) = launch_in_place(
        kernel,
        name="lightning_indexer_grad",
        target=target,
        blocks=threads.blocks_for(items),
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (inputs.q, inputs.weights)],
        scratch_types=(IndexerGradScratch.scratch(tiling, sums.dtype),),
        auto_barriers=False,
    )(inputs, sums)
    return dq, sums, dweights
