"""Caches that were created with a `scale_block`."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.support import oracle
from tests.support.devices import laid_out_for
from tests.support.marks import in_ci, in_the_rest
from tests.support.oracle import BF16, F32, FP8, f64, normal
from tests.support.scaled_rows import E5M2, INT8, LARGEST, from_bytes, uneven

pytestmark = pytest.mark.usefixtures("quick_compiles")

BLOCK, CODED, WIDE = 8, 16, 4
DIM = CODED + WIDE
KINDS = pytest.mark.parametrize("kind", [jaxops.PagedKVCache, jaxops.KVCache])


def create(kind=jaxops.PagedKVCache, **given):
    sizes = dict(layers=2, sequences=2, max_len=24, kv_heads=2, head_dim=DIM)
    sizes |= dict(pages=12, page_size=4) if kind is jaxops.PagedKVCache else {}
    return kind.create(**sizes | dict(dtype=INT8, scale_block=BLOCK, wide_channels=WIDE) | given)


def rows(seed, tokens):
    return uneven(seed, (2, 2, tokens, 2, DIM), BLOCK)


def assert_rounded(got, want, dtype=INT8):
    """Each channel is the nearest that its own block's scale can show, or bfloat16 if it is wide."""
    got, want = f64(got), f64(want)
    blocks = np.abs(want[..., :CODED]).reshape(*want.shape[:-1], -1, BLOCK)
    step = (blocks.max(-1, keepdims=True) / LARGEST[dtype]).repeat(BLOCK, -1).reshape(want[..., :CODED].shape)
    if dtype != INT8:
        numbers = jnp.finfo(dtype)
        step = np.maximum(
            np.abs(want[..., :CODED]) * float(numbers.eps), step * float(numbers.smallest_subnormal)
        )
    assert (np.abs(got - want)[..., :CODED] <= 0.5001 * step).all()
    np.testing.assert_array_equal(got[..., CODED:], f64(want[..., CODED:].astype(BF16)))


def assert_same_snapshots(got, want):
    assert set(got) == set(want)
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], name)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_deepseek_s_latent_takes_656_bytes_a_token(platform):
    latent = dict(kv_heads=1, head_dim=576, v_head_dim=512, latent=True, scale_block=128, wide_channels=64)
    with laid_out_for(platform):
        small, large = (jax.eval_shape(lambda n=n: create(**latent, dtype=FP8, layers=n)) for n in (1, 2))
    assert large.nbytes - small.nbytes == small.keys.nbytes == 12 * 4 * 656


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (jaxops.PagedKVCache, INT8),
        pytest.param(jaxops.KVCache, FP8, marks=in_ci),
        pytest.param(jaxops.KVCache, INT8, marks=in_the_rest),
        pytest.param(jaxops.PagedKVCache, FP8, marks=in_the_rest),
        pytest.param(jaxops.PagedKVCache, E5M2, marks=in_the_rest),
    ],
)
def test_a_step_rounds_each_block_by_itself_and_attends_to_what_it_stored(kind, dtype):
    @jax.jit
    def step(cache, k, v, q):
        cache = cache.extend(6)[0].write(1, k[:, :6], v[:, :6]).extend(1)[0].write(1, k[:, 6:], v[:, 6:])
        return *cache.read(1), cache.attend(1, q)

    k, v, q = rows(0, 7)[0], rows(1, 7)[0], normal(2, (2, 1, 4, DIM))
    k[0, 1] *= 1e30
    v[1, 2] *= 1e-30
    v[1, 3, 0, 5], v[0, 4] = 1e4, 0
    keys, values, out = jax.device_get(step(jax.jit(lambda: create(kind, dtype=dtype))(), k, v, q))
    assert keys.dtype == F32 and not keys[:, 7:].any()
    assert_rounded(keys[:, :7], k, dtype)
    assert_rounded(values[:, :7], v, dtype)
    want = [oracle.attend(q[b, 0], keys[b, :7], values[b, :7])[0] for b in range(2)]
    np.testing.assert_allclose(out[:, 0], want, 1e-4, 1e-4, equal_nan=False)


@in_ci
@pytest.mark.parametrize("dtype", [INT8, pytest.param(FP8, marks=in_the_rest)])
def test_what_is_not_finite_stays_in_its_own_block(dtype):
    @jax.jit
    def step(k, q):
        cache = create(dtype=dtype, layers=1).append(k[None], k[None])[0]
        return cache.read(0)[0][:, :5], cache.attend(0, q, indices=np.tile([0, 2, 4], (2, 5, 1)))

    clean, q = rows(0, 5)[0], normal(1, (2, 5, 2, DIM))
    k = clean.copy()
    k[0, 1, 0, 3], k[0, 3, 1, 9], k[1, 1, 1, 0] = np.nan, np.inf, -np.inf
    (got, out), (want, clean_out) = jax.device_get((step(k, q), step(clean, q)))
    want = want.copy()
    want[0, 1, 0, :8] = want[0, 3, 1, 8:16] = want[1, 1, 1, :8] = np.nan
    np.testing.assert_array_equal(got, want)
    assert np.isfinite(out).all() and (out == clean_out).all()


@in_the_rest
@pytest.mark.parametrize("dtype", [INT8, FP8, E5M2])
def test_the_largest_numbers_stay_finite(dtype):
    k = np.full((2, 2, 1, 2, DIM), jnp.finfo(BF16).max, BF16)
    assert_rounded(create(dtype=dtype).append(k, -k)[0].read(0)[1][:, :1], -k[0], dtype)


@in_the_rest
@KINDS
@pytest.mark.parametrize(("dtype", "platform"), [(INT8, "gpu"), (FP8, "tpu")])
def test_a_snapshot_has_the_documented_bytes_and_restores_them_in_any_cache(kind, dtype, platform):
    k, v = rows(0, 7), rows(1, 7)
    k[0, 1, 2, 0, 0] = np.nan
    cache = create(dtype=dtype).append(k, v)[0]
    saved = cache.snapshot(1)
    assert (saved["format"], saved["scale_block"], saved["wide_channels"]) == (1, BLOCK, WIDE)
    stored = saved[f"values.{np.dtype(dtype).name}"]
    assert stored.shape == (2, 7, 2, CODED + 2 * WIDE + 8)
    assert_rounded(from_bytes(stored, dtype, CODED, WIDE), v[:, 1], dtype)

    file = io.BytesIO()
    np.savez(file, **saved)
    file.seek(0)
    with laid_out_for(platform):
        other, admitted = create(kind, dtype=dtype).restore(0, np.load(file))
    assert admitted
    assert_same_snapshots(other.snapshot(0), saved)
    np.testing.assert_array_equal(other.read(0)[0][0], cache.read(0)[0][1])


@in_the_rest
def test_a_snapshot_with_other_scaling_is_refused():
    plain = dict(dtype=FP8, scale_block=None, wide_channels=0)
    for saved, cache, message in [
        (create(dtype=FP8), create(**plain), "it has a scale_block, but the cache has none"),
        (create(**plain), create(dtype=FP8), "no entry 'scale_block'"),
        (create(scale_block=4), create(), "its scale_block differs"),
        (create(wide_channels=12), create(), "its wide_channels differs"),
        (create(dtype=FP8), create(), "the dtype of keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.restore(0, saved.snapshot(0))


@in_the_rest
@KINDS
@pytest.mark.parametrize("dtype", [INT8, FP8])
def test_forks_and_kept_drafts_keep_their_bits(kind, dtype):
    k, drafts = rows(0, 6), rows(1, 4)
    cache = create(kind, dtype=dtype).append(k, -k, [6, 0])[0].fork(0, 1)
    cache = cache.append(drafts, -drafts)[0].keep([[1, 3], [0, -1]])
    for b, kept in enumerate([[1, 3], [0]]):
        tokens = np.concatenate([k[:, 0], drafts[:, b][:, kept]], 1)[:, None].repeat(2, 1)
        assert_same_snapshots(
            cache.snapshot(b), create(kind, dtype=dtype).append(tokens, -tokens)[0].snapshot(0)
        )
    reserved = cache.free(0).extend([8, 0])[0]
    assert not reserved.read(1)[0][0].any()


@in_the_rest
def test_prefixes_windows_layers_that_differ_and_select():
    cache = create(prefixes=1, windows=[None, 3], head_dim=[DIM, 12], kv_heads=[2, 1])
    k = [rows(0, 7)[0], rows(1, 7)[0, :, :, :1, :12]]
    cache = cache.append(k, k, [7, 0])[0].save_prefix(0, 0)
    want = cache.snapshot(0)
    cache = cache.free(0).load_prefix(1, 0)
    assert_same_snapshots(cache.snapshot(1), want)

    q = normal(2, (2, 1, 2, DIM))
    cache = cache.extend([0, 1])[0].write(0, q, q)
    scores, _ = cache.select(None, 0, q, np.ones((2, 1, 2), F32), top_k=8)
    products = f64(cache.read(0)[0][1, :8, 0]) @ q[1, 0].T
    np.testing.assert_allclose(scores[1, 0], np.sort(products.clip(0).sum(1))[::-1], 1e-4, 1e-4)


@in_the_rest
@KINDS
@pytest.mark.parametrize("axis", [AxisType.Explicit, AxisType.Auto])
def test_with_the_heads_sharded(kind, axis):
    def step(cache, k, q):
        cache = cache.append(k, -k)[0]
        out = cache.attend(1, q), cache.attend(0, q, indices=np.tile([0, 2], (2, 5, 1)))
        return cache.keep([[0, 2], [1, 4]]), out, cache.read(1)

    k, q = rows(0, 5), normal(1, (2, 5, 4, DIM))
    whole, *want = step(create(kind), k, q)
    saved = whole.snapshot(1)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (axis,))):
        cache = create(kind)
        cache = jax.device_put(cache, cache.partition_specs(heads="x"))
        placed = jax.device_put((k, q), (jax.P(None, None, None, "x"), jax.P(None, None, "x")))
        cache, *got = jax.jit(step)(cache, *placed)
        assert cache.keys.data.addressable_shards[0].data.shape[2] == 1
        assert_same_snapshots(cache.restore(0, cache.snapshot(1))[0].snapshot(0), saved)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-5, 1e-5), got, want)


@in_the_rest
@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize("dtype", [INT8, FP8])
def test_a_query_has_the_same_bits_however_its_prompt_was_cut(implementation, dtype):
    k, q = rows(0, 20), normal(1, (2, 20, 4, DIM))
    indices = np.tile([0, 3, 7, 12], (2, 20, 1))

    def last(*cuts):
        cache = create(dtype=dtype)
        for cut in cuts:
            cache = cache.append(k[:, :, cut], -k[:, :, cut])[0]
        both = cache.attend(1, q[:, cut]), cache.attend(1, q[:, cut], indices=indices[:, cut])
        return [np.asarray(x[:, -1]).tobytes() for x in both]

    with jaxops.batch_invariant(), jaxops.use_implementation(implementation):
        assert last(slice(20)) == last(slice(6), slice(6, 19), slice(19, 20))


@in_the_rest
def test_a_donated_step_copies_no_pool_and_can_be_exported():
    def step(cache, k):
        cache = cache.extend(1)[0].write(1, k, k)
        return cache, cache.attend(1, k)

    k = rows(0, 1)[0]
    for dtype in (INT8, FP8):
        large = jax.eval_shape(lambda dtype=dtype: create(dtype=dtype, pages=1 << 16))
        memory = jax.jit(step, donate_argnums=0).lower(large, k).compile().memory_analysis()
        assert memory.temp_size_in_bytes < large.nbytes / 20
    exported = jax.export.deserialize(jax.export.export(jax.jit(step))(create(), k).serialize())
    assert_rounded(exported.call(create(), k)[1], k)


@in_the_rest
def test_there_is_no_derivative_through_the_codes():
    cache = create().extend(1)[0]
    with pytest.raises(TypeError, match="cannot be differentiated through int8"):
        jax.grad(lambda k: cache.write(0, k, k).read(0)[0].sum())(rows(0, 1)[0])


BAD_ARGUMENTS = {
    "dtype is int8, which needs a scale for each token": dict(scale_block=None, wide_channels=0),
    "dtype is bfloat16, but scale_block is for 8 bits": dict(dtype=BF16),
    "scale_block is 0; expected at least 1": dict(scale_block=0),
    "scale_block is 8.0; expected an integer": dict(scale_block=8.0),
    "scale_block is 5, which does not divide head_dim, 20, less 4 wide_channels": dict(scale_block=5),
    "does not divide v_head_dim, 16, less 4": dict(v_head_dim=16),
    "wide_channels is 20, but head_dim is 20": dict(wide_channels=20),
    "wide_channels is -4; expected at least 0": dict(wide_channels=-4),
    "only a cache with a scale_block has those": dict(dtype=FP8, scale_block=None),
    "scale_block was given with k_scale or v_scale": dict(v_scale=2.0),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_named(message):
    for kind in (jaxops.PagedKVCache, jaxops.KVCache):
        with pytest.raises((TypeError, ValueError), match=message):
            create(kind, **BAD_ARGUMENTS[message])
