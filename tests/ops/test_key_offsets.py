"""16-bit gradients stay within 2% of float64 when the keys share a large offset, as real models' do."""

import jax
import numpy as np
import pytest

import jaxops
from tests.ops import test_indexer_loss as losses
from tests.ops import test_sparse_attention as sparse
from tests.ops.test_accelerator_paths import as_on_a_gpu  # noqa: F401
from tests.support import indexer_oracle, sparse_oracle
from tests.support.oracle import BF16, F16, F32, f64, normal

thorough = pytest.mark.thorough
SIGNS = np.sign(normal(0, 64))


def with_offset(seed, shape, offset, dtype=BF16):
    return (normal(seed, (*shape, 64)) + offset * SIGNS).astype(dtype)


def assert_within_2_percent(got, expected):
    for found, wanted in zip(got, expected, strict=True):
        assert np.linalg.norm(f64(found) - wanted) <= 0.02 * np.linalg.norm(wanted)


def some_keys(queries, keys, slots):
    return np.argsort(normal(3, (1, queries, keys)))[..., :slots]


def check_attention(q_offset, k_offset, v_offset, dtype=BF16, sinks=None, slots=24, **options):
    """A `v_offset` of None stands for the latent form."""
    keys = slots + 16
    q, k = with_offset(0, (1, 3, 4), q_offset, dtype), with_offset(1, (1, keys, 1), k_offset, dtype)
    v = 64 if v_offset is None else with_offset(2, (1, keys, 1), v_offset, dtype)
    indices, dout = some_keys(3, keys, slots), with_offset(4, (1, 3, 4), 0, dtype)
    indices[0, 1, :9] = -1
    expected = sparse_oracle.sparse_attention_grad(q, k, v, indices, dout, sinks=sinks)
    assert_within_2_percent(sparse.run(q, k, v, indices, dout, sinks=sinks, **options)[2:], expected)


def test_sparse_attention(implementation):
    check_attention(-20, 2, 0)  # One key takes nearly all the weight.
    check_attention(0, 40, 0)
    check_attention(0, 2, 40, slots=140 if implementation == "gpu" else 24)  # More than two tiles of slots.


@thorough
@pytest.mark.parametrize("deterministic", [True, False])
def test_sparse_attention_in_the_latent_form_with_sinks(implementation, deterministic):
    check_attention(0, 40, None, sinks=normal(5, 4), deterministic=deterministic)


@thorough
def test_sparse_attention_in_float16(implementation):
    if implementation != "tpu":
        check_attention(-20, 2, 0, F16)
        check_attention(0, 40, 200, F16)


def indexer_operands(queries, keys, weights_type):
    """Each head is active for all keys or for none."""
    q = with_offset(0, (1, queries, 4), np.array([[1], [-1], [1], [1]]))
    return q, with_offset(1, (1, keys), 40), (normal(2, (1, queries, 4)) / 64).astype(weights_type)


def check_indexer(weights_type):
    dy = normal(5, (1, 3, 24))
    args = (*indexer_operands(3, 40, weights_type), some_keys(3, 40, 24), dy - dy.mean(2, keepdims=True))
    assert_within_2_percent(
        jaxops.lightning_indexer_grad(*args), indexer_oracle.lightning_indexer_grad(*args)
    )


def check_warm_up():
    attention = with_offset(6, (1, 5, 2), 0), with_offset(7, (1, 40, 1), 40)
    args = (*indexer_operands(5, 40, F32), *attention, np.ones((1, 5), F32))
    assert_within_2_percent(losses.dense(*args), sparse_oracle.indexer_warmup_loss(*args))


@pytest.mark.parametrize("weights_type", [BF16, pytest.param(F32, marks=thorough)])
def test_the_indexer(implementation, weights_type):
    check_indexer(weights_type)


def test_the_warm_up(implementation):
    check_warm_up()


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the tests above take these paths")
def test_xla_as_on_an_accelerator():
    check_indexer(BF16)
    check_warm_up()
