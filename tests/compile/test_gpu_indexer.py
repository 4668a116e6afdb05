"""The GPU kernels of `top_k` and the indexer through the real compiler."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.compile.cases import assert_no_cache_is_copied, cases_of
from tests.compile.gpu_compiler import compile_on

CASES = cases_of("indexer", "gpu")
NEEDED = {
    "top_k": [r"LDG?\.E\.128", "ATOMS"],
    "index_scores": ["[HQ]GMMA", "UTMALDG"],
    "lightning_indexer_sizes": ["HGMMA", r"LDGSTS\.E\.BYPASS\.128"],
    "lightning_indexer_grad": ["HGMMA", r"LDGSTS\.E\.BYPASS\.128", "UBLKRED"],
}


@pytest.mark.parametrize("name", CASES)
def test_h100(name):
    case = CASES[name]
    compiled, reports = compile_on("h100", case, None if case.tuned else "gpu")
    assert_no_cache_is_copied(compiled, case)
    assert reports
    for report in reports if case.tuned else ():
        assert not report.warnings and report.spilled_bytes == 0
        assert all(report.count(instruction) for instruction in NEEDED[report.name])


def kernels_of(gpu, name):
    compiled, reports = compile_on(gpu, CASES[name], None)
    assert_no_cache_is_copied(compiled, CASES[name])
    return [(report.name, report.spilled_bytes) for report in reports]


@pytest.mark.parametrize("gpu", ["a100", "b200"])
def test_other_gpus_get_the_top_k_kernel_and_the_xla_indexer_within_its_memory(gpu):
    # Mosaic keeps the first architecture that a process compiles for.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        assert fresh.submit(kernels_of, gpu, "top_k-k8192").result() == [("top_k", 0)]
        assert (
            fresh.submit(kernels_of, gpu, "forward-128K" if gpu == "a100" else "backward-128K").result() == []
        )
