"""The GPU kernels of range attention through the real compiler."""

from tests.compile.cases import assert_no_cache_is_copied, cases_of, each_of
from tests.compile.gpu_compiler import compile_on

CASES = cases_of("range", "gpu")
WIDE = ("range-latent-8K", "range-compressed-32K", "range-odd-soft-cap-d256")


@each_of(CASES)
def test_h100(name):
    case = CASES[name]
    compiled, reports = compile_on("h100", case, None if case.tuned else "gpu")
    assert_no_cache_is_copied(compiled, case)
    # The forward pass, dq, and dk with dv. Wide heads first correct `delta` in a walk of its own.
    assert len(reports) == (4 if name in WIDE else 3)
    for report in reports if case.tuned else ():
        assert (report.name, report.warnings, report.spilled_bytes) == (report.name, [], 0)
        assert report.count("HGMMA") and report.count(r"(LDGSTS\.E\.BYPASS\.128|UTMALDG)")
        assert not report.count(r"(ATOMG|REDG?)\.\w+")
