"""An eager call with shapes that were seen before compiles nothing."""

import contextlib

import jax
import numpy as np
import pytest

from tests.support.marks import unusual_but
from tests.support.operator_table import ALL, each_operator, only_xla
from tests.support.served_caches import CREATE, inputs, serve

pytestmark = pytest.mark.usefixtures("quick_compiles")


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_compilation_is_noticed():
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(1)
    assert len(seen) == 1


@only_xla
@each_operator(xla=["key_range_from_offsets", "sum_dim"])
def test_an_operator_compiles_once(implementation, name):
    op = ALL[name]
    op(op.arguments(0))
    with compilations() as seen:
        op(op.arguments(1))
    assert not seen


@pytest.mark.parametrize("tree", unusual_but(["contiguous"], CREATE))
def test_a_caches_methods_compile_once(tree):
    def use(layer):
        q, kv, counts = inputs(0)
        cache = serve(CREATE[tree](), q, kv + layer, counts)[0].reorder([1, 0]).extend(2)[0]
        cache.read(layer), cache.positions((2, 3)), cache.attend(layer, q, indices=np.zeros((2, 3, 2), int))

    use(0)
    with compilations() as seen:
        use(1)
    assert not seen
