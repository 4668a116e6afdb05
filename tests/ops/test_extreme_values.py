"""Values near float32's limits, and terms of very different sizes, give the same result everywhere."""

import jax
import numpy as np
import pytest

import jaxops
from tests.support import indexer_oracle, losses, sparse_checks, sparse_oracle
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_ci, unusual, usual_on
from tests.support.oracle import BF16, F32, assert_same, f64, normal


@pytest.mark.parametrize(
    "cause", ["dy on a slot whose heads are off", "q of a head that is off", "cancelling"]
)
def test_a_large_factor_that_adds_nothing_leaves_the_keys_other_terms_alone(implementation, cause):
    """Both queries select key 0. The first has the large factor."""
    q, k = np.ones((1, 2, 2, 4), BF16), np.ones((1, 2, 4), BF16)
    weights, dy = np.ones((1, 2, 2), F32), np.array([[[1e8], [0.37]]], F32)
    if cause == "cancelling":
        weights[0, 0, 1] = -1
    elif cause.startswith("q"):
        q[0, 0, 0], dy[0, 0] = -1e9, 1
    else:
        q[0, 0] = -1
    args = (q, k, weights, np.zeros((1, 2, 1), int), dy)
    dk = jaxops.lightning_indexer_grad(*args)[1]
    assert_near([dk], indexer_oracle.lightning_indexer_grad(*args)[1:2], 2**-7)


@pytest.mark.parametrize("factor", [2.0**70, 2.0**-70])
@usual_on("xla", "gpu")
def test_sparse_attentions_gradient_follows_its_cotangent(implementation, factor):
    q, k, v, indices = sparse_oracle.operands(1, 3, 40, 24, (4, 1), (64, 64), BF16)
    dout = (factor * normal(4, q.shape)).astype(BF16)
    expected = sparse_oracle.sparse_attention_grad(q, k, v, indices, dout)
    assert_near(sparse_checks.run(q, k, v, indices, dout)[2:], expected, 2e-2)


def test_a_huge_value_with_no_weight_leaves_the_other_keys_gradients_alone(implementation):
    q, k, v, indices = sparse_oracle.operands(1, 3, 40, 24, (4, 1), (64, 64), BF16)
    q[..., 0], k[0, 0, 0, 0], v[0, 0], indices[..., 0] = 1, -1000, 1e9, 0
    dout = normal(4, q.shape, BF16)
    expected = sparse_oracle.sparse_attention_grad(q, k, v, indices, dout)
    assert_near(sparse_checks.run(q, k, v, indices, dout)[2:], expected, 2e-2)


def far_above(what, heads):
    """Options under which the keys' own weights are about `exp(-100)`, and in one query `exp(100)`."""
    if what == "sinks":
        return {"sinks": 100 + normal(6, heads[2])}
    return {"lse": np.array([100, -100, 1000], F32)[None, :, None] + normal(6, heads)}


def near_by(options):
    """The same target, from weights that float64 holds."""
    return {name: x - np.round(x, -2) if name == "lse" else x for name, x in options.items()}


@unusual
@pytest.mark.parametrize("what", ["lse", "sinks"])
def test_the_selected_loss_when_other_keys_take_all_the_weight(implementation, what):
    q, k, _, indices = sparse_oracle.operands(1, 3, 20, 7)
    args, options = (normal(5, indices.shape), indices, q, k), far_above(what, q.shape[:3])
    assert_near(
        losses.selected(*args, **options), sparse_oracle.indexer_kl_loss(*args, **near_by(options)), 1e-3
    )


@unusual
@pytest.mark.parametrize("what", ["lse", "sinks"])
def test_the_warm_up_when_other_keys_take_all_the_weight(implementation, what):
    args = losses.warmup_operands(1, 3, 20, (1, 32), (2, 1))
    options = far_above(what, (1, 3, 2))
    assert_near(
        losses.dense(*args, **options), sparse_oracle.indexer_warmup_loss(*args, **near_by(options)), 1e-3
    )


@pytest.mark.usefixtures("quick_compiles")
def test_under_vmap_one_entry_whose_weights_underflow_is_found():
    q, k, _, indices = sparse_oracle.operands(1, 3, 20, 7)
    args, lse = (normal(5, indices.shape), indices, q, k), normal(6, q.shape[:3])
    got = jax.vmap(lambda lse: jaxops.indexer_kl_loss(*args, lse=lse))(np.stack([lse, lse + 200]))
    assert_near(got, sparse_oracle.indexer_kl_loss(*args, lse=lse)[:1] * 2, 1e-3)


SINKS = np.array([np.inf, 3e38, -3e38, 0], F32)


def assert_sinks_take_all_or_nothing(out, lse, expected):
    """The second query has no key."""
    assert_same(out[0, :, :2], np.zeros(out[0, :, :2].shape))
    assert_same(lse[0, 1], SINKS)
    assert_same(lse[0, 0, :2], SINKS[:2])
    assert_near([out[0, 0, 2:], lse[0, 0, 2:]], [x[0, 0, 2:] for x in expected], 1e-4)


@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize("operator", ["paged", *(pytest.param(x, marks=unusual) for x in ("sparse", "both"))])
@in_ci
def test_sinks_at_the_ends_of_float32(implementation, operator):
    q, k, v, _ = sparse_oracle.operands(1, 2, 8, 1, (4, 1), (32, 32))
    indices, pages = np.array([[range(8), [-1] * 8]]), (k.swapaxes(1, 2), v.swapaxes(1, 2), [[0]], 8)
    options = {"sinks": SINKS, "return_lse": True}
    if operator == "paged":
        got = jaxops.paged_attention(q, *pages, q_lengths=1, **options)
    elif operator == "both":
        got = jaxops.paged_sparse_attention(q, *pages, indices, **options)
    else:
        *got, dq, dk, dv, dsinks = sparse_checks.run(q, k, v, indices, np.ones_like(q), 1.0, SINKS)
        assert all(np.isfinite(x).all() for x in (dq, dk, dv)) and not dq[0, :, :2].any()
        assert dsinks[:3].tolist() == [2, 2, 1]
    with np.errstate(invalid="ignore"):
        assert_sinks_take_all_or_nothing(*got, sparse_oracle.sparse_attention(q, k, v, indices, sinks=SINKS))


@unusual
@pytest.mark.has_portable_kernel
@pytest.mark.parametrize("operator", ["sparse", "range"])
def test_logits_whose_rounding_error_alone_would_overflow(implementation, operator):
    """A compiler may fuse the scale into the subtraction of the maximum, which then is not exactly 0."""
    q, k, v, _ = sparse_oracle.operands(1, 3, 40, 1, (2, 1), (32, 32), BF16)
    indices = np.tile(np.arange(40), (1, 3, 1))
    if operator == "sparse":
        got = jaxops.sparse_attention(q, k, v, indices, scale=3e12)
    else:
        got = jaxops.range_attention(q, k, v, causal=False, scale=3e12)
    assert_near([got], sparse_oracle.sparse_attention(q, k, v, indices, scale=3e12)[:1], 2e-2)


X = np.array([[3, -3, 3, -3] * 32, [5, 1, -1, 3] * 32], F32)  # Each row's root mean square is 3.


@pytest.mark.parametrize("scale", [F32(1e38), pytest.param(np.full(128, -1e38, F32), marks=unusual)])
def test_the_norm_with_a_huge_scale_and_gamma(implementation, scale):
    got = jaxops.quant_rms_norm(X, np.full(128, 2e38, F32), np.full(128, 1e38, F32), scale, 1)
    assert_same(got, np.round((X / 3 * 2 + 1) * np.sign(scale) + 1))


def test_the_norm_with_its_own_scale_where_x_times_gamma_overflows(implementation):
    values, scale = jaxops.dynamic_quant_rms_norm(1e10 * X, np.full(128, 1e30, F32))
    np.testing.assert_allclose(f64(scale)[:, 0], np.array([1, 5 / 3]) * 1e30 / 127, rtol=1e-5)
    assert_same(values, np.round(127 * X / np.abs(X).max(1, keepdims=True)))
