"""What a kernel's `support` accepts, lowers. `--sweep N` draws more calls than the default."""

import contextlib
import itertools

import pytest

import jaxops
from tests.compile.cases import lower_for
from tests.compile.gpu_compiler import GPUS, lowering_for
from tests.compile.sweep import CALLS, draw
from tests.support.marks import in_the_rest


@pytest.mark.parametrize("operator", CALLS)
@pytest.mark.parametrize("chip", ["h100", pytest.param("rtx4090", marks=in_the_rest), "v5e"])
def test_an_accepted_call_lowers(chip, operator, pytestconfig):
    failures, accepted, wanted = [], 0, pytestconfig.getoption("--sweep")
    for seed in itertools.count():
        call, case = draw(operator, seed)
        assert seed < 40 * wanted, "the kernel refuses nearly every call"
        try:
            with lowering_for(chip) if chip in GPUS else contextlib.nullcontext():
                lower_for(chip, case)
        except jaxops.UnsupportedError:
            continue
        except Exception as failure:
            shapes = {name: f"{call.dtype(name)}{list(call.shape(name))}" for name in call.inputs}
            failures.append(f"seed {seed}, {call.arguments | shapes}: {failure!r:.400}")
        if (accepted := accepted + 1) == wanted:
            break
    assert not failures, "\n".join(failures)
