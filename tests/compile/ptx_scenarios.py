"""Calls that take every GPU kernel through each of its plans, on the PTX machine, and check the results.

Their sizes wrap each ring of tiles, so that every barrier has something to protect.
"""

import functools

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxops
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash.geometry import TileGeometry
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Grid, Split
from jaxops.pallas_kernels.gpu.flash.ranges.splits import Share
from jaxops.pallas_kernels.gpu.lib.launch import launch, warps_for
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.pages import Paging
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
from tests.support import oracle as attention_oracle
from tests.support.indexer_oracle import hard_rows, operands
from tests.support.oracle import BF16, F32, FP8, f64, normal
from tests.support.ptx.launch import as_ptx
from tests.support.scaled_rows import Problem
from tests.support.servers import Step

HOPPER, AMPERE, IN_99_KIB = "h100", "a100", "rtx4090"
SCENARIOS = {}
"""By `card/name`."""


def scenario(name, *cards, multiprocessors=4, **arguments):
    """Registers a function for these cards, or else for Hopper. On one multiprocessor no keys are split."""

    def register(check):
        for card in cards or [HOPPER]:
            SCENARIOS[f"{card}/{name}"] = functools.partial(
                on_the_machine, card, check, arguments, multiprocessors=multiprocessors
            )
        return check

    return register


def on_the_machine(card, check, arguments, **options):
    with as_ptx(card, **options), jaxops.use_implementation("gpu"):
        check(**arguments)


@scenario("top_k on four warpgroups", width=8300)
@scenario("top_k of ties, NaNs and negative values", width=2100)
def hard_top_k(width):
    x = hard_rows(width)[[2, 3, 4]]
    oracle.assert_selects(jaxops.top_k(x, 600), oracle.top_k(x, 600))


@scenario("top_k in two launches")
def top_k_in_two_launches():
    x = np.random.default_rng(0).standard_normal((1, 20500)).astype(BF16)
    select = functools.partial(
        jaxops.top_k, k=100, sorted=False, implementation=jaxops.Tuned("gpu", warpgroups=2)
    )
    assert str(jax.make_jaxpr(select)(x)).count("pure_callback") == 2
    oracle.assert_selects(select(x), oracle.top_k(x, 100, in_order=False))


@scenario("the indexer of fp8 keys", queries=1, k_dtype=FP8)
@scenario("the indexer, wrapping its ring", HOPPER, AMPERE, queries=5, k_dtype=BF16)
def indexer(queries, k_dtype):
    q, k, weights = operands(1, queries, 400, 64, 128, BF16)
    args = q, k.astype(k_dtype), weights
    oracle.assert_selects(jaxops.lightning_indexer(*args, top_k=9), oracle.lightning_indexer(*args, 9))


@scenario("the indexer of blocks of 4 fp8 keys", queries=1, block_size=4, k_dtype=FP8)
@scenario("the indexer of blocks", HOPPER, IN_99_KIB, queries=20, block_size=128, k_dtype=BF16)
def indexer_of_blocks(queries, block_size, k_dtype):
    q, k, _ = operands(1, queries, 400, 4, 128, BF16)
    k = k.astype(k_dtype)
    k[0, 70, 0] = np.nan
    got = jaxops.block_indexer(q, k, block_size=block_size, top_k=3)
    oracle.assert_selects(got, oracle.block_indexer(q, k, block_size, 3))


@scenario("the indexer's second stage", HOPPER, IN_99_KIB, multiprocessors=1)
def second_stage():
    args, candidates = (
        operands(1, 2, 900, 12, 128, BF16),
        np.random.default_rng(0).integers(-1, 57, (1, 2, 80)),
    )
    options = {"candidates": candidates, "block_size": 16}
    got = jaxops.lightning_indexer(*args, top_k=9, **options, implementation=jaxops.Tuned("gpu", waves=4))
    oracle.assert_selects(got, oracle.lightning_indexer(*args, 9, **options))


@scenario("the indexer's gradient in float32", sizes=(3, 20, F32))
@scenario("the indexer's gradient with one stage", IN_99_KIB, sizes=(3, 256, BF16), deterministic=False)
@scenario("the indexer's gradient", HOPPER, AMPERE, sizes=(64, 128, BF16))
@scenario("the indexer's gradient with float atomics", sizes=(32, 64, BF16), deterministic=False)
def indexer_gradient(sizes, deterministic=True):
    rng = np.random.default_rng(0)
    args = (
        *operands(1, 2, 90, *sizes),
        rng.integers(-20, 100, (1, 2, 150)),
        oracle.grid(rng, "f", 1, 2, 150),
    )
    got = jaxops.lightning_indexer_grad(*args, deterministic=deterministic)
    oracle.assert_near(got, oracle.lightning_indexer_grad(*args), 0 if sizes[2] == F32 else 2**-8)


@scenario("decode from int8 with a scale for each token", HOPPER, IN_99_KIB, multiprocessors=1)
def scaled_decode():
    Problem((330,), heads=(4, 1)).check_attention()


@scenario("sparse training in float32", heads=(3, 1), dims=(20, 36), dtype=F32)
@scenario("sparse training, latent", heads=(40, 1), dims=(576, 512), dtype=BF16)
@scenario("sparse training with a soft cap", heads=(2, 1), dims=(256, 64), soft_cap=1.5)
@scenario("sparse training, grouped", HOPPER, IN_99_KIB, heads=(4, 2), dims=(128, 128), deterministic=False)
def sparse_training(heads, dims, dtype=BF16, deterministic=True, soft_cap=None):
    args = sparse_oracle.operands(1, 2, 90, 150, heads, dims, dtype, latent=dims[0] == 576)
    sparse_checks.assert_agrees(*args, normal(6, heads[0]), deterministic, soft_cap)


@scenario("blocks that neighbouring queries share")
def shared_blocks():
    q, k, v, _ = sparse_oracle.operands(1, 2, 300, 1, (32, 2), (64, 64), BF16)
    k[0, 290:] = v[0, 290:] = np.nan
    indices = np.array([[[[0, 4, 1], [-1, -1, -1]], [[2, 0, 3], [3, 3, -1]]]])
    sparse_checks.assert_agrees(q, k, v, indices, block_size=64, key_range=(0, [289, 290]))


@scenario("range training with one stage", IN_99_KIB, sizes=(20, 40), dim=320, latent=True)
@scenario("range training on warpgroups that swap products", sizes=(40, 70), dim=512, latent=True)
@scenario("range training with a soft cap", sizes=(20, 70), dim=64, soft_cap=1.5)
@scenario("range training with whole and masked tiles", HOPPER, AMPERE, sizes=(130, 330), dim=64, window=280)
def range_training(sizes, dim, latent=False, **mask):
    range_checks.assert_agrees(
        *range_oracle.operands(1, *sizes, (1, 1), (dim, dim), BF16, latent=latent), **mask
    )


@scenario("range training beside offsets", HOPPER, AMPERE)
def range_beside_offsets():
    key_offsets.check_range(40, 40, first_weight=0.998)


@scenario("gradients of keys with an offset")
def keys_with_an_offset():
    key_offsets.check_attention(-20, 2, 0)
    key_offsets.check_attention(0, 40, 0)
    key_offsets.check_indexer(BF16)


@scenario("the split of more sequences than a warpgroup has threads")
def split_of_many_sequences():
    """Whole attention over these would take long, so a kernel only finds where each share starts."""
    target = Target("gpu", "NVIDIA H100")
    geometry = TileGeometry(Operands.of(target, *[np.dtype(BF16)] * 3), (), 64)
    sizes = dict(page_size=128, sequences=600, queries=1, heads=1, ratio=1, tile_rows=8)
    grid = Grid(
        geometry=geometry, warps=warps_for(target), paging=Paging(128, 128, 1), split=Split(8, 1, 8), **sizes
    )
    lengths = np.ones(600, np.int32)
    lengths[555] = 128 * 601  # Half of all tiles. A share has 150.

    def kernel(small, starts, sums):
        block = jax.lax.axis_index("block")
        for i, x in enumerate(Share.find(grid, small, block, sums).first_job):
            starts[block, i] = x

    small = SmallArrays.of(span_start=np.zeros_like(lengths), span_end=lengths)
    out_type, scratch = jax.ShapeDtypeStruct((8, 2), np.int32), [plgpu.SMEM((4,), np.int32)]
    find = launch(kernel, name="plan", target=target, blocks=8, out_type=out_type, scratch_types=scratch)
    assert find(small).tolist() == [[job, job] for job in (0, 150, 300, 450, 555, 555, 555, 555)]


@scenario("the servers' pool by TMA", page_size=16)
@scenario("the servers' pool in pages of one token", page_size=1)
def servers_pool(page_size):
    Step([330, 3], [1, 3], (4, 2), page_size).check()


def pages(seed, dtype=BF16):
    return normal(seed, (12, 1, 64, 64), dtype)


def attend(queries, dtype, length):
    q, table = normal(0, (1, queries, 4, 64), BF16), [[3, 9, -1, 0, 11, 5, 7, 1, 2, 4, 6]]
    return jaxops.paged_attention(
        q, pages(1, dtype), pages(2, dtype), table, length, sinks=1.0, return_lse=True
    )


def attend_in_turns():
    with jaxops.use_implementation(jaxops.Tuned("gpu", overlap=0, stages=2)):
        return attend(20, BF16, 700)


@scenario("latent attention in a cluster", dim=320, multiprocessors=1)
@scenario("a cluster that shares its tiles", dim=64, multiprocessors=1)
@scenario("a cluster that converts its tiles", dim=64, stored=FP8, multiprocessors=1)
def attend_in_clusters(dim, stored=BF16):
    """Two units share each tile. A missing page, and the end, give tiles that each block mends."""
    heads, is_latent = (66, True) if dim > 256 else (130, False)
    q, k, v, table, lengths = attention_checks.problem([260], 1, (heads, 1), 32, (dim, dim), BF16, stored)
    table[0, 2] = -1
    with jaxops.use_implementation(jaxops.Tuned("gpu", cluster=2, stages=2, keys=64)):
        got = jaxops.paged_attention(q, k, dim if is_latent else v, table, lengths, return_lse=True)
    want = attention_oracle.paged_attention(q, k, k if is_latent else v, table, lengths)
    attention_checks.assert_close(got, want, BF16)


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


def sparse_without_slots():
    """The queries are fetched, and no tile waits for them."""
    q, k, v, indices = sparse_oracle.operands(1, 2, 90, 70, (2, 1), (64, 64), BF16)
    return jaxops.sparse_attention(q, k, v, np.where(np.arange(2)[:, None] == 0, -1, indices))


def warm_up(heads, dim, groups=1, queries=40):
    return losses.dense(*losses.warmup_operands(1, queries, 270, (heads, 64), (heads, groups), dim, BF16))


def selected_loss():
    q, k, _, indices = sparse_oracle.operands(1, 1, 90, 150, (72, 1), (576, 1), BF16)
    return losses.selected(normal(0, indices.shape), indices, q, k)


def selected_loss_of_blocks():
    q, k, _, _ = sparse_oracle.operands(1, 2, 300, 1, (32, 2), (128, 1), BF16)
    blocks = np.array([[[[2, 0], [1, -1]], [[0, 1], [1, 2]]]])
    return losses.selected(normal(0, blocks.shape), blocks, q, k, block_size=128, causal=True)


def agrees_with_the_reference(call, tolerance):
    """`tolerance` is relative to the largest result."""
    got = jax.tree.leaves(call())
    with jaxops.use_implementation("reference"):
        oracle.assert_near(got, [f64(x) for x in jax.tree.leaves(call())], tolerance)


def compared(name, call, tolerance, *cards, **options):
    scenario(name, *cards, call=call, tolerance=tolerance, **options)(agrees_with_the_reference)


compared("decode, split and merged", lambda: attend(1, FP8, 700), 1e-2, HOPPER, AMPERE)
compared("decode, converted and not split", lambda: attend(1, FP8, 700), 1e-2, multiprocessors=1)
compared("decode, ragged", attend_ragged, 1e-2, HOPPER, IN_99_KIB)
compared("a tree over latent pages", attend_latent_tree, 1e-2, HOPPER, AMPERE, IN_99_KIB)
compared("decode, wide fp8 keys", lambda: attend_wide(576, FP8), 1e-2)
compared("decode, wide float16 keys", lambda: attend_wide(288, np.float16), 1e-2, HOPPER, AMPERE)
compared("prefill, two consumers", lambda: attend(20, BF16, 650), 1e-2, HOPPER, AMPERE, multiprocessors=1)
compared("prefill, two consumers in turns", attend_in_turns, 1e-2, multiprocessors=1)
compared("sparse decode, latent", lambda: sparse_decode((8, 1), (576, 512), FP8, True), 1e-2, HOPPER, AMPERE)
compared(
    "sparse decode, grouped", lambda: sparse_decode((8, 2), (128, 128), BF16, False), 1e-2, multiprocessors=1
)
compared(
    "sparse decode, converted", lambda: sparse_decode((8, 2), (64, 64), F32, False), 1e-2, multiprocessors=1
)
compared("sparse decode, blocks of 16", lambda: sparse_decode((8, 2), (64, 64), BF16, False, 16), 1e-2)
compared("sparse attention with no slot", sparse_without_slots, 1e-2, AMPERE)
compared("the selected loss", selected_loss, 1e-3, HOPPER, AMPERE)
compared("the selected loss of blocks", selected_loss_of_blocks, 1e-3, HOPPER, IN_99_KIB)
compared("the warm-up loss", lambda: warm_up(4, 64), 2e-2)
compared("the warm-up loss of two key heads", lambda: warm_up(2, 64, groups=2), 2e-2, AMPERE)
compared(
    "the warm-up loss of one head and two tiles", lambda: warm_up(1, 64, queries=70), 2e-2, multiprocessors=1
)
compared("the warm-up loss with one stage", lambda: warm_up(2, 320), 2e-2, IN_99_KIB)
compared("load", lambda: jaxops.paged_cache_load(pages(0, FP8), [[3, -1, 1]], 130, layout="BGDS"), 0)
compared("store", lambda: jaxops.paged_cache_store(pages(0), [[3, 1]], normal(1, (1, 5, 1, 64)), 62), 0)
compared("update", lambda: jaxops.kv_cache_update(normal(0, (2, 9, 20)), normal(1, (2, 3, 20)), [1, 7]), 0)
compared("shift", lambda: jaxops.kv_cache_shift(normal(0, (2, 9, 33), FP8), normal(1, (2, 2, 33)), [0, 4]), 0)
compared("norm across warps", lambda: add_and_norm(1, 8192 + 1000, np.int8), 1 / 127)
compared("norm, several rows in a block", lambda: add_and_norm(15, 4096, np.int8), 1 / 127, multiprocessors=1)
compared("norm within warps", lambda: add_and_norm(9, 576, FP8), 1 / 14)
compared("sum in two stages", lambda: jaxops.sum(normal(0, 40_001) + 1), 1e-5)
compared("sum of columns", lambda: jaxops.sum(np.arange(-3000, 3000).reshape(50, 120).astype(np.int8), 0), 0)
