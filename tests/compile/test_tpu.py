"""Every TPU kernel through the real compiler, held to what its speed depends on."""

import json
import subprocess
import sys

import pytest

from tests.compile.cases import PAST_32_BITS, assert_no_cache_is_copied, cases_of, compile_for
from tests.compile.tpu_compiler import TPUS, device, require_isolation

CASES = cases_of("serving", "tpu")


@pytest.mark.parametrize(
    ("tpu", "name"), [(tpu, name) for name in CASES for tpu in TPUS if CASES[name].tuned or tpu != "7x"]
)
def test_compiles_and_copies_no_cache(tpu, name):
    compiled = compile_for(device(tpu), CASES[name], "tpu")
    assert "tpu_custom_call" in compiled.as_text()
    assert_no_cache_is_copied(compiled, CASES[name])


@pytest.mark.parametrize("case", PAST_32_BITS.values(), ids=list(PAST_32_BITS))
def test_compiles_past_2_to_the_31_elements(case):
    compiled = compile_for(device("7x"), case, "tpu")
    assert compiled.memory_analysis().argument_size_in_bytes > 2 * 2 * 2**31
    assert_no_cache_is_copied(compiled, case)


@pytest.mark.parametrize("name", ["step-paged", "step-paged-d64-fp8", "step-contiguous"])
def test_the_automatic_choice_takes_the_kernels_and_copies_no_cache(name):
    compiled = compile_for(device("v5e"), CASES[name], None)
    assert "tpu_custom_call" in compiled.as_text()
    assert_no_cache_is_copied(compiled, CASES[name])


@pytest.mark.parametrize("tpu", ["v5e", "v6e"])
def test_decode_takes_no_more_bundles_per_key_than_jaxs_kernel(tpu):
    require_isolation()
    command = [sys.executable, "-m", "tests.compile.tpu_bundles", tpu]
    bundles = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert 0 < bundles.pop("jaxops") <= min(bundles.values())
