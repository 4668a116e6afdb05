"""The TPU kernels of `top_k` and the indexer through the real compiler."""

import pytest

from tests.compile.cases import assert_no_cache_is_copied, cases_of, compile_for
from tests.compile.tpu_compiler import device

CASES = cases_of("indexer", "tpu")
PUBLISHED = ("forward-128K", "backward-128K", "top_k-64x64K", "paged-decode-fp8-keys")


@pytest.mark.parametrize(
    ("tpu", "name"),
    [*(("v5e", name) for name in CASES), *((tpu, name) for tpu in ("v6e", "7x") for name in PUBLISHED)],
)
def test_compiles_within_its_memory(tpu, name):
    compiled = compile_for(device(tpu), CASES[name], None if CASES[name].tuned else "tpu")
    assert "tpu_custom_call" in compiled.as_text()
    assert_no_cache_is_copied(compiled, CASES[name])
