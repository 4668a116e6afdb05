"""What a family gives a forward loop: where the keys come from, and what to do with 64 rows' products."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.flash.geometry import TILE, TileGeometry
from jaxops.pallas_kernels.gpu.lib.operands import Operands, Tile
from jaxops.pallas_kernels.gpu.lib.scaled_table import ScaledTable, Table
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, broadcast_along

Mask = TypeVar("Mask")
"""What a tile's mask needs from global memory."""


@dataclasses.dataclass(frozen=True)
class KeySource(abc.ABC):
    """The tiles that a block goes through, each of `size` slots: from a list, or from a page table."""

    geometry: TileGeometry

    @property
    @abc.abstractmethod
    def stored(self) -> Sequence[Table]:
        """The keys, and the values if they are stored apart."""

    @abc.abstractmethod
    def tiles(self, size: int = TILE) -> Array:
        """Returns how many tiles there are."""

    @abc.abstractmethod
    def load_slots(self, tile: Index, size: int = TILE) -> Array:
        """Returns a tile's slots in `PER_ROW`. It may be asked for the tile after the last."""

    def rows_of(self, slots: Array) -> Array:
        """Returns the slots' rows in the tables, or -1 for an empty one."""
        return slots

    @property
    def operands(self) -> Operands:
        return self.geometry.operands

    @property
    def threads(self) -> ModuleType:
        return self.operands.threads

    def meet(self, barrier: Ref, warpgroups: int) -> None:
        """Waits for every warp of the block. `barrier` counts its warpgroups."""
        if warpgroups == 1:
            self.threads.sync()
        else:
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)

    def fetch_slots(self, slots: Array, buffers: list[Ref], columns: pl.Slice | slice | None = None) -> None:
        """Starts to copy the keys and the values of a tile of slots. An empty one gets zeros."""
        rows = self.rows_of(slots)
        fetch = self.threads.fetch_plain_rows if self.operands.staged else self.threads.fetch_rows
        if self.geometry.widens_in_place:
            fetch = self.threads.fetch_narrow_rows
        for table, buffer in zip(self.stored, buffers, strict=True):
            if isinstance(table, ScaledTable):
                self.threads.fetch_codes(table, rows, buffer, 0 if columns is None else columns.start)
                continue
            for term in range(table.shape[0]):
                fetch(
                    table.at[term] if columns is None else table.at[term, :, columns], rows, buffer.at[term]
                )


class Scored(NamedTuple):
    """A tile's step of the softmax. The first three are what `Softmax.add` returns."""

    softmax: Softmax
    rescale: Array
    weights: Array
    takes_part: Array | None = None
    """In `PER_ROW`, 0 for a row that the tile must not touch, even with a NaN. None if there is none."""


class QueryRows(abc.ABC, Generic[Mask]):
    """The steps of a forward pass over 64 rows, apart from the products and the waits."""

    @property
    @abc.abstractmethod
    def source(self) -> KeySource: ...

    @abc.abstractmethod
    def fetch_queries(self, q: Ref) -> None:
        """Starts to copy them into `q`, `[terms, 64, lanes]`."""

    @abc.abstractmethod
    def start(self) -> Softmax: ...

    @abc.abstractmethod
    def look_up(self, tile: Array, size: int) -> Mask:
        """Loads what `add_products` needs to mask a tile, while that is on its way."""

    @abc.abstractmethod
    def add_products(
        self, softmax: Softmax, products: Array, tile: Array, mask: Mask, q_scale: Array | float
    ) -> Scored:
        """Takes a tile's `q · k`. `q_scale` is from `Operands.fit_queries`."""

    @abc.abstractmethod
    def normalizer(self, softmax: Softmax) -> Array: ...

    @abc.abstractmethod
    def write(self, out: Array, normalizer: Array, columns: slice) -> None: ...

    @abc.abstractmethod
    def write_lse(self, softmax: Softmax) -> None: ...


ForEachRows = Callable[[Callable[[QueryRows[Mask]], None]], None]
"""Calls its argument on each set of rows that a block attends, and has the block meet between two."""


def rescaled(out: Array, factor: Array) -> Array:
    return out * broadcast_along(factor, out.shape, 0)


def add_values(
    operands: Operands, out: Array, scored: Scored, weights: Sequence[Array], values: Sequence[Tile]
) -> Array:
    """Returns the output after one more tile. `weights` are the terms of `scored.weights`."""
    if scored.takes_part is None:
        return operands.multiply(weights, values, rescaled(out, scored.rescale))
    added = operands.multiply(weights, values)
    takes_part = broadcast_along(scored.takes_part, out.shape, 0) > 0
    return jnp.where(takes_part, rescaled(out, scored.rescale) + added, out)
