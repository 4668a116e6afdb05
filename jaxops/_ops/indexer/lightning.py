"""The lightning indexer: each query's best keys, and the hand-written gradient of their scores."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxops._core.args.indexer import (
    IndexerGradArgs,
    IndexerGradSpec,
)
from jaxops._core.jax_internals import checked
from jaxops._core.scaling import is_fp8
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose, choose_for_later, resumed
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops import block_notes
from jaxops._ops.checkpoint_names import SELECTION
from jaxops._ops.indexer import forward, indexer_checks
from jaxops._ops.indexer.forward import ForwardPlan
from jaxops._ops.indexer.kept import Request
from jaxops._ops.indexer.operators import LIGHTNING_INDEXER, LIGHTNING_INDEXER_GRAD
from jaxops._ops.masks import Masks, as_array_masks, as_lengths, clamp_lengths
from jaxops._parallel.sharding import as_cotangent, mesh_of, shard_of

_Operands = tuple[Array, Array, Array, Array | None]  # `q`, `k`, `weights` and `k_scale`.
_Saved = tuple[Array, _Operands]  # With the indices.
_BackwardPlan = Plan[IndexerGradArgs, tuple[Array, Array, Array]]


@refuses_symbolic_sizes
def lightning_indexer(
    q: ArrayLike,
    k: ArrayLike,
    weights: ArrayLike,
    *,
    top_k: int = 2048,
    keep_first: int = 0,
    keep_last: int = 0,
    candidates: ArrayLike | None = None,
    block_size: int = 1,
    causal: bool = True,
    window: int | None = None,
    q_lengths: ArrayLike | None = None,
    k_lengths: ArrayLike | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    k_scale: ArrayLike | None = None,
    sorted: bool = True,
    deterministic: bool = True,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Each query's best keys by `I[t, s] = Σ_h weights[t, h] * relu(q[t, h] · k[s])`.

    No scale is applied: fold it into `weights`. Neither the heads' products nor all `T * S` scores are
    stored. The scores' reverse derivative is `lightning_indexer_grad`, and needs only the inputs and the
    indices.

    Args:
        q: `[B, T, H, D]`. It may be fp8, with its scale folded into `weights`.
        k: `[B, S, D]`, one key for all heads. It may be fp8. The scores of fp8 inputs have no derivative.
        weights: `[B, T, H]`, of either sign.
        top_k: How many keys each query selects. Static.
        keep_first: How many of a query's first visible keys it always takes. Static.
        keep_last: The same for its last ones. Both count within `top_k`, and keep their true scores.
        candidates: `[B, T, C]`, blocks of keys, with -1 for none. Only their visible keys and the kept ones
            are scored, so the cost follows `C` and not the length. Their order and repeats do not matter.
        block_size: Candidate `j` stands for the keys from `j * block_size` up to the next block. Static.
        causal: Whether a query sees only the keys up to its position.
        window: A causal query sees only the last `window` tokens, its own included. Static.
        q_lengths: `[B]`; the queries past a length select nothing. By default `T`.
        k_lengths: `[B]`; the keys past a length are not seen. By default `S`. A padded causal batch needs
            both lengths, or `q_positions`.
        key_range: `(start, end)`, each `[B, T]`: a query sees only `start <= s < end`, besides the other
            limits. See `key_range_from_offsets` and `key_range_from_segment_ids`.
        q_positions: `[T]` or `[B, T]`, where each query stands, for queries in any order. A negative one sees
            nothing. By default query `t` stands at `t + k_length - q_length`, or with `compression` at `t`.
            A call that leaves this in doubt raises.
        compression: How many tokens each key stands for. A causal query at `p` sees whole groups only, the
            keys `s < (p + 1) // compression`. `k_lengths`, `key_range` and the indices count keys. Static.
        k_scale: `[B, S]` or a scalar, a factor on each key's score.
        sorted: Best first. If False, the same keys in ascending order, which is faster.
        deterministic: Whether the keys' gradient has the same bits on every run. If False, a GPU adds it
            up with float atomics.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 scores and int32 indices, each `[B, T, top_k]`, ordered as by `top_k`. A query that sees
        fewer keys has `(-inf, -1)` in its last slots.

    Examples:
        >>> q, k, weights = jnp.ones((1, 3, 1, 1)), jnp.array([[[1.0], [3.0], [2.0]]]), jnp.ones((1, 3, 1))
        >>> jaxops.lightning_indexer(q, k, weights, top_k=2)[1].tolist()
        [[[0, -1], [1, 0], [1, 2]]]
    """
    queries, weights = indexer_checks.as_queries(q, weights, fp8=True)
    keys = indexer_checks.as_keys(k, queries, fp8=True)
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
    scale = None if k_scale is None else checks.as_array("k_scale", k_scale)
    if scale is not None and (jnp.iscomplexobj(scale) or scale.shape not in ((), keys.shape[:2])):
        expected = f"a real scalar or [B, S], here {list(keys.shape[:2])}"
        raise ValueError(f"k_scale is {scale.dtype}{list(scale.shape)}; expected {expected}")
    request = indexer_checks.as_request(top_k, sorted, keep_first, keep_last, block_size, keys.shape[1])
    listed = indexer_checks.as_candidates(candidates, block_size, queries)

    spec = forward.spec_of(queries, keys, request, indexer_checks.listed_keys(listed, request))
    plan = choose(LIGHTNING_INDEXER, implementation, (queries, keys), spec)
    deterministic = checks.as_flag("deterministic", deterministic)
    grad_spec = _grad_spec(queries, keys, request.selection.k, deterministic)
    backward = choose_for_later(LIGHTNING_INDEXER_GRAD, implementation, (queries, keys), grad_spec)
    options = _Options(plan, backward, request, deterministic)
    scale = None if scale is None else scale.astype(jnp.float32)
    scores, indices = _index(options, queries, keys, weights, scale, listed, masks)
    pooled = block_notes.Blocks("lightning_indexer", masks.compression, indices.shape[-1], keys.shape[1])
    block_notes.note(pooled, indices)
    return scores, indices


@refuses_symbolic_sizes
def lightning_indexer_grad(
    q: ArrayLike,
    k: ArrayLike,
    weights: ArrayLike,
    indices: ArrayLike,
    dy: ArrayLike,
    *,
    q_lengths: ArrayLike | None = None,
    k_lengths: ArrayLike | None = None,
    deterministic: bool = True,
    implementation: Implementation | None = None,
) -> tuple[Array, Array, Array]:
    """The gradient of `Σ dy * scores` for the scores of the keys at `indices`. Its cost grows as `T * K`.

    With `z = q[t, h] · k[indices[t, j]]` and `g = dy[t, j] * weights[t, h] * (z > 0)`:

        dq[t, h] = Σ_j g * k[indices[t, j]]
        dk[s] = Σ over the slots whose index is s, Σ_h g * q[t, h]
        dweights[t, h] = Σ_j dy[t, j] * relu(z)

    Args:
        q: `[B, T, H, D]`.
        k: `[B, S, D]`.
        weights: `[B, T, H]`.
        indices: `[B, T, K]`, in any order. One outside `[0, k_length)` is an empty slot. Repeats add.
        dy: `[B, T, K]`. What it holds at an empty slot does not matter.
        q_lengths: `[B]`; the slots of the queries past a length are empty. By default `T`.
        k_lengths: `[B]`, by default `S`.
        deterministic: Whether `dk` has the same bits on every run. If False, a GPU uses float atomics.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        `(dq, dk, dweights)`, in the shapes and types of `q`, `k` and `weights`.
    """
    queries, weights = indexer_checks.as_queries(q, weights, fp8=False)
    keys = indexer_checks.as_keys(k, queries, fp8=False)
    slots = checks.as_slots("indices", indices, queries)
    cotangent = checks.as_floats("dy", dy)
    if cotangent.shape != slots.shape:
        raise ValueError(f"dy has shape {cotangent.shape}; expected {slots.shape}, like indices")
    lengths = (
        as_lengths("q_lengths", q_lengths, len(queries)),
        as_lengths("k_lengths", k_lengths, len(queries)),
    )
    deterministic = checks.as_flag("deterministic", deterministic)
    spec = _grad_spec(queries, keys, slots.shape[2], deterministic)
    plan = choose(LIGHTNING_INDEXER_GRAD, implementation, (queries, keys), spec)
    dq, dk, dweights = call(
        _gradient, plan, deterministic, queries, keys, weights, slots, cotangent, *lengths
    )
    return dq, dk.astype(keys.dtype), dweights


def _grad_spec(q: Array, k: Array, slots: int, deterministic: bool) -> IndexerGradSpec:
    """A kernel's limits are on one device's part of the call, which has every position of `k`."""
    batch = min(shard_of(x).shape[0] for x in (q, k))
    q_part, k_part = (jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in (shard_of(q), k))
    return IndexerGradSpec(q_part, k_part, slots, deterministic)


def _gradient(
    plan: _BackwardPlan,
    deterministic: bool,
    q: Array,
    k: Array,
    weights: Array,
    indices: Array,
    dy: Array,
    q_lengths: Array | None = None,
    k_lengths: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`dk` stays in float32."""
    if 0 in (indices.size, k.size):
        return jnp.zeros_like(q), jnp.zeros(k.shape, jnp.float32), jnp.zeros_like(weights)
    lengths = (clamp_lengths("q_lengths", q_lengths, q), clamp_lengths("k_lengths", k_lengths, k))
    in_range = (indices >= -1) & (indices < k.shape[1])
    indices = checked(indices, in_range, f"indices has an entry outside [0, {k.shape[1]}) that is not -1")
    query = jnp.arange(q.shape[1], dtype=jnp.int32)
    args = IndexerGradArgs(q, k, weights, indices, dy.astype(jnp.float32), *lengths, query, deterministic)
    dq, dk, dweights = plan.run(args)
    return dq.astype(q.dtype), dk, dweights.astype(weights.dtype)


@dataclasses.dataclass(frozen=True)
class _Options:
    plan: ForwardPlan
    backward: _BackwardPlan
    request: Request
    deterministic: bool


@functools.partial(jax.jit, static_argnums=0)
def _index(
    options: _Options,
    q: Array,
    k: Array,
    weights: Array,
    k_scale: Array | None,
    candidates: Array | None,
    masks: Masks,
) -> tuple[Array, Array]:
    operands = q, k, weights, k_scale
    found = call(
        forward.select, options.plan, options.request, *lax.stop_gradient((*operands, candidates, masks))
    )
    scores, indices = checkpoint_name(found, SELECTION)
    return _with_gradient(options, scores, indices, operands), indices


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(options: _Options, scores: Array, indices: Array, operands: _Operands) -> Array:
    """Gives the scores their gradient. A caller who uses only the indices never meets this rule."""
    return scores


def _forward(options: _Options, scores: Array, indices: Array, operands: _Operands) -> tuple[Array, _Saved]:
    return scores, (indices, operands)


def _backward(options: _Options, saved: _Saved, dy: Array) -> tuple[None, None, tuple[Array | None, ...]]:
    indices, operands = saved
    q, k, weights, k_scale = operands
    for name, x in (("q", q), ("k", k)):
        if is_fp8(x.dtype):
            raise TypeError(
                f"lightning_indexer's scores cannot be differentiated with {name} in {x.dtype}; "
                "put them under jax.lax.stop_gradient, or train the indexer in a wider type"
            )
    with resumed(options.backward) as plan, mesh_of(saved):
        gradient = functools.partial(call, _gradient, plan, options.deterministic, q, k, weights, indices)
        dq, dk, dweights = gradient(dy)
        dscale = jax.tree.map(jnp.zeros_like, k_scale)
        if k_scale is not None and k.size:
            # A score is homogeneous in its key, so Σ dy * score is dk · k. An unselected key may be NaN.
            dscale = jnp.where(dk == 0, 0, dk * k.astype(jnp.float32)).sum(-1 if k_scale.ndim else None)
            dq, dk, dweights = gradient(dy * (_at_slots(plan, k_scale, indices) if k_scale.ndim else k_scale))
        return None, None, tuple(map(as_cotangent, (dq, dk, dweights, dscale), operands))


def _at_slots(plan: _BackwardPlan, k_scale: Array, indices: Array) -> Array:
    take = jax.vmap(lambda scale, index: scale[index])
    return plan.as_reference.per_shard(take, "BT", k_scale="B*", indices="BT")(k_scale, indices)


_with_gradient.defvjp(_forward, _backward)
