"""The norm and `sum` through the real TPU compiler, held to what their speed depends on."""

import re

import jax.numpy as jnp
import pytest

from jaxops._cli.cases.inputs import BF16, F32
from jaxops.pallas_kernels.tpu.lib.stored_order import stored_order
from tests.compile.cases import Case, Spec, cases_of, compile_for
from tests.compile.stream_cases import PAST_32_BITS, assert_one_pass, norm, passes
from tests.compile.tpu_compiler import device

CASES = cases_of("streams", "tpu")
ON_7X = ["norm-7168-dynamic-fp8", "norm-32768-add-float32", "norm-odd-83", "sum-several", "sum-ragged-rows"]


@pytest.mark.parametrize(
    ("tpu", "name"), [*((tpu, name) for tpu in ("v5e", "v6e") for name in CASES), *(("7x", n) for n in ON_7X)]
)
def test_compiles_to_one_pass(tpu, name):
    compiled = compile_for(device(tpu), CASES[name], "tpu")
    assert "tpu_custom_call" in compiled.as_text()
    assert_one_pass(compiled, CASES[name])


@pytest.mark.parametrize("name", PAST_32_BITS)
def test_compiles_past_2_to_the_31_elements(name):
    assert_one_pass(compile_for(device("7x"), PAST_32_BITS[name], "tpu"), PAST_32_BITS[name])


@pytest.mark.parametrize(
    "case",
    [norm((64, 3, 1024)), norm((8, 1024), dynamic=True), norm((64, 1024), residual=BF16), CASES["sum-outer"]],
    ids=["given scale", "dynamic", "residual", "sum"],
)
def test_the_automatic_choice_takes_a_kernel_just_where_xla_takes_several_passes(case):
    in_xla, chosen = (compile_for(device("v5e"), case, name) for name in ("xla", None))
    assert ("tpu_custom_call" in chosen.as_text()) == (passes(in_xla, case) > 1)
    assert_one_pass(chosen, case)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((65536, 576), BF16),
        ((1000, 1001), F32),
        ((64, 1, 4096), F32),
        ((64, 1, 4096), BF16),
        ((8, 1024, 8, 64), jnp.int8),
        ((129, 65, 33), BF16),
    ],
)
def test_the_stored_order_is_the_compilers(shape, dtype):
    text = compile_for(device("v5e"), Case(jnp.max, lambda _: (Spec(shape, dtype),)), None).as_text()
    minor_first = re.search(r"entry_computation_layout=\{\(\w+\[[\d,]*\]\{([\d,]+)", text)[1]
    assert stored_order(shape, dtype) == [int(axis) for axis in reversed(minor_first.split(","))]
