"""The calls of sparse attention and the indexer's losses that both real compilers are given."""

import math

import jax

import jaxops
from tests.compile.cases import BF16, F32, FP8, Case, Spec, ints, pool
from tests.compile.indexer_cases import MIB

LATENT = {"heads": (128, 1), "dims": (576, 512), "latent": True}


def operands(batch, length, heads, dims, dtype):
    q = Spec((batch, length, heads[0], dims[0]), dtype)
    return q, *(Spec((batch, length, heads[1], dim), dtype) for dim in dims)


def attention(
    batch, length, slots, heads, dims, dtype=BF16, latent=False, backward=False, odd=False, **options
):
    q, k, v = operands(batch, length, heads, dims, dtype)
    out = (Spec((*q.shape[:3], dims[1]), dtype), Spec(q.shape[:3], F32))

    def forward(q, k, v, sinks, indices):
        v = dims[1] if latent else v
        return jaxops.sparse_attention(q, k, v, indices, sinks=sinks, return_lse=True, **options)

    def both(*args):
        results, pull_back = jax.vjp(lambda *inputs: forward(*inputs, args[4]), *args[:4])
        return results, pull_back(args[5:])

    args = (q, k, v, Spec(heads[:1], F32), ints(batch, length, slots), *out * backward)
    return Case(both if backward else forward, lambda _: args, scratch=None if odd else 2048 * MIB)


def paged(batch, queries, slots, heads, dims, kv=BF16, dtype=BF16, page=64, latent=False, odd=False):
    q, width = Spec((batch, queries, heads[0], dims[0]), dtype), math.ceil(32768 / page)

    def args(platform):
        pools = (pool(platform, 2**21 // page, heads[1], page, dim, kv) for dim in dims)
        return q, *pools, ints(batch, width), ints(batch), ints(batch, queries, slots), ints()

    def fn(q, k, v, table, lengths, indices, layer):
        v = dims[1] if latent else v
        return jaxops.paged_sparse_attention(q, k, v, table, lengths, indices, layer=layer, k_scale=0.5)

    return Case(fn, args, scratch=None if odd else 64 * MIB)


def kl_loss(batch, length, slots, heads, dims, dtype=BF16, latent=False):
    args = (
        Spec((batch, length, slots), F32),
        ints(batch, length, slots),
        *operands(batch, length, heads, dims, dtype)[:2],
    )
    fn = jax.value_and_grad(lambda *args: jaxops.indexer_kl_loss(*args).sum())
    return Case(fn, lambda _: args, scratch=2048 * MIB)


def warmup(batch, length, indexer, heads, dims, dtype=BF16, latent=False, odd=False):
    index = Spec((batch, length, *indexer), dtype), Spec((batch, length, indexer[1]), dtype)
    args = (*index, Spec((batch, length, indexer[0]), F32), *operands(batch, length, heads, dims, dtype)[:2])
    fn = jax.value_and_grad(lambda *args: jaxops.indexer_warmup_loss(*args).sum(), (0, 1, 2))
    return Case(fn, lambda _: args, scratch=None if odd else 2048 * MIB)


CASES = {
    "attention-latent-32K": attention(1, 32768, 2048, **LATENT),
    "training-latent-32K": attention(1, 32768, 2048, **LATENT, backward=True),
    "training-grouped-atomic": attention(
        2, 8192, 512, (32, 8), (128, 128), backward=True, deterministic=False
    ),
    "training-9-heads-float32": attention(2, 512, 64, (9, 3), (64, 64), F32, backward=True),
    "training-odd-83-tokens": attention(3, 83, 7, (67, 1), (200, 20), backward=True, odd=True),
    "paged-latent": paged(64, 1, 2048, **LATENT),
    "paged-latent-fp8": paged(4, 2, 2048, **LATENT, kv=FP8),
    "paged-grouped-d64-fp8": paged(8, 1, 512, (32, 8), (64, 64), FP8, page=16),
    "paged-odd-page5-d20": paged(2, 3, 7, (3, 3), (20, 7), BF16, F32, page=5, odd=True),
    "loss-latent-32K": kl_loss(1, 32768, 2048, **LATENT),
    "loss-9-heads-float32": kl_loss(2, 512, 64, (9, 3), (64, 64), F32),
    "warmup-latent-32K": warmup(1, 32768, (64, 128), **LATENT),
    "warmup-grouped-4K": warmup(1, 4096, (64, 128), (32, 8), (128, 128)),
    "warmup-odd-83-tokens": warmup(3, 83, (3, 20), (9, 3), (32, 32), F32, odd=True),
}
