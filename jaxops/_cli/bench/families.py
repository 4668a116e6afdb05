"""The caches of the sparse families, at the default sizes of their configurations in transformers 5.27.1."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from jaxops._cli.bench.case import Case, Contender
from jaxops._cli.bench.job import Job
from jaxops._cli.cases.inputs import BF16, F32, MIB, K, normal


class Layer(NamedTuple):
    kv_heads: int = 0
    head_dim: int = 0
    window: int | None = None


class FurtherPool(NamedTuple):
    layers: Sequence[int]
    head_dim: int
    compression: int = 1
    window: int | None = None


class Family(NamedTuple):
    """Keys and pools are bfloat16. A layer with no keys has the float32 `state`, if there is one."""

    layers: Sequence[Layer]
    latent: bool
    pools: dict[str, FurtherPool]
    state: tuple[int, ...] = ()

    @property
    def keyless(self) -> list[int]:
        return [i for i, layer in enumerate(self.layers) if not layer.kv_heads]

    def cache(self, tokens: int, size: Callable[[int], int] = lambda size: size) -> jaxops.PagedKVCache:
        """For one sequence. `size` can shrink the rows, and leaves the tables as they are."""
        cache = jaxops.PagedKVCache.create(
            layers=len(self.layers),
            pages=tokens // 64,
            sequences=1,
            max_len=tokens,
            kv_heads=[size(x.kv_heads) for x in self.layers],
            head_dim=[size(x.head_dim) for x in self.layers],
            windows=[x.window for x in self.layers],
            latent=self.latent,
        )
        for name, x in self.pools.items():
            cache = cache.with_pool(
                name,
                heads=1,
                head_dim=size(x.head_dim),
                layers=x.layers,
                compression=x.compression,
                window=x.window,
            )
        return (
            cache.with_state("linear", map(size, self.state), F32, layers=self.keyless)
            if self.state
            else cache
        )

    def least_bytes(self, tokens: int) -> int:
        """Those of the rows that a decode step can read."""
        keys = sum(x.kv_heads * x.head_dim * (x.window or tokens) for x in self.layers) * (
            1 if self.latent else 2
        )
        pools = sum(
            len(x.layers) * x.head_dim * (x.window or tokens // x.compression) for x in self.pools.values()
        )
        return 2 * (keys + pools) + (4 * len(self.keyless) * math.prod(self.state) if self.state else 0)


def _indexed_latent(layers: Sequence[Layer], indexed: Sequence[int] | None = None) -> Family:
    return Family(layers, True, {"index": FurtherPool(indexed or range(len(layers)), 128)})


def _compressor(
    name: str, layers: Sequence[int], dim: int, size: int, inputs: int = 1, groups: int = 1
) -> dict[str, FurtherPool]:
    """Its entries, and the last `groups` of tokens, each of which has `inputs` times as many numbers."""
    return {
        name: FurtherPool(layers, dim, compression=size),
        f"{name} input": FurtherPool(layers, inputs * dim, window=groups * size),
    }


def _deepseek_v4(layers: int, sparse: Sequence[int]) -> Family:
    heavy = [i for i in range(layers) if i not in sparse]
    pools = _compressor("heavy", heavy, 512, 128, inputs=2)
    pools |= _compressor("sparse", sparse, 512, 4, inputs=4, groups=2)
    pools |= _compressor("index", sparse, 128, 4, inputs=4, groups=2)
    return Family([Layer(1, 512, 128)] * layers, True, pools)


def _every_fourth(
    layers: int, layer: Layer, latent: bool, pool: tuple[int, int], state: tuple[int, ...]
) -> Family:
    pools = _compressor("index", range(3, layers, 4), *pool, inputs=2 if latent else 1)
    return Family([layer if i % 4 == 3 else Layer() for i in range(layers)], latent, pools, state)


_LATENT = Layer(1, 576)
_DOTS3_FULL = [0, *range(1, 46, 4)]
_KOLIBRI = [
    Layer(4, 128, 513) if i % 5 < 4 else Layer(4, 128) if i in (4, 19, 24, 29) else Layer() for i in range(50)
]
FAMILIES = {
    "axk2": _indexed_latent([Layer(1, 160)] * 48),
    "deepseek_v32": _indexed_latent([_LATENT] * 61),
    "deepseek_v4": _deepseek_v4(43, range(3, 43, 2)),
    "dots3_note": _indexed_latent(
        [_LATENT if i in _DOTS3_FULL else Layer(1, 1088, 512) for i in range(46)], _DOTS3_FULL
    ),
    "glm5_next": _every_fourth(45, Layer(1, 512), True, (128, 16), (64, 128, 128)),
    "glm_moe_dsa": _indexed_latent([_LATENT] * 78),
    "hy_v4": _indexed_latent([_LATENT] * 34, [0, *range(1, 34, 4)]),
    "kolibri1_1": Family(_KOLIBRI, False, _compressor("means", [4, 14, 19, 29], 128, 16)),
    "minimax_m3_vl": Family([Layer(4, 128)] * 60, False, {"index": FurtherPool(range(60), 128)}),
    "mistral_large4": _indexed_latent([_LATENT, _LATENT, _LATENT, Layer(1, 512)] * 18),
    "qwen4": _every_fourth(40, Layer(2, 256), False, (256, 4), (32, 128, 128)),
}


def _read_a_prompt(
    cache: jaxops.PagedKVCache, write: Callable[[jaxops.PagedKVCache, Array], jaxops.PagedKVCache]
) -> jaxops.PagedKVCache:
    """Fills the sequence, 512 tokens at a time."""
    return lax.fori_loop(0, cache.max_len // 512, lambda step, x: write(x.extend(512)[0], step), cache)


def memory() -> Case:
    tokens = K * K

    def held(family: Family) -> Contender:
        # A cache with the same tables and tiny rows shows that so many tokens are admitted.
        length = jax.jit(
            lambda: _read_a_prompt(family.cache(tokens, lambda size: min(size, 1)), lambda x, _: x).lengths
        )()
        if length.item() < tokens:
            raise ValueError(f"the cache ran out of pages at {length.item()} tokens")
        nbytes = jax.eval_shape(lambda: family.cache(tokens)).nbytes
        return Contender(
            None, note=f"{nbytes / MIB:.0f} MiB, {nbytes / family.least_bytes(tokens):.3f} x the least"
        )

    contenders = {f"jaxops {name}": functools.partial(held, family) for name, family in FAMILIES.items()}
    return Case("one sequence of 1M tokens, in steps of 512", contenders)


def _v4_step(
    cache: jaxops.PagedKVCache, q: Array, index_q: Array, weights: Array, inputs: Array
) -> tuple[jaxops.PagedKVCache, Array]:
    """One token, which completes an entry in both layers. A mean stands in for each compressor's gate."""
    cache, _ = cache.extend(1)
    for name, layer, size, groups in (("heavy", 0, 128, 1), ("sparse", 1, 4, 2), ("index", 1, 4, 2)):
        dim, width = (cache.pools[x].shape[-1] for x in (name, f"{name} input"))
        cache = cache.write_pool(f"{name} input", layer, inputs[..., :width])
        sequences, entries = cache.new_entries(name, 1)
        positions = entries[:, None] * size + jnp.arange((1 - groups) * size, size)[None]
        rows = cache.read_pool(f"{name} input", layer, sequences[:, None], positions)
        cache = cache.write_pool(name, layer, rows.astype(F32).mean(1)[..., :dim])
    _, indices = cache.select("index", 1, index_q, weights, top_k=512, sorted=False)
    outs = []
    for layer, (name, listed) in enumerate((("heavy", None), ("sparse", indices))):
        cache = cache.write(layer, inputs[..., :512])
        near = cache.attend(layer, q, return_lse=True)
        outs.append(
            jaxops.merge_attention(near, cache.attend(layer, q, pool=name, indices=listed, return_lse=True))[
                0
            ]
        )
    return cache, jnp.stack(outs)


def _dense_step(cache: jaxops.PagedKVCache, q: Array, *others: Array) -> tuple[jaxops.PagedKVCache, Array]:
    cache, outs = cache.extend(1)[0], []
    for layer in range(2):
        cache = cache.write(layer, others[-1][..., :512])
        outs.append(cache.attend(layer, q))
    return cache, jnp.stack(outs)


def v4_decode() -> Case:
    tokens = 128 * K
    shapes = ((1, 64, 512), (1, 64, 128), (1, 64), (1, 1, 2048))
    operands = [normal(BF16, *shape).on_device(seed) for seed, shape in enumerate(shapes)]

    def write(cache: jaxops.PagedKVCache, step: Array) -> jaxops.PagedKVCache:
        rows = jax.random.normal(jax.random.key(step), (512, 1, 512), BF16)
        cache = cache.write(0, rows).write(1, rows)
        if cache.pools:
            cache = cache.write_pool("heavy", 0, rows).write_pool("sparse", 1, rows)
            cache = cache.write_pool("index", 1, rows[..., :128])
        return cache

    def job(family: Family, step: Callable[..., tuple[jaxops.PagedKVCache, Array]]) -> Job:
        def take_back(state: tuple[jaxops.PagedKVCache, Array], *operands: Array) -> object:
            cache, out = step(state[0], *operands)
            return cache.rewind(jnp.int32(jnp.isfinite(out).all())), out  # So that the length stays.

        cache = jax.jit(lambda: _read_a_prompt(family.cache(tokens), write).rewind(1))()
        return Job(
            take_back, ((cache, jnp.zeros((2, *shapes[0]), BF16)), *operands), lambda x: x[1], donate=True
        )

    sparse, dense = (
        job(_deepseek_v4(2, [1]), _v4_step),
        job(Family([Layer(1, 512)] * 2, True, {}), _dense_step),
    )
    contenders: dict[str, Callable[[], Contender]] = {
        "jaxops V4": sparse,
        "jaxops dense latent": dense.for_comparison,
    }
    sizes = "1 x 1 query of 64 heads, 128K tokens, a heavily compressed layer and a sparse one, bfloat16"
    return Case(sizes, contenders, sparse.expected, tolerance=2e-2)
