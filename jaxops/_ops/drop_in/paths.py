"""The two ways in which `dot_product_attention` runs, on arrays with one batch axis: by ranges, and dense."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.args.record import Record, ResultAxes, axes, static
from jaxops._core.jax_internals import CPU_MULTIPLIES_BFLOAT16
from jaxops._core.target import find_target
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.centred import for_each_head
from jaxops._ops.attention.derivative import Pair
from jaxops._ops.range_attention.attention import range_attention
from jaxops._parallel.per_shard import per_shard, run_per_shard
from jaxops._parallel.sharding import mesh_of, variance, vary
from jaxops.reference.dense_attention import HIDDEN_LOGIT, dense_attention

_NAME = "dot_product_attention"
_CHUNK = 1 << 24  # The logits that the dense path holds at a time.


class _Ranges(NamedTuple):
    """Each is `[B, T]`. A query sees the keys `[start, end)`, and none if it is padding."""

    start: Array
    end: Array
    is_live: Array


class Call(Record):
    """The checked arguments. `bias`, `mask` and `kept` have four axes, and broadcast to `[B, H, T, S]`."""

    q: Array
    k: Array
    v: Array
    scale: Array | None
    bias: Array | None
    mask: Array | None
    kept: Array | None
    """The weights that dropout leaves."""
    q_lengths: Array | None
    k_lengths: Array | None
    documents: tuple[Array, Array] | None
    """A `key_range`, which is empty for padding."""
    before: int | None = static()
    """Query `t` sees the keys from `t - before` to `t + after`. None is no limit."""
    after: int | None = static()
    soft_cap: float | None = static()
    dropout_rate: float = static()
    implementation: Implementation | None = static()

    def ranges(self) -> _Ranges:
        (batch, queries), keys = self.q.shape[:2], self.k.shape[1]
        t = jnp.broadcast_to(jnp.arange(queries, dtype=jnp.int32), (batch, queries))
        start = jnp.zeros_like(t) if self.before is None else jnp.maximum(t - self.before, 0)
        end = jnp.full_like(t, keys) if self.after is None else jnp.minimum(t + self.after + 1, keys)
        is_live = t >= 0 if self.q_lengths is None else t < self.q_lengths.reshape(-1, 1)
        if self.k_lengths is not None:
            end = jnp.minimum(end, self.k_lengths.reshape(-1, 1))
        if self.documents is not None:
            first, last = self.documents
            start, end, is_live = jnp.maximum(start, first), jnp.minimum(end, last), is_live & (last > 0)
        return _Ranges(start, jnp.where(is_live, end, 0), is_live)

    @property
    def may_hide_all_keys(self) -> bool:
        """Whether a query that is not padding may see nothing."""
        sees_itself = self.q.shape[1] <= self.k.shape[1] and min(self.before or 0, self.after or 0) >= 0
        return not sees_itself or self.k_lengths is not None or self.mask is not None


@jax.jit
def attend(call: Call) -> Pair:
    """The output, and the float32 log-sum-exp."""
    with mesh_of(call):
        ranges = call.ranges()
        if 0 in (call.q.size, call.k.size):
            return _by_ranges(call, ranges)
        if (
            call.bias is not None
            or call.kept is not None
            or (call.mask is not None and call.mask.shape[1] > 1)
        ):
            return _dense(call, ranges)
        if call.mask is None:
            return _by_ranges(call, ranges)

        # Flax passes even a causal mask as an array, so only its values show that each row is one range.
        start, end, count = _extent_of_rows(call.mask[:, 0], ranges, call.k.shape[1])
        has_no_gaps = (count >= end - start).all()
        # Inside `shard_map` the devices may take different branches, so no gradient may be summed in them.
        operands = vary((call, ranges._replace(start=start, end=end)), variance(call))
        return lax.cond(has_no_gaps, _by_ranges, _dense, *operands)


def _extent_of_rows(mask: Array, ranges: _Ranges, keys: int) -> tuple[Array, Array, Array]:
    """Of the keys that each query sees: the first, the one after the last, and how many there are."""
    key = lax.broadcasted_iota(jnp.int32, (1, 1, keys), 2)
    sees = mask & (key >= ranges.start[..., None]) & (key < ranges.end[..., None])

    def join(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] + b[2]

    # For three separate reductions, XLA would store each operand on a CPU.
    of_one_key = jnp.where(sees, key, keys), jnp.where(sees, key + 1, 0), sees.astype(jnp.int32)
    return lax.reduce(of_one_key, tuple(map(np.int32, (keys, 0, 0))), join, (2,))


def _by_ranges(call: Call, ranges: _Ranges) -> Pair:
    # The ranges hold the window already. Given by name too, it tells a mesh which keys must be sent.
    is_causal = call.after == 0 and call.q.shape[1] == call.k.shape[1]
    window = call.before + 1 if is_causal and call.before is not None and call.before >= 0 else None
    out, lse = range_attention(
        call.q,
        call.k,
        call.v,
        causal=is_causal,
        window=window,
        key_range=(ranges.start, ranges.end),
        scale=call.scale,
        soft_cap=call.soft_cap,
        return_lse=True,
        implementation=call.implementation,
    )
    if call.may_hide_all_keys and call.k.size:
        fill = per_shard(_NAME, _with_mean, {"out": "BTH", "where": "BT", "mean": "BH"}, "BTH", True)
        out = fill(out, ranges.is_live & (ranges.end <= ranges.start), call.v.mean(1))
    return out, jnp.maximum(lse, HIDDEN_LOGIT)


def _with_mean(out: Array, where: Array, mean: Array) -> Array:
    return jnp.where(where[..., None, None], for_each_head(mean, out), out)


class _DenseArgs(Record):
    """The fields of `Call` and `_Ranges`, with the labels by which a mesh divides them."""

    q: Array = axes("BTH", name="query")
    k: Array = axes("BsH", name="key")
    v: Array = axes("BsH", name="value")
    scale: Array = axes("")
    start: Array = axes("BT")
    end: Array = axes("BT")
    is_live: Array = axes("BT")
    bias: Array | None = axes("BHT*")
    mask: Array | None = axes("BHT*")
    kept: Array | None = axes("BHT*")
    soft_cap: float | None = static()
    dropout_rate: float = static()

    @property
    def result_axes(self) -> ResultAxes:
        return "BTH", "BTH"


def _dense(call: Call, ranges: _Ranges) -> Pair:
    is_native = CPU_MULTIPLIES_BFLOAT16 or find_target(call.q).platform != "cpu"
    q, k = (x if is_native else x.astype(jnp.float32) for x in (call.q, call.k))
    args = _DenseArgs(
        q=q,
        k=k,
        v=call.v,
        scale=attention_checks.as_softmax(call.scale, None, call.q)[0],
        **ranges._asdict(),
        bias=call.bias,
        mask=call.mask,
        kept=call.kept,
        soft_cap=call.soft_cap,
        dropout_rate=call.dropout_rate,
    )
    with jax.named_scope(_NAME):
        return run_per_shard(_NAME, _in_chunks, args, is_reference=True)


def _in_chunks(args: _DenseArgs) -> Pair:
    """The formula on some queries at a time. The backward pass finds their weights again."""
    batch, queries, heads, _ = args.q.shape
    # Each array that differs between the queries, and the axis that it has for them.
    axis_of = dict.fromkeys(("q", "start", "end", "is_live"), 1)
    pairs = {"bias": args.bias, "mask": args.mask, "kept": args.kept}
    axis_of |= {name: 2 for name, x in pairs.items() if x is not None and x.shape[2] == queries}

    @jax.checkpoint
    def one_query(rows: dict[str, Array]) -> Pair:
        out, lse = _formula(
            args.replace(**{name: jnp.expand_dims(x, axis_of[name]) for name, x in rows.items()})
        )
        return out[:, 0], lse[:, 0]

    size = max(_CHUNK // (batch * heads * args.k.shape[1]), 1)
    if size >= queries:
        return jax.checkpoint(_formula)(args)
    rows = {name: jnp.moveaxis(getattr(args, name), axis, 0) for name, axis in axis_of.items()}
    return jax.tree.map(
        functools.partial(jnp.swapaxes, axis1=0, axis2=1), lax.map(one_query, rows, batch_size=size)
    )


def _formula(args: _DenseArgs) -> Pair:
    key = lax.broadcasted_iota(jnp.int32, (1, 1, 1, args.k.shape[1]), 3)
    visible = (key >= args.start[:, None, :, None]) & (key < args.end[:, None, :, None])
    visible = visible if args.mask is None else visible & args.mask
    dropout = None if args.kept is None else args.kept.astype(jnp.float32) / (1 - args.dropout_rate)
    out, lse = dense_attention(args.q, args.k, args.v, visible, args.scale, args.soft_cap, args.bias, dropout)
    return jnp.where(args.is_live[..., None, None], out, 0), lse
