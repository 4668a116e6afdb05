import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import oracle
from tests.support.marks import unusual, unusual_but
from tests.support.oracle import BF16, F16, F32, FP8, assert_same, normal

OPERATORS = ["kv_cache_update", "kv_cache_shift"]

# cache shape, axis, rows written, step, type
CASES = {
    "decode": ((3, 40, 8, 128), 1, 1, [0, 17, 39], BF16),
    "prefill": ((2, 83, 3, 32), 1, 19, [5, 70], F32),
    "heads_first": ((2, 3, 48, 128), 2, 5, [14, 46], BF16),
    "one_step_for_all": ((2, 24, 2, 64), 1, 7, 20, F32),
    "time_first": ((11, 3, 5), 0, 4, 2, F32),
    "integers_time_last": ((2, 3, 13), -1, 3, [11, 1], np.int32),
    "padding_and_overflow": ((4, 16, 128), 1, 3, [-1, -7, 16, 2**31 - 1], FP8),
    "longer_than_the_cache": ((2, 5, 4), 1, 9, [0, 2], BF16),
    "many_tiles": ((1, 2200, 128), 1, 1030, 1100, F32),
    "no_rows": ((2, 8, 4), 1, 0, [0, 3], F32),
}


def arrays(shape, axis, rows, dtype):
    update_shape = list(shape)
    update_shape[axis] = rows
    return (8 * normal(0, shape)).astype(dtype), (8 * normal(1, update_shape)).astype(dtype)


@pytest.mark.parametrize("case", unusual_but(["decode", "padding_and_overflow"], CASES))
@pytest.mark.parametrize("name", OPERATORS)
def test_matches_the_contract(implementation, name, case):
    shape, axis, rows, step, dtype = CASES[case]
    cache, update = arrays(shape, axis, rows, dtype)
    got = getattr(jaxops, name)(cache, update, step, axis=axis)
    chex.assert_type(got, dtype)
    assert_same(got, getattr(oracle, name)(cache, update, step, axis))


@unusual
@pytest.mark.parametrize("name", OPERATORS)
def test_a_traced_layer_changes_only_that_layer(implementation, name):
    stack, update = normal(0, (3, 2, 16, 8, 128), BF16), normal(1, (2, 2, 8, 128), BF16)
    write = jax.jit(lambda layer: getattr(jaxops, name)(stack, update, jnp.array([3, 15]), layer=layer))
    want = oracle.f64(stack)
    want[1] = getattr(oracle, name)(stack[1], update, [3, 15])
    assert_same(write(1), want)
    for missing in (-1, 3):
        assert_same(write(missing), stack)


def test_write_past_the_end_keeps_stored_rows(implementation):
    assert_same(jaxops.kv_cache_update(F32([1, 2, 3, 0]), F32([8, 9]), 3, axis=0), [1, 2, 3, 8])


def test_shift_drops_the_oldest_and_step_zero_clears(implementation):
    cache = np.full(3, np.nan, F32)
    for step, value in enumerate([1, 2, 3, 4]):
        cache = jaxops.kv_cache_shift(cache, F32([value]), step, axis=0)
    assert_same(cache, [4, 3, 2])
    assert_same(jaxops.kv_cache_shift(cache, F32([9]), 0, axis=0), [9, 0, 0])


@unusual
def test_shift_keeps_each_block_in_order(implementation):
    cache = np.zeros((1, 5), F32)
    for step, want in enumerate([[1, 2, 0, 0, 0], [3, 4, 1, 2, 0], [5, 6, 3, 4, 1]]):
        cache = jaxops.kv_cache_shift(cache, F32([[2 * step + 1, 2 * step + 2]]), step)
        assert_same(cache, [want])


@pytest.mark.parametrize("name", OPERATORS)
def test_fp8_saturates(implementation, name):
    got = getattr(jaxops, name)(np.zeros((1, 4), FP8), F32([[1000, -1000, np.inf, 465]]), 0)
    assert_same(got, [[448, -448, 448, 448]])


@unusual
@pytest.mark.parametrize(("shape", "axis"), [((1, 1, 2, 4), 1), ((1, 2, 1, 4), 2)])
def test_a_scale_per_head_divides(implementation, shape, axis):
    got = jaxops.kv_cache_update(np.zeros(shape, FP8), np.full(shape, 6, F32), 0, axis=axis, scale=[2, 0.5])
    assert_same(got.reshape(2, 4), [[3] * 4, [12] * 4])


@unusual
@pytest.mark.parametrize("name", OPERATORS)
def test_float16_runs_or_is_refused_by_name(implementation, name):
    cache, update = arrays((2, 8, 4), 1, 2, F16)
    if implementation == "tpu":
        with pytest.raises(jaxops.UnsupportedError, match="float16"):
            getattr(jaxops, name)(cache, update, 3)
    else:
        assert_same(getattr(jaxops, name)(cache, update, 3), getattr(oracle, name)(cache, update, 3))


@unusual
@pytest.mark.parametrize("name", OPERATORS)
def test_gradients_follow_the_rows(implementation, name):
    cache, update = arrays((2, 6, 4), 1, 2, F32)
    cotangent = normal(2, cache.shape)
    _, pull_back = jax.vjp(lambda *x: getattr(jaxops, name)(*x, jnp.array([5, 1])), cache, update)
    d_cache, d_update = pull_back(cotangent)
    # The operator is linear, so its transpose must satisfy <f(x), y> = <x, f'(y)>.
    want = np.vdot(getattr(oracle, name)(cache, update, [5, 1]), cotangent)
    np.testing.assert_allclose(np.vdot(cache, d_cache) + np.vdot(update, d_update), want, rtol=1e-5)


@unusual
@pytest.mark.parametrize("name", OPERATORS)
def test_generated_shapes(for_examples, name):
    @for_examples
    def _(data):
        shape = data.draw(st.lists(st.integers(0, 7), min_size=1, max_size=4))
        axis = data.draw(st.integers(0, len(shape) - 1))
        steps = st.integers(-2, shape[axis] + 1)
        step = data.draw(steps | st.lists(steps, min_size=shape[0], max_size=shape[0]) if axis else steps)
        cache, update = arrays(shape, axis, data.draw(st.integers(0, 9)), F32)
        want = getattr(oracle, name)(cache, update, step, axis) if cache.size else cache
        assert_same(getattr(jaxops, name)(cache, update, step, axis=axis), want)
