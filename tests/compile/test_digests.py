"""Each TPU kernel is the one that was recorded. Read docs/contributing/checking-kernels.md to change one."""

import dataclasses
import json
from unittest import mock

import jax
import pytest

from jaxops.pallas_kernels.tpu.lib import tiles
from tests.compile.cases import lower_for
from tests.compile.tpu_digests import CASES, RECORD, of_case, of_lowered

RECORDED = json.loads(RECORD.read_text())
STORE = "v5e/serving/store-decode"


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_are_the_recorded_ones(name):
    assert of_case(name) == RECORDED[name]


def test_a_digest_sees_the_operations_in_a_kernel_and_no_others():
    case, recorded = CASES[STORE], RECORDED[STORE]
    renamed = dataclasses.replace(case, fn=jax.jit(jax.named_call(case.fn, name="another")))
    moved = dataclasses.replace(case, fn=lambda *x: case.fn(*x[:3], x[3] + 1, x[4]))
    assert of_lowered(lower_for("v5e", renamed)) == of_lowered(lower_for("v5e", moved)) == recorded

    jax.clear_caches()
    with mock.patch.object(tiles, "widen", lambda x: x.astype("float32") * 2):
        changed = of_lowered(lower_for("v5e", case))
    jax.clear_caches()
    assert changed != recorded
