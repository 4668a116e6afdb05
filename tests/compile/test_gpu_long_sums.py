"""At the highest precision the error of a sum does not grow with the keys, though tensor cores truncate.

Values with a mean show that best: their running sum only grows, so each cut takes from it.
"""

from unittest import mock

import jax
import numpy as np
import pytest

import jaxops
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from tests.support import attention_checks, oracle, range_checks, range_oracle, sparse_checks, sparse_oracle
from tests.support.marks import in_the_rest
from tests.support.oracle import F32, f64, normal
from tests.support.ptx.launch import as_ptx


def largest_error(card, run, expected):
    """Of any result, as a share of its norm. With one multiprocessor, the keys are hardly split."""
    with as_ptx(card, multiprocessors=1), jaxops.use_implementation("gpu"):
        got = run()
    return max(np.linalg.norm(f64(x) - y) / np.linalg.norm(y) for x, y in zip(got, expected, strict=True))


def error_of_decode(card, keys):
    q, k, v, *table = attention_checks.problem([keys], 1, (4, 1), 64, (32, 32), F32)
    args = (q, k, v + 1, *table)
    return largest_error(
        card, lambda: jaxops.paged_attention(*args, return_lse=True), oracle.paged_attention(*args)
    )


@in_the_rest
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_decode_over_32k_keys(card):
    assert error_of_decode(card, 32 << 10) < 1e-5


def test_decode_over_1k_keys_where_a_sum_in_the_tensor_cores_already_drifts():
    assert error_of_decode("h100", 1 << 10) < 1e-6
    jax.clear_caches()
    with mock.patch.object(Operands, "sums_apart", False):
        assert error_of_decode("h100", 1 << 10) > 3e-6
    jax.clear_caches()


@in_the_rest
def test_sparse_attention_and_its_gradient_over_2k_slots():
    q, k, v, indices = sparse_oracle.operands(1, 1, 300, 2 << 10, (2, 1), (32, 32), F32)
    args, dout = (q, k, v + 1, indices), normal(4, q.shape)
    expected = [
        *sparse_oracle.sparse_attention(*args),
        *sparse_oracle.sparse_attention_grad(*args, dout, 0.0)[:3],
    ]
    assert largest_error("h100", lambda: sparse_checks.run(*args, dout), expected) < 3e-6


@in_the_rest
def test_the_gradient_of_keys_that_2k_queries_see():
    q, k, v = range_oracle.operands(1, 2 << 10, 8, (1, 1), (32, 32), F32)
    args = (q, k, v, normal(4, q.shape) + 1, normal(5, q.shape[:3]))
    expected = range_oracle.range_attention(*args, causal=False)[:5]
    assert largest_error("h100", lambda: range_checks.run(*args, causal=False), expected) < 3e-6
