"""The kernels with inline PTX, and those that they feed, executed as the compiler left them."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import indexer_oracle as oracle
from tests.ptx.launch import as_ptx
from tests.test_lightning_indexer import operands
from tests.test_top_k import hard_rows


@pytest.fixture(autouse=True)
def on_the_ptx_machine():
    with as_ptx(), jaxops.use_implementation("gpu"):
        yield


def test_top_k_of_ties_nans_and_negative_values():
    x = hard_rows(2100)[[2, 3, 4]]
    oracle.assert_selects(jaxops.top_k(x, 600), oracle.top_k(x, 600))


def test_top_k_in_two_launches():
    x = np.random.default_rng(0).standard_normal((1, 16400)).astype(jnp.bfloat16)
    oracle.assert_selects(jaxops.top_k(x, 100, sorted=False), oracle.top_k(x, 100, in_order=False))


def test_the_indexer_with_two_warpgroups_that_wrap_the_ring():
    args = operands(1, 5, 400, 64, 128, jnp.bfloat16)
    oracle.assert_selects(jaxops.lightning_indexer(*args, top_k=9), oracle.lightning_indexer(*args, 9))


@pytest.mark.parametrize(
    ("sizes", "deterministic"),
    [((64, 128, jnp.bfloat16), True), ((3, 20, jnp.float32), True), ((32, 64, jnp.bfloat16), False)],
)
def test_the_indexers_gradient(sizes, deterministic):
    rng = np.random.default_rng(0)
    args = (
        *operands(1, 2, 90, *sizes),
        rng.integers(-20, 100, (1, 2, 150)),
        oracle.grid(rng, "f", 1, 2, 150),
    )
    got = jaxops.lightning_indexer_grad(*args, deterministic=deterministic)
    oracle.assert_near(got, oracle.lightning_indexer_grad(*args), 0 if sizes[2] == jnp.float32 else 2**-8)
