"""`range_attention` in float64 NumPy, with its masks decided one pair at a time, and its tests' inputs."""

import numpy as np

from tests.support.oracle import F32, capped, f64, normal


def operands(batch, queries, keys, heads=(4, 2), dims=(32, 16), dtype=F32, latent=False):
    q = normal(0, (batch, queries, heads[0], dims[0]), dtype)
    k, v = (normal(1 + i, (batch, keys, heads[1], dim), dtype) for i, dim in enumerate(dims))
    return q, k, dims[1] if latent else v


def visible_pairs(
    q,
    k,
    causal=True,
    window=None,
    q_lengths=None,
    k_lengths=None,
    key_range=None,
    q_positions=None,
    compression=1,
):
    """`[B, T, S]`."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    t, s = np.arange(queries)[None, :, None], np.arange(keys)[None, None]
    q_lengths = np.reshape(queries if q_lengths is None else q_lengths, (-1, 1, 1))
    k_lengths = np.reshape(keys if k_lengths is None else k_lengths, (-1, 1, 1))
    visible = np.ones((batch, queries, keys), bool) & (t < q_lengths) & (s < k_lengths)
    if q_positions is None:
        position = t + k_lengths - q_lengths if compression == 1 else t
    else:
        position = np.asarray(q_positions, np.int64)[..., None]
        visible &= position >= 0
    last_token = s * compression + compression - 1
    if causal:
        visible &= last_token <= position
    if window is not None:
        visible &= last_token > position - window
    if key_range is not None:
        visible &= (s >= np.asarray(key_range[0])[..., None]) & (s < np.asarray(key_range[1])[..., None])
    return visible


def range_attention(q, k, v, dout, dlse, scale=None, sinks=None, soft_cap=None, **masks):
    """The output and the lse, then `dq`, `dk`, `dv` unless `v` is an int, and `dsinks` if there are sinks."""
    visible, latent = visible_pairs(q, k, **masks), isinstance(v, int)
    q, k, dout, dlse = f64(q), f64(k), f64(dout), f64(dlse)
    dq, dk, dsinks = np.zeros_like(q), np.zeros_like(k), np.zeros(q.shape[2])
    v, dv = (k[..., :v], dk[..., :v]) if latent else (f64(v), np.zeros(v.shape))
    out, lse = np.zeros(dout.shape), np.zeros(dlse.shape)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    for at in np.ndindex(q.shape[:3]):
        b, t, h = at
        rows = (b, np.flatnonzero(visible[b, t]), h // (q.shape[2] // k.shape[2]))
        logits, slope = capped(scale * (k[rows] @ q[at]), soft_cap)
        lse[at] = np.logaddexp.reduce(np.append(logits, -np.inf if sinks is None else f64(sinks)[h]))
        weights = np.exp(logits - lse[at])
        out[at] = weights @ v[rows]

        dweights = v[rows] @ dout[at]
        common = dlse[at] - weights @ dweights
        dlogits = scale * slope * weights * (dweights + common)
        dq[at] = dlogits @ k[rows]
        dk[rows] += np.outer(dlogits, q[at])
        dv[rows] += np.outer(weights, dout[at])
        dsinks[h] += (1 - weights.sum()) * common
    return [out, lse, dq, dk] + [dv] * (not latent) + [dsinks] * (sinks is not None)
