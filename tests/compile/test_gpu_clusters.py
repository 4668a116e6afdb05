"""`Tuned("gpu", cluster=2)`: two blocks share each tile by multicast."""

import pytest

import jaxops
from tests.compile.cases import cases_of
from tests.compile.gpu_compiler import compile_on
from tests.support import attention_checks, oracle
from tests.support.marks import in_the_rest
from tests.support.oracle import BF16
from tests.support.ptx.launch import as_ptx

pytestmark = in_the_rest
CASES = cases_of("serving", "gpu")
IN_CLUSTERS = jaxops.Tuned("gpu", cluster=2)
SHARING = ["prefill-8K", "prefill-chunk", "prefill-fp8", "prefill-d64", "prefill-d256"]
SHARING += ["latent-decode-128", "latent-prefill-chunk"]


def attention_in(card, name, implementation):
    _, reports = compile_on(card, CASES[f"attention-{name}"], implementation)
    (report,) = (x for x in reports if "attention" in x.name)
    assert not report.spilled_bytes and not report.warnings
    return report


@pytest.mark.parametrize("name", SHARING)
def test_every_tma_is_a_multicast(name):
    report = attention_in("h100", name, IN_CLUSTERS)
    assert report.count(r"UTMALDG\S*MULTICAST") == report.count("UTMALDG") > 0


@pytest.mark.parametrize(("card", "implementation"), [("h100", "gpu"), ("rtx4090", IN_CLUSTERS)])
def test_there_is_no_multicast_by_default_or_on_another_card(card, implementation):
    assert "multicast" not in attention_in(card, "prefill-8K", implementation).ptx


# The multiprocessors, the arguments of `problem`, and the call's. Three units get a fourth, of padding.
CALLS = {
    "three units in a window": (1, dict(lengths=[400], queries=70, heads=(4, 1)), dict(window=200)),
    "split": (4, dict(lengths=[260, 0, 150], queries=40, heads=(4, 1), page_size=128), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_runs_on_the_ptx_machine(name):
    multiprocessors, sizes, options = CALLS[name]
    args, clusters = attention_checks.problem(**sizes), []
    with as_ptx("h100", multiprocessors, lambda kernel, _: clusters.append(kernel.options.get("cluster"))):
        got = jaxops.paged_attention(*args, **options, return_lse=True, implementation=IN_CLUSTERS)
        attention_checks.assert_close(got, oracle.paged_attention(*args, **options), BF16)
    assert clusters[0] == (2,)
