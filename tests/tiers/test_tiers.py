"""Every case is in one tier, and every run of the whole reaches it once."""

import collections
import fnmatch

import pytest

from tests.tiers import suites
from tests.tiers.plugin import TIERS

CASES = """
import pytest

@pytest.mark.parametrize("implementation", ["reference", "xla", "cpu", "gpu", "portable"])
class TestOperator:
    def test_usual(self, implementation): pass

    @pytest.mark.tier("rest", xla="ci")
    def test_unusual(self, implementation): pass

    @pytest.mark.tier("ci")
    @pytest.mark.tier("rest", gpu="test")
    def test_twice_marked(self, implementation): pass

@pytest.mark.tier("rest", xla="ci")
def test_with_no_implementation(): pass
"""


@pytest.fixture
def passed_in(pytester):
    """Runs the cases above with these arguments, and gives the names of those that passed."""
    pytester.makepyfile(test_cases=CASES)

    def run(*arguments):
        passed, _, _ = pytester.inline_run("-p", "tests.tiers.plugin", *arguments).listoutcomes()
        return [report.nodeid.rpartition("::test_")[2] for report in passed]

    return run


def test_each_case_is_in_one_tier(passed_in):
    test, ci, rest = (passed_in("--tier", tier) for tier in TIERS)
    assert test == ["usual[reference]", "usual[xla]", "usual[cpu]", "usual[gpu]"]
    assert ci == [
        "usual[portable]",
        "unusual[xla]",
        "unusual[cpu]",
        "twice_marked[gpu]",
        "twice_marked[portable]",
    ]
    assert len({*test, *ci, *rest}) == len(test + ci + rest) == 16


def test_the_shards_divide_the_cases(passed_in):
    shards = [passed_in("--tier", "all", "--shard", f"{shard}/3") for shard in (1, 2, 3)]
    assert all(shards) and sorted(name for shard in shards for name in shard) == sorted(
        passed_in("--tier", "all")
    )


def test_a_resumed_run_takes_what_has_not_passed(passed_in, pytester):
    pytester.makepyfile(test_failing="def test_fails(): assert False")
    first, second = (passed_in("--tier", tiers, "--record=record") for tiers in ("test", "all"))
    assert (len(first), len(second)) == (4, 12) and not set(first) & set(second)
    assert "test_fails" not in (pytester.path / "record").read_text()


def test_every_file_is_in_one_suite_of_todays_jax(pytestconfig):
    ignored = [x.removeprefix("--ignore=") for x in pytestconfig.getini("addopts") if "--ignore=" in x]

    def collects(argument, file):
        is_ignored = any(file.startswith(f"{folder}/") and folder != argument for folder in ignored)
        return file == argument or (fnmatch.fnmatch(file, f"{argument}/*") and not is_ignored)

    arguments = [argument for suite in suites.SUITES if suite.older is None for argument in suite.arguments]
    for file in suites.files("tests/**/test_*.py"):
        assert sum(collects(argument, file) for argument in arguments) == 1, file


@pytest.mark.parametrize("shards", [1, 2, 7, 60])
def test_the_shards_of_the_rest_take_each_part_of_every_suite_once(shards):
    for suite in suites.SUITES:
        chosen = filter(None, (suites.selection(suite, ["rest"], shard, shards) for shard in range(shards)))
        parts = collections.Counter(arguments[arguments.index("--shard") + 1] for arguments in chosen)
        assert parts and parts == {f"{part + 1}/{len(parts)}": 1 for part in range(len(parts))}, suite.name
