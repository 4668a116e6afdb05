"""`batch_invariant()` on a CPU. `tests/compile/test_gpu_invariance.py` has the GPU kernels."""

import jax
import numpy as np
import pytest

import jaxops
from tests.support.attention_checks import problem
from tests.support.devices import V5E, as_on_a_gpu, on
from tests.support.implementations import CPU, skip_unless_on_a_cpu_with_its_kernels
from tests.support.invariance import Sequences
from tests.support.marks import in_ci, in_the_rest
from tests.support.oracle import BF16, FP8

CALLS = {
    "attention": lambda: Sequences(2100, 70).attention_agrees(sinks=np.float32([0, 1, 2, 3])),
    "attention in a window": lambda: Sequences(1200, 70, (9, 3), page_size=5).attention_agrees(window=301),
    "attention in bfloat16": lambda: Sequences(1100, 40, (2, 2), dtype=BF16).attention_agrees(soft_cap=3.0),
    "attention to fp8": lambda: Sequences(1100, 40, (8, 1), 96, dtype=BF16, stored=FP8).attention_agrees(),
    "attention past 16K": lambda: Sequences(18_500, 90, (2, 1), 8, 128).attention_agrees(),
    "latent attention": lambda: Sequences(600, 40, (8, 1)).attention_agrees(latent=True),
    "latent attention, 32 heads": lambda: Sequences(600, 9, (32, 1)).attention_agrees(latent=True, window=99),
    "sparse attention": lambda: Sequences(600, 70).sparse_attention_agrees(2100),
    "sparse blocks": lambda: Sequences(600, 9, (8, 1), dtype=BF16).sparse_attention_agrees(5, 16),
    "indexer": lambda: Sequences(2100, 70, (6, 1)).indexer_agrees(40),
    "indexer, unsorted": lambda: Sequences(700, 20, (32, 1), dtype=BF16).indexer_agrees(300, sorted=False),
    "indexer with kept keys": lambda: Sequences(700, 20, (4, 1)).indexer_agrees(40, keep_last=5, window=333),
    "second stage": lambda: Sequences(700, 20, (4, 1)).indexer_agrees(20, candidates=30),
    "indexer of blocks": lambda: Sequences(2100, 70, (4, 1)).block_indexer_agrees(9),
}
IN_CI = ("attention in a window", "latent attention")


@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize("implementation", ["xla", CPU], indirect=True)
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.tier("rest", cpu="ci" if x in IN_CI else "rest")) for x in CALLS],
)
def test_a_query_has_the_same_bits_in_any_call(implementation, name):
    with jaxops.batch_invariant():
        assert CALLS[name]()


@in_the_rest
@pytest.mark.parametrize("name", ["attention", "sparse blocks", "indexer", "indexer of blocks"])
def test_so_it_has_with_the_sizes_that_xla_takes_on_an_accelerator(name):
    with as_on_a_gpu(), jaxops.use_implementation("xla"), jaxops.batch_invariant():
        assert CALLS[name]()


@in_the_rest
@pytest.mark.parametrize("name", ["attention", "indexer"])
def test_the_automatic_choice_on_a_cpu_has_them_only_inside_the_context(name):
    skip_unless_on_a_cpu_with_its_kernels()
    assert not CALLS[name]()
    with jaxops.batch_invariant():
        assert CALLS[name]()


@in_ci
@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize("implementation", [CPU], indirect=True)
def test_freeing_the_pages_behind_a_window_changes_no_bit(implementation):
    q, k, v, table, lengths = problem([150], 1, page_size=4, dtype=np.float32)
    holed, freed = table.copy(), table.copy()
    holed[0, 25], freed[0, :26] = -1, -1
    with jaxops.batch_invariant():
        outs = [jaxops.paged_attention(q, k, v, x, lengths, window=41) for x in (table, holed, freed)]
    assert len({np.asarray(x).tobytes() for x in outs}) == 1


def test_the_choice_does_not_follow_the_rows_and_a_jitted_function_is_traced_again():
    skip_unless_on_a_cpu_with_its_kernels()
    q, k, _, *step = problem([600], 512, (4, 1))
    prefill = (q, k, q[..., 0], *step)
    call = jax.jit(lambda *arrays: jaxops.paged_lightning_indexer(*arrays, top_k=8))
    assert "custom_call @jaxops_" not in call.lower(*prefill).as_text()
    with jaxops.batch_invariant():
        assert "custom_call @jaxops_" in call.lower(*prefill).as_text()


def test_an_implementation_that_cannot_keep_the_promise_is_passed_over_or_refuses():
    arguments = problem([600], dims=(128, 128))
    with jaxops.batch_invariant():
        for name in ("tpu", "reference"):
            with pytest.raises(jaxops.UnsupportedError, match=rf"batch_invariant\(\) rules out '{name}'"):
                jaxops.paged_attention(*arguments, implementation=name)
        assert jaxops.explain(jaxops.sum, np.ones(3), implementation="reference")
        with on(V5E):
            (choice,) = jaxops.explain(jaxops.paged_attention, *arguments)
    assert choice.implementation == "xla" and "batch_invariant" in choice.reason
