"""The allocator past one chunk of entries and of columns, and what a step touches of a large cache."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = {"layers": 1, "sequences": 4, "kv_heads": 1, "head_dim": 1, "page_size": 2, "dtype": "float32"}


def test_long_sequences_keep_their_tokens_and_give_back_every_page():
    pages, rows = 1100, 1050  # 525 entries to a row: no multiple of either chunk.
    cache = jaxops.PagedKVCache.create(pages=pages, max_len=rows, **SIZES)
    tokens = np.arange(1, 4 * rows + 1, dtype=np.float32).reshape(4, rows)

    def check(cache, expected, used):
        stored = np.asarray(cache.read(0)[0])[..., 0, 0]
        for row, wanted in zip(stored, expected, strict=True):
            np.testing.assert_array_equal(row, np.pad(wanted, (0, rows - len(wanted))))
        table = np.asarray(cache.page_table)
        assert cache.pages_used == len(set(table[table >= 0])) == used

    def append(cache, counts):
        cache, admitted = cache.append(*[tokens[None, ..., None, None]] * 2, np.int32(counts))
        assert admitted.all()
        return cache

    a, b, c = tokens[0], tokens[1, :601], tokens[2, :70]
    cache = append(cache, [1050, 601, 70, 0])
    check(cache, [a, b, c, []], 525 + 301 + 35)
    cache = cache.reorder(np.int32([1, 0, 0, 0]))
    check(cache, [b, a, a, a], 525 + 301)
    cache = cache.rewind(np.int32([0, 1, 600, 1049]))
    check(cache, [b, a[:1049], a[:450], a[:1]], 525 + 301)
    cache = cache.free(np.array([True, True, False, False]))
    check(cache, [[], [], a[:450], a[:1]], 225)
    cache = append(cache, [1050, 0, 0, 600])
    check(cache, [a, [], a[:450], np.concatenate([a[:1], tokens[3, :600]])], 525 + 225 + 301)
    check(cache.free(np.ones(4, bool)), [[]] * 4, 0)


def decode(cache):
    rows = jnp.ones((4, 1, 1, 1))
    cache = cache.extend(1)[0].write(0, rows, rows)
    return cache.free(cache.attend(0, rows)[:, 0, 0, 0] > 1)


@pytest.mark.parametrize("step", [decode, lambda cache: cache.fork(0, 1)], ids=["decode", "fork"])
def test_a_step_neither_copies_nor_passes_over_the_table_or_the_ledger(step):
    if jax.default_backend() != "cpu":
        pytest.skip("this reads the CPU compiler's text")
    cache = jax.eval_shape(lambda: jaxops.PagedKVCache.create(pages=50_021, max_len=2 * 70_001, **SIZES))
    text = jax.jit(step, donate_argnums=0).lower(cache).compile().as_text()
    if step is not decode and jax.__version_info__ < (0, 11, 2):
        text = re.sub(r"= s32\[4,70001\]\S* copy\(", "", text)  # The table's copies, as docs/limits.md says.
    makers = set(re.findall(r"= \w+\[[\d,]*(?:50021|70001)[\d,]*\]\S* ([\w-]+)\(", text))
    assert "scatter" in makers
    assert makers <= {"parameter", "get-tuple-element", "fusion", "scatter", "dynamic-update-slice"}
