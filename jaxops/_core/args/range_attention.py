"""The arguments of `range_attention` and of its gradient. No array is empty."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.attention_grad import AttentionGradArgs
from jaxops._core.args.record import Record, ResultAxes, axes, static


class RangeSpec(NamedTuple):
    """What a kernel is told of a call, to say if it supports it and to choose its tiles."""

    q_dtype: jnp.dtype
    k_dtype: jnp.dtype
    v_dtype: jnp.dtype | None
    """None if the values are the keys' first channels."""
    groups: int
    ratio: int
    dim: int
    value_dim: int
    queries: int
    keys: int
    soft_cap: float | None


class RangeAttentionArgs(Record):
    q: Array = axes("BTH")
    """`[B, T, H, D]`."""
    k: Array = axes("BsH")
    """`[B, S, G, D]`. A key that no query sees may hold anything, NaN too, and so may its value."""
    v: Array | None = axes("BsH")
    """None if the values are the keys' first channels."""
    start: Array = axes("BT")
    """int32 `[B, T]`: a query sees the keys `[start, end)`, within `[0, S]`. With none, both are 0."""
    end: Array = axes("BT")
    scale: Array = axes("")
    sinks: Array = axes("H")
    """`[H]`, -inf where there is none."""
    value_dim: int = static()
    soft_cap: float | None = static()

    @property
    def result_axes(self) -> ResultAxes:
        """The output in the type of `q`, and the float32 log-sum-exp."""
        return "BTH", "BTH"

    @property
    def spec(self) -> RangeSpec:
        _, queries, heads, dim = self.q.shape
        _, keys, groups, _ = self.k.shape
        dtypes = (self.q.dtype, self.k.dtype, None if self.v is None else self.v.dtype)
        return RangeSpec(*dtypes, groups, heads // groups, dim, self.value_dim, queries, keys, self.soft_cap)

    def on_keys(self, k: Array, v: Array | None, first: Array) -> Self:
        """The same call on a run of its keys, which starts at the key `first`."""
        start, end = (jnp.clip(x - first, 0, k.shape[1]) for x in (self.start, self.end))
        sees = end > start
        return self.replace(k=k, v=v, start=jnp.where(sees, start, 0), end=jnp.where(sees, end, 0))


RangeAttentionGradArgs = AttentionGradArgs[RangeAttentionArgs]
