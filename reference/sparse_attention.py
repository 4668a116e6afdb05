"""Each query attends to the keys in its own list: gather them, then take a softmax."""

import jax
import jax.numpy as jnp
from jax import Array


def gather(x: Array, indices: Array, filled: Array) -> Array:
    """`[B, S, G, D]` as float32 `[B, T, K, G, D]`, zero in empty slots."""
    rows = x.astype(jnp.float32)[jnp.arange(len(x))[:, None, None], jnp.where(filled, indices, 0)]
    return jnp.where(filled[..., None, None], rows, 0)


def capped(logits: Array, soft_cap: float | None) -> Array:
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


def softmax(logits: Array, sinks: Array) -> tuple[Array, Array]:
    """The weights of `[B, T, H, K]` logits beside a sink per head, and the log-sum-exp. -inf is no entry."""
    logits = jnp.concatenate([logits, jnp.broadcast_to(sinks[:, None], (*logits.shape[:3], 1))], 3)
    empty = (logits == -jnp.inf).all(3)
    logits = jnp.where(empty[..., None], 0, logits)
    weights = jnp.where(empty[..., None], 0, jax.nn.softmax(logits)[..., :-1])
    return weights, jnp.where(empty, -jnp.inf, jax.nn.logsumexp(logits, 3))


def slot_logits(
    q: Array, k: Array, indices: Array, filled: Array, scale: Array, soft_cap: float | None = None
) -> Array:
    """`[B, T, H, K]`, -inf in empty slots. `scale` is a scalar or `[G]`."""
    grouped = _by_group(jnp.where(filled.any(2)[..., None, None], q.astype(jnp.float32), 0), k)
    logits = jnp.einsum("btgrd,btjgd->btgrj", grouped, gather(k, indices, filled))
    logits = capped(logits * scale.reshape(1, 1, -1, 1, 1), soft_cap).reshape(*q.shape[:3], -1)
    return jnp.where(filled[:, :, None], logits, -jnp.inf)


def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    filled: Array,
    scale: Array,
    sinks: Array,
    soft_cap: float | None = None,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. A head with no sink has -inf in `sinks`."""
    weights, lse = softmax(slot_logits(q, k, indices, filled, scale, soft_cap), sinks)
    out = jnp.einsum("btgrj,btjgd->btgrd", _by_group(weights, k), gather(v, indices, filled))
    return jnp.where(filled.any(2)[..., None, None], out.reshape(*q.shape[:3], -1), 0).astype(q.dtype), lse


def sparse_attention_grad(
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    filled: Array,
    scale: Array,
    sinks: Array,
    dout: Array,
    dlse: Array,
    soft_cap: float | None = None,
) -> tuple[Array, Array, Array]:
    """float32 `dq`, `dk` and `dv`."""
    live = filled.any(2)[..., None]
    logits = slot_logits(q, k, indices, filled, scale, soft_cap)
    weights = _by_group(softmax(logits, sinks)[0], k)
    q, dout = (_by_group(jnp.where(live[..., None], x.astype(jnp.float32), 0), k) for x in (q, dout))
    dweights = jnp.einsum("btgrd,btjgd->btgrj", dout, gather(v, indices, filled))
    delta = (weights * dweights).sum(4, keepdims=True) - _by_group(jnp.where(live, dlse, 0)[..., None], k)
    dlogits = scale * weights * (dweights - delta)
    if soft_cap is not None:
        dlogits *= _by_group(jnp.where(filled[:, :, None], 1 - (logits / soft_cap) ** 2, 0), k)

    def scatter(like: Array, rows: Array) -> Array:
        place = (jnp.arange(len(like))[:, None, None], jnp.where(filled, indices, like.shape[1]))
        return jnp.zeros(like.shape, jnp.float32).at[place].add(rows, mode="drop")

    dq = jnp.einsum("btgrj,btjgd->btgrd", dlogits, gather(k, indices, filled))
    dk = scatter(k, jnp.einsum("btgrj,btgrd->btjgd", dlogits, q))
    return jax.lax.collapse(dq, 2, 4), dk, scatter(v, jnp.einsum("btgrj,btgrd->btjgd", weights, dout))


def _by_group(x: Array, k: Array) -> Array:
    return x.reshape(*x.shape[:2], k.shape[2], -1, x.shape[3])
