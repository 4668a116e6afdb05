"""Holds a call of the indexer, or of its gradient, to the oracle."""

import chex
import jax.numpy as jnp

import jaxops
from tests.support import indexer_oracle as oracle
from tests.support.indexer_oracle import assert_near, assert_selects


def check_selection(q, k, weights, top_k, **options):
    got = jaxops.lightning_indexer(q, k, weights, top_k=top_k, **options)
    chex.assert_type(got, [jnp.float32, jnp.int32])
    assert_selects(got, oracle.lightning_indexer(q, k, weights, top_k, **options))
    return got


def check_gradient(*args, tolerance=0, deterministic=True, **lengths):
    got = jaxops.lightning_indexer_grad(*args, deterministic=deterministic, **lengths)
    chex.assert_trees_all_equal_shapes_and_dtypes(got, args[:3])
    assert_near(got, oracle.lightning_indexer_grad(*args, **lengths), tolerance)
    return got
