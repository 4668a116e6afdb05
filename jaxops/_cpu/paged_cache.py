"""Binds `paged_cache_store`, for the pools that XLA's CPU back end would convert whole to write one row."""

import jax

from jaxops._core.args.cache import PagedStoreArgs, PagedStoreSpec
from jaxops._core.pool import Pool
from jaxops._core.target import Support, Target
from jaxops._cpu import library


def support(spec: PagedStoreSpec, target: Target) -> Support:
    xla_would_convert = spec.layout.for_platform("cpu").as_bits and not spec.layout.as_bits
    return Support(drawback=None if xla_would_convert else "XLA writes these pages in place as well")


def paged_cache_store(args: PagedStoreArgs, target: Target) -> Pool:
    rows, writes = args.rows_and_writes()
    pool = args.pool
    page, slot = writes.destinations(len(rows), pool.pages, pool.layout.page_size)
    # XLA copies a buffer that is reshaped before a call writes to it, so it gets the caller's shape back.
    data = pool.data if args.has_layer_axis else jax.lax.collapse(pool.data, 0, 2)
    (data,) = library.call(
        "jaxops_store",
        [jax.ShapeDtypeStruct(data.shape, data.dtype)],
        *(data, args.layer, pool.layout.encode(rows), page, slot),
        aliases={0: 0},
        # It only moves bytes, so it takes types that the library has no format for.
        layout=library.describe(pool)._replace(dtype=library.FORMATS[0]),
    )
    return pool.with_data(data.reshape(pool.data.shape))
