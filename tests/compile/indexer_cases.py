"""The calls of `top_k` and the indexer that both real compilers are given."""

import math

import jaxops
from tests.compile.cases import BF16, F16, F32, FP8, Case, Spec, ints, pool

MIB = 1 << 20


def top_k(rows, width, k, dtype=F32, odd=False, **options):
    args = (Spec((rows, width), dtype),)
    # The winners of a row's parts, or a copy of it in the kernel's tiles.
    scratch = MIB + 2 * 4 * rows * width
    return Case(lambda x: jaxops.top_k(x, k, **options), lambda _: args, scratch=None if odd else scratch)


def operands(batch, queries, keys, heads, dim, dtype, k_dtype=None, weights=F32):
    q = Spec((batch, queries, heads, dim), dtype)
    return q, Spec((batch, keys, dim), k_dtype or dtype), Spec(q.shape[:3], weights)


def forward(
    batch, queries, keys, heads=64, dim=128, dtype=BF16, k_dtype=None, odd=False, highest=False, **options
):
    args = (
        *operands(batch, queries, keys, heads, dim, dtype, k_dtype),
        ints(batch),
        Spec((batch, keys), F32),
    )

    def fn(q, k, weights, lengths, scale):
        scale = scale if k.dtype == FP8 else None
        return jaxops.lightning_indexer(q, k, weights, k_lengths=lengths, k_scale=scale, **options)

    return Case(fn, lambda _: args, scratch=None if odd else 2048 * MIB, highest=highest)


def backward(
    batch, length, slots=2048, heads=64, dim=128, dtype=BF16, weights=F32, odd=False, highest=False, **options
):
    per_slot = (ints(batch, length, slots), Spec((batch, length, slots), F32))
    args = (*operands(batch, length, length, heads, dim, dtype, weights=weights), *per_slot)

    def fn(*args):
        return jaxops.lightning_indexer_grad(*args, **options)

    return Case(fn, lambda _: args, scratch=None if odd else 2048 * MIB, highest=highest)


def paged(batch, queries, length, heads=64, dim=128, page=64, dtype=BF16, kv=None, odd=False, **options):
    width, kv = math.ceil(length / page), kv or dtype
    q, _, weights = operands(batch, queries, 0, heads, dim, dtype)

    def args(platform):
        pages = pool(platform, max(batch * width, 2**22 // page), 1, page, dim, kv)
        return q, pages, weights, ints(batch, width), ints(batch), ints(), Spec((*pages.shape[:2], page), F32)

    def fn(q, pages, weights, table, lengths, layer, scale):
        scale = scale if kv == FP8 else None
        return jaxops.paged_lightning_indexer(
            q, pages, weights, table, lengths, layer=layer, k_scale=scale, **options
        )

    # The scores, the scales and the candidates: far less than the keys, which are 512 MiB or more.
    # To gather from scales in short rows, a TPU copies one layer of them, padded to 128 lanes.
    scales = 80 * MIB if kv == FP8 and page < 128 else 0
    return Case(fn, args, scratch=None if odd else 32 * MIB + 16 * batch * queries * length + scales)


CASES = {
    "top_k-64x64K": top_k(64, 65536, 2048),
    "top_k-1x1M": top_k(1, 1 << 20, 2048, BF16, sorted=False),
    "top_k-k8192": top_k(1024, 65536, 8192),
    "top_k-odd-vocabulary": top_k(3, 50257, 50, odd=True),
    "forward-128K": forward(1, 131072, 131072),
    "forward-32-heads-fp8": forward(2, 8192, 8192, 32, dtype=FP8, top_k=512, sorted=False),
    "forward-1M-keys": forward(1, 1024, 1 << 20),
    "forward-4-heads-float32": forward(2, 512, 512, 4, 64, F32, top_k=64),
    "forward-odd-83-tokens": forward(3, 83, 83, 3, 20, F32, top_k=7, odd=True, highest=True),
    "backward-128K": backward(1, 131072),
    "backward-atomic": backward(2, 8192, 512, 32, weights=BF16, deterministic=False),
    "backward-4-heads-float32": backward(2, 512, 64, 4, 64, F32),
    "backward-odd-83-tokens": backward(3, 83, 7, 3, 20, F32, odd=True, highest=True),
    "backward-odd-d192": backward(1, 100, 300, 100, 192, F32, odd=True),
    "paged-decode": paged(64, 1, 131072),
    "paged-decode-fp8-keys": paged(8, 1, 131072, page=32, kv=FP8),
    "paged-decode-d64": paged(8, 1, 32768, 4, 64, 16, top_k=512),
    "paged-prefill-fp8": paged(2, 256, 65536, page=256, dtype=FP8),
    "paged-odd-page5-d20": paged(2, 3, 83, 3, 20, 5, top_k=7, odd=True),
}
GPU_ONLY = {
    "forward-odd-float16": forward(1, 300, 300, 130, 256, F16, odd=True),
    "top_k-odd-short": top_k(5, 7, 9, F16, odd=True),
}
