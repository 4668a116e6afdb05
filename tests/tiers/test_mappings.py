"""A worker can run any number of tests."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import mappings
from tests.support.marks import in_the_rest


@in_the_rest
@pytest.mark.skipif(not mappings.MAPS.exists(), reason="the limit is Linux's")
def test_compiled_programs_give_their_mappings_back():
    mappings.release_above(0)
    at_first = mappings.count()
    for width in range(2, 82):
        jnp.sin(np.ones(width, np.float32))
    mappings.release_above(10**6)
    taken = mappings.count() - at_first
    assert taken >= 80
    mappings.release_above(0)
    assert mappings.count() - at_first < taken / 2
