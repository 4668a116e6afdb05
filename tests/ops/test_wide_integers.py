"""An integer that needs more than 32 bits keeps its meaning, or is refused. It never wraps unasked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops import compat

pytestmark = pytest.mark.usefixtures("quick_compiles")
LARGE = np.full(4, 2**30, np.int32)


@pytest.mark.parametrize(
    ("dtype", "first", "second"),
    [
        (np.int64, 2**40, 2**40 + 1),
        (np.int64, 2**32, 2**33),
        (np.uint32, 3 * 10**9, 4 * 10**9),
        (np.uint64, 2**63, 2**64 - 1),
        (np.int8, 127, 0),
    ],
)
def test_wide_segment_ids_stay_distinct(dtype, first, second):
    ids = np.array([[first, first, second, second, first]], dtype)
    want = [[[0, 0, 2, 2, 4]], [[2, 2, 4, 4, 5]]]
    np.testing.assert_array_equal(jaxops.key_range_from_segment_ids(ids), want)
    with jax.enable_x64(ids.itemsize > 4):
        np.testing.assert_array_equal(jax.jit(jaxops.key_range_from_segment_ids)(ids), want)


def test_a_wide_negative_segment_id_is_padding():
    got = jaxops.key_range_from_segment_ids([[-(2**40), 2**40, 2**40, -1, 0]])
    np.testing.assert_array_equal(got, [[[0, 1, 1, 0, 4]], [[0, 3, 3, 0, 5]]])


@pytest.mark.parametrize(
    "call",
    [
        lambda: compat.sum_dim(LARGE, dtype=np.int64),
        lambda: compat.sum_dim(LARGE),
        lambda: compat.sum_dim(np.uint32([2**31, 2**31])),
        lambda: jaxops.sum(LARGE, dtype="uint64"),
        lambda: jax.jit(lambda x: jaxops.sum(x, dtype=jnp.int64))(LARGE),
        lambda: jaxops.sum(np.int64([2**32, 0])),
        lambda: jaxops.kv_cache_update(np.zeros((1, 1), np.int64), [[2**32]], 0),
        lambda: compat.graphcore_kv_cache(None, 0, [2**32], max_len=1)[1],
    ],
)
def test_what_needs_64_bits_asks_for_them(call):
    with pytest.raises(ValueError, match="64-bit mode"):
        call()
    with jax.enable_x64():
        assert call().item() == 2**32


def test_32_bits_stand_in_for_64_where_they_hold_the_sum():
    assert jaxops.sum(LARGE // 4, dtype=np.int64) == 2**30
    assert jaxops.sum(LARGE, dtype=np.float64) == 2.0**32
    assert jax.jit(lambda x: jaxops.sum(x, dtype=np.int64))(np.int8([127, 127])) == 254


def test_a_sum_wraps_when_asked_to():
    assert compat.sum_dim(LARGE, dtype=np.int32) == jaxops.sum(LARGE) == 0
    assert compat.sum_dim(np.int32([2**31 - 1, 2**31 - 1, -(2**31), 1])) == 2**31 - 1


def test_checkify_reports_a_sum_that_wraps_under_jit():
    call = jax.jit(checkify.checkify(compat.sum_dim))
    assert call(LARGE // 4)[0].get() is None
    assert "64-bit mode" in call(LARGE)[0].get()


def test_a_scale_may_be_a_wide_integer():
    assert jaxops.paged_cache_load(np.ones((1, 1, 1, 1), np.float32), [[0]], 1, scale=2**40).item() == 2.0**40
