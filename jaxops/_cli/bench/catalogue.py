"""Every case, by name, at the sizes that suit each kind of device. Nothing here starts a back end."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp

from jaxops._cli.bench import caches, ceilings, generation, indexer, sparse, streams
from jaxops._cli.bench.attention import attention
from jaxops._cli.bench.case import Case

CEILINGS = ("ceiling/copy", "ceiling/matmul")
# These need the model, so they run only when a filter asks for them.
ON_REQUEST = ("generate/1-prompt", "generate/4-prompts")
K = 1024


def cases(platform: str) -> dict[str, Callable[[], Case]]:
    found: dict[str, Callable[[], Case]] = _cpu() if platform == "cpu" else _accelerator(platform)
    found |= indexer.cases(platform) | sparse.cases(platform) | streams.cases(platform)
    return found | dict(zip(ON_REQUEST, (partial(generation.generate, n) for n in (1, 4)), strict=True))


def _accelerator(platform: str) -> dict[str, Callable[[], Case]]:
    # The references hold every logit, and a TPU has as little as 16 GiB for them.
    batch, prefill = (64, 8 * K) if platform == "gpu" else (32, 4 * K)
    return {
        "ceiling/copy": partial(ceilings.copy, 1024),
        "ceiling/matmul": partial(ceilings.matmul, 8 * K, jnp.bfloat16),
        "attention/decode": partial(attention, batch, 1, 8 * K),
        "attention/decode-one-long": partial(attention, 1, 1, 128 * K),
        "attention/decode-fp8": partial(attention, batch, 1, 8 * K, fp8=True),
        "attention/decode-short": partial(attention, batch, 1, 512, 8 * K),
        "attention/prefill": partial(attention, 1, prefill, prefill),
        "attention/prefill-chunk": partial(attention, 1, 512, 32 * K),
        "load/tokens-first": partial(caches.load, batch, 8 * K),
        "load/transposed": partial(caches.load, batch, 8 * K, "BGDS"),
        "store/decode": partial(caches.store, batch, 1, 8 * K),
        "store/prefill": partial(caches.store, 16, 4 * K, 8 * K),
        "update/32K": partial(caches.update, 8, 32 * K),
        "shift/32K": partial(caches.shift, 8, 32 * K),
    }


def _cpu() -> dict[str, Callable[[], Case]]:
    found: dict[str, Callable[[], Case]] = {
        "ceiling/copy": partial(ceilings.copy, 256),
        "ceiling/matmul": partial(ceilings.matmul, 2 * K, jnp.float32),
        "attention/decode-short": partial(attention, 4, 1, 512, 16 * K),
        "attention/decode-full": partial(attention, 4, 1, 16 * K),
        "attention/decode-short-float32": partial(attention, 4, 1, 512, 16 * K, jnp.float32),
        "attention/decode-full-float32": partial(attention, 4, 1, 16 * K, dtype=jnp.float32),
        "attention/prefill-float32": partial(attention, 1, K, K, dtype=jnp.float32),
        "load/tokens-first": partial(caches.load, 4, 8 * K),
        "shift/8K": partial(caches.shift, 4, 8 * K),
    }
    for size in (1, 32):
        found[f"store/{size}K"] = partial(caches.store, 4, 1, size * K)
        found[f"update/{size}K"] = partial(caches.update, 4, size * K)
        found[f"write/paged-fp8-{size}K"] = partial(caches.tree_write, True, size * K)
        found[f"write/contiguous-fp8-{size}K"] = partial(caches.tree_write, False, size * K)
    return found
