"""The cases of `paged_attention`, with the plain baseline and the peers."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench.attention_peers import attention_peers
from jaxops._cli.bench.case import Case, jitted, multiplied_as, normal, ours, reference, shuffled_table

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 64


def attention(
    batch: int,
    queries: int,
    length: int,
    capacity: int = 0,
    dtype: DTypeLike = jnp.bfloat16,
    fp8: bool = False,
) -> Case:
    """`length` live tokens in each sequence, in a table that has room for `capacity`."""
    capacity, kv_dtype = capacity or length, jnp.dtype(jnp.float8_e4m3fn if fp8 else dtype)
    table, lengths = shuffled_table(batch, capacity // PAGE_SIZE), jnp.full(batch, length, jnp.int32)
    k, v = (normal((table.size, KV_HEADS, PAGE_SIZE, HEAD_DIM), kv_dtype) for _ in "kv")
    args = (normal((batch, queries, HEADS, HEAD_DIM), dtype), k, v, table, lengths)

    contenders = ours(jaxops.paged_attention, *args)
    contenders["jnp gather, attend"] = functools.partial(jitted, _gather_then_attend, *args)
    if not fp8:
        contenders |= attention_peers(*args)
    pairs = batch * (queries * length - queries * (queries - 1) // 2)
    return Case(
        sizes=f"{batch} x {queries} queries, {length} of {capacity} tokens, 32/8 heads, D 128, {kv_dtype}",
        expected=reference(jaxops.paged_attention, *args),
        contenders=contenders,
        tolerance=1e-2,
        bytes=2 * batch * length * KV_HEADS * HEAD_DIM * kv_dtype.itemsize if queries == 1 else 0,
        flops=4 * pairs * HEADS * HEAD_DIM if queries > 1 else 0,
    )


def _gather_then_attend(q: Array, k_pages: Array, v_pages: Array, table: Array, lengths: Array) -> Array:
    batch, queries = q.shape[:2]
    q = multiplied_as(q)
    k, v = (
        x[table].swapaxes(1, 2).reshape(batch, KV_HEADS, -1, HEAD_DIM).astype(q.dtype)
        for x in (k_pages, v_pages)
    )
    grouped = q.reshape(batch, queries, KV_HEADS, -1, HEAD_DIM)
    logits = jnp.einsum("btgrd,bgsd->bgtrs", grouped, k, preferred_element_type=jnp.float32) * HEAD_DIM**-0.5
    position = lengths[:, None] - queries + jnp.arange(queries)[None]
    visible = jnp.arange(k.shape[2])[None, None] <= position[..., None]
    weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], logits, -jnp.inf)).astype(q.dtype)
    out = jnp.einsum("bgtrs,bgsd->btgrd", weights, v, preferred_element_type=jnp.float32)
    return out.astype(q.dtype).reshape(q.shape)
