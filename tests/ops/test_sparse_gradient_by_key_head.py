"""The GPU's backward pass of sparse attention, on keys so large that it takes their heads one by one."""

import numpy as np
import pytest

from jaxops._core.config import using_configs
from jaxops.pallas_kernels.gpu.sparse.sparse_attention_grad import Config
from tests.support.marks import in_the_rest
from tests.support.oracle import BF16, F32, normal
from tests.support.small_configs import CARD
from tests.support.sparse_checks import assert_agrees
from tests.support.sparse_oracle import operands


@in_the_rest
@pytest.mark.parametrize("implementation", ["gpu"], indirect=True)
@pytest.mark.parametrize(("block_size", "lists", "dtype"), [(64, (2, 2), BF16), (4, (3,), F32)])
def test_the_parts_add_up_to_the_whole_gradient(implementation, block_size, lists, dtype):
    """The five queries go three at a time, so one comes twice."""
    q, k, v, _ = operands(2, 5, 150, 1, dtype=dtype)
    indices = np.random.default_rng(0).integers(-1, 150 // block_size + 1, (2, 5, *lists))
    with using_configs(CARD, Config(sum_elements=0, copied_queries=6)):
        assert_agrees(
            q, k, v, indices, normal(6, 4), block_size=block_size, key_range=(3, 140 + np.arange(5))
        )
