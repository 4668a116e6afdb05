"""The cases of sparse attention and the indexer's losses, with their baselines."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from jaxops._cli.bench.case import (
    Builder,
    Case,
    compiled,
    flattened,
    jitted,
    multiplied_as,
    normal,
    ours,
    over_chunks,
    reference,
    shuffled_table,
    under,
)

K = 1024
_PAGE_SIZE = 64


class Latent(NamedTuple):
    """DeepSeek's form: one key head, whose first channels are the values."""

    queries: int
    keys: int
    slots: int = 2 * K
    heads: int = 128
    dim: int = 576
    value_dim: int = 512

    def __str__(self) -> str:
        sizes = f"{self.heads} heads over 1, D {self.dim}, Dv {self.value_dim}"
        return f"{self.queries} queries, {self.slots} of {self.keys} keys, {sizes}, bfloat16"

    def operands(self, make: Callable[..., Any] = normal) -> tuple[Array, Array]:
        shapes = (1, self.queries, self.heads, self.dim), (1, self.keys, 1, self.dim)
        return make(shapes[0], jnp.bfloat16), make(shapes[1], jnp.bfloat16)

    def indices(self) -> Array:
        """Distinct keys in no order, which gives neighbouring queries little in common."""
        return lax.top_k(jax.random.uniform(jax.random.key(0), (1, self.queries, self.keys)), self.slots)[1]

    def flops(self, key_products: int, value_products: int) -> int:
        channels = key_products * self.dim + value_products * self.value_dim
        return 2 * self.queries * self.slots * self.heads * channels

    def attend(self, q: Array, k: Array, indices: Array) -> Array:
        return jaxops.sparse_attention(q, k, self.value_dim, indices)

    def gather_then_attend(self, q: Array, k: Array, indices: Array) -> Array:
        weights, rows = _plain_weights(q, k, indices)
        values = rows[..., : self.value_dim]
        out = jnp.einsum("bthj,btjd->bthd", weights.astype(rows.dtype), values, preferred_element_type="f")
        return out.astype(q.dtype)


def cases(platform: str) -> dict[str, Callable[[], Case]]:
    partial = functools.partial
    sizes, chunks = (Latent(32, 8 * K), (1, 8)) if platform == "cpu" else (Latent(4 * K, 32 * K), (32, 256))
    found: dict[str, Callable[[], Case]] = {
        "sparse/forward": partial(forward, sizes, chunks),
        "sparse/backward": partial(backward, sizes, chunks),
        "sparse/loss": partial(loss, sizes, chunks),
        "sparse/warm-up": partial(warm_up, *((K, 4, 9, 64) if platform == "cpu" else (4 * K, 64, 128, 128))),
        "sparse/decode": partial(decode, 4 if platform == "cpu" else 32, 32 * K, 512),
        "sparse/memory-32K": partial(memory, Latent(32 * K, 32 * K)),
    }
    return found


def _plain_weights(q: Array, k: Array, indices: Array) -> tuple[Array, Array]:
    rows = multiplied_as(k[0, :, 0][indices])
    logits = jnp.einsum("bthd,btjd->bthj", multiplied_as(q), rows, preferred_element_type="f")
    return jax.nn.softmax(logits * q.shape[3] ** -0.5), rows


def _chunked(fn: Callable[..., Array], size: int) -> Callable[..., Array]:
    """`fn(q, k, *others)`, of which all but `k` have the queries' axes."""
    return lambda q, k, *others: over_chunks(lambda q, *others: fn(q, k, *others), size, q, *others)


def forward(sizes: Latent, chunk_sizes: tuple[int, ...]) -> Case:
    args = (*sizes.operands(), sizes.indices())
    contenders = ours(sizes.attend, *args)
    for size in chunk_sizes:
        contenders[f"jnp by {size}"] = functools.partial(
            jitted, _chunked(sizes.gather_then_attend, size), *args
        )
    expected = reference(_chunked(sizes.attend, chunk_sizes[0]), *args)
    return Case(str(sizes), expected, contenders, tolerance=1e-2, flops=sizes.flops(1, 1))


def backward(sizes: Latent, chunk_sizes: tuple[int, ...]) -> Case:
    """Each contender's forward pass runs beforehand, and saves what it likes."""
    (q, k), indices = sizes.operands(), sizes.indices()
    dout = normal((*q.shape[:3], sizes.value_dim), q.dtype)

    def build(attend: Callable[..., Array], *args: Array) -> Any:
        def differentiate(q: Array, k: Array, indices: Array) -> Any:
            return jax.vjp(lambda q, k: attend(q, k, indices), q, k)[1]

        pull_back = jax.jit(differentiate)(*args, indices)
        return jitted(lambda pull_back, dout: pull_back(dout), pull_back, dout, as_result=flattened)

    def atomic(q: Array, k: Array, indices: Array) -> Array:
        return jaxops.sparse_attention(q, k, sizes.value_dim, indices, deterministic=False)

    def plain(q: Array, k: Array, indices: Array) -> Array:
        return sizes.gather_then_attend(q, k.astype(q.dtype), indices)

    contenders = ours(sizes.attend, q, k, indices, build=lambda attend, *_: build(attend, q, k))
    if jax.default_backend() == "gpu":
        contenders["jaxops, deterministic=False"] = functools.partial(build, atomic, q, k)
    wide = k.astype(jnp.float32)  # Or the chunks' gradients would be added up in bfloat16.
    for size in chunk_sizes:
        contenders[f"jnp by {size}"] = functools.partial(build, _chunked(plain, size), q, wide)
    formula = under("reference", _chunked(sizes.attend, chunk_sizes[0]))
    return Case(
        str(sizes),
        lambda: flattened(build(formula, q, wide).run()),
        contenders,
        2e-2,
        flops=sizes.flops(3, 2),
    )


def loss(sizes: Latent, chunk_sizes: tuple[int, ...]) -> Case:
    indices = sizes.indices()
    args = (*sizes.operands(), indices, normal(indices.shape, jnp.float32))

    def selected(q: Array, k: Array, indices: Array, scores: Array) -> Array:
        return jaxops.indexer_kl_loss(scores, indices, q, k)

    def plain(q: Array, k: Array, indices: Array, scores: Array) -> Array:
        p = _plain_weights(q, k, indices)[0].mean(2)
        return (p * (jnp.log(p) - jax.nn.log_softmax(scores))).sum(2)

    contenders = ours(selected, *args)
    for size in chunk_sizes:
        contenders[f"jnp by {size}"] = functools.partial(jitted, _chunked(plain, size), *args)
    expected = reference(_chunked(selected, chunk_sizes[0]), *args)
    return Case(str(sizes), expected, contenders, tolerance=1e-2, flops=sizes.flops(1, 0))


def warm_up(length: int, index_heads: int, heads: int, dim: int) -> Case:
    """The baseline is the formula itself, over chunks of queries."""
    shapes = [(index_heads, dim), (dim,), (index_heads,), (heads, dim), (1, dim)]
    args = [normal((1, length, *shape), jnp.bfloat16) for shape in shapes]
    args[2] = args[2].astype(jnp.float32) * (index_heads * dim) ** -0.5

    def in_chunks(index_q: Array, index_k: Array, weights: Array, q: Array, k: Array) -> Array:
        def formula(index_q: Array, weights: Array, q: Array, end: Array) -> Array:
            masks: dict[str, Any] = {"causal": False, "key_range": (0, end), "implementation": "reference"}
            return jaxops.indexer_warmup_loss(index_q, index_k, weights, q, k, **masks)

        return over_chunks(formula, 64, index_q, weights, q, jnp.arange(1, length + 1)[None])

    def step(fn: Callable[..., Array]) -> Callable[..., Any]:
        return jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1, 2))

    options: dict[str, Any] = {"as_result": lambda out: flattened(out[1])}
    wide = (args[0], args[1].astype(jnp.float32), *args[2:])
    contenders = ours(step(jaxops.indexer_warmup_loss), *args, **options)
    contenders["jnp by 64"] = functools.partial(jitted, step(in_chunks), *wide, **options)
    return Case(
        f"with its gradient, {length} tokens, {index_heads} index heads, {heads} over 1, D {dim}, bfloat16",
        lambda: flattened(reference(step(in_chunks), *wide)()[1]),
        contenders,
        tolerance=2e-2,
        flops=length * (length + 1) * dim * (3 * index_heads + heads),
    )


def decode(batch: int, length: int, slots: int) -> Case:
    """A whole sparse step, the indexer included, beside dense attention over the same pages."""
    table, lengths = shuffled_table(batch, length // _PAGE_SIZE), jnp.full(batch, length, jnp.int32)
    k, v, index_k = (
        normal((table.size, heads, _PAGE_SIZE, dim), jnp.bfloat16)
        for heads, dim in [(8, 128)] * 2 + [(1, 64)]
    )
    dense = (normal((batch, 1, 32, 128), jnp.bfloat16), k, v, table, lengths)
    indexer = (normal((batch, 1, 4, 64), jnp.bfloat16), index_k, normal((batch, 1, 4), jnp.float32))

    def step(dense: tuple[Array, ...], indexer: tuple[Array, Array, Array]) -> Array:
        q, k, v, table, lengths = dense
        _, indices = jaxops.paged_lightning_indexer(*indexer, table, lengths, top_k=slots, sorted=False)
        return jaxops.paged_sparse_attention(q, k, v, table, lengths, indices)

    contenders = ours(step, dense, indexer)
    contenders["dense paged_attention"] = functools.partial(
        jitted, jaxops.paged_attention, *dense, expected=reference(jaxops.paged_attention, *dense)
    )
    return Case(
        f"{batch} x 1 query, {slots} of {length} tokens, 32/8 heads, D 128, indexer 4 x 64, bfloat16",
        reference(step, dense, indexer),
        contenders,
        tolerance=2e-2,
    )


def memory(sizes: Latent) -> Case:
    q, k = sizes.operands(jax.ShapeDtypeStruct)
    indices = jax.ShapeDtypeStruct((1, sizes.queries, sizes.slots), jnp.int32)

    def differentiate(q: Array, k: Array, indices: Array) -> Any:
        return jax.vjp(lambda q, k: sizes.attend(q, k, indices), q, k)

    dout, pull_back = jax.eval_shape(differentiate, q, k, indices)
    contenders: dict[str, Builder] = {
        "jaxops forward": functools.partial(compiled, sizes.attend, q, k, indices),
        "jaxops backward": functools.partial(compiled, lambda fn, dout: fn(dout), pull_back, dout),
    }
    return Case(str(sizes), lambda: None, contenders)
