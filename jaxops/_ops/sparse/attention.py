"""`sparse_attention`: each query attends to its own list of keys, with a hand-written backward pass."""

from typing import Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops import block_notes
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.derivative import Operands, Passes
from jaxops._ops.attention.origins import Call, attend_and_remember
from jaxops._ops.masks import MaskKeywords
from jaxops._ops.sparse.lists import MaskedLists
from jaxops._ops.sparse.operators import SPARSE_ATTENTION, SPARSE_ATTENTION_GRAD


class _Keywords(MaskKeywords, total=False):
    """The keywords of `sparse_attention` that do not change the type of its result."""

    block_size: int
    causal: bool | None
    scale: ArrayLike | None
    soft_cap: float | None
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
    window: int | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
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
        causal: Whether the keys after a query are empty slots. By default a listed key is attended as listed,
            unless `window`, `q_positions` or `compression` is given. Static.
        window: Keys before a causal query's last `window` tokens are empty slots. Static.
        key_range: `(start, end)`, which broadcast to `[B, T]`. Keys outside a query's range are empty slots.
        q_positions: `[T]` or `[B, T]`, where each query stands. A negative one sees nothing. By default
            query `t` stands at `t + S - T`, or at `t` if `compression` is above 1.
        compression: How many tokens a key stands for, as in `range_attention`. Static.
        scale: The logits' factor, by default `D ** -0.5`.
        soft_cap: Scaled logits `x` become `soft_cap * tanh(x / soft_cap)`. Static.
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
    queries, keys = attention_checks.as_queries_and_keys(q, k)
    values, value_dim = attention_checks.as_values(v, keys)
    given = MaskKeywords(window=window, key_range=key_range, q_positions=q_positions, compression=compression)
    lists = MaskedLists.checked(indices, block_size, queries, keys, causal, **given)
    softmax = attention_checks.as_softmax(scale, sinks, queries)
    operands = Operands(queries, keys, values, *softmax, value_dim, attention_checks.as_soft_cap(soft_cap))
    return_lse = checks.as_flag("return_lse", return_lse)

    passes = Passes.choose(
        (SPARSE_ATTENTION, SPARSE_ATTENTION_GRAD),
        implementation,
        operands,
        lists.spec(operands),
        deterministic=checks.as_flag("deterministic", deterministic),
        sinks=sinks,
        scale=scale,
    )
    results = attend_and_remember(Call(lists, operands, passes), return_lse)
    blocks = block_notes.Blocks("sparse_attention", lists.block_size, lists.indices.shape[-1])
    block_notes.note(blocks, indices, results[1] if return_lse else None)
    return results
