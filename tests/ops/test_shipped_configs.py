"""Kernels with the configs that ship, at sizes that take their loops past the first trip.

The norm and `sum` have no small config, and their own suites cross every loop. `tests/mutants` shows that a
fault in any kernel's main loop fails a test of its operator, here or in its own suite.
"""

import pathlib

import numpy as np
import pytest

import jaxops
from tests.support import attention_checks, indexer_oracle, losses, oracle, sparse_checks, sparse_oracle
from tests.support.indexer_checks import check_gradient, check_selection
from tests.support.indexer_oracle import assert_near, assert_selects, grid
from tests.support.marks import in_ci
from tests.support.oracle import BF16, F32, FP8, assert_same, make_pages, normal

pytestmark = pytest.mark.shipped


@pytest.mark.has_portable_kernel
def test_paged_attention(kernel):
    """The portable kernel merges more parts than it loads at once, and a TPU takes several blocks."""
    attention_checks.check(attention_checks.problem([2200, 3], heads=(2, 1), page_size=128, dims=(128, 128)))


@pytest.mark.parametrize("kernel", [pytest.param("gpu", marks=pytest.mark.kernel)], indirect=True)
def test_paged_attention_converts_keys_wider_than_one_copy(kernel):
    attention_checks.check(
        attention_checks.problem([150], heads=(2, 1), page_size=64, dims=(320, 64), kv_dtype=FP8)
    )


def test_paged_cache_load(kernel):
    pages, table = make_pages([203, 130], 1, 8, 128)
    got = jaxops.paged_cache_load(pages, table, [203, 130])
    assert_same(got, oracle.paged_cache_load(pages, table, [203, 130], got.shape[1]))


def test_paged_cache_store(kernel):
    pages, update = normal(0, (35, 1, 8, 128)), normal(1, (35, 1, 1, 128))
    table, steps = np.arange(35)[::-1, None], np.arange(35) % 8
    got = jaxops.paged_cache_store(pages, table, update, steps)
    assert_same(got, oracle.paged_cache_store(pages, table, update, steps))


def test_kv_cache_shift(kernel):
    """Each back end's blocks have their own size."""
    length, rows = (2200, 70) if kernel == "tpu" else (200, 70)
    cache, update = normal(0, (1, length, 128)), normal(1, (1, rows, 128))
    assert_same(jaxops.kv_cache_shift(cache, update, 5), oracle.kv_cache_shift(cache, update, 5))


def test_top_k(kernel):
    x = normal(0, (1, 8300))
    assert_selects(jaxops.top_k(x, 2100, sorted=False), indexer_oracle.top_k(x, 2100, False))


@pytest.mark.has_portable_kernel
def test_lightning_indexer(kernel):
    """Blocks of keys go round a GPU's ring, and through both of a TPU's buffers."""
    queries, keys = (17, 1100) if kernel == "tpu" else (2, 900)
    check_selection(*indexer_oracle.operands(1, queries, keys, 64, 32, BF16), 100, sorted=False)


@pytest.mark.has_portable_kernel
def test_lightning_indexer_grad(kernel):
    rng, slots = np.random.default_rng(0), 40 if kernel == "tpu" else 330
    per_slot = rng.integers(-1, 400, (1, 2, slots)), grid(rng, F32, 1, 2, slots)
    check_gradient(*indexer_oracle.operands(1, 2, 400, 3, 20, BF16), *per_slot, tolerance=2**-8)


@pytest.mark.has_portable_kernel
def test_sparse_attention(kernel):
    sparse_checks.assert_agrees(*sparse_oracle.operands(1, 1, 90, 100, (2, 1), (64, 32), BF16, latent=True))


@pytest.mark.has_portable_kernel
def test_paged_sparse_attention(kernel):
    q, k, _, indices = sparse_oracle.operands(1, 1, 64, 100, (2, 1), (128, 128), BF16)
    got = jaxops.paged_sparse_attention(q, k.swapaxes(1, 2), 128, [[0]], 64, indices)
    assert_near([got], sparse_oracle.sparse_attention(q, k, 128, indices)[:1], 2e-2)


@pytest.mark.has_portable_kernel
def test_indexer_loss_of_selected_keys(kernel):
    """A GPU takes keys this wide in pieces."""
    q, k, _, indices = sparse_oracle.operands(1, 1, 90, 100, (72, 1), (576, 1), BF16)
    args = (normal(5, indices.shape), indices, q, k)
    assert_near(losses.selected(*args), sparse_oracle.indexer_kl_loss(*args), 1e-4)


@in_ci
@pytest.mark.has_portable_kernel
def test_indexer_loss_of_the_warm_up(kernel):
    args = losses.warmup_operands(1, 66, 1040, (1, 32), (4, 1), 32, BF16)
    options = {"key_range": (850, 1040)}
    assert_near(losses.dense(*args, **options), sparse_oracle.indexer_warmup_loss(*args, **options), 2e-2)


def test_only_the_launchers_know_of_the_interpreter():
    folder = pathlib.Path(__file__).parents[2] / "pallas_kernels"
    asking = {path.name for path in folder.rglob("*.py") if "target.interpret" in path.read_text()}
    assert asking == {"launch.py", "card.py"}  # The second only to pick the card that is stood in for.
