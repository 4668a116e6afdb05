"""Blocks, a list for each key head and `key_range`, held to the oracle on their keys listed one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._core.pool import as_pool
from tests.support import sparse_oracle as oracle
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_ci, in_the_rest, unusual
from tests.support.meshes import make_mesh, place, sent
from tests.support.oracle import BF16, F32, FP8, f64, normal, paginate
from tests.support.sparse_checks import TOLERANCE, assert_agrees, run
from tests.support.sparse_oracle import listed_singly, operands

pytestmark = pytest.mark.has_portable_kernel


def random_blocks(shape, keys, block_size):
    """With repeats, and with empty entries on both sides of the keys."""
    return np.random.default_rng(3).integers(-1, -(-keys // block_size) + 1, shape)


@pytest.mark.tier("test", gpu="ci", tpu="ci")
@pytest.mark.parametrize(
    ("block_size", "entries", "per_group", "heads", "dims", "dtype", "latent"),
    [
        (64, 3, True, (48, 2), (64, 64), BF16, False),
        pytest.param(4, 37, False, (4, 2), (32, 16), F32, False, marks=unusual),
        pytest.param(1, 70, True, (9, 3), (32, 16), F32, False, marks=in_the_rest),
        pytest.param(16, 9, False, (72, 1), (576, 512), BF16, True, marks=unusual),
        pytest.param(16, 9, True, (4, 2), (96, 40), F32, True, marks=in_the_rest),
        pytest.param(128, 3, True, (32, 2), (192, 128), BF16, False, marks=in_the_rest),
        pytest.param(7, 20, True, (3, 3), (20, 36), F32, False, marks=unusual),
    ],
)
def test_blocks_are_their_keys_listed_singly_whatever_the_others_hold(
    implementation, block_size, entries, per_group, heads, dims, dtype, latent
):
    keys = 203
    q, k, v, _ = operands(2, 3, keys, 1, heads, dims, dtype, latent)
    indices = random_blocks((2, 3, *[heads[1]] * per_group, entries), keys, block_size)
    indices[..., 0] = (keys - 1) // block_size
    indices[0, 0, ..., 1] = 2**31 // block_size - 1
    indices[1, :2, ..., 1] = indices[1, 1, ..., 2] = 64 // block_size  # Neighbours agree, and one repeats it.
    indices[0, :, ..., 2] = 0
    if per_group:
        indices[1, 2, 0] = -1
    start, end = np.array([[5, 150, 9], [0, 64, 0]]), np.array([[131, 100, 131], [2**31 - 1, 197, 203]])
    q[0, 1] = k[0, :5] = k[0, 131:] = np.nan
    if not latent:
        v[0, :5] = v[0, 131:] = np.inf
    assert_agrees(q, k, v, indices, normal(6, heads[0]), block_size=block_size, key_range=(start, end))


@unusual
def test_a_nan_spoils_only_the_queries_that_chose_it_and_the_keys_that_they_chose(implementation):
    q, k, v, _ = operands(1, 4, 256, 1, (2, 1), (64, 64), BF16)
    dout = normal(4, q.shape, BF16)
    v[0, 3] = q[0, 1] = dout[0, 2] = np.nan
    out, _, dq, dk, dv = run(q, k, v, np.arange(4).reshape(1, 4, 1), dout, block_size=64, causal=False)
    assert np.isnan(f64(out)).any((0, 2, 3)).tolist() == [True, True, False, False]
    assert np.isnan(f64(dq)).any((0, 2, 3)).tolist() == [True, True, True, False]
    assert np.isnan(f64(dk)).any((0, 2, 3)).tolist() == [True] * 192 + [False] * 64
    expected = oracle.sparse_attention_grad(q[:, 3:], k, v, np.arange(192, 256)[None, None], dout[:, 3:])
    assert_near([dk[:, 192:], dv[:, 192:]], [x[:, 192:] for x in expected[1:]], TOLERANCE[BF16])


@unusual
@pytest.mark.parametrize("block_size", [8, 64])
def test_the_last_block_ends_with_its_sequence(implementation, block_size):
    q, k, v, _ = operands(2, 2, 21, 1)
    k[1, :8] = v[1, :8] = np.nan
    indices = np.array([[[0], [20 // block_size]], [[-1], [2]]])
    assert_agrees(q, k, v, indices, block_size=block_size, deterministic=False)


@unusual
def test_blocks_in_many_chunks(implementation):
    queries, entries = (9, 2) if implementation in ("gpu", "tpu") else (37, 10)
    q, k, v, _ = operands(2, queries, 128, 1, (32, 1), dtype=BF16)
    indices = random_blocks((2, queries, entries), 128, 64)
    assert_agrees(q, k, v, indices, block_size=64, key_range=(0, np.arange(queries) + 70))


@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize(
    ("block_size", "page_size", "per_group", "packed", "dtype"),
    [
        (16, 32, False, False, BF16),
        pytest.param(64, 16, True, True, BF16, marks=unusual),
        pytest.param(64, 64, True, False, BF16, marks=in_the_rest),
        pytest.param(4, 16, True, False, FP8, marks=unusual),
        pytest.param(7, 8, False, True, F32, marks=unusual),
        pytest.param(1, 8, True, True, F32, marks=unusual),
    ],
)
def test_blocks_from_pages_end_at_the_query(implementation, block_size, page_size, per_group, packed, dtype):
    width, q_dtype = 160 // page_size + 1, F32 if dtype == F32 else BF16
    keys = width * page_size
    q, k, v, _ = operands(2, 2, keys, 1, dims=(64, 64), dtype=dtype)
    q, lengths, q_lengths = q.astype(q_dtype), np.array([keys - 3, 100]), np.array([2, 1])
    table = np.random.default_rng(0).permutation(2 * width).reshape(2, width)
    table[0, 1] = -1
    stored = np.repeat(table >= 0, page_size, 1) & (np.arange(keys) < lengths[:, None])
    places = np.array([[keys - 5, keys - 4], [99, -1]])
    indices = random_blocks((2, 2, *[2] * per_group, 140 // block_size + 2), keys, block_size)
    indices[..., 0] = ((lengths - 1) // block_size).reshape(2, *[1] * (indices.ndim - 2))
    start = np.array([[0, 3], [21, 0]])
    end = places + 1 if block_size > 1 else np.where(places >= 0, keys, 0)
    singly = listed_singly(indices, block_size, (start, end))
    sequence = np.arange(2).reshape(2, *[1] * (indices.ndim - 1))
    singly[~stored[sequence, singly.clip(0, keys - 1)]] = -1
    expected = oracle.sparse_attention(q, k, v, singly)

    def pool(x):
        x[~stored] = np.nan
        pages = as_pool(jnp.asarray(paginate(x, table, 2 * width, page_size).swapaxes(2, 3)))
        platform = implementation if implementation in ("gpu", "tpu") else "cpu"
        return pages.converted(pages.layout.for_platform(platform))

    rows = {"q_lengths": q_lengths}
    if packed:  # The row of padding is then one that no sequence owns.
        rows = {"q_offsets": [0, 2, 3]}
        q, indices, start, *expected = (x.reshape(4, *x.shape[2:]) for x in (q, indices, start, *expected))
    options = {"block_size": block_size, "key_range": (start, keys), "layer": 1, "return_lse": True, **rows}
    arguments = (q, pool(k), pool(v), table, lengths, indices)
    if implementation == "cpu" and per_group:
        with pytest.raises(jaxops.UnsupportedError, match="one list of indices for all key heads"):
            jaxops.paged_sparse_attention(*arguments, **options)
        return
    out, lse = jaxops.paged_sparse_attention(*arguments, **options)
    assert_near([out], expected[:1], TOLERANCE[q_dtype])
    np.testing.assert_allclose(lse, expected[1], atol=1e-4)


@in_ci
@pytest.mark.parametrize(("packed", "window"), [(False, 6), (True, None)])
@pytest.mark.usefixtures("quick_compiles")
def test_a_cache_attends_to_blocks_within_the_step_and_the_window(packed, window):
    q, k, v, _ = operands(2, 11, 11, 1)
    indices, counts = random_blocks((2, 11, 2, 3), 11, 4), np.array([11, 7])
    places = np.where(np.arange(11) < counts[:, None], np.arange(11), -1)
    singly = listed_singly(indices, 4, (places + 1 - (window or 11), places + 1))
    expected = oracle.sparse_attention(q, k, v, singly)[0]
    sizes = {"layers": 1, "pages": 4, "sequences": 2, "max_len": 16, "page_size": 8}
    cache = jaxops.PagedKVCache.create(
        **sizes, kv_heads=2, head_dim=32, v_head_dim=16, dtype=F32, windows=[window]
    )
    if packed:
        q, k, v, indices, expected = (x[places >= 0] for x in (q, k, v, indices, expected))

    @jax.jit
    def step(cache):
        return cache.extend(counts)[0].write(0, k, v).attend(0, q, indices=indices, block_size=4)

    assert_near([step(cache)], [expected], 1e-4)


@in_ci
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.usefixtures("quick_compiles")
def test_lists_and_ranges_are_sharded_with_their_heads_and_queries(kind):
    q, k, v, _ = operands(1, 4, 30, 1)
    indices, end, dout = (
        random_blocks((1, 4, 2, 3), 30, 4),
        np.array([[3, 30, 9, 21]]),
        normal(4, (1, 4, 4, 16)),
    )
    singly = listed_singly(indices, 4, (1, end))
    expected = [
        *oracle.sparse_attention(q, k, v, singly),
        *oracle.sparse_attention_grad(q, k, v, singly, dout),
    ]
    by_query, by_head = jax.P(None, "x", "y"), jax.P(None, None, "y")
    specs = [by_query, by_head, by_head, by_query, by_query, jax.P(None, "x")]
    mesh = make_mesh(kind)
    step = jax.jit(lambda *x: run(*x[:-1], block_size=4, key_range=(1, x[-1])))
    with jax.set_mesh(mesh):
        arguments = place([q, k, v, indices.astype(np.int32), dout, end.astype(np.int32)], specs, mesh)
        compiled = step.lower(*arguments).compile()
        assert_near(compiled(*arguments), expected, 1e-4)
    assert {name for name, _ in sent(compiled)} == {"all-reduce"}


@pytest.mark.usefixtures("quick_compiles")
def test_the_keys_of_blocks_are_never_listed_for_all_queries():
    shapes = (1, 1 << 16, 4, 64), (1, 1 << 16, 2, 64)
    q, k = (jax.ShapeDtypeStruct(shape, F32) for shape in shapes)
    indices = jax.ShapeDtypeStruct((1, 1 << 16, 2, 16), jnp.int32)
    attend = jax.jit(
        lambda q, k, indices: jaxops.sparse_attention(q, k, k, indices, block_size=64, causal=True)
    )
    listed = 4 * indices.size * 64
    assert attend.lower(q, k, indices).compile().memory_analysis().temp_size_in_bytes < listed // 8


Q, K, V, INDICES = operands(2, 3, 5, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_size": 0}, "block_size is 0; expected at least 1"),
        ({"block_size": 1 << 29}, r"block_size is 536870912; .* under 2\*\*31 keys"),
        ({"indices": np.zeros((2, 3, 4, 1), int)}, r"or \[B, T, G, K\], here \[2, 3, K\] or \[2, 3, 2, K\]"),
        ({"key_range": (0, [1, 2])}, r"key_range's end has shape \(2,\); expected \[B, T\]"),
    ],
)
def test_a_bad_selection_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        jaxops.sparse_attention(**{"q": Q, "k": K, "v": V, "indices": INDICES} | change)
