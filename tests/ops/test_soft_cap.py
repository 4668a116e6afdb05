"""`soft_cap` in training and on the sparse path. `paged_attention`'s is in its own suite."""

import jax
import numpy as np
import pytest

import jaxops
from tests.support import key_offsets, losses, range_checks, range_oracle, sparse_checks, sparse_oracle
from tests.support.indexer_oracle import assert_near
from tests.support.marks import unusual, unusual_case
from tests.support.oracle import BF16, F32, normal

pytestmark = pytest.mark.has_portable_kernel

CAP = 1.5  # The logits' spread is about 1, so the cap bends most of them.
usual = pytest.mark.tier("rest", xla="test", tpu="ci")
SIZES = [
    pytest.param(F32, (32, 16), False, marks=usual),
    unusual_case(BF16, (128, 128), False),
    unusual_case(BF16, (256, 256), False),
    unusual_case(BF16, (320, 256), True),
]


@pytest.mark.parametrize(("dtype", "dims", "latent"), SIZES)
def test_range_attention(implementation, dtype, dims, latent):
    args = range_oracle.operands(1, 20, 70, (2, 1), dims, dtype, latent)
    range_checks.assert_agrees(*args, window=60, sinks=normal(6, 2), soft_cap=CAP)


@pytest.mark.parametrize(("dtype", "dims", "latent"), SIZES)
def test_sparse_attention(implementation, dtype, dims, latent):
    args = sparse_oracle.operands(
        1, 2, 90, sparse_checks.tile(implementation) + 5, (2, 1), dims, dtype, latent
    )
    # A sink's gradient is a sum over the queries. These two nearly cancel, which leaves a 16-bit output's
    # rounding.
    sinks = normal(6, 2) if dtype == F32 else None
    sparse_checks.assert_agrees(*args, sinks, soft_cap=CAP)


@unusual
def test_blocks_that_queries_share(implementation):
    q, k, v, _ = sparse_oracle.operands(1, 2, 200, 1, (4, 1), (64, 64), BF16)
    sparse_checks.assert_agrees(q, k, v, np.array([[[0, 2], [2, 1]]]), block_size=64, soft_cap=CAP)


@usual
@pytest.mark.has_cpu_kernel
def test_paged_sparse_attention(implementation):
    q, k, v, indices = sparse_oracle.operands(1, 2, 32, 20)
    pages = (x.reshape(4, 8, *x.shape[2:]).swapaxes(1, 2) for x in (k, v))
    got = jaxops.paged_sparse_attention(q, *pages, [range(4)], 32, indices, soft_cap=CAP, return_lse=True)
    assert_near(got, sparse_oracle.sparse_attention(q, k, v, indices, soft_cap=CAP), 1e-4)


@usual
def test_the_selected_loss(implementation):
    q, k, _, indices = sparse_oracle.operands(1, 2, 40, 12)
    args, options = (normal(7, indices.shape), indices, q, k), dict(sinks=normal(6, 4), soft_cap=CAP)
    assert_near(losses.selected(*args, **options), sparse_oracle.indexer_kl_loss(*args, **options), 1e-4)


@usual
def test_the_warm_up_loss(implementation):
    args = losses.warmup_operands(1, 5, 40)
    assert_near(
        losses.dense(*args, soft_cap=CAP), sparse_oracle.indexer_warmup_loss(*args, soft_cap=CAP), 1e-4
    )


@unusual
@pytest.mark.parametrize(("dim", "v_offset"), [(64, 40), (512, None)])
def test_16_bit_range_gradients_beside_offsets(implementation, dim, v_offset):
    key_offsets.check_range(10, v_offset, dim=dim, soft_cap=50.0)


@unusual
def test_16_bit_range_gradients_beside_one_heavy_key(implementation):
    key_offsets.check_range(0, 40, first_weight=0.998, soft_cap=50.0)


@unusual
def test_16_bit_sparse_gradients_beside_offsets(implementation):
    key_offsets.check_attention(0, 10, 40, soft_cap=50.0)


@unusual
def test_16_bit_gradients_through_a_merge(implementation):
    q, k, v, dout, dlse = operands = key_offsets.range_operands(10, 40)

    def merged(q, k, v):
        halves = [(0, 70), (70, 140)]
        options = dict(soft_cap=50.0, return_lse=True)
        return jaxops.merge_attention(
            *(jaxops.range_attention(q, k, v, key_range=x, **options) for x in halves)
        )

    found = jax.jit(lambda *x: jax.vjp(merged, *x)[1]((dout, dlse)))(q, k, v)
    key_offsets.assert_within_2_percent(found, range_oracle.range_attention(*operands, soft_cap=50.0)[2:])


@pytest.mark.usefixtures("quick_compiles")
def test_the_scales_gradient():
    q, k, v = range_oracle.operands(1, 4, 9)
    zeros = np.zeros((1, 4, 4, 16)), np.zeros((1, 4, 4))
    above, below = (
        range_oracle.range_attention(q, k, v, *zeros, x, soft_cap=CAP)[0].sum() for x in (0.301, 0.299)
    )
    found = jax.grad(lambda scale: jaxops.range_attention(q, k, v, scale=scale, soft_cap=CAP).sum())(0.3)
    np.testing.assert_allclose(found, (above - below) / 0.002, rtol=1e-3)


@pytest.mark.parametrize("cap", [0, -1.0, np.inf, np.nan])
def test_a_cap_that_is_no_size_is_refused(cap):
    with pytest.raises(ValueError, match="soft_cap is"):
        jaxops.range_attention(*range_oracle.operands(1, 2, 2), soft_cap=cap)
