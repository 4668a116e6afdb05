"""The arguments of the operators that write a KV cache and read it back."""

from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import GATHERED, Record, ResultAxes, axes, static
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.ragged import Writes

Layout = Literal["BSGD", "BGSD", "BGDS"]
"""An order of axes: sequences `B`, positions `S`, key heads `G` and channels `D`."""


class KVCacheSpec(NamedTuple):
    """What a kernel is told of a `kv_cache_update` or `kv_cache_shift` call, to say if it supports it."""

    cache: jax.ShapeDtypeStruct
    """One layer, as it is stored."""
    axis: int


class KVCacheArgs(Record):
    """A call of `kv_cache_update` or `kv_cache_shift`. The update has the cache's type, and fits in it."""

    stack: Array = axes(lambda self: f"l{self.labels}", name="cache")
    """The caches of all layers."""
    update: Array = axes(lambda self: self.labels.replace("s", GATHERED))
    step: Array = axes("B")
    """A scalar or `[B]`. A negative step writes nothing."""
    layer: Array = axes("")
    labels: str = static()
    """The labels of one layer's cache, which may have any rank."""

    @property
    def axis(self) -> int:
        """The axis of positions in one layer's cache."""
        return self.labels.index("s")

    @property
    def result_axes(self) -> ResultAxes:
        return "=cache"


class PagedLoadSpec(NamedTuple):
    """What a kernel is told of a `paged_cache_load` call, to say if it supports it."""

    layout: PageLayout
    dtype: jnp.dtype
    """The result's type."""
    scaled: bool
    max_len: int


class PagedLoadArgs(Record):
    """No array is empty, and the lengths and the layer are in range. Pages may be missing."""

    pool: Pool = axes(lambda self: self.pool.labels, name="pages")
    page_table: Array = axes("B*")
    lengths: Array = axes("B")
    layer: Array = axes("")
    scale: Array | None = axes("H")
    max_len: int = static()
    layout: Layout = static()
    dtype: jnp.dtype = static()

    @property
    def result_axes(self) -> ResultAxes:
        return self.layout.translate(str.maketrans("SGD", "sHd"))

    def on_one_device(self) -> Self:
        return self.replace(page_table=self.pool.local_table(self.page_table))


class PagedStoreSpec(NamedTuple):
    """What a kernel is told of a `paged_cache_store` call, to say if it supports it."""

    layout: PageLayout


def _by_sequence(args: "PagedStoreArgs") -> str:
    """Each copy of a pool that sequences share must get the rows of all of them."""
    return "B" if args.pool.own_pages else GATHERED


class PagedStoreArgs(Record):
    """The update has the pool's type, and each write lies inside the table. Pages may be missing."""

    pool: Pool = axes(lambda self: self.pool.labels, name="pages")
    update: Array = axes(lambda self: f"{_by_sequence(self)}*H" if self.starts is None else "*H")
    """`[B, T, G, D]`, or packed `[tokens, G, D]`."""
    page_table: Array = axes(lambda self: f"{_by_sequence(self)}*")
    starts: Array | None = axes(_by_sequence, name="q_offsets")
    """Each sequence's first row, if the rows are packed."""
    counts: Array = axes(_by_sequence)
    step: Array = axes(_by_sequence)
    layer: Array = axes("")
    layer_is_traced: bool = static(default=False)
    """Whether the caller's layer is no constant, as under `scan`. Only the speed may depend on it."""
    has_layer_axis: bool = static(default=True)
    """Whether the caller's own array has the pool's first axis. Only the speed may depend on it."""

    def rows_and_writes(self) -> tuple[Array, Writes]:
        """The update as packed rows, and where they go."""
        starts = self.starts
        if starts is None:
            starts = jnp.arange(len(self.update), dtype=jnp.int32) * self.update.shape[1]
        rows = self.update.reshape(-1, *self.update.shape[-2:])
        return rows, Writes(self.page_table, starts, self.counts, self.step)

    @property
    def result_axes(self) -> ResultAxes:
        return "=pages"

    def on_one_device(self) -> Self:
        return self.replace(page_table=self.pool.local_table(self.page_table))
