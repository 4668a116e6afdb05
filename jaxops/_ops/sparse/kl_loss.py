"""The losses that teach the lightning indexer to predict the attention: over its selection, or all keys."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.args.sparse import Sparse
from jaxops._core.warmup import Warmup, is_out_of_range
from jaxops._dispatch import checks
from jaxops._dispatch.call import Backward, call
from jaxops._dispatch.choice import Implementation, Plan, choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._ops.attention.sinks import finite_sinks
from jaxops._ops.indexer import indexer_checks
from jaxops._ops.indexer.indexer_checks import clamp_lengths
from jaxops._ops.indexer.key_range import as_key_range, visible_keys
from jaxops._ops.sparse import sparse_checks
from jaxops._ops.sparse.attention import SPARSE_AXES
from jaxops._parallel.batching import largest_of_entries
from jaxops._parallel.per_shard import spread
from jaxops._parallel.sharding import as_cotangent, mesh_of
from jaxops._xla import indexer_warmup_loss as xla
from jaxops._xla.sparse_attention import attention_mass, sparse_attention
from jaxops.reference import indexer_loss as reference
from jaxops.reference.sparse_attention import slot_logits

# The target and the scores need every head for each key, so sharded heads are gathered.
_WARMUP_AXES = {"index_q": "BT*", "index_k": "Bs", "weights": "BT*", "q": "BT*", "k": "Bs*"}
_WARMUP_AXES |= {"key_range": "BT", "key_range's end": "BT", "scale": "", "sinks": "*", "lse": "BT*"}


@refuses_symbolic_sizes
def indexer_kl_loss(
    scores: ArrayLike,
    indices: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    lse: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`KL(p || softmax(scores))` over each query's selected keys: the loss of the sparse training stage.

    `p` is the attention of `q` on those keys, summed over heads and normalised to 1. It is a target: only
    `scores` has a gradient. No `T * H * K` array is stored.

    Args:
        scores: `[B, T, K]`, from `lightning_indexer`. What it holds at an empty slot does not matter.
        indices: `[B, T, K]`. One outside `[0, S)` is an empty slot.
        q: The attention's queries, `[B, T, H, D]`.
        k: The attention's keys, `[B, S, G, D]`.
        scale: The attention's, by default `D ** -0.5`.
        sinks: The attention's, `[H]`. Each head's softmax includes its sink.
        lse: `[B, T, H]`, the attention's own log-sum-exp, sinks included, to use as each head's denominator.
            It saves a pass, and it is the right one if the attention also saw other keys.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 `[B, T]`, 0 for a query with no key.

    Example:
        >>> q, k = jnp.zeros((1, 1, 1, 1)), jnp.ones((1, 2, 1, 1))  # Both keys get half of the attention.
        >>> scores = jnp.log(jnp.array([[[0.8, 0.2]]]))
        >>> round(jaxops.indexer_kl_loss(scores, [[[0, 1]]], q, k).item(), 3)
        0.223
    """
    queries, keys = sparse_checks.as_queries_and_keys(q, k)
    slots, predicted = checks.as_slots("indices", indices, queries), checks.as_floats("scores", scores)
    if predicted.shape != slots.shape:
        raise ValueError(f"scores has shape {predicted.shape}; expected {slots.shape}, like indices")
    problem = Sparse(queries, keys, None, slots, *sparse_checks.as_softmax(scale, sinks, queries))
    heads = sparse_checks.on_one_device(problem.heads(0), queries)
    plan = choose("indexer_kl_loss", implementation, (queries, keys), heads)
    return _selected_loss(plan, sinks is not None, predicted, problem, sparse_checks.as_lse(lse, queries))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _selected_loss(plan: Plan, has_sinks: bool, scores: Array, problem: Sparse, lse: Array | None) -> Array:
    if 0 in (scores.size, problem.k.size):
        return jnp.zeros(scores.shape[:2], jnp.float32)
    with mesh_of((scores, problem)):
        mass = call(_mass, plan, has_sinks, *lax.stop_gradient((problem, lse)))
        return reference.divergence(scores, mass, problem.filled)


def _mass(plan: Plan, has_sinks: bool, problem: Sparse, lse: Array | None) -> Array:
    problem = problem._replace(indices=sparse_checks.check_indices(problem.indices, problem.k.shape[1]))
    problem = problem._replace(sinks=finite_sinks(problem.sinks)) if has_sinks else problem
    find = plan.resolve(functools.partial(attention_mass, target=plan.target), _mass_by_formula)
    mass_under = spread(plan, lambda lse, *fields: find(Sparse(*fields), lse), "BT", lse="BTH", **SPARSE_AXES)
    mass = mass_under(lse, *problem)
    if lse is None and not has_sinks:  # Each head's weights add up to 1.
        return mass

    def again() -> Array:
        own = _own_lse(plan, problem)
        whole = jnp.logaddexp(own, problem.sinks[None, None]) if lse is None else lse
        return mass_under(reference.rescaled(own, whole, 2), *problem)

    if plan.implementation == "reference":
        return again()
    # The sinks, or keys that were not selected, can take so much that what is left underflows.
    return lax.cond(largest_of_entries(is_out_of_range(mass, problem.filled)), again, lambda: mass)


def _own_lse(plan: Plan, problem: Sparse) -> Array:
    """Each head's log-sum-exp over the selected keys alone."""

    def on_shard(*fields: Array) -> Array:
        part = Sparse(*fields)
        if plan.implementation == "reference":
            return jax.nn.logsumexp(slot_logits(part.q, part.k, part.indices, part.filled, part.scale), 3)
        return sparse_attention(
            part._replace(sinks=jnp.full_like(part.sinks, -jnp.inf)), 1, target=plan.target
        )[1]

    return spread(plan, on_shard, "BTH", **SPARSE_AXES)(*problem)


def _mass_by_formula(problem: Sparse, lse: Array | None) -> Array:
    logits = slot_logits(problem.q, problem.k, problem.indices, problem.filled, problem.scale)
    return reference.attention_mass(logits, problem.filled, problem.sinks, lse)


@refuses_symbolic_sizes
def indexer_warmup_loss(
    index_q: ArrayLike,
    index_k: ArrayLike,
    weights: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    lse: ArrayLike | None = None,
    causal: bool = True,
    q_lengths: ArrayLike | None = None,
    k_lengths: ArrayLike | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`indexer_kl_loss` over every key that a query sees: the loss of the dense warm-up stage.

    The scores are `lightning_indexer`'s, of `index_q`, `index_k` and `weights`, and only those three have a
    gradient. Time follows the visible pairs, and no `T * S` array is stored.

    Args:
        index_q: The indexer's queries, `[B, T, Hi, Di]`.
        index_k: The indexer's keys, `[B, S, Di]`.
        weights: `[B, T, Hi]`.
        q: The attention's queries, `[B, T, H, D]`.
        k: The attention's keys, `[B, S, G, D]`.
        scale: The attention's, by default `D ** -0.5`.
        sinks: The attention's, `[H]`. Each head's softmax includes its sink.
        lse: `[B, T, H]`, the attention's own log-sum-exp, as in `indexer_kl_loss`.
        causal: Whether query `t` sees only the keys `s <= t + k_length - q_length`.
        q_lengths: `[B]`; the queries past a length see nothing. By default `T`.
        k_lengths: `[B]`; the keys past a length are not seen. By default `S`.
        key_range: `(start, end)`, each `[B, T]`: a query sees only `start <= s < end`, besides the rest.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 `[B, T]`, 0 for a query that sees no key.
    """
    queries, keys = sparse_checks.as_queries_and_keys(q, k)
    indexer = _as_indexer(index_q, index_k, weights, queries, keys)
    attention = (
        queries,
        keys,
        *sparse_checks.as_softmax(scale, sinks, queries),
        sparse_checks.as_lse(lse, queries),
    )
    masks = (
        indexer_checks.as_lengths("q_lengths", q_lengths, len(queries)),
        indexer_checks.as_lengths("k_lengths", k_lengths, len(queries)),
        as_key_range(key_range, queries.shape[:2]),
    )
    facts = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*indexer[:2], queries, keys)]
    plan = choose("indexer_warmup_loss", implementation, (queries, keys), *facts)
    backward = Backward.choose("indexer_warmup_loss_grad", implementation, (queries, keys), *facts)
    return _dense_loss(_Options(plan, backward, checks.as_flag("causal", causal)), indexer, attention, masks)


def _as_indexer(index_q: Any, index_k: Any, weights: Any, q: Array, k: Array) -> tuple[Any, Any, Any]:
    index_q, index_k = checks.as_floats("index_q", index_q), checks.as_floats("index_k", index_k)
    weights = checks.as_floats("weights", weights)
    if index_q.ndim != 4 or index_q.shape[:2] != q.shape[:2] or 0 in index_q.shape[2:]:
        expected = f"[B, T, heads, size], here [{len(q)}, {q.shape[1]}, above 0, above 0]"
        raise ValueError(f"index_q has shape {index_q.shape} but q has {q.shape}; expected {expected}")
    for name, x, axes, shape in (
        ("index_k", index_k, "B, S, size", (*k.shape[:2], index_q.shape[3])),
        ("weights", weights, "B, T, heads", index_q.shape[:3]),
    ):
        if x.shape != shape:
            raise ValueError(
                f"{name} has shape {x.shape}; expected [{axes}], here {list(shape)}, as in index_q and k"
            )
    return index_q, index_k, weights


@dataclasses.dataclass(frozen=True)
class _Options:
    plan: Plan
    backward: Backward
    causal: bool


@functools.partial(jax.jit, static_argnums=0)
def _dense_loss(options: _Options, indexer: tuple[Array, Array, Array], attention: Any, masks: Any) -> Array:
    (q, k, scale, sinks, lse), (q_lengths, k_lengths, key_range) = lax.stop_gradient(attention), masks
    if 0 in (q.size, k.size):
        return jnp.zeros(q.shape[:2], jnp.float32)
    with mesh_of((q, masks)):
        lengths = (clamp_lengths("q_lengths", q_lengths, q), clamp_lengths("k_lengths", k_lengths, k))
        start, end = visible_keys(q.shape[1], *lengths, options.causal, key_range)
    return _warm_up(options, Warmup(*indexer, q, k, start, end, scale, finite_sinks(sinks), lse))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _warm_up(options: _Options, problem: Warmup) -> Array:
    return _forward(options, problem)[0]


def _forward(options: _Options, problem: Warmup) -> tuple[Array, Warmup]:
    loss, lse = call(_loss, options.plan, None, problem)
    return loss, problem._replace(lse=lse)


def _backward(options: _Options, problem: Warmup, dloss: Array) -> tuple[Any]:
    with options.backward.resumed() as plan:
        gradients = map(as_cotangent, call(_gradient, plan, None, problem, dloss), problem)
    return (Warmup._make([*gradients] + [None] * (len(problem) - 3)),)


def _loss(plan: Plan, _: None, problem: Warmup) -> tuple[Array, Array]:
    loss = plan.resolve(functools.partial(xla.indexer_warmup_loss, target=plan.target), _loss_by_formula)
    return spread(plan, lambda *fields: loss(Warmup(*fields)), ("BT", "BT"), **_WARMUP_AXES)(*problem)


def _gradient(plan: Plan, _: None, problem: Warmup, dloss: Array) -> tuple[Array, ...]:
    gradient = plan.resolve(
        functools.partial(xla.indexer_warmup_loss_grad, target=plan.target), _gradient_by_formula
    )
    results = ("=index_q", "=index_k", "=weights")
    run = spread(
        plan, lambda dloss, *fields: gradient(Warmup(*fields), dloss), results, dloss="BT", **_WARMUP_AXES
    )
    return run(dloss, *problem)


def _loss_by_formula(problem: Warmup) -> tuple[Array, Array]:
    key = jnp.arange(problem.k.shape[1], dtype=jnp.int32)[None, None]
    visible = (key >= problem.start[..., None]) & (key < problem.end[..., None])
    return reference.indexer_warmup_loss(*problem[:5], visible, problem.scale, problem.sinks, problem.lse)


def _gradient_by_formula(problem: Warmup, dloss: Array) -> tuple[Array, ...]:
    return jax.vjp(
        lambda *indexer: _loss_by_formula(Warmup._make((*indexer, *problem[3:])))[0], *problem[:3]
    )[1](dloss)


_warm_up.defvjp(_forward, _backward)
