"""What setup.py asks of setuptools. The install checks in .ci build it for real."""

import pathlib
import runpy
import sys
import sysconfig
import types
from unittest import mock

import pytest


@pytest.mark.parametrize("is_free_threaded", [False, True])
def test_only_a_python_that_has_the_stable_abi_is_asked_for_it(monkeypatch, is_free_threaded):
    """setuptools refuses `py_limited_api` on a free-threaded Python."""
    setuptools = types.SimpleNamespace(Extension=lambda name, **options: options, setup=mock.Mock())
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", int(is_free_threaded))
    monkeypatch.chdir(pathlib.Path(__file__).parents[1])
    runpy.run_path("setup.py")
    asked = setuptools.setup.call_args.kwargs
    assert asked["ext_modules"][0]["py_limited_api"] is not is_free_threaded
    assert asked["options"] == ({} if is_free_threaded else {"bdist_wheel": {"py_limited_api": "cp311"}})
