"""The cases of `top_k`, the indexer, sparse attention and the losses.

A chunk holds a fixed amount of padded work. So the cases that cross one have many key heads or wide rows of
padding, which keeps their references small.
"""

import functools
from typing import Any

from jax import Array
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.check.case import Case, Input, integers, normal, on_grid
from jaxops._cli.check.serving import BF16, F32, FP8, accuracy, paged


def top_k(rows: int, width: int, k: int, dtype: DTypeLike, **options: Any) -> Case:
    return Case(functools.partial(jaxops.top_k, k=k, **options), (normal(dtype, rows, width),))


def _indexer_inputs(
    batch: int, queries: int, keys: int, heads: int, dim: int, dtype: DTypeLike
) -> tuple[Input, Input, Input]:
    q, weights = on_grid(dtype, batch, queries, heads, dim), on_grid(F32, batch, queries, heads)
    return q, on_grid(dtype, batch, keys, dim), weights


def selection(*sizes: Any, **options: Any) -> Case:
    """The forward pass alone, whose results are exact."""
    return Case(functools.partial(jaxops.lightning_indexer, **options), _indexer_inputs(*sizes))


def indexer(*sizes: Any, deterministic: bool = True, **options: Any) -> Case:
    fn = functools.partial(jaxops.lightning_indexer, deterministic=deterministic, **options)
    inputs = _indexer_inputs(*sizes)
    return Case(fn, inputs, differentiated=3, repeatable=deterministic, **accuracy(inputs[0].dtype))


def indexer_grad(batch: int, queries: int, keys: int, heads: int, dim: int, slots: int) -> Case:
    per_slot = integers(-1, keys, batch, queries, slots), on_grid(F32, batch, queries, slots)
    inputs = _indexer_inputs(batch, queries, keys, heads, dim, BF16)
    return Case(jaxops.lightning_indexer_grad, (*inputs, *per_slot), **accuracy(BF16))


def paged_indexer(
    queries: int, lengths: tuple[int, ...], heads: int, page_size: int, dim: int, stored: DTypeLike, k: int
) -> Case:
    pool, *table = paged(lengths, 1, page_size, dim, stored, on_grid)
    q, _, weights = _indexer_inputs(len(lengths), queries, 0, heads, dim, BF16)
    return Case(functools.partial(jaxops.paged_lightning_indexer, top_k=k), (q, pool, weights, *table))


def _attention_inputs(
    batch: int, queries: int, keys: int, slots: int, heads: tuple[int, int], dim: int, dtype: DTypeLike
) -> tuple[Input, Input, Input]:
    q, k = normal(dtype, batch, queries, heads[0], dim), normal(dtype, batch, keys, heads[1], dim)
    return q, k, integers(-1, keys, batch, queries, slots)


def sparse(*sizes: Any, latent: int = 0, deterministic: bool = True) -> Case:
    """With `latent`, the values are that many of the keys' channels."""
    q, k, indices = _attention_inputs(*sizes)

    def attend(q: Array, k: Array, *others: Array) -> Any:
        *v, sinks, indices = others
        options: dict[str, Any] = {"sinks": sinks, "return_lse": True, "deterministic": deterministic}
        return jaxops.sparse_attention(q, k, latent or v[0], indices, **options)

    floats = (q, k, *([] if latent else [k]), normal(F32, q.shape[2]))
    options = {"differentiated": len(floats), "repeatable": deterministic, **accuracy(q.dtype)}
    return Case(attend, (*floats, indices), **options)


def paged_sparse(
    queries: int,
    lengths: tuple[int, ...],
    slots: int,
    heads: tuple[int, int],
    page_size: int,
    dim: int,
    stored: DTypeLike,
    latent: int = 0,
) -> Case:
    dtype = BF16 if stored == FP8 else stored
    q, _, indices = _attention_inputs(len(lengths), queries, max(lengths), slots, heads, dim, dtype)
    pool, *table = paged(lengths, heads[1], page_size, dim, stored)

    def attend(q: Array, k: Array, v: Array, table: Array, lengths: Array, indices: Array) -> Any:
        return jaxops.paged_sparse_attention(q, k, latent or v, table, lengths, indices, return_lse=True)

    return Case(attend, (q, pool, pool, *table, indices), **accuracy(dtype))


def kl_loss(*sizes: Any) -> Case:
    q, k, indices = _attention_inputs(*sizes)
    inputs = (normal(F32, *indices.shape), indices, q, k)
    return Case(jaxops.indexer_kl_loss, inputs, differentiated=1, **accuracy(q.dtype))


def warm_up(
    sizes: tuple[int, int, int], index: tuple[int, int], heads: tuple[int, int], dim: int, dtype: DTypeLike
) -> Case:
    """`sizes` are the sequences, queries and keys, and `index` the indexer's heads and their size."""
    index_q, index_k, _ = _indexer_inputs(*sizes, *index, dtype)
    weights = normal(F32, *index_q.shape[:3], scale=(index[0] * index[1]) ** -0.5)
    q, k, _ = _attention_inputs(*sizes, 0, heads, dim, dtype)
    fn = functools.partial(jaxops.indexer_warmup_loss, causal=sizes[1] <= sizes[2])
    return Case(fn, (index_q, index_k, weights, q, k), differentiated=3, **accuracy(dtype))


CASES = {
    "top_k": {
        "plain": top_k(8, 4096, 128, F32),
        "odd": top_k(3, 2501, 77, BF16, sorted=False),
        "long": top_k(3, 300_007, 2048, F32),
    },
    "lightning_indexer": {
        "plain": indexer(1, 64, 256, 64, 128, BF16, top_k=128),
        "odd": indexer(3, 11, 83, 3, 20, F32, top_k=7),
        "fp8": selection(2, 33, 700, 32, 128, FP8, top_k=300),
        "atomic": indexer(1, 300, 600, 32, 64, BF16, top_k=300, deterministic=False),
        "long": selection(1, 4300, 2200, 4, 32, BF16, top_k=100, causal=False),
        "long-backward": indexer_grad(1, 4300, 17_000, 4, 32, 600),
    },
    "paged_lightning_indexer": {
        "plain": paged_indexer(1, (1000, 129), 64, 64, 128, BF16, 128),
        "odd": paged_indexer(3, (83, 3, 41), 3, 5, 20, BF16, 7),
        "long-fp8": paged_indexer(2, (140_000, 3000), 64, 32, 128, FP8, 2048),
    },
    "sparse_attention": {
        "plain": sparse(1, 1536, 512, 64, (4, 2), 64, BF16),
        "odd": sparse(3, 5, 83, 7, (9, 3), 20, F32),
        "latent": sparse(1, 24, 3000, 600, (128, 1), 576, BF16, latent=512),
        "atomic": sparse(2, 1100, 300, 70, (8, 2), 128, BF16, deterministic=False),
        "long": sparse(1, 1500, 9000, 40, (8, 8), 64, BF16),
    },
    "paged_sparse_attention": {
        "plain": paged_sparse(1, (1000, 129), 256, (8, 2), 64, 128, BF16),
        "odd": paged_sparse(3, (83, 3, 41), 7, (3, 3), 5, 20, F32),
        "latent-fp8": paged_sparse(2, (5000, 700), 2048, (128, 1), 64, 576, FP8, latent=512),
        "long": paged_sparse(800, (900, 2000), 40, (8, 8), 16, 128, BF16),
    },
    "indexer_kl_loss": {
        "plain": kl_loss(1, 64, 256, 128, (8, 2), 64, BF16),
        "odd": kl_loss(3, 5, 83, 7, (9, 3), 20, F32),
        "latent": kl_loss(1, 24, 3000, 600, (128, 1), 576, BF16),
        "long": kl_loss(1, 8300, 50, 7, (64, 64), 8, BF16),
    },
    "indexer_warmup_loss": {
        "plain": warm_up((1, 128, 128), (4, 64), (4, 2), 64, BF16),
        "odd": warm_up((2, 70, 83), (3, 20), (6, 3), 7, F32),
        "many-keys": warm_up((1, 1100, 1300), (4, 128), (4, 1), 576, BF16),
        "long": warm_up((1, 4300, 70), (64, 128), (2, 1), 64, BF16),
    },
}
