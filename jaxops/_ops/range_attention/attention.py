"""`range_attention`: each query attends to one range of keys, with a hand-written backward pass."""

import dataclasses
import functools
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.range_attention import RangeAttentionArgs, RangeAttentionGradArgs, RangeSpec
from jaxops._core.args.record import Record, static
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose, choose_for_later, resumed
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention.backward import all_gradients, gather_cotangents, is_traced, named_results
from jaxops._ops.attention.origins import Call, attend_and_remember
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._ops.masks import Masks, as_masks
from jaxops._ops.range_attention.operators import RANGE_ATTENTION, RANGE_ATTENTION_GRAD
from jaxops._ops.sparse import sparse_checks
from jaxops._parallel.sharding import mesh_of, shard_of

_BackwardPlan = Plan[RangeAttentionGradArgs, tuple[Array, Array, Array | None]]


class _Keywords(TypedDict, total=False):
    """The keywords of `range_attention` that do not change the type of its result."""

    causal: bool
    window: int | None
    q_lengths: ArrayLike | None
    k_lengths: ArrayLike | None
    key_range: tuple[ArrayLike, ArrayLike] | None
    q_positions: ArrayLike | None
    compression: int
    scale: ArrayLike | None
    sinks: ArrayLike | None
    deterministic: bool
    implementation: Implementation | None


@overload
def range_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | int,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def range_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike | int, *, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Array, Array]: ...
@overload
def range_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike | int, *, return_lse: bool, **options: Unpack[_Keywords]
) -> Array | tuple[Array, Array]: ...
@refuses_symbolic_sizes
def range_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | int,
    *,
    causal: bool = True,
    window: int | None = None,
    q_lengths: ArrayLike | None = None,
    k_lengths: ArrayLike | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = True,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """`softmax(scale * q @ k.T) @ v` over the range of keys that each query sees.

    This is FlashAttention (Dao et al., 2022) under the indexer's masks. The cost is proportional to the
    visible pairs, and no `T * S` array is stored. The reverse derivative covers `q`, `k`, `v`, `scale` and
    `sinks`, from the output and from the log-sum-exp.

    Args:
        q: `[B, T, H, D]`.
        k: `[B, S, G, D]`, with `H % G == 0`.
        v: `[B, S, G, Dv]`; or the int `Dv`, if the values are the keys' first `Dv` channels, as in DeepSeek's
            latent attention. An int is static.
        causal: Whether a query at position `p` sees only the keys `s <= p`.
        window: A causal query sees only the last `window` tokens, its own included.
        q_lengths: `[B]`; the queries past a length see nothing. By default `T`.
        k_lengths: `[B]`; the keys past a length are not seen. By default `S`. A padded causal batch needs
            both lengths, or `q_positions`.
        key_range: `(start, end)`, each `[B, T]`: a query sees only `start <= s < end`, besides the rest.
        q_positions: `[T]` or `[B, T]`, where each query stands. A negative one sees nothing. By default
            query `t` stands at `t + k_length - q_length`, or at `t` if `compression` is above 1. A call
            that leaves this in doubt raises.
        compression: How many tokens a key stands for. A causal query at `p` sees the keys
            `s < (p + 1) // compression`, and a window drops those whose last token is outside it.
        scale: The logits' factor, by default `D ** -0.5`.
        sinks: `[H]`, one more logit per head that joins the softmax's denominator only.
        return_lse: Whether to return the natural log-sum-exp too: float32 `[B, T, H]`, sinks included.
        deterministic: Whether the gradients have the same bits on every run. If False, a GPU may add them
            up with float atomics.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        `[B, T, H, Dv]` in the type of `q`, or that and the log-sum-exp. A query that sees no key gives 0.

    Examples:
        >>> q, k = jnp.zeros((1, 3, 1, 1)), jnp.array([1.0, 3.0, 9.0]).reshape(1, 3, 1, 1)
        >>> jaxops.range_attention(q, k, k, window=2).ravel().tolist()
        [1.0, 2.0, 6.0]
    """
    queries, keys = sparse_checks.as_queries_and_keys(q, k)
    values = None
    value_dim = checks.as_channels("v", v, keys.shape[3])
    if value_dim is None:
        values = checks.as_floats("v", v)
        sparse_checks.check_values("v", values, "k", keys)
        value_dim = values.shape[3]
    masks = as_masks(
        queries,
        keys,
        causal=causal,
        q_lengths=q_lengths,
        k_lengths=k_lengths,
        key_range=key_range,
        q_positions=q_positions,
        compression=compression,
        window=window,
    )
    softmax = sparse_checks.as_softmax(scale, sinks, queries)
    return_lse = checks.as_flag("return_lse", return_lse)
    deterministic = checks.as_flag("deterministic", deterministic)

    spec = _spec_on_one_device(queries, keys, values, value_dim)
    plan = choose(RANGE_ATTENTION, implementation, (queries, keys), spec)
    backward = choose_for_later(RANGE_ATTENTION_GRAD, implementation, (queries, keys), spec)
    options = _Options(plan, backward, value_dim, deterministic, sinks is not None, is_traced(scale))
    return attend_and_remember(Call(_Attention(masks, options), queries, keys, values, *softmax), return_lse)


def _spec_on_one_device(q: Array, k: Array, v: Array | None, value_dim: int) -> RangeSpec:
    """What a kernel gets when the heads or the positions of `q` are sharded."""
    _, queries, heads, dim = shard_of(q).shape
    groups = max(k.shape[2] * heads // q.shape[2], 1)
    dtypes = (q.dtype, k.dtype, None if v is None else v.dtype)
    return RangeSpec(*dtypes, groups, heads // groups, dim, value_dim, queries, k.shape[1])


@dataclasses.dataclass(frozen=True)
class _Options:
    plan: Plan[RangeAttentionArgs, tuple[Array, Array]]
    backward: _BackwardPlan
    value_dim: int
    deterministic: bool
    has_sinks: bool
    scale_is_traced: bool


class _Attention(Record):
    masks: Masks
    options: _Options = static()

    def __call__(
        self, q: Array, k: Array, v: Array | None, scale: Array, sinks: Array
    ) -> tuple[Array, Array]:
        return _masked(self.options, q, k, v, self.masks, scale, sinks)

    def ranges(self, q: Array, k: Array) -> tuple[Array, Array]:
        return self.masks.ranges(q, k)


@functools.partial(jax.jit, static_argnums=0)
def _masked(
    options: _Options, q: Array, k: Array, v: Array | None, masks: Masks, scale: Array, sinks: Array
) -> tuple[Array, Array]:
    if 0 in (q.size, k.size):
        rows = q.shape[:3]
        return jnp.zeros((*rows, options.value_dim), q.dtype), jnp.broadcast_to(sinks, rows)
    with mesh_of((q, k, v, masks, sinks)):
        start, end = masks.ranges(q, k)

        def attend(sinks: Array) -> tuple[Array, Array]:
            return _attend(options, RangeAttentionArgs(q, k, v, start, end, scale, sinks, options.value_dim))

        return with_finite_sinks(attend, sinks) if options.has_sinks else attend(sinks)


_Saved = tuple[RangeAttentionArgs, Array, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, args: RangeAttentionArgs) -> tuple[Array, Array]:
    with jax.named_scope(options.plan.operator.name):
        return options.plan.run(args)


def _forward(options: _Options, args: RangeAttentionArgs) -> tuple[tuple[Array, Array], _Saved]:
    out, lse = named_results(*_attend(options, args))
    return (out, lse), (args, out, lse)


def _backward(options: _Options, saved: _Saved, cotangents: tuple[Array, Array]) -> tuple[RangeAttentionArgs]:
    args, out, lse = saved
    with resumed(options.backward) as plan, mesh_of(saved):
        known = gather_cotangents(plan, out, lse, *cotangents)

        def differentiate(args: RangeAttentionArgs) -> tuple[Array, Array, Array | None]:
            return call(_gradient, plan, None, RangeAttentionGradArgs(known, args, options.deterministic))

        gradients = all_gradients(plan, args, known, differentiate, options.scale_is_traced)
        return (args.replace(start=None, end=None, **gradients),)


def _gradient(
    plan: _BackwardPlan, _: None, args: RangeAttentionGradArgs
) -> tuple[Array, Array, Array | None]:
    """`dk` and `dv` keep the implementation's type, so that devices add them up before they are rounded."""
    dq, dk, dv = plan.run(args)
    return dq.astype(args.forward.q.dtype), dk, dv


_attend.defvjp(_forward, _backward)
