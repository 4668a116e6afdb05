"""`q_positions` and `compression` in the indexer and the warm-up loss, and `balanced_order`."""

import numpy as np
import pytest

import jaxops
from tests.support import indexer_oracle, sparse_oracle
from tests.support.indexer_checks import check_selection
from tests.support.indexer_oracle import assert_near, assert_selects, operands
from tests.support.losses import dense, warmup_operands
from tests.support.marks import in_ci, unusual, usual_on

pytestmark = pytest.mark.has_portable_kernel


def scattered_masks(queries, keys):
    """Two sequences whose queries stand anywhere, over keys of three tokens each."""
    positions = np.random.default_rng(0).integers(0, 3 * keys + 9, (2, queries))
    positions[:, :5] = -1, 2**31 - 1, 1, 2, -(2**31)
    lengths = {"q_lengths": [queries, queries - 1], "k_lengths": [keys, keys - 7]}
    return lengths | {"q_positions": positions, "compression": 3, "key_range": ([[0], [4]], keys - 2)}


@in_ci
def test_the_indexer_takes_queries_anywhere_over_compressed_keys(implementation):
    check_selection(*operands(2, 9, 150), 7, **scattered_masks(9, 150))


@pytest.mark.tier("test", gpu="ci", tpu="ci")
@usual_on("reference", "xla", "tpu")
@in_ci
def test_the_warm_up_takes_queries_anywhere_over_compressed_keys(implementation):
    args, masks = warmup_operands(2, 9, 70), scattered_masks(9, 70)
    assert_near(dense(*args, **masks), sparse_oracle.indexer_warmup_loss(*args, **masks), 1e-4)


@unusual
def test_any_order_of_queries_gives_what_the_plain_one_does(implementation):
    index_q, index_k, weights, q, k, dloss = args = warmup_operands(1, 136, 136)
    order = jaxops.balanced_order(136, 4)
    indexer = index_q[:, order], index_k, np.sign(weights[:, order])
    plain = indexer_oracle.lightning_indexer(index_q, index_k, np.sign(weights), 5)
    assert_selects(
        jaxops.lightning_indexer(*indexer, top_k=5, q_positions=order), [x[:, order] for x in plain]
    )

    loss, dq, dk, dweights = sparse_oracle.indexer_warmup_loss(*args)
    got = dense(*indexer[:2], weights[:, order], q[:, order], k, dloss[:, order], q_positions=order)
    assert_near(got, (loss[:, order], dq[:, order], dk, dweights[:, order]), 1e-4)


@pytest.mark.parametrize(
    ("masks", "seen"),
    [
        ({"compression": 4}, [0, 0, 0, 1, 1, 1, 1, 2, 2]),
        ({"compression": 4, "causal": False}, [3] * 9),
        ({"q_positions": np.arange(4, -5, -1)}, [3, 3, 3, 2, 1, 0, 0, 0, 0]),
        ({"q_positions": np.arange(4, -5, -1), "causal": False}, [3, 3, 3, 3, 3, 0, 0, 0, 0]),
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_how_many_keys_each_query_sees(masks, seen):
    _, indices = jaxops.lightning_indexer(*operands(1, 9, 3), top_k=3, **masks, implementation="reference")
    assert (np.asarray(indices) >= 0).sum(2).tolist() == [seen]


@pytest.mark.parametrize(("length", "shards"), [(4096, 8), (12, 1), (15, 3), (4, 4), (0, 2)])
def test_balanced_order_is_a_permutation_with_even_causal_work(length, shards):
    order = jaxops.balanced_order(length, shards)
    assert order.dtype == np.int32 and sorted(order) == list(range(length))
    work = (order + 1).reshape(shards, -1).sum(1)
    assert np.ptp(work) <= (length if length % (2 * shards) else 0)
