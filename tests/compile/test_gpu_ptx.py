"""Every GPU kernel, executed as the compiler left it. `pytest --ptx CARD` does so for any other test."""

import pytest

from tests.compile.ptx_scenarios import SCENARIOS
from tests.support.marks import in_the_rest


# Clusters are off by default.
@pytest.mark.parametrize("name", [pytest.param(x, marks=[in_the_rest] * ("cluster" in x)) for x in SCENARIOS])
def test_gives_the_right_result_with_no_race(name):
    SCENARIOS[name]()
