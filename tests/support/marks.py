"""The usual ways to put a case in a later tier than `make test`. `tests/tiers/plugin.py` has the rules."""

import jax
import pytest

from jaxops._core.jax_internals import KERNELS_NEED

in_ci = pytest.mark.tier("ci")
in_the_rest = pytest.mark.tier("rest")
unusual = pytest.mark.tier("rest", xla="ci")
"""For a further shape or option of an operator. Each takes seconds to compile, above all when interpreted."""


needs_the_kernels = pytest.mark.skipif(jax.__version_info__ < KERNELS_NEED, reason="this jax gets no kernels")


def usual_on(*implementations):
    """In `make test` on these implementations, and in the rest on the others."""
    return pytest.mark.tier("rest", **dict.fromkeys(implementations, "test"))


def unusual_case(*values, **options):
    return pytest.param(*values, marks=unusual, **options)


def unusual_but(usual, cases):
    """The parameters for a table of cases, of which all are `unusual` but those in `usual`."""
    return _marked_but(unusual, usual, cases)


def in_the_rest_but(usual, cases):
    return _marked_but(in_the_rest, usual, cases)


def _marked_but(mark, usual, cases):
    assert set(usual) <= set(cases)
    wrapped = {case: case if isinstance(case, tuple) else (case,) for case in cases}
    return [case if case in usual else pytest.param(*values, marks=mark) for case, values in wrapped.items()]
