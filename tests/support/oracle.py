"""The operators' contracts as float64 NumPy loops. They share no code with the library."""

import jax.numpy as jnp
import numpy as np

F32, BF16, F16, FP8 = np.float32, jnp.bfloat16, np.float16, jnp.float8_e4m3fn


def f64(x):
    return np.asarray(x).astype(np.float64)


def normal(seed, shape, dtype=F32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_same(got, want):
    assert got.shape == np.shape(want)
    np.testing.assert_array_equal(f64(got), f64(want))


def _entries(step):
    """Pairs of an index of axis 0 and its step."""
    return [(slice(None), step)] if np.ndim(step) == 0 else [(slice(b, b + 1), s) for b, s in enumerate(step)]


def kv_cache_update(cache, update, step, axis=1):
    out, update = f64(cache), f64(update)
    for entry, start in _entries(step):
        into, rows = np.moveaxis(out[entry], axis, 0), np.moveaxis(update[entry], axis, 0)
        for i, row in enumerate(rows):
            if start >= 0 and start + i < len(into):
                into[start + i] = row
    return out


def kv_cache_shift(cache, update, step, axis=1):
    out, update = f64(cache), f64(update)
    for entry, count in _entries(step):
        into = np.moveaxis(out[entry], axis, 0)
        if count >= 0:
            old = list(np.zeros_like(into) if count == 0 else into.copy())
            into[...] = np.array([*np.moveaxis(update[entry], axis, 0), *old][: len(into)])
    return out


def locate(pages, row, position):
    """The index of a token in `pages`, or None if it has no page."""
    entry, slot = divmod(int(position), pages.shape[2])
    if entry < len(row) and 0 <= row[entry] < len(pages):
        return row[entry], slice(None), slot
    return None


def paged_cache_load(pages, table, lengths, max_len, layout="BSGD"):
    pages = f64(pages)
    out = np.zeros((len(table), max_len, pages.shape[1], pages.shape[3]))
    for b, (row, length) in enumerate(zip(table, lengths, strict=True)):
        for position in range(min(length, max_len)):
            if where := locate(pages, row, position):
                out[b, position] = pages[where]
    return np.einsum(f"BSGD->{layout}", out)


def paged_cache_store(pages, table, rows, steps):
    """`rows[b]` is the `[count, G, D]` that sequence `b` writes."""
    out = f64(pages)
    for row, tokens, step in zip(table, rows, steps, strict=True):
        for i, token in enumerate(f64(tokens)):
            if step >= 0 and (where := locate(out, row, step + i)):
                out[where] = token
    return out


def capped(logits, soft_cap):
    """The logits under a cap, and their derivative."""
    if soft_cap is None:
        return logits, np.ones_like(logits)
    return soft_cap * np.tanh(logits / soft_cap), np.cosh(np.clip(logits / soft_cap, -300, 300)) ** -2


def attend(q, k, v, *, scale=None, soft_cap=None, sinks=None):
    """One query, `[H, D]`, over `[S, G, D]` keys and values: the output and the log-sum-exp."""
    k, v = (np.repeat(f64(x), len(q) // x.shape[1], axis=1) for x in (k, v))
    logits = np.einsum("hd,shd->sh", f64(q), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits, _ = capped(logits, soft_cap)
    lse = np.logaddexp.reduce([np.full(len(q), -np.inf) if sinks is None else f64(sinks), *logits])
    return np.einsum("sh,shd->hd", np.exp(logits - lse), v), lse


def paged_attention(
    q,
    k_pages,
    v_pages,
    table,
    lengths,
    *,
    q_lengths=None,
    causal=True,
    window=None,
    tree_mask=None,
    k_scale=1,
    v_scale=None,
    **rest,
):
    batch, queries, heads, _ = q.shape
    if isinstance(v_pages, int):
        v_pages, v_scale = k_pages[..., :v_pages], k_scale if v_scale is None else v_scale
    v_scale = 1 if v_scale is None else v_scale
    capacity = table.shape[1] * k_pages.shape[2]
    lengths = np.clip(lengths, 0, capacity)
    k, v = (
        paged_cache_load(pages, table, lengths, capacity) * np.reshape(scale, (-1, 1))
        for pages, scale in ((k_pages, k_scale), (v_pages, v_scale))
    )
    out, lse = np.zeros((batch, queries, heads, v.shape[-1])), np.zeros((batch, queries, heads))
    for b in range(batch):
        count = queries if q_lengths is None else np.clip(q_lengths[b], 0, queries)
        stored = [s for s in range(lengths[b]) if locate(k_pages, table[b], s)]
        first = lengths[b] - count
        stands = {}  # Where the step's rows stand, if not where they are stored.
        if tree_mask is not None:
            stands = {first + i: first + np.delete(tree_mask[b, i, :count], i).sum() for i in range(count)}
        for i in range(queries):
            if i >= count:
                seen = []
            elif tree_mask is None:
                seen = [s for s in stored if not causal or s <= first + i]
            else:
                seen = [s for s in stored if s < first or tree_mask[b, i, s - first]]
            position = stands.get(first + i, first + i)
            seen = [s for s in seen if window is None or stands.get(s, s) > position - window]
            out[b, i], lse[b, i] = attend(q[b, i], k[b, seen], v[b, seen], **rest)
    return out, lse


def make_pages(lengths, heads, page_size, head_dim, dtype=F32, seed=0, spare=1):
    """Pages in shuffled order, and their table. Every slot that holds no live token is NaN."""
    needed = [-(-int(n) // page_size) for n in lengths]
    ids = iter(np.random.default_rng(0).permutation(sum(needed) + spare))
    table = np.full((len(lengths), max([*needed, 1]) + 1), -1, np.int32)
    pages = np.full((sum(needed) + spare, heads, page_size, head_dim), np.nan, F32)
    for b, length in enumerate(lengths):
        table[b, : needed[b]] = [next(ids) for _ in range(needed[b])]
        for position, token in enumerate(normal((seed, b), (length, heads, head_dim))):
            pages[locate(pages, table[b], position)] = token
    return pages.astype(dtype), table


def paginate(x, table, pages, page_size):
    """`[B, S, ...]` in pages, `[2, pages, page_size, ...]`, as layer 1. All else is NaN."""
    stack = np.full((2, pages, page_size, *x.shape[2:]), np.nan, x.dtype)
    for (b, entry), page in np.ndenumerate(table):
        if 0 <= page < pages:
            stack[1, page] = x[b, entry * page_size : (entry + 1) * page_size]
    return stack
