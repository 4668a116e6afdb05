"""The lightning indexer: each query's best keys, and the hand-written gradient of their scores."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.indexer import Gradient, Scoring, Selection
from jaxops._core.jax_internals import checked
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.scaling import is_fp8
from jaxops._dispatch import checks
from jaxops._dispatch.call import Backward, call
from jaxops._dispatch.choice import Implementation, Plan, choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._ops.indexer import indexer_checks
from jaxops._ops.indexer.indexer_checks import clamp_lengths
from jaxops._ops.indexer.key_range import as_key_range, visible_keys
from jaxops._parallel.per_shard import spread
from jaxops._parallel.sharding import as_cotangent, mesh_of, shard_of
from jaxops._xla import lightning_indexer as xla
from jaxops._xla import lightning_indexer_grad as xla_grad
from jaxops.reference import lightning_indexer as reference
from jaxops.reference.paged_cache import paged_cache_load


@refuses_symbolic_sizes
def lightning_indexer(
    q: ArrayLike,
    k: ArrayLike,
    weights: ArrayLike,
    *,
    top_k: int = 2048,
    causal: bool = True,
    q_lengths: ArrayLike | None = None,
    k_lengths: ArrayLike | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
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
        k: `[B, S, D]`, one key for all heads. It may be fp8. fp8 inputs have no derivative.
        weights: `[B, T, H]`, of either sign.
        top_k: How many keys each query selects. Static.
        causal: Whether query `t` sees only the keys `s <= t + k_length - q_length`.
        q_lengths: `[B]`; the queries past a length select nothing. By default `T`.
        k_lengths: `[B]`; the keys past a length are not seen. By default `S`.
        key_range: `(start, end)`, each `[B, T]`: a query sees only `start <= s < end`, besides the other
            limits. See `key_range_from_offsets` and `key_range_from_segment_ids`.
        k_scale: `[B, S]` or a scalar, a factor on each key's score.
        sorted: Best first. If False, the same keys in ascending order, which is faster.
        deterministic: Whether the keys' gradient has the same bits on every run. If False, a GPU adds it
            up with float atomics.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 scores and int32 indices, each `[B, T, top_k]`, ordered as by `top_k`. A query that sees
        fewer keys has `(-inf, -1)` in its last slots.

    Example:
        >>> q, k, weights = jnp.ones((1, 3, 1, 1)), jnp.array([[[1.0], [3.0], [2.0]]]), jnp.ones((1, 3, 1))
        >>> jaxops.lightning_indexer(q, k, weights, top_k=2)[1].tolist()
        [[[0, -1], [1, 0], [1, 2]]]
    """
    queries, weights = indexer_checks.as_queries(q, weights, fp8=True)
    keys = indexer_checks.as_keys(k, queries, fp8=True)
    masks = _Masks(
        indexer_checks.as_lengths("q_lengths", q_lengths, len(queries)),
        indexer_checks.as_lengths("k_lengths", k_lengths, len(queries)),
        as_key_range(key_range, queries.shape[:2]),
    )
    scale = None if k_scale is None else checks.as_array("k_scale", k_scale)
    if scale is not None and (jnp.iscomplexobj(scale) or scale.shape not in ((), keys.shape[:2])):
        expected = f"a real scalar or [B, S], here {list(keys.shape[:2])}"
        raise ValueError(f"k_scale is {scale.dtype}{list(scale.shape)}; expected {expected}")
    selection = indexer_checks.as_selection(top_k, sorted)

    layout = PageLayout.plain(keys.dtype, *keys.shape[1:])
    facts = (jax.ShapeDtypeStruct(queries.shape, queries.dtype), layout, 1, selection)
    plan = choose("lightning_indexer", implementation, (queries, keys), *facts)
    flags = (checks.as_flag("causal", causal), checks.as_flag("deterministic", deterministic))
    grad_facts = _grad_facts(queries, keys, selection.k, flags[1])
    backward = Backward.choose("lightning_indexer_grad", implementation, (queries, keys), *grad_facts)
    scale = None if scale is None else scale.astype(jnp.float32)
    return _jitted(_Options(plan, backward, selection, *flags), queries, keys, weights, scale, masks)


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
    """The gradient of `Σ dy * scores` for the scores of the keys at `indices`. Work follows `T * K`.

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
    slots, cotangent = checks.as_slots("indices", indices, queries), checks.as_floats("dy", dy)
    if cotangent.shape != slots.shape:
        raise ValueError(f"dy has shape {cotangent.shape}; expected {slots.shape}, like indices")
    lengths = (
        indexer_checks.as_lengths("q_lengths", q_lengths, len(queries)),
        indexer_checks.as_lengths("k_lengths", k_lengths, len(queries)),
    )
    deterministic = checks.as_flag("deterministic", deterministic)
    facts = _grad_facts(queries, keys, slots.shape[2], deterministic)
    plan = choose("lightning_indexer_grad", implementation, (queries, keys), *facts)
    dq, dk, dweights = call(
        _gradient, plan, deterministic, queries, keys, weights, slots, cotangent, *lengths
    )
    return dq, dk.astype(keys.dtype), dweights


def select_keys(plan: Plan, problem: Scoring, selection: Selection) -> tuple[Array, Array]:
    """The forward pass, for keys that are paged or not."""
    shape = (*problem.start.shape, selection.k)
    if 0 in (*shape, problem.page_table.size, problem.k.data.size):
        return jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
    select = plan.resolve(functools.partial(xla.lightning_indexer, target=plan.target), _select_by_formula)

    def on_shard(*fields: Any) -> tuple[Array, Array]:
        part = Scoring(*fields)
        return select(part._replace(page_table=part.k.local_table(part.page_table)), selection)

    # A score needs every head before it can be ranked, so sharded heads of `q` are gathered.
    keys = {"k": "*B*s"} if problem.k.own_pages else {"k_pages": "lp*s"}
    axes = {"q": "BT*", "weights": "BT*", "key_range": "BT", "key_range's end": "BT", **keys}
    return spread(plan, on_shard, ("BT", "BT"), **axes, page_table="B*", layer="", k_scale="B*")(*problem)


def _select_by_formula(problem: Scoring, selection: Selection) -> tuple[Array, Array]:
    pages = problem.k.read_layer(problem.layer)
    k, stored = paged_cache_load(pages, problem.page_table, problem.end.max(1), problem.capacity)
    key = jnp.arange(problem.capacity, dtype=jnp.int32)[None, None]
    visible = stored[:, None] & (key >= problem.start[..., None]) & (key < problem.end[..., None])
    return reference.lightning_indexer(
        problem.q, k[:, :, 0], problem.weights, visible, problem.k_scale, *selection
    )


def _grad_facts(q: Array, k: Array, slots: int, deterministic: bool) -> tuple[Any, ...]:
    """A kernel's limits are on one device's part of the call."""
    q_part, k_part = shard_of(q), shard_of(k)
    batch = min(q_part.shape[0], k_part.shape[0])
    specs = (jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in (q_part, k_part))
    return *specs, slots, deterministic


def _gradient(
    plan: Plan,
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
    gradient = plan.resolve(
        functools.partial(xla_grad.lightning_indexer_grad, target=plan.target),
        lambda problem, _: reference.lightning_indexer_grad(*problem),
    )

    def on_shard(query: Array, *fields: Array) -> tuple[Array, Array, Array]:
        part = Gradient(*fields)
        q_lengths = jnp.clip(part.q_lengths - query[0], 0, len(query))
        return gradient(part._replace(q_lengths=q_lengths), deterministic)

    axes = {"q": "BTH", "k": "Bs", "weights": "BTH", "indices": "BT", "dy": "BT"}
    run = spread(plan, on_shard, ("=q", "=k", "=weights"), query="T", **axes, q_lengths="B", k_lengths="B")
    query = jnp.arange(q.shape[1], dtype=jnp.int32)
    dq, dk, dweights = run(query, q, k, weights, indices, dy.astype(jnp.float32), *lengths)
    return dq.astype(q.dtype), dk, dweights.astype(weights.dtype)


class _Masks(NamedTuple):
    q_lengths: Array | None
    k_lengths: Array | None
    key_range: tuple[Array, Array] | None


@dataclasses.dataclass(frozen=True)
class _Options:
    plan: Plan
    backward: Backward
    selection: Selection
    causal: bool
    deterministic: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _index(
    options: _Options, q: Array, k: Array, weights: Array, k_scale: Array | None, masks: _Masks
) -> tuple[Array, Array]:
    with jax.named_scope(options.plan.operator), mesh_of((q, k, weights, masks)):
        lengths = (
            clamp_lengths("q_lengths", masks.q_lengths, q),
            clamp_lengths("k_lengths", masks.k_lengths, k),
        )
        start, end = visible_keys(q.shape[1], *lengths, options.causal, masks.key_range)
        pool = Pool(k[None, :, None], PageLayout.plain(k.dtype, *k.shape[1:]), own_pages=True)
        own_page = jnp.arange(len(k), dtype=jnp.int32)[:, None]
        k_scale = None if k_scale is None else jnp.broadcast_to(k_scale, k.shape[:2])
        problem = Scoring(q, weights, start, end, pool, own_page, jnp.int32(0), k_scale)
        return select_keys(options.plan, problem, options.selection)


def _forward(
    options: _Options, q: Array, k: Array, weights: Array, k_scale: Array | None, masks: _Masks
) -> Any:
    for name, x in (("q", q), ("k", k)):
        if is_fp8(x.dtype):
            raise TypeError(f"lightning_indexer cannot be differentiated with {name} in {x.dtype}")
    scores, indices = _index(options, q, k, weights, k_scale, masks)
    return (scores, indices), (q, k, weights, k_scale, indices)


def _backward(options: _Options, saved: tuple[Any, ...], cotangents: tuple[Array, Any]) -> tuple[Any, ...]:
    (q, k, weights, k_scale, indices), dy = saved, cotangents[0]
    with options.backward.resumed() as plan, mesh_of(saved):
        gradient = functools.partial(call, _gradient, plan, options.deterministic, q, k, weights, indices)
        (dq, dk, dweights), dscale = gradient(dy), jax.tree.map(jnp.zeros_like, k_scale)
        if k_scale is not None and k.size:
            # A score is homogeneous in its key, so Σ dy * score is dk · k. An unselected key may be NaN.
            dscale = jnp.where(dk == 0, 0, dk * k.astype(jnp.float32)).sum(-1 if k_scale.ndim else None)
            dq, dk, dweights = gradient(dy * (_at_slots(plan, k_scale, indices) if k_scale.ndim else k_scale))
        return *map(as_cotangent, (dq, dk, dweights, dscale), saved), None


def _at_slots(plan: Plan, k_scale: Array, indices: Array) -> Array:
    take = jax.vmap(lambda scale, index: scale[index])
    return spread(plan.formula, take, "BT", k_scale="B*", indices="BT")(k_scale, indices)


_index.defvjp(_forward, _backward)
_jitted = jax.jit(_index, static_argnums=0)
