import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxops
from tests.support import sparse_oracle as oracle
from tests.support.indexer_oracle import DEEPSEEK, assert_near
from tests.support.marks import unusual, usual_on
from tests.support.oracle import BF16, F16, F32, f64, normal
from tests.support.sparse_checks import assert_agrees, run, tile
from tests.support.sparse_oracle import operands

pytestmark = pytest.mark.has_portable_kernel


@pytest.mark.parametrize(
    ("heads", "dims", "dtype", "latent"),
    [
        ((6, 2), (64, 64), F32, False),
        pytest.param((72, 1), (576, 512), BF16, True, marks=usual_on("xla", "gpu", "tpu")),
        pytest.param((3, 3), (20, 36), F32, False, marks=unusual),
        pytest.param((4, 2), (96, 40), F32, True, marks=unusual),
        pytest.param((16, 2), (192, 128), BF16, False, marks=unusual),
        pytest.param((4, 2), (256, 256), BF16, False, marks=unusual),
    ],
)
def test_forward_and_backward_with_sinks_repeats_and_empty_tiles(implementation, heads, dims, dtype, latent):
    size = tile(implementation)
    q, k, v, indices = operands(1, 3, 2 * size, 4 * size + 3, heads, dims, dtype, latent)
    indices[0, 0, :size] = indices[0, 1, size + 1 :] = indices[0, 2] = -1
    assert_agrees(q, k, v, indices, normal(6, heads[0]))


@pytest.mark.parametrize("kernel", [pytest.param("tpu", marks=pytest.mark.kernel)], indirect=True)
@pytest.mark.parametrize("resident", [0, 1])
def test_a_tpu_moves_rows_either_way_for_several_sequences(kernel, resident):
    with jaxops.use_implementation(jaxops.Tuned("tpu", resident=resident)):
        assert_agrees(*operands(2, 2, 11, 11))


@unusual
def test_float16_and_mixed_types(implementation):
    q, k, v, indices = operands(2, 2, 9, 5, dtype=F16)
    if implementation == "tpu":
        with pytest.raises(jaxops.UnsupportedError, match="float16"):
            jaxops.sparse_attention(q, k, v, indices)
    else:
        assert_agrees(q, k, v, indices)
    assert_agrees(q.astype(F32), k.astype(BF16), v.astype(BF16), indices, deterministic=False)


@unusual
def test_any_sizes(for_examples):
    def check(data):
        batch, queries, keys, slots, groups, ratio = (
            data.draw(st.integers(1, n)) for n in (2, 3, 20, 17, 3, 3)
        )
        dim = data.draw(st.integers(1, 70))
        latent, dims = data.draw(st.booleans()), (dim, data.draw(st.integers(1, dim)))
        assert_agrees(
            *operands(batch, queries, keys, slots, (groups * ratio, groups), dims, F32, latent),
            0.5 + np.zeros(groups * ratio, F32),
        )

    for_examples(check)


@unusual
def test_matches_deepseek_v32(implementation):
    q, k, v, dout = (DEEPSEEK[f"attn_{name}"] for name in ("q", "k", "v", "dout"))
    out, _, *gradients = run(q, k, v, DEEPSEEK["indices"], dout, scale=DEEPSEEK["attn_scale"])
    assert_near([out, *gradients], [DEEPSEEK[f"attn_{name}"] for name in ("out", "dq", "dk", "dv")], 1e-4)


@unusual
def test_with_every_key_it_is_dense_attention(implementation):
    q, k, v, _ = operands(2, 7, 7, 1, dims=(16, 16))
    indices, dout = np.broadcast_to(np.where(np.tri(7, 9), np.arange(9), -1), (2, 7, 9)), normal(4, q.shape)
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
        dense, backward = jax.vjp(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True), q, k, v)
        expected = [f64(x) for x in (dense, *backward(dout))]
    out, _, *gradients = run(q, k, v, indices, dout)
    assert_near([out, *gradients], expected, 1e-4)


def test_empty_slots_and_rows_take_no_part_whatever_they_hold(implementation):
    size, nan = tile(implementation), np.nan
    indices = np.full((2, 2, size + 4), -1)
    indices[1, 0, -1], indices[1, 0, 0] = 1, 3
    q, dout = (np.array([[nan, nan], [1, nan]], F32)[..., None, None] for _ in range(2))
    k, v = (np.array([[nan] * 3, [first, 20, np.inf]], F32)[..., None, None] for first in (nan, 10))
    out, lse, dq, dk, dv = (np.asarray(x).squeeze().tolist() for x in run(q, k, v, indices, dout))
    assert out == [[0, 0], [20, 0]] and dq == [[0, 0], [0, 0]] and dk == [[0, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(dv, [[0, 0, 0], [0, 1, 0]], rtol=1e-5)
    np.testing.assert_allclose(lse, [[-np.inf, -np.inf], [20, -np.inf]], rtol=1e-6)


@unusual
def test_two_halves_merge_by_their_lse_to_the_whole_with_its_gradients(implementation):
    q, k, v, indices = operands(1, 2, 12, 10)
    dout = normal(4, (1, 2, 4, 16))

    def merged(q, k, v):
        parts = [jaxops.sparse_attention(q, k, v, x, return_lse=True) for x in np.split(indices, 2, 2)]
        outs, lses = (jnp.stack(x) for x in zip(*parts, strict=True))
        return (outs * jax.nn.softmax(lses, 0)[..., None]).sum(0)

    out, backward = jax.vjp(merged, q, k, v)
    expected = [
        oracle.sparse_attention(q, k, v, indices)[0],
        *oracle.sparse_attention_grad(q, k, v, indices, dout),
    ]
    assert_near([out, *backward(dout)], expected, 1e-4)


@unusual
def test_a_key_with_a_tiny_weight_keeps_the_precision_of_its_gradient(implementation):
    q, dout = np.ones((1, 1, 1, 1), BF16), np.full((1, 1, 1, 1), 3, BF16)
    k, v = (np.array(x, BF16).reshape(1, 2, 1, 1) for x in ([0, -40], [1, 5]))
    *_, dk, dv = run(q, k, v, [[[0, 1]]], dout)
    np.testing.assert_allclose(f64([dk[0, 1], dv[0, 1]]).ravel(), np.exp(-40) * np.array([12, 3]), rtol=2e-2)


@unusual
def test_a_nan_in_a_selected_key_shows(implementation):
    q, k, v, _ = operands(1, 2, 4, 1)
    k[0, 1] = np.nan
    out, _, dq, dk, _ = run(q, k, v, [[[0, 1], [2, 3]]], normal(4, (1, 2, 4, 16)))
    for x, spoiled in ((out, [True, False]), (dq, [True, False]), (dk, [True, True, False, False])):
        assert np.isnan(x).any((0, 2, 3)).tolist() == spoiled


@unusual
def test_many_chunks_count_each_query_once_and_repeat_their_bits(implementation):
    sizes = {"gpu": (2, 7, 9, 5), "tpu": (2, 7, 9, 5)}.get(implementation, (2, 37, 50, 600))
    args = operands(*sizes)
    assert_agrees(*args)
    dout = normal(4, (*sizes[:2], 4, 16))
    for first, second in zip(run(*args, dout), run(*args, dout), strict=True):
        np.testing.assert_array_equal(first, second)


@unusual
def test_the_scales_gradient_and_second_derivatives_follow_finite_differences(implementation):
    q, k, v, indices = operands(1, 2, 9, 6)
    dout, step = normal(4, (1, 2, 4, 16)), 1e-5

    def expected(scale):
        return (oracle.sparse_attention(q, k, v, indices, scale)[0] * dout).sum()

    slope = jax.grad(lambda scale: (jaxops.sparse_attention(q, k, v, indices, scale=scale) * dout).sum())
    for scale in (0.3, 0.0):
        below, at, above = (expected(scale + x) for x in (-step, 0, step))
        wanted = (above - below) / (2 * step), (above - 2 * at + below) / step**2
        np.testing.assert_allclose(jax.value_and_grad(slope)(scale), wanted, rtol=2e-3)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
@pytest.mark.usefixtures("quick_compiles")
def test_an_empty_axis_gives_zeros_and_the_sinks(sizes):
    q, k, v, indices = operands(*sizes)
    sinks, shape = normal(6, 4), (*sizes[:2], 4)
    out, lse, *gradients, dsinks = run(q, k, v, indices, np.ones((*shape, 16), F32), 1.0, sinks)
    np.testing.assert_array_equal(lse, np.broadcast_to(sinks, shape))
    np.testing.assert_array_equal(dsinks, np.full(4, sizes[0] * sizes[1]))
    assert [x.shape for x in (out, *gradients)] == [(*shape, 16), q.shape, k.shape, v.shape]
    assert not any(x.any() for x in (out, *gradients))


@pytest.mark.usefixtures("quick_compiles")
def test_scratch_does_not_grow_with_the_queries():
    def scratch(queries):
        shapes = [(1, queries, 16, 128), (1, 4096, 1, 128), (1, queries, 16, 64)]
        q, k, dout = (jax.ShapeDtypeStruct(shape, F32) for shape in shapes)
        step = jax.jit(lambda q, k, indices, dout: run(q, k, 64, indices, dout, implementation="xla"))
        compiled = step.lower(q, k, jax.ShapeDtypeStruct((1, queries, 512), jnp.int32), dout).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(65536) < 65536 * 16 * 64  # A quarter of the output.


def test_the_gradient_of_an_output_that_is_summed_in_chunks():
    q, k, v, indices = operands(2, 129, 5, 3, (8, 1), (128, 128))
    dout = normal(4, q.shape)
    expected = oracle.sparse_attention_grad(q, k, v, indices, dout)
    assert_near(run(q, k, v, indices, dout, implementation="xla")[2:], expected, 1e-4)


Q, K, V, INDICES = operands(2, 3, 5, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, r"q has shape \(3, 4, 32\); expected \[B, T, H, D\]"),
        ({"q": Q[:, :, :3]}, "q has 3 heads, which is not a multiple of the 2 in k"),
        ({"k": K[:, :, 0]}, r"k has shape .* expected \[B, S, G, D\], here \[2, S, G, 32\]"),
        ({"k": K.astype(jnp.float8_e4m3fn)}, "k is float8_e4m3fn"),
        ({"v": V[:, :4]}, "v has shape .* only the last axis may differ"),
        ({"v": 33}, "v is 33, but the keys have only 32 channels"),
        ({"v": 0}, "v is 0; expected at least 1"),
        ({"v": None}, "v is a NoneType"),
        ({"indices": INDICES[:, :, None]}, r"indices has shape .* expected \[B, T, K\]"),
        ({"indices": INDICES.astype(F32)}, "indices is float32; expected integers"),
        ({"sinks": np.ones(2)}, r"sinks is .* expected a real scalar or \[4\]"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.sparse_attention(**{"q": Q, "k": K, "v": V, "indices": INDICES} | change)


def test_a_traced_number_of_channels_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"v is traced, but must be static.*static_argnames"):
        jax.jit(jaxops.sparse_attention)(Q, K, 16, INDICES)
