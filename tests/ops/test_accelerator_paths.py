"""The `xla` implementations take other paths on a GPU. Here those run on whatever device there is."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import fixed_point
from tests.support import indexer_oracle as oracle
from tests.support.devices import as_on_a_gpu
from tests.support.indexer_oracle import hard_rows, operands

pytestmark = pytest.mark.usefixtures("quick_compiles")


@as_on_a_gpu()
def test_top_k():
    oracle.assert_selects(
        jaxops.top_k(hard_rows(300), 40, sorted=False), oracle.top_k(hard_rows(300), 40, False)
    )


@as_on_a_gpu()
def test_the_indexer_and_its_gradient():
    args, masks = (
        operands(3, 5, 90),
        {"k_lengths": np.array([90, 3, 70]), "key_range": (np.array([[0], [0], [66]]), 90)},
    )
    scores, indices = jaxops.lightning_indexer(*args, top_k=8, **masks)
    oracle.assert_selects((scores, indices), oracle.lightning_indexer(*args, 8, **masks))
    got = jaxops.lightning_indexer_grad(*args, indices, scores)
    oracle.assert_near(got, oracle.lightning_indexer_grad(*args, indices, scores), 1e-6)


def test_fixed_point_sums_are_accurate_at_every_scale_and_in_any_order():
    rng = np.random.default_rng(0)
    index, order = rng.integers(0, 9, 20000), rng.permutation(20000)
    scales = np.array([1e-25, 1e-10, 1, 1, 1e10, 1e30, 0, 1, 1])[index, None]
    values = (rng.standard_normal((20000, 3)) * np.exp(rng.standard_normal((20000, 1))) * scales).astype("f")
    values[index == 3] = 1.9999999  # The largest sum that its bound allows.
    values[np.flatnonzero(index == 7)[0], 1] = np.inf
    add = functools.partial(fixed_point.scatter_add, rows=8)
    total = add(jnp.asarray(index), jnp.asarray(values))
    np.testing.assert_array_equal(total, add(jnp.asarray(index[order]), jnp.asarray(values[order])))
    np.testing.assert_allclose(
        total[:7], [values[index == i].sum(0, np.float64) for i in range(7)], rtol=3e-7
    )
    assert np.isnan(total[7]).all()
