"""Every GPU kernel, executed as the compiler left it. `pytest --ptx` does the same for the whole suite.

`--card` names the GPU. Any but an H100 runs the portable kernels, and CI takes those marked for that.
"""

import functools

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxops
from jaxops._core.args.attention import Masking
from jaxops._core.pool import PageLayout
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.attention import plan
from jaxops.pallas_kernels.gpu.attention.splits import find_share
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.small_arrays import SmallArrays
from tests.support import (
    attention_checks,
    key_offsets,
    losses,
    range_checks,
    range_oracle,
    sparse_checks,
    sparse_oracle,
)
from tests.support import indexer_oracle as oracle
from tests.support.indexer_oracle import hard_rows, operands
from tests.support.oracle import BF16, F32, FP8, f64, normal
from tests.support.ptx.launch import as_ptx

PORTABLE_TOO = pytest.mark.has_portable_kernel
TWO_WARPGROUPS = jaxops.Tuned("gpu", warpgroups=2)


@pytest.fixture(autouse=True)
def on_the_ptx_machine(pytestconfig):
    with as_ptx(pytestconfig.getoption("--card")), jaxops.use_implementation("gpu"):
        yield


@pytest.mark.parametrize("width", [pytest.param(2100, id="one-warpgroup"), pytest.param(8300, id="four")])
def test_top_k_of_ties_nans_and_negative_values(width):
    x = hard_rows(width)[[2, 3, 4]]
    oracle.assert_selects(jaxops.top_k(x, 600), oracle.top_k(x, 600))


def test_top_k_in_two_launches():
    x = np.random.default_rng(0).standard_normal((1, 20500)).astype(BF16)
    select = functools.partial(jaxops.top_k, k=100, sorted=False, implementation=TWO_WARPGROUPS)
    assert str(jax.make_jaxpr(select)(x)).count("pure_callback") == 2
    oracle.assert_selects(select(x), oracle.top_k(x, 100, in_order=False))


@PORTABLE_TOO
def test_the_indexer_with_two_warpgroups_that_wrap_the_ring():
    args = operands(1, 5, 400, 64, 128, BF16)
    oracle.assert_selects(jaxops.lightning_indexer(*args, top_k=9), oracle.lightning_indexer(*args, 9))


@pytest.mark.parametrize(
    ("sizes", "deterministic"),
    [pytest.param((64, 128, BF16), True, marks=PORTABLE_TOO), ((3, 20, F32), True), ((32, 64, BF16), False)],
)
def test_the_indexers_gradient(sizes, deterministic):
    rng = np.random.default_rng(0)
    args = (
        *operands(1, 2, 90, *sizes),
        rng.integers(-20, 100, (1, 2, 150)),
        oracle.grid(rng, "f", 1, 2, 150),
    )
    got = jaxops.lightning_indexer_grad(*args, deterministic=deterministic)
    oracle.assert_near(got, oracle.lightning_indexer_grad(*args), 0 if sizes[2] == F32 else 2**-8)


@pytest.mark.parametrize(
    ("heads", "dims", "dtype", "deterministic"),
    [
        ((40, 1), (576, 512), BF16, True),
        ((3, 1), (20, 36), F32, True),
        pytest.param((4, 2), (128, 128), BF16, False, marks=PORTABLE_TOO),
    ],
)
def test_sparse_attention_and_its_gradient(heads, dims, dtype, deterministic):
    args = sparse_oracle.operands(1, 2, 90, 150, heads, dims, dtype, latent=dims[0] == 576)
    sparse_checks.assert_agrees(*args, normal(6, heads[0]), deterministic)


def test_blocks_that_neighbouring_queries_share():
    q, k, v, _ = sparse_oracle.operands(1, 2, 300, 1, (32, 2), (64, 64), BF16)
    k[0, 290:] = v[0, 290:] = np.nan
    indices = np.array([[[[0, 4, 1], [-1, -1, -1]], [[2, 0, 3], [3, 3, -1]]]])
    sparse_checks.assert_agrees(q, k, v, indices, block_size=64, key_range=(0, [289, 290]))


@PORTABLE_TOO
def test_range_attention_and_its_gradient_with_whole_and_masked_tiles():
    range_checks.assert_agrees(*range_oracle.operands(1, 130, 330, (1, 1), (64, 64), BF16), window=280)


def test_range_attentions_gradient_from_two_warpgroups_that_swap_products():
    range_checks.assert_agrees(*range_oracle.operands(1, 40, 70, (1, 1), (512, 512), BF16, latent=True))


@PORTABLE_TOO
def test_range_attentions_gradient_beside_offsets():
    key_offsets.check_range(40, 40, first_weight=0.998)


def test_gradients_of_keys_with_an_offset():
    key_offsets.check_attention(-20, 2, 0)
    key_offsets.check_attention(0, 40, 0)
    key_offsets.check_indexer(BF16)


def test_the_split_of_more_sequences_than_a_warpgroup_has_threads():
    """Whole attention over these would take 600 blocks, so a kernel only plans some of them."""
    target = Target("gpu", "NVIDIA H100")
    page = PageLayout.plain(BF16, 128, 64)
    tiling = plan.choose_tiling(page.dtype, page, page, 1, False, target)
    grid = plan.Grid(plan.AttentionGeometry(tiling, Masking(True, None, None), 1), 600, 1, 1, parts=8)
    lengths = np.ones(600, np.int32)
    lengths[555] = 128 * 601  # Half of all tiles, so it is cut in four.

    def kernel(small, shares, sums):
        block = jax.lax.axis_index("block")
        for i, x in enumerate(find_share(grid, small, small.read("items", block), sums)):
            shares[block, i] = x

    items = np.int32([0, 554, 555, 558, 559, 602, 603])
    small = SmallArrays.of(lengths=lengths, q_lengths=np.ones_like(lengths), items=items)
    out_type, scratch = jax.ShapeDtypeStruct((7, 3), np.int32), [plgpu.SMEM((4,), np.int32)]
    shares = launch(kernel, name="plan", target=target, blocks=7, out_type=out_type, scratch_types=scratch)(
        small
    )
    assert shares[:6].tolist() == [[0, 0, 1], [554, 0, 1], [555, 0, 4], [555, 3, 4], [556, 0, 1], [599, 0, 1]]
    assert shares[6, 0] == -1


def pages(seed, dtype=BF16):
    return normal(seed, (12, 1, 64, 64), dtype)


def attend(queries, dtype, length):
    q, table = normal(0, (1, queries, 4, 64), BF16), [[3, 9, -1, 0, 11, 5, 7, 1, 2, 4, 6]]
    return jaxops.paged_attention(
        q, pages(1, dtype), pages(2, dtype), table, length, sinks=1.0, return_lse=True
    )


def attend_ragged():
    """Heads of 96 take the narrower swizzle."""
    q, k, v, table, lengths = attention_checks.problem([5, 900], 1, (3, 1), 64, (96, 96))
    return jaxops.paged_attention(q, k, v, table, lengths, scale=-0.1, return_lse=True)


def attend_latent_tree():
    q, k, _, table, lengths = attention_checks.problem([300], 5, (3, 1), 48, (576, 576))
    tree = attention_checks.random_trees(1, 5)
    return jaxops.paged_attention(q, k, 512, table, lengths, tree_mask=tree, window=200, return_lse=True)


def attend_wide(dim, dtype):
    q, k, v = normal(0, (1, 1, 4, dim), BF16), normal(1, (2, 1, 64, dim), dtype), pages(2, dtype)[:2]
    return jaxops.paged_attention(q, k, v, [[1, 0]], 100, return_lse=True)


def add_and_norm(rows, width, dtype):
    x, residual, gamma = (normal(i, shape, BF16) for i, shape in enumerate([(rows, width)] * 2 + [width]))
    return jaxops.add_dynamic_quant_rms_norm(x, residual, gamma, dtype=dtype)


def sparse_decode(heads, dims, dtype, latent, block_size=1):
    q, k, v, indices = sparse_oracle.operands(1, 1, 128, 300, heads, dims, dtype, latent)
    k, v = (x if isinstance(x, int) else x.reshape(2, 64, *x.shape[2:]).swapaxes(1, 2) for x in (k, v))
    indices = indices if block_size == 1 else [[[*range(7, -1, -1), 3, 2, 6, 5]]]
    return jaxops.paged_sparse_attention(
        q.astype(BF16), k, v, [[1, 0]], 120, indices, block_size=block_size, sinks=1.0, return_lse=True
    )


def selected_loss():
    q, k, _, indices = sparse_oracle.operands(1, 1, 90, 150, (72, 1), (576, 1), BF16)
    return losses.selected(normal(0, indices.shape), indices, q, k)


# Each call, and how far from the reference it may be, relative to the largest result.
CALLS = {
    "decode, split and merged": (lambda: attend(1, FP8, 700), 1e-2),
    "decode, ragged": (attend_ragged, 1e-2),
    "a tree over latent pages": (attend_latent_tree, 1e-2),
    "decode, wide fp8 keys": (lambda: attend_wide(576, FP8), 1e-2),
    "decode, wide float16 keys": (lambda: attend_wide(288, np.float16), 1e-2),
    "prefill, two consumers": (lambda: attend(20, BF16, 650), 1e-2),
    "sparse decode, latent": (lambda: sparse_decode((8, 1), (576, 512), FP8, True), 1e-2),
    "sparse decode, grouped": (lambda: sparse_decode((8, 2), (128, 128), BF16, False), 1e-2),
    "sparse decode, blocks of 16": (lambda: sparse_decode((8, 2), (64, 64), BF16, False, 16), 1e-2),
    "the selected loss": (selected_loss, 1e-3),
    "the warm-up loss": (
        lambda: losses.dense(*losses.warmup_operands(1, 40, 270, (4, 64), (4, 1), 64, BF16)),
        2e-2,
    ),
    "load": (lambda: jaxops.paged_cache_load(pages(0, FP8), [[3, -1, 1]], 130, layout="BGDS"), 0),
    "store": (lambda: jaxops.paged_cache_store(pages(0), [[3, 1]], normal(1, (1, 5, 1, 64)), 62), 0),
    "update": (lambda: jaxops.kv_cache_update(normal(0, (2, 9, 20)), normal(1, (2, 3, 20)), [1, 7]), 0),
    "shift": (lambda: jaxops.kv_cache_shift(normal(0, (2, 9, 33), FP8), normal(1, (2, 2, 33)), [0, 4]), 0),
    "norm across warps": (lambda: add_and_norm(1, 8192 + 1000, np.int8), 1 / 127),
    "norm within warps": (lambda: add_and_norm(9, 576, FP8), 1 / 14),
    "sum in two stages": (lambda: jaxops.sum(normal(0, 40_001) + 1), 1e-5),
    "sum of columns": (lambda: jaxops.sum(np.arange(-3000, 3000).reshape(50, 120).astype(np.int8), 0), 0),
}


ALSO_PORTABLE = {"decode, split and merged", "decode, wide float16 keys", "prefill, two consumers"}
ALSO_PORTABLE |= {
    "sparse decode, latent",
    "the selected loss",
    "the warm-up loss",
    "a tree over latent pages",
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[PORTABLE_TOO] * (x in ALSO_PORTABLE)) for x in CALLS]
)
def test_agrees_with_the_reference(name):
    call, tolerance = CALLS[name]
    got = jax.tree.leaves(call())
    with jaxops.use_implementation("reference"):
        oracle.assert_near(got, [f64(x) for x in jax.tree.leaves(call())], tolerance)
