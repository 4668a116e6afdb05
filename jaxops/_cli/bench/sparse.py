"""The benchmarks of sparse attention and the indexer's losses.

Those over single keys have DeepSeek's form: one key head, whose first channels are the values. A backward
baseline gets its keys in float32, or the gradients of its chunks would be added up in bfloat16.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._cli.bench.case import Case, only_compiled
from jaxops._cli.bench.job import (
    Job,
    backward_pass,
    flattened,
    forward_pass,
    gradients,
    multiplied_as,
    over_chunks,
)
from jaxops._cli.cases.blocks import ends
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import F32, normal


def _sizes(call: Call) -> str:
    _, queries, heads, dim = call.shape("q")
    keys = f"{call.shape('indices')[2]} of {call.num_keys} keys"
    values = f", Dv {call.constant('v')}" if "v" in call.arguments else ""
    return f"{queries} queries, {keys}, {heads} heads over 1, D {dim}{values}, {call.dtype('q')}"


def _flops(call: Call, key_products: int, value_products: int) -> int:
    _, _, heads, dim = call.shape("q")
    channels = key_products * dim + (value_products and value_products * call.constant("v"))
    return 2 * math.prod(call.shape("indices")) * heads * channels


def _plain_weights(q: Array, k: Array, indices: Array) -> tuple[Array, Array]:
    rows = multiplied_as(k.astype(q.dtype)[0, :, 0][indices])
    logits = jnp.einsum("bthd,btjd->bthj", multiplied_as(q), rows, preferred_element_type="f")
    return jax.nn.softmax(logits * q.shape[3] ** -0.5), rows


def _gather_then_attend(value_dim: int, q: Array, k: Array, indices: Array) -> Array:
    weights, rows = _plain_weights(q, k, indices)
    weights, values = weights.astype(rows.dtype), rows[..., :value_dim]
    return jnp.einsum("bthj,btjd->bthd", weights, values, preferred_element_type="f").astype(q.dtype)


def _in_chunks(job: Job, fn: Callable[..., Array]) -> dict[str, Job]:
    """The job by `fn(q, k, *others)` over chunks of the queries, whose axes all but `k` have."""

    def chunked(size: int, q: Array, k: Array, *others: Array) -> Array:
        return over_chunks(lambda q, *others: fn(q, k, *others), size, q, *others)

    sizes = (1, 8) if jax.default_backend() == "cpu" else (32, 256)
    return {f"jnp by {size}": job.by(functools.partial(chunked, size)) for size in sizes}


def _expected(job: Job, formula: Callable[..., Array]) -> Callable[[], jax.typing.ArrayLike]:
    """The reference takes the smallest chunks, so that its logits fit."""
    return next(iter(_in_chunks(job, formula).values())).expected


def forward(call: Call) -> Case:
    job = Job(call, call.on_device())
    contenders = job.ours() | _in_chunks(job, functools.partial(_gather_then_attend, call.constant("v")))
    return Case(_sizes(call), contenders, _expected(job, call), tolerance=1e-2, flops=_flops(call, 1, 1))


def backward(call: Call) -> Case:
    q, k, indices = args = call.on_device()
    job = Job(call, args, flattened, dout=normal(q.dtype, *q.shape[:3], call.constant("v")).on_device(seed=3))
    wide = job.by(call, (q, k.astype(F32), indices))
    contenders = job.ours()
    if jax.default_backend() == "gpu":
        contenders["jaxops, deterministic=False"] = job.by(call.passing(deterministic=False))
    contenders |= _in_chunks(wide, functools.partial(_gather_then_attend, call.constant("v")))
    return Case(_sizes(call), contenders, _expected(wide, call), tolerance=2e-2, flops=_flops(call, 3, 2))


def blocks(call: Call, backward: bool = False) -> Case:
    """The baseline is the same keys, in a list of single ones that is made beforehand."""
    q, k, v, indices = args = call.on_device()
    (_, queries, heads, dim), size = q.shape, call.constant("block_size")
    keys = (indices[..., None] * size + jnp.arange(size)[None, None, None, None]).reshape(
        *indices.shape[:3], -1
    )
    keys = jnp.where(keys < ends(queries, call.num_keys)[..., None, None], keys, -1)

    def in_chunks(q: Array, k: Array, v: Array, keys: Array) -> Array:
        return over_chunks(lambda q, keys: jaxops.sparse_attention(q, k, v, keys), 32, q, keys)

    job, channels = Job(call, args), dim + v.shape[3]
    if backward:
        job = Job(call, args, flattened, dout=normal(q.dtype, *q.shape[:3], v.shape[3]).on_device(seed=4))
        channels = 3 * dim + 2 * v.shape[3]
    selection = f"{indices.shape[3]} blocks of {size} for each key head, of {call.num_keys} keys"
    return Case(
        f"{queries} queries, {selection}, {heads} heads over {k.shape[2]}, D {dim}, {q.dtype}",
        job.ours() | {"keys listed singly": job.by(jaxops.sparse_attention, (q, k, v, keys))},
        job.by(in_chunks, (q, k.astype(F32), v.astype(F32), keys)).expected,
        tolerance=2e-2 if backward else 1e-2,
        flops=2 * int((keys >= 0).sum()) * heads // k.shape[2] * channels,
    )


def loss(call: Call) -> Case:
    def selected(q: Array, k: Array, indices: Array, scores: Array) -> Array:
        return call(scores, indices, q, k)

    def plain(q: Array, k: Array, indices: Array, scores: Array) -> Array:
        p = _plain_weights(q, k, indices)[0].mean(2)
        return (p * (jnp.log(p) - jax.nn.log_softmax(scores))).sum(2)

    scores, indices, q, k = call.on_device()
    job = Job(selected, (q, k, indices, scores))
    contenders = job.ours() | _in_chunks(job, plain)
    return Case(_sizes(call), contenders, _expected(job, selected), tolerance=1e-2, flops=_flops(call, 1, 0))


def warm_up(call: Call) -> Case:
    """The baseline is the formula itself, over chunks of queries."""
    index_q, index_k, *others = args = call.on_device()
    (_, length, index_heads, dim), heads = index_q.shape, call.shape("q")[2]

    def in_chunks(index_q: Array, index_k: Array, weights: Array, q: Array, k: Array) -> Array:
        def formula(index_q: Array, weights: Array, q: Array, end: Array) -> Array:
            masked = call.passing(causal=False, key_range=(0, end), implementation="reference")
            return masked(index_q, index_k, weights, q, k)

        return over_chunks(formula, 64, index_q, weights, q, jnp.arange(1, length + 1)[None])

    def step(fn: Callable[..., Array]) -> Callable[..., object]:
        return jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1, 2))

    job = Job(step(call), args, gradients)
    baseline = job.by(step(in_chunks), (index_q, index_k.astype(F32), *others))
    return Case(
        f"with its gradient, {length} tokens, {index_heads} index heads, {heads} over 1, D {dim}, bfloat16",
        job.ours() | {"jnp by 64": baseline},
        baseline.expected,
        tolerance=2e-2,
        flops=length * (length + 1) * dim * (3 * index_heads + heads),
    )


def decode(call: Call) -> Case:
    """A whole sparse step, the indexer included, stands beside dense attention over the same pages."""
    job = Job(call, call.on_device())
    (batch, _, heads, dim), (*_, index_heads, index_dim) = call.shape("q"), call.shape("index_q")
    sizes = f"{heads}/{call.shape('k_pages')[1]} heads, D {dim}, indexer {index_heads} x {index_dim}"
    return Case(
        f"{batch} x 1 query, {call.constant('top_k')} of {call.num_keys} tokens, {sizes}, bfloat16",
        job.ours() | {"dense paged_attention": job.by(jaxops.paged_attention, job.args[:5]).for_comparison},
        job.expected,
        tolerance=2e-2,
    )


def memory(call: Call) -> Case:
    args = call.specs(jax.default_backend())
    dout, pull_back = jax.eval_shape(functools.partial(forward_pass, call), *args)
    backward = backward_pass, (pull_back, dout)
    return only_compiled(_sizes(call), {"jaxops forward": (call, args), "jaxops backward": backward})
