"""Every GPU kernel, executed as the compiler left it. `pytest --ptx CARD` does so for any other test."""

import pytest

from tests.compile.ptx_scenarios import SCENARIOS


@pytest.mark.parametrize("name", SCENARIOS)
def test_gives_the_right_result_with_no_race(name):
    SCENARIOS[name]()
