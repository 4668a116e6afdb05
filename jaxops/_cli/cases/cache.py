"""The calls of the operators that move a cache's tokens."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import caches as bench
from jaxops._cli.cases.call import Call, in_pools
from jaxops._cli.cases.draw import STORED, Draw
from jaxops._cli.cases.example import HEAD_SCALES, PAGED, PAGES, TABLE, Example, Labelled, ints
from jaxops._cli.cases.inputs import BF16, F32, FP8, MIB, K, Shape, given, integers, normal, page_table
from jaxops._cli.cases.record import Cases, Timed, timed_by


def load(
    lengths: Sequence[int],
    heads: int = 8,
    page_size: int = 64,
    dim: int = 128,
    stored: DTypeLike = BF16,
    pooled: bool = False,
    **options: object,
) -> Call:
    table = page_table(lengths, page_size)
    pages = normal(stored, table.size, heads, page_size, dim)
    arguments = dict(pages=pages, page_table=table, lengths=given(lengths), **options)
    # XLA gives a narrow result its own layout after the kernel, which takes up to three times its size.
    scratch = MIB + (dim % 128 > 0) * 3 * sum(lengths) * heads * dim * 2
    call = Call(jaxops.paged_cache_load, arguments, scratch=scratch)
    return in_pools(call, 2 * table.size * page_size).passing(max_len=max(lengths)) if pooled else call


def store(
    batch: int,
    rows: int,
    heads: int = 8,
    page_size: int = 64,
    dim: int = 128,
    stored: DTypeLike = BF16,
    capacity: int = 0,
    pooled: bool = False,
) -> Call:
    """Without a `capacity`, a sequence has 128 pages of a pool, or else one more than its rows need."""
    capacity = capacity or (128 * page_size if pooled else rows + page_size)
    table = page_table([capacity] * batch, page_size)
    pages = normal(stored, table.size, heads, page_size, dim)
    update = normal(BF16, batch, rows, heads, dim)
    arguments = dict(pages=pages, page_table=table, update=update, step=integers(0, capacity - rows, batch))
    call = Call(jaxops.paged_cache_store, arguments, scratch=8 * MIB + 8 * update.size, in_place=True)
    return in_pools(call, K * K) if pooled else call


def _contiguous(
    operator: Callable[..., Array],
    shape: Shape,
    rows: int,
    dtype: DTypeLike = BF16,
    axis: int = 1,
    layers: int = 0,
) -> Call:
    """The cache has this `shape`, or is a stack of `layers` that have it."""
    cache = normal(dtype, *shape)
    update = normal(dtype, *shape[:axis], rows, *shape[axis + 1 :])
    arguments = dict(cache=cache, update=update, step=integers(1, shape[axis] - rows, shape[0]), axis=axis)
    new_layer = cache.nbytes if operator is jaxops.kv_cache_shift else 0
    call = Call(operator, arguments, scratch=8 * MIB + 8 * update.size + new_layer, in_place=True)
    return call.passing(cache=normal(dtype, layers, *shape), layer=integers(0, layers)) if layers else call


update = functools.partial(_contiguous, jaxops.kv_cache_update)
shift = functools.partial(_contiguous, jaxops.kv_cache_shift)


def _drawn_load(d: Draw) -> Call:
    layout, scale, dtype = d.of(("BSGD", "BGSD", "BGDS")), d.of((None, 2.0)), d.of((None, *STORED))
    call = load([d.keys] * d.batch, d.groups, d.page_size, d.dim, d.stored)
    return call.passing(layout=layout, scale=scale, dtype=dtype, max_len=d.keys)


def _drawn_store(d: Draw) -> Call:
    pages, rows = d.pages(d.groups, d.dim), d.per_query(d.groups, d.dim)
    return Call(jaxops.paged_cache_store, dict(pages=pages, page_table=d.table, update=rows, step=d.lengths))


def _drawn_contiguous(operator: Callable[..., Array], d: Draw) -> Call:
    inner, dtype = d.of(((), (d.dim,), (d.groups, d.dim))), d.of((*STORED, jnp.int8, jnp.int32))
    cache, rows = d.per_key(*inner, dtype=dtype), d.per_query(*inner, dtype=dtype)
    return Call(operator, dict(cache=cache, update=rows, step=d.of((given(0), d.lengths))))


def _timed_load(platform: str) -> Timed:
    lengths = [8 * K - 1] * _TIMED_BATCH.get(platform, 32)
    rows = {"load/tokens-first": load(lengths, layout="BSGD")}
    if platform != "cpu":
        rows["load/transposed"] = load(lengths, layout="BGDS")
    return timed_by(bench.load, rows)


def _timed_store(platform: str) -> Timed:
    def staggered(batch: int, rows: int, length: int) -> Call:
        steps = [37 * sequence % (length - rows) for sequence in range(batch)]
        return store(batch, rows, capacity=length).passing(step=given(steps))

    batch = _TIMED_BATCH.get(platform, 32)
    if platform == "cpu":
        return {f"store/{n}K": (bench.store, staggered(batch, 1, n * K)) for n in (1, 32)}
    rows = {"store/decode": staggered(batch, 1, 8 * K), "store/prefill": staggered(16, 4 * K, 8 * K)}
    return timed_by(bench.store, rows)


def _timed_update(platform: str) -> Timed:
    batch, sizes = (4, (1, 32)) if platform == "cpu" else (8, (32,))
    rows = {f"update/{n}K": update((batch, n * K, 8, 128), 1).passing(step=given(n * K // 3)) for n in sizes}
    return timed_by(bench.update, rows)


def _timed_shift(platform: str) -> Timed:
    batch, n = (4, 8) if platform == "cpu" else (8, 32)
    return {f"shift/{n}K": (bench.shift, shift((batch, n * K, 8, 128), 1).passing(step=given(5)))}


_TIMED_BATCH = {"cpu": 4, "gpu": 64}
_SMALL_STORE = dict(pages=Labelled("PGpD"), page_table=TABLE, update=Labelled("BTGD"), step=ints("B", 0, 13))
_SMALL_UPDATE = dict(
    cache=Labelled("LBSGD"), update=Labelled("BTGD"), step=ints("B", -1, 13), scale=HEAD_SCALES
)
_SMALL_SHIFT = dict(cache=Labelled("BSGD"), update=Labelled("BTGD"), step=ints("", 0, 3))
_pooled_load = functools.partial(load, pooled=True)
_pooled_store = functools.partial(store, pooled=True)

PAGED_CACHE_LOAD = Cases(
    "paged_cache_load",
    examples=[Example(jaxops.paged_cache_load, dict(pages=PAGES, **PAGED, scale=HEAD_SCALES), "BSGD", "BH")],
    checked={
        "plain": load([256, 100]),
        "odd": load([83, 0, 41], 3, 5, 20, FP8, scale=2.0, layout="BGSD"),
        "long-transposed": load([5000, 77], page_size=16, layout="BGDS"),
    },
    compiled={
        "load-64x8K": _pooled_load([8 * K] * 64),
        "load-heads-first-page16": _pooled_load([8 * K] * 16, page_size=16, layout="BGSD"),
        "load-transposed": _pooled_load([8 * K] * 16, layout="BGDS"),
        "load-fp8-scaled": _pooled_load([8 * K] * 16, page_size=256, stored=FP8, scale=0.5, dtype=BF16),
        "load-d64": _pooled_load([4 * K] * 16, 3, dim=64),
    },
    compiled_odd={
        "load-odd-transposed-fp8": _pooled_load([83] * 3, 3, 5, 3, FP8, scale=2.0, layout="BGDS"),
        "load-odd-to-fp8": _pooled_load([7] * 3, 3, 8, 1, dtype=FP8),
        "load-odd-from-fp8": _pooled_load([7] * 3, 3, 5, 3, FP8, scale=2.0),
        "load-odd-83-tokens": _pooled_load([83] * 3, 3, 16, 32, F32),
        "load-odd-3-heads": _pooled_load([83] * 3, 3, 16, 128),
        "load-odd-page5-d20": _pooled_load([83] * 3, 3, 5, 20, FP8, layout="BGDS"),
    },
    drawn=_drawn_load,
    timed=_timed_load,
)

PAGED_CACHE_STORE = Cases(
    "paged_cache_store",
    examples=[Example(jaxops.paged_cache_store, dict(_SMALL_STORE, counts=ints("B", 2, 5)), "PGpD", "BH")],
    checked={
        "plain": store(2, 1),
        "odd": store(3, 83, 3, 5, 20, F32),
        "long-fp8": store(3, 3000, page_size=16, stored=FP8),
    },
    compiled={
        "store-decode": _pooled_store(64, 1),
        "store-prefill": _pooled_store(4, 2 * K),
        "store-fp8-page16": _pooled_store(64, 1, page_size=16, stored=FP8),
        "store-d64": _pooled_store(8, 128, 3, 16, 64),
    },
    compiled_odd={"store-odd-page5-d20": _pooled_store(3, 83, 3, 5, 20, F32)},
    drawn=_drawn_store,
    timed=_timed_store,
)

KV_CACHE_UPDATE = Cases(
    "kv_cache_update",
    examples=[Example(jaxops.kv_cache_update, dict(_SMALL_UPDATE, layer=PAGED["layer"]), "LBSGD", "BH")],
    checked={
        "plain": update((2, 128, 8, 128), 1, layers=2),
        "odd": update((3, 83, 3, 33), 5, F32, layers=2),
        "long": update((2, 3000, 8, 128), 1100, layers=2),
    },
    compiled={
        "update-decode": update((8, 32 * K, 8, 128), 1, layers=4),
        "update-prefill-heads-first": update((8, 8, 32 * K, 128), 512, FP8, axis=2, layers=4),
    },
    compiled_odd={"update-odd": update((3, 83, 3, 32), 5, F32, layers=4)},
    drawn=functools.partial(_drawn_contiguous, jaxops.kv_cache_update),
    timed=_timed_update,
)

KV_CACHE_SHIFT = Cases(
    "kv_cache_shift",
    examples=[Example(jaxops.kv_cache_shift, _SMALL_SHIFT, "BSGD", "BH")],
    checked={
        "plain": shift((2, 128, 8, 128), 1, layers=2),
        "odd": shift((3, 83, 3, 33), 5, F32, layers=2),
        "long": shift((2, 3000, 8, 128), 300, FP8, layers=2),
    },
    compiled={
        "shift-32K": shift((8, 32 * K, 8, 128), 1, layers=4),
        "shift-heads-first": shift((8, 8, 32 * K, 128), 3, FP8, axis=2, layers=4),
    },
    compiled_odd={"shift-odd": shift((3, 83, 3, 33), 5, F32, layers=4)},
    drawn=functools.partial(_drawn_contiguous, jaxops.kv_cache_shift),
    timed=_timed_shift,
)
