import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import indexer_oracle as oracle
from tests.support.indexer_oracle import assert_selects, hard_rows
from tests.support.marks import unusual

pytestmark = pytest.mark.has_cpu_kernel


@pytest.mark.tier("test", gpu="ci")
def test_ties_zeros_nans_and_neighbouring_floats_are_ordered_exactly(implementation):
    x = hard_rows(4096)
    values, indices = jaxops.top_k(x, 2048)
    assert_selects((values, indices), oracle.top_k(x, 2048))
    assert indices[0].tolist() == list(range(2048))
    np.testing.assert_array_equal(
        np.signbit(values), np.signbit(np.take_along_axis(x, np.asarray(indices), 1))
    )


@unusual
@pytest.mark.parametrize(("width", "k"), [(2049, 100), (2100, 2047)])
def test_unsorted_gives_the_same_entries_by_index(implementation, width, k):
    x = hard_rows(width)
    assert_selects(jaxops.top_k(x, k, sorted=False), oracle.top_k(x, k, in_order=False))


@unusual
@pytest.mark.parametrize("k", [1, 129, 2177])
def test_sorting_any_number_of_entries(implementation, k):
    x = hard_rows(5000)[[1, 3]]
    assert_selects(jaxops.top_k(x, k), oracle.top_k(x, k))


def test_a_long_row_of_close_values_is_selected_exactly(implementation):
    """They all fall in one bin of a radix search, and one row is cut into parts."""
    x = 1 + np.random.default_rng(0).integers(0, 30000, (1, 42000)).astype(np.float32) * np.float32(2**-17)
    assert_selects(jaxops.top_k(x, 2048), oracle.top_k(x, 2048))


def test_a_short_row_is_padded(implementation):
    values, indices = jaxops.top_k(np.array([[0, 0, 1, 0], [-np.inf, 2, 2, 3]], jnp.bfloat16), 6)
    chex.assert_type([values, indices], [jnp.bfloat16, jnp.int32])
    assert indices.tolist() == [[2, 0, 1, 3, -1, -1], [3, 1, 2, 0, -1, -1]]
    assert values[1].tolist() == [3, 2, 2, -np.inf, -np.inf, -np.inf]


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((3, 0), 2), ((3, 5), 0)])
def test_empty_sizes(implementation, shape, k):
    assert_selects(jaxops.top_k(np.ones(shape, np.float32), k), oracle.top_k(np.ones(shape), k))


@unusual
def test_any_shape_and_type(implementation, for_examples):
    def check(data):
        shape = (*data.draw(st.lists(st.integers(1, 3), max_size=2)), data.draw(st.integers(1, 5000)))
        k, in_order = data.draw(st.integers(1, 300)), data.draw(st.booleans())
        dtype = data.draw(
            st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16][: 3 - (implementation == "tpu")])
        )
        x = np.random.default_rng(k).standard_normal(shape).astype(dtype)
        assert_selects(jaxops.top_k(x, k, sorted=in_order), oracle.top_k(x, k, in_order))

    for_examples(check)


@pytest.mark.parametrize("in_order", [True, False])
def test_many_rows_with_a_large_k_on_a_cpu(in_order):
    x = np.tile(hard_rows(3001), (5, 1))
    got = jaxops.top_k(x, 700, sorted=in_order, implementation="xla")
    assert_selects(got, oracle.top_k(x, 700, in_order))


@unusual
def test_derivatives_follow_the_selected_entries_under_vmap(implementation):
    x = jnp.array([[1.0, 5.0, 3.0], [4.0, 4.0, 0.0]])
    factors = jnp.array([1.0, 10.0, 100.0, np.nan])
    gradient = jax.vmap(jax.grad(lambda x: (jaxops.top_k(x, 4)[0] * factors).sum()))(x)
    assert gradient.tolist() == [[100, 1, 10], [1, 10, 100]]
