"""`top_k` and the indexer in float64 NumPy, a row at a time, and inputs for their tests."""

import pathlib

import numpy as np

from tests.support.oracle import F32

# The first sequence of one DeepSeek-V3.2 attention layer of transformers 5.27.1, with random weights, causal,
# and top_k 24. Its gradients and its loss are by PyTorch 2.13 in float64.
DEEPSEEK = dict(np.load(pathlib.Path(__file__).parents[1] / "data" / "deepseek_v32_layer.npz"))


def grid(rng, dtype, *shape):
    """Halves from -2 to 2. Every type holds them, their products add up exactly, and many scores tie."""
    return (rng.integers(-4, 5, shape) / 2).astype(dtype)


def operands(batch, queries, keys, heads=3, dim=20, dtype=F32, k_dtype=None, seed=0):
    rng = np.random.default_rng(seed)
    q, k = grid(rng, dtype, batch, queries, heads, dim), grid(rng, k_dtype or dtype, batch, keys, dim)
    return q, k, grid(rng, F32, batch, queries, heads)


def hard_rows(width):
    """Rows for `top_k`: ties, signed zeros, NaN, infinities and neighbouring floats."""
    rng = np.random.default_rng(0)
    specials = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 1.0, -1.0])
    rows = [
        np.zeros(width),
        rng.standard_normal(width),
        -np.abs(rng.standard_normal(width)),
        rng.integers(-3, 4, width),
        rng.choice(specials, width),
        rng.choice([0.0, -0.0], width),
        np.where(rng.random(width) < 0.01, 1.0, -np.inf),
        np.arange(width),
        1 + rng.permutation(width) * 2.0**-23,
    ]
    return np.array(rows, np.float32)


def top_k(x, k, in_order=True, visible=None, keep=(0, 0), eligible=None):
    """Takes the first and the last `keep` of those that are `visible`, and the best that are `eligible`."""
    x = np.asarray(x, np.float64)
    values, indices = np.full((*x.shape[:-1], k), -np.inf), np.full((*x.shape[:-1], k), -1)
    for row in np.ndindex(x.shape[:-1]):
        entries = x[row].tolist()
        seen = list(range(len(entries)) if visible is None else np.flatnonzero(visible[row]))
        kept = {*seen[: keep[0]], *seen[::-1][: keep[1]]}
        others = [i for i in seen if i not in kept and (eligible is None or eligible[row][i])]
        rank = {i: (1, -entries[i], i) if entries[i] == entries[i] else (0, 0, i) for i in seen}.get
        best = sorted([*kept, *sorted(others, key=rank)[: k - len(kept)]], key=rank if in_order else None)
        values[row][: len(best)], indices[row][: len(best)] = x[row][best], best
    return values, indices


def visible_keys(
    shape, causal=True, q_lengths=None, k_lengths=None, key_range=None, q_positions=None, compression=1
):
    batch, queries, keys = shape
    visible = np.zeros(shape, bool)
    start, end = (np.broadcast_to(x, shape[:2]) for x in key_range or (0, keys))
    q_lengths = np.broadcast_to(queries if q_lengths is None else q_lengths, batch).clip(0, queries)
    k_lengths = np.broadcast_to(keys if k_lengths is None else k_lengths, batch).clip(0, keys)
    for b, t in np.ndindex(batch, queries):
        s = np.arange(k_lengths[b] if t < q_lengths[b] else 0)
        s = s[(start[b, t] <= s) & (s < end[b, t])]
        position = t + k_lengths[b] - q_lengths[b] if causal and compression == 1 else t
        if q_positions is not None:
            position = np.broadcast_to(q_positions, shape[:2])[b, t]
        last_token = (s + 1) * compression - 1
        visible[b, t, s[last_token <= position] if causal else s] = position >= 0
    return visible


def scores(q, k, weights):
    q, k, weights = (np.asarray(x, np.float64) for x in (q, k, weights))
    with np.errstate(invalid="ignore"):
        return np.einsum("bth,bths->bts", weights, np.maximum(np.einsum("bthd,bsd->bths", q, k), 0))


def lightning_indexer(
    q, k, weights, count, sorted=True, k_scale=1.0, stored=True, candidates=None, block_size=1, **options
):
    keep = options.pop("keep_first", 0), options.pop("keep_last", 0)
    found = scores(q, k, weights) * np.broadcast_to(k_scale, k.shape[:2])[:, None]
    visible = visible_keys(found.shape, **options) & np.broadcast_to(stored, k.shape[:2])[:, None]
    listed = None
    if candidates is not None:
        listed = (np.asarray(candidates)[..., None] == np.arange(k.shape[1]) // block_size).any(2)
    return top_k(found, count, sorted, visible, keep, listed)


def block_scores(q, k, block_size, k_scale=1.0, stored=True, **masks):
    """Each block's score, `[B, T, G, blocks]`, and the first key that has it, or -1 if none is visible."""
    with np.errstate(invalid="ignore"):
        products = np.einsum("btgd,bsd->btgs", np.asarray(q, np.float64), np.asarray(k, np.float64))
        products *= np.broadcast_to(k_scale, k.shape[:2])[:, None, None]
    visible = (
        visible_keys((*q.shape[:2], k.shape[1]), **masks) & np.broadcast_to(stored, k.shape[:2])[:, None]
    )
    shape = (*q.shape[:3], -(-k.shape[1] // block_size))
    found, best = np.zeros(shape), np.full(shape, -1)
    for b, t, block in np.ndindex(*q.shape[:2], shape[3]):
        keys = block * block_size + np.flatnonzero(visible[b, t, block * block_size :][:block_size])
        if keys.size:
            own = products[b, t][:, keys]
            found[b, t, :, block], best[b, t, :, block] = own.max(1), keys[own.argmax(1)]
    return found, best


def block_indexer(q, k, block_size, top_k_blocks, sorted=True, keep_first=0, keep_last=0, **options):
    found, best = block_scores(q, k, block_size, **options)
    return top_k(found, top_k_blocks, sorted, best >= 0, (keep_first, keep_last))


def block_indexer_grad(q, k, block_size, blocks, dy, **masks):
    _, best = block_scores(q, k, block_size, **masks)
    q, k = np.asarray(q, np.float64), np.asarray(k, np.float64)
    dq, dk = np.zeros_like(q), np.zeros_like(k)
    for (b, t, g, j), block in np.ndenumerate(blocks):
        if block >= 0:
            key = best[b, t, g, block]
            dq[b, t, g] += dy[b, t, g, j] * k[b, key]
            dk[b, key] += dy[b, t, g, j] * q[b, t, g]
    return dq, dk


def lightning_indexer_grad(q, k, weights, indices, dy, q_lengths=None, k_lengths=None):
    q, k, weights, dy = (np.asarray(x, np.float64) for x in (q, k, weights, dy))
    dq, dk, dweights = np.zeros_like(q), np.zeros_like(k), np.zeros_like(weights)
    filled = visible_keys((*q.shape[:2], k.shape[1]), False, q_lengths, k_lengths)
    for (b, t, j), s in np.ndenumerate(np.asarray(indices)):
        if 0 <= s < k.shape[1] and filled[b, t, s]:
            z = q[b, t] @ k[b, s]
            g = dy[b, t, j] * weights[b, t] * (z > 0)
            dweights[b, t] += dy[b, t, j] * np.maximum(z, 0)
            dq[b, t] += np.outer(g, k[b, s])
            dk[b, s] += g @ q[b, t]
    return dq, dk, dweights


def assert_selects(got, expected):
    np.testing.assert_array_equal(got[1], expected[1])
    np.testing.assert_array_equal(np.asarray(got[0], np.float64), expected[0])


def assert_near(got, expected, tolerance):
    """Each array is within `tolerance` of its largest expected magnitude."""
    for found, wanted in zip(got, expected, strict=True):
        assert np.isfinite(wanted).all()
        bound = tolerance * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(np.asarray(found, np.float64), wanted, rtol=0, atol=bound)
