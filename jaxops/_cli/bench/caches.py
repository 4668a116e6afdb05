"""The cases of the operators that move a cache's tokens, each with its plain baseline."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench.attention import HEAD_DIM, KV_HEADS, PAGE_SIZE
from jaxops._cli.bench.case import Case, jitted, normal, ours, reference, shuffled_table

_TOKEN_BYTES = KV_HEADS * HEAD_DIM * 2


def _case(sizes: str, fn: Any, baseline: Any, args: tuple[Any, ...], moved: int, donate: bool) -> Case:
    contenders = ours(fn, *args, donate=donate) | {
        "jnp": functools.partial(jitted, baseline, *args, donate=donate)
    }
    return Case(
        f"{sizes}, 8 heads, D 128, bfloat16", reference(fn, *args), contenders, bytes=2 * moved * _TOKEN_BYTES
    )


def _pages(batch: int, length: int) -> tuple[Array, Array]:
    table = shuffled_table(batch, length // PAGE_SIZE)
    return normal((table.size, KV_HEADS, PAGE_SIZE, HEAD_DIM), jnp.bfloat16), table


def load(batch: int, length: int, layout: Any = "BSGD") -> Case:
    def baseline(pages: Array, table: Array, lengths: Array) -> Array:
        tokens = pages[table].swapaxes(2, 3).reshape(batch, length, KV_HEADS, HEAD_DIM)
        live = jnp.arange(length)[None] < lengths[:, None]
        return jnp.einsum(f"BSGD->{layout}", jnp.where(live[..., None, None], tokens, 0))

    args = (*_pages(batch, length), jnp.full(batch, length - 1, jnp.int32))
    fn = functools.partial(jaxops.paged_cache_load, layout=layout)
    return _case(f"{batch} x {length} tokens as {layout}", fn, baseline, args, batch * length, donate=False)


def store(batch: int, rows: int, length: int) -> Case:
    def baseline(pages: Array, table: Array, update: Array, step: Array) -> Array:
        entry, slot = jnp.divmod(step[:, None] + jnp.arange(rows)[None], PAGE_SIZE)
        return pages.at[jnp.take_along_axis(table, entry, 1), :, slot].set(update)

    args = (*_pages(batch, length), _rows(batch, rows), jnp.arange(batch) * 37 % (length - rows))
    sizes = f"{batch} x {rows} rows into {length} tokens"
    return _case(sizes, jaxops.paged_cache_store, baseline, args, batch * rows, donate=True)


def update(batch: int, length: int) -> Case:
    baseline = functools.partial(lax.dynamic_update_slice_in_dim, axis=1)
    args = (_rows(batch, length), _rows(batch, 1), jnp.int32(length // 3))
    return _case(
        f"{batch} x 1 row into {length} tokens", jaxops.kv_cache_update, baseline, args, batch, donate=True
    )


def shift(batch: int, length: int) -> Case:
    def baseline(cache: Array, update: Array, step: Array) -> Array:
        return jnp.concatenate([update, jnp.where(step == 0, 0, cache[:, :-1])], 1)

    args = (_rows(batch, length), _rows(batch, 1), jnp.int32(5))
    sizes = f"{batch} x {length} tokens by 1"
    return _case(sizes, jaxops.kv_cache_shift, baseline, args, batch * length, donate=False)


def _rows(batch: int, rows: int) -> Array:
    return normal((batch, rows, KV_HEADS, HEAD_DIM), jnp.bfloat16)


def tree_write(paged: bool, length: int, dtype: DTypeLike = jnp.float8_e4m3fn) -> Case:
    """One token into one layer of a cache pytree. The baseline keeps plain arrays of the same type."""
    sizes: dict[str, Any] = {"layers": 2, "sequences": 2, "max_len": length, "kv_heads": KV_HEADS}
    sizes |= {"head_dim": HEAD_DIM, "dtype": dtype}
    cache = (
        jaxops.PagedKVCache.create(pages=length // 32, **sizes) if paged else jaxops.KVCache.create(**sizes)
    )
    rows = _rows(2, 1)
    args = (cache.extend(1)[0], jnp.int32(1), rows)

    def write(cache: Any, layer: Array, rows: Array) -> Any:
        return cache.write(layer, rows, rows)

    def baseline(stacks: list[Array], layer: Array, rows: Array) -> list[Array]:
        return [lax.dynamic_update_slice(x, rows.astype(dtype)[None], (layer, 0, 0, 0, 0)) for x in stacks]

    def plain() -> Any:
        stacks = [jnp.zeros((2, 2, length, KV_HEADS, HEAD_DIM), dtype) for _ in "kv"]
        return jitted(baseline, stacks, *args[1:], donate=True, as_result=lambda stacks: stacks[0][1])

    return Case(
        f"2 x 1 row into 2 layers of {length} tokens, 8 heads, D 128, {jnp.dtype(dtype)}",
        expected=lambda: reference(write, *args)().read(1)[0],
        contenders=ours(write, *args, donate=True, as_result=lambda cache: cache.read(1)[0]) | {"jnp": plain},
    )
