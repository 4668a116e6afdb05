"""`merge_attention`: attention over parts of the keys, merged, is attention over them all."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxops
from tests.support import range_oracle as oracle
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_ci
from tests.support.operator_table import only_xla
from tests.support.oracle import BF16, F16, F32, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


@in_ci
@only_xla
def test_the_merged_parts_and_their_gradients_are_the_whole(for_examples):
    q, k, v = oracle.operands(2, 9, 7)  # The first two queries see only the sink.
    sinks, given = normal(6, 4), (normal(4, (2, 9, 4, 16)), normal(5, (2, 9, 4)))
    expected = oracle.range_attention(q, k, v, *given, sinks=sinks)

    def in_parts(cuts, q, k, v, sinks):
        ranges = itertools.pairwise([0, *cuts, 7])
        each_sinks = (sinks, -np.inf, -np.inf)
        parts = [
            jaxops.range_attention(q, k, v, key_range=keys, sinks=own, return_lse=True)
            for keys, own in zip(ranges, each_sinks, strict=True)
        ]
        return jaxops.merge_attention(*parts)

    @for_examples
    def check(data):
        cuts = np.sort(data.draw(st.lists(st.integers(0, 7), min_size=18, max_size=18)))
        cuts = cuts.reshape(2, 9)  # Each query has its own.
        results, backward = jax.vjp(lambda *x: in_parts(cuts, *x), q, k, v, sinks)
        assert_near([*results, *backward(given)], expected, 1e-4)


def test_an_empty_part_adds_nothing_whatever_it_holds():
    empty = (np.full((2, 3), np.nan, F32), np.full(2, -np.inf, F32))
    other = (np.float32([[1, 2, 3], [np.inf] * 3]), np.float32([-1e30, -np.inf]))
    (out, lse), backward = jax.vjp(jaxops.merge_attention, empty, other)
    assert out.tolist() == [[1, 2, 3], [0, 0, 0]] and lse.tolist() == other[1].tolist()

    of_empty, (dout, dlse) = backward((jnp.ones_like(out).at[1].set(jnp.nan), jnp.ones_like(lse)))
    assert not any(map(np.any, of_empty))
    assert dout.tolist() == [[1, 1, 1], [0, 0, 0]] and dlse.tolist() == [1, 0]


def test_an_infinite_sink_takes_all_the_weight():
    out, lse = jaxops.merge_attention(([[0.0]], [np.inf]), ([[5.0]], [3e38]))
    assert (out.item(), lse.item()) == (0, np.inf)


@pytest.mark.parametrize(("dtypes", "expected"), [([BF16], BF16), ([BF16, BF16], BF16), ([BF16, F16], F32)])
def test_the_types(dtypes, expected):
    parts = [(np.ones((2, 3), dtype), np.ones(2, dtype)) for dtype in dtypes]
    assert [x.dtype for x in jax.eval_shape(jaxops.merge_attention, *parts)] == [expected, F32]


OUT, LSE = np.zeros((2, 3), F32), np.zeros(2, F32)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((), "got no parts"),
        ((OUT, LSE), r"parts\[0\] is a ndarray; expected a pair"),
        (((OUT, LSE), (LSE, OUT)), r"lse of parts\[1\] has shape \(2, 3\)"),
        (((OUT, LSE), (OUT[:, :2], LSE)), r"out of parts\[1\] has shape \(2, 2\)"),
    ],
)
def test_bad_input_is_named(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.merge_attention(*parts)
