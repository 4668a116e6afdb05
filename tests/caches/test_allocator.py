"""Drives both cache pytrees against lists of tokens."""

import collections
import functools
import itertools

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import jaxops

pytestmark = pytest.mark.usefixtures("quick_compiles")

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


COUNTS = each(st.integers(0, ROWS)) | each(st.integers(0, 1))
LAYERS = range(2)


@functools.partial(jax.jit, donate_argnums=0)
def append(cache, rows, counts):
    cache, admitted = cache.append(rows, -rows, counts)
    for layer in LAYERS if has_pool(cache) else ():
        cache = cache.write_pool("extra", layer, rows[layer])
    return cache, admitted


@functools.partial(jax.jit, donate_argnums=0)
def write(cache, layer, rows):
    cache = cache.write(layer, rows, -rows)
    return cache.write_pool("extra", layer, rows) if has_pool(cache) else cache


extend = jax.jit(lambda cache, counts: cache.extend(counts), donate_argnums=0)


@jax.jit
def look(cache):
    """Each layer's tokens by every way of reading them, and the mean value by each kind of `attend`."""
    q = jnp.zeros((SEQUENCES, 1, 1, 1))
    everything = jnp.broadcast_to(jnp.arange(MAX_LEN), (SEQUENCES, 1, MAX_LEN))

    def of_layer(layer):
        k, v = cache.read(layer)
        tokens, means = [k, -v], [cache.attend(layer, q), cache.attend(layer, q, indices=everything)]
        if has_pool(cache):
            where = {"page_table": cache.page_table, "lengths": cache.lengths, "layer": layer}
            tokens.append(jaxops.paged_cache_load(cache.pools["extra"], **where, max_len=MAX_LEN))
        return jnp.stack(tokens)[..., 0, 0], -jnp.stack(means)[..., 0, 0, 0]

    return jax.lax.map(of_layer, jnp.array(LAYERS))


def has_pool(cache):
    return isinstance(cache, jaxops.PagedKVCache)


class Contiguous(RuleBasedStateMachine):
    """A token is a pair, its key in each layer. No two are equal, and one never written is 0."""

    seen = collections.Counter()  # noqa: RUF012  # What the runs came across, so that none of it goes untested.

    def __init__(self):
        super().__init__()
        self.cache, self.tokens, self.next_token = self.create(), [[] for _ in range(SEQUENCES)], 1
        self.announced, self.pending, self.dropped = ([0] * SEQUENCES for _ in range(3))

    def create(self):
        return jaxops.KVCache.create(**SIZES)

    def admitted(self, counts):
        return [len(tokens) + count <= MAX_LEN for tokens, count in zip(self.tokens, counts, strict=True)]

    def new_keys(self, *shape):
        keys = self.next_token + np.arange(np.prod(shape), dtype=np.float32).reshape(*shape, 1, 1)
        self.next_token += keys.size
        return keys

    def start_step(self, counts, call):
        want = self.admitted(counts)
        self.cache, admitted = call(self.cache, counts=np.int32(counts))
        assert admitted.tolist() == want
        self.announced, self.pending = counts, (np.array(counts) * want).tolist()
        self.dropped = [0] * SEQUENCES
        self.tokens = [x + [(0, 0)] * count for x, count in zip(self.tokens, self.pending, strict=True)]

    def store(self, b, layer, keys):
        """Sequence `b` gets `keys` for its pending tokens, and loses those for which there are none."""
        first, keys = len(self.tokens[b]) - self.pending[b], keys.ravel().tolist()[: self.pending[b]]
        self.seen["too few rows"] += len(keys) < self.pending[b]
        self.dropped[b] += self.pending[b] - len(keys)
        new = [
            (*old[:layer], key, *old[layer + 1 :])
            for old, key in zip(self.tokens[b][first:], keys, strict=False)
        ]
        self.tokens[b], self.pending[b] = self.tokens[b][:first] + new, len(new)

    def end_step(self, sequences):
        self.pending = [0 if b in sequences else count for b, count in enumerate(self.pending)]
        self.seen["a step goes on"] += bool(sequences) and any(self.pending)

    @rule(counts=COUNTS)
    def append(self, counts):
        keys = self.new_keys(len(LAYERS), SEQUENCES, ROWS)
        self.start_step(counts, functools.partial(append, rows=keys))
        for layer, b in itertools.product(LAYERS, range(SEQUENCES)):
            self.store(b, layer, keys[layer, b])

    @rule(counts=COUNTS, eagerly=st.booleans())
    def extend(self, counts, eagerly):
        self.start_step(counts, type(self.cache).extend if eagerly else extend)

    @rule(layer=st.sampled_from(LAYERS), rows=st.sampled_from([1, ROWS]))
    def write(self, layer, rows):
        keys = self.new_keys(SEQUENCES, rows)
        self.cache = write(self.cache, layer, keys)
        for b in range(SEQUENCES):
            self.store(b, layer, keys[b])

    @rule(layer=st.sampled_from(LAYERS))
    def write_packed(self, layer):
        keys = self.new_keys(ROWS)
        self.cache = write(self.cache, layer, keys)
        for b, end in enumerate(np.cumsum(self.announced)):
            self.store(b, layer, keys[end - self.announced[b] : end])

    @rule(pair=st.tuples(ID, ID))
    def fork(self, pair):
        source, target = pair
        self.cache = self.cache.fork(source, target)
        if min(source, target) >= 0 and source != target:
            self.tokens[target] = self.tokens[source]
            self.end_step(pair)

    @rule(sources=each(ID))
    def reorder(self, sources):
        self.cache = self.cache.reorder(sources)
        self.tokens = [self.tokens[b if source < 0 else source] for b, source in enumerate(sources)]
        self.end_step({x for b, source in enumerate(sources) if source not in (-1, b) for x in (b, source)})

    @rule(counts=each(st.integers(0, 5)))
    def rewind(self, counts):
        self.cache = self.cache.rewind(counts)
        self.tokens = [x[: max(len(x) - count, 0)] for x, count in zip(self.tokens, counts, strict=True)]
        self.end_step(set(np.flatnonzero(counts)))

    @rule(index=ID, as_mask=st.booleans())
    def free(self, index, as_mask):
        self.cache = self.cache.free(np.arange(SEQUENCES) == index if as_mask else index)
        self.tokens = [[] if b == index else x for b, x in enumerate(self.tokens)]
        self.end_step({index})

    @invariant()
    def each_sequence_sees_its_own_tokens_and_no_others(self):
        lengths = [len(x) for x in self.tokens]
        assert self.cache.lengths.tolist() == lengths
        want = np.float64([x + [(0, 0)] * (MAX_LEN - len(x)) for x in self.tokens]).transpose(2, 0, 1)
        want_means = want.sum(-1) / np.maximum(lengths, 1) * np.bool_(self.pending)
        tokens, means = jax.device_get(look(self.cache))
        assert (tokens == want[:, None]).all(), (tokens, want)
        assert np.allclose(means, want_means[:, None], rtol=1e-5, atol=0), (means, want_means)


class Paged(Contiguous):
    seen = collections.Counter()  # noqa: RUF012

    def create(self):
        cache = jaxops.PagedKVCache.create(pages=PAGES, page_size=PAGE_SIZE, **SIZES)
        return cache.with_pool("extra", heads=1, head_dim=1, dtype="float32")

    def rows(self):
        return [[page for page in row if page >= 0] for row in self.cache.page_table.tolist()]

    def admitted(self, counts):
        """Serves the sequences in order, giving each its pages if there are enough."""
        rows = [row[: -(-len(x) // PAGE_SIZE)] for row, x in zip(self.rows(), self.tokens, strict=True)]
        verdicts = super().admitted(counts)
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
        for row, tokens, spare in zip(self.rows(), self.tokens, self.dropped, strict=True):
            assert -(-len(tokens) // PAGE_SIZE) <= len(row) <= -(-(len(tokens) + spare) // PAGE_SIZE)
            for entry, page in enumerate(row):
                users[page].append(tokens[: (entry + 1) * PAGE_SIZE])
        assert self.cache.pages_free == PAGES - len(users)
        for prefixes in users.values():  # Those who share a page share every token up to it.
            assert all(x == max(prefixes, key=len)[: len(x)] for x in prefixes)


def test_the_contiguous_cache_follows_the_model():
    run_state_machine_as_test(Contiguous, settings=settings(max_examples=15, stateful_step_count=30))


def test_the_paged_cache_follows_the_model_even_out_of_pages():
    run_state_machine_as_test(Paged, settings=settings(max_examples=60, stateful_step_count=40))
    needs = itertools.product(("copy", "growth"), (True, False))
    assert set(+Paged.seen) == {*needs, "too few rows", "a step goes on"}
