"""Moving tokens out of pages and into them: `paged_cache_load` and `paged_cache_store`."""

from typing import NamedTuple, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.args.cache import Layout, PagedLoadArgs, PagedLoadSpec, PagedStoreArgs, PagedStoreSpec
from jaxops._core.pool import PageLayout, Pages, Pool, as_pool, layout_of
from jaxops._core.scaled_rows import ScaledLayout
from jaxops._core.scaling import dequantize, quantize
from jaxops._core.sizes import ceil_div
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.cache.operators import PAGED_CACHE_LOAD, PAGED_CACHE_STORE
from jaxops._parallel.sharding import gathered

Stored = TypeVar("Stored", Array, Pool)


class _LoadOptions(NamedTuple):
    max_len: int
    layout: Layout
    dtype: np.dtype[np.generic]


@refuses_symbolic_sizes
def paged_cache_load(
    pages: Pages,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    max_len: int | None = None,
    layout: Layout = "BSGD",
    table_offsets: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Gathers each sequence's pages into one contiguous array, zero past its length and on missing pages.

    Args:
        pages: `[P, G, page_size, D]`, or the storage of a `PagedKVCache`.
        page_table: `[B, max_pages]`. An id outside `[0, P)` is a missing page.
        lengths: `[B]`, clamped to the table's capacity.
        max_len: The size `S` of the result; by default, and at most, the table's capacity.
        layout: The order of the result's axes: `"BSGD"`, `"BGSD"` or `"BGDS"` (keys transposed).
        table_offsets: `[B + 1]`. The table is then one-dimensional, sequence `b` owns its entries from
            `table_offsets[b]` up to `table_offsets[b + 1]`, and `max_len` is required.
        scale: A scalar or `[G]`; the result is `stored * scale`.
        dtype: The result's type; by default the pages' own, or float32 if they or the call have scales.
        layer: Which entry of a leading layer axis of `pages` to read. It may be traced.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Examples:
        >>> pages = jnp.array([10.0, 11.0, 20.0, 21.0]).reshape(2, 1, 2, 1)
        >>> jaxops.paged_cache_load(pages, page_table=[[1, 0]], lengths=[3]).ravel().tolist()
        [20.0, 21.0, 10.0, 0.0]
    """
    pages, layer = checks.as_pages("pages", pages, layer)
    heads, page_size, _ = pages.shape[-3:]
    if max_len is not None:
        max_len = checks.as_static_int("max_len", max_len, 0)
    if table_offsets is None:
        table, source = checks.as_page_table(page_table)
        offsets = None
        sequences = len(table)
        capacity = table.shape[1] * page_size
        max_len = capacity if max_len is None else max_len
        if max_len > capacity:
            raise ValueError(f"max_len is {max_len} but a row of page_table holds only {capacity} tokens")
    else:
        table = checks.as_indices("page_table", page_table)
        checks.check_rank("page_table, with table_offsets,", table, "entries")
        offsets = checks.as_offsets("table_offsets", table_offsets)
        sequences = len(offsets) - 1
        source = f"table_offsets describes {len(offsets) - 1} sequences"
        if max_len is None:
            raise ValueError("max_len is required with table_offsets, because a packed table has no width")
    lengths = checks.as_per_sequence("lengths", lengths, sequences, source)
    if layout not in get_args(Layout):
        raise ValueError(f"layout is {layout!r}; expected one of {get_args(Layout)}")
    scale = checks.as_per_head("scale", scale, heads, "pages")
    stored = layout_of(pages)
    if dtype is None:
        dtype = stored.real_dtype if scale is None else jnp.float32
    options = _LoadOptions(max_len, layout, checks.as_float_dtype("dtype", dtype))
    spec = PagedLoadSpec(stored, options.dtype, scale is not None, max_len)
    if isinstance(stored, ScaledLayout):
        spec = PagedLoadSpec(stored.raw, stored.raw.dtype, False, max_len)
    plan = choose(PAGED_CACHE_LOAD, implementation, pages, spec)
    return call(_load, plan, options, pages, table, lengths, offsets, scale, layer)


def _load(
    plan: Plan[PagedLoadArgs, Array],
    options: _LoadOptions,
    pages: Pages,
    page_table: Array,
    lengths: Array,
    table_offsets: Array | None,
    scale: Array | None,
    layer: Array | None,
) -> Array:
    pool = as_pool(pages)
    page_size = pool.layout.page_size
    sequences = len(page_table) if table_offsets is None else len(table_offsets) - 1
    sizes = {"B": sequences, "S": options.max_len, "G": pool.heads, "D": pool.layout.head_dim}
    if 0 in (*sizes.values(), pool.pages, page_table.size):
        return jnp.zeros([sizes[axis] for axis in options.layout], options.dtype)

    lengths = checks.clamp_counts("lengths", lengths, sequences, page_table.shape[-1] * page_size)
    if table_offsets is not None:
        page_table, table_offsets = gathered((page_table, table_offsets))
        starts, counts = checks.clamp_offsets("table_offsets", table_offsets, len(page_table))
        entry = jnp.arange(ceil_div(options.max_len, page_size), dtype=jnp.int32)[None]
        page_table = jnp.where(entry < counts[:, None], page_table[starts[:, None] + entry], -1)
    layer, exists = checks.clamp_layer(layer, pool.shape[0])
    lengths = jnp.where(exists, jnp.minimum(lengths, options.max_len), 0)
    page_table = checks.check_page_ids(page_table, pool.pages, page_size, 0, lengths)
    if scale is not None:
        scale = jnp.broadcast_to(scale, (pool.heads,))
    if not isinstance(pool.layout, ScaledLayout):
        return plan.run(PagedLoadArgs(pool, page_table, lengths, layer, scale, *options))
    raw = pool.raw  # The implementation gathers the rows' bytes, as it stores them.
    rows = plan.run(PagedLoadArgs(raw, page_table, lengths, layer, None, options.max_len, "BSGD", raw.dtype))
    scale = None if scale is None else scale.reshape(1, 1, -1, 1)
    tokens = dequantize(pool.layout.unpack(rows), scale, options.dtype)
    return tokens.transpose(["BSGD".index(axis) for axis in options.layout])


@refuses_symbolic_sizes
def paged_cache_store(
    pages: Stored,
    page_table: ArrayLike,
    update: ArrayLike,
    step: ArrayLike,
    *,
    counts: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Stored:
    """Writes each sequence's rows from position `step[b]`; in place if `pages` is donated.

    A write to a missing page or past the table is dropped. Two rows must not land on one slot.

    Args:
        pages: `[P, G, page_size, D]`, or the storage of a `PagedKVCache`.
        page_table: `[B, max_pages]`. An id outside `[0, P)` is a missing page.
        update: `[B, T, G, D]`, or `[tokens, G, D]` with `q_offsets`. It is cast to the pages' type; fp8
            saturates. A cache with a `scale_block` finds each token's scales. Plain int8 pages take int8.
        step: A scalar or `[B]`. A negative step writes nothing.
        counts: `[B]`, how many of its rows each sequence writes; by default all `T`.
        q_offsets: `[B + 1]`, in place of `counts`, for packed rows: sequence `b` writes those from
            `q_offsets[b]` up to `q_offsets[b + 1]`.
        scale: A scalar or `[G]`; `update / scale` is stored.
        layer: Which entry of a leading layer axis of `pages` to write. It may be traced.
        implementation: `"gpu"`, `"tpu"`, `"cpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Examples:
        >>> rows = jnp.array([7.0, 8.0]).reshape(1, 2, 1, 1)
        >>> jaxops.paged_cache_store(jnp.zeros((2, 1, 2, 1)), [[1, 0]], rows, step=1).ravel().tolist()
        [8.0, 0.0, 0.0, 7.0]
    """
    layer_is_traced = isinstance(layer, jax.core.Tracer)
    buffer, layer = checks.as_pages("pages", pages, layer, int8=True)
    table, source = checks.as_page_table(page_table)
    rows = _as_update(update, layout_of(buffer), scale)
    counts, q_offsets = checks.as_rows("update", rows, "G", "counts", counts, q_offsets, len(table), source)
    heads, _, head_dim = buffer.shape[-3:]
    if rows.shape[-2:] != (heads, head_dim):
        raise ValueError(f"update has shape {rows.shape} but pages hold {heads} heads of size {head_dim}")
    step = checks.as_per_sequence("step", step, len(table), source)
    scale = checks.as_per_head("scale", scale, heads, "pages")
    plan = choose(PAGED_CACHE_STORE, implementation, (buffer, rows), PagedStoreSpec(layout_of(buffer).raw))
    return call(_store, plan, layer_is_traced, buffer, table, rows, step, counts, q_offsets, scale, layer)


def _as_update(update: ArrayLike, layout: PageLayout, scale: ArrayLike | None) -> Array:
    if layout.real_dtype != jnp.int8:
        return checks.as_floats("update", update, fp8=True)
    codes = checks.as_array("update", update)
    if codes.dtype != jnp.int8 or scale is not None:
        given = f"update is {codes.dtype}" if scale is None else "scale was given"
        raise TypeError(f"{given}, but pages is int8; scale and round the update to int8 first")
    return codes


def _store(
    plan: Plan[PagedStoreArgs, Pool],
    layer_is_traced: bool,
    pages: Pages,
    page_table: Array,
    update: Array,
    step: Array,
    counts: Array | None,
    q_offsets: Array | None,
    scale: Array | None,
    layer: Array | None,
) -> Pages:
    pool = as_pool(pages)
    if 0 in (update.size, page_table.size, pool.pages):
        return pages
    sequences = len(page_table)
    page_size = pool.layout.page_size
    capacity = page_table.shape[1] * page_size
    if q_offsets is None:
        longest = update.shape[1]
        starts = None
        counts = jnp.int32(longest) if counts is None else counts
        counts = checks.clamp_counts("counts", counts, sequences, longest)
    else:
        starts, counts = checks.clamp_offsets("q_offsets", q_offsets, len(update))
    layer, exists = checks.clamp_layer(layer, pool.shape[0])
    step = checks.clamp_step(jnp.broadcast_to(step, (sequences,)), counts, capacity)
    counts = jnp.where(exists & (step >= 0), jnp.minimum(counts, capacity - step), 0)
    page_table = checks.check_page_ids(page_table, pool.pages, page_size, step, step + counts)

    scale = None if scale is None else scale.reshape(*[1] * (update.ndim - 2), -1, 1)
    rows = pool.layout.pack(quantize(update, scale, pool.layout.real_dtype))
    step = jnp.maximum(step, 0)
    args = PagedStoreArgs(pool.raw, rows, page_table, starts, counts, step, layer)
    data = plan.run(args.replace(layer_is_traced=layer_is_traced, has_layer_axis=pages.ndim == 5)).data
    return pool.with_data(data) if isinstance(pages, Pool) else data.reshape(pages.shape)
