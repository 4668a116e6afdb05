import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.config import using_configs
from jaxops.reference import lightning_indexer as formulas
from tests.support import indexer_oracle as oracle
from tests.support.implementations import PORTABLE, running
from tests.support.indexer_checks import check_gradient
from tests.support.indexer_oracle import DEEPSEEK, assert_near, grid, operands
from tests.support.marks import in_the_rest, unusual, usual_on
from tests.support.oracle import BF16, F32, FP8

pytestmark = pytest.mark.has_portable_kernel


def normal(*shape, dtype=F32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def test_worked_examples_and_empty_slots(implementation):
    """Sequence 0 has two heads at work, 1 has NaN behind an empty slot, and 2 has no filled slot at all."""
    nan = np.nan
    q = np.array([[[1, 0], [0, 1]], [[1, 0], [0, 0]], [[nan, nan], [nan, nan]]], F32)[:, None]
    k = np.array(
        [[[1, 2], [3, -1], [0, 1], [9, 9]], [[2, 0], [5, 0], [nan, nan], [nan, nan]], [[nan] * 2] * 4], F32
    )
    weights = np.array([[2, -1], [1, 0], [nan, nan]], F32)[:, None]
    indices = np.array([[1, 0, 2], [0, -1, 4], [-1, -1, -1]])[:, None]
    dy = np.array([[1, 10, 100], [1, nan, nan], [nan, nan, nan]], F32)[:, None]
    dq, dk, dweights = check_gradient(q, k, weights, indices, dy)
    assert dq[:, 0].tolist() == [[[26, 38], [-10, -120]], [[2, 0], [0, 0]], [[0, 0], [0, 0]]]
    assert dk[0].tolist() == [[20, -10], [2, 0], [0, -100], [0, 0]] and dk[1, :2, 0].tolist() == [1, 0]
    assert dweights[:, 0].tolist() == [[13, 120], [2, 0], [0, 0]]


@pytest.mark.parametrize("deterministic", [True, pytest.param(False, marks=unusual)])
def test_repeats_lengths_and_a_whole_tile_of_empty_slots_first(implementation, deterministic):
    q, k, weights = operands(2, 2, 300, 5, 130, BF16)
    rng = np.random.default_rng(0)
    indices, dy = rng.integers(-20, 320, (2, 2, 150)), grid(rng, F32, 2, 2, 150)
    indices[0, 0, :128], indices[0, 1, 100:] = -1, 7
    q[1, 1] = weights[1, 1] = k[1, 200:] = dy[indices < 0] = np.nan
    lengths = {"q_lengths": np.array([2, 1]), "k_lengths": np.array([300, 200])}
    check_gradient(q, k, weights, indices, dy, tolerance=2**-8, deterministic=deterministic, **lengths)


@unusual
def test_many_queries_add_to_the_same_keys(implementation):
    rng = np.random.default_rng(0)
    check_gradient(*operands(1, 35, 5, 2, 4), rng.integers(0, 5, (1, 35, 2)), grid(rng, F32, 1, 35, 2))


@unusual
def test_a_small_gradient_beside_a_large_one_keeps_its_precision(implementation):
    q, k = np.array([[[[1, 2.0**-20]]]], F32), np.ones((1, 3, 2), F32)
    dy = np.array([[[3e20, 3e-20, 0]]], F32)
    _, dk, _ = jaxops.lightning_indexer_grad(q, k, np.ones((1, 1, 1), F32), [[[0, 1, 2]]], dy)
    np.testing.assert_allclose(dk[0], dy[0].T * q[0, 0], rtol=1e-6)


@unusual
def test_a_float32_weight_beside_bfloat16_keeps_its_precision(implementation):
    args = (np.ones((1, 1, 2, 1), BF16), np.ones((1, 2, 1), BF16), np.array([[[1 + 2.0**-12, -1]]], F32))
    assert jaxops.lightning_indexer_grad(*args, [[[0]]], [[[1.0]]])[1][0, 0, 0] == 2.0**-12
    dk = jaxops.lightning_indexer_grad(*args, [[[0]]], [[[np.nan]]])[1]
    assert np.isnan(dk[0, 0, 0]) and dk[0, 1, 0] == 0, "a NaN in a filled slot shows, at its own key only"


@unusual
def test_matches_deepseek(implementation):
    args = [DEEPSEEK[name] for name in ("q", "k", "weights", "indices", "dy")]
    with jax.default_matmul_precision("highest"):
        got = jaxops.lightning_indexer_grad(*args)
    assert_near(got, [DEEPSEEK[name] for name in ("dq", "dk", "dweights")], 2e-6)


@unusual
def test_any_sizes(implementation, for_examples):
    def example(data):
        limits = {"batch": 2, "queries": 2, "keys": 300, "heads": 70, "dim": 140}
        sizes = {name: data.draw(st.integers(1, limit), label=name) for name, limit in limits.items()}
        dtype = data.draw(st.sampled_from([F32, BF16, jnp.float16][: 3 - (implementation == "tpu")]))
        rng, shape = (
            np.random.default_rng(0),
            (sizes["batch"], sizes["queries"], data.draw(st.integers(1, 70))),
        )
        slots = (rng.integers(-1, sizes["keys"], shape), grid(rng, dtype, *shape))
        check_gradient(*operands(**sizes, dtype=dtype), *slots, tolerance=0 if dtype == F32 else 2**-8)

    for_examples(example)


def weighted_scores(index, dy):
    return lambda *args: jnp.where((found := index(*args))[1] >= 0, found[0] * dy, 0).sum()


@usual_on("reference", "xla")
def test_custom_vjp_agrees_with_autodiff_of_the_formula_after_the_context_has_ended(implementation):
    args, dy = (normal(2, 3, 2, 8), normal(2, 9, 8), normal(2, 3, 2), normal(2, 9)), normal(2, 3, 4)
    masks = {"q_lengths": np.array([3, 2]), "k_lengths": np.array([9, 3])}
    args[0][1, 2] = args[1][1, 3:] = args[2][1, 2] = args[3][1, 3:] = np.nan
    visible = oracle.visible_keys((2, 3, 9), **masks)

    def formula(q, k, weights, scale):
        return formulas.lightning_indexer(q, k, weights, visible, scale, 4, True)

    def ours(q, k, weights, scale):
        return jaxops.lightning_indexer(q, k, weights, top_k=4, k_scale=scale, **masks)

    with jax.default_matmul_precision("highest"):
        expected = jax.grad(weighted_scores(formula, dy), range(4))(*args)
        _, backward = jax.vjp(weighted_scores(ours, dy), *args)
    with jaxops.use_implementation(None):
        assert_near(backward(jnp.float32(1)), expected, 1e-6)
        chosen = jaxops.explain(backward, jnp.float32(1))
    assert [(x.operator, x.implementation) for x in chosen] == [("lightning_indexer_grad", implementation)]


@pytest.mark.usefixtures("quick_compiles")
def test_agrees_with_finite_differences_away_from_the_kink():
    args, dy = (normal(1, 5, 3, 4), normal(1, 7, 4), normal(1, 5, 3)), normal(1, 5, 3)
    assert np.abs(np.einsum("bthd,bsd->bths", *args[:2])).min() > 1e-3
    index = weighted_scores(lambda *args: jaxops.lightning_indexer(*args, top_k=3), dy)
    with jax.default_matmul_precision("highest"):
        gradients = jax.grad(index, (0, 1, 2))(*args)
    for i, gradient in enumerate(gradients):
        step = np.random.default_rng(i).standard_normal(gradient.shape) * 1e-6
        moved = ([x + sign * step if j == i else x for j, x in enumerate(args)] for sign in (1, -1))
        above, below = ((oracle.lightning_indexer(*x, 3)[0] * dy).sum() for x in moved)
        np.testing.assert_allclose((np.asarray(gradient) * step).sum(), (above - below) / 2, rtol=1e-4)


@pytest.mark.usefixtures("quick_compiles")
def test_the_backward_pass_saves_only_the_inputs_and_the_indices():
    args = operands(1, 6, 9)
    _, backward = jax.vjp(lambda *args: jaxops.lightning_indexer(*args, top_k=4)[0], *args)
    saved = sorted((x.shape, x.dtype.name) for x in jax.tree.leaves(backward))
    assert saved == sorted([*((x.shape, "float32") for x in args), ((1, 6, 4), "int32")])


@unusual
def test_repeated_runs_give_the_same_bits(implementation):
    args = (
        normal(1, 3, 2, 8),
        normal(1, 4, 8),
        normal(1, 3, 2),
        np.arange(12).reshape(1, 3, 4) % 3,
        normal(1, 3, 4),
    )
    if jax.default_backend() == implementation:  # On a chip, enough blocks to race.
        indices = np.random.default_rng(0).integers(0, 512, (1, 2048, 256))
        args = (
            normal(1, 2048, 8, 64),
            normal(1, 512, 64),
            normal(1, 2048, 8),
            indices,
            normal(*indices.shape),
        )
    chex.assert_trees_all_equal(*(jaxops.lightning_indexer_grad(*args) for _ in range(3)))


@pytest.mark.parametrize("kernel", [pytest.param("gpu", marks=pytest.mark.kernel), PORTABLE])
def test_the_gpu_kernels_dk_does_not_depend_on_the_order_of_the_queries(kernel):
    """The interpreter runs blocks in one order, so reversing the queries stands for another."""
    q, k, weights, dy = normal(1, 6, 2, 8), normal(1, 4, 8), normal(1, 6, 2), normal(1, 6, 4)
    indices = np.arange(24).reshape(1, 6, 4) % 3
    with running(kernel):
        forwards, backwards = (
            jaxops.lightning_indexer_grad(q[:, ::step], k, *(x[:, ::step] for x in (weights, indices, dy)))[1]
            for step in (1, -1)
        )
    np.testing.assert_array_equal(forwards, backwards)


def test_the_scores_of_fp8_cannot_be_differentiated():
    q, k, weights = operands(1, 2, 4, k_dtype=FP8)
    with pytest.raises(TypeError, match=r"k in float8_e4m3fn.*stop_gradient"):
        jax.grad(lambda weights: jaxops.lightning_indexer(q, k, weights, top_k=2)[0].sum())(weights)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint], ids=["eager", "jit", "checkpoint"])
@pytest.mark.usefixtures("quick_compiles")
def test_an_fp8_indexer_whose_scores_are_unused_does_not_block_grad(wrap):
    q, k, weights = operands(1, 2, 4)

    def layer(k, end):
        narrow = q.astype(FP8), k.astype(FP8)
        _, indices = jaxops.lightning_indexer(*narrow, weights, top_k=1, key_range=(0, end))
        return k, k[0, indices].sum()

    dk = jax.grad(lambda k: jax.lax.scan(wrap(layer), k, np.array([4]))[1].sum())(k)
    chosen = np.bincount(oracle.lightning_indexer(q, k, weights, 1)[1].ravel(), minlength=4)
    np.testing.assert_array_equal(dk, np.broadcast_to(chosen[:, None], k.shape))


@pytest.mark.kernel
def test_a_backward_kernel_that_cannot_run_is_refused_only_when_it_is_needed():
    q, k, weights = operands(1, 2, 4, dim=320, dtype=BF16)

    def loss(q):
        return jaxops.lightning_indexer(q, k, weights, top_k=2)[0].sum()

    with running("gpu"):
        assert [choice.operator for choice in jaxops.explain(loss, q)] == ["lightning_indexer"]
        with pytest.raises(jaxops.UnsupportedError, match=r"lightning_indexer_grad.*size 320"):
            jaxops.explain(jax.grad(loss), q)
    operators = [choice.operator for choice in jaxops.explain(jax.grad(loss), q)]
    assert operators == ["lightning_indexer", "lightning_indexer_grad"]


@in_the_rest
def test_more_terms_than_the_gpus_integers_hold_are_added_in_parts():
    rng = np.random.default_rng(0)
    args = (*operands(2, 5, 30), rng.integers(-3, 30, (2, 5, 7)), grid(rng, F32, 2, 5, 7))
    with running("gpu"):
        from jaxops.pallas_kernels.gpu.indexer.lightning_indexer_grad import Config
        from tests.support.small_configs import CARD

        with using_configs(CARD, Config(most_terms=2 * 7)):
            program = jax.jit(lambda: jaxops.lightning_indexer_grad(*args, q_lengths=[5, 3]))
            assert str(program.trace().jaxpr).count("lightning_indexer_sizes") >= 2
            assert_near(program(), oracle.lightning_indexer_grad(*args, q_lengths=[5, 3]), 1e-4)
