"""Every argument of every operator, given what people really pass. Each works, or the error names it."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from tests.support.marks import in_ci
from tests.support.operator_table import ALL, OPERATORS, assert_close, by_reference, each_operator

pytestmark = pytest.mark.usefixtures("quick_compiles")


def mistakes(x):
    """Arrays that are wrong for most arguments, and right for a few."""
    yield x.astype(np.float32 if x.dtype == np.int32 else np.int32)
    yield x.astype(np.complex64)
    yield x[None, None]
    if x.ndim:
        yield x[0]
        yield np.concatenate([x, x[..., :1]], -1)
    if x.ndim == 2:
        yield x[:, None, :, None]  # As cuDNN shapes a table.
    for axis in range(x.ndim - 1):
        if x.shape[axis] != x.shape[axis + 1]:
            yield x.swapaxes(axis, axis + 1)


def unnamed(op, name, value, traced=False, must_fail=False):
    """What is wrong with how `op` takes this value for the argument `name`, if anything."""
    arguments = op.arguments() | op.options
    try:
        if traced:
            jax.eval_shape(lambda value: op.function(**arguments | {name: value}), value)
        else:
            jax.eval_shape(lambda: op.function(**arguments | {name: value}))
    except (TypeError, ValueError, NotImplementedError) as error:
        is_ours = not isinstance(error, jax.errors.JAXTypeError)
        if is_ours and re.search(rf"\b{name}\b", str(error)):
            return []
        return [f"{name}={np.shape(value) or value!r}: {error}"[:300]]
    return [f"{name}={value!r} is accepted"] if must_fail else []


@pytest.mark.parametrize("name", ALL)
def test_a_wrong_array_is_named(name):
    op, found = ALL[name], []
    for argument, x in op.arguments().items():
        found += unnamed(op, argument, "text", must_fail=True)
        for wrong in mistakes(x):
            found += unnamed(op, argument, wrong)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", ALL)
def test_a_wrong_or_traced_option_is_named(name):
    op, found = ALL[name], []
    for option in inspect.signature(op.function).parameters.keys() - op.arrays.keys():
        found += unnamed(op, option, "text", must_fail=option != "debug_str")
        found += unnamed(op, option, 1, traced=True)
        for wrong in (0, -7, 2.5, [[1, 2, 3]]):
            found += unnamed(op, option, wrong)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", ALL)
def test_lists_and_64_bit_arrays_stand_for_arrays(name):
    op = ALL[name]
    arguments, want = op.arguments(), jax.eval_shape(op, op.arguments())
    for convert in (np.ndarray.tolist, lambda x: x.astype(f"{x.dtype.kind}8")):
        given = {x: convert(array) for x, array in arguments.items()}
        assert jax.eval_shape(lambda given=given: op(given)) == want


INDEXED = [name for name, op in OPERATORS.items() if len(op.floats) < len(op.arrays)]


def out_of_range(op):
    """Each integer argument in turn, with every other entry at one end of int32."""
    for name in op.arrays.keys() - op.floats:
        for extreme in (2**31 - 1, -(2**31)):
            wrong = op.arguments()[name].copy()
            wrong.reshape(-1)[::2] = extreme
            yield name, extreme, op.arguments() | {name: wrong}


@each_operator(INDEXED, gpu=["paged_cache_store"])
@in_ci
def test_values_out_of_range_give_the_formulas_result(implementation, name):
    call = jax.jit(ALL[name])
    for _, _, arguments in out_of_range(ALL[name]):
        assert_close(call(arguments), by_reference(name)(arguments))


@pytest.mark.parametrize("name", INDEXED)
def test_checkify_names_each_value_out_of_range(name):
    op = ALL[name]
    call = jax.jit(lambda arguments: checkify.checkify(op)(arguments)[0])
    assert call(op.arguments()).get() is None
    for argument, extreme, arguments in out_of_range(op):
        if (name, argument, extreme > 0) != ("kv_cache_shift", "step", True):  # Its steps only count up.
            assert argument in (call(jax.tree.map(jnp.asarray, arguments)).get() or ""), (argument, extreme)
