"""The indexer over chunks of queries, each scored a block of keys at a time, over its visible keys only.

A CPU takes blocks whose products stay in its cache between the matmul and the sum over heads. An
accelerator takes larger ones, since each trip costs it kernel launches. XLA orders a product's sums by its
shape, so for `batch_invariant()` each query is a chunk, and a step's size does not follow the table's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import listed_ranks
from jaxops._core.args.indexer import IndexerArgs, tile_range
from jaxops._core.args.top_k import Selection
from jaxops._core.chunks import chunk_shape
from jaxops._core.config import config_for, setting
from jaxops._core.ranks import HIDDEN, rank, unrank
from jaxops._core.sizes import ceil_div, floor_pow2, round_up
from jaxops._core.target import Target
from jaxops._xla import listed_keys
from jaxops._xla.steps import as_operand, piece_of_page, product
from jaxops._xla.top_k import select, select_within


@dataclasses.dataclass(frozen=True)
class Config:
    keys: int | None = setting(None, (512, 2048, 8192))
    """The keys of one step. By default it depends on the device and the chunk."""


def lightning_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    if args.candidates is not None:
        select_slots = functools.partial(select_within, selection=args.selection, target=target)
        return listed_ranks.select_keys(args, listed_keys.ranker(args, target), select_slots)
    heads = args.q.shape[2]
    on_cpu = target.platform == "cpu"
    most_scores, most_rows = (1 << 22, 2048) if on_cpu else (1 << 25, 1 << 15)
    most_queries = max(min(most_scores // args.capacity, most_rows // heads), 1)
    sequences, queries = chunk_shape(args.q.shape, 1 if target.batch_invariant else most_queries)
    sequences = 1 if on_cpu else sequences
    step = KeyStep.of(args, sequences * queries * heads, target)
    return args.in_chunks(functools.partial(_index_chunk, args.selection, step, target), sequences, queries)


class KeyStep(NamedTuple):
    """The keys that are multiplied at once: so many pieces, each from one page."""

    piece: int
    pieces: int

    @classmethod
    def of(cls, args: IndexerArgs, rows: int, target: Target) -> Self:
        """`rows` is how many heads of queries meet them."""
        most_products, most_keys = (1 << 19, 8192) if target.platform == "cpu" else (1 << 26, 16384)
        keys = config_for(Config, target).keys or min(max(floor_pow2(most_products // rows), 64), most_keys)
        if target.batch_invariant:
            piece = piece_of_page(keys, args.k)
            return cls(piece, max(keys // piece, 1))
        page = args.k.layout
        if args.page_table.shape[1] == 1 and page.page_size > keys and page.rows == page.page_size:
            piece = keys  # In a sequence's only page a piece may end anywhere.
        else:
            piece = piece_of_page(keys, args.k)
        return cls(piece, max(min(keys, args.capacity) // piece, 1))

    @property
    def keys(self) -> int:
        return self.piece * self.pieces

    def ranks(self, part: IndexerArgs, table: Array, step: Array, score: Callable[[Array], Array]) -> Array:
        """Those of `score(the keys of one step of one sequence)`, `[queries, keys]`."""
        piece, page_size = self.piece, part.k.layout.page_size
        position = step * self.keys + jnp.arange(self.pieces, dtype=jnp.int32) * piece
        entry, slot = jnp.divmod(position, page_size)
        page = table.at[entry].get(mode="clip")
        k = part.k.read_pieces(part.layer, page, slot, piece)[0]
        if page_size % piece:  # The last piece was moved back to fit.
            k = jnp.roll(k, jnp.minimum(page_size - piece - slot[0], 0), 0)
        scores = score(k)
        if part.k_scale is not None:
            slots = slot[:, None] + jnp.arange(piece, dtype=jnp.int32)[None]
            scores *= listed_ranks.gather_scales(part.k_scale, part.layer, page[:, None], slots).reshape(
                1, -1
            )
        exists = jnp.repeat((page >= 0) & (page < part.k.pages), piece)
        return jnp.where(exists[None], rank(scores), HIDDEN)


def _index_chunk(
    selection: Selection, step: KeyStep, target: Target, part: IndexerArgs
) -> tuple[Array, Array]:
    sequences, queries = part.start.shape
    keys = step.keys
    first, stop = tile_range(part.start, part.end, keys)
    q = as_operand(part.q, target)

    def score(block: Array, first: Array, table: Array, q: Array, weights: Array) -> Array:
        def sum_heads(k: Array) -> Array:
            return (jnp.maximum(product("thd,sd->ths", q, k, target), 0) * weights[..., None]).sum(1)

        return step.ranks(part, table, first + block, sum_heads)

    def score_block(block: Array, ranks: Array) -> Array:
        scored = each_sequence(functools.partial(score, block), first, part.page_table, q, part.head_weights)
        return lax.dynamic_update_slice_in_dim(ranks, scored, block * keys, 2, allow_negative_indices=False)

    # Column 0 is the first key of each sequence's first block.
    blocks = (stop - first).max()
    width = round_up(part.capacity, keys)
    ranks = lax.fori_loop(0, blocks, score_block, lax.empty((sequences, queries, width), jnp.int32))
    origin = (first * keys)[:, None, None]

    def select_first(width: int) -> tuple[Array, Array]:
        key = origin + jnp.arange(width, dtype=jnp.int32)[None, None]
        visible = (key >= part.start[..., None]) & (key < part.end[..., None])
        return select(lax.collapse(jnp.where(visible, ranks[..., :width], HIDDEN), 0, 2), selection, target)

    # The selection's time follows its static width, so there are a few to choose from.
    widths = sorted({min(max(ceil_div(width, n), selection.k, keys), width) for n in (1, 2, 8, 64)})
    choice = (blocks * keys > jnp.array(widths, jnp.int32)).sum()
    best = lax.switch(choice, [functools.partial(select_first, width) for width in widths])
    best, indices = (x.reshape(sequences, queries, -1) for x in best)
    return jnp.where(indices >= 0, unrank(best), -jnp.inf), jnp.where(indices >= 0, indices + origin, -1)


def each_sequence(fn: Callable[..., Array], *operands: Any) -> Array:
    """`vmap`, except that one sequence keeps its slices, which `vmap` would turn into gathers."""
    if len(operands[0]) > 1:
        return jax.vmap(fn)(*operands)
    return fn(*jax.tree.map(lambda x: x[0], operands))[None]
