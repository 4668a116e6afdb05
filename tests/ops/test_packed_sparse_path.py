"""`paged_lightning_indexer` and `paged_sparse_attention` on packed rows."""

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops._ops.indexer.packed import batch_shape
from tests.support import indexer_oracle, sparse_oracle
from tests.support.indexer_oracle import assert_near, assert_selects, grid
from tests.support.marks import unusual_case, usual_on
from tests.support.oracle import BF16, F32, f64, normal, paginate

pytestmark = [pytest.mark.has_cpu_kernel, pytest.mark.has_portable_kernel]

# A prefill that takes three chunks, an idle sequence and a decode step. Row 7 is padding in each.
COUNTS, LENGTHS = np.array([7, 0, 1]), np.array([45, 9, 30])
OFFSETS = 1 + np.cumsum([0, *COUNTS])
TABLE = np.array([[4, -1, 7], [0, 2, 5], [8, 1, 3]])
STORED = np.repeat(TABLE >= 0, 16, 1) & (np.arange(48) < LENGTHS[:, None])


def pack(x):
    """No sequence owns the first row."""
    return np.concatenate([x[0, 7:], *(x[b, :count] for b, count in enumerate(COUNTS))])


def in_pages(x):
    x = x.copy()
    x[~STORED] = np.nan
    return paginate(x, TABLE, 9, 16)


@usual_on("xla")
@pytest.mark.parametrize("causal", [True, unusual_case(False)])
def test_the_indexer(implementation, causal):
    q, k, weights = indexer_oracle.operands(3, 8, 48, 4, 32, BF16)
    rng = np.random.default_rng(0)
    scale, start = grid(rng, F32, 3, 48), rng.integers(0, 9, (3, 8))
    masks = {"q_lengths": COUNTS, "k_lengths": LENGTHS, "key_range": (start, 44), "causal": causal}
    want = indexer_oracle.lightning_indexer(q, k, weights, 20, k_scale=scale, stored=STORED, **masks)
    got = jaxops.paged_lightning_indexer(
        *(pack(q), in_pages(k)[:, :, None], pack(weights), TABLE, LENGTHS),
        q_offsets=OFFSETS,
        top_k=20,
        causal=causal,
        key_range=(pack(start), 44),
        k_scale=in_pages(scale),
        layer=1,
    )
    assert_selects(got, [pack(x) for x in want])


@pytest.mark.parametrize("latent", [True, unusual_case(False)])
def test_sparse_attention_reads_only_its_own_sequence(implementation, latent):
    """The indices include ones just outside the table's row, where the neighbouring sequences lie."""
    q, k, v, indices = sparse_oracle.operands(3, 8, 48, 7, (2, 1), (64, 32), BF16, latent)
    indices[..., :3] = [-40, 48, 2**31 - 1]
    filled = np.take_along_axis(STORED[:, None], indices.clip(0, 47), 2) & (indices >= 0) & (indices < 48)
    filled &= (np.arange(8) < COUNTS[:, None])[..., None]
    sinks = normal(0, 2)
    want = sparse_oracle.sparse_attention(q, k, v, np.where(filled, indices, -1), sinks=sinks)
    k, v = (x if isinstance(x, int) else in_pages(x).swapaxes(2, 3) for x in (k, v))
    got = jaxops.paged_sparse_attention(
        pack(q), k, v, TABLE, LENGTHS, pack(indices), q_offsets=OFFSETS, sinks=sinks, layer=1, return_lse=True
    )
    assert_near(got, [pack(x) for x in want], 2e-2)


@pytest.mark.parametrize(("tokens", "sequences"), [(512, 1), (64, 64), (575, 64), (3, 64)])
def test_keys_are_read_under_twice_for_each_sequence_and_padding_is_under_half(tokens, sequences):
    chunks, size = batch_shape(tokens, sequences)
    assert chunks < 2 * sequences and tokens <= chunks * size < 2 * tokens + sequences


Q, K, WEIGHTS = indexer_oracle.operands(1, 3, 8)
SHARED = {"q": Q[0], "k_pages": K[None], "page_table": [[0], [0]], "lengths": [8, 5], "q_offsets": [0, 2, 3]}
GOOD = {
    "paged_lightning_indexer": SHARED | {"weights": WEIGHTS[0], "top_k": 2},
    "paged_sparse_attention": SHARED | {"v_pages": 4, "indices": np.ones((3, 2), int)},
}
INDEXER, SPARSE = GOOD


def call(operator, **changes):
    return getattr(jaxops, operator)(**GOOD[operator] | changes)


@pytest.mark.parametrize(
    ("operator", "changes", "message"),
    [
        (INDEXER, {"q": Q}, r"q, with q_offsets, has shape .* expected \[tokens, H, D\]"),
        (INDEXER, {"weights": WEIGHTS}, r"weights has shape .* expected \[tokens, H\]"),
        (INDEXER, {"q_lengths": [2, 1]}, "q_lengths and q_offsets were both given"),
        (INDEXER, {"q_offsets": [0, 3]}, "q_offsets has 2 entries .* expected 3"),
        (INDEXER, {"key_range": ([[0, 0, 0]], 8)}, r"key_range's start .* expected \[tokens\]"),
        (SPARSE, {"q_offsets": None}, r"or \[tokens, H, D\] with q_offsets"),
        (SPARSE, {"indices": np.ones((1, 3, 2), int)}, r"indices has shape .* expected \[tokens, K\]"),
        (SPARSE, {"page_table": np.broadcast_to(np.int32(0), (2, 1 << 27))}, r"must be below 2\*\*31"),
    ],
)
def test_a_bad_argument_is_named(operator, changes, message):
    with pytest.raises(ValueError, match=message):
        call(operator, **changes)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("operator", GOOD)
def test_checkify_reports_offsets_that_decrease(operator):
    report = jax.jit(lambda offsets: checkify.checkify(lambda: call(operator, q_offsets=offsets))()[0])
    assert report(np.array([0, 2, 3])).get() is None
    assert "q_offsets must not decrease" in report(np.array([2, 1, 3])).get()


@pytest.mark.usefixtures("quick_compiles")
def test_with_no_sequence_no_row_has_a_key():
    nothing = {"page_table": np.zeros((0, 1), int), "lengths": [], "q_offsets": [0]}
    assert call(INDEXER, **nothing)[1].tolist() == [[-1, -1]] * 3
    np.testing.assert_array_equal(f64(call(SPARSE, **nothing)), np.zeros((3, 3, 4)))
