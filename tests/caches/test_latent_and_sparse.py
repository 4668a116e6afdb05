"""Latent caches, values of their own size, and the sparse path over a scaled pool."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import oracle
from tests.support.devices import V5E, laid_out_for, on
from tests.support.marks import needs_the_kernels, unusual_case
from tests.support.oracle import F32, FP8, f64, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = {"layers": 2, "sequences": 2, "max_len": 16, "kv_heads": 1, "head_dim": 12, "dtype": F32}
PAGED = functools.partial(jaxops.PagedKVCache.create, pages=8, page_size=4, **SIZES)
CONTIGUOUS = functools.partial(jaxops.KVCache.create, **SIZES)


@pytest.mark.parametrize(
    ("create", "latent"),
    [(PAGED, False), (CONTIGUOUS, True), unusual_case(PAGED, True), unusual_case(CONTIGUOUS, False)],
    ids=["paged-unequal", "contiguous-latent", "paged-latent", "contiguous-unequal"],
)
def test_values_of_their_own_size_are_attended_densely_and_by_index(create, latent):
    q, k = normal(0, (2, 6, 3, 12)), normal(1, (2, 2, 6, 1, 12))
    v = k[..., :8] if latent else normal(2, (2, 2, 6, 1, 8))

    @jax.jit
    def run(cache):
        cache, _ = cache.append(k, None if latent else v, np.int32([2, 6]))
        packed = np.concatenate([q[0, :2], q[1]])
        return cache.read(1)[1], cache.attend(1, q), cache.attend(1, packed, indices=np.int32([[0, 1]] * 8))

    values, dense, sparse = run(create(v_head_dim=8, latent=latent, k_scale=2.0))
    np.testing.assert_array_equal(values[1, :6], v[1, 1])
    np.testing.assert_allclose(dense[1, 5], oracle.attend(q[1, 5], k[1, 1], v[1, 1])[0], atol=2e-2)
    np.testing.assert_allclose(sparse[7], oracle.attend(q[1, 5], k[1, 1, :2], v[1, 1, :2])[0], atol=2e-2)


@pytest.mark.parametrize("create", [functools.partial(PAGED, pages=64, page_size=64), CONTIGUOUS])
def test_a_latent_token_costs_its_own_numbers(create):
    if jax.default_backend() == "tpu":
        pytest.skip("a TPU pads rows to whole lanes")
    cache = jax.eval_shape(lambda: create(max_len=2048, head_dim=576, v_head_dim=512, latent=True))
    assert 0 < cache.nbytes - 2 * 4096 * 576 * 4 < 1024


@pytest.mark.parametrize("packed", [True, unusual_case(False)], ids=["packed", "padded"])
def test_select_applies_each_tokens_scale_and_the_layers_window(packed):
    counts = np.int32([3, 9])
    q, weights = normal(0, (2, 9, 2, 8)), np.abs(normal(1, (2, 9, 2)))
    # Each key is exact in fp8 once it is scaled, and their sizes are far outside fp8's range.
    keys = f64(normal(2, (2, 9, 1, 8), FP8))
    keys[..., 0] = 448
    keys *= 2.0 ** np.random.default_rng(3).integers(-30, 30, (2, 9, 1, 1))
    q[..., 0] = 1

    def rows(x):
        return np.concatenate([x[0, :3], x[1]]) if packed else x

    @jax.jit
    def run(cache):
        def layer(cache, index):
            cache = cache.write_pool("index", index, rows(F32(keys)))
            return cache, cache.select("index", index, rows(q), rows(weights), top_k=4)

        return jax.lax.scan(layer, cache.extend(counts)[0], jnp.arange(2))[1]

    cache = PAGED(windows=[None, 3]).with_pool("index", heads=1, head_dim=8, scaled=True)
    assert cache.pools["index"].dtype == FP8
    scores, indices = run(cache)
    every_score = np.einsum("bth,bths->bts", weights, np.einsum("bthd,bsd->bths", q, keys[:, :, 0]).clip(0))
    behind = np.arange(9)[:, None] - np.arange(9)
    for layer, window in enumerate([9, 3]):
        is_seen = (behind >= 0) & (behind < window) & (np.arange(9)[:, None] < counts[:, None, None])
        masked = rows(np.where(is_seen, every_score, -np.inf))
        want = -np.sort(-masked)[..., :4]
        np.testing.assert_allclose(scores[layer], want, rtol=2e-2)
        picked = np.where(indices[layer] >= 0, np.take_along_axis(masked, indices[layer], -1), -np.inf)
        np.testing.assert_allclose(picked, want, rtol=2e-2)


@pytest.mark.parametrize("packed", [False, unusual_case(True)], ids=["padded", "packed"])
def test_listed_keys_take_a_soft_cap_and_the_narrower_of_the_layers_window_and_the_callers(packed):
    counts, windows, cap = [3, 7], [None, 3], 0.5
    q, kv = 3 * normal(0, (2, 7, 2, 12)), normal(1, (2, 2, 7, 1, 12))
    is_real = np.arange(7) < np.c_[counts]
    rows = q[is_real] if packed else q
    even_keys = np.broadcast_to(np.arange(0, 8, 2), (*rows.shape[:-2], 4))

    @jax.jit
    def run(cache):
        cache, _ = cache.append(kv, kv, np.int32(counts), pools={"index": kv})

        def look(layer):
            out = cache.attend(layer, rows, indices=even_keys, soft_cap=cap, window=5)
            options = {"top_k": 7, "sorted": False, "window": 5, "key_range": (1, 16)}
            return out, cache.select("index", layer, rows, rows[..., 0], **options)[1]

        return jax.lax.map(look, jnp.arange(2))

    out, selected = jax.device_get(run(PAGED(windows=windows).with_pool("index", heads=1, head_dim=12)))
    if not packed:
        assert not out[:, ~is_real].any() and (selected[:, ~is_real] == -1).all()
        out, selected = out[:, is_real], selected[:, is_real]
    for layer, window in enumerate(windows):
        for row, (b, p) in enumerate(np.argwhere(is_real)):
            seen = range(max(p + 1 - (window or 5), 0), p + 1)
            keys = f64(kv[layer, b, [s for s in seen if s % 2 == 0], 0])
            weights = np.exp(cap * np.tanh(q[b, p] @ keys.T / np.sqrt(12) / cap))
            np.testing.assert_allclose(out[layer, row], weights @ keys / weights.sum(1)[:, None], atol=2e-2)
            assert [s for s in selected[layer, row] if s >= 0] == [s for s in seen if s >= 1]


@needs_the_kernels
def test_padded_lists_with_no_mask_keep_the_tpus_kernel():
    def attend(cache, q, indices):
        return cache.attend(0, q, indices=indices)

    sizes = {"page_size": 64, "head_dim": 128, "dtype": jnp.bfloat16}
    with laid_out_for("tpu"):
        cache = jax.eval_shape(lambda: PAGED(**sizes))
    q, indices = np.zeros((2, 4, 16, 128), jnp.bfloat16), np.zeros((2, 4, 128), np.int32)
    with on(V5E):
        (choice,) = jaxops.explain(attend, cache, q, indices)
    assert choice.implementation == "tpu"


@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize("implementation", [pytest.param("cpu", marks=pytest.mark.cpu), unusual_case("xla")])
def test_scales_add_no_scratch_that_grows_with_max_len(implementation):
    def scratch(max_len):
        sizes = {"sequences": 32, "max_len": max_len, "page_size": 64}
        cache = jax.eval_shape(lambda: PAGED(**sizes).with_pool("index", heads=1, head_dim=8, scaled=True))
        q = np.ones((32, 1, 2, 8), F32)
        select = jax.jit(lambda x: x.select("index", 1, q, q[..., 0], top_k=4, implementation=implementation))
        return select.lower(cache).compile().memory_analysis().temp_size_in_bytes

    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator scores many sequences at once")
    # `xla` holds the scores of one sequence at a time. The scales of all would be 32 times as many.
    one_row = 4 * (163840 - 16384)
    assert scratch(163840) - scratch(16384) <= (2 * one_row if implementation == "xla" else 0)


ROWS = np.zeros((2, 1, 1, 12), F32)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: PAGED(latent=True, v_head_dim=13), "v_head_dim is 13.*head_dim is 12"),
        (lambda: PAGED(latent=True, v_scale=2), "v_scale was given"),
        (lambda: PAGED(latent=True).write(0, ROWS, ROWS), "v was given, but the cache is latent"),
        (lambda: PAGED().write(0, ROWS), "v is missing"),
        (lambda: PAGED().with_pool("index", heads=1, head_dim=8, dtype=F32, scaled=True), "pool is fp8"),
        (lambda: PAGED().select("index", 0, ROWS, ROWS[..., 0]), "name is 'index'"),
        (lambda: PAGED().write_pool(None, 0, ROWS), "name is None; expected a pool's name"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()
