"""The benchmarks of the operators that move a cache's tokens, and of steps over the cache pytrees."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from jaxops._cli.bench.case import Case, Contender
from jaxops._cli.bench.job import Job
from jaxops._cli.cases.call import Call


def _case(sizes: str, call: Call, baseline: Callable[..., Array], tokens: int, donate: bool) -> Case:
    """The job reads and writes this many `tokens`."""
    cache, *_ = args = call.on_device()
    heads = cache.shape[1 if "pages" in call.arguments else 2]
    dim = cache.shape[3]
    job = Job(call, args, donate=donate)
    return Case(
        f"{sizes}, {heads} heads, D {dim}, {cache.dtype}",
        job.ours() | {"jnp": job.by(baseline)},
        job.expected,
        bytes=2 * tokens * heads * dim * cache.dtype.itemsize,
    )


def load(call: Call) -> Case:
    _, heads, _, dim = call.shape("pages")
    (batch,), length, layout = call.shape("lengths"), call.num_keys, call.arguments["layout"]

    def baseline(pages: Array, table: Array, lengths: Array) -> Array:
        tokens = pages[table].swapaxes(2, 3).reshape(batch, length, heads, dim)
        live = jnp.arange(length)[None] < lengths[:, None]
        return jnp.einsum(f"BSGD->{layout}", jnp.where(live[..., None, None], tokens, 0))

    return _case(f"{batch} x {length} tokens as {layout}", call, baseline, batch * length, donate=False)


def store(call: Call) -> Case:
    batch, rows, *_ = call.shape("update")
    page_size = call.shape("pages")[2]

    def baseline(pages: Array, table: Array, update: Array, step: Array) -> Array:
        entry, slot = jnp.divmod(step[:, None] + jnp.arange(rows)[None], page_size)
        return pages.at[jnp.take_along_axis(table, entry, 1), :, slot].set(update)

    return _case(
        f"{batch} x {rows} rows into {call.num_keys} tokens", call, baseline, batch * rows, donate=True
    )


def update(call: Call) -> Case:
    batch, length, *_ = call.shape("cache")
    baseline = functools.partial(lax.dynamic_update_slice_in_dim, axis=1)
    return _case(f"{batch} x 1 row into {length} tokens", call, baseline, batch, donate=True)


def shift(call: Call) -> Case:
    def baseline(cache: Array, update: Array, step: Array) -> Array:
        return jnp.concatenate([update, jnp.where(step == 0, 0, cache[:, :-1])], 1)

    batch, length, *_ = call.shape("cache")
    return _case(f"{batch} x {length} tokens by 1", call, baseline, batch * length, donate=False)


def tree_write(call: Call) -> Case:
    """The baseline keeps plain arrays of the cache's type."""
    cache, layer, rows = args = call.on_device()
    layers = cache.keys.shape[0]
    dtype = cache.keys.dtype
    batch, _, heads, dim = rows.shape

    def baseline(stacks: list[Array], layer: Array, rows: Array) -> list[Array]:
        return [lax.dynamic_update_slice(x, rows.astype(dtype)[None], (layer, 0, 0, 0, 0)) for x in stacks]

    def plain() -> Contender:
        stacks = [jnp.zeros((layers, batch, cache.max_len, heads, dim), dtype) for _ in "kv"]
        return Job(baseline, (stacks, layer, rows), lambda stacks: stacks[0][1], donate=True)()

    job = Job(call, args, lambda cache: cache.read(1)[0], donate=True)
    return Case(
        f"{batch} x 1 row into {layers} layers of {cache.max_len} tokens, {heads} heads, D {dim}, {dtype}",
        job.ours() | {"jnp": plain},
        job.expected,
    )


def step(call: Call) -> Case:
    """A step that leaves the lengths as they were. It has no baseline but the rows of its other sizes."""
    cache, _ = args = call.on_device()
    if cache.windows:
        sizes = f"{cache.sequences} x {cache.max_len} tokens, {cache.layers} layers with a window of one page"
    else:
        sizes = f"{cache.sequences} short sequences, max_len {cache.max_len}, {cache.keys.pages} pages"
    job = Job(call, args, lambda cache: cache.lengths, donate=True)
    return Case(sizes, {"jaxops*": job}, lambda: cache.lengths)


def memory(call: Call) -> Case:
    """The bytes of a cache whose sequences are full, beside those of the tokens that its layers can see."""
    (cache,) = call.specs(jax.default_backend())
    windows = cache.windows or [None] * cache.layers
    heads, _, head_dim = cache.keys.shape[2:]
    numbers = head_dim if isinstance(cache.values, int) else head_dim + cache.values.shape[-1]
    tokens = cache.sequences * sum(window or cache.max_len for window in windows)
    least = tokens * heads * numbers * cache.keys.dtype.itemsize

    def held() -> Contender:
        # A cache with the same tables and tiny heads shows that so many tokens are admitted.
        tables = {"pages": cache.keys.pages, "page_size": cache.page_size, "windows": cache.windows}
        sizes = {"layers": cache.layers, "sequences": cache.sequences, "max_len": cache.max_len}
        lengths = jax.jit(call)(jaxops.PagedKVCache.create(**tables, **sizes, kv_heads=1, head_dim=1)).lengths
        if (lengths < cache.max_len).any():
            raise ValueError(f"the cache ran out of pages at the lengths {lengths}")
        return Contender(None, note=f"{cache.nbytes / 2**20:.0f} MiB, {cache.nbytes / least:.3f} x the least")

    layers = f"{cache.layers} layers, {sum(map(bool, windows))} with a window"
    sizes = f"{cache.sequences} x {cache.max_len} tokens of {heads * numbers} numbers, {layers}"
    return Case(f"{sizes}; the least is {least / 2**20:.0f} MiB", {"jaxops": held})
