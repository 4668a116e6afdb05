"""Puts every case in one of three tiers, and runs those that are asked for. It is a pytest plug-in.

    test    `make test`
    ci      what CI adds, half of it at each commit
    rest    what only `make test-all` runs whole. CI takes a different shard of it at each commit.

A case is in `test` unless a `tier` mark says otherwise, so no case can be in none.
"""

import argparse
import pathlib
import zlib

import jax
import pytest

TIERS = ("test", "ci", "rest")
PINNED_FOLDERS = ("compile", "frameworks")
"""Their tests need the GPU compiler or Flax, and so a pinned jax, which `make test` does not install."""
_PLATFORMS = {"gpu": "gpu", "portable": "gpu", "tpu": "tpu", "cpu": "cpu"}


def parse_tiers(text):
    tiers = TIERS if text == "all" else text.split(",")
    if not set(tiers) <= set(TIERS):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(TIERS)}, or all")
    return tiers


def parse_shard(text):
    """Returns the shard, counted from 0, and how many there are."""
    shard, shards = map(int, text.split("/"))
    if not 1 <= shard <= shards:
        raise argparse.ArgumentTypeError(f"expected 1/{shards} to {shards}/{shards}")
    return shard - 1, shards


def pytest_addoption(parser):
    parser.addoption("--tier", type=parse_tiers, default="test,ci", help="some of test,ci,rest; or all")
    parser.addoption("--shard", type=parse_shard, default="1/1", help="K/N runs the Kth of N parts")
    parser.addoption("--record", type=pathlib.Path, help="a file of the cases that passed, to leave them out")


def implementation_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("implementation") or parameters.get("kernel")


def tier_of(item):
    """The last tier that any of its marks names. `tier("rest", xla="ci")` names another for `xla`.

    `cpu` compiles quickly, so it goes with `xla`. `portable` goes with `gpu`, but never in `make test`.
    """
    implementation = implementation_of(item)
    if jax.default_backend() != "cpu" and implementation:
        # Only the other chip's kernels are slow here. They are interpreted, as on any CPU.
        return "test" if _PLATFORMS.get(implementation) in (jax.default_backend(), None) else "rest"
    alike = {"cpu": "xla", "portable": "gpu"}.get(implementation, implementation)
    named = [mark.kwargs.get(alike, *mark.args) for mark in item.iter_markers("tier")]
    is_beyond_test = implementation == "portable" or item.path.parent.name in PINNED_FOLDERS
    return max([*named, "ci" if is_beyond_test else "test"], key=TIERS.index)


class _Record:
    """Each worker must collect the same cases, even one that starts late, so the file is read only once."""

    def __init__(self, path):
        self.path = path
        self.passed = path.read_text().splitlines() if path.exists() else []
        self.succeeding = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["passed"] = self.passed

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.succeeding.add(report.nodeid)
        elif report.when == "teardown" and report.passed and report.nodeid in self.succeeding:
            with self.path.open("a") as file:
                print(report.nodeid, file=file)


def pytest_configure(config):
    config.addinivalue_line("markers", "tier(name, **by_implementation): see tests/tiers/plugin.py")
    if config.getoption("--record") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Record(config.getoption("--record")), "record")


def _passed_before(config):
    if record := config.pluginmanager.get_plugin("record"):
        return set(record.passed)
    return set(getattr(config, "workerinput", {}).get("passed", ()))


def pytest_collection_modifyitems(config, items):
    """A case's shard follows from its name alone, so a new test moves no other."""
    tiers, (shard, shards), passed = config.option.tier, config.option.shard, _passed_before(config)

    def runs(item):
        is_chosen = tier_of(item) in tiers and zlib.crc32(item.nodeid.encode()) % shards == shard
        return is_chosen and item.nodeid not in passed

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)
