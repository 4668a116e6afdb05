"""Holds 16-bit gradients to float64, on keys that share a large offset."""

import numpy as np

import jaxops
from tests.support import indexer_oracle, losses, range_checks, range_oracle, sparse_checks, sparse_oracle
from tests.support.oracle import BF16, F32, f64, normal


def with_offset(seed, shape, offset, dtype=BF16, dim=64):
    return (normal(seed, (*shape, dim)) + offset * np.sign(normal(0, dim))).astype(dtype)


def assert_within_2_percent(got, expected):
    for found, wanted in zip(got, expected, strict=True):
        assert np.linalg.norm(f64(found) - wanted) <= 0.02 * np.linalg.norm(wanted)


def some_keys(queries, keys, slots):
    return np.argsort(normal(3, (1, queries, keys)))[..., :slots]


def check_attention(q_offset, k_offset, v_offset, dtype=BF16, sinks=None, slots=24, soft_cap=None, **options):
    """A `v_offset` of None stands for the latent form."""
    keys = slots + 16
    q, k = with_offset(0, (1, 3, 4), q_offset, dtype), with_offset(1, (1, keys, 1), k_offset, dtype)
    v = 64 if v_offset is None else with_offset(2, (1, keys, 1), v_offset, dtype)
    indices, dout = some_keys(3, keys, slots), with_offset(4, (1, 3, 4), 0, dtype)
    indices[0, 1, :9] = -1
    expected = sparse_oracle.sparse_attention_grad(q, k, v, indices, dout, sinks=sinks, soft_cap=soft_cap)
    found = sparse_checks.run(q, k, v, indices, dout, sinks=sinks, soft_cap=soft_cap, **options)
    assert_within_2_percent(found[2:], expected)


def range_operands(k_offset, v_offset, first_weight=None, keys=140, dim=64, dtype=BF16):
    """`q`, `k`, `v`, `dout` and `dlse`. A `v_offset` of None stands for the latent form.

    The first key takes about `first_weight` of every head's weight, as it does in many trained models.
    """
    q, dout = (with_offset(seed, (1, 6, 1), 0, dtype, dim) for seed in (0, 4))
    k = with_offset(1, (1, keys, 1), k_offset, dtype, dim)
    v = dim if v_offset is None else with_offset(2, (1, keys, 1), v_offset, dtype, dim)
    if first_weight is not None:
        q[..., 0] = dim**0.5
        k[:, 1:, :, 0] = 0
        k[:, 0] = k[:, 1:].mean(1, F32)
        k[:, 0, :, 0] = np.log(keys * first_weight / (1 - first_weight)) + 0.5
    return q, k, v, dout, np.zeros((1, 6, 1), F32)


def check_range(*args, sinks=None, soft_cap=None, **options):
    operands = range_operands(*args, **options)
    expected = range_oracle.range_attention(*operands, sinks=sinks, soft_cap=soft_cap)
    assert_within_2_percent(range_checks.run(*operands, sinks, soft_cap=soft_cap)[2:], expected[2:])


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
