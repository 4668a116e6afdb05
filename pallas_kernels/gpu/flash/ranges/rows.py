"""The mask and the results of one warpgroup's 64 rows, each of which sees a range of keys."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.common.softmax import LOG2_E
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.flash.interfaces import KeySource, QueryRows, Scored, rescaled
from jaxops.pallas_kernels.gpu.flash.ranges import tree
from jaxops.pallas_kernels.gpu.flash.ranges.block import BlockWork
from jaxops.pallas_kernels.gpu.flash.ranges.merge_splits import (
    Outputs,
    Results,
    first_partial_row,
    merge_if_last,
    note_shares,
)
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import (
    MATRIX,
    PER_ROW,
    WARP_ROWS,
    WARPS,
    Index,
    Ref,
    broadcast_along,
    div,
    rem,
)

_TINY = float(jnp.finfo(jnp.float32).tiny)
_LANE_BITS = 0b110  # Those of a column of `MATRIX` that depend on the thread.


def _across(per_row: Array, columns: int) -> Array:
    """Repeats each row's value across `columns`. A scalar is left as it is."""
    return broadcast_along(per_row, (TILE, columns), 0) if per_row.ndim else per_row


def _columns(count: int) -> tuple[Array, Array]:
    column = plgpu.broadcasted_iota(jnp.int32, (TILE, count), 1, layout=MATRIX)
    return column & _LANE_BITS, column & ~_LANE_BITS


def _row_in_warpgroup() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)


@dataclasses.dataclass(frozen=True)
class RangeRows(QueryRows[Array]):
    """What its mask needs of a tile is `TilePages.present`."""

    work: BlockWork
    outputs: Outputs
    first_row: Array
    logit_scale: Array

    @classmethod
    def of(cls, work: BlockWork, outputs: Outputs, warpgroup: Index) -> "RangeRows":
        logit_scale = work.refs.small.read("logit_scale", work.kv_head)
        return cls(work, outputs, work.first_row + warpgroup * TILE, logit_scale)

    @property
    def source(self) -> KeySource:
        return self.work

    def fetch_queries(self, q: Ref) -> None:
        for term in range(q.shape[0]):
            self.work.threads.fetch_rows(self.work.refs.q.at[term], self._places(), q.at[term])
        # Done once for these rows, and before the loop, through which it would have to keep its registers.
        if (shares := self.outputs.shares) is not None:
            pl.when(self.first_row == self.work.first_row)(lambda: note_shares(shares, self.work.item))

    def start(self) -> Softmax:
        return Softmax.start(self._sinks())

    def look_up(self, tile: Array, size: int) -> Array:
        return self.work.look_up(tile).present

    def add_products(
        self, softmax: Softmax, products: Array, tile: Array, mask: Array, q_scale: Array | float
    ) -> Scored:
        # The scale goes into the exponent's FMA. That needs it above 0, so its sign is applied with the mask.
        cap = self.work.grid.soft_cap
        if cap is None:
            size = jnp.maximum(jnp.abs(self.logit_scale) * LOG2_E * q_scale, _TINY)
            sign = (self.logit_scale > 0).astype(jnp.float32) - (self.logit_scale < 0).astype(jnp.float32)
        else:
            scale = _across(self.logit_scale * (1 / cap) * q_scale, products.shape[1])
            products, size, sign = jnp.tanh(products * scale), jnp.float32(cap * LOG2_E), jnp.float32(1)

        def masked() -> tuple[Softmax, Array, Array]:
            return softmax.add(jnp.where(self._visible(tile, mask), products * sign, -jnp.inf), size)

        if self.work.grid.has_padded_pages:
            return Scored(*masked())
        # With the whole softmax in the branches, ptxas cannot move a later wait for wgmma ahead of it.
        needs_no_mask = self._sees_all(tile, mask) & (sign > 0)
        return Scored(*lax.cond(needs_no_mask, lambda: softmax.add(products, size), masked))

    def normalizer(self, softmax: Softmax) -> Array:
        """What only the results need is loaded after the loop, which has no register to spare."""
        return softmax.normalizer(self.work.refs.small.read("v_scale", self.work.kv_head))

    def write(self, out: Array, normalizer: Array, columns: slice) -> None:
        """A tile's lanes may be padded further than the results' are."""
        sees_keys = _across(self._bound("end", self._numbers()), out.shape[1]) > 0
        out = jnp.where(sees_keys, rescaled(out, normalizer), 0.0)

        def store(results: Results, rows: Array) -> None:
            ref = results.out.at[:, columns.start : min(columns.stop, results.out.shape[1])]
            self.work.threads.store_rows(ref, rows, out[:, : ref.shape[1]].astype(ref.dtype))

        self._to_results(store)

    def write_lse(self, softmax: Softmax) -> None:
        """Stores the natural log-sum-exp. Every loop does so last, so this also sees to the merge."""
        work = self.work
        lse = jnp.where(self._bound("end", self._numbers()) > 0, softmax.lse, self._sinks())
        self._to_results(lambda results, rows: work.threads.store_rows(results.lse, rows, lse, PER_ROW))
        if work.grid.merges_in_last_block:
            merge_if_last(work.grid, work.refs.small, self.outputs, work.item)

    def _to_results(self, store: Callable[[Results, Array], None]) -> None:
        """Calls `store` with the results that these rows go to, and their places there."""
        work, (whole, partial, _) = self.work, self.outputs
        job, member, part = work.item

        def as_whole() -> None:
            assert whole is not None
            store(whole, self._places())

        def as_part() -> None:
            assert part is not None and partial is not None
            first = first_partial_row(work.grid, job, member, part.share)
            own = self._numbers() - work.first_row
            store(partial, jnp.where(own < work.grid.tile_rows, first + own, -1))

        if part is None:
            as_whole()
        elif whole is None:
            as_part()
        else:
            lax.cond(part.is_first & part.is_last, as_whole, as_part)

    def _numbers(self) -> Array:
        return self.first_row + _row_in_warpgroup()

    def _places(self) -> Array:
        """Returns each row's place in the queries' table, or -1 for padding."""
        return self.work.grid.places(self.work.sequence, self.work.kv_head, self._numbers())

    def _sinks(self) -> Array:
        work = self.work
        heads = work.kv_head * work.grid.ratio + rem(self._numbers(), work.grid.ratio)
        sinks = work.refs.small.gather("sinks", heads, PER_ROW, work.threads)
        part = work.item.part  # A sink counts once, in the first.
        return sinks if part is None else jnp.where(part.is_first, sinks, -jnp.inf)

    def _bound(self, name: str, rows: Array) -> Array:
        """Loads each row's `"start"` or `"end"`. Few tiles need them, so they are not kept in registers."""
        queries = self.work.grid.query_of(self.work.sequence, rows)
        return self.work.refs.small.gather(name, queries, PER_ROW, self.work.threads)

    def _sees_all(self, step: Array, present: Array) -> Array:
        """Returns whether every row sees the whole tile, as they do most."""
        work = self.work
        in_range = (work.first_slot(step) >= work.common[0]) & (work.first_slot(step + 1) <= work.common[1])
        return in_range & work.grid.paging.is_whole(present)

    def _keys(self) -> tuple[Array, Array]:
        """Returns each product's key in the tile, as the bits that depend on the thread and the others."""
        return _columns(self.work.grid.paging.block_kv)

    def _visible(self, step: Array, present: Array) -> Array:
        grid = self.work.grid
        first = self.work.first_slot(step)
        own, constant = self._keys()
        key, size = own | constant, constant.shape[1]
        # The shift gives 0. Without it ptxas finds the rows' addresses before the loop, and spills them.
        rows = self._numbers() + (step >> 24)
        # With a thread's own part moved to the bounds, the keys take no registers.
        start, end = (_across(self._bound(name, rows) - first, size) - own for name in ("start", "end"))
        visible = (constant >= start) & (constant < end) & grid.paging.is_present(present, key)
        if grid.has_tree:
            visible &= tree.look_up(self.work, rows, step)
        if grid.has_padded_pages:
            visible &= rem(first + key, grid.paging.page_rows) < grid.page_size
        return visible


class RowsByWarp(RangeRows):
    """For `portable_decode`: each warp has the same 16 rows, and its own keys. The first stands for all."""

    def start(self) -> Softmax:
        return Softmax.start(jnp.where(_row_in_warpgroup() < WARP_ROWS, self._sinks(), -jnp.inf))

    def _numbers(self) -> Array:
        return self.first_row + (_row_in_warpgroup() & (WARP_ROWS - 1))

    def _keys(self) -> tuple[Array, Array]:
        each = self.work.grid.paging.block_kv // WARPS
        own, constant = _columns(each)
        return own | _across(div(_row_in_warpgroup(), WARP_ROWS) * each, each), constant

    def _to_results(self, store: Callable[[Results, Array], None]) -> None:
        is_first = _row_in_warpgroup() < WARP_ROWS
        super()._to_results(lambda results, rows: store(results, jnp.where(is_first, rows, -1)))
