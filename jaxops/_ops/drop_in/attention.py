"""`dot_product_attention`, with the arguments of `jax.nn`'s and of Flax's."""

from collections.abc import Callable
from typing import Literal, TypedDict, Unpack, overload

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.errors import UnsupportedError
from jaxops._dispatch import checks
from jaxops._dispatch.choice import named_kernel
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention import attention_checks
from jaxops._ops.drop_in import arguments
from jaxops._ops.drop_in.paths import Call, attend
from jaxops._parallel.sharding import mesh_of

_Precision = lax.Precision | str | tuple[lax.Precision | str, lax.Precision | str]


class _Keywords(TypedDict, total=False):
    """The keywords of `dot_product_attention` that do not change the type of its result."""

    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    segment_ids: ArrayLike | None
    soft_cap: float | None
    dropout_rate: float
    dropout_rng: Array | None
    broadcast_dropout: bool
    deterministic: bool
    dtype: DTypeLike | None
    precision: _Precision | None
    force_fp32_for_softmax: bool
    implementation: Implementation | None


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@refuses_symbolic_sizes
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | None = None,
    soft_cap: float | None = None,
    return_residual: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: _Precision | None = None,
    force_fp32_for_softmax: bool = False,
    module: object = None,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """`jax.nn.dot_product_attention`, and an `attention_fn` for Flax linen and NNX.

    It runs on `range_attention` if each query sees one range of keys. With a `mask` that all heads share,
    that is found out as the call runs. Any other `mask`, a `bias` or dropout takes the *dense path*: plain
    jnp, which finds every logit, for some queries at a time. Only the reverse derivative is supported.

    Two conventions are `jax.nn`'s, and differ from the other attentions here. Query `t` stands at key `t`,
    whatever the lengths. A query that sees no key gives the mean of all the values, unless it is padding.

    Args:
        query: `[*batch, T, H, D]`, with any number of batch axes, or none.
        key: `[*batch, S, G, D]`, with `H % G == 0`.
        value: `[*batch, S, G, Dv]`.
        bias: Added to the logits, after any soft cap. It broadcasts to `[*batch, H, T, S]`.
        mask: Broadcasts likewise, and hides the pairs where it is False or 0. An additive mask is a `bias`.
        scale: The logits' factor, by default `D ** -0.5`.
        is_causal: Whether query `t` sees only the keys `s <= t`.
        query_seq_lengths: `[*batch]`; the queries past a length are padding, and give 0.
        key_value_seq_lengths: `[*batch]`; the keys past a length are not seen.
        local_window_size: `(left, right)`, or one int for both: query `t` sees the keys from `t - left` to
            `t + right`. Static.
        segment_ids: `[*batch, T]`, for queries and keys alike. A query sees only its own document, which is
            a run of equal ids. A token with a negative id is padding.
        soft_cap: Scaled logits `x` become `soft_cap * tanh(x / soft_cap)`. Static.
        return_residual: Whether to return the log-sum-exp too: `[*batch, T, H]` in the output's type, with
            no gradient.
        dropout_rate: The share of the weights that is dropped. Static.
        dropout_rng: The random key for that. It drops the same weights as in Flax's own attention.
        broadcast_dropout: Whether all sequences and heads drop the same pairs.
        deterministic: Flax's word for no dropout.
        dtype: The type that the operands are cast to. By default it is theirs, or float32 if they differ.
        precision: The products' `jax.lax.Precision`, by default JAX's matmul precision.
        force_fp32_for_softmax: Either value is met, since the softmax is always in float32.
        module: Refused unless None. Flax passes it for `sow_weights`, and the weights are never stored.
        einsum_dot_general: Refused unless None, since the kernels do their own products.
        qk_attn_weights_einsum: Likewise.
        attn_weights_value_einsum: Likewise.
        implementation: As for `range_attention`. A named kernel refuses `mask`, `bias` and dropout.

    Returns:
        `[*batch, T, H, Dv]`, or that and the log-sum-exp.

    Examples:
        >>> q, k = jnp.zeros((3, 1, 1)), jnp.array([1.0, 3.0, 9.0]).reshape(3, 1, 1)
        >>> jaxops.dot_product_attention(q, k, k, is_causal=True, segment_ids=[0, 0, 1]).ravel().tolist()
        [1.0, 2.0, 9.0]
    """
    _refuse_flax_hooks(
        module=module,
        einsum_dot_general=einsum_dot_general,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    checks.as_flag("force_fp32_for_softmax", force_fp32_for_softmax)
    return_residual = checks.as_flag("return_residual", return_residual)
    with mesh_of((query, key, value)), arguments.matmul_precision(precision):
        q, k, v = arguments.as_operands(query, key, value, dtype)
        batch = q.shape[:-3]
        logits = (*batch, q.shape[-2], q.shape[-3], k.shape[-3])
        shown = arguments.as_pairs("mask", mask, logits)
        before, after = arguments.as_band(is_causal, local_window_size, max(logits[-2:]))
        rate = arguments.as_dropout_rate(dropout_rate, deterministic)
        call = Call(
            q=arguments.flattened(q, batch),
            k=arguments.flattened(k, batch),
            v=arguments.flattened(v, batch),
            scale=None if scale is None else checks.as_per_head("scale", scale).reshape(()),
            bias=arguments.as_pairs("bias", bias, logits),
            mask=None if shown is None else shown.astype(jnp.bool_),
            kept=arguments.kept_by_dropout(dropout_rng, rate, broadcast_dropout, logits),
            q_lengths=arguments.as_lengths("query_seq_lengths", query_seq_lengths, batch),
            k_lengths=arguments.as_lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
            documents=arguments.as_documents(segment_ids, q, k),
            before=before,
            after=after,
            soft_cap=attention_checks.as_soft_cap(soft_cap),
            dropout_rate=rate,
            implementation=implementation,
        )
        _check_named_kernel(call)
        out, lse = attend(call)

        rows = np.shape(query)[:-1]
        out = out.reshape(*rows, v.shape[-1])
        return (out, lax.stop_gradient(lse).astype(out.dtype).reshape(rows)) if return_residual else out


def _refuse_flax_hooks(**hooks: object) -> None:
    """Flax linen drops whatever a signature does not name, so these are named only to be refused."""
    for name, hook in hooks.items():
        if hook is not None:
            reason = "stores no weights for sow_weights" if name == "module" else "does its own products"
            raise UnsupportedError(
                f"{name} was given, but dot_product_attention {reason}; leave it out, or use Flax's attention"
            )


def _check_named_kernel(call: Call) -> None:
    kernel = named_kernel(call.implementation)
    for name, x in ("mask", call.mask), ("bias", call.bias), ("dropout_rate", call.kept):
        if kernel and x is not None:
            raise UnsupportedError(
                f"dot_product_attention cannot use implementation={kernel!r} with a {name}, which may need "
                "the dense path; name no kernel, or use is_causal, segment_ids, the window and the lengths"
            )
