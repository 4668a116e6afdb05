"""An operator needs only its record and a formula. It then gets the choice, `vmap` and sharding."""

import inspect
from unittest import mock

import jax
import numpy as np
import pytest

import jaxops
from jaxops._core.args.record import Record, axes, static
from jaxops._core.config import settings_of
from jaxops._core.target import Support, Target
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.operator import KERNELS, OPERATORS, Operator
from tests.support.devices import H100, on
from tests.support.implementations import skip_if_jax_is_too_old_for, skip_unless_on_a_cpu_with_its_kernels
from tests.support.meshes import make_mesh, place, sent

X, GAIN = np.arange(24, dtype=np.float32).reshape(2, 4, 3), np.float32([1, 2, 3, 4])
WANT = (X * GAIN[None, :, None]).sum(2) + 7


class GainArgs(Record):
    x: jax.Array = axes("BH")
    gain: jax.Array = axes("H")
    bias: int = static()

    @property
    def result_axes(self):
        return "BH"


def formula(args):
    return args.x.sum(2) * args.gain[None] + args.bias


@pytest.fixture
def gain():
    with mock.patch.dict(OPERATORS):
        operator = Operator("gain", reference=formula)

        def public(x, gain, implementation=None):
            plan = choose(operator, implementation, x, spec=None)
            return call(lambda plan, bias, *arrays: plan.run(GainArgs(*arrays, bias)), plan, 7, x, gain)

        yield public


def test_with_no_kernel_a_gpu_gets_xla(gain):
    np.testing.assert_array_equal(gain(X, GAIN), WANT)
    with on(H100):
        (choice,) = jaxops.explain(gain, X, GAIN)
        assert (choice.implementation, choice.reason) == ("xla", "gain has no GPU kernel")
        with pytest.raises(jaxops.UnsupportedError, match="gain has no GPU kernel"):
            jaxops.explain(gain, X, GAIN, "gpu")


def test_the_labels_give_it_vmap_and_sharding(gain):
    np.testing.assert_array_equal(jax.vmap(gain, (0, None))(np.stack([X, X]), GAIN), [WANT, WANT])
    mesh = make_mesh()
    with jax.set_mesh(mesh):
        arguments = place((X, GAIN), (jax.P("x", "y"), jax.P()), mesh)
        compiled = jax.jit(gain).lower(*arguments).compile()
        np.testing.assert_array_equal(compiled(*arguments), WANT)
        assert not sent(compiled)
        with pytest.raises(ValueError, match=r"x has an inner axis sharded"):
            gain(*place((X.swapaxes(1, 2), GAIN[:3]), (jax.P(None, None, "x"), jax.P()), mesh))


def signature(function):
    """The types of its required parameters, and then of its result."""
    found = inspect.signature(function, eval_str=True)
    required = [x.annotation for x in found.parameters.values() if x.default is x.empty]
    return [*required, found.return_annotation]


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_loads_and_has_its_operators_signature(name):
    skip_if_jax_is_too_old_for(name)
    if name == "cpu":
        skip_unless_on_a_cpu_with_its_kernels()
    for operator in (x for x in OPERATORS.values() if x.has_kernel(name)):
        kernel, (args, result) = operator.kernel(name), signature(operator.reference)
        assert signature(kernel.run) == [args, Target, result], operator.name
        assert signature(kernel.support) == [operator.spec, Target, Support], operator.name
        assert kernel.config is None or settings_of(kernel.config), operator.name
