"""Split keys and their merge: on the PTX machine, and the counters' buffers in the compiled program."""

import re
from unittest import mock

import jax
import numpy as np
import pytest

import jaxops
from tests.compile.cases import Case, Spec, ints
from tests.compile.gpu_compiler import compile_for_buffers
from tests.support import attention_checks, oracle
from tests.support.marks import in_the_rest
from tests.support.oracle import BF16, F32, assert_same
from tests.support.ptx import machine
from tests.support.ptx.launch import as_ptx

pytestmark = in_the_rest
ORDERS = [range, lambda n: reversed(range(n)), lambda n: map(int, np.random.default_rng(0).permutation(n))]


@pytest.mark.parametrize(("card", "multiprocessors"), [("h100", 14), ("rtx4090", 7)])
def test_the_bits_do_not_depend_on_which_block_is_last(card, multiprocessors):
    """The long sequence has more parts than are read at once, and some blocks have three items."""
    args = attention_checks.problem([130, 0, 5, 2000], 1, (6, 2), 64)
    sinks, results, kernels = F32([1, -np.inf, 3, 0, -2, 8]), [], set()
    with as_ptx(card, multiprocessors, lambda kernel, _: kernels.add(kernel.name)):
        for order in ORDERS:
            with mock.patch.object(machine, "in_order", mock.Mock(side_effect=order)) as used:
                got = jaxops.paged_attention(*args, sinks=sinks, return_lse=True, implementation="gpu")
                results.append([np.array(x) for x in got])
            used.assert_called_once_with(14)
    assert kernels == {"paged_attention"}
    attention_checks.assert_close(results[0], oracle.paged_attention(*args, sinks=sinks), BF16)
    for other in results[1:]:
        for got, want in zip(other, results[0], strict=True):
            assert_same(got, want)


@pytest.mark.parametrize(("queries", "dim"), [(40, 64), (20, 320)], ids=["by TMA", "latent"])
def test_a_chunk_is_split_among_teams(queries, dim):
    """Of a sequence's two units the first sees fewer tiles. A block ends one job and starts the next."""
    q, k, v, table, lengths = attention_checks.problem([260, 0, 150], queries, (4, 1), 64, (dim, dim))
    with as_ptx("h100", multiprocessors=8):
        values = dim if dim > 256 else v
        got = jaxops.paged_attention(q, k, values, table, lengths, return_lse=True, implementation="gpu")
    want = oracle.paged_attention(q, k, k if dim > 256 else v, table, lengths)
    attention_checks.assert_close(got, want, BF16)


def test_each_call_gets_counters_that_were_zeroed_for_it():
    """These calls' small arrays are equal, and do not change in the loop, so XLA could make them once."""

    def step(q, pages, table, lengths):
        def twice(_, q):
            for _ in range(2):
                q = jaxops.paged_attention(q, pages, pages, table, lengths)
            return q

        return jax.lax.fori_loop(0, 5, twice, q)

    arguments = Spec((8, 1, 32, 128), BF16), Spec((128, 8, 64, 128), BF16), ints(8, 16), ints(8)
    program = compile_for_buffers(Case(step, lambda _: arguments)).as_text()
    (body,) = (x for x in program.split("\n\n") if "mosaic_gpu" in x)
    made_by = dict(re.findall(r"(%\S+) = .*? ([a-z-]+\(%[^,)]+)", body))

    def origin(name):
        operation, operand = made_by[name].split("(")
        return (
            origin(operand) if operation in ("bitcast", "get-tuple-element") and operand in made_by else name
        )

    calls = re.findall(r"custom-call\(.*?(%\S+)\), .*mosaic_gpu.*output_to_operand_aliasing", body)
    origins = {origin(counters) for counters in calls}
    assert len(origins) == 2 and all(made_by[x].startswith(("fusion", "copy")) for x in origins)
