"""`indexer_warmup_loss`: teaches the indexer to predict the attention over every visible key."""

import dataclasses
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxops._core.args.losses import HeadShards, WarmupArgs, WarmupGradArgs, WarmupSpec
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose, choose_for_later, resumed
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.operator import Result
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.sinks import finite_sinks
from jaxops._ops.checkpoint_names import LOSS
from jaxops._ops.masks import Masks, as_array_masks
from jaxops._ops.sparse import loss_checks
from jaxops._ops.sparse.operators import INDEXER_WARMUP_LOSS, INDEXER_WARMUP_LOSS_GRAD
from jaxops._parallel.joint import joint_axes
from jaxops._parallel.sharding import as_cotangent, mesh_of

_Attention = tuple[Array, Array, Array, Array, Array | None]  # `q`, `k`, the scale, the sinks and `lse`.
_Args = TypeVar("_Args", WarmupArgs, WarmupGradArgs)


@refuses_symbolic_sizes
def indexer_warmup_loss(
    index_q: ArrayLike,
    index_k: ArrayLike,
    weights: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    *,
    block_size: int = 1,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    lse: ArrayLike | None = None,
    causal: bool = True,
    window: int | None = None,
    q_lengths: ArrayLike | None = None,
    k_lengths: ArrayLike | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    implementation: Implementation | None = None,
) -> Array:
    """`indexer_kl_loss` over every key that a query sees: the loss of the dense warm-up stage.

    The scores are `lightning_indexer`'s, of `index_q`, `index_k` and `weights`, and only those three have a
    gradient. The cost is proportional to the visible pairs, and no `T * S` array is stored. The training
    guide shows how to warm up a `block_indexer` with it.

    Args:
        index_q: The indexer's queries, `[B, T, Hi, Di]`.
        index_k: The indexer's keys, `[B, S, Di]`, or `[B, S // block_size, Di]`.
        weights: `[B, T, Hi]`.
        q: The attention's queries, `[B, T, H, D]`.
        k: The attention's keys, `[B, S, G, D]`.
        block_size: With `n`, row `j` of `index_k` is pooled from the keys `j * n` to `j * n + n - 1`, and its
            target is the sum over those that the query sees. As in `lightning_indexer` with `compression=n`,
            it counts only if the query sees its last key. The masks and lengths stay the attention's, and
            count the keys of `k`. Static.
        scale: The attention's, by default `D ** -0.5`.
        soft_cap: The attention's. Static.
        sinks: The attention's, `[H]`. Each head's softmax includes its sink.
        lse: `[B, T, H]`, the attention's own log-sum-exp, as in `indexer_kl_loss`.
        causal: Whether a query sees only the keys up to its position.
        window: A causal query sees only the last `window` tokens, its own included. Static.
        q_lengths: `[B]`; the queries past a length see nothing. By default `T`.
        k_lengths: `[B]`; the keys past a length are not seen. By default `S`. A padded causal batch needs
            both lengths, or `q_positions`.
        key_range: `(start, end)`, each `[B, T]`: a query sees only `start <= s < end`, besides the rest.
        q_positions: `[T]` or `[B, T]`, where each query stands, as in `lightning_indexer`.
        compression: How many tokens each key of `k` stands for, as in `lightning_indexer`. Static.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 `[B, T]`, 0 for a query that sees no key.
    """
    queries, keys = attention_checks.as_queries_and_keys(q, k)
    block_size = checks.as_static_int("block_size", block_size, 1)
    indexer = _as_indexer((index_q, index_k, weights), queries)
    loss_checks.check_index_keys(indexer[1], keys, block_size)
    loss_checks.check_compression(block_size, compression, queries, keys)
    attention = (
        queries,
        keys,
        *attention_checks.as_softmax(scale, sinks, queries),
        attention_checks.as_lse(lse, queries),
    )
    masks = as_array_masks(
        queries,
        keys,
        causal=causal,
        q_lengths=q_lengths,
        k_lengths=k_lengths,
        window=window,
        key_range=key_range,
        q_positions=q_positions,
        compression=compression,
    )
    soft_cap = attention_checks.as_soft_cap(soft_cap)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*indexer[:2], queries, keys)]
    spec = WarmupSpec._make([*shapes, soft_cap])
    plan = choose(INDEXER_WARMUP_LOSS, implementation, (queries, keys), spec)
    backward = choose_for_later(INDEXER_WARMUP_LOSS_GRAD, implementation, (queries, keys), spec)
    return _dense_loss(_Options(plan, backward, soft_cap, block_size), indexer, attention, masks)


def _as_indexer(given: tuple[ArrayLike, ...], q: Array) -> tuple[Array, Array, Array]:
    index_q, index_k, weights = map(checks.as_floats, ("index_q", "index_k", "weights"), given)
    if index_q.ndim != 4 or index_q.shape[:2] != q.shape[:2] or 0 in index_q.shape[2:]:
        expected = f"[B, T, heads, size], here [{len(q)}, {q.shape[1]}, above 0, above 0]"
        raise ValueError(f"index_q has shape {index_q.shape} but q has {q.shape}; expected {expected}")
    if index_k.ndim != 3 or index_k.shape[::2] != index_q.shape[::3]:
        expected = f"[B, S, size], here [{len(q)}, S, {index_q.shape[3]}]"
        raise ValueError(f"index_k has shape {index_k.shape}; expected {expected}, as in index_q")
    if weights.shape != index_q.shape[:3]:
        expected = f"[B, T, heads], here {list(index_q.shape[:3])}"
        raise ValueError(f"weights has shape {weights.shape}; expected {expected}, as in index_q")
    return index_q, index_k, weights


@dataclasses.dataclass(frozen=True)
class _Options:
    plan: Plan[WarmupArgs, tuple[Array, Array]]
    backward: Plan[WarmupGradArgs, tuple[Array, Array, Array]]
    soft_cap: float | None
    block_size: int


@functools.partial(jax.jit, static_argnums=0)
def _dense_loss(
    options: _Options, indexer: tuple[Array, Array, Array], attention: _Attention, masks: Masks
) -> Array:
    q, k, scale, sinks, lse = lax.stop_gradient(attention)
    if 0 in (q.size, k.shape[1] // options.block_size):
        return jnp.zeros(q.shape[:2], jnp.float32)
    with mesh_of((q, masks)):
        start, end = masks.ranges(q, k)
    args = WarmupArgs(
        *indexer,
        q,
        k,
        start,
        end,
        scale,
        finite_sinks(sinks),
        lse,
        options.soft_cap,
        options.block_size,
        HeadShards(),
    )
    loss, lse = checkpoint_name(call(_run, options.plan, None, lax.stop_gradient(args)), LOSS)
    return _with_gradient(options, loss, args.replace(lse=lse))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(options: _Options, loss: Array, args: WarmupArgs) -> Array:
    """Gives `loss` its gradient. It is found outside this rule, where a checkpoint can see its name."""
    return loss


def _forward(options: _Options, loss: Array, args: WarmupArgs) -> tuple[Array, WarmupArgs]:
    return loss, args


def _backward(options: _Options, args: WarmupArgs, dloss: Array) -> tuple[None, WarmupArgs]:
    with resumed(options.backward) as plan:
        dq, dk, dweights = call(_run, plan, None, WarmupGradArgs(dloss, args))
    gradients = jax.tree.map(lambda _: None, args).replace(
        index_q=as_cotangent(dq, args.index_q),
        index_k=as_cotangent(dk, args.index_k),
        weights=as_cotangent(dweights, args.weights),
    )
    return None, gradients


def _run(plan: Plan[_Args, Result], _: None, args: _Args) -> Result:
    def on_shard(shard: _Args) -> Result:
        names = joint_axes()
        return plan.run_on_one_device(shard.among(HeadShards(names["A"], names["I"])))

    return plan.run(args, on_shard)


_with_gradient.defvjp(_forward, _backward)
