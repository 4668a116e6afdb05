"""`Tuned("gpu", cluster=2)`. The interpreter has no multicast, so there each block fetches alone."""

import pytest

import jaxops
from tests.support import oracle, range_checks, range_oracle
from tests.support.attention_checks import assert_close, check, problem
from tests.support.implementations import running
from tests.support.marks import in_the_rest
from tests.support.oracle import BF16

pytestmark = [pytest.mark.kernel, in_the_rest]


@pytest.fixture(autouse=True)
def in_clusters():
    with running("gpu"), jaxops.use_implementation(jaxops.Tuned("gpu", cluster=2)):
        yield


def test_a_mixed_batch_with_an_odd_number_of_units():
    check(problem([650, 83, 7], 83, (4, 1), 64), q_lengths=[70, 1, 0], window=300)


def test_latent_decode_with_split_keys():
    q, k, _, table, lengths = problem([300, 70], 1, (128, 1), 32, (576, 576))
    got = jaxops.paged_attention(q, k, 512, table, lengths, return_lse=True)
    assert_close(got, oracle.paged_attention(q, k, k[..., :512], table, lengths), BF16)


def test_range_attention_and_its_gradient():
    range_checks.assert_agrees(*range_oracle.operands(1, 140, 200, (1, 1), (64, 64), BF16))
