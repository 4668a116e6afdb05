"""The pass over a chunk's slots that comes before sparse attention's backward kernel.

It finds what that kernel must know before it starts: each head's `excess`, which corrects a `delta` that was
taken from a rounded output, and a bound on each slot's rows of `dk` and `dv`, which gives their fixed-point
units. One block, a single warpgroup, owns a unit. Slots are the products' rows, so the sums over heads stay
within a thread but for two shuffles. Gathering the keys from L2 bounds it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import pad_to
from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Target
from jaxops.pallas_kernels.common.softmax import LOG2_E
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.lib.launch import launch, load, store
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, PER_COLUMN, Ref, broadcast_along, unhoistable
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.piece_work import unit_work
from jaxops.pallas_kernels.gpu.sparse.plan import Lists, Tables

_SQUARE = (TILE, TILE)


class PerHead(NamedTuple):
    """The survey's inputs that have one value for each head."""

    lse: Ref
    delta: Ref
    slack: Ref
    """This is how far the correction may move `delta`."""
    largest_q: Ref
    """The largest element of the head's query, times the scale."""
    largest_dout: Ref


def survey(
    geometry: SparseGeometry,
    tables: Tables,
    lists: Lists,
    dout: Array,
    per_head: Array,
    target: Target,
) -> tuple[Array, Array]:
    """Returns `excess`, `[n, *heads_shape]`, and the bounds, `[n, units, stored arrays, slots]`.

    `dout` is a table like the queries', and `per_head` is `[b, t, fields, H]`. A bound is undefined in an
    empty slot.
    """
    num_queries = len(lists.rows)
    num_slots = lists.rows.shape[-1] * geometry.piece
    operands = geometry.operands
    # A head of padding has no weights. Without it each element would need an address, in a register.
    lse, *others = (geometry.units_apart(geometry.by_unit(x)) for x in jnp.unstack(per_head, axis=2))
    padded = jnp.stack([pad_to(lse, {2: TILE}, jnp.inf), *(pad_to(x, {2: TILE}) for x in others)])

    def kernel(
        tables: Tables,
        lists: Lists,
        dout_table: Ref,
        per_head_ref: Ref,
        excess_ref: Ref,
        bounds_ref: Ref,
        q: Ref,
        dout: Ref,
        stored: list[Ref],
    ) -> None:
        work = unit_work(geometry, tables, lists, lax.axis_index("block"))
        query, _, unit = work.place
        per_head = PerHead(*(per_head_ref.at[i] for i in range(len(padded))))
        num_tiles = work.tiles()
        scale = tables.logit_scale[work.group] * LOG2_E

        def across_slots(ref: Ref) -> Array:
            return broadcast_along(load(ref.at[query, unit], PER_COLUMN), _SQUARE, 1)

        @pl.when(num_tiles > 0)
        def start() -> None:
            work.fetch_heads(tables.q, q)
            work.fetch_heads(dout_table, dout)
            work.fetch_slots(work.load_slots(0), stored)

        def step(tile: Array, excess: Array) -> Array:
            filled = work.load_slots(tile)
            following = work.load_slots(tile + 1)
            operands.wait_for_fetches()
            queries, cotangents, rows = unhoistable((q, dout, stored), tile)
            products = operands.multiply(terms_of(rows[0]), terms_of(queries, transposed=True))
            values = terms_of(rows[-1], slice(0, geometry.value_lanes))
            dweights = operands.multiply(values, terms_of(cotangents, transposed=True))
            work.threads.sync()  # Every warp is done with the keys, so the next can land meanwhile.
            pl.when(tile + 1 < num_tiles)(lambda: work.fetch_slots(following, stored))

            logits = scaled_logits(products, scale, geometry.soft_cap)
            weights = jnp.exp2(logits - across_slots(per_head.lse) * LOG2_E)
            weights = jnp.where(broadcast_along(filled, _SQUARE, 0) >= 0, weights, 0.0)
            difference = dweights - across_slots(per_head.delta)
            # A cap's slope is at most 1, so this bound holds under it too.
            largest_dlogits = weights * (jnp.abs(difference) + across_slots(per_head.slack))
            weights, difference, largest_dlogits = (
                work.for_owners(tile, x, 0.0, heads_axis=1) for x in (weights, difference, largest_dlogits)
            )
            of_keys = largest_dlogits * across_slots(per_head.largest_q)
            of_values = weights * across_slots(per_head.largest_dout)
            for i, terms in enumerate([of_keys, of_values] if len(stored) == 2 else [of_keys + of_values]):
                store(bounds_ref.at[query, unit, i, pl.ds(tile * TILE, TILE)], terms.sum(axis=1))
            return excess + weights * difference

        zeros = plgpu.layout_cast(jnp.zeros(_SQUARE, jnp.float32), MATRIX)
        store(excess_ref.at[query, unit], lax.fori_loop(jnp.int32(0), num_tiles, step, zeros).sum(axis=0))

    shapes = [(TILE,), (len(tables.stored), num_slots)]
    excess, bounds = launch(
        kernel,
        name="sparse_attention_survey",
        target=target,
        blocks=num_queries * geometry.units,
        out_type=[
            jax.ShapeDtypeStruct((num_queries, geometry.units, *shape), jnp.float32) for shape in shapes
        ],
        scratch_types=(
            geometry.buffer(operands.q_terms, geometry.lanes),
            geometry.buffer(operands.q_terms, geometry.value_lanes),
            [geometry.buffer(operands.kv_terms, lanes) for lanes in geometry.stored_lanes],
        ),
        approx_math=operands.q_terms == 1,
        auto_barriers=False,
        reduction_bytes=2048,
    )(tables, lists, dout, padded)
    return geometry.units_together(excess[..., : geometry.unit_heads]), bounds
