"""Every GPU kernel compiled inside callers' programs. The buffers that each is given are checked."""

import contextlib
import functools
import re
from unittest import mock

import jax
import pytest
from jax.experimental.mosaic.gpu import core as mosaic_core

import jaxops
from jaxops._cli.cases.inputs import BF16, F32
from jaxops._cli.check.callers import inside_callers
from jaxops._cli.check.catalogue import OPERATORS
from tests.compile.cases import Case, Spec, ints, lowered_on
from tests.compile.gpu_compiler import compile_for_buffers, compile_on, devices
from tests.support.marks import in_the_rest

IN_CALLERS = {
    f"{operator}/{caller}": case
    for operator, cases in OPERATORS.items()
    for caller, case in inside_callers(cases["plain"]).items()
}
READ_POOLS = [x for x in OPERATORS if x.startswith("paged") and x != "paged_cache_store"]


def for_the_compiler(case):
    specs = [x.spec("gpu") for x in case.inputs]
    return Case(case, lambda _: specs, len(specs) * case.donated, highest=case.precision == "highest")


def marks_of(name):
    """One launch serves every kernel. So CI has each operator in one caller, and an in-place one in all."""
    operator, caller = name.split("/")
    return [] if operator == "paged_cache_store" or caller == "at-odd-offsets-in-a-loop" else [in_the_rest]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in IN_CALLERS])
def test_every_kernel_gets_the_buffers_that_it_assumes(name):
    compiled = compile_for_buffers(for_the_compiler(IN_CALLERS[name]))
    assert "mosaic_gpu" in compiled.as_text()


@contextlib.contextmanager
def without_barriers():
    jax.clear_caches()
    with mock.patch.object(jax.lax, "optimization_barrier", lambda x: x):
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("paged_cache_store/beside-slices", "drops its aliasing"),
        ("paged_cache_load/at-odd-offsets", r"dynamic_slice\S* gives a kernel a misaligned pointer, 2 bytes"),
        ("paged_cache_load/at-odd-offsets-in-a-loop", r"update_slice\S* gives a kernel a misaligned pointer"),
    ],
)
def test_the_check_sees_what_xla_does_without_the_barriers(name, fault):
    with without_barriers(), pytest.raises(AssertionError, match=fault):
        compile_for_buffers(for_the_compiler(IN_CALLERS[name]))


def top_k_of_all_but_the_first(logits):
    return jaxops.top_k(logits[:, 1:], 50)


def attend_from_a_fused_projection(x, pages, table, lengths):
    return jaxops.paged_attention(x[:, 8:4104].reshape(1, 1, 32, 128), pages, pages, table, lengths)


@pytest.mark.parametrize(
    ("call", "arguments", "offset"),
    [
        (top_k_of_all_but_the_first, [Spec((1, 32001), F32)], 4),
        (
            attend_from_a_fused_projection,
            [Spec((1, 6152), BF16), Spec((8, 8, 64, 128), BF16), ints(1, 2), ints(1)],
            16,
        ),
    ],
)
def test_a_static_slice_reaches_its_kernel_aligned(call, arguments, offset):
    case = Case(call, lambda _: arguments)
    assert "mosaic_gpu" in compile_for_buffers(case).as_text()
    with without_barriers(), pytest.raises(AssertionError, match=f"misaligned pointer, {offset} bytes"):
        compile_for_buffers(case)


def one_of_a_stack(call, *arrays):
    return call(*(x[1] if x.ndim == 5 else x for x in arrays))


def each_of_a_stack(call, *arrays):
    def step(_, pools):
        return None, call(*(pools.get(i, x) for i, x in enumerate(arrays)))

    return jax.lax.scan(step, None, {i: x for i, x in enumerate(arrays) if x.ndim == 5})[1]


@pytest.mark.parametrize("program", [one_of_a_stack, each_of_a_stack])
@pytest.mark.parametrize("operator", READ_POOLS)
def test_a_pool_that_is_cut_from_a_stack_is_not_copied(operator, program):
    call = OPERATORS[operator]["plain"].fn
    specs = dict(zip(call.inputs, call.specs("gpu"), strict=True))
    stacks = {name: Spec((3, 4096, *x.shape[1:]), x.dtype) for name, x in specs.items() if "pages" in name}
    compiled = compile_for_buffers(
        Case(functools.partial(program, call), lambda _: [*(specs | stacks).values()])
    )
    assert compiled.memory_analysis().temp_size_in_bytes < min(x.size for x in stacks.values()) // 3


def test_a_kernel_tests_the_pointer_of_a_pool_that_it_reads_in_place():
    """ptxas is told that the pointer is aligned, and could drop the test."""
    arguments = [Spec((8, 2, 64, 64), BF16), ints(1, 2), ints(1)]
    _, (report,) = compile_on("h100", Case(jaxops.paged_cache_load, lambda _: arguments))
    assert report.count(r"BPT\.TRAP") == 1


def test_instructions_for_a_whole_warp_are_convergent():
    modules = []
    serialise = mosaic_core._run_serde_pass

    def noting(module, **options):
        modules.append(module.operation.get_asm())
        return serialise(module, **options)

    with mock.patch.object(mosaic_core, "_run_serde_pass", noting):
        lowered_on(devices("a100")[0], for_the_compiler(OPERATORS["paged_attention"]["plain"]), "gpu")
    ours = re.findall(r'.*inline_asm.*"(?:shfl|ldmatrix|mma)\.sync.*~\{memory\}.*', "".join(modules))
    assert {re.search(r'"(\w+)\.sync', line)[1] for line in ours} == {"shfl", "ldmatrix", "mma"}
    assert all("convergent" in line for line in ours)
