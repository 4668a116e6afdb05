"""Plants each of `faults` in a copy of the checkout, and requires a test that CI runs to fail."""

import pathlib
import shutil
import subprocess
import sys

import pytest

from tests.mutants.faults import FAULTS
from tests.support.marks import in_the_rest

ROOT = pathlib.Path(__file__).parents[2]
COPIED = ("jaxops", "pallas_kernels", "reference", "tests")


@pytest.mark.parametrize("name", FAULTS)
def test_the_faults_place_is_in_the_source_once(name):
    fault = FAULTS[name]
    assert (ROOT / fault.path(name.partition("/")[0])).read_text().count(fault.right) == 1


@in_the_rest
@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_noticed(name, tmp_path):
    fault, group = FAULTS[name], name.partition("/")[0]
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for part in COPIED:
        shutil.copytree(ROOT / part, tmp_path / part, symlinks=True)
    file = tmp_path / fault.path(group)
    file.write_text(file.read_text().replace(fault.right, fault.wrong))
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", *fault.tests(group)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout + run.stderr
