"""Drives both cache pytrees against lists of tokens."""

import collections

import hypothesis.strategies as st
import jax
import numpy as np
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import jaxops

SEQUENCES, PAGES, PAGE_SIZE, MAX_LEN, ROWS = 4, 7, 3, 11, 7
SIZES = {
    "layers": 2,
    "sequences": SEQUENCES,
    "max_len": MAX_LEN,
    "kv_heads": 1,
    "head_dim": 1,
    "dtype": "float32",
}
ID = st.integers(-1, SEQUENCES - 1)


def each(strategy):
    return st.lists(strategy, min_size=SEQUENCES, max_size=SEQUENCES)


append = jax.jit(lambda cache, k, counts: cache.append(k, -k, counts), donate_argnums=0)
read = jax.jit(lambda cache: [cache.read(layer) for layer in range(2)])


class Contiguous(RuleBasedStateMachine):
    seen = collections.Counter()  # noqa: RUF012  # What the runs came across, so that none of it goes untested.

    def __init__(self):
        super().__init__()
        self.cache, self.tokens, self.next_token = self.create(), [[] for _ in range(SEQUENCES)], 1

    def create(self):
        return jaxops.KVCache.create(**SIZES)

    def admitted(self, counts):
        return [len(tokens) + count <= MAX_LEN for tokens, count in zip(self.tokens, counts, strict=True)]

    @rule(counts=each(st.integers(0, ROWS)) | each(st.integers(0, 1)))
    def append(self, counts):
        new = self.next_token + np.arange(SEQUENCES * ROWS).reshape(SEQUENCES, ROWS)
        self.next_token += new.size
        want = self.admitted(counts)
        k = np.float32([new, new + 0.5])[..., None, None]
        self.cache, admitted = append(self.cache, k, np.int32(counts))
        assert admitted.tolist() == want
        for b in np.flatnonzero(want):
            self.tokens[b] = self.tokens[b] + new[b, : counts[b]].tolist()

    @rule(pair=st.tuples(ID, ID))
    def fork(self, pair):
        source, target = pair
        self.cache = self.cache.fork(source, target)
        if min(source, target) >= 0:
            self.tokens[target] = self.tokens[source]

    @rule(sources=each(ID))
    def reorder(self, sources):
        self.cache = self.cache.reorder(sources)
        self.tokens = [self.tokens[b if source < 0 else source] for b, source in enumerate(sources)]

    @rule(counts=each(st.integers(0, 5)))
    def rewind(self, counts):
        self.cache = self.cache.rewind(counts)
        self.tokens = [x[: max(len(x) - count, 0)] for x, count in zip(self.tokens, counts, strict=True)]

    @rule(index=ID, as_mask=st.booleans())
    def free(self, index, as_mask):
        self.cache = self.cache.free(np.arange(SEQUENCES) == index if as_mask else index)
        self.tokens = [[] if b == index else x for b, x in enumerate(self.tokens)]

    @invariant()
    def no_stored_token_changes(self):
        assert self.cache.lengths.tolist() == [len(x) for x in self.tokens]
        for layer, (k, v) in enumerate(read(self.cache)):
            want = [[token + layer / 2 for token in x] + [0] * (MAX_LEN - len(x)) for x in self.tokens]
            np.testing.assert_array_equal(np.asarray(k)[..., 0, 0], want)
            np.testing.assert_array_equal(v, -np.asarray(k))


class Paged(Contiguous):
    def create(self):
        return jaxops.PagedKVCache.create(pages=PAGES, page_size=PAGE_SIZE, **SIZES)

    def rows(self):
        return [[page for page in row if page >= 0] for row in self.cache.page_table.tolist()]

    def admitted(self, counts):
        """Serves the sequences in order, giving each its pages if there are enough."""
        rows, verdicts = self.rows(), super().admitted(counts)
        for b, count in enumerate(counts):
            if not count or not verdicts[b]:
                continue
            holders = collections.Counter(page for row in rows for page in row)
            copies = len(self.tokens[b]) % PAGE_SIZE > 0 and holders[rows[b][-1]] > 1
            kept = rows[b][:-1] if copies else rows[b]
            needed = -(-(len(self.tokens[b]) + count) // PAGE_SIZE) - len(kept)
            verdicts[b] = needed <= PAGES - len(holders)
            self.seen["copy" if copies else "growth", verdicts[b]] += 1
            if verdicts[b]:
                rows[b] = kept + [object() for _ in range(needed)]
        return verdicts

    @invariant()
    def no_page_is_lost_or_wrongly_shared(self):
        users = collections.defaultdict(list)
        for row, tokens in zip(self.rows(), self.tokens, strict=True):
            assert len(row) == -(-len(tokens) // PAGE_SIZE)
            for entry, page in enumerate(row):
                users[page].append(tokens[: (entry + 1) * PAGE_SIZE])
        assert self.cache.pages_free == PAGES - len(users)
        for prefixes in users.values():  # Those who share a page share every token up to it.
            assert all(x == max(prefixes, key=len)[: len(x)] for x in prefixes)


def test_the_contiguous_cache_follows_the_model():
    run_state_machine_as_test(Contiguous, settings=settings(max_examples=25, stateful_step_count=30))


def test_the_paged_cache_follows_the_model_even_out_of_pages():
    run_state_machine_as_test(Paged, settings=settings(max_examples=100, stateful_step_count=40))
    assert set(Paged.seen) == {(need, met) for need in ("copy", "growth") for met in (True, False)}
