"""Every GPU kernel through the real compiler, held to what its speed depends on."""

import dataclasses
import re

import pytest

import jaxops
from jaxops._cli.cases.inputs import BF16, F16, FP8
from tests.compile.cases import PAST_32_BITS, Case, Spec, assert_no_cache_is_copied, cases_of, each_of, ints
from tests.compile.gpu_compiler import compile_for_buffers, compile_on

CASES = cases_of("serving", "gpu")
# A tile's float32 sum is kept apart from the running one, and two of 256 columns do not fit the registers.
SERIALISED = {"attention-odd-highest-d256"}


@each_of(CASES)
def test_h100(name):
    case = CASES[name]
    compiled, reports = compile_on("h100", case)
    assert "mosaic_gpu" in compiled.as_text()
    assert_no_cache_is_copied(compiled, case)
    assert reports
    for report in reports:
        assert not report.warnings or name in SERIALISED
        if report.name == "paged_attention":
            assert report.count("HGMMA") and report.count("UTMALDG")
        if report.name == "latent_attention":
            assert report.count("HGMMA") and report.count(r"LDGSTS\.E\.BYPASS\.128")
        if case.tuned:
            assert report.spilled_bytes == 0
            if report.name not in ("paged_attention", "latent_attention", "merge_splits"):
                assert report.count(r"STG?\.E\.128") and report.count(r"LDG?\.E\.(128|64)")


def launches(compiled):
    return len(re.findall(r" (fusion|custom-call|copy)\(", compiled.as_text().partition("ENTRY")[2]))


def launches_of_decode(layers_from):
    """Counts a step's launches. `layers_from` gets a traced number, and returns the layers to run."""

    def step(k_pages, v_pages, q, k, v, table, lengths, traced):
        for layer in layers_from(traced):
            k_pages = jaxops.paged_cache_store(k_pages, table, k, lengths - 1, layer=layer)
            v_pages = jaxops.paged_cache_store(v_pages, table, v, lengths - 1, layer=layer)
            q = jaxops.paged_attention(q, k_pages, v_pages, table, lengths, layer=layer)
        return k_pages, v_pages, q

    pages = Spec((3, 128, 8, 64, 128), BF16)
    q, rows = (Spec((8, 1, heads, 128), BF16) for heads in (32, 8))
    compiled = compile_for_buffers(
        Case(step, lambda _: (pages, pages, q, rows, rows, ints(8, 16), ints(8), ints()), 2)
    )
    return launches(compiled)


def test_a_decode_call_takes_two_launches():
    """One fusion makes the small inputs and the counters' zeros, and the kernel merges its own splits."""
    assert launches(compile_for_buffers(CASES["attention-decode-64x8K"])) == 2


def test_a_layer_of_decode_takes_three_launches_and_a_step_two_more():
    """Two stores and attention. One fusion serves all the stores, and one makes each attention's inputs."""
    assert launches_of_decode(lambda _: range(3)) == 3 * 3 + 2


def test_a_traced_layer_of_decode_takes_five_launches():
    """It shares no fusion with other layers. Its two also clamp its number."""
    assert launches_of_decode(lambda traced: [traced]) == 5


@pytest.mark.parametrize(("dim", "stored"), [(576, FP8), (320, F16)])
def test_attention_compiles_for_keys_that_are_converted_and_wider_than_one_copy(dim, stored):
    q, k, v = Spec((2, 1, 8, dim), BF16), *(Spec((8, 1, 64, n), stored) for n in (dim, 128))
    _, reports = compile_on("h100", Case(jaxops.paged_attention, lambda _: (q, k, v, ints(2, 4), ints(2))))
    assert "paged_attention" in [report.name for report in reports]


def test_a_page_past_2_to_the_31_elements_gets_a_64_bit_offset():
    _, (report,) = compile_on("h100", PAST_32_BITS["load"])
    page_bytes = 8 * 64 * 128 * 2
    assert re.search(rf"(mul|mad)\.wide\.[su]32[^;]*\b{page_bytes}\b|shl\.b64[^;]*, 17;", report.ptx)


def test_attention_compiles_past_2_to_the_31_elements():
    compiled, _ = compile_on("h100", PAST_32_BITS["attention"])
    assert compiled.memory_analysis().argument_size_in_bytes > 2 * 2 * 2 * 2**31


def test_attention_on_xla_copies_no_cache():
    case = dataclasses.replace(CASES["attention-decode-64x8K"], scratch=1 << 30)
    compiled, reports = compile_on("h100", case, "xla")
    assert not reports
    assert_no_cache_is_copied(compiled, case)


@pytest.mark.parametrize("name", ["step-paged", "step-contiguous"])
def test_the_automatic_choice_takes_the_kernels_and_copies_no_cache(name):
    compiled, _ = compile_on("h100", CASES[name], implementation=None)
    assert "mosaic_gpu" in compiled.as_text()
    assert_no_cache_is_copied(compiled, CASES[name])
