"""Each TPU program is the one that was recorded. See docs/development.md before recording one again."""

import dataclasses
import json
from unittest import mock

import jax
import pytest

from jaxops.pallas_kernels.tpu.lib import tiles
from tests.compile.cases import lower_for
from tests.compile.tpu_digests import CASES, RECORD, digests, of_case

RECORDED = json.loads(RECORD.read_text())
STORE = "v5e/serving/store-decode"


@pytest.mark.parametrize("name", CASES)
def test_the_program_is_the_recorded_one(name):
    assert of_case(name) == RECORDED[name]


def test_a_digest_ignores_names_and_sees_operations_around_a_kernel_and_in_it():
    case, recorded = CASES[STORE], RECORDED[STORE]
    renamed = dataclasses.replace(case, fn=jax.jit(jax.named_call(case.fn, name="another")))
    assert digests(lower_for("v5e", renamed)) == recorded

    moved = digests(
        lower_for("v5e", dataclasses.replace(case, fn=lambda *x: case.fn(*x[:3], x[3] + 1, x[4])))
    )
    assert moved["kernels"] == recorded["kernels"] and moved["program"] != recorded["program"]

    jax.clear_caches()
    with mock.patch.object(tiles, "widen", lambda x: x.astype("float32") * 2):
        changed = digests(lower_for("v5e", case))
    jax.clear_caches()
    assert changed["kernels"] != recorded["kernels"] and changed["program"] != recorded["program"]
