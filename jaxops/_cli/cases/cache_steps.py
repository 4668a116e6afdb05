"""Whole steps over the cache pytrees, which call several operators."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import caches as bench
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import BF16, FP8, MIB, K, Storage, given, integers, normal
from jaxops._cli.cases.record import Cases, Timed, timed_by

Cache = jaxops.KVCache | jaxops.PagedKVCache


def _empty_cache(pages: int, **sizes: Any) -> Cache:
    """A paged cache, or with no `pages` a contiguous one."""
    if pages:
        return jaxops.PagedKVCache.create(pages=pages, kv_heads=8, **sizes)
    return jaxops.KVCache.create(kv_heads=8, **sizes)


def write(length: int, pages: int = 0) -> Call:
    """One token of each of two sequences goes into one layer of an fp8 cache pytree."""

    def create(_: str) -> Cache:
        cache = _empty_cache(pages, layers=2, sequences=2, max_len=length, head_dim=128, dtype=FP8)
        return cache.extend(1)[0]

    arguments = dict(cache=Storage(create), layer=given(1), rows=normal(BF16, 2, 1, 8, 128))
    return Call(lambda cache, layer, rows: cache.write(layer, rows, rows), arguments, in_place=True)


def _layer(state: tuple[Cache, Array], index: Array) -> tuple[tuple[Cache, Array], None]:
    cache, q = state
    cache = cache.write(index, q[:, :, :8], q[:, :, 8:16])
    return (cache, cache.attend(index, q)), None


def serving_step(dim: int, dtype: DTypeLike, pages: int = 0) -> Call:
    """A whole decode step over a cache pytree, in a scan over its layers."""

    def create(_: str) -> Cache:
        return _empty_cache(pages, layers=4, sequences=16, max_len=16 * K, head_dim=dim, dtype=dtype)

    def step(cache: Cache, q: Array, counts: Array) -> tuple[Cache, Array]:
        (cache, q), _ = lax.scan(_layer, (cache.extend(counts)[0], q), jnp.arange(4))
        return cache.free(counts == 0), q

    arguments = dict(cache=Storage(create), q=normal(BF16, 16, 1, 32, dim), counts=integers(0, 2, 16))
    return Call(step, arguments, scratch=24 * MIB, in_place=True)


def bookkeeping(max_len: int, pages: int, fork: bool = False) -> Call:
    """A decode step of 640 short sequences with tiny heads, or a fork of one. Their lengths stay."""
    sequences = 640

    def create(_: str) -> Cache:
        cache = jaxops.PagedKVCache.create(
            layers=1, pages=pages, sequences=sequences, max_len=max_len, kv_heads=1, head_dim=16, page_size=16
        )
        return cache.extend(16 + jnp.arange(sequences) % 16)[0]

    def step(cache: Cache, rows: Array) -> Cache:
        if fork:
            return cache.fork(0, 16)
        cache = cache.extend(1)[0].write(0, rows, rows)
        # As in speculative decoding, the step's results say how many tokens to take back.
        return cache.rewind(jnp.int32(jnp.isfinite(cache.attend(0, rows)).all((1, 2, 3))))

    return Call(step, dict(cache=Storage(create), rows=normal(BF16, sequences, 1, 1, 16)), in_place=True)


def window_step(length: int) -> Call:
    """A decode step of 8 sequences of about `length` tokens, whose 4 layers have windows of one page."""

    @functools.partial(jax.jit, static_argnums=0)
    def create(_: str) -> Cache:
        sizes = dict(layers=4, sequences=8, max_len=length, head_dim=128, windows=(64,) * 4)
        cache = _empty_cache(8 * length // 64, **sizes)
        cache = lax.fori_loop(0, length // 64 - 1, lambda _, cache: cache.extend(64)[0], cache)
        return cache.extend(8 * jnp.arange(8))[0]

    def step(cache: Cache, q: Array) -> Cache:
        (cache, q), _ = lax.scan(_layer, (cache.extend(1)[0], q), jnp.arange(4))
        return cache.rewind(jnp.int32(jnp.isfinite(q).all((1, 2, 3))))  # So that the lengths stay.

    return Call(step, dict(cache=Storage(create), q=normal(BF16, 8, 1, 32, 128)), in_place=True)


def long_prompts(**model: Any) -> Call:
    """Four sequences reserve 128K tokens each, 512 at a time, in a cache with just enough full pages."""

    def create(_: str) -> Cache:
        return jaxops.PagedKVCache.create(pages=4 * 128 * K // 64, sequences=4, max_len=128 * K, **model)

    def fill(cache: Cache) -> Cache:
        return lax.fori_loop(0, 128 * K // 512, lambda _, cache: cache.extend(512)[0], cache)

    return Call(fill, dict(cache=Storage(create)), in_place=True)


def _timed(platform: str) -> Timed:
    rows: Timed = {}
    if platform == "cpu":
        for name, length in (("1K", K), ("32K", 32 * K)):
            rows[f"write/paged-fp8-{name}"] = bench.tree_write, write(length, pages=length // 32)
            rows[f"write/contiguous-fp8-{name}"] = bench.tree_write, write(length)
            rows[f"window-step/{name}"] = bench.step, window_step(length)
        pools = {"": (4 * K, 2 * K), "-128K": (128 * K, 2 * K), "-large-pool": (4 * K, 200 * K)}
        for name, sizes in pools.items():
            rows[f"bookkeeping/step{name}"] = bench.step, bookkeeping(*sizes)
            rows[f"bookkeeping/fork{name}"] = bench.step, bookkeeping(*sizes, fork=True)
    latent = long_prompts(layers=6, kv_heads=1, head_dim=576, v_head_dim=512, latent=True)
    windows = long_prompts(layers=6, kv_heads=8, head_dim=128, windows=[K] * 5 + [None])
    return rows | timed_by(bench.memory, {"cache-memory/latent": latent, "cache-memory/windows": windows})


CACHE_STEPS = Cases(
    "cache_steps",
    compiled={
        "step-paged": serving_step(128, BF16, pages=4096),
        "step-paged-d64-fp8": serving_step(64, FP8, pages=4096),
        "step-contiguous": serving_step(128, BF16),
    },
    timed=_timed,
)
