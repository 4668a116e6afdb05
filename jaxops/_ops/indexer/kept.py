"""`keep_first` and `keep_last`, which no implementation knows of.

A query's range is cut in three. The implementation selects all of the two ends, and the best of the middle.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.args.top_k import Selection
from jaxops._core.ranks import HIDDEN, rank
from jaxops._core.sizes import ceil_div

Found = tuple[Array, Array]


class Request(NamedTuple):
    """What a call asks for, counted in keys, or in an indexer of blocks in blocks."""

    selection: Selection
    keep_first: int = 0
    keep_last: int = 0
    block_size: int = 1

    @property
    def kept(self) -> int:
        return self.keep_first + self.keep_last


def select(run: Callable[[IndexerArgs], Found], request: Request, args: IndexerArgs) -> Found:
    """Takes one device's arrays. `run` is the implementation."""
    if args.candidates is not None:
        args = args.replace(candidates=_distinct(args.candidates))
    if not request.kept:
        return run(args)

    size = args.block_size if args.selects_blocks else 1
    first, last = (min(x, ceil_div(args.capacity, size)) for x in (request.keep_first, request.keep_last))
    middle_start = jnp.clip((args.start // size + first) * size, args.start, args.end)
    middle_end = jnp.clip((ceil_div(args.end, size) - last) * size, middle_start, args.end)

    def all_of(start: Array, end: Array, count: int) -> Found:
        part = args.within(start, end).replace(selection=Selection(count, sorted=False))
        if args.candidates is not None:  # So that these too cost the same at any length.
            listed = start[..., None] + jnp.arange(count, dtype=jnp.int32)[None, None]
            part = part.replace(candidates=listed, block_size=1)
        return run(part)

    free = Selection(request.selection.k - request.kept, sorted=False)
    parts = [all_of(args.start, middle_start, request.keep_first)] if request.keep_first else []
    if free.k:
        parts.append(run(args.within(middle_start, middle_end).replace(selection=free)))
    if request.keep_last:
        parts.append(all_of(middle_end, args.end, request.keep_last))
    scores, indices = (jnp.concatenate(x, -1) for x in zip(*parts, strict=True))
    return in_order(scores, indices, request.selection.sorted)


def in_order(scores: Array, indices: Array, best_first: bool) -> Found:
    """Sorts lists whose indices rise, but for the empty slots, which go last."""
    key = -jnp.where(indices >= 0, rank(scores) if best_first else 0, HIDDEN)
    _, scores, indices = lax.sort((key, scores, indices), num_keys=1, is_stable=True)
    return scores, indices


def _distinct(candidates: Array) -> Array:
    """The same blocks in rising order, with -1 in the place of each repeat."""
    rising = jnp.sort(candidates, -1)
    previous = jnp.pad(rising[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=-1)
    return jnp.where(rising == previous, -1, rising)
