"""DeepSeek-V4's whole attention layers, compressors included, decode from one cache as in transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import deepseek_v4 as v4
from tests.support.deepseek_v4 import FILE, SIZES, TOLERANCE, under
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_the_rest

KINDS = ("swa", "hca", "csa")
# Each compressor's layer, the prefix of its parameters, and the size of its entries.
COMPRESSORS = {
    "hca": (1, "compressor.", "D"),
    "csa": (2, "compressor.", "D"),
    "index": (2, "compressor.indexer.", "Di"),
}


def empty_cache():
    sizes = dict(pages=8, page_size=16, sequences=2, max_len=SIZES["T"], dtype=jnp.float32)
    cache = jaxops.PagedKVCache.create(
        layers=3, kv_heads=1, head_dim=SIZES["D"], latent=True, windows=[SIZES["W"]] * 3, **sizes
    )
    for name, (layer, _, dim) in COMPRESSORS.items():
        size, groups = SIZES[KINDS[layer]], 2 if KINDS[layer] == "csa" else 1
        common = dict(dtype=jnp.float32, layers=[layer])
        cache = cache.with_pool(name, heads=1, head_dim=SIZES[dim], compression=size, **common)
        cache = cache.with_pool(
            f"{name} input", heads=2, head_dim=groups * SIZES[dim], window=groups * size, **common
        )
    return cache


def compress(cache, name, parameters, x):
    layer, prefix, _ = COMPRESSORS[name]
    parameters, size = under(prefix, parameters), SIZES[KINDS[layer]]
    cache = cache.write_pool(f"{name} input", layer, v4.compressor_input(parameters, x))
    sequences, entries = cache.new_entries(name, 2)
    positions = entries[:, None] * size + jnp.arange(-size, size)
    previous, own = jnp.split(cache.read_pool(f"{name} input", layer, sequences[:, None], positions), 2, 1)
    return cache.write_pool(name, layer, v4.compress(parameters, KINDS[layer], own, previous, entries))


@jax.numpy_rank_promotion("allow")
def decode(cache, counts):
    cache, _ = cache.extend(counts)
    positions, results = cache.positions((2, 1)), []
    for layer, kind in enumerate(KINDS):
        parameters = under(f"{kind}/param.")
        x = jnp.take_along_axis(FILE[f"{kind}/x"], positions[..., None], 1)
        q, tokens, index_q, weights = v4.before_attention(parameters, x, kind, positions)
        cache = cache.write(layer, tokens)
        parts = [cache.attend(layer, q, sinks=parameters["sinks"], return_lse=True)]
        indices = None
        if kind == "csa":
            cache = compress(cache, "index", parameters, x)
            _, indices = cache.select("index", layer, index_q, weights, top_k=SIZES["K"])
        if kind != "swa":
            cache = compress(cache, kind, parameters, x)
            parts.append(cache.attend(layer, q, pool=kind, indices=indices, return_lse=True))
        results.append(v4.after_attention(parameters, jaxops.merge_attention(*parts)[0], kind, positions))
    return cache, jnp.concatenate(results, 1)


@in_the_rest
@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize("implementation", ["xla", "cpu"], indirect=True)
def test_a_token_at_a_time(implementation):
    """The second sequence starts three steps late."""
    step, tokens = np.arange(SIZES["T"] + 3), SIZES["T"]
    counts = np.int32(np.stack([step < tokens, step >= 3], 1))
    cache, results = jax.jit(lambda cache: jax.lax.scan(decode, cache, counts), donate_argnums=0)(
        empty_cache()
    )
    assert cache.lengths.tolist() == [tokens] * 2
    found = np.stack([results[:tokens, 0], results[3:, 1]])
    assert_near(np.moveaxis(found, 2, 0), [FILE[f"{kind}/y"] for kind in KINDS], TOLERANCE)
