import functools

import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import indexer_oracle as oracle
from tests.support.indexer_checks import check_selection
from tests.support.indexer_oracle import DEEPSEEK, assert_selects, grid, operands
from tests.support.marks import unusual
from tests.support.oracle import BF16, F32, FP8

pytestmark = pytest.mark.has_portable_kernel


def test_lengths_at_tile_edges_and_padding_that_holds_nan(implementation):
    q, k, weights = operands(6, 3, 600, heads=64, dim=32, dtype=BF16)
    q_lengths, k_lengths = np.array([3, 3, 2, 3, 0, 3]), np.array([0, 1, 255, 257, 64, 600])
    for b in range(6):
        q[b, q_lengths[b] :] = k[b, k_lengths[b] :] = weights[b, q_lengths[b] :] = np.nan
    check_selection(q, k, weights, 70, q_lengths=q_lengths, k_lengths=k_lengths)


@unusual
def test_key_ranges_over_several_chunks_of_queries(implementation):
    q, k, weights = operands(1, 35, 700)
    start = np.random.default_rng(0).integers(-20, 50, (1, 35)) + 18 * np.arange(35)
    end = start + np.random.default_rng(1).integers(-5, 150, (1, 35))
    check_selection(q, k, weights, 9, key_range=(start, end), sorted=False)


@unusual
def test_near_ties_are_told_apart(implementation):
    j = np.arange(4096)
    q, k = np.array([[[[1, 2.0**-14, 2.0**-20]]]], F32), np.stack([j * 0 + 1, j // 64, j % 64], 1).astype(F32)
    _, indices = check_selection(q, k[None], np.ones((1, 1, 1), F32), 2048, sorted=False)
    assert indices[0, 0].tolist() == list(range(2048, 4096))


@unusual
def test_scores_that_are_not_finite_keep_their_keys(implementation):
    k = np.array([[[1], [np.inf], [np.nan], [2], [-1]]], BF16)
    weights = np.array([[[1], [-1]]], F32)
    scores, indices = check_selection(np.ones((1, 2, 1, 1), BF16), k, weights, 6, causal=False)
    assert indices[0].tolist() == [[2, 1, 3, 0, 4, -1], [2, 4, 0, 3, 1, -1]]
    assert scores[0, 1, 4] == -np.inf


@pytest.mark.parametrize(("dtype", "k_dtype"), [(FP8, FP8), pytest.param(BF16, FP8, marks=unusual)])
def test_fp8_with_a_scale_on_each_key(implementation, dtype, k_dtype):
    scale = grid(np.random.default_rng(1), F32, 2, 150)
    scale[1, 100:] = np.nan
    check_selection(
        *operands(2, 5, 150, 8, 64, dtype, k_dtype), 16, k_scale=scale, k_lengths=np.array([150, 100])
    )


@unusual
def test_a_float32_weight_beside_bfloat16_keeps_its_precision(implementation):
    weights = np.array([[[1 + 2.0**-12, -1]]], F32)
    scores, _ = check_selection(np.ones((1, 1, 2, 1), BF16), np.ones((1, 1, 1), BF16), weights, 1)
    assert scores.item() == 2.0**-12


@unusual
def test_matches_deepseek(implementation):
    with jax.default_matmul_precision("highest"):
        scores, indices = jaxops.lightning_indexer(
            DEEPSEEK["q"], DEEPSEEK["k"], DEEPSEEK["weights"], top_k=24
        )
    np.testing.assert_array_equal(indices, DEEPSEEK["indices"])
    np.testing.assert_allclose(scores, DEEPSEEK["scores"], atol=1e-5)


@pytest.mark.parametrize("sizes", [(0, 2, 5, 3), (2, 0, 5, 3), (2, 2, 0, 3), (2, 2, 5, 0)])
def test_empty_sizes(implementation, sizes):
    args = operands(*sizes[:3])
    check_selection(*args, sizes[3])
    gradients = jax.grad(lambda *args: jaxops.lightning_indexer(*args, top_k=sizes[3])[0].sum(), (0, 1, 2))(
        *args
    )
    chex.assert_trees_all_equal(gradients, tuple(map(np.zeros_like, args)))


@unusual
def test_any_sizes_and_masks(implementation, for_examples):
    def example(data):
        limits = {"batch": 2, "queries": 12, "keys": 300, "heads": 70, "dim": 140}
        sizes = {name: data.draw(st.integers(1, limit), label=name) for name, limit in limits.items()}
        dtype = data.draw(st.sampled_from([F32, BF16, jnp.float16][: 3 - (implementation == "tpu")]))
        lengths = st.lists(st.integers(-1, 310), min_size=sizes["batch"], max_size=sizes["batch"])
        options = {name: data.draw(st.booleans(), label=name) for name in ("causal", "sorted")}
        check_selection(
            *operands(**sizes, dtype=dtype),
            data.draw(st.integers(1, 80)),
            q_lengths=sizes["queries"],
            k_lengths=data.draw(lengths),
            **options,
        )

    for_examples(example)


@unusual
def test_packed_documents_select_what_separate_ones_do(implementation):
    (q, k, weights), offsets = operands(1, 30, 30), [0, 7, 7, 21, 28]
    key_range = jaxops.key_range_from_offsets(offsets, 30)
    scores, indices = jaxops.lightning_indexer(q, k, weights, top_k=5, key_range=key_range)
    for start, end in ((0, 7), (7, 21), (21, 28)):
        alone = oracle.lightning_indexer(q[:, start:end], k[:, start:end], weights[:, start:end], 5)
        shifted = np.where(alone[1] >= 0, alone[1] + start, -1)
        assert_selects((scores[:, start:end], indices[:, start:end]), (alone[0], shifted))
    assert (indices[:, 28:] == -1).all()


@pytest.mark.usefixtures("quick_compiles")
def test_key_range_helpers():
    start, end = jaxops.key_range_from_segment_ids([[4, 4, 0, -1, 4, 4], [1, 1, 1, 1, 1, 1]])
    assert (start.tolist(), end.tolist()) == ([[0, 0, 2, 0, 4, 4], [0] * 6], [[2, 2, 3, 0, 6, 6], [6] * 6])
    ranges = functools.partial(jaxops.key_range_from_offsets, [1, 3, 3, 6], 7, k_offsets=[0, 5, 8, 10])
    with pytest.raises(ValueError, match="k_offsets was given without causal"):
        ranges()
    assert np.array(ranges(causal=False))[:, 0].tolist() == [[0, 0, 0, 8, 8, 8, 0], [0, 5, 5, 10, 10, 10, 0]]
    assert ranges(causal=True)[1].tolist() == [[0, 4, 5, 8, 9, 10, 0]]


def test_long_inputs_go_through_many_chunks_and_blocks_on_a_cpu():
    q, k, weights = operands(2, 70, 2500, heads=64, dim=4)
    key_range = (np.array([[0], [1900]]), 2450)
    check_selection(
        q, k, weights, 300, key_range=key_range, k_scale=grid(np.random.default_rng(1), F32, 2, 2500)
    )


@pytest.mark.usefixtures("quick_compiles")
def test_new_lengths_do_not_retrace():
    q, k, weights = operands(2, 3, 20)

    @jax.jit
    @chex.assert_max_traces(n=1)
    def index(lengths):
        return jaxops.lightning_indexer(q, k, weights, top_k=4, k_lengths=lengths)

    chex.clear_trace_counter()
    for lengths in np.array([[3, 20], [11, 0]]):
        assert_selects(index(lengths), oracle.lightning_indexer(q, k, weights, 4, k_lengths=lengths))


@pytest.mark.usefixtures("quick_compiles")
def test_scratch_at_128k_tokens_is_within_128_mib_on_a_cpu():
    def spec(*shape, dtype=F32):
        return jax.ShapeDtypeStruct((1, 131072, *shape), dtype)

    args = (spec(64, 128), spec(128), spec(64), spec(2048, dtype=jnp.int32), spec(2048))
    with jax.default_device(jax.devices("cpu")[0]):
        for fn, count in ((jaxops.lightning_indexer, 3), (jaxops.lightning_indexer_grad, 5)):
            assert (
                jax.jit(fn).lower(*args[:count]).compile().memory_analysis().temp_size_in_bytes <= 128 << 20
            )
