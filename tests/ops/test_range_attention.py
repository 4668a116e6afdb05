"""`range_attention`, forwards and backwards, on every implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxops
from tests.support import range_oracle as oracle
from tests.support.devices import as_on_a_gpu
from tests.support.indexer_oracle import assert_near
from tests.support.key_offsets import check_range
from tests.support.marks import in_ci, unusual, unusual_but, unusual_case, usual_on
from tests.support.operator_table import only_xla
from tests.support.oracle import BF16, F16, F32, f64, normal
from tests.support.range_checks import assert_agrees, cotangents, run

pytestmark = [pytest.mark.has_portable_kernel, pytest.mark.has_cpu_kernel]

FORMS = {
    "grouped": dict(heads=(4, 2), dims=(64, 64), dtype=BF16),
    "latent": dict(heads=(4, 1), dims=(192, 128), dtype=BF16, latent=True),
    "odd": dict(heads=(9, 3), dims=(20, 7)),
    "ungrouped": dict(heads=(2, 2), dims=(128, 128), dtype=F16),
    "deepseek-v3": dict(heads=(16, 1), dims=(576, 512), dtype=BF16, latent=True),
    "deepseek-v4": dict(heads=(8, 1), dims=(512, 512), dtype=BF16, latent=True),
}


@pytest.mark.tier("test", gpu="ci")
@pytest.mark.parametrize("form", unusual_but(["latent"], FORMS))
def test_each_form_of_heads(implementation, form):
    q, k, v = oracle.operands(1, 70, 150, **FORMS[form])
    assert_agrees(q, k, v, sinks=normal(6, q.shape[2]) if form != "grouped" else None)


@in_ci
@pytest.mark.shipped
def test_many_tiles_at_the_shipped_sizes(implementation):
    assert_agrees(*oracle.operands(1, 260, 530, (2, 1), (64, 64), BF16), window=150)


QUERIES, KEYS = 45, 139
STARTS = np.random.default_rng(0).integers(-9, KEYS, (2, QUERIES))
MASKS = {
    "lengths": dict(q_lengths=[45, 31], k_lengths=[133, 20]),
    "everything": dict(causal=False),
    "window": dict(window=7, k_lengths=[139, 60]),
    "any-ranges": dict(causal=False, key_range=(STARTS, STARTS + STARTS[::-1] // 2 - 9)),
    "far-apart": dict(window=3, q_positions=np.r_[2:22, -1, -(2**31), 2**31 - 1, 117:139]),
    "compressed": dict(compression=4, k_lengths=[12, 5]),
    "compressed-window": dict(compression=3, window=20, q_positions=STARTS * 3, key_range=(2, 130)),
    "nothing": dict(k_lengths=0),
}


@pytest.mark.parametrize("mask", unusual_but(["any-ranges"], MASKS))
def test_each_mask_with_nan_in_all_that_it_hides(implementation, mask):
    q, k, v = oracle.operands(2, QUERIES, KEYS, (2, 1))
    dout, _ = cotangents(q, v)
    visible = oracle.visible_pairs(q, k, **MASKS[mask])
    q[~visible.any(2)] = dout[~visible.any(2)] = k[~visible.any(1)] = v[~visible.any(1)] = np.nan
    assert_agrees(q, k, v, dout, **MASKS[mask])


@only_xla
@pytest.mark.parametrize("mask", ["any-ranges", "far-apart"])
def test_xla_in_small_tiles_that_overlap(implementation, mask):
    q, k, v = oracle.operands(2, QUERIES, KEYS, latent=True)
    small = jaxops.Tuned("xla", queries=32, keys=128)
    assert_agrees(q, k, v, sinks=normal(6, 4), implementation=small, **MASKS[mask])


@unusual
def test_the_order_of_sums_may_be_left_open(implementation):
    assert_agrees(*oracle.operands(1, 70, 150, **FORMS["grouped"]), deterministic=False)


@unusual
def test_mixed_types(implementation):
    q, k, v = oracle.operands(1, 9, 21)
    assert_agrees(q, k.astype(BF16), v.astype(F16))


@unusual
def test_extreme_sinks_and_a_negative_scale(implementation):
    q, k, v = oracle.operands(1, 9, 7)  # The first two queries see nothing.
    sinks = np.float32([-np.inf, -3e38, 3e38, 0])
    out, lse, dq, dk, dv, _ = run(q, k, v, *cotangents(q, v), sinks, scale=-3.0)
    expected = oracle.range_attention(q, k, v, *cotangents(q, v), -3.0, sinks)
    np.testing.assert_allclose(lse, expected[1], rtol=1e-4, atol=1e-3)
    assert_near([out, dq, dk, dv], [expected[0], *expected[2:5]], 1e-3)


@in_ci
def test_16_bit_gradients_stay_exact_beside_large_offsets(implementation):
    check_range(0, 40)
    check_range(40, 0)
    check_range(40, 40)
    check_range(0, 0, first_weight=0.998)
    if implementation != "reference":  # All three at once are beyond the plain formula in float32.
        check_range(40, 40, first_weight=0.998)


@unusual
@pytest.mark.parametrize(
    ("offsets", "options"),
    [
        ((0, 1), dict(keys=8192)),
        ((40, 40), dict(sinks=np.float32([2]))),
        ((40, 40), dict(dim=256, keys=70)),  # Two warpgroups share the rows.
        ((40, None), dict(dim=512, keys=70, first_weight=0.998)),  # On a GPU `delta` gets a walk of its own.
        ((40, None), dict(dim=512, keys=70, sinks=np.float32([2]))),
        ((40, 200), dict(dtype=F16)),
    ],
)
def test_16_bit_gradients_in_other_forms(implementation, offsets, options):
    if implementation == "reference":  # As above, a heavy first key beside offsets is beyond the formula.
        options = options | {"first_weight": None}
    check_range(*offsets, **options)


@as_on_a_gpu()
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the tests above take this path")
@pytest.mark.usefixtures("quick_compiles")
def test_xla_as_on_an_accelerator():
    check_range(40, 40)
    check_range(0, 0, first_weight=0.998)


@usual_on("xla")
@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-4), unusual_case(F16, 1e-2)])
def test_the_scales_gradient_is_the_slope(implementation, dtype, tolerance):
    q, k, v = oracle.operands(1, 9, 21, dtype=dtype)
    dout, dlse = cotangents(q, v)

    def loss(scale):
        out, lse, *_ = oracle.range_attention(q, k, v, dout, dlse, scale)
        return (out * dout).sum() + (lse * dlse).sum()

    def attend(scale, *operands):
        return jaxops.range_attention(*operands, scale=scale, return_lse=True)

    for scale in (0.3, -1e-3, 1e-30, 0.0) if (implementation, dtype) != ("tpu", F16) else ():
        dscale, *others = jax.vjp(attend, scale, q, k, v)[1]((dout, dlse))
        np.testing.assert_allclose(dscale, (loss(scale + 1e-5) - loss(scale - 1e-5)) / 2e-5, rtol=tolerance)
        for found, wanted in zip(others, oracle.range_attention(q, k, v, dout, dlse, scale)[2:], strict=True):
            np.testing.assert_allclose(f64(found), wanted, atol=tolerance * abs(wanted).max() + 1e-7)


@unusual
def test_it_equals_dot_product_attention(implementation):
    q, k, v = oracle.operands(2, 40, 40, dims=(32, 32))
    lengths, dout = np.int32([40, 23]), cotangents(q, v)[0]

    def results(attend):
        out, backward = jax.vjp(attend, q, k, v)
        return [np.asarray(x) for x in (out, *backward(dout))]

    theirs = dict(is_causal=True, local_window_size=(10, 0))
    theirs |= dict(query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    assert_near(
        results(lambda *x: jaxops.range_attention(*x, window=11, q_lengths=lengths, k_lengths=lengths)),
        results(jax.jit(lambda *x: jax.nn.dot_product_attention(*x, **theirs))),
        1e-4,
    )


@unusual
def test_any_order_of_queries_equals_the_plain_one(for_examples):
    q, k, v = oracle.operands(1, 70, 23, (2, 1))
    dout, dlse = cotangents(q, v)
    masks = dict(compression=3, window=30)
    plain = [np.asarray(x) for x in run(q, k, v, dout, dlse, **masks)]

    @for_examples
    def check(data):
        order = np.array(data.draw(st.permutations(range(70))))
        out, lse, dq, dk, dv = run(
            q[:, order], k, v, dout[:, order], dlse[:, order], q_positions=order, **masks
        )
        np.testing.assert_allclose(lse, plain[1][:, order], atol=1e-4)
        assert_near([out, dq, dk, dv], [plain[0][:, order], plain[2][:, order], *plain[3:]], 1e-4)


@pytest.mark.parametrize("sizes", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_arrays(sizes):
    q, k, v = oracle.operands(*sizes)
    out, lse, *gradients = run(q, k, v, *cotangents(q, v))
    assert out.shape == (*sizes[:2], 4, 16) and not np.any(out) and np.all(lse == -np.inf)
    assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape] and not any(map(np.any, gradients))


def test_scratch_is_far_below_the_logits():
    q = jax.ShapeDtypeStruct((1, 1 << 16, 2, 64), F32)
    gradient = jax.grad(lambda *x: jaxops.range_attention(*x, implementation="xla").sum(), (0, 1, 2))
    with jax.default_device(jax.devices("cpu")[0]):
        assert jax.jit(gradient).lower(q, q, q).compile().memory_analysis().temp_size_in_bytes < 1 << 28


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(window=4, causal=False), "window was given with causal=False"),
        (dict(window=0), "window is 0"),
        (dict(compression=0), "compression is 0"),
        (dict(q_positions=[0, 1]), r"q_positions has shape \(2,\)"),
        (dict(v=33), "v is 33, but the keys have only 32 channels"),
        (dict(v=jnp.zeros((1, 4, 2, 16))), "v has shape"),
    ],
)
def test_bad_input_is_named(options, message):
    q, k, v = oracle.operands(1, 3, 5)
    with pytest.raises(ValueError, match=message):
        jaxops.range_attention(q, k, **dict(v=v) | options)
