"""Stands in for `threads` in the interpreter, with the same meanings, on whole refs and with no waiting."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxops._core.scaled_rows import CodeLayout, from_codes
from jaxops._core.sizes import pad_to
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout
from jaxops.pallas_kernels.gpu.lib.operands import Tile
from jaxops.pallas_kernels.gpu.lib.scaled_table import ScaledTable
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref


def blocks_for(items: int) -> int:
    """Returns 1. The interpreter has no atomics, so one block does everything."""
    return 1


def for_own_items(
    items: int, work: Callable[[Array], None], between: Callable[[], None] | None = None
) -> None:
    @pl.loop(0, items)
    def _(item: Array) -> None:
        work(item)
        if between:
            between()


def programs_for(warpgroups: int) -> int:
    """Returns 1, for the same reason. That one program holds the rows of all the warpgroups."""
    return 1


def sync(warpgroups: int = 1) -> None:
    pass


wait_for_staging = wait_for_additions = end_group_of_fetches = sync


def wait_for_own_fetches(but_groups: int = 0) -> None:
    pass


def stop_unless_aligned(ref: Ref) -> None:
    pass


def _where(ref: Ref, index: Array, mask: Array | None) -> Any:
    flat = ref[...].reshape(-1)
    return flat.at[index if mask is None else jnp.where(mask, index, len(flat))]


def gather(ref: Ref, index: Array, layout: RegisterLayout, mask: Array | None = None) -> Array:
    values = _where(ref, index, mask).get(mode="fill", wrap_negative_indices=False)
    return values if mask is None else jnp.where(mask, values, jnp.zeros_like(values))


def scatter(ref: Ref, index: Array, values: Array, layout: RegisterLayout, mask: Array | None = None) -> None:
    ref[...] = _where(ref, index, mask).set(values, mode="drop").reshape(ref.shape)


def count(ref: Ref, index: Array, layout: RegisterLayout, mask: Array) -> None:
    ref[...] = _where(ref, index, mask).add(1, mode="drop").reshape(ref.shape)


def prefix_sum(x: Array, scratch: Ref) -> tuple[Array, Array]:
    return jnp.cumsum(x, dtype=x.dtype).reshape(x.shape) - x, x.sum(dtype=x.dtype)


def fetch_rows(source: Ref, rows: Array, tile: Ref, widest_swizzle: int = 128) -> None:
    rows = rows[: tile.shape[0]]
    found = jnp.where(rows[:, None] >= 0, source[...].at[rows].get(mode="fill"), jnp.zeros((), source.dtype))
    tile[...] = pad_to(found, {1: tile.shape[1]}).view(tile.dtype)


fetch_plain_rows = fetch_rows


def accumulate_onto(accumulator: Ref, start: Array) -> Callable[[], Array]:
    """The interpreter cannot write to an accumulator, which starts as zeros."""
    return lambda: start + accumulator[...]


def fetch_narrow_rows(source: Ref, rows: Array, tile: Ref) -> None:
    found = source[...].at[rows].get(mode="fill").astype(tile.dtype)
    tile[...] = jnp.where(rows[:, None] >= 0, found, 0)


def widen_rows(tile: Ref, stored: DTypeLike) -> None:
    pass


def fetch_codes(table: ScaledTable, rows: Array, tile: Ref, first: int = 0) -> None:
    terms, height, width = tile.shape
    rows = rows[:height]
    values = table.layout.decode(table.codes[...].at[rows].get(mode="fill"))
    if table.scales is not None:
        values = from_codes(values, table.scales[...].at[rows].get(mode="fill"))
    values = pad_to(jnp.where(rows[:, None] >= 0, values[:, first : first + width], 0), {1: width})
    for term in range(terms):
        tile[term] = values.astype(tile.dtype)
        values -= values.astype(tile.dtype).astype(jnp.float32)


def widen_codes(layout: CodeLayout, tile: Ref, converts_fp8: bool, first: int = 0) -> None:
    pass


def mma(total: Array, a: Sequence[Tile | Array], b: Tile) -> Array:
    def read(x: Tile | Array) -> Array:
        if isinstance(x, Tile):
            return read(x.ref[...].T if x.transposed else x.ref[...])[:, x.columns]
        return x.astype(jnp.float32)

    return total + jnp.matmul(sum(map(read, a[1:]), read(a[0])), read(b), precision="highest")


def store_rows(
    ref: Ref, rows: Array, values: Array, layout: RegisterLayout = None, first_column: Index = 0
) -> None:
    """Writes no other row, so that races are found. Each write is slow, so a full run of rows is one."""
    if values.shape[1:] != ref.shape[1:]:
        ref = ref.at[:, pl.ds(first_column, values.shape[1])]
    size = min(ref.shape[0], len(rows))
    is_run = (rows[0] >= 0) & (rows[:size] == rows[0] + jnp.arange(size)).all() & (rows[size:] < 0).all()

    @pl.when(is_run)
    def _() -> None:
        ref[pl.ds(rows[0], size)] = values[:size]

    @pl.loop(0, len(rows))
    def _(i: Array) -> None:
        @pl.when(~is_run & (rows[i] >= 0))
        def _() -> None:
            ref[rows[i]] = values[i]


def add_pairs(total: Ref, rows: Array, values: Array, portable: bool) -> None:
    total[...] = total[...].at[rows].add(values)


def separate_pairs(sums: Array) -> Array:
    return sums


def add_rows(total: Ref, rows: Array, first_column: int, columns: int, staging: Ref) -> None:
    place = total[...].at[rows, first_column : first_column + columns]
    total[...] = place.add(staging[:, :columns], mode="drop", wrap_negative_indices=False)
