"""Marks the cases that only `--thorough` runs on every implementation."""

import pytest


def thorough_case(*values, **options):
    return pytest.param(*values, marks=pytest.mark.thorough, **options)


def thorough_but(default, cases):
    """The parameters for a table of cases, of which all are `thorough` but those in `default`."""
    assert set(default) <= set(cases)
    wrapped = {case: case if isinstance(case, tuple) else (case,) for case in cases}
    return [case if case in default else thorough_case(*values) for case, values in wrapped.items()]
