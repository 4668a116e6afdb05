"""Pages with a scale for each token, made and read in NumPy, and the attentions' results on them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support import oracle
from tests.support.oracle import BF16, F16, F32, FP8, f64, make_pages, normal

INT8, E5M2 = np.int8, jnp.float8_e5m2
LARGEST = {INT8: 127, FP8: 448, E5M2: 57344}


def uneven(seed, shape, block):
    """Normal numbers whose size differs from block to block, so that no wrong scale passes."""
    sizes = 2 ** np.random.default_rng(seed).uniform(-3, 1, (*shape[:-1], -(-shape[-1] // block)))
    return (normal(seed, shape) * sizes.repeat(block, -1)[..., : shape[-1]]).astype(F32)


def real(codes, scales):
    return f64(codes) * f64(scales).repeat(codes.shape[-1] // scales.shape[-1], -1)


def from_bytes(rows, dtype, coded, wide):
    """The tokens of a snapshot, as docs/contributing/formats.md says that their bytes lie."""
    codes, kept, scales = (np.ascontiguousarray(x) for x in np.split(rows, [coded, coded + 2 * wide], -1))
    return np.concatenate([real(codes.view(dtype), scales.view("<f4")), f64(kept.view(BF16))], -1)


@dataclasses.dataclass
class Problem:
    """Sequences in shuffled pages. Each slot that holds no token has NaN for its scales."""

    lengths: tuple
    queries: int = 1
    heads: tuple = (4, 2)
    dims: tuple = (64, 64)
    block: int = 32
    wide: int = 0
    page_size: int = 16
    latent: bool = False
    codes: type = INT8
    dtype: type = BF16
    form: str = "cache"
    """`"cache"` for a cache's storage, and `"plain"` for arrays of codes and of scales."""

    def __post_init__(self):
        self.q = normal(3, (len(self.lengths), self.queries, self.heads[0], self.dims[0]), self.dtype)
        sides = [self._side(seed, dim) for seed, dim in enumerate(self.dims[: 1 if self.latent else 2])]
        self.pages, scales, self.real = ([*x, self.dims[1]][:2] for x in zip(*sides, strict=True))
        self.keywords = {"layer": 1} | dict(zip(("k_scale", "v_scale"), scales[: len(sides)], strict=False))

    def _side(self, seed, dim):
        """The pages as layer 1 of 2, their scales if those lie apart, and their real values."""
        coded = dim - self.wide
        values, self.table = make_pages(self.lengths, self.heads[1], self.page_size, dim, seed=seed)
        is_stale, values = np.isnan(values[..., :1]), np.nan_to_num(values, nan=1)
        codes = (values[..., :coded] * LARGEST[self.codes] / 4).clip(
            -LARGEST[self.codes], LARGEST[self.codes]
        )
        sizes = 2 ** np.random.default_rng(seed).uniform(-1, 3, (*codes.shape[:3], coded // self.block))
        scales = np.where(is_stale, np.nan, sizes / LARGEST[self.codes]).astype(F32)
        codes, kept = codes.astype(self.codes), values[..., coded:].astype(BF16)
        tokens = np.concatenate([real(codes, scales), f64(kept)], -1)
        if self.form == "plain":
            return np.stack([codes[::-1], codes]), np.stack([scales[::-1], scales]), tokens
        sizes = dict(layers=2, pages=len(codes), sequences=1, max_len=1, kv_heads=self.heads[1], head_dim=dim)
        rows = dict(
            page_size=self.page_size, dtype=self.codes, scale_block=self.block, wide_channels=self.wide
        )
        pool = jax.eval_shape(lambda: jaxops.PagedKVCache.create(**sizes, **rows)).keys
        packed = np.concatenate([np.ascontiguousarray(x).view(INT8) for x in (codes, kept, scales)], -1)
        data = np.zeros(pool.data.shape, INT8)
        data[:, :, :, : self.page_size, : packed.shape[-1]] = np.stack([packed[::-1], packed])
        return pool.with_data(data), None, tokens

    def _assert_close(self, got, want):
        tolerance = {F32: 2e-4, BF16: 2e-2, F16: 3e-3}[self.dtype]
        for x, y in zip(got, want, strict=True):
            np.testing.assert_allclose(f64(x), y, tolerance, tolerance, equal_nan=False)

    def check_attention(self, **options):
        step = (self.table, np.int32(self.lengths))
        got = jaxops.paged_attention(self.q, *self.pages, *step, return_lse=True, **self.keywords, **options)
        self._assert_close(got, oracle.paged_attention(self.q, *self.real, *step, **options))

    def check_sparse_attention(self, slots, block_size=1, packed=False):
        """Some slots are empty, and some lie past their sequence's end."""
        batch, longest = len(self.lengths), max(self.lengths)
        indices = np.random.default_rng(0).integers(
            -1, longest // block_size + 1, (batch, self.queries, slots)
        )
        indices[..., 0] = 0
        q, lists, options = self.q, indices, {"block_size": block_size, "causal": False, "return_lse": True}
        if packed:
            q, lists = (x.reshape(-1, *x.shape[2:]) for x in (q, indices))
            options["q_offsets"] = np.arange(batch + 1) * self.queries
        step = (self.table, np.int32(self.lengths))
        got = jaxops.paged_sparse_attention(q, *self.pages, *step, lists, **options, **self.keywords)

        k = oracle.paged_cache_load(self.real[0], *step, longest)
        v = k[..., : self.dims[1]] if self.latent else oracle.paged_cache_load(self.real[1], *step, longest)
        want = []
        for b, t in np.ndindex(batch, self.queries):
            listed = (indices[b, t, :, None] * block_size + np.arange(block_size)).ravel()
            listed = listed[(listed >= 0) & (listed < self.lengths[b])]
            want.append(oracle.attend(self.q[b, t], k[b, listed], v[b, listed]))
        self._assert_close(got, [np.reshape(x, y.shape) for x, y in zip(zip(*want), got, strict=True)])  # noqa: B905


DEEPSEEK = dict(heads=(8, 1), dims=(576, 512), block=128, wide=64, latent=True, codes=FP8)
PROBLEMS = {
    "int8": dict(),
    "plain fp8": dict(form="plain", codes=FP8, block=64),
    "DeepSeek's latent": DEEPSEEK,
    "plain int8, float32 queries": dict(form="plain", dtype=F32, block=16),
    "plain latent": dict(form="plain", heads=(4, 1), dims=(192, 128), block=64, latent=True),
    "wide channels among the values": dict(heads=(4, 1), dims=(128, 128), block=64, wide=64, latent=True),
    "wide channels, float32 queries": dict(dims=(192, 128), block=64, wide=64, codes=FP8, dtype=F32),
    "e5m2, float16 queries": dict(codes=E5M2, dtype=F16, dims=(128, 128), block=128),
    "heads of 96, pages of 24": dict(dims=(96, 48), block=48, page_size=24),
    "plain, pages of 24": dict(form="plain", dims=(96, 48), block=48, page_size=24),
}
