"""Every GPU kernel, executed as the compiler left it. `pytest --ptx CARD` does so for any other test."""

import pytest

from tests.compile.ptx_scenarios import SCENARIOS
from tests.support.marks import in_the_rest_but

# CI runs every kernel, on Hopper and in its portable form. These are further options, or off by default.
IN_THE_REST = {
    "h100/top_k on four warpgroups",
    "h100/the indexer's gradient in float32",
    "a100/the indexer's gradient",
    "h100/sparse training with a soft cap",
    "h100/sparse training in float32",
    "h100/range training with a soft cap",
    "a100/range training with whole and masked tiles",
    "a100/range training beside offsets",
    "h100/gradients of keys with an offset",
    "rtx4090/a tree over latent pages",
    "h100/the selected loss of blocks",
    "h100/the warm-up loss of one head and two tiles",
    "a100/the warm-up loss of two key heads",
    *(name for name in SCENARIOS if "cluster" in name),
}
assert set(SCENARIOS) >= IN_THE_REST


@pytest.mark.parametrize("name", in_the_rest_but(SCENARIOS.keys() - IN_THE_REST, SCENARIOS))
def test_gives_the_right_result_with_no_race(name):
    SCENARIOS[name]()
