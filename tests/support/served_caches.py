"""A small cache of each kind, and a few steps of serving that use most of its methods."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.oracle import normal

SIZES = {"layers": 2, "sequences": 2, "max_len": 32, "kv_heads": 2, "head_dim": 8, "dtype": jnp.float32}
CREATE = {
    "paged": lambda: jaxops.PagedKVCache.create(pages=64, page_size=4, **SIZES, v_scale=[1, 2]),
    "contiguous": lambda: jaxops.KVCache.create(**SIZES, v_scale=[1, 2]),
}
trees = pytest.mark.parametrize("tree", CREATE)


def inputs(seed):
    return normal(seed, (2, 3, 4, 8)), normal(seed + 9, (2, 2, 3, 2, 8)), np.int32([[3, 2], [0, 3]][seed])


def serve(cache, q, kv, counts, fork=True):
    """A prompt, a fork whose page is then copied, a step of one token, and a rewind."""
    cache, _ = cache.append(kv, kv, counts)
    cache, _ = (cache.fork(0, 1) if fork else cache).extend(1)
    cache = cache.write(1, kv[0, :, :1], kv[1, :, :1])
    return cache.rewind(counts % 2).free(counts == 0), cache.attend(1, q[:, :1])


@functools.cache
def served(tree, seed=0, fork=True):
    return jax.device_get(jax.jit(functools.partial(serve, fork=fork))(CREATE[tree](), *inputs(seed)))
