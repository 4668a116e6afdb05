"""`sparse_attention`: each query attends to its own list of keys, with a hand-written backward pass."""

import dataclasses
import functools
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.record import Record, static
from jaxops._core.args.sparse import SparseAttentionArgs, SparseAttentionGradArgs
from jaxops._core.key_lists import KeyLists, as_range
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose, choose_for_later, resumed
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention.backward import all_gradients, gather_cotangents, is_traced, named_results
from jaxops._ops.attention.origins import Call, attend_and_remember
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._ops.masks import as_list_masks, visible_keys
from jaxops._ops.sparse import sparse_checks
from jaxops._ops.sparse.operators import SPARSE_ATTENTION, SPARSE_ATTENTION_GRAD
from jaxops._parallel.sharding import mesh_of

_BackwardPlan = Plan[SparseAttentionGradArgs, tuple[Array, Array, Array | None]]


class _Keywords(TypedDict, total=False):
    """The keywords of `sparse_attention` that do not change the type of its result."""

    block_size: int
    causal: bool | None
    key_range: tuple[ArrayLike, ArrayLike] | None
    scale: ArrayLike | None
    sinks: ArrayLike | None
    deterministic: bool
    implementation: Implementation | None


@overload
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | int,
    indices: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | int,
    indices: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | int,
    indices: ArrayLike,
    *,
    return_lse: bool,
    **options: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...
@refuses_symbolic_sizes
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | int,
    indices: ArrayLike,
    *,
    block_size: int = 1,
    causal: bool | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = True,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """`softmax(scale * q @ k[indices].T) @ v[indices]`, at a cost in time and memory of `T * K`.

    The reverse derivative covers `q`, `k`, `v`, `scale` and `sinks`, from the output and from the
    log-sum-exp.

    Args:
        q: `[B, T, H, D]`.
        k: `[B, S, G, D]`, with `H % G == 0`.
        v: `[B, S, G, Dv]`; or the int `Dv`, if the values are the keys' first `Dv` channels, as in DeepSeek's
            latent attention. An int is static.
        indices: `[B, T, K]`, one list for all heads, or `[B, T, G, K]`, one for each key head, in any order.
            A key outside `[0, S)` is an empty slot, and a repeated one counts each time. A row with no key
            gives 0.
        block_size: With `n`, index `j` stands for the keys `j * n` to `j * n + n - 1`. Static. Blocks need
            `causal` or `key_range`, to say whether a query sees the rest of its own.
        causal: If True, query `t` stands at `t + S - T`, and the keys after it are empty slots. Otherwise a
            listed key is attended as listed. Static.
        key_range: `(start, end)`, which broadcast to `[B, T]`. Keys outside a query's range are empty slots.
            `(0, positions + 1)` is the causal mask of queries that stand anywhere.
        scale: The logits' factor, by default `D ** -0.5`.
        sinks: `[H]`, one more logit per head that joins the softmax's denominator only.
        return_lse: Whether to return the natural log-sum-exp too: float32 `[B, T, H]`, sinks included.
        deterministic: Whether the gradients of `k` and `v` have the same bits on every run. If False, a GPU
            adds them up with float atomics.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        `[B, T, H, Dv]` in the type of `q`, or that and the log-sum-exp.

    Examples:
        >>> q, k = jnp.zeros((1, 1, 1, 1)), jnp.array([1.0, 100.0, 5.0]).reshape(1, 3, 1, 1)
        >>> jaxops.sparse_attention(q, k, k, indices=[[[2, -1, 0]]]).item()
        3.0
    """
    queries, keys = sparse_checks.as_queries_and_keys(q, k)
    values = None
    value_dim = checks.as_channels("v", v, keys.shape[3])
    if value_dim is None:
        values = checks.as_floats("v", v)
        sparse_checks.check_values("v", values, "k", keys)
        value_dim = values.shape[3]
    slots, block_size = sparse_checks.as_lists(indices, block_size, queries, keys.shape[2])
    causal, bounds = as_list_masks(queries, causal=causal, key_range=key_range, block_size=block_size)
    ranges = _ranges(bounds, causal, queries.shape[:2], keys.shape[1]) if causal or bounds else None
    softmax = sparse_checks.as_softmax(scale, sinks, queries)
    args = SparseAttentionArgs(queries, keys, values, slots, *softmax, value_dim, ranges, block_size)
    return_lse = checks.as_flag("return_lse", return_lse)

    spec = sparse_checks.on_one_device(args.spec, queries)
    plan = choose(SPARSE_ATTENTION, implementation, (queries, keys), spec)
    backward = choose_for_later(SPARSE_ATTENTION_GRAD, implementation, (queries, keys), spec)
    options = _Options(plan, backward, checks.as_flag("deterministic", deterministic), is_traced(scale))
    attention = _Attention(slots, ranges, options, value_dim, block_size, has_sinks=sinks is not None)
    return attend_and_remember(Call(attention, queries, keys, values, *softmax), return_lse)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _ranges(
    bounds: tuple[Array, Array] | None, causal: bool, queries: tuple[int, ...], num_keys: int
) -> Array:
    with mesh_of(bounds):
        q_lengths, k_lengths = (jnp.full(1, n, jnp.int32) for n in (queries[1], num_keys))
        return as_range(*visible_keys(queries[1], q_lengths, k_lengths, causal, bounds), queries, num_keys)


@dataclasses.dataclass(frozen=True)
class _Options:
    plan: Plan[SparseAttentionArgs, tuple[Array, Array]]
    backward: _BackwardPlan
    deterministic: bool
    scale_is_traced: bool


class _Attention(Record):
    indices: Array
    key_range: Array | None
    options: _Options = static()
    value_dim: int = static()
    block_size: int = static()
    has_sinks: bool = static()

    def __call__(
        self, q: Array, k: Array, v: Array | None, scale: Array, sinks: Array
    ) -> tuple[Array, Array]:
        args = SparseAttentionArgs(
            q, k, v, self.indices, scale, sinks, self.value_dim, self.key_range, self.block_size
        )
        return (_jitted_with_sinks if self.has_sinks else _jitted)(self.options, args)

    def ranges(self, q: Array, k: Array) -> tuple[Array, Array]:
        return KeyLists(self.indices, self.block_size, self.key_range, k.shape[1]).spans()[1:]


_Saved = tuple[SparseAttentionArgs, Array, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, args: SparseAttentionArgs) -> tuple[Array, Array]:
    if 0 in (args.indices.size, args.k.size):
        rows = args.q.shape[:3]
        return jnp.zeros((*rows, args.value_dim), args.q.dtype), jnp.broadcast_to(args.sinks, rows)
    args = args.replace(indices=sparse_checks.check_indices(args.indices, args.k.shape[1], args.block_size))
    with jax.named_scope(options.plan.operator.name):
        return options.plan.run(args)


def _forward(options: _Options, args: SparseAttentionArgs) -> tuple[tuple[Array, Array], _Saved]:
    out, lse = named_results(*_attend(options, args))
    return (out, lse), (args, out, lse)


def _backward(
    options: _Options, saved: _Saved, cotangents: tuple[Array, Array]
) -> tuple[SparseAttentionArgs]:
    args, out, lse = saved
    with resumed(options.backward) as plan, mesh_of(saved):
        known = gather_cotangents(plan, out, lse, *cotangents)

        def differentiate(args: SparseAttentionArgs) -> tuple[Array, Array, Array | None]:
            return call(_gradient, plan, None, SparseAttentionGradArgs(known, args, options.deterministic))

        gradients = all_gradients(plan, args, known, differentiate, options.scale_is_traced)
        return (args.replace(indices=None, key_range=None, **gradients),)


def _gradient(
    plan: _BackwardPlan, _: None, args: SparseAttentionGradArgs
) -> tuple[Array, Array, Array | None]:
    """`dk` and `dv` keep the implementation's type, so that devices add them up before they are rounded."""
    forward = args.forward
    if 0 in (forward.indices.size, forward.k.size):
        return jax.tree.map(jnp.zeros_like, (forward.q, forward.k, forward.v))
    dq, dk, dv = plan.run(args)
    return dq.astype(forward.q.dtype), dk, dv


@functools.partial(jax.jit, static_argnums=0)
def _jitted_with_sinks(options: _Options, args: SparseAttentionArgs) -> tuple[Array, Array]:
    with mesh_of(args):
        return with_finite_sinks(lambda sinks: _attend(options, args.replace(sinks=sinks)), args.sinks)


_attend.defvjp(_forward, _backward)
_jitted = jax.jit(_attend, static_argnums=0)
