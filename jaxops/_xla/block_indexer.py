"""The indexer of blocks over chunks of queries, each scored a step of keys at a time, as far as it sees."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.indexer import IndexerArgs, tile_range
from jaxops._core.block_ranks import select_blocks
from jaxops._core.ranks import HIDDEN
from jaxops._core.sizes import round_up
from jaxops._core.target import Target
from jaxops._xla.lightning_indexer import KeyStep, each_sequence
from jaxops._xla.steps import as_operand, product
from jaxops._xla.top_k import select_within


def block_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    rows = math.prod(args.q.shape[1:3])
    # A CPU takes one sequence at a time, so that a short one does not wait for a long one.
    most_rows, most_ranks = (min(rows, 512), 1 << 22) if target.platform == "cpu" else (1 << 13, 1 << 25)
    if target.batch_invariant:  # The heads of one query, however wide the table is.
        most_rows, most_ranks = args.q.shape[2], args.q.shape[2] * args.capacity
    step = KeyStep.of(args, min(len(args.q) * rows, most_rows), target)
    unit = math.gcd(args.block_size, step.keys)
    return select_blocks(
        args,
        unit,
        functools.partial(_rank_units, step, unit, target),
        functools.partial(select_within, selection=args.selection, target=target),
        min(most_rows, most_ranks * unit // args.capacity),
    )


def _rank_units(step: KeyStep, unit: int, target: Target, part: IndexerArgs) -> Array:
    q = as_operand(part.q[:, :, 0], target)

    def of_sequence(index: Array, table: Array, q: Array, start: Array, end: Array) -> Array:
        ranks = step.ranks(part, table, index, lambda k: product("td,sd->ts", q, k, target))
        key = index * step.keys + jnp.arange(step.keys, dtype=jnp.int32)[None]
        ranks = jnp.where((key >= start[:, None]) & (key < end[:, None]), ranks, HIDDEN)
        return ranks.reshape(len(q), -1, unit).max(2)

    def add_step(index: Array, ranks: Array) -> Array:
        found = each_sequence(functools.partial(of_sequence, index), part.page_table, q, part.start, part.end)
        return lax.dynamic_update_slice_in_dim(
            ranks, found, index * found.shape[2], 2, allow_negative_indices=False
        )

    empty = lax.empty((*part.start.shape, round_up(part.capacity, step.keys) // unit), jnp.int32)
    return lax.fori_loop(*tile_range(part.start.ravel(), part.end.ravel(), step.keys), add_step, empty)
