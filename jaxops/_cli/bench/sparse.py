"""The cases of sparse attention and the indexer's losses, with their baselines."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._cli.bench.case import (
    Builder,
    Case,
    Contender,
    compiled,
    flattened,
    jitted,
    multiplied_as,
    ours,
    over_chunks,
    reference,
    under,
)
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import normal
from jaxops._cli.cases.sparse import LATENT


class Latent(NamedTuple):
    """The sizes of a call in DeepSeek's form: one key head, whose first channels are the values."""

    queries: int
    keys: int
    slots: int
    heads: int
    dim: int
    value_dim: int

    @classmethod
    def of(cls, call: Call) -> "Latent":
        _, queries, heads, dim = call.shape("q")
        value_dim = call.arguments.get("v", LATENT.value_dim)  # The loss takes no values.
        return cls(queries, call.shape("k")[1], call.shape("indices")[2], heads, dim, value_dim)

    def __str__(self) -> str:
        sizes = f"{self.heads} heads over 1, D {self.dim}, Dv {self.value_dim}"
        return f"{self.queries} queries, {self.slots} of {self.keys} keys, {sizes}, bfloat16"

    def flops(self, key_products: int, value_products: int) -> int:
        channels = key_products * self.dim + value_products * self.value_dim
        return 2 * self.queries * self.slots * self.heads * channels

    def gather_then_attend(self, q: Array, k: Array, indices: Array) -> Array:
        weights, rows = _plain_weights(q, k, indices)
        values = rows[..., : self.value_dim]
        out = jnp.einsum("bthj,btjd->bthd", weights.astype(rows.dtype), values, preferred_element_type="f")
        return out.astype(q.dtype)


def _plain_weights(q: Array, k: Array, indices: Array) -> tuple[Array, Array]:
    rows = multiplied_as(k[0, :, 0][indices])
    logits = jnp.einsum("bthd,btjd->bthj", multiplied_as(q), rows, preferred_element_type="f")
    return jax.nn.softmax(logits * q.shape[3] ** -0.5), rows


def _chunked(fn: Callable[..., Array], size: int) -> Callable[..., Array]:
    """`fn(q, k, *others)`, of which all but `k` have the queries' axes."""
    return lambda q, k, *others: over_chunks(lambda q, *others: fn(q, k, *others), size, q, *others)


def forward(call: Call, chunk_sizes: tuple[int, ...]) -> Case:
    sizes = Latent.of(call)
    args = call.on_device()
    contenders = ours(call, *args)
    for size in chunk_sizes:
        contenders[f"jnp by {size}"] = functools.partial(
            jitted, _chunked(sizes.gather_then_attend, size), *args
        )
    expected = reference(_chunked(call, chunk_sizes[0]), *args)
    return Case(str(sizes), expected, contenders, tolerance=1e-2, flops=sizes.flops(1, 1))


def backward(call: Call, chunk_sizes: tuple[int, ...]) -> Case:
    """Each contender's forward pass runs beforehand, and saves what it likes."""
    sizes = Latent.of(call)
    q, k, indices = call.on_device()
    dout = normal(q.dtype, *q.shape[:3], sizes.value_dim).on_device(seed=3)

    def pull_back_of(attend: Callable[..., Array], q: Array, k: Array) -> Callable[[Array], object]:
        def differentiate(q: Array, k: Array, indices: Array) -> object:
            return jax.vjp(lambda q, k: attend(q, k, indices), q, k)[1]

        return jax.jit(differentiate)(q, k, indices)

    def build(attend: Callable[..., Array], q: Array, k: Array) -> Contender:
        pull_back = pull_back_of(attend, q, k)
        return jitted(lambda pull_back, dout: pull_back(dout), pull_back, dout, as_result=flattened)

    def plain(q: Array, k: Array, indices: Array) -> Array:
        return sizes.gather_then_attend(q, k.astype(q.dtype), indices)

    contenders = ours(call, q, k, indices, build=lambda attend, *_: build(attend, q, k))
    if jax.default_backend() == "gpu":
        contenders["jaxops, deterministic=False"] = functools.partial(
            build, call.passing(deterministic=False), q, k
        )
    wide = k.astype(jnp.float32)  # Or the chunks' gradients would be added up in bfloat16.
    for size in chunk_sizes:
        contenders[f"jnp by {size}"] = functools.partial(build, _chunked(plain, size), q, wide)
    formula = under("reference", _chunked(call, chunk_sizes[0]))
    return Case(
        str(sizes),
        lambda: flattened(jax.jit(lambda fn, dout: fn(dout))(pull_back_of(formula, q, wide), dout)),
        contenders,
        2e-2,
        flops=sizes.flops(3, 2),
    )


def loss(call: Call, chunk_sizes: tuple[int, ...]) -> Case:
    sizes = Latent.of(call)
    scores, indices, q, k = call.on_device()
    args = (q, k, indices, scores)

    def selected(q: Array, k: Array, indices: Array, scores: Array) -> Array:
        return call(scores, indices, q, k)

    def plain(q: Array, k: Array, indices: Array, scores: Array) -> Array:
        p = _plain_weights(q, k, indices)[0].mean(2)
        return (p * (jnp.log(p) - jax.nn.log_softmax(scores))).sum(2)

    contenders = ours(selected, *args)
    for size in chunk_sizes:
        contenders[f"jnp by {size}"] = functools.partial(jitted, _chunked(plain, size), *args)
    expected = reference(_chunked(selected, chunk_sizes[0]), *args)
    return Case(str(sizes), expected, contenders, tolerance=1e-2, flops=sizes.flops(1, 0))


def warm_up(call: Call) -> Case:
    """The baseline is the formula itself, over chunks of queries."""
    args = call.on_device()
    _, length, index_heads, dim = call.shape("index_q")
    heads = call.shape("q")[2]

    def in_chunks(index_q: Array, index_k: Array, weights: Array, q: Array, k: Array) -> Array:
        def formula(index_q: Array, weights: Array, q: Array, end: Array) -> Array:
            masked = call.passing(causal=False, key_range=(0, end), implementation="reference")
            return masked(index_q, index_k, weights, q, k)

        return over_chunks(formula, 64, index_q, weights, q, jnp.arange(1, length + 1)[None])

    def step(fn: Callable[..., Array]) -> Callable[..., Any]:
        return jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1, 2))

    options: dict[str, Any] = {"as_result": lambda out: flattened(out[1])}
    wide = (args[0], args[1].astype(jnp.float32), *args[2:])
    contenders = ours(step(call), *args, **options)
    contenders["jnp by 64"] = functools.partial(jitted, step(in_chunks), *wide, **options)
    return Case(
        f"with its gradient, {length} tokens, {index_heads} index heads, {heads} over 1, D {dim}, bfloat16",
        lambda: flattened(reference(step(in_chunks), *wide)()[1]),
        contenders,
        tolerance=2e-2,
        flops=length * (length + 1) * dim * (3 * index_heads + heads),
    )


def decode(call: Call) -> Case:
    """A whole sparse step, the indexer included, stands beside dense attention over the same pages."""
    args = call.on_device()
    dense = args[:5]
    batch, _, heads, dim = call.shape("q")
    _, kv_heads, page_size, _ = call.shape("k_pages")
    _, _, index_heads, index_dim = call.shape("index_q")
    tokens = f"{call.arguments['top_k']} of {call.shape('page_table')[1] * page_size} tokens"
    sizes = f"{heads}/{kv_heads} heads, D {dim}, indexer {index_heads} x {index_dim}"

    contenders = ours(call, *args)
    contenders["dense paged_attention"] = functools.partial(
        jitted, jaxops.paged_attention, *dense, expected=reference(jaxops.paged_attention, *dense)
    )
    return Case(
        f"{batch} x 1 query, {tokens}, {sizes}, bfloat16", reference(call, *args), contenders, tolerance=2e-2
    )


def memory(call: Call) -> Case:
    q, k, indices = call.specs(jax.default_backend())

    def differentiate(q: Array, k: Array, indices: Array) -> Any:
        return jax.vjp(lambda q, k: call(q, k, indices), q, k)

    dout, pull_back = jax.eval_shape(differentiate, q, k, indices)
    contenders: dict[str, Builder] = {
        "jaxops forward": functools.partial(compiled, call, q, k, indices),
        "jaxops backward": functools.partial(compiled, lambda fn, dout: fn(dout), pull_back, dout),
    }
    return Case(str(Latent.of(call)), lambda: None, contenders)
