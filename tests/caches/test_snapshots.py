"""`snapshot` and `restore`. `test_allocator.py` tries them in random orders of calls, and out of pages."""

import functools
import io
import pathlib
import struct
import zipfile

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.support.devices import laid_out_for
from tests.support.marks import unusual_case
from tests.support.oracle import BF16, F32, FP8, f64

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = {"layers": 2, "sequences": 2, "max_len": 40, "kv_heads": 2, "head_dim": 4}


def through_savez(snapshot, path):
    np.savez(path / "saved.npz", **snapshot)
    with np.load(path / "saved.npz") as file:
        return dict(file)


def through_safetensors(snapshot, path):
    safetensors = pytest.importorskip("safetensors.numpy")
    safetensors.save_file(snapshot, path / "saved.safetensors")
    return safetensors.load_file(path / "saved.safetensors")


@pytest.mark.parametrize(("dtype", "saved"), [(BF16, through_safetensors), unusual_case(FP8, through_savez)])
def test_the_bits_survive_files_layouts_and_both_kinds_of_cache(dtype, saved, tmp_path):
    sizes = SIZES | {"head_dim": 32, "v_head_dim": 8, "dtype": dtype}
    # Every exponent that is finite, subnormal numbers included.
    width = 8 * np.dtype(dtype).itemsize
    k = np.random.default_rng(0).integers(0, 2**width, (2, 2, 37, 2, 32), f"uint{width}")
    k = np.where(np.isfinite(k.view(dtype).astype(F32)), k, 1)
    paged = jaxops.PagedKVCache.create(pages=30, page_size=3, **sizes)
    first = jax.jit(lambda cache, k: cache.append(k, k[..., :8])[0])(paged, k.view(dtype)).snapshot(1)
    np.testing.assert_array_equal(first[f"keys.{np.dtype(dtype)}"], k[:, 1])

    with laid_out_for("tpu"):
        folded = jaxops.PagedKVCache.create(pages=2, page_size=32, **sizes)
    snapshot = first
    for cache in (jaxops.KVCache.create(**sizes), folded):
        cache, admitted = cache.restore(0, saved(snapshot, tmp_path))
        assert admitted and cache.lengths.tolist() == [37, 0]
        snapshot = cache.snapshot(0)
        chex.assert_trees_all_equal(snapshot, first, strict=True)
    np.testing.assert_array_equal(np.asarray(cache.read(1)[0][0, :37]).view(k.dtype), k[1, 1])


def create(**changes):
    sizes = SIZES | {"pages": 8, "page_size": 2, "windows": (4, None), "k_scale": 0.5} | changes
    return jaxops.PagedKVCache.create(**sizes).with_pool("index", heads=1, head_dim=2, scaled=True)


@functools.cache
def format_1():
    """Token `t` of 7 has the key `10 * layer + t`, the value `-t` and the index key `[448, t] * 2**t`."""
    with np.load(pathlib.Path(__file__).with_name("snapshot_format_1.npz")) as file:
        return dict(file)


def test_a_file_of_format_1_opens_and_is_written_the_same():
    cache, admitted = create().restore(1, format_1())
    assert admitted and cache.lengths.tolist() == [0, 7] and cache.rewindable.tolist() == [0, 1]
    assert (cache.pages_used, cache.window_pages_used) == (4, 3)
    t = np.arange(7)
    for layer, is_held in enumerate([t >= 3, True]):
        k, v = (f64(x)[1, :7, 1, 3] for x in cache.read(layer))
        np.testing.assert_array_equal([k, v], [(10 * layer + t) * is_held, -t * is_held])
    pools = (cache.pools["index"], cache.pool_scales["index"])
    index, scale = (f64(jaxops.paged_cache_load(x, cache.page_table, cache.lengths, layer=0)) for x in pools)
    np.testing.assert_array_equal((index * scale)[1, :7, 0, 1], t * 2**t)
    chex.assert_trees_all_equal(cache.snapshot(1), format_1(), strict=True)


def without(name):
    return {key: x for key, x in format_1().items() if key != name}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": 3, "windows": (4, None, 4)}, "layers is 2, but 3"),
        ({"kv_heads": 1}, "kv_heads is 2, but 1"),
        ({"v_head_dim": 2}, "head_dim of values is 4, but 2"),
        ({"dtype": jnp.float16}, "dtype of keys is bfloat16, but float16"),
        ({"windows": (None, 4)}, "its windows differs"),
        ({"latent": True}, "its latent differs"),
        ({"k_scale": 1}, "its k_scale differs"),
    ],
)
def test_another_models_snapshot_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=f"another model.*{message}"):
        create(**changes).restore(0, format_1())


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (lambda: {"format": np.int32(2)}, "format is not 1.*format is 2"),
        (lambda: without("format"), "no entry 'format'"),
        (lambda: without("pool_scales.index.float32"), "no entry for pool_scales.index"),
        (lambda: format_1() | {"pools.other.float32": 0}, "no pool for.*pools.other"),
        (lambda: format_1() | {"length": np.int32(8)}, "fewer rows of keys"),
        (lambda: format_1() | {"length": np.int32(6)}, "keys has more tokens than fit its length"),
        (lambda: format_1() | {"length": np.int32(3)}, "does not fit its length"),
        (lambda: format_1() | {"window_start": np.int32(4)}, "more tokens than fit.*window_start is 4"),
        (lambda: format_1() | {"window_start": np.int32(2)}, "fewer rows of window_keys.*window_start is 2"),
        (lambda: format_1() | {"window_start": np.int32(5)}, "window_start does not fit"),
        (lambda: format_1() | {"length": np.int32(-1)}, "length is negative"),
        (lambda: format_1() | {"keys.bfloat16": np.zeros((1, 7, 2, 4))}, "'keys.bfloat16' is float64"),
        (lambda: [], "snapshot is a list"),
    ],
)
def test_a_damaged_snapshot_is_refused_by_name(damaged, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create().restore(0, damaged())


@pytest.mark.parametrize(
    ("save", "offset"),
    [(np.savez, 5000), (np.savez, 8), (np.savez, 10), (np.savez_compressed, 40)],
    ids=["token", "header-length", "header", "compressed"],
)
def test_a_flipped_bit_in_a_file_is_refused_by_name(save, offset):
    keys = np.zeros((1, 2048, 2, 4), np.uint16)  # So long that the entry is not read in one piece.
    file = io.BytesIO()
    save(file, **format_1() | {"keys.bfloat16": keys})
    data = bytearray(file.getvalue())
    start = zipfile.ZipFile(file).getinfo("keys.bfloat16.npy").header_offset
    data[start + 30 + sum(struct.unpack_from("<HH", data, start + 26)) + offset] ^= 2
    with pytest.raises(ValueError, match=r"damaged: its entry 'keys\.bfloat16'"):
        create().restore(0, np.load(io.BytesIO(data)))


def test_a_snapshot_that_cannot_be_taken_says_why():
    cache = create().restore(1, format_1())[0]
    with pytest.raises(ValueError, match="longer than max_len, which is 6"):
        cache.snapshot(1, max_len=6)
    with pytest.raises(ValueError, match=r"sequence is outside \[0, 2\)"):
        cache.snapshot(2)
    with pytest.raises(ValueError, match="max_len is needed under jit"):
        jax.jit(lambda cache: cache.snapshot(1))(cache)


def test_under_jit_a_restore_is_in_place_and_a_refused_one_changes_nothing():
    def move(cache, source, changes):
        return cache.restore(0, cache.snapshot(source, max_len=9) | changes)

    cache = create(pages=5000, window_pages=5000).restore(1, format_1())[0]
    good = {"format": np.int32(1), "length": np.int32(7), "k_scale": np.full((2, 2), 0.5, F32)}
    compiled = jax.jit(checkify.checkify(move), donate_argnums=0).lower(cache, 1, good).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.keys.nbytes // 2
    before = jax.tree.map(np.array, cache)
    for name, value in [
        ("format", np.int32(2)),
        ("length", np.int32(10)),
        ("length", np.int32(6)),
        ("k_scale", 2 * good["k_scale"]),
    ]:
        error, (cache, admitted) = compiled(cache, 1, good | {name: value})
        assert not admitted and name in error.get()
        chex.assert_trees_all_equal(cache, before)
    error, (cache, admitted) = compiled(cache, 1, good)
    assert admitted and error.get() is None
    chex.assert_trees_all_equal(cache.snapshot(0), format_1())
