"""Every operator sees the keys of one dense mask, which is decided here for one pair at a time.

Each operator is made to show its mask: the queries are zeros and key `s` has the value `one_hot(s)`, so an
attention's output is above 0 where it sees, and an indexer that may take every key lists those that it sees.
"""

import functools
from typing import NamedTuple

import hypothesis
import hypothesis.extra.numpy
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxops
from tests.support.attention_checks import random_trees
from tests.support.implementations import running
from tests.support.marks import in_the_rest, unusual
from tests.support.oracle import F32

pytestmark = pytest.mark.has_portable_kernel

B, T, S, PAGE = 2, 5, 32, 8
TABLE = np.int32([[5, 0, 2, 7], [1, 6, 4, 3]])
ONE_HOT = np.broadcast_to(np.eye(S, dtype=F32)[:, None], (B, S, 1, S))
PAGES = ONE_HOT.reshape(-1, PAGE, 1, S).swapaxes(1, 2)[np.argsort(TABLE.ravel())]
Q, WEIGHTS, ALL = np.zeros((B, T, 1, S), F32), np.ones((B, T, 1), F32), np.tile(np.arange(S), (B, T, 1))


def sees(b, t, s, q_lengths, k_lengths, causal=True, window=None, compression=1, **arrays):
    if t >= q_lengths[b] or s >= k_lengths[b]:
        return False
    if "key_range" in arrays and not arrays["key_range"][0][b, t] <= s < arrays["key_range"][1][b, t]:
        return False
    first = k_lengths[b] - q_lengths[b]
    if "tree_mask" in arrays:
        tree = arrays["tree_mask"][b, :, : q_lengths[b]]
        position, last_token = (x if x < first else first + tree[x - first].sum() - 1 for x in (first + t, s))
        return (s < first or tree[t, s - first]) and (window is None or last_token > position - window)
    position = int(arrays["q_positions"][b, t]) if "q_positions" in arrays else first + t if causal else t
    last_token = (s + 1) * compression - 1
    in_window = window is None or last_token > position - window
    return position >= 0 and (not causal or last_token <= position) and in_window


def attended(out):
    return out[..., 0, :] > 0


def selected(found):
    return (found[1][..., None] == np.arange(S).reshape(*[1] * found[1].ndim, S)).any(-2)


def paged_attention(q, _, __, k_lengths, **masks):
    return attended(jaxops.paged_attention(q, PAGES, PAGES, TABLE, k_lengths, **masks))


def paged_sparse_attention(q, _, indices, k_lengths, **masks):
    return attended(jaxops.paged_sparse_attention(q, PAGES, PAGES, TABLE, k_lengths, indices, **masks))


def paged_indexer(q, weights, _, k_lengths, **masks):
    return selected(jaxops.paged_lightning_indexer(q, PAGES, weights, TABLE, k_lengths, top_k=S, **masks))


def block_indexer(**masks):
    found = jaxops.block_indexer(Q, ONE_HOT[:, :, 0], block_size=1, top_k=S, **masks)
    return selected(found)[:, :, 0]


def paged_block_indexer(k_lengths, **masks):
    found = jaxops.paged_block_indexer(Q, PAGES, TABLE, k_lengths, block_size=1, top_k=S, **masks)
    return selected(found)[:, :, 0]


def second_stage(**masks):
    every_block = dict(candidates=ALL[..., : S // 4][..., ::-1], block_size=4)
    return selected(jaxops.lightning_indexer(Q, ONE_HOT[:, :, 0], WEIGHTS, top_k=S, **every_block, **masks))


def packed(operator, q_lengths, **masks):
    """The second sequence's rows follow the first one's, and the rows that are left belong to neither."""
    row = np.arange(B * T)
    is_second = row >= q_lengths[0]
    sequence, query = is_second.astype(int), (row - is_second.astype(int) * q_lengths[0]).clip(0, T - 1)
    per_query = {name: masks.pop(name) for name in ("key_range", "q_positions") if name in masks}
    masks |= jax.tree.map(lambda x: x[sequence, query], per_query)
    offsets = jax.numpy.cumulative_sum(q_lengths, include_initial=True)
    shown = operator(*(x.reshape(B * T, *x.shape[2:]) for x in (Q, WEIGHTS, ALL)), q_offsets=offsets, **masks)
    place = np.arange(T)[None] + offsets[:B, None]
    is_live = np.arange(T)[None] < q_lengths[:, None]
    return shown[place] & is_live[..., None] | (shown & (row >= offsets[B])[:, None]).any()


def warm_up(**masks):
    """The keys' scores differ, so each visible one has a gradient, unless it is the only one."""
    keys = ONE_HOT[:, :, 0] * np.arange(1, S + 1, dtype=F32)[None, :, None] / 7

    def loss(index_q):
        return jaxops.indexer_warmup_loss(index_q, keys, WEIGHTS, Q, ONE_HOT, **masks).sum()

    return jax.grad(loss)(np.ones_like(Q))[:, :, 0] != 0


class Shown(NamedTuple):
    mask: object
    on_pages: bool = False
    has_lengths: bool = True
    shows_a_single_key: bool = True


ON_PAGES = {x.__name__: x for x in (paged_attention, paged_sparse_attention, paged_indexer)}
OPERATORS = {
    "range_attention": Shown(lambda **masks: attended(jaxops.range_attention(Q, ONE_HOT, ONE_HOT, **masks))),
    "sparse_attention": Shown(
        lambda **masks: attended(jaxops.sparse_attention(Q, ONE_HOT, ONE_HOT, ALL, **masks)),
        has_lengths=False,
    ),
    "lightning_indexer": Shown(
        lambda **masks: selected(jaxops.lightning_indexer(Q, ONE_HOT[:, :, 0], WEIGHTS, top_k=S, **masks))
    ),
    **{x.__name__: Shown(x) for x in (block_indexer, paged_block_indexer, second_stage)},
    "indexer_warmup_loss": Shown(warm_up, shows_a_single_key=False),
    **{name: Shown(functools.partial(x, Q, WEIGHTS, ALL), on_pages=True) for name, x in ON_PAGES.items()},
    **{f"packed_{name}": Shown(functools.partial(packed, x), on_pages=True) for name, x in ON_PAGES.items()},
}
# The static masks, which decide the program, and the arrays that are drawn for it.
KINDS = {
    "all": (dict(causal=True, window=20, compression=3), ["key_range", "q_positions"]),
    "window": (dict(causal=True, window=3), []),
    "not_causal": (dict(causal=False), ["key_range", "q_positions"]),
    "tree": (dict(causal=True, window=3), ["key_range", "tree_mask"]),
}


def integers(shape, low, high):
    far = st.sampled_from([-(2**31), 2**31 - 1])
    elements = st.integers(low, high) if low >= 0 else st.integers(low, high) | st.integers(low, high) | far
    return hypothesis.extra.numpy.arrays(np.int32, shape, elements=elements, fill=st.nothing())


ARRAYS = {
    "q_lengths": integers(B, 0, T),
    "k_lengths": integers(B, T, S),
    "key_range": st.tuples(integers((B, T), -2, S // 2), integers((B, T), S // 2, S + 2)),
    "q_positions": integers((B, T), -2, 3 * S),
    "tree_mask": st.just(random_trees(B, T)),
}


def cases():
    for name, kind in ((name, kind) for name in OPERATORS for kind in KINDS):
        if kind != "tree" or OPERATORS[name].on_pages:
            is_usual = kind == "all" and not name.startswith("packed")
            kernels = "ci" if name == "paged_attention" else "rest"  # The others' own suites have ranges.
            marks = pytest.mark.tier("rest", xla="test", gpu=kernels, tpu=kernels)
            is_rare = name.startswith("packed") and kind not in ("all", "tree")
            yield pytest.param(name, kind, marks=marks if is_usual else in_the_rest if is_rare else unusual)


@pytest.mark.parametrize(("name", "kind"), list(cases()))
def test_every_operator_sees_the_same_keys(implementation, name, kind):
    operator, (static, drawn) = OPERATORS[name], KINDS[kind]
    show = jax.jit(lambda arrays: operator.mask(**static, **arrays))
    lengths = ["q_lengths", "k_lengths"] * operator.has_lengths

    @hypothesis.settings(max_examples=3 if implementation in ("gpu", "tpu") else 25)
    @hypothesis.given(st.fixed_dictionaries({x: ARRAYS[x] for x in [*lengths, *drawn]}))
    def check(arrays):
        masks = dict(q_lengths=[T] * B, k_lengths=[S] * B) | arrays | static
        expected = np.reshape([sees(*pair, **masks) for pair in np.ndindex(B, T, S)], (B, T, S))
        if not operator.shows_a_single_key:
            expected &= expected.sum(2, keepdims=True) > 1
        np.testing.assert_array_equal(show(arrays), expected)

    check()


@pytest.mark.cpu
@pytest.mark.parametrize("name", list(ON_PAGES))
@pytest.mark.parametrize("kind", ["all", "tree"])
@pytest.mark.usefixtures("quick_compiles")
def test_so_do_the_cpu_kernels(name, kind):
    with running("cpu"):
        test_every_operator_sees_the_same_keys("cpu", name, kind)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("masks", [dict(window=3), dict(q_positions=np.arange(T) * 2)])
def test_a_mask_that_places_the_query_makes_a_list_causal(masks):
    for name, lengths in (("sparse_attention", {}), ("paged_sparse_attention", dict(k_lengths=[S, S]))):
        show = functools.partial(OPERATORS[name].mask, **masks, **lengths, implementation="reference")
        np.testing.assert_array_equal(show(), show(causal=True))
        assert not show().all()


@pytest.mark.parametrize("name", list(ON_PAGES))
@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (dict(compression=2), "pass q_positions"),
        (
            dict(tree_mask=random_trees(B, T), q_positions=np.arange(T)),
            "tree_mask was given with q_positions",
        ),
        (dict(q_positions=np.arange(T + 1)), "q_positions has shape"),
        (dict(window=3, causal=False), "window was given with causal=False"),
    ],
)
def test_a_mask_in_doubt_raises_on_pages(name, masks, message):
    with pytest.raises(ValueError, match=message):
        OPERATORS[name].mask(k_lengths=[S, S], **masks)
