"""The mask and the results of one unit's rows, which see the filled slots of their list."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.soft_cap import scaled_logits
from jaxops.pallas_kernels.common.softmax import LOG2_E
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.flash.interfaces import KeySource, QueryRows, Scored, rescaled
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import PER_COLUMN, PER_ROW, Index, Ref, broadcast_along, div
from jaxops.pallas_kernels.gpu.sparse.piece_work import SharedWork
from jaxops.pallas_kernels.gpu.sparse.plan import UnitWork, without_empty_slots


class _Mask(NamedTuple):
    slots: Array
    logit_scale: Array


@dataclasses.dataclass(frozen=True)
class ListRows(QueryRows[_Mask]):
    work: UnitWork
    v_scale: Ref
    sinks: Ref
    lse: Ref
    out: Ref

    @property
    def source(self) -> KeySource:
        return self.work

    @property
    def place(self) -> tuple[Index, ...]:
        """Where this unit's heads are in the results."""
        return (*self.work.place[:2], self.work.heads_place)

    def fetch_queries(self, q: Ref) -> None:
        self.work.fetch_heads(self.work.tables.q, q)

    def start(self) -> Softmax:
        return Softmax.start(self.work.load_per_head(self.sinks.at[self.place[1:]], PER_ROW, 0.0))

    def look_up(self, tile: Array, size: int) -> _Mask:
        return _Mask(
            self.work.load_slots(tile, size, PER_COLUMN), self.work.tables.logit_scale[self.work.group]
        )

    def add_products(
        self, softmax: Softmax, products: Array, tile: Array, mask: _Mask, q_scale: Array | float
    ) -> Scored:
        work = self.work
        scale = mask.logit_scale * LOG2_E * q_scale
        scale = broadcast_along(scale, products.shape, 0) if scale.ndim else scale
        logits = without_empty_slots(scaled_logits(products, scale, work.geometry.soft_cap), mask.slots)
        if not isinstance(work, SharedWork):
            return Scored(*softmax.add(logits))
        entry = div(tile, TILE // products.shape[1])
        return Scored(*softmax.add(work.for_owners(entry, logits, -jnp.inf)), work.owns(entry, PER_ROW))

    def normalizer(self, softmax: Softmax) -> Array:
        return softmax.normalizer(self.v_scale[self.work.group])

    def write(self, out: Array, normalizer: Array, columns: slice) -> None:
        self.work.store_heads(self.out.at[(*self.place, slice(None), columns)], rescaled(out, normalizer))

    def write_lse(self, softmax: Softmax) -> None:
        self.work.store_per_head(self.lse.at[self.place], softmax.lse)
