"""The paged operators on pages whose slots are divided among devices, against the float64 oracles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from tests.support import indexer_oracle, oracle, sparse_oracle
from tests.support.marks import in_the_rest, unusual
from tests.support.meshes import make_mesh
from tests.support.oracle import normal

pytestmark = [
    pytest.mark.has_cpu_kernel,
    pytest.mark.has_portable_kernel,
    pytest.mark.usefixtures("quick_compiles"),
]

# Each of four devices has 4 slots of a page. The axes are not in the mesh's order.
PAGE, AXES = 16, ("y", "x")
# The last sequence has tokens on one device only, and none of the others' steps starts a share.
LENGTHS, Q_LENGTHS = np.int32([45, 19, 2]), np.int32([6, 3, 1])
B, T, S = 3, 6, 48
TABLE = np.int32([[4, 0, 2], [1, 5, -1], [3, -1, -1]])
SINKS = np.float32([0.5, -np.inf, 2, -1])


@pytest.fixture
def mesh():
    with jax.set_mesh(make_mesh()):
        yield


def whole_pages(x):
    """`[B, S, G, D]` tokens as `[P, G, page_size, D]`, with NaN past the lengths."""
    x = np.where((np.arange(S) < LENGTHS[:, None])[..., None, None], x, np.nan)
    return oracle.paginate(x, TABLE, 7, PAGE)[1].swapaxes(1, 2)


def sharded(x):
    return x if isinstance(x, int) else jax.device_put(whole_pages(x), P(None, None, AXES))


def assert_close(got, expected, implementation):
    for x, y in zip(got, expected, strict=True):
        np.testing.assert_allclose(x, y, atol=2e-2 if implementation == "gpu" else 1e-5)


def a_tree():
    parents = [None, 0, 0, 1, 2, 3]
    mask = np.eye(T, dtype=bool)
    for row, parent in list(enumerate(parents))[1:]:
        mask[row] |= mask[parent]
    return np.broadcast_to(mask, (B, T, T))


def in_ci_only(chosen, cases):
    """The parameters for `cases`, of which CI runs the one that is `chosen`, on `xla` and `cpu`."""
    return [pytest.param(case, marks=unusual if case == chosen else in_the_rest) for case in cases]


DENSE = {
    "a window, sinks and a cap": dict(window=7, sinks=SINKS, soft_cap=2.0),
    "a tree": dict(tree_mask=a_tree()),
    "a tree in a window": dict(tree_mask=a_tree(), window=3, sinks=SINKS),
    "latent, not causal": dict(causal=False),
}


@pytest.mark.parametrize("case", in_ci_only("a tree in a window", DENSE))
def test_dense_attention(implementation, mesh, case):
    q, k = normal(0, (B, T, 4, 32)), normal(1, (B, S, 2, 32))
    v = 16 if "latent" in case else normal(2, k.shape)
    options = dict(q_lengths=Q_LENGTHS, **DENSE[case])
    got = jaxops.paged_attention(q, sharded(k), sharded(v), TABLE, LENGTHS, return_lse=True, **options)
    values = v if isinstance(v, int) else whole_pages(v)
    assert_close(
        got, oracle.paged_attention(q, whole_pages(k), values, TABLE, LENGTHS, **options), implementation
    )


@in_the_rest
def test_each_token_keeps_its_scales(implementation, mesh):
    rng = np.random.default_rng(0)
    q, codes = normal(0, (B, T, 4, 64)), rng.integers(-127, 128, (7, 1, PAGE, 64), np.int8)
    scales = rng.uniform(0.002, 0.01, (7, 1, PAGE, 2)).astype(np.float32)
    pages, k_scale = jax.device_put((codes, scales), P(None, None, AXES))
    options = dict(q_lengths=Q_LENGTHS)
    if implementation == "tpu":
        with pytest.raises(jaxops.UnsupportedError, match="only from a cache's own storage"):
            jaxops.paged_attention(q, pages, 32, TABLE, LENGTHS, k_scale=k_scale)
        return
    got = jaxops.paged_attention(q, pages, 32, TABLE, LENGTHS, k_scale=k_scale, return_lse=True, **options)
    real = codes * oracle.f64(scales).repeat(32, -1)
    assert_close(got, oracle.paged_attention(q, real, 32, TABLE, LENGTHS, **options), implementation)


def causal_ranges():
    end = (LENGTHS - Q_LENGTHS)[:, None] + np.arange(T) + 1
    end = np.where(np.arange(T) < Q_LENGTHS[:, None], end, 0)
    return 0 * end, end


# Blocks that lie in one share, that are whole shares, that straddle them, and that are longer than a page.
BLOCK_SIZES = [1, 2, 8, 3, 6, 20]


@pytest.mark.parametrize("block_size", in_ci_only(6, BLOCK_SIZES))
def test_sparse_attention(implementation, mesh, block_size):
    q, k, v = normal(0, (B, T, 4, 32)), normal(1, (B, S, 2, 32)), normal(2, (B, S, 2, 32))
    indices = np.random.default_rng(0).integers(-1, S // block_size + 2, (B, T, 5), np.int32)
    options = dict(block_size=block_size, causal=True, q_lengths=Q_LENGTHS, sinks=SINKS, return_lse=True)
    got = jaxops.paged_sparse_attention(q, sharded(k), sharded(v), TABLE, LENGTHS, indices, **options)
    keys = sparse_oracle.listed_singly(indices, block_size, causal_ranges())
    assert_close(got, sparse_oracle.sparse_attention(q, k, v, keys, sinks=SINKS), implementation)


SELECTIONS = {
    "best first": {},
    "ascending, with kept keys": dict(sorted=False, keep_first=1, keep_last=2),
    "candidates in one share": dict(block_size=2),
    "candidates in several": dict(block_size=6, keep_last=1),
}


@pytest.mark.parametrize("case", in_ci_only("best first", SELECTIONS))
def test_selection_is_exact_with_the_same_ties(implementation, mesh, case):
    q, k, weights = indexer_oracle.operands(B, T, S, heads=2, dim=32)
    k = k[:, np.arange(S) % 7]  # Each score comes again on the other devices.
    options = dict(SELECTIONS[case], q_lengths=Q_LENGTHS)
    if "block_size" in options:
        options["candidates"] = np.random.default_rng(0).integers(-1, 8, (B, T, 4), np.int32)
    scales = np.float32([1, 2])[np.arange(S) % 2] * np.ones((B, 1), np.float32)
    by_slot = jax.device_put(whole_pages(scales[..., None, None])[:, 0, :, 0], P(None, AXES))
    got = jaxops.paged_lightning_indexer(
        q, sharded(k[:, :, None]), weights, TABLE, LENGTHS, top_k=9, k_scale=by_slot, **options
    )
    expected = indexer_oracle.lightning_indexer(
        q, k, weights, 9, k_scale=scales, k_lengths=LENGTHS, **options
    )
    indexer_oracle.assert_selects(got, expected)


@pytest.mark.parametrize("block_size", in_ci_only(6, BLOCK_SIZES))
def test_selection_of_blocks_is_exact(implementation, mesh, block_size):
    q, k, _ = indexer_oracle.operands(B, T, S, heads=2, dim=32)
    k = k[:, np.arange(S) % 19]
    options = dict(q_lengths=Q_LENGTHS, sorted=block_size != 6, keep_last=int(block_size == 8))
    pages = sharded(k[:, :, None])
    got = jaxops.paged_block_indexer(q, pages, TABLE, LENGTHS, block_size=block_size, top_k=3, **options)
    indexer_oracle.assert_selects(
        got, indexer_oracle.block_indexer(q, k, block_size, 3, k_lengths=LENGTHS, **options)
    )


@in_the_rest
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_rows_are_stored_and_loaded(implementation, mesh, packed):
    tokens, rows = normal(0, (B, S, 2, 32)), normal(1, (B, 21, 2, 32))
    counts, steps = np.int32([21, 3, 0]), np.int32([13, 15, 1])
    own = [rows[b, :n] for b, n in enumerate(counts)]
    update = np.concatenate(own) if packed else rows
    runs = dict(q_offsets=np.cumsum([0, *counts])) if packed else dict(counts=counts)
    stored = jaxops.paged_cache_store(sharded(tokens), TABLE, update, steps, **runs)
    expected = oracle.paged_cache_store(whole_pages(tokens), TABLE, own, steps)
    assert jax.typeof(stored) == jax.typeof(sharded(tokens))
    oracle.assert_same(stored, expected)
    layout = "BGDS" if packed else "BSGD"
    loaded = jaxops.paged_cache_load(stored, TABLE, LENGTHS, max_len=46, layout=layout)
    oracle.assert_same(loaded, oracle.paged_cache_load(expected, TABLE, LENGTHS, 46, layout))


@in_the_rest
def test_sparse_attention_has_its_gradients(mesh):
    q, k, dout = normal(0, (B, T, 4, 8)), normal(1, (B, S, 2, 8)), normal(2, (B, T, 4, 8))
    indices = np.random.default_rng(0).integers(-1, LENGTHS[:, None, None], (B, T, 5), np.int32)

    def loss(q, pages):
        return (jaxops.paged_sparse_attention(q, pages, 8, TABLE, LENGTHS, indices) * dout).sum()

    dq, dpages = jax.jit(jax.grad(loss, (0, 1)))(q, jnp.nan_to_num(sharded(k)))
    expected = sparse_oracle.sparse_attention_grad(q, k, 8, indices, dout)
    assert_close((dq, oracle.paged_cache_load(dpages, TABLE, LENGTHS, S)), expected, "xla")
