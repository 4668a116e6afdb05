"""The paged operators on pages that are sharded by position, as in `page_share.py`.

Each function renumbers a call for one device's own tokens, runs the implementation on those, and joins the
devices' results. By then the masks are ranges and lists, so none of them needs code here but the tree.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.attention import PagedAttentionArgs, PagedAttentionSpec
from jaxops._core.args.cache import PagedLoadArgs, PagedLoadSpec, PagedStoreArgs
from jaxops._core.args.indexer import IndexerArgs, IndexerSpec
from jaxops._core.args.record import Record
from jaxops._core.args.sparse import PagedSparseAttentionArgs, PagedSparseSpec
from jaxops._core.args.top_k import Selection
from jaxops._core.key_lists import KeyLists
from jaxops._core.merge import merge
from jaxops._core.pool import PageLayout, Pool, is_pool
from jaxops._core.ragged import find_runs
from jaxops._core.ranks import HIDDEN, rank
from jaxops._core.sizes import ceil_div
from jaxops._parallel.page_share import PageShare, layout_of_share

Args = TypeVar("Args", bound=Record)
Result = TypeVar("Result")
Spec = TypeVar("Spec")
_Pair = tuple[Array, Array]


def run_on_share(run: Callable[[Args], Result], args: Args, share: PageShare) -> Result:
    """What the implementation `run` would give on whole pages. `args` count whole sequences."""
    own = jax.tree.map(lambda x: share.own_pool(x) if is_pool(x) else x, args, is_leaf=is_pool)
    return _BY_RECORD[type(args)](run, own, share)


def spec_of_share(spec: Spec, devices: int) -> Spec:
    """The spec of the call that `run_on_share` makes."""
    if devices == 1:
        return spec
    own = jax.tree.map(lambda x: layout_of_share(x, devices) if isinstance(x, PageLayout) else x, spec)
    match own:
        case PagedLoadSpec():
            own = own._replace(max_len=ceil_div(own.max_len, devices))
        case PagedAttentionSpec():
            own = own._replace(rule=None)
        case PagedSparseSpec(sparse=sparse):
            units = _Units.of(sparse.block_size, own.layouts[0].page_size, devices)
            entries = sparse.slots // sparse.block_size * units.per_block
            sparse = sparse._replace(slots=entries, rows=sparse.rows // devices)
            own = own._replace(sparse=sparse.with_lists(units.size, sparse.per_group, units.size > 1))
        case IndexerSpec():
            units = _Units.of(own.block_size, own.k.page_size, devices)
            selection = Selection(own.selection.k * (1 if own.listed else units.per_block), sorted=False)
            own = own._replace(block_size=units.size, selection=selection)
    return own


class _Units(NamedTuple):
    """A block of keys may lie on several devices. It is cut into *units*, each of which lies on one."""

    size: int
    per_block: int
    """The most units that one device has of a block."""

    @classmethod
    def of(cls, block_size: int, share_size: int, devices: int) -> Self:
        size = math.gcd(block_size, share_size)
        pages, rest = divmod(block_size, share_size * devices)
        return cls(size, (pages * share_size + min(rest, share_size)) // size)


def _own_lists(share: PageShare, blocks: Array, block_size: int, entries: int) -> tuple[Array, int]:
    """This device's units of the listed blocks, in rising order, and their size. The table has `entries`."""
    units = _Units.of(block_size, share.size, share.devices)
    listed = KeyLists(blocks, block_size, None, entries * share.page_size).cut(units.size).indices
    own = share.in_units(units.size).to_own(listed)
    # Without a sign -1 goes last, and a kernel stops after a list's last filled tile.
    rising = jnp.sort(own.astype(jnp.uint32), -1, stable=False).astype(jnp.int32)
    return rising[..., : blocks.shape[-1] * units.per_block], units.size


def _store(run: Callable[[PagedStoreArgs], Pool], args: PagedStoreArgs, share: PageShare) -> Pool:
    """Each sequence's own rows move to the front of its rows. Nothing is sent."""
    rows, writes = args.rows_and_writes()
    step = share.count_before(args.step)
    counts = share.count_before(args.step + args.counts) - step
    sequence, index, _ = find_runs(writes.starts, counts, len(rows))
    source = (writes.starts - args.step)[sequence] + share.to_positions(step[sequence] + index)
    update = rows.at[source].get(mode="clip").reshape(args.update.shape)
    return args.pool.with_data(run(args.replace(update=update, step=step, counts=counts)).data)


def _load(run: Callable[[PagedLoadArgs], Array], args: PagedLoadArgs, share: PageShare) -> Array:
    pages, axis = ceil_div(args.max_len, share.page_size), args.layout.index("S")
    own = run(args.replace(lengths=share.count_before(args.lengths), max_len=pages * share.size))
    by_page = own.reshape(*own.shape[:axis], pages, share.size, *own.shape[axis + 1 :])
    whole = lax.collapse(share.gather(by_page, axis + 1), axis, axis + 2)
    return lax.slice_in_dim(whole, 0, args.max_len, axis=axis)


def _attend(run: Callable[[PagedAttentionArgs], _Pair], args: PagedAttentionArgs, share: PageShare) -> _Pair:
    start, end = share.own_range(args.start, args.end)
    lengths, sinks = share.count_before(args.lengths), _own_sinks(share, args.sinks)
    own = args.replace(lengths=lengths, start=start, end=end, sinks=sinks, rule=None)
    if args.tree_mask is not None:
        # The mask's columns stand for the last `q_lengths` own tokens. Some are from before the step.
        columns = own.step_starts[:, None] + jnp.arange(args.tree_mask.shape[2], dtype=jnp.int32)[None]
        row = (share.to_positions(columns) - args.step_starts[:, None])[:, None]
        on_branch = jnp.take_along_axis(args.tree_mask, row, 2, mode="fill", fill_value=False)
        own = own.replace(tree_mask=((row < 0) | on_branch) & (end > 0)[..., None])
    return _merged(share, *run(own))


def _attend_to_lists(
    run: Callable[[PagedSparseAttentionArgs], _Pair], args: PagedSparseAttentionArgs, share: PageShare
) -> _Pair:
    indices, size = _own_lists(share, args.indices, args.block_size, args.page_table.shape[1])
    lengths, sinks = share.count_before(args.lengths), _own_sinks(share, args.sinks)
    own = args.replace(indices=indices, block_size=size, lengths=lengths, sinks=sinks)
    if args.key_range is not None:
        own = own.replace(key_range=jnp.stack(share.own_range(*jnp.unstack(args.key_range, axis=-1)), -1))
        if size == 1:  # Single keys come with no range.
            own = own.replace(indices=own.lists().keys(), key_range=None)
    return _merged(share, *run(own))


def _own_sinks(share: PageShare, sinks: Array) -> Array:
    """A sink counts once, so it is the first device's."""
    return jnp.where(share.first_slot == 0, sinks, -jnp.inf)


def _merged(share: PageShare, out: Array, lse: Array) -> _Pair:
    def join(outs: Array, lses: Array) -> _Pair:
        merged, total = merge(jnp.unstack(outs), jnp.unstack(lses))
        return merged.astype(out.dtype), total

    merged, total = share.combine(join, (out, lse), lse.shape)
    return merged, total


def _select(run: Callable[[IndexerArgs], _Pair], args: IndexerArgs, share: PageShare) -> _Pair:
    """A key that is among the best of all is among the best of its device, and so is a block's best unit."""
    block_size = args.block_size if args.selects_blocks else 1  # That of what is selected.
    units = _Units.of(block_size, share.size, share.devices)
    own = args.within(*share.own_range(args.start, args.end))
    own = own.replace(selection=Selection(args.selection.k * units.per_block, False), block_size=units.size)
    if args.candidates is not None:
        candidates, size = _own_lists(share, args.candidates, args.block_size, args.page_table.shape[1])
        own = own.replace(candidates=candidates, block_size=size)
    scores, found = run(own)
    indices = share.in_units(units.size).to_positions(found) // (block_size // units.size)
    join = functools.partial(_best, args.selection, has_repeats=units.size < block_size)
    scores, indices = share.combine(join, (scores, indices), scores.shape[:-1])
    return scores, indices


def _best(selection: Selection, scores: Array, indices: Array, has_repeats: bool) -> _Pair:
    """The best of the devices' `[devices, rows, n]` lists. Among equal scores the lowest index wins."""
    scores, indices = (lax.collapse(x.swapaxes(0, 1), 1) for x in (scores, indices))
    if has_repeats:  # A block counts once, with the score of its best unit.
        indices, _, scores = lax.sort((indices, -rank(scores), scores), num_keys=2)
        previous = jnp.pad(indices[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        indices = jnp.where(indices == previous, -1, indices)
    order = -jnp.where(indices >= 0, rank(scores), HIDDEN)
    _, indices, scores = (x[:, : selection.k] for x in lax.sort((order, indices, scores), num_keys=2))
    if not selection.sorted:
        _, indices, scores = lax.sort((indices.astype(jnp.uint32), indices, scores), num_keys=1)
    return jnp.where(indices >= 0, scores, -jnp.inf), indices


_BY_RECORD: dict[type[Record], Callable[..., Any]] = {
    PagedStoreArgs: _store,
    PagedLoadArgs: _load,
    PagedAttentionArgs: _attend,
    PagedSparseAttentionArgs: _attend_to_lists,
    IndexerArgs: _select,
}
