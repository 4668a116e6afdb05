"""`range_attention`: each query attends to one range of keys, with a hand-written backward pass."""

from typing import Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.range_attention import RangeAttentionArgs, RangeSpec
from jaxops._core.args.record import Record
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.derivative import Operands, Passes
from jaxops._ops.attention.origins import Call, attend_and_remember
from jaxops._ops.masks import MaskKeywords, Masks, as_array_masks
from jaxops._ops.range_attention.exchange import Exchange, ExchangeName
from jaxops._ops.range_attention.operators import RANGE_ATTENTION, RANGE_ATTENTION_GRAD
from jaxops._parallel.sharding import shard_of


class _Keywords(MaskKeywords, total=False):
    """The keywords of `range_attention` that do not change the type of its result."""

    causal: bool
    q_lengths: ArrayLike | None
    k_lengths: ArrayLike | None
    scale: ArrayLike | None
    soft_cap: float | None
    sinks: ArrayLike | None
    deterministic: bool
    exchange: ExchangeName | None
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
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = True,
    exchange: ExchangeName | None = None,
    implementation: Implementation | None = None,
    mask: object = ...,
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
        soft_cap: Scaled logits `x` become `soft_cap * tanh(x / soft_cap)`. Static.
        sinks: `[H]`, one more logit per head that joins the softmax's denominator only.
        return_lse: Whether to return the natural log-sum-exp too: float32 `[B, T, H]`, sinks included.
        deterministic: Whether the gradients have the same bits on every run. If False, a GPU may add them
            up with float atomics.
        exchange: How keys that are sharded by position reach the queries. `"gather"` gives each device all
            of them. `"ring"` passes the shards from device to device, only as far as some query sees, and
            needs the queries sharded over the same axes. None sends a `window` only the keys that it
            reaches, unless `q_positions` or two different lengths move the queries. Otherwise it takes the
            ring if the gather needs more memory than that, and over 512 MiB for a sequence. The reference
            always gathers.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.
        mask: Always refused. It is named so that Flax linen, which drops the keywords that an `attention_fn`
            lacks, cannot call this without its mask and dropout. Give Flax `dot_product_attention`.

    Returns:
        `[B, T, H, Dv]` in the type of `q`, or that and the log-sum-exp. A query that sees no key gives 0.

    Examples:
        >>> q, k = jnp.zeros((1, 3, 1, 1)), jnp.array([1.0, 3.0, 9.0]).reshape(1, 3, 1, 1)
        >>> jaxops.range_attention(q, k, k, window=2).ravel().tolist()
        [1.0, 2.0, 6.0]
    """
    if mask is not ...:
        raise TypeError(
            "range_attention takes no mask, and is causal by default, so it is no attention_fn for Flax; "
            "use jaxops.dot_product_attention, which takes a mask and dropout"
        )
    queries, keys = attention_checks.as_queries_and_keys(q, k)
    values, value_dim = attention_checks.as_values(v, keys)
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
    softmax = attention_checks.as_softmax(scale, sinks, queries)
    operands = Operands(queries, keys, values, *softmax, value_dim, attention_checks.as_soft_cap(soft_cap))
    return_lse = checks.as_flag("return_lse", return_lse)

    passes = Passes.choose(
        (RANGE_ATTENTION, RANGE_ATTENTION_GRAD),
        implementation,
        operands,
        _spec_on_one_device(operands),
        deterministic=checks.as_flag("deterministic", deterministic),
        sinks=sinks,
        scale=scale,
        exchange=Exchange.of(exchange, operands, masks, lengths_agree=q_lengths is k_lengths),
    )
    return attend_and_remember(Call(_Ranges(masks), operands, passes), return_lse)


def _spec_on_one_device(operands: Operands) -> RangeSpec:
    """What a kernel gets when the heads or the positions of `q` are sharded."""
    q, k, v = operands.q, operands.k, operands.v
    _, queries, heads, dim = shard_of(q).shape
    groups = max(k.shape[2] * heads // q.shape[2], 1)
    return RangeSpec(
        q_dtype=q.dtype,
        k_dtype=k.dtype,
        v_dtype=None if v is None else v.dtype,
        groups=groups,
        ratio=heads // groups,
        dim=dim,
        value_dim=operands.value_dim,
        queries=queries,
        keys=k.shape[1],
        soft_cap=operands.soft_cap,
    )


class _Ranges(Record):
    """This operator's `KeyChoice`."""

    masks: Masks
    is_empty = False

    def arguments(self, operands: Operands) -> RangeAttentionArgs:
        start, end = self.ranges(operands.q, operands.k)
        return RangeAttentionArgs(start=start, end=end, **vars(operands))

    def ranges(self, q: Array, k: Array) -> tuple[Array, Array]:
        return self.masks.ranges(q, k)
