import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.devices import H100, V5E, on
from tests.support.implementations import skip_if_jax_is_too_old_for
from tests.support.marks import unusual
from tests.support.oracle import BF16, F16, F32, FP8, assert_same, f64, normal


def whole_numbers(shape, dtype, seed=0):
    """Their sums are exact in float32 in any order, so one element missed or counted twice shows."""
    low = 1 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -100
    numbers = np.random.default_rng(seed).integers(low, 101, shape)
    return numbers > 0 if dtype is bool else numbers.astype(dtype)


def assert_matches_numpy(x, axis, **options):
    got = jaxops.sum(x, axis, **options)
    want = jax.eval_shape(lambda: jnp.sum(x, axis, **options))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert_same(got, f64(x).sum(axis).astype(want.dtype).reshape(want.shape))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((600_011,), None, F32),
        ((5, 70_003), -1, F32),
        ((4200, 72), 1, BF16),
        ((2100, 328), 0, BF16),
        ((3, 5, 9, 130), (2, 0), np.int32),
        ((3, 7, 10, 136), (1, 3), np.int8),
        pytest.param((136, 4096), None, BF16, marks=unusual),
        pytest.param((1 << 15,), 0, np.uint8, marks=unusual),
        pytest.param((2, 20_000), 0, BF16, marks=unusual),
        pytest.param((70, 32, 256), 0, np.int16, marks=unusual),
        pytest.param((9001, 3), 0, F32, marks=unusual),
        pytest.param((2, 3, 4, 5, 6), (0, 2, 4), np.uint32, marks=unusual),
    ],
)
def test_each_element_counts_once(implementation, shape, axis, dtype):
    assert_matches_numpy(whole_numbers(shape, dtype), axis, **{"dtype": F32} if dtype is BF16 else {})


def test_bool_is_counted(implementation):
    assert_matches_numpy(whole_numbers((3, 300), bool), 1, keepdims=True)


def test_bfloat16_accumulates_in_float32(implementation):
    x = np.zeros((2, 4096), BF16)
    x[0], x[1, [0, 1, -1]] = 1, [65536, 1, -65536]
    got = jaxops.sum(x, 1)
    chex.assert_type(got, BF16)
    assert_same(got, [4096, 1])


def test_float16_partial_sums_do_not_overflow(implementation):
    x = np.repeat(F16([60000, -60000]), 65536)[::16]
    if implementation == "tpu":
        with pytest.raises(jaxops.UnsupportedError, match="float16"):
            jaxops.sum(x)
    else:
        assert_same(jaxops.sum(x), 0)


def test_partial_sums_between_blocks_keep_32_bits(implementation):
    x = np.zeros(1 << 20, BF16)
    x[[0, 1, -1]] = 65536, 1, -65536
    assert_same(jaxops.sum(x), 1)


@pytest.mark.parametrize(
    ("x", "dtype", "want"),
    [
        (F32([1 + 2**-9, -1]), BF16, 0),
        pytest.param(F32([1.75, 1.75, -0.5]), np.int32, 2, marks=unusual),
        pytest.param(np.int32([100, 100, 256]), np.int8, -56, marks=unusual),
        pytest.param(np.int32([257, -256]), BF16, 0, marks=unusual),
        pytest.param(np.uint32([2**31, 2**31]), F32, 2**32, marks=unusual),
        pytest.param(np.array([448, 448], FP8), F32, 896, marks=unusual),
    ],
)
def test_the_input_is_cast_first(implementation, x, dtype, want):
    got = jaxops.sum(x, dtype=dtype)
    chex.assert_type(got, dtype)
    assert_same(got, want)


def test_sums_with_nothing_to_add(implementation):
    assert_same(jaxops.sum(np.zeros((3, 0), F32), 1), [0, 0, 0])
    assert jaxops.sum(np.zeros((3, 0), F32), 0, keepdims=True).shape == (1, 0)
    assert_matches_numpy(np.int8([[1, 2]]), ())
    assert_matches_numpy(np.int8([[1, 2]]), 0)
    assert_same(jaxops.sum(2.5), 2.5)


def test_nan_and_inf_stay_in_their_own_sums_and_a_repeat_gives_the_same_bits(implementation):
    x = normal(0, (5, 70_003))
    x[1, -1], x[3, 69_000] = np.nan, np.inf
    got = jaxops.sum(x, -1)
    np.testing.assert_allclose(got, f64(x).sum(-1), atol=1e-3)
    assert np.asarray(got).tobytes() == np.asarray(jaxops.sum(x, -1)).tobytes()


def test_forward_and_reverse_derivatives(implementation):
    x, tangent, cotangent = normal(0, (3, 4, 5)), normal(1, (3, 4, 5)), normal(2, (4,))
    fn = lambda x: jaxops.sum(x, (0, 2))  # noqa: E731
    out, push = jax.linearize(fn, x)
    np.testing.assert_allclose(out, f64(x).sum((0, 2)), atol=1e-5)
    np.testing.assert_allclose(push(tangent), f64(tangent).sum((0, 2)), atol=1e-5)
    assert_same(jax.vjp(fn, x)[1](cotangent)[0], np.broadcast_to(cotangent[:, None], x.shape))


@unusual
def test_vmap(implementation):
    x = whole_numbers((6, 3, 40), F32)
    assert_same(jax.vmap(jax.vmap(jaxops.sum), 1)(x), f64(x).sum(2).T)


@unusual
def test_generated_shapes_axes_and_types(for_examples):
    @for_examples
    def _(data):
        shape = data.draw(st.lists(st.sampled_from([3, 1, 2, 8, 17, 33]), min_size=1, max_size=3))
        shape.append(data.draw(st.sampled_from([129, 1, 2, 7, 64, 200])))
        axis = tuple(data.draw(st.sets(st.integers(-len(shape), -1), min_size=1)))
        dtype = data.draw(st.sampled_from([F32, BF16, np.int8, np.uint16, np.int32, bool]))
        assert_matches_numpy(whole_numbers(shape, dtype), axis, keepdims=data.draw(st.booleans()))


@pytest.mark.parametrize("dtype", [np.complex64, FP8, bool])
def test_other_result_types_run_in_xla(dtype):
    assert np.asarray(jaxops.sum(np.ones(2, dtype), dtype=dtype)) == np.asarray(2).astype(dtype)


def test_kernels_refuse_other_result_types(kernel):
    for dtype in (np.complex64, FP8, bool):
        with pytest.raises(jaxops.UnsupportedError, match=np.dtype(dtype).name):
            jaxops.sum(np.ones(2, dtype), dtype=dtype)


def test_64_bit_mode_widens_as_jnp_does():
    with jax.enable_x64():
        assert_matches_numpy(np.int32([2**31 - 1, 2**31 - 1]), None)
        assert_matches_numpy(np.float64([1, 2**-40]), None)


@pytest.mark.kernel
@pytest.mark.parametrize("device", [H100, V5E])
def test_the_automatic_choice_is_xla_and_an_axis_past_32_bits_is_refused(device):
    skip_if_jax_is_too_old_for("gpu")
    prime = jax.ShapeDtypeStruct((2**31 + 11,), F32)
    with on(device):
        (choice,) = jaxops.explain(jaxops.sum, jax.ShapeDtypeStruct((4096, 4096), F32))
        assert choice.implementation == "xla" and "reads x once" in choice.reason
        with pytest.raises(jaxops.UnsupportedError, match="32-bit"):
            jaxops.explain(jaxops.sum, prime, implementation=device[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "x is a NoneType"),
        ({"axis": 2}, r"axis is 2 but x has only the 2 axes \(2, 3\)"),
        ({"axis": (0, -3)}, r"axis is \(0, -3\)"),
        ({"axis": (1, -1)}, "axis .* twice"),
        ({"axis": 1.0}, "axis is 1.0"),
        ({"axis": True}, "axis is True"),
        ({"axis": "rows"}, "axis is 'rows'"),
        ({"keepdims": "yes"}, "keepdims is 'yes'"),
        ({"dtype": "fp32"}, "dtype is 'fp32'"),
        ({"dtype": str}, "dtype is"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.sum(**{"x": np.ones((2, 3), F32)} | changes)


def test_axes_may_be_any_integers_but_must_be_static():
    x = whole_numbers((2, 3, 4), F32)
    for axis in ([0, -1], np.array([2, 0]), range(0, 3, 2), (np.int8(0), 2)):
        assert_same(jaxops.sum(x, axis), x.sum((0, 2)))
    with pytest.raises(TypeError, match="axis is traced"):
        jax.jit(jaxops.sum)(x, 1)
