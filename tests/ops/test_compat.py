"""The wrappers' own work: layouts, defaults and refusals. The native functions have their own tests."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops import compat
from tests.support import oracle
from tests.support.marks import unusual
from tests.support.oracle import F16, F32, assert_same, f64, normal
from tests.support.servers import Step

pytestmark = pytest.mark.usefixtures("quick_compiles")

Q_LENGTHS, K_LENGTHS, PAGE, SLOTS = [3, 0, 5, 4], [7, 2, 9, 2], 4, 4


def integers(seed, *shape):
    """Small whole numbers, whose scores are exact in any order and often tie."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(F32)


def padded(rows, lengths):
    """NaN wherever nothing may be read."""
    live = np.arange(rows.shape[1]) < np.array(lengths)[:, None]
    return np.where(live.reshape(live.shape + (1,) * (rows.ndim - 2)), rows, F32(np.nan))


QUERY, WEIGHTS = padded(integers(0, 4, 6, 2, 8), Q_LENGTHS), padded(integers(1, 4, 6, 2), Q_LENGTHS)
KEY = padded(integers(2, 4, 12, 1, 8), K_LENGTHS)
TABLE = np.random.default_rng(3).permutation(12).reshape(4, 3)
PAGES = KEY.reshape(12, PAGE, 1, 8)[np.argsort(TABLE.ravel())]


def lay_out(x, lengths, layout, tail=0):
    """`"TND"` also gets one row that no sequence owns."""
    if layout != "TND":
        return x
    rows = [row[:n] for row, n in zip(x, lengths, strict=True)]
    return np.concatenate([*rows, np.full_like(x[0, :1], tail)])


def lengths_for(layout_query, layout_key):
    return {
        "actual_seq_lengths_query": np.cumsum(Q_LENGTHS) if layout_query == "TND" else np.array(Q_LENGTHS),
        "actual_seq_lengths_key": np.cumsum(K_LENGTHS) if layout_key == "TND" else np.array(K_LENGTHS),
    }


def visible(b, t, sparse_mode, pre_tokens=None, next_tokens=None):
    position = t + K_LENGTHS[b] - Q_LENGTHS[b]
    return [
        s
        for s in range(K_LENGTHS[b] if t < Q_LENGTHS[b] else 0)
        if (sparse_mode == 0 or s <= position)
        and (pre_tokens is None or s >= position - pre_tokens)
        and (next_tokens is None or s <= position + next_tokens)
    ]


def selected(mask):
    indices, values = np.full((4, 6, 1, SLOTS), -1), np.full((4, 6, 1, SLOTS), -np.inf)
    for b, t in np.ndindex(4, 6):
        scores = {s: WEIGHTS[b, t] @ np.maximum(QUERY[b, t] @ KEY[b, s, 0], 0) for s in visible(b, t, **mask)}
        for j, s in enumerate(sorted(scores, key=lambda s: -scores[s])[:SLOTS]):
            indices[b, t, 0, j], values[b, t, 0, j] = s, scores[s]
    return indices, values


def gradients(indices, dy, mask, layout):
    dq, dk, dweights = (np.zeros(x.shape) for x in (QUERY, KEY, WEIGHTS))
    for b, t, _, j in np.ndindex(indices.shape):
        if (s := indices[b, t, 0, j]) in visible(b, t, **mask):
            z = QUERY[b, t] @ KEY[b, s, 0]
            g = dy[b, t, 0, j] * WEIGHTS[b, t] * (z > 0)
            dq[b, t] += np.outer(g, KEY[b, s, 0])
            dk[b, s, 0] += g @ QUERY[b, t]
            dweights[b, t] += dy[b, t, 0, j] * np.maximum(z, 0)
    return (
        lay_out(dq, Q_LENGTHS, layout),
        lay_out(dk, K_LENGTHS, layout),
        lay_out(dweights, Q_LENGTHS, layout),
    )


def operands(layout_query, layout_key):
    query, weights = (lay_out(x, Q_LENGTHS, layout_query, np.nan) for x in (QUERY, WEIGHTS))
    return query, PAGES if layout_key == "PA_BSND" else lay_out(KEY, K_LENGTHS, layout_key, np.nan), weights


def indexer(layout_query, layout_key, **mask):
    table = {"block_table": TABLE} if layout_key == "PA_BSND" else {}
    options = {"layout_query": layout_query, "layout_key": layout_key, "sparse_count": SLOTS, **mask}
    jitted = jax.jit(functools.partial(compat.npu_lightning_indexer, **options))
    return functools.partial(jitted, **table, **lengths_for(layout_query, layout_key))


CAUSAL, UNMASKED = {"sparse_mode": 3}, {"sparse_mode": 0, "pre_tokens": 2**63 - 1, "next_tokens": 2**63 - 1}
BAND, CAUSAL_BAND = (
    {"sparse_mode": 0, "pre_tokens": 1, "next_tokens": 1},
    CAUSAL | {"pre_tokens": 2, "next_tokens": 5},
)


@pytest.mark.parametrize(
    ("layout_query", "layout_key", "mask"),
    [
        ("BSND", "BSND", CAUSAL_BAND),
        ("BSND", "BSND", UNMASKED),
        ("TND", "TND", CAUSAL),
        ("TND", "TND", BAND),
        ("BSND", "PA_BSND", BAND),
        ("TND", "PA_BSND", CAUSAL),
    ],
)
def test_the_indexer_in_each_layout(layout_query, layout_key, mask):
    got = indexer(layout_query, layout_key, **mask)(*operands(layout_query, layout_key))
    chex.assert_type(got, [np.int32, F32])
    for result, want, padding in zip(got, selected(mask), (-1, -np.inf), strict=True):
        assert_same(result, lay_out(want, Q_LENGTHS, layout_query, padding))


def test_the_indexer_is_causal_by_default_and_takes_one_packed_sequence_from_pages():
    indices, _ = compat.npu_lightning_indexer(QUERY[2:3, :5], KEY[2:3, :9], WEIGHTS[2:3, :5])
    assert indices.shape == (1, 5, 1, 2048)
    assert_same(indices[0, ..., :SLOTS], selected(CAUSAL)[0][2, :5])
    options = {
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "block_table": TABLE[2:3],
        "sparse_count": SLOTS,
    }
    lengths = {"actual_seq_lengths_query": [5], "actual_seq_lengths_key": [9]}
    indices, _ = compat.npu_lightning_indexer(QUERY[2], PAGES, WEIGHTS[2], **lengths, **options)
    assert_same(indices, selected(CAUSAL)[0][2])


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_the_indexer_differentiates(layout):
    dy, select = integers(4, 4, 6, 1, SLOTS), indexer(layout, layout, **CAUSAL)
    _, pull = jax.vjp(lambda *args: select(*args)[1], *operands(layout, layout))
    want = gradients(selected(CAUSAL)[0], dy, CAUSAL, layout)
    jax.tree.map(assert_same, pull(lay_out(dy, Q_LENGTHS, layout)), want)


@pytest.mark.parametrize(("layout", "mask"), [("BSND", CAUSAL_BAND), ("TND", BAND), ("TND", {})])
def test_the_gradient_leaves_out_hidden_slots(layout, mask):
    """Indices past a packed sequence's end must not reach the next one's keys."""
    indices, dy = np.random.default_rng(5).integers(-1, 11, (4, 6, 1, 8)), integers(6, 4, 6, 1, 8)
    want = gradients(indices, dy, {"sparse_mode": 0} | mask, layout)
    query, key, weights = operands(layout, layout)
    indices, dy = (lay_out(x, Q_LENGTHS, layout) for x in (indices, dy))
    slots = (dy[..., 0, :], indices) if mask else (dy, indices[..., 0, :])
    fn = jax.jit(functools.partial(compat.npu_lightning_indexer_grad, layout=layout, **mask))
    jax.tree.map(assert_same, fn(query, key, *slots, weights, **lengths_for(layout, layout)), want)


def test_checkify_names_lengths_that_are_not_cumulative():
    select = functools.partial(indexer("TND", "TND"), actual_seq_lengths_key=np.array(K_LENGTHS))
    error, _ = checkify.checkify(select)(*operands("TND", "TND"))
    assert "actual_seq_lengths_key must not decrease" in error.get()


def test_the_norm_takes_eps_by_position():
    x, ones = F32([[3, 4] * 4]), np.ones((1, 8), F16)
    args = (x, ones, 0 * ones, F16([0.1]), np.int8([2]))
    assert_same(compat.npu_quant_rms_norm(*args), [[10, 13] * 4])
    assert_same(jax.jit(compat.npu_quant_rms_norm)(*args, 87.5), [[5, 6] * 4])


def test_the_shift_register_pushes_and_resets():
    push = jax.jit(functools.partial(compat.graphcore_kv_cache, max_len=5, step_len=2, sequence_axis=-1))
    cache, outputs = None, []
    for step, block in ((7, [1, 2]), (1, [3, 4]), (2, [5, 6]), (0, [7, 8])):
        cache, output = push(cache, np.int32([step]), F16([block]))
        outputs.append(output[0].tolist())
    chex.assert_type([cache, output], F16)
    assert outputs == [[1, 2, 0, 0, 0], [3, 4, 1, 2, 0], [5, 6, 3, 4, 1], [7, 8, 0, 0, 0]]


@unusual
def test_the_fp8_register_stores_halves_and_saturates(implementation):
    push = functools.partial(compat.graphcore_kv_cache, max_len=2, fp8=True)
    cache, _ = push(None, 0, F16([[1000, -1000, 3]]))
    cache, output = push(cache, 1, F16([[480, 17, -0.0]]))
    chex.assert_type([cache, output], [jnp.float8_e4m3fnuz, F16])
    assert_same(cache, [[240, 8, 0], [240, -240, 1.5]])
    assert_same(output, 2 * f64(cache))


def test_the_register_names_its_scope_and_has_a_derivative_unless_it_is_fp8():
    def total(block, fp8=False):
        return compat.graphcore_kv_cache(None, 0, block, max_len=3, fp8=fp8, debug_str="layer_7")[1].sum()

    assert "layer_7" in jax.jit(total).lower(jnp.ones(1)).as_text(debug_info=True)
    assert_same(jax.grad(total)(jnp.ones(1)), [1])
    with pytest.raises(TypeError, match="fp8=True"):
        jax.grad(total)(jnp.ones(1), True)


def test_the_indexer_takes_the_sources_optional_arguments():
    query, key = np.ones((1, 2, 1, 1), F32), F32([1, 2]).reshape(1, 2, 1, 1)
    for return_value in (True, False):
        indices, values = compat.npu_lightning_indexer(
            query, key, query[..., 0], sparse_count=1, return_value=return_value
        )
        assert (indices.ravel().tolist(), values.ravel().tolist()) == ([0, 1], [1, 2])
    last = np.ones((1, 2, 1), np.int32)  # Mode 3 would hide this key from the first query.
    _, dk, _ = compat.npu_lightning_indexer_grad(query, key, F32(last), last, query[..., 0], *[None] * 6)
    assert dk.ravel().tolist() == [0, 2]


def test_sum_dim_follows_torch():
    x = np.full((2, 3), 200, np.uint8)
    assert_same(compat.sum_dim(x, []), 1200)
    assert_same(compat.sum_dim(x, [], True), [[1200]])
    assert_same(jax.jit(lambda x: compat.sum_dim(x, [-1], True))(x), [[600], [600]])
    assert_same(compat.sum_dim(F32([1.5, 1.5]), dtype=np.int32), 2)
    assert_same(compat.sum_dim(2.5, -1, True), 2.5)
    chex.assert_type(
        [compat.sum_dim(x, 0), compat.sum_dim(x > 0), compat.sum_dim(F16(x))], [np.int32, np.int32, F16]
    )
    with jax.enable_x64():
        chex.assert_type(compat.sum_dim(x), np.int64)


CONTAINER, SEQ_LEN = normal(0, (6, 2, 4, 8)), np.reshape([10, 3], (2, 1, 1, 1))
PAGE_TABLE = np.reshape([4, 0, 2, 5, 1, 3], (2, 1, 3, 1))


@pytest.mark.parametrize(("s_kv", "transposed"), [(None, False), (9, True)])
def test_the_cudnn_load(s_kv, transposed):
    load = jax.jit(functools.partial(compat.cudnn_paged_cache_load, s_kv=s_kv, transposed=transposed))
    layout = "BGDS" if transposed else "BGSD"
    want = oracle.paged_cache_load(CONTAINER, PAGE_TABLE[:, 0, :, 0], [10, 3], s_kv or 12, layout)
    assert_same(load(CONTAINER, SEQ_LEN, PAGE_TABLE), want)


def test_the_cudnn_load_from_a_packed_table():
    offsets = np.reshape([0, 3, 4], (3, 1, 1, 1))
    got = compat.cudnn_paged_cache_load(CONTAINER, SEQ_LEN, PAGE_TABLE, s_kv=20, ragged_offset=offsets)
    assert_same(got, oracle.paged_cache_load(CONTAINER, [[4, 0, 2], [5]], [10, 3], 20, "BGSD"))


INDEXER = {"query": QUERY, "key": KEY, "weights": WEIGHTS}
PAGED = {"key": PAGES, "layout_key": "PA_BSND", "block_table": TABLE, "actual_seq_lengths_key": K_LENGTHS}
PACKED = {"query": QUERY[0], "key": KEY[0], "weights": WEIGHTS[0], "layout_query": "TND", "layout_key": "TND"}
GOOD = {
    "npu_quant_rms_norm": {"x": [1.0], "gamma": [1], "beta": [0], "scale": 1, "offset": 0},
    "npu_lightning_indexer": INDEXER,
    "npu_lightning_indexer_grad": INDEXER | {"dy": WEIGHTS, "sparse_indices": np.zeros((4, 6, 2), int)},
    "graphcore_kv_cache": {"cache": None, "step": 0, "input": np.ones((1, 3), F32), "max_len": 4},
    "sum_dim": {"inp": QUERY},
    "cudnn_paged_cache_load": {"container": CONTAINER, "seq_len": SEQ_LEN, "page_table": PAGE_TABLE},
    "ragged_paged_attention": Step([3], [2]).arguments,
}


@pytest.mark.parametrize("name", compat.__all__)
def test_each_wrapper_passes_its_implementation_on(name):
    choices = jaxops.explain(getattr(compat, name), **GOOD[name], implementation="reference")
    assert {choice.implementation for choice in choices} == {"reference"}


BAD = {
    "npu_lightning_indexer": [
        ({"sparse_mode": 4}, "sparse_mode is 4; only 0 and 3"),
        ({"layout_query": "BNSD"}, "layout_query is 'BNSD'"),
        ({"layout_key": "TND"}, "layout_key, with layout_query='BSND', is 'TND'"),
        ({"key": KEY[:, :, 0]}, r"key, as BSND, has shape .* \[B, S, 1, D\]"),
        ({"key": KEY.repeat(2, 2)}, "key has shape .* one key head"),
        ({"weights": WEIGHTS[0]}, "weights has shape"),
        ({"query": QUERY[0]}, "query, as BSND, has shape"),
        ({"block_table": TABLE}, "block_table is given"),
        (PAGED | {"block_table": None}, "block_table is missing"),
        (PAGED | {"block_table": TABLE[:2]}, "block_table has 2 sequences but query has 4"),
        (PAGED | {"actual_seq_lengths_key": None}, "actual_seq_lengths_key is required"),
        (PACKED, "actual_seq_lengths_query is required"),
        (
            PACKED | {"actual_seq_lengths_query": [3], "actual_seq_lengths_key": [0, 7]},
            "_key has 2 sequences",
        ),
        ({"sparse_count": 0}, "sparse_count is 0"),
        ({"pre_tokens": 1.5}, "pre_tokens is 1.5"),
    ],
    "npu_lightning_indexer_grad": [
        ({"layout": "PA_BSND"}, "layout is 'PA_BSND'"),
        ({"sparse_mode": 2}, "sparse_mode is 2"),
        ({"dy": QUERY}, r"dy has shape .* \[4, 6, K\] or \[4, 6, 1, K\]"),
        ({"dy": QUERY[:, :, 0]}, "dy has 8 slots a query but sparse_indices has 2"),
        ({"sparse_indices": WEIGHTS}, "sparse_indices is float32"),
    ],
    "graphcore_kv_cache": [
        ({"step_len": 2}, "step_len is 2 but input has shape"),
        ({"max_len": 0}, "max_len is 0"),
        ({"sequence_axis": 2}, "sequence_axis is 2"),
        ({"cache": np.ones((5, 3), F32)}, r"cache has shape \(5, 3\); expected \(4, 3\)"),
        ({"cache": np.ones((4, 3), F32), "fp8": True}, "cache is float32 but fp8 is True"),
        ({"cache": np.ones((4, 3), jnp.float8_e4m3fnuz)}, "fp8 is False"),
        ({"step": [0, 1]}, "step has shape"),
        ({"debug_str": 3}, "debug_str is 3"),
    ],
    "sum_dim": [({"dim": 4}, "dim is 4 but inp has"), ({"keepdim": None}, "keepdim is None")],
    "cudnn_paged_cache_load": [
        ({"s_kv": 8}, "s_kv is 8, which takes 2 pages of 4, but page_table has 3"),
        ({"s_kv": 13}, "s_kv is 13"),
        ({"container": CONTAINER[0]}, "container has shape"),
        ({"seq_len": [10, 3]}, r"seq_len has shape \(2,\)"),
        ({"page_table": PAGE_TABLE[:, 0, :, 0]}, r"page_table has shape \(2, 3\)"),
        ({"ragged_offset": [0, 3, 4]}, "s_kv is required"),
        ({"ragged_offset": [0, 3], "s_kv": 8}, "ragged_offset has shape"),
    ],
}


@pytest.mark.parametrize(
    ("name", "changes", "message"), [(name, *case) for name in BAD for case in BAD[name]]
)
def test_what_is_wrong_or_unsupported_is_refused_by_name(name, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(compat, name)(**GOOD[name] | changes)
