import contextlib
import timeit

import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxops
from tests.support import oracle
from tests.support.attention_checks import assert_close, check, problem
from tests.support.implementations import running
from tests.support.marks import in_ci, unusual, unusual_but, unusual_case
from tests.support.oracle import BF16, F16, F32, FP8, assert_same, f64

pytestmark = [pytest.mark.has_cpu_kernel, pytest.mark.has_portable_kernel]

DECODE = {
    "tile_edges": {"lengths": [0, 1, 127, 128, 129], "heads": (4, 1), "page_size": 64, "dims": (128, 128)},
    "one_long_beside_short": {"lengths": [3, 2900], "heads": (8, 1), "page_size": 256, "dims": (128, 128)},
    "nine_over_three": {"lengths": [83, 200], "heads": (9, 3), "dtype": F32},
    "one_head_each": {"lengths": [150], "heads": (2, 2), "page_size": 32, "dims": (256, 256)},
    "more_heads_than_a_tile": {"lengths": [70], "heads": (71, 1), "page_size": 128},
    "odd": {"lengths": [83, 4], "heads": (3, 3), "page_size": 5, "dims": (20, 20), "dtype": F32},
    "smaller_values": {"lengths": [90], "heads": (2, 1), "page_size": 48, "dims": (192, 128)},
    "larger_values": {"lengths": [90], "heads": (2, 1), "page_size": 32, "dims": (32, 160)},
    "wide_queries": {"lengths": [140], "page_size": 64, "dtype": F32, "kv_dtype": BF16},
}


@pytest.mark.parametrize("case", unusual_but(["tile_edges"], DECODE))
def test_decode(implementation, case):
    check(problem(**DECODE[case]))


@pytest.mark.parametrize(("dtype", "heads", "head_dim"), [(BF16, (3, 1), 128), unusual_case(F32, (3, 1), 32)])
def test_mixed_batch_of_prefill_decode_and_idle(implementation, dtype, heads, head_dim):
    q, *rest = problem([650, 83, 40, 7], 83, heads, 64, (head_dim, head_dim), dtype)
    q_lengths = [70, 83, 1, 0]
    for b, count in enumerate(q_lengths):
        q[b, count:] = np.nan
    check((q, *rest), q_lengths=q_lengths)


@pytest.mark.kernel
@in_ci
def test_the_gpu_kernel_without_overlap():
    with running("gpu"), jaxops.use_implementation(jaxops.Tuned("gpu", overlap=0)):
        check(problem([650], 40, (2, 1), 64))


@unusual
def test_long_prefill(implementation):
    check(problem([1030], 1024, (2, 1), 128, (128, 128)), window=130, sinks=F32([1, -1]))


@unusual
def test_a_short_chunk_over_a_long_history(implementation):
    check(problem([1200], 40, (2, 1), 128), sinks=F32([3, 0]))


OPTIONS = {
    "not_causal_with_soft_cap": {"causal": False, "soft_cap": 1.5, "scale": -0.3},
    "window_with_sinks": {"window": 150, "sinks": F32([4, -np.inf, -2, 30])},
    "window_of_one": {"window": 1},
}


@unusual
@pytest.mark.parametrize("queries", [1, 35])
@pytest.mark.parametrize("option", OPTIONS)
def test_options(implementation, option, queries):
    check(problem([400, 20, 0], queries, (4, 1), 64), **OPTIONS[option])


@pytest.mark.parametrize(("queries", "fp8"), [(1, FP8), unusual_case(40, jax.numpy.float8_e5m2)])
def test_fp8_pages_with_scales(implementation, queries, fp8):
    args = problem([700, 33], queries, page_size=32, dims=(128, 128), kv_dtype=fp8)
    check(args, k_scale=F32([0.5, 1.5]), v_scale=0.25)


@unusual
def test_float16_runs_or_is_refused_by_name(implementation):
    args = problem([150], 3, dtype=F16)
    if implementation == "tpu":
        with pytest.raises(jaxops.UnsupportedError, match="float16"):
            jaxops.paged_attention(*args)
    else:
        check(args)


@unusual
def test_highest_precision_keeps_float32(implementation):
    with jax.default_matmul_precision("highest"):
        check(problem([100], 4, dtype=F32), tolerance=2e-6)


@pytest.mark.parametrize("causal", [unusual_case(True), False])
def test_stale_rows_of_the_last_page_are_not_attended(implementation, causal):
    v = F32([1, 3, np.nan, np.inf]).reshape(1, 1, 4, 1)
    out = jaxops.paged_attention(np.zeros((1, 1, 1, 1), F32), v, v, [[0]], [2], causal=causal)
    assert_same(out.ravel(), [2])


@pytest.mark.parametrize("kv_dtype", [BF16, unusual_case(FP8)])
def test_missing_pages_are_not_attended(implementation, kv_dtype):
    q, k, v, table, _ = problem([300, 40, 20], 2, (2, 1), kv_dtype=kv_dtype)
    for b, entry, missing in ((0, 1, -1), (0, 11, len(k)), (1, 2, -5), (2, 0, 2**31 - 1), (2, 1, -1)):
        k[table[b, entry]] = v[table[b, entry]] = np.nan
        table[b, entry] = missing
    check((q, k, v, table, np.array([300, 10**6, 20])))


@unusual
def test_tokens_behind_the_window_may_be_stale_or_given_back(implementation):
    q, k, v, table, lengths = problem([300], 2)
    k[table[0, :17]] = v[table[0, :17]] = np.nan
    table[0, :16] = -1
    check((q, k, v, table, lengths), window=27)


@pytest.mark.parametrize("implementation", ["xla", "cpu"], indirect=True)
def test_the_time_of_a_small_window_does_not_grow_with_the_sequence(implementation):
    """A pass over the long sequence would take 32 times as long as one over the short."""
    q, pages = jax.numpy.ones((4, 1, 8, 64)), jax.numpy.ones((1, 2, 64, 64))
    table = jax.numpy.zeros((4, 512), int)
    attend = jax.jit(lambda q, pages, table, n: jaxops.paged_attention(q, pages, pages, table, n, window=64))

    def seconds(length):
        return min(
            timeit.repeat(lambda: attend(q, pages, table, length).block_until_ready(), repeat=50, number=1)
        )

    assert seconds(32 * 1024) < 5 * seconds(1024)


@unusual
@pytest.mark.parametrize("scale", [40.0, 3e12, 0.0])
def test_logits_of_any_size_do_not_overflow(implementation, scale):
    check(problem([300], 1, dtype=BF16), scale=scale)


@unusual
@pytest.mark.parametrize("size", [2.0**60, 2.0**-60])
def test_queries_past_the_range_of_float16_meet_fp8_pages(implementation, size):
    q, *rest = problem([300], 1, dims=(96, 96), kv_dtype=FP8)
    q[:, :, 1:] *= BF16(size)
    check((q, *rest), scale=0.1 / size)


@unusual
@pytest.mark.parametrize("options", [{"causal": False}, {"window": 9, "sinks": F32([0, 1, 2, 3])}])
def test_packed_queries_match_padded_ones(implementation, options):
    q_lengths = [1, 40, 0, 3]
    q, *rest = problem([140, 60, 5, 3], 41, (4, 1))
    want = oracle.paged_attention(q, *rest, q_lengths=q_lengths, **options)

    def pack(x):  # Row 40 is padding in every sequence, and stands for the unowned rows at both ends.
        return np.concatenate([x[0, 40:], *(x[b, :n] for b, n in enumerate(q_lengths)), x[1, 40:]])

    offsets = 1 + np.cumsum([0, *q_lengths])
    got = jaxops.paged_attention(pack(q), *rest, q_offsets=offsets, return_lse=True, **options)
    assert_close(got, [pack(x) for x in want], BF16)


@unusual
def test_a_traced_layer_is_read(implementation):
    q, k, v, table, lengths = problem([50, 20])
    stacks = [np.stack([np.full_like(x, np.nan), x]) for x in (k, v)]
    attend = jax.jit(
        lambda layer: jaxops.paged_attention(q, *stacks, table, lengths, layer=layer, return_lse=True)
    )
    assert_close(attend(1), oracle.paged_attention(q, k, v, table, lengths), BF16)
    assert_same(attend(2)[0], np.zeros(q.shape))


@unusual
def test_repeat_runs_give_the_same_bits(implementation):
    args = problem([700, 9], heads=(2, 1), page_size=128)
    assert_same(jaxops.paged_attention(*args), jaxops.paged_attention(*args))


def test_the_gradient_is_refused(implementation):
    q, *rest = problem([5], dtype=F32)
    with pytest.raises(TypeError, match="for inference"):
        jax.grad(lambda q: jaxops.paged_attention(q, *rest).sum())(q)


@unusual
def test_generated_problems(for_examples):
    @for_examples
    def _(data):
        lengths = data.draw(st.lists(st.integers(0, 150), max_size=3))
        queries, groups, ratio = (data.draw(st.integers(*span)) for span in ((0, 20), (1, 2), (1, 5)))
        page_size, head_dim = (
            data.draw(st.sampled_from([3, 16, 24, 64])),
            data.draw(st.sampled_from([8, 64, 96])),
        )
        q_lengths = [data.draw(st.integers(0, queries)) for _ in lengths]
        window = data.draw(st.none() | st.integers(1, 200))
        args = problem(lengths, queries, (groups * ratio, groups), page_size, (head_dim, head_dim))
        check(args, q_lengths=q_lengths, window=window)


@unusual
@pytest.mark.kernel
def test_decode_agrees_with_jaxs_own_tpu_kernel():
    q, k, v, table, lengths = problem([200, 77], heads=(16, 2), dims=(128, 128))
    k, v = (np.nan_to_num(x.astype(F32)).astype(BF16) for x in (k, v))  # It lets a stale NaN through.
    with running("tpu"), contextlib.ExitStack() as stack:
        from jax.experimental.pallas import tpu as pltpu
        from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

        got = jaxops.paged_attention(q, k, v, table, lengths, scale=1.0)
        stack.enter_context(jax.numpy_dtype_promotion("standard"))
        stack.enter_context(jax.numpy_rank_promotion("allow"))
        if jax.default_backend() != "tpu":
            stack.enter_context(pltpu.force_tpu_interpret_mode())
        pages = (k.swapaxes(0, 1), v.swapaxes(0, 1))
        want = paged_attention(q[:, 0], *pages, np.int32(lengths), table.clip(0), pages_per_compute_block=7)
    np.testing.assert_allclose(f64(got[:, 0]), f64(want), atol=3e-2)
