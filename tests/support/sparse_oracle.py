"""Sparse attention and the indexer's losses in float64 NumPy, a head at a time, and their tests' inputs."""

import numpy as np

from tests.support import indexer_oracle
from tests.support.oracle import F32, capped, f64, normal


def operands(batch, queries, keys, slots, heads=(4, 2), dims=(32, 16), dtype=F32, latent=False):
    """`q`, `k`, `v` and indices with repeats, and with empty slots on both sides of the keys."""
    q = normal(0, (batch, queries, heads[0], dims[0]), dtype)
    k, v = (normal(1 + i, (batch, keys, heads[1], dim), dtype) for i, dim in enumerate(dims))
    indices = np.random.default_rng(3).integers(-1 - keys // 8, keys + 1, (batch, queries, slots))
    return q, k, dims[1] if latent else v, indices


def listed_singly(indices, block_size=1, key_range=None):
    """The keys that `[B, T, K]` or `[B, T, G, K]` indices stand for, with -1 outside the `key_range`."""
    indices = np.asarray(indices, np.int64)
    keys = (indices[..., None] * block_size + np.arange(block_size)).reshape(*indices.shape[:-1], -1)
    inner = tuple(range(2, keys.ndim))
    start, end = (np.expand_dims(np.broadcast_to(x, keys.shape[:2]), inner) for x in key_range or (0, np.inf))
    return np.where((keys >= start) & (keys < end), keys, -1)


def _list_of(indices, at, g):
    return indices[at[:2]] if indices.ndim == 3 else indices[at[:2]][g]


def _heads(q, k, indices, scale, sinks, soft_cap, lse=None):
    """For each head of each query: its place, its key head, its slots, their weights, its lse, the slopes."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    sinks = np.broadcast_to(-np.inf if sinks is None else f64(sinks), q.shape[2])
    for b, t, h in np.ndindex(q.shape[:3]):
        g = h // (q.shape[2] // k.shape[2])
        keys = _list_of(indices, (b, t), g)
        slots = np.flatnonzero(np.isin(keys, range(k.shape[1])))
        logits, slope = capped(scale * (k[b, keys[slots], g] @ q[b, t, h]), soft_cap)
        total = np.logaddexp.reduce([*logits, sinks[h]]) if lse is None else lse[b, t, h]
        yield (b, t, h), g, slots, np.exp(logits - total), total, slope


def sparse_attention(q, k, v, indices, scale=None, sinks=None, soft_cap=None):
    q, k, indices = f64(q), f64(k), np.asarray(indices)
    v = k[..., :v] if isinstance(v, int) else f64(v)
    out, lse = np.zeros((*q.shape[:3], v.shape[3])), np.zeros(q.shape[:3])
    for at, g, slots, weights, lse[at], _ in _heads(q, k, indices, scale, sinks, soft_cap):
        out[at] = weights @ v[at[0], _list_of(indices, at, g)[slots], g]
    return out, lse


def sparse_attention_grad(q, k, v, indices, dout, dlse=0.0, scale=None, sinks=None, soft_cap=None):
    """`dq`, `dk`, `dv` unless `v` is an int, and `dsinks` if there are sinks."""
    q, k, dout, indices, latent = f64(q), f64(k), f64(dout), np.asarray(indices), isinstance(v, int)
    dq, dk, dsinks, dlse = (
        np.zeros_like(q),
        np.zeros_like(k),
        np.zeros(q.shape[2]),
        dlse + np.zeros(q.shape[:3]),
    )
    v, dv = (k[..., :v], dk[..., :v]) if latent else (f64(v), np.zeros(v.shape))
    factor = q.shape[3] ** -0.5 if scale is None else scale
    for at, g, slots, weights, _, slope in _heads(q, k, indices, scale, sinks, soft_cap):
        rows = (at[0], _list_of(indices, at, g)[slots], g)
        dweights = v[rows] @ dout[at]
        common = dlse[at] - weights @ dweights
        dlogits = factor * slope * weights * (dweights + common)
        dq[at], dsinks[at[2]] = dlogits @ k[rows], dsinks[at[2]] + (1 - weights.sum()) * common
        np.add.at(dk, rows, np.outer(dlogits, q[at]))
        np.add.at(dv, rows, np.outer(weights, dout[at]))
    return [dq, dk] + [dv] * (not latent) + [dsinks] * (sinks is not None)


def indexer_kl_loss(
    scores, indices, q, k, scale=None, sinks=None, lse=None, soft_cap=None, block_size=1, key_range=None
):
    """The loss, and its gradient in `scores`. Blocks are whole but for the `key_range`."""
    keys = listed_singly(indices, block_size, key_range)
    mass = _slot_mass(q, k, keys, scale, sinks, soft_cap, lse)
    blocks = (*np.shape(indices), block_size)
    filled = np.isin(keys, range(k.shape[1])).reshape(blocks).any(-1)
    loss, dscores = _divergence(f64(scores), mass.reshape(blocks).sum(-1), filled)
    return (loss, dscores) if loss.ndim == 2 else (loss.mean(2), dscores / loss.shape[2])


def _slot_mass(q, k, keys, *softmax):
    mass = np.zeros(keys.shape)
    for at, g, slots, weights, *_ in _heads(f64(q), f64(k), keys, *softmax):
        _list_of(mass, at, g)[slots] += weights
    return mass


def _divergence(scores, mass, filled):
    loss, dscores = np.zeros(scores.shape[:-1]), np.zeros_like(scores)
    for at in np.ndindex(loss.shape):
        if len(slots := np.flatnonzero(filled[at])):
            target = mass[at][slots] / mass[at][slots].sum()
            predicted = scores[at][slots] - np.logaddexp.reduce(scores[at][slots])
            loss[at], dscores[at][slots] = target @ (np.log(target) - predicted), np.exp(predicted) - target
    return loss, dscores


def indexer_warmup_loss(
    index_q,
    index_k,
    weights,
    q,
    k,
    dloss,
    scale=None,
    sinks=None,
    lse=None,
    soft_cap=None,
    block_size=1,
    **masks,
):
    """The loss, and the gradient of `Σ dloss * loss` in the first three."""
    scores = indexer_oracle.scores(index_q, index_k, weights)
    visible = indexer_oracle.visible_keys((*q.shape[:2], k.shape[1]), **masks)
    by_key = _slot_mass(q, k, np.where(visible, np.arange(k.shape[1]), -1), scale, sinks, soft_cap, lse)
    mass, indices = np.zeros_like(scores), np.full(scores.shape, -1)
    for block in range(k.shape[1] // block_size):
        keys = np.arange(block_size) + block * block_size
        mass[..., block], indices[..., block] = (
            by_key[..., keys].sum(2),
            np.where(visible[..., keys[-1]], block, -1),
        )
    loss, dscores = _divergence(scores, mass, indices >= 0)
    with np.errstate(invalid="ignore"):
        dscores *= f64(dloss)[..., None]
    return loss, *indexer_oracle.lightning_indexer_grad(index_q, index_k, weights, indices, dscores)
