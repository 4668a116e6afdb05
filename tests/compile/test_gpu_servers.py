"""The servers' call through the real compiler, and its further forms on the PTX machine."""

import pytest

import jaxops
from jaxops._cli.cases.servers import CHECKED, LARGE
from tests.compile.cases import for_compiler
from tests.compile.gpu_compiler import automatic_kernels, compile_on
from tests.support.marks import in_the_rest, in_the_rest_but
from tests.support.oracle import F32, FP8
from tests.support.ptx.launch import as_ptx
from tests.support.servers import Step

PAIRS = [(card, name) for card in ("h100", "rtx4090") for name in LARGE] + [
    ("a100", "fp8"),
    ("b200", "decode"),
]


@pytest.mark.parametrize(("card", "name"), in_the_rest_but([("h100", "decode")], PAIRS))
def test_the_automatic_choice_reads_the_pool_where_it_lies_with_no_spills(card, name):
    reports = automatic_kernels(card, for_compiler(LARGE[name]))
    store, attention = (
        x for x in sorted(reports, key=lambda x: "attention" in x.name) if x.name != "merge_splits"
    )
    assert store.name == "paged_cache_store" and store.count(r"STG?\.E\.128")
    by_tma = card == "h100" and name != "pages-of-one"
    assert attention.count("UTMALDG" if by_tma else r"LDGSTS\.E\.BYPASS\.128")
    assert attention.count("HGMMA" if card == "h100" else "HMMA")
    assert not any(report.spilled_bytes or report.warnings for report in reports)


@in_the_rest
@pytest.mark.parametrize("name", ["servers-odd", "servers-fp8"])
def test_odd_sizes_compile(name):
    _, reports = compile_on("h100", for_compiler(CHECKED[name], tuned=False))
    assert any("attention" in report.name for report in reports)


STEPS = {
    "fp8 with a head of padding": Step([300], [20], (12, 3), 128, 96, stored=FP8),
    "fp8 in pages of two": Step([330, 3], [1, 3], (4, 1), 2, 128, stored=FP8),
    "float32 in pages of five": Step([200], [3], (3, 1), 5, 20, F32),
}


@in_the_rest
@pytest.mark.parametrize("card", ["h100", "a100"])
@pytest.mark.parametrize("name", STEPS)
def test_converted_pages_run_on_the_ptx_machine(card, name):
    with as_ptx(card), jaxops.use_implementation("gpu"):
        STEPS[name].check()


@in_the_rest
def test_so_do_plain_ones_in_99_kib():
    with as_ptx("rtx4090"), jaxops.use_implementation("gpu"):
        Step([330, 3], [1, 3], page_size=1).check()
