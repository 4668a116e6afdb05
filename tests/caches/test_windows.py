"""Window layers. `test_allocator.py` tries them in random orders of calls, and out of either pool."""

import functools
import re
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.support import oracle
from tests.support.marks import in_the_rest, unusual, unusual_case
from tests.support.oracle import F32, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = {"sequences": 2, "max_len": 64, "kv_heads": 1, "head_dim": 8, "page_size": 4, "dtype": F32}


def create(windows, pages=32, **sizes):
    return jaxops.PagedKVCache.create(layers=len(windows), pages=pages, windows=windows, **SIZES | sizes)


def step(cache, counts, q, k, v):
    def layer(cache, index):
        cache = cache.write(index, k[index], v[index])
        return cache, cache.attend(index, q)

    cache, admitted = cache.extend(counts)
    cache, out = jax.lax.scan(layer, cache, jnp.arange(len(k)))
    return cache, admitted, out


@pytest.mark.parametrize(
    ("windows", "pages"), [((6, None, 3), 32), unusual_case((6, 1), 1)], ids=["mixed", "no-full-layer"]
)
def test_packed_steps_in_a_small_pool_equal_attention_over_each_window(windows, pages):
    scales = 2.0 ** np.arange(len(windows))[:, None]
    cache = create(windows, pages, window_pages=7, k_scale=scales, v_scale=1 / scales)
    q, (k, v) = normal(0, (2, 40, 2, 8)), normal(1, (2, len(windows), 2, 40, 1, 8))
    donated, lengths = jax.jit(step, donate_argnums=0), [0, 0]
    for counts in [(7, 1), (1, 7), (4, 4), (0, 8), (8, 0), (5, 3), (3, 5)]:
        sequence = np.repeat([0, 1], counts)
        position = np.concatenate([n + np.arange(count) for n, count in zip(lengths, counts, strict=True)])
        rows = (q[sequence, position], k[:, sequence, position], v[:, sequence, position])
        cache, admitted, out = donated(cache, np.int32(counts), *rows)
        assert admitted.all() and (cache.rewindable >= np.int32(counts)).all()
        lengths = cache.lengths.tolist()
        for layer, window in enumerate(windows):
            for got, b, p in zip(np.asarray(out[layer]), sequence, position, strict=True):
                seen = (layer, b, slice(max(p + 1 - (window or 64), 0), p + 1))
                np.testing.assert_allclose(got, oracle.attend(q[b, p], k[seen], v[seen])[0], atol=2e-2)
    assert lengths == [28, 28] and cache.window_pages_used == 5 and cache.window_pages_free == 2
    # A layer that is known takes its one route, and a narrower window of the caller's holds too.
    np.testing.assert_allclose(cache.attend(0, rows[0], window=1)[:, 0], rows[2][0, :, 0], atol=2e-2)


@functools.cache
def slid():
    """The first sequence has 21 tokens, and holds them from 12."""
    return create((6, None), prefixes=1).extend([20, 3])[0].extend([1, 1])[0]


def test_a_rewind_past_the_window_raises_or_fails_and_is_reported():
    assert slid().rewindable.tolist() == [4, 4]
    with pytest.raises(ValueError, match=r"counts is above rewindable.*rewindable is \[4, 4\]"):
        slid().rewind([5, 0])
    error, cache = jax.jit(checkify.checkify(type(slid()).rewind))(slid(), np.int32([5, 0]))
    assert cache.failed.tolist() == [True, False] and cache.lengths.tolist() == [0, 4]
    assert "counts is above rewindable" in error.get()


def test_a_step_that_the_window_pool_can_never_hold_raises_and_under_jit_is_refused():
    cache = create((128, None), 32, sequences=1, max_len=2048, page_size=64)
    with pytest.raises(ValueError, match=r"window_pages, which is 11.*the most that one needs is 16"):
        cache.extend(1000)
    assert cache.extend(704)[1].all() and not cache.extend(2049)[1].any()
    refused, admitted = jax.jit(lambda cache: cache.extend(1000))(cache)
    assert not admitted.any() and not refused.failed.any()


@in_the_rest
@pytest.mark.parametrize("windows", [(4, None), (None, None)], ids=["window", "full"])
def test_admission_to_a_short_pool_is_linear_in_the_sequences(windows):
    def seconds(sequences):
        cache = create(windows, 6 * sequences, window_pages=4 * sequences, sequences=sequences, head_dim=1)
        extend = jax.jit(lambda cache, counts: cache.extend(counts))
        cache, _ = extend(cache, np.full(sequences, 12, np.int32))
        counts = np.where(np.arange(sequences) % 8, 20, 0).astype(np.int32)  # The idle have stale pages.
        assert 0.2 < extend(cache, counts)[1].mean() < 0.8
        return min(
            timeit.repeat(lambda: extend(cache, counts)[1].tolist(), number=1, timer=time.process_time)
        )

    assert seconds(32768) < 3 * 64 * seconds(512)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jaxops.PagedKVCache.create(layers=3, pages=1, windows=[4], **SIZES), "each of the 3 layers"),
        (lambda: create((4, 0)), r"windows\[1\] is 0"),
        (lambda: create((4, None), window_pages=0), "window_pages is 0"),
        (lambda: slid().read(2), "layer is 2"),
        (lambda: create((4,)).free_prefix(0), "create it with prefixes="),
        (lambda: slid().save_prefix(1, 0), r"prefix is outside \[0, 1\)"),
        (lambda: slid().save_prefix(0, 0).load_prefix(1, 0, 22), "length is outside.*that is 21"),
        (lambda: slid().save_prefix(0, 0).load_prefix(1, 0, 16), "whole window.*that is 17"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()


def test_five_window_layers_to_each_full_one_take_little_more_than_their_tokens():
    sizes = {"sequences": 4, "max_len": 131072, "kv_heads": 8, "head_dim": 128, "page_size": 64}
    cache = jax.eval_shape(lambda: create([1024] * 5 + [None], 4 * 2048, **sizes))
    assert cache.nbytes < 1.03 * 4 * (131072 + 5 * 1024) * 2 * 8 * 128 * 4


def test_a_step_with_traced_layers_passes_over_no_pool_table_or_ledger():
    if jax.default_backend() != "cpu":
        pytest.skip("this reads the CPU compiler's text")
    cache = jax.eval_shape(lambda: create((4, None), 50_021, window_pages=60_013, max_len=4 * 70_001))
    rows = np.ones((2, 2, 1, 1, 8), F32)
    text = jax.jit(step, donate_argnums=0).lower(cache, 1, rows[0], rows, rows).compile().as_text()
    makers = set(re.findall(r"= \w+\[[\d,]*(?:50021|60013|70001)[\d,]*\]\S* ([\w-]+)\(", text))
    assert "scatter" in makers
    assert makers <= {
        "parameter",
        "get-tuple-element",
        "fusion",
        "scatter",
        "dynamic-update-slice",
        "bitcast",
    }


@unusual
@pytest.mark.has_cpu_kernel
def test_a_page_that_was_given_back_hides_its_next_holders_tokens(implementation):
    cache = create((20, None), 6, window_pages=4, page_size=16, head_dim=64)
    q, kv = normal(0, (2, 1, 2, 64)), normal(1, (2, 2, 41, 1, 64))
    kv[:, 1] = np.nan
    with jaxops.use_implementation("xla"):
        cache, _ = cache.append(kv, kv, [40, 0])
    cache, admitted, out = jax.jit(step)(cache, np.int32([1, 1]), q, kv[:, :, 40:], kv[:, :, 40:])
    assert admitted.all() and cache.window_pages_used == 3
    for layer, first in enumerate([21, 0]):
        seen = kv[layer, 0, first:]
        np.testing.assert_allclose(out[layer, 0, 0], oracle.attend(q[0, 0], seen, seen)[0], atol=2e-2)
