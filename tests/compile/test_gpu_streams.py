"""The norm and `sum` through the real GPU compiler, held to what their speed depends on."""

import re

import pytest

import jaxops
from jaxops._cli.cases.inputs import BF16
from jaxops.pallas_kernels.gpu import sum as gpu_sum
from tests.compile.cases import cases_of, each_of
from tests.compile.gpu_compiler import compile_on
from tests.compile.stream_cases import PAST_32_BITS, assert_one_pass, norm, passes, total
from tests.support.marks import in_the_rest
from tests.support.oracle import normal
from tests.support.ptx.traffic import issued_bytes

CASES = cases_of("streams", "gpu")


@each_of(CASES)
def test_h100(name):
    case = CASES[name]
    compiled, reports = compile_on("h100", case)
    assert_one_pass(compiled, case)
    assert reports
    assert not any(report.warnings or report.spilled_bytes for report in reports)
    assert not any(report.count(r"(ATOM|RED)G?\.E") for report in reports)
    if case.tuned:  # The reports come in no fixed order, and a second stage may be narrow.
        assert any(report.count(r"LDG?\.E\.128") >= 4 for report in reports)


@in_the_rest
def test_the_norm_moves_at_most_1_3_times_the_least():
    """One multiprocessor gets the rows that each of an H100's has in `norm/4096`."""
    x = normal(0, (32768 // 132, 4096), BF16)
    issued = issued_bytes(lambda: jaxops.quant_rms_norm(x, x[0], x[1], 0.05, 3), multiprocessors=1)
    assert 1 <= issued / (3 * x.size) <= 1.3


@pytest.mark.parametrize(("name", "row_bytes"), [("sum-whole", 2**31), ("sum-outer", 2**16), ("norm", 2**13)])
def test_rows_past_2_to_the_31_elements_get_64_bit_offsets(name, row_bytes):
    compiled, reports = compile_on("h100", PAST_32_BITS[name])
    assert_one_pass(compiled, PAST_32_BITS[name])
    offset = rf"(mul|mad)\.wide\.u32[^;]*\b{row_bytes}\b|shl\.b64[^;]*, {row_bytes.bit_length() - 1};"
    assert any(re.search(offset, report.ptx) for report in reports)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_tile_of_very_long_odd_rows_stays_within_32_bit_offsets(axis):
    shape = (8, 2**29 + 1)
    blocking = gpu_sum._choose_blocking(gpu_sum._view(shape, (axis,)), BF16)
    assert blocking.tile[0] * shape[1] // blocking.vector < 2**31
    assert compile_on("h100", total(shape, axis))[1]


@pytest.mark.parametrize(
    "case",
    [
        norm((64, 16384)),
        norm((64, 16392)),
        norm((1, 4096)),
        norm((64, 4096), dynamic=True),
        norm((64, 4096), residual=BF16),
        total((4096, 4096), 0),
    ],
    ids=["widest fused", "wider", "one row", "dynamic", "residual", "sum"],
)
def test_the_automatic_choice_takes_a_kernel_just_where_xla_takes_several_passes(case):
    in_xla, _ = compile_on("h100", case, "xla")
    _, kernels = compile_on("h100", case, None)
    assert bool(kernels) == (passes(in_xla, case) > 1)
