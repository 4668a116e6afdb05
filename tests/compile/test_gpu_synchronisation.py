"""The PTX machine notices the removal of any barrier, wait, commit or fence from the GPU kernels."""

import json

import pytest

from tests.compile.synchronisation import PLACES, RECORD, complaint
from tests.support.marks import in_the_rest_but

RECORDED = json.loads(RECORD.read_text())
# CI takes the places of one scenario, so that a machine that has gone blind shows at once.
IN_CI = RECORDED["indexer/gradient_block.py:GradBlock.stage_band:commit_smem#1"]


def test_every_place_has_a_scenario():
    assert set(PLACES) == set(RECORDED), "run `python -m tests.compile.synchronisation`"


@pytest.mark.parametrize(
    "place",
    in_the_rest_but([x for x in RECORDED if RECORDED[x] == IN_CI], sorted(RECORDED, key=RECORDED.get)),
)
def test_the_removal_is_noticed(place):
    assert complaint(place, RECORDED[place])
