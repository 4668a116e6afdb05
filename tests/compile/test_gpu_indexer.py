"""The GPU kernels of `top_k` and the indexer through the real compiler."""

import pytest

from tests.compile.cases import assert_no_cache_is_copied, cases_of, each_of
from tests.compile.gpu_compiler import compile_on

CASES = cases_of("indexer", "gpu")
NEEDED = {
    "top_k": [r"LDG?\.E\.128", "ATOMS"],
    "index_scores": ["[HQ]GMMA", "UTMALDG"],
    "block_scores": ["HGMMA", r"LDGSTS\.E\.BYPASS\.128"],
    "listed_scores": ["HGMMA", r"LDGSTS\.E\.BYPASS\.128"],
    "lightning_indexer_sizes": ["HGMMA", r"LDGSTS\.E\.BYPASS\.128"],
    "lightning_indexer_grad": ["HGMMA", r"LDGSTS\.E\.BYPASS\.128", "UBLKRED"],
}


@each_of(CASES)
def test_h100(name):
    case = CASES[name]
    compiled, reports = compile_on("h100", case, None if case.tuned else "gpu")
    assert_no_cache_is_copied(compiled, case)
    assert reports
    for report in reports if case.tuned else ():
        assert not report.warnings and report.spilled_bytes == 0
        assert all(report.count(instruction) for instruction in NEEDED[report.name])


@pytest.mark.parametrize("name", ["forward-128K", "backward-128K"])
def test_xla_stays_within_the_same_memory(name):
    compiled, reports = compile_on("h100", CASES[name], "xla")
    assert not reports
    assert_no_cache_is_copied(compiled, CASES[name])
