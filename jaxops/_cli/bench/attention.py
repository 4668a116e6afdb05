"""The benchmarks of `paged_attention`. Every sequence of a call has the same number of live tokens."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._cli.bench.attention_peers import attention_peers, latent_peers
from jaxops._cli.bench.case import Case
from jaxops._cli.bench.job import Job, in_a_row, multiplied_as
from jaxops._cli.cases.call import Call

_MOST_ROWS_BOUND_BY_MEMORY = 64


def attention(call: Call, times: int = 1) -> Case:
    """A job is `times` calls in a row."""
    q, k, v, table, lengths = args = call.on_device()
    (batch, queries, heads, dim), kv_heads, length = q.shape, k.shape[1], int(lengths[0])
    job = Job(in_a_row(call, times), args)
    contenders = job.ours() | {"jnp gather, attend": job.by(in_a_row(_gather_then_attend, times))}
    if k.dtype == q.dtype:
        contenders |= attention_peers(q, k, v, table, lengths, times)
    return Case(
        f"{batch} x {queries} queries, {length} of {call.num_keys} tokens, {_heads(call)}"
        + f", {times} times in a row" * (times > 1),
        contenders,
        job.expected,
        tolerance=1e-2,
        bytes=2 * times * batch * length * kv_heads * dim * k.dtype.itemsize if queries == 1 else 0,
        only_reads=True,
        flops=4 * times * batch * causal_pairs(queries, length) * heads * dim if queries > 1 else 0,
    )


def latent(call: Call) -> Case:
    """Every sequence fills its row of the table."""
    q, k, table, lengths = args = call.on_device()
    (batch, queries, heads, dim), value_dim, length = q.shape, call.constant("v_pages"), int(lengths[0])
    job = Job(call, args)
    baseline = job.by(lambda q, k, *others: _gather_then_attend(q, k, value_dim, *others))
    is_bound_by_memory = queries * heads <= _MOST_ROWS_BOUND_BY_MEMORY
    return Case(
        f"{batch} x {queries} queries, {length} tokens, {heads} heads, D {dim}, Dv {value_dim}, {k.dtype}",
        job.ours() | {"jnp gather, attend": baseline} | latent_peers(q, k, table, value_dim),
        job.expected,
        tolerance=1e-2,
        bytes=batch * length * dim * k.dtype.itemsize if is_bound_by_memory else 0,
        only_reads=True,
        flops=0
        if is_bound_by_memory
        else 2 * batch * causal_pairs(queries, length) * heads * (dim + value_dim),
    )


def window(call: Call) -> Case:
    """A decode step whose time should not depend on the tokens that are behind its window."""
    q, _, _, _, lengths = args = call.on_device()
    job = Job(call, args)
    return Case(
        f"{len(q)} x 1 query, the last {call.constant('window')} of {lengths[0]} tokens, {_heads(call)}",
        job.ours() | {"dense, with no window": job.by(jaxops.paged_attention).for_comparison},
        job.expected,
        tolerance=1e-2,
    )


def tree(call: Call) -> Case:
    """A step of draft tokens stands beside a causal one of as many rows."""
    q, _, _, _, lengths, _ = args = call.on_device()
    batch, queries, heads, dim = q.shape
    job = Job(call, args)
    return Case(
        f"{batch} x {queries} drafts, {lengths[0]} tokens, {_heads(call)}",
        job.ours() | {"dense, with no tree": job.by(jaxops.paged_attention, args[:5]).for_comparison},
        job.expected,
        tolerance=1e-2,
        flops=4 * batch * queries * (int(lengths[0]) - queries) * heads * dim,
    )


def causal_pairs(queries: int, length: int) -> int:
    """How many keys the last `queries` of `length` tokens see in all."""
    return queries * length - queries * (queries - 1) // 2


def _heads(call: Call) -> str:
    _, _, heads, dim = call.shape("q")
    return f"{heads}/{call.shape('k_pages')[1]} heads, D {dim}, {call.dtype('k_pages')}"


def _gather_then_attend(
    q: Array, k_pages: Array, v_pages: Array | int, table: Array, lengths: Array
) -> Array:
    (batch, queries, heads, dim), kv_heads = q.shape, k_pages.shape[1]
    q = multiplied_as(q)
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def gather(pages: Array) -> Array:
        return pages[table].swapaxes(1, 2).reshape(batch, kv_heads, -1, dim).astype(q.dtype)

    k = gather(k_pages)
    v = k[..., :v_pages] if isinstance(v_pages, int) else gather(v_pages)
    logits = product("btgrd,bgsd->bgtrs", q.reshape(batch, queries, kv_heads, -1, dim), k) * dim**-0.5
    position = lengths[:, None] - queries + jnp.arange(queries)[None]
    visible = jnp.arange(k.shape[2])[None, None] <= position[..., None]
    weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], logits, -jnp.inf)).astype(q.dtype)
    return product("bgtrs,bgsd->btgrd", weights, v).astype(q.dtype).reshape(batch, queries, heads, -1)
