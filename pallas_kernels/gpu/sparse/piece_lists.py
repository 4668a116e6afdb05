"""The lists of a call that selects blocks, with one entry for each piece: a run of keys within one tile.

A piece is its first row, and a bit for each of its slots. The kernels work out the other rows themselves.

Where a piece fills a tile and a key head has few query heads, neighbouring queries share a unit. Their lists
are merged, so that a piece that several of them chose is fetched and multiplied once.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.sparse import PagedSparseAttentionArgs, SparseAttentionArgs
from jaxops._core.chunks import Chunk
from jaxops._core.key_lists import KeyLists
from jaxops._core.sizes import pad_to, round_up
from jaxops.pallas_kernels.common.bits import WORD
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.lib.tiles import Index
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.plan import Lists, in_parts

_LAST = 2**31 - 1


def lists_of_chunk(
    geometry: SparseGeometry, args: SparseAttentionArgs, chunk: Chunk, parts: int = 1
) -> Lists:
    if geometry.piece == 1:
        return Lists.of_chunk(args, chunk, parts)
    _, num_keys, num_groups, _ = args.k.shape

    def rows_of(keys: Array) -> Array:
        return (lax.broadcasted_iota(jnp.int32, keys.shape, 0) * num_keys + keys) * num_groups

    first_sequence, first_query = chunk.corner
    units_before = (first_sequence * args.q.shape[1] + first_query) // geometry.sharers
    origin = (units_before, first_sequence * num_keys * num_groups)
    return _of_pieces(geometry, args.lists(chunk), rows_of, parts, origin)


def lists_of_pages(geometry: SparseGeometry, args: PagedSparseAttentionArgs, parts: int) -> Lists:
    _, num_pages, num_groups, page_size, _ = args.k.shape

    def rows_of(positions: Array) -> Array:
        page, offset = args.locate(positions)
        return jnp.where(page >= 0, (args.layer * num_pages + page) * (num_groups * page_size) + offset, -1)

    if geometry.piece == 1:
        return Lists.of(rows_of(args.lists().keys()), parts)
    return _of_pieces(geometry, args.lists(), rows_of, parts, (0, 0))


def slot_rows(geometry: SparseGeometry, lists: Lists) -> Array:
    """Returns what `lists.rows` would be with an entry for each slot."""
    if lists.filled is None:
        return lists.rows[...]

    def spread(x: Array, times: int) -> tuple[Array, Array]:
        x = jnp.broadcast_to(x[..., None], (*x.shape, times))
        within = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
        return lax.collapse(x, x.ndim - 2), lax.collapse(within, x.ndim - 2)

    first, offset = spread(lists.rows[...], geometry.piece)
    word, bit = spread(lists.filled[...], WORD)
    return jnp.where((word >> bit) & 1 == 1, first + offset * geometry.token_stride, -1)


def _of_pieces(
    geometry: SparseGeometry,
    keys: KeyLists,
    rows_of: Callable[[Array], Array],
    parts: int,
    origin: tuple[Index, Index],
) -> Lists:
    """`rows_of` gives the rows of keys in the first key head, or -1 for one that is not stored."""
    first, start, end = keys.cut(geometry.piece).spans()
    rows = jnp.where(end > start, rows_of(first), -1)
    start, end = (jnp.where(rows >= 0, x - first, 0) for x in (start, end))
    owners = None
    if geometry.sharers > 1:
        rows, start, end, owners = _merged(rows, start, end, geometry.sharers, parts)
        owners = in_parts(owners, parts, 1, 0)
    start, end = (in_parts(x, parts, TILE // geometry.piece, 0) for x in (start, end))
    lists = Lists.of(rows, parts, origin, geometry.piece)
    return lists._replace(filled=_as_bits(start, end, geometry.piece), owners=owners)


def _as_bits(start: Array, end: Array, piece: int) -> Array:
    """Returns words with a bit for each slot, which is set from each piece's `start` to its `end`."""
    if piece > WORD:
        start, end = (
            lax.collapse(jnp.stack([x, x - WORD], -1).clip(0, WORD), x.ndim - 1) for x in (start, end)
        )
    size = min(piece, WORD)
    start, end = (x.reshape(*x.shape[:-1], -1, WORD // size) for x in (start, end))
    place = lax.broadcasted_iota(jnp.int32, start.shape, start.ndim - 1) * size
    ones = lax.shift_right_logical(jnp.full_like(start, -1), WORD - (end - start))
    return jnp.where(end > start, ones << (place + start), 0).sum(-1, dtype=jnp.int32)


def _merged(rows: Array, start: Array, end: Array, sharers: int, parts: int) -> list[Array]:
    """Joins the lists of each `sharers` queries, and returns them with each entry's owners, a bit for each.

    Two entries become one only if they have the same keys, and different owners: a repeat counts each time.
    """

    def side_by_side(x: Array) -> Array:
        x = pad_to(x, {1: round_up(x.shape[1], sharers)}, _LAST)
        x = jnp.moveaxis(x.reshape(len(x), -1, sharers, *x.shape[2:]), 2, -2)
        x = lax.collapse(x, x.ndim - 2)
        return pad_to(x, {-1: round_up(x.shape[-1], parts)}, _LAST)

    owner = lax.broadcasted_iota(jnp.int32, rows.shape, 1) % sharers
    entries = (jnp.where(rows >= 0, rows, _LAST), start << 16 | end << 8 | owner)
    rows, marks = lax.sort(tuple(map(side_by_side, entries)), num_keys=2, is_stable=False)
    earlier_row, earlier_marks = (jnp.roll(x, 1, -1) for x in (rows, marks))
    joins = (rows == earlier_row) & (marks >> 8 == earlier_marks >> 8) & (marks > earlier_marks)
    # The first entry cannot join the last, whose marks are the greatest of any with the same row.
    size = rows.shape[-1]
    place = jnp.cumsum(~joins, -1, jnp.int32) - 1
    # The merged entries are dealt out in turn, so that the parts get equal work.
    place = place % parts * (size // parts) + place // parts
    place += jnp.arange(0, rows.size, size, dtype=jnp.int32).reshape(*rows.shape[:-1], 1)
    merged = jnp.zeros(rows.size, jnp.int32).at[jnp.where(rows < _LAST, place, rows.size)]
    results = (
        merged.max(rows + 1, mode="drop") - 1,
        merged.max(marks, mode="drop"),
        merged.add(1 << (marks & 0xFF), mode="drop"),
    )
    rows, marks, owners = (x.reshape(place.shape) for x in results)
    return [rows, marks >> 16, (marks >> 8) & 0xFF, owners]
