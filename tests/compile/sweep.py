"""Draws calls of every operator, with sizes and types on both sides of the kernels' limits."""

import functools
import random

import jax
import jax.numpy as jnp

import jaxops
from jaxops._cli.cases.inputs import BF16, F16, F32, FP8
from tests.compile.cases import Case, Spec, ints

WIDE = (BF16, BF16, F32, F16)
STORED = (BF16, F32, F16, FP8, FP8, jnp.float8_e5m2)
DIMS = (1, 7, 20, 32, 64, 80, 96, 128, 160, 192, 256, 264, 320, 384, 512, 576, 640, 1024)
RATIOS = (1, 2, 3, 4, 8, 16, 24, 64, 72, 128, 200)
PAGE_SIZES = (1, 5, 8, 16, 24, 32, 64, 96, 128, 256, 384)
QUERIES = (1, 1, 2, 3, 17, 64, 130, 1024, 4500)
KEYS = (1, 3, 83, 128, 1000, 4096, 20000)
SLOTS = (1, 7, 64, 100, 512, 2048, 5000)


class Draw:
    def __init__(self, seed):
        self.of = random.Random(seed).choice
        self.batch, self.queries, self.keys = self.of((1, 2, 5)), self.of(QUERIES), self.of(KEYS)
        self.groups, self.slots = self.of((1, 1, 2, 3, 8)), self.of(SLOTS)
        self.dim = self.of(self.of((DIMS, DIMS[DIMS.index(256) :])))  # Most limits lie among the wide ones.
        self.heads, self.page_size = self.groups * self.of(RATIOS), self.of(PAGE_SIZES)
        self.value_dim = self.of((self.dim, self.of(DIMS), min(self.dim, 128)))
        self.dtype = self.of(WIDE)
        self.key_type, self.stored = (
            self.of((self.dtype, self.of(WIDE))),
            self.of((self.dtype, self.of(STORED))),
        )
        self.table = ints(self.batch, -(-self.keys // self.page_size)), ints(self.batch)

    def flag(self):
        return self.of((False, True))

    def per_query(self, *shape, dtype=None):
        return Spec((self.batch, self.queries, *shape), dtype or self.dtype)

    def per_key(self, *shape, dtype=None):
        return Spec((self.batch, self.keys, *shape), dtype or self.key_type)

    def pages(self, heads, dim):
        return Spec((self.table[0].size, heads, self.page_size, dim), self.stored)

    def indices(self):
        return self.per_query(self.slots, dtype=jnp.int32)


def gradient(fn, count):
    return jax.grad(lambda *args: jax.tree.leaves(fn(*args))[0].astype(F32).sum(), range(count))


def paged_attention(d):
    causal = d.flag()
    options = {
        "causal": causal,
        "window": d.of((None, 50)) if causal else None,
        "soft_cap": d.of((None, 9.0)),
    }
    latent = d.value_dim <= d.dim and d.flag()
    tree = d.per_query(d.queries, dtype=bool) if causal and d.queries <= 64 and d.flag() else None

    def fn(q, k, v, tree, *others):
        return jaxops.paged_attention(q, k, d.value_dim if latent else v, *others, tree_mask=tree, **options)

    pages = d.pages(d.groups, d.dim), d.pages(d.groups, d.value_dim)
    return fn, d.per_query(d.heads, d.dim), *pages, tree, *d.table


def paged_cache_load(d):
    options = {"layout": d.of(("BSGD", "BGSD", "BGDS")), "scale": d.of((None, 2.0)), "max_len": d.keys}
    fn = functools.partial(jaxops.paged_cache_load, dtype=d.of((None, *STORED)), **options)
    return fn, d.pages(d.groups, d.dim), *d.table


def paged_cache_store(d):
    update = d.per_query(d.groups, d.dim)
    return jaxops.paged_cache_store, d.pages(d.groups, d.dim), d.table[0], update, d.table[1]


def contiguous(operator, d):
    inner, dtype = d.of(((), (d.dim,), (d.groups, d.dim))), d.of((*STORED, jnp.int8, jnp.int32))
    arrays = d.per_key(*inner, dtype=dtype), d.per_query(*inner, dtype=dtype)
    return operator, *arrays, d.of((ints(), ints(d.batch)))


def quant_rms_norm(d):
    width, dynamic, added = d.of((*DIMS, 4096, 7168, 8200, 12289, 32768)), d.flag(), d.flag()
    fn = getattr(jaxops, f"{'add_' * added}{'dynamic_' * dynamic}quant_rms_norm")
    terms = [d.per_query(width), d.per_query(width, dtype=d.key_type)][: 1 + added]
    gamma = Spec((width,), d.of(WIDE))
    given = [] if dynamic else [d.of((gamma, Spec((), F32)))] * 2
    return functools.partial(fn, dtype=d.of((jnp.int8, FP8))), *terms, gamma, gamma, *given


def total(d):
    shape = (d.of(QUERIES), d.groups, d.of(KEYS), d.dim)[d.of(range(4)) :]
    axis = tuple(a for a in range(len(shape)) if d.flag()) or None
    x = Spec(shape, d.of((*STORED, jnp.int8, jnp.uint16, jnp.int32, bool)))
    return functools.partial(jaxops.sum, axis=axis, dtype=d.of((None, None, F32, BF16, jnp.int32))), x


def top_k(d):
    x = d.per_query(d.of((*KEYS, 140_000)))
    return functools.partial(jaxops.top_k, k=d.slots, sorted=d.flag()), x


def indexer_operands(d, dtype=None, key_type=None):
    heads = d.heads // d.groups
    weights = d.per_query(heads, dtype=d.of((F32, d.dtype)))
    return d.per_query(heads, d.dim, dtype=dtype), d.per_key(d.dim, dtype=key_type), weights


def lightning_indexer(d):
    fn = functools.partial(jaxops.lightning_indexer, top_k=d.slots, k_scale=d.of((None, 2.0)))
    return fn, *indexer_operands(d, d.of((d.dtype, d.stored)), d.stored)


def lightning_indexer_grad(d):
    fn = functools.partial(jaxops.lightning_indexer_grad, deterministic=d.flag())
    return fn, *indexer_operands(d), d.indices(), d.per_query(d.slots, dtype=F32)


def paged_lightning_indexer(d):
    q, _, weights = indexer_operands(d, d.of((d.dtype, d.stored)))
    fn = functools.partial(jaxops.paged_lightning_indexer, top_k=d.slots)
    return fn, q, d.pages(1, d.dim), weights, *d.table


BLOCK_SIZES = (1, 1, 1, 4, 6, 16, 64, 128)


def sparse_attention(d):
    latent, deterministic = d.value_dim <= d.dim and d.flag(), d.flag()
    block_size = d.of(BLOCK_SIZES)

    def fn(q, k, v, indices):
        return jaxops.sparse_attention(
            q,
            k,
            d.value_dim if latent else v,
            indices,
            block_size=block_size,
            causal=False,
            deterministic=deterministic,
        )

    stored = (d.per_key(d.groups, dim) for dim in (d.dim, d.value_dim))
    return fn, d.per_query(d.heads, d.dim), *stored, d.indices()


def sparse_attention_grad(d):
    fn, *args = sparse_attention(d)
    return gradient(fn, 3), *args


def range_attention(d):
    latent, window = d.value_dim <= d.dim and d.flag(), d.of((None, 100))

    def fn(q, k, v):
        return jaxops.range_attention(q, k, d.value_dim if latent else v, window=window)

    stored = (d.per_key(d.groups, dim) for dim in (d.dim, d.value_dim))
    return gradient(fn, 3), d.per_query(d.heads, d.dim), *stored


def paged_sparse_attention(d):
    latent = d.value_dim <= d.dim and d.flag()
    block_size = d.of(BLOCK_SIZES)

    def fn(q, k, v, *others):
        return jaxops.paged_sparse_attention(
            q, k, d.value_dim if latent else v, *others, block_size=block_size
        )

    pages = (d.pages(d.groups, dim) for dim in (d.dim, d.value_dim))
    return fn, d.per_query(d.heads, d.dim), *pages, *d.table, d.indices()


def indexer_kl_loss(d):
    def fn(lse, *args):
        return jaxops.indexer_kl_loss(*args, lse=lse)

    lse, scores = d.of((None, d.per_query(d.heads, dtype=F32))), d.per_query(d.slots, dtype=F32)
    return fn, lse, scores, d.indices(), d.per_query(d.heads, d.dim), d.per_key(d.groups, d.dim)


def indexer_warmup_loss(d):
    attention = d.per_query(d.heads, d.value_dim), d.per_key(d.groups, d.value_dim)
    return gradient(jaxops.indexer_warmup_loss, 3), *indexer_operands(d), *attention


CALLS = {
    call.__name__: call
    for call in (
        *(paged_attention, paged_cache_load, paged_cache_store, quant_rms_norm, top_k),
        *(lightning_indexer, lightning_indexer_grad, paged_lightning_indexer),
        *(
            sparse_attention,
            sparse_attention_grad,
            paged_sparse_attention,
            indexer_kl_loss,
            indexer_warmup_loss,
        ),
    )
}
CALLS |= {
    x.__name__: functools.partial(contiguous, x) for x in (jaxops.kv_cache_update, jaxops.kv_cache_shift)
}
CALLS["sum"] = total
CALLS["range_attention"] = range_attention


def draw(operator, seed):
    sizes = Draw(f"{operator} {seed}")
    fn, *args = CALLS[operator](sizes)
    return Case(fn, lambda _: args, highest=sizes.of((False, False, True)))
