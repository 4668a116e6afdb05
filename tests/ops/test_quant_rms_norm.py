import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.devices import A100, H100, V5E, on
from tests.support.implementations import running, skip_if_jax_is_too_old_for
from tests.support.marks import unusual
from tests.support.oracle import BF16, F16, F32, FP8, assert_same, f64, normal

INT8 = np.int8


def normalized(x, gamma, beta=None, eps=1e-5):
    x = f64(x)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * f64(gamma) + (
        0 if beta is None else f64(beta)
    )


def rounded(real, dtype):
    return f64(np.clip(real, -448, 448).astype(FP8)) if dtype == FP8 else np.clip(np.rint(real), -128, 127)


def assert_rounds(got, real, dtype):
    """Equal to `real` rounded, except within float32's error of a tie, where either neighbour will do."""
    assert (got.shape, got.dtype) == (real.shape, dtype)
    slack = 1e-4 + 2e-6 * np.abs(real)
    low, high = rounded(real - slack, dtype), rounded(real + slack, dtype)
    np.testing.assert_array_equal(f64(got), np.clip(np.nan_to_num(f64(got)), low, high))


def rows_of_many_sizes(seed, shape, dtype):
    """A row that took another's norm or scale would be far off."""
    return (normal(seed, shape) * np.exp(2 * normal(9, (*shape[:-1], 1)))).astype(dtype)


def check(shape, dtype, out, form):
    width = shape[-1]
    x = total = rows_of_many_sizes(0, shape, dtype)
    gamma = normal(1, width, F32 if "channels" in form else dtype)
    beta = None if "plain" in form else normal(2, (1, width), gamma.dtype)
    terms, name = [x], "dynamic_quant_rms_norm" if "dynamic" in form else "quant_rms_norm"
    if "add" in form:
        terms, name = [x, rows_of_many_sizes(3, shape, F32 if "float32" in form else dtype)], f"add_{name}"
        total = (x.astype(F32) + terms[1].astype(F32)).astype(terms[1].dtype)
    y = normalized(total, gamma, beta).reshape(shape)
    if "dynamic" in form:
        results = getattr(jaxops, name)(*terms, gamma, beta, dtype=out)
        scale, offset = np.abs(y).max(-1, keepdims=True) / (448 if out == FP8 else 127), None
        assert (results[1].shape, results[1].dtype) == (scale.shape, F32)
        np.testing.assert_allclose(results[1], scale, rtol=3e-6, atol=1e-9)
    else:
        size = width if "channels" in form else 1
        scale = np.linspace(0.02, 0.05, size, dtype=F32)
        offset = None if "plain" in form else (np.arange(size) % 7 - 3).astype(INT8)
        results = jax.tree.leaves(getattr(jaxops, name)(*terms, gamma, beta, scale, offset, dtype=out))
    assert len(results) == len(terms) + ("dynamic" in form)
    assert_rounds(results[0], y / scale + (0 if offset is None else offset), out)
    if "add" in form:
        chex.assert_type(results[-1], total.dtype)
        assert_same(results[-1], total)


@pytest.mark.parametrize(
    ("shape", "dtype", "out", "form"),
    [
        ((19, 576), BF16, INT8, "dynamic"),
        ((2, 5, 1000), F32, INT8, "channels"),
        ((131, 4096), BF16, INT8, "add dynamic plain"),
        ((7168,), BF16, FP8, "add"),
        ((2, 16_424), BF16, FP8, "add float32 dynamic"),
        ((70, 83), F32, FP8, "plain"),
        pytest.param((33, 32_768), BF16, INT8, "channels", marks=unusual),
        pytest.param((5, 2880), BF16, INT8, "add channels", marks=unusual),
        pytest.param((405, 576), BF16, INT8, "dynamic", marks=unusual),
        pytest.param((16, 3, 128), F32, FP8, "dynamic", marks=unusual),
        pytest.param((2100, 2), BF16, INT8, "dynamic plain", marks=unusual),
        pytest.param((1, 1), F32, FP8, "add dynamic", marks=unusual),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_agrees_with_float64(implementation, shape, dtype, out, form):
    check(shape, dtype, out, form)


@pytest.mark.parametrize(("out", "form"), [(FP8, "add dynamic"), (INT8, "channels")])
def test_a_cpu_takes_a_large_input_in_chunks(out, form):
    with running("xla"):
        check((3, 347, 4099), BF16, out, form)


def test_a_cpu_holds_no_wide_copy_of_a_large_input_or_of_its_fp8_result():
    x = jax.ShapeDtypeStruct((4096, 4096), F32)
    fn = jax.jit(lambda x: jaxops.dynamic_quant_rms_norm(x, jnp.ones(4096), dtype=FP8))
    with jax.default_device(jax.devices("cpu")[0]):
        assert fn.lower(x).compile().memory_analysis().temp_size_in_bytes < 1.5 * x.size


@unusual
def test_the_worked_example(implementation):
    got = jaxops.quant_rms_norm([3.0, 4.0] * 4, [1] * 8, [0] * 8, 0.1, 2)
    assert_same(got, [10, 13] * 4)


def quantized(real, dtype):
    """Rows of ones normalise to gamma exactly, so this shows the rounding alone."""
    return jaxops.quant_rms_norm(np.ones(len(real), F32), F32(real), None, 1, None, eps=0, dtype=dtype)


def test_int8_ties_go_to_even_the_ends_saturate_and_nan_is_0(implementation):
    real = [
        0.5,
        1.5,
        2.5,
        -0.5,
        -1.5,
        126.5,
        127.5,
        -128.5,
        300,
        -300,
        1e30,
        np.inf,
        -np.inf,
        np.nan,
        0.51,
        0,
    ]
    assert_same(quantized(real, INT8), [0, 2, 2, 0, -2, 126, 127, -128, 127, -128, 127, 127, -128, 0, 1, 0])


@pytest.mark.parametrize("width", [1024, 1023], ids=["in pairs", "one by one"])
def test_fp8_rounds_to_the_nearest_and_saturates(implementation, width):
    exact = np.arange(127, dtype=np.uint8).view(FP8).astype(F32)
    ties = (exact[:-1] + exact[1:]) / 2
    sizes = np.concatenate([exact, ties, ties * 1.001, ties * 0.999, [465, 1000, np.inf, np.nan]])
    real = np.resize(np.concatenate([sizes, -sizes]), width)
    assert_same(quantized(real, FP8), rounded(real, FP8))


def test_float16_squares_do_not_overflow(implementation):
    args = (np.full((2, 64), 3000, F16), np.ones(64, F16), None, 0.125, None)
    if implementation == "tpu":
        with pytest.raises(jaxops.UnsupportedError, match="float16"):
            jaxops.quant_rms_norm(*args)
    else:
        assert_same(jaxops.quant_rms_norm(*args), np.full((2, 64), 8))


def test_float32_parameters_keep_their_precision_beside_bfloat16(implementation):
    gamma, beta = np.full(64, 1 + 2**-8, F32), np.full(64, -1, F32)
    got = jaxops.quant_rms_norm(np.ones((2, 64), BF16), gamma, beta, 2**-12, None, eps=0)
    assert_same(got, np.full((2, 64), 16))


@pytest.mark.parametrize("eps", [0, 3])
def test_rows_of_zeros_nan_and_inf_affect_only_themselves(implementation, eps):
    x, gamma = normal(0, (5, 40)), normal(1, 40)
    x[1], x[2, 7], x[3, 39] = 0, np.nan, np.inf
    values, scale = map(np.asarray, jaxops.dynamic_quant_rms_norm(x, gamma, eps=eps))
    assert_same(values[1:4], np.zeros((3, 40)))
    assert 0 < scale[1, 0] < np.inf and np.isnan(scale[2:4]).all()
    assert_rounds(values[::4], normalized(x[::4], gamma, eps=eps) / scale[::4], INT8)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_arrays(implementation, shape):
    x = np.zeros(shape, F32)
    values, scale, total = jaxops.add_dynamic_quant_rms_norm(x, x, np.ones(shape[1], F32))
    assert (values.shape, scale.shape, total.shape) == (shape, (shape[0], 1), shape)
    assert (np.asarray(scale) > 0).all()


@unusual
def test_jit_and_vmap_with_a_traced_eps(implementation):
    x, gamma, eps = normal(0, (2, 3, 16)), normal(1, 16), F32([0.5, 2])
    fn = jax.vmap(lambda x, eps: jaxops.quant_rms_norm(x, gamma, None, 0.03125, None, eps=eps))
    assert_rounds(jax.jit(fn)(x, eps), normalized(x, gamma, eps=eps[:, None, None]) * 32, INT8)


@unusual
def test_the_scale_and_the_sum_have_derivatives(implementation):
    x, gamma, direction = normal(0, (2, 16)), normal(1, 16), normal(2, (2, 16))

    def loss(x):
        _, scale, total = jaxops.add_dynamic_quant_rms_norm(x, x, gamma)
        return 127 * scale.sum() + total.sum()

    def exact(x):
        return np.abs(normalized(2 * x, gamma)).max(-1).sum() + 2 * x.sum()

    slope = (exact(x + 1e-6 * f64(direction)) - exact(x - 1e-6 * f64(direction))) / 2e-6
    np.testing.assert_allclose(np.vdot(jax.grad(loss)(x), direction), slope, rtol=1e-4)


def test_fp8_results_have_no_derivative():
    with pytest.raises(TypeError, match="cannot be differentiated through float8"):
        jax.grad(lambda x: jaxops.dynamic_quant_rms_norm(x, x, dtype=FP8)[1].sum())(jnp.ones(4))


def test_a_kernel_refuses_a_row_that_it_cannot_hold(kernel):
    with pytest.raises(jaxops.UnsupportedError, match="32769 channels"):
        jaxops.dynamic_quant_rms_norm(np.ones(32769, F32), np.ones(32769, F32))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("device", "shape", "dynamic", "implementation", "reason"),
    [
        (H100, (64, 4096), False, "xla", "reads x once"),
        (H100, (64, 4096), True, "gpu", "supports"),
        (A100, (1, 4096), False, "gpu", "supports"),
        (H100, (64, 65536), True, "xla", "limit is 32768"),
        (V5E, (64, 1, 4096), False, "tpu", "supports"),
        (V5E, (4096, 576), False, "xla", "would copy x"),
    ],
)
def test_the_automatic_choice(device, shape, dynamic, implementation, reason):
    skip_if_jax_is_too_old_for("gpu")
    args = (jax.ShapeDtypeStruct(shape, BF16), np.ones(shape[-1], F32), None)
    fn, rest = (jaxops.dynamic_quant_rms_norm, ()) if dynamic else (jaxops.quant_rms_norm, (1, None))
    with on(device):
        (choice,) = jaxops.explain(fn, *args, *rest)
    assert choice.implementation == implementation and reason in choice.reason


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((2, 4), np.int32)}, "x is int32"),
        ({"x": 1.0}, "x is a scalar"),
        ({"residual": None}, "residual is a NoneType"),
        ({"residual": np.ones(4, F32)}, r"residual has shape \(4,\); expected that of x, \(2, 4\)"),
        ({"gamma": np.ones(2)}, r"gamma has shape \(2,\) but x has \(2, 4\); expected \[4\] or \[1, 4\]"),
        ({"gamma": None}, "gamma is a NoneType"),
        ({"beta": np.ones((2, 4))}, r"beta has shape \(2, 4\)"),
        ({"scale": None}, "scale is a NoneType"),
        ({"scale": np.ones((2, 1))}, r"scale has shape \(2, 1\) .* one element, \[4\]"),
        ({"offset": 1j}, "offset is complex64"),
        ({"eps": -1e-5}, "eps is -"),
        ({"eps": np.nan}, "eps is nan"),
        ({"eps": [1e-5]}, r"eps has shape \(1,\)"),
        ({"dtype": np.uint8}, "dtype is .*uint8"),
        ({"dtype": "fp8"}, "dtype is 'fp8'"),
    ],
)
def test_bad_input_is_named(changes, message):
    x = np.ones((2, 4), F32)
    good = {"x": x, "residual": x, "gamma": x[0], "beta": x[0], "scale": 1, "offset": 0}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.add_quant_rms_norm(**good | changes)
