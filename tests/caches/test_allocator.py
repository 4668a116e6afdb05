"""Drives the cache pytrees against lists of tokens, and their tables against `page_model`.

Each call is made eagerly and under `jit`, with bad arguments too. The two must give the same cache, or the
first must raise and the second fail the sequences that the model names.
"""

import collections
import functools
import itertools

import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import jaxops
from tests.caches import page_model
from tests.support.marks import in_ci, in_the_rest

pytestmark = pytest.mark.usefixtures("quick_compiles")

SEQUENCES, PREFIXES, PAGE_SIZE, MAX_LEN, ROWS = 4, 2, 3, 17, 7
LAYERS = range(3)
SIZES = {
    "layers": len(LAYERS),
    "sequences": SEQUENCES,
    "max_len": MAX_LEN,
    "kv_heads": 1,
    "head_dim": 1,
    "dtype": "float32",
}


def mostly(good, bad):
    return st.sampled_from([*good] * 4 + bad)


SEQUENCE = mostly(range(SEQUENCES), [SEQUENCES])
ID = mostly(range(-1, SEQUENCES), [-2, SEQUENCES])
PREFIX = mostly(range(PREFIXES), [-1, PREFIXES])
LAYER = mostly(LAYERS, [-1, len(LAYERS)])
UNWRITTEN = (0,) * (len(LAYERS) + 2)


def each(strategy):
    return st.lists(strategy, min_size=SEQUENCES, max_size=SEQUENCES)


COUNTS = each(st.integers(0, ROWS)) | each(st.integers(0, 1)) | each(st.sampled_from([0, 3, ROWS]))
COUNTS |= each(mostly([0, 1, 2], [-1, ROWS + 1, 2**31 - 1]))
CHOSEN = each(st.sampled_from([(0, 2, 3), (1, 2, 4, 6), (0,), (1,), (0, 1, 2, 5), ()]))


def write(cache, layer, rows):
    cache = cache.write(layer, rows, -rows)
    return cache.write_pool("extra", layer, rows) if has_pool(cache) else cache


def extend(cache, counts, priority):
    return cache.extend(counts, priority=priority)


def take_snapshot(cache, sequence):
    return cache, cache.snapshot(sequence, max_len=MAX_LEN)


@functools.cache
def jitted(method):
    return jax.jit(method, donate_argnums=0)


def is_wrong(index, count):
    return not -1 <= index < count


@jax.jit
def look(cache):
    """Each layer's tokens, and what this step's queries see of them."""
    q = jnp.zeros((SEQUENCES, ROWS, 1, 1))
    everything = jnp.broadcast_to(jnp.arange(MAX_LEN), (SEQUENCES, ROWS, MAX_LEN))

    def of_layer(layer):
        k, v = cache.read(layer)
        found = {"keys": k, "values": -v, "mean": -cache.attend(layer, q)}
        found["mean by index"] = -cache.attend(layer, q, indices=everything)
        if has_pool(cache):
            where = {"page_table": cache.page_table, "lengths": cache.lengths, "layer": layer}
            found["extra"] = jaxops.paged_cache_load(cache.pools["extra"], **where, max_len=MAX_LEN)
        return {name: x[..., 0, 0] for name, x in found.items()}

    return jax.lax.map(of_layer, jnp.array(LAYERS))


def has_pool(cache):
    return isinstance(cache, jaxops.PagedKVCache)


class Contiguous(RuleBasedStateMachine):
    """A token is a tuple of its key in each layer. No two are equal, and one never written is 0."""

    seen = collections.Counter()  # noqa: RUF012  # What the runs came across, so that none of it goes untested.
    windows = (None,) * len(LAYERS)
    has_state = False

    def __init__(self):
        super().__init__()
        self.cache, self.tables = self.create()
        self.tokens = [[] for _ in range(SEQUENCES + PREFIXES)]
        self.failed = set()
        self.next_token = 1
        self.announced, self.pending = [0] * SEQUENCES, [0] * SEQUENCES
        self.saved = None

    def create(self):
        return jaxops.KVCache.create(**SIZES), []

    def call(self, method, *arguments, raises=False):
        """Makes the call both ways, and goes on with the cache of the jitted one, which was donated."""
        method = getattr(type(self.cache), method) if isinstance(method, str) else method
        arguments = [np.int32(x) if isinstance(x, int | list) else x for x in arguments]
        if raises:
            self.seen["raises", method.__name__] += 1
            with pytest.raises(ValueError):  # `test_failures.py` has the messages.
                method(self.cache, *arguments)
        else:
            eager = jax.tree.map(np.array, method(self.cache, *arguments))
        result = jitted(method)(self.cache, *arguments)
        self.cache, others = result if isinstance(result, tuple) else (result, None)
        if not raises and method.__name__ == "extend":  # An eager one clears more rows, ahead of time.
            shown = [(x.lengths, x.failed, admitted) for x, admitted in (result, eager)]
            chex.assert_trees_all_equal(*shown)
        elif not raises:
            chex.assert_trees_all_equal(result, eager)
        return others

    def new_keys(self, *shape):
        keys = self.next_token + np.arange(np.prod(shape), dtype=np.float32).reshape(*shape, 1, 1)
        self.next_token += keys.size
        return keys

    def rewindable(self, b):
        length = len(self.tokens[b])
        return min([length, *(table.rewindable(b, length) for table in self.tables)])

    def shorten(self, b, length):
        self.tokens[b] = self.tokens[b][:length]
        for table in self.tables:
            table.cut(b, length)

    def clear(self, b):
        self.shorten(b, 0)
        self.failed.discard(b)
        self.end_step({b})

    def fail(self, rows):
        for b in rows:
            self.clear(b)
            self.failed.add(b)

    def take(self, sources):
        self.seen["a mark is passed on"] += not self.failed.isdisjoint(sources.values())
        self.failed = {b for b in range(len(self.tokens)) if sources.get(b, b) in self.failed}
        self.tokens = [self.tokens[sources.get(b, b)] for b in range(len(self.tokens))]
        for table in self.tables:
            table.take(sources)
        self.end_step({*sources, *sources.values()})

    def store(self, layer, keys, keys_of_each):
        """Each sequence gets its keys for its pending tokens, or fails if it has too few."""
        exists = layer in LAYERS
        room = [len(x) * exists for x in keys_of_each]
        wrong = [b for b in range(SEQUENCES) if room[b] < self.pending[b]]
        self.call(write, layer, keys, raises=bool(wrong) or not exists)
        self.fail(wrong)
        for b, own in enumerate(keys_of_each):
            first = len(self.tokens[b]) - self.pending[b]
            pairs = zip(self.tokens[b][first:], own.ravel().tolist(), strict=False)
            new = [(*old[:layer], key, *old[layer + 1 :]) for old, key in pairs]
            self.tokens[b] = self.tokens[b][:first] + new

    def end_step(self, sequences):
        self.pending = [0 if b in sequences else count for b, count in enumerate(self.pending)]
        self.seen["a step goes on"] += bool(sequences) and any(self.pending)

    @initialize(counts=st.tuples(st.integers(2, ROWS), st.integers(2, ROWS)))
    def start(self, counts):
        self.step([ROWS, counts[0], 0, 0])
        self.step([counts[1], 1, 0, 0])

    @rule(counts=COUNTS, chosen=CHOSEN)
    def draft(self, counts, chosen):
        self.step(counts)
        self.keep(chosen)

    @rule(counts=COUNTS)
    def step(self, counts):
        self.extend(counts, eagerly=False)
        for layer in LAYERS:
            self.write(layer)

    @rule(counts=COUNTS, eagerly=st.booleans(), priority=each(st.integers(0, 2)))
    def extend(self, counts, eagerly, priority=(0,) * SEQUENCES):
        wrong = [b for b, count in enumerate(counts) if count < 0]
        self.fail(wrong)
        lengths = [len(x) for x in self.tokens]
        fits = [b not in self.failed and lengths[b] + counts[b] <= MAX_LEN for b in range(SEQUENCES)]
        announced = [max(count, 0) for count in counts]
        want = page_model.extend(self.tables, lengths, announced, fits, self.seen, priority)
        if eagerly and not wrong:
            assert self.cache.admits(counts, priority=priority).tolist() == want
            self.cache, admitted = self.cache.extend(counts, priority=priority)
        else:
            admitted = self.call(extend, counts, np.float32(priority), raises=bool(wrong))
        assert admitted.tolist() == want
        self.announced, self.pending = announced, (np.array(announced) * want).tolist()
        for b, count in enumerate(self.pending):
            self.tokens[b] = self.tokens[b] + [UNWRITTEN] * count
            assert self.rewindable(b) >= count or self.has_state
        self.announce(lengths)

    def announce(self, lengths):
        """Follows what a step does to further storage, given the lengths before it."""

    @rule(layer=LAYER)
    def write(self, layer):
        keys = self.new_keys(SEQUENCES, ROWS)
        self.store(layer, keys, keys)

    @rule(layer=LAYER)
    def write_packed(self, layer):
        keys = self.new_keys(ROWS)
        self.store(layer, keys, np.split(keys, np.cumsum(self.announced))[:SEQUENCES])

    @rule(chosen=CHOSEN, careless=ID)
    def keep(self, chosen, careless=-1):
        """The `careless` sequence does not leave out the rows that its step lacks."""
        kept = [[x for x in rows if x < self.pending[b] or b == careless] for b, rows in enumerate(chosen)]
        wrong = [b for b, rows in enumerate(kept) if 0 < self.pending[b] <= max(rows, default=0)]
        wrong += [b for b, rows in enumerate(kept) if self.pending[b] and not self.can_keep(b, rows)]
        self.call("keep", [rows + [-1] * (4 - len(rows)) for rows in kept], raises=bool(wrong))
        self.fail(wrong)
        for b in np.flatnonzero(self.pending):
            first = len(self.tokens[b]) - self.pending[b]
            self.seen["kept rows move"] += kept[b] != list(range(len(kept[b])))
            self.tokens[b] = self.tokens[b][:first] + [self.tokens[b][first + row] for row in kept[b]]
            self.shorten(b, first + len(kept[b]))
        self.end_step(range(SEQUENCES))

    def can_keep(self, b, rows):
        return True

    def copy(self, pairs):
        """Follows `(source, target)` pairs. A target fails unless it has one source, which exists."""
        sources = {b: {source for source, into in pairs if into == b} for b in range(SEQUENCES)}
        wrong = [b for b, x in sources.items() if len(x) > 1 or not x <= set(range(SEQUENCES))]
        self.take({b: min(x) for b, x in sources.items() if x - {b} and b not in wrong})
        self.fail(wrong)
        return bool(wrong) or any(is_wrong(into, SEQUENCES) for _, into in pairs)

    @rule(first=st.tuples(ID, ID), second=st.just((-1, -1)) | st.tuples(ID, ID))
    def fork(self, first, second=(-1, -1)):
        raises = self.copy([pair for pair in (first, second) if -1 not in pair])
        self.call("fork", *np.int32([first, second]).T, raises=raises)

    @rule(sources=each(ID))
    def reorder(self, sources):
        raises = self.copy([(source, b) for b, source in enumerate(sources) if source != -1])
        self.call("reorder", sources, raises=raises)

    @rule(counts=each(mostly(range(6), [-1])), careless=ID)
    def rewind(self, counts, careless):
        """The `careless` sequence does not keep within `rewindable`."""
        counts = [x if b == careless else min(max(x, 0), self.rewindable(b)) for b, x in enumerate(counts)]
        most = [np.inf if b in self.failed else self.rewindable(b) for b in range(SEQUENCES)]
        wrong = [b for b, count in enumerate(counts) if not 0 <= count <= most[b]]
        self.seen["a window stops a rewind"] += any(0 < counts[b] <= len(self.tokens[b]) for b in wrong)
        self.call("rewind", counts, raises=bool(wrong))
        self.fail(wrong)
        for b in set(np.flatnonzero(counts)) - self.failed:
            self.shorten(b, len(self.tokens[b]) - counts[b])
            self.end_step({b})

    @rule(index=ID, others=st.just((-1, -1)) | st.tuples(ID, ID))
    def free(self, index, others=(-1, -1)):
        indices = [index, *others]
        named = [b for b in indices if b in range(SEQUENCES)]
        repeats = len(set(named)) < len(named)
        self.call("free", indices, raises=repeats or any(is_wrong(b, SEQUENCES) for b in indices))
        for b in named:
            self.clear(b)
        self.fail(named if repeats else [])

    @rule(index=ID)
    def free_by_mask(self, index):
        """Frees those that have failed too."""
        mask = np.array([b == index or b in self.failed for b in range(SEQUENCES)])
        self.call("free", mask)
        for b in np.flatnonzero(mask):
            self.clear(b)

    @rule(source=SEQUENCE, into=SEQUENCE, is_new=st.booleans())
    def restore(self, source, into, is_new):
        if is_new or not self.saved:
            is_good = source < SEQUENCES and source not in self.failed
            snapshot = jax.tree.map(np.array, self.call(take_snapshot, source, raises=not is_good))
            self.saved = snapshot, self.tokens[source] if is_good else None, self.rewindable(source)
        snapshot, tokens, rewindable = self.saved
        raises = tokens is None or into == SEQUENCES
        admitted = self.call("restore", into, snapshot, raises=raises)
        if raises:
            assert not admitted
            return
        tables = page_model.changed(self.tables, lambda table: table.renew(into, len(tokens), rewindable))
        assert admitted == (not page_model.short_of_pages(tables))
        self.seen["restore", bool(admitted)] += 1
        if admitted:
            self.clear(into)
            self.tables, self.tokens[into] = tables, tokens

    @invariant()
    def check(self):
        self.each_sequence_sees_its_own_tokens_and_no_others()
        if self.tables:
            self.no_page_is_lost_or_wrongly_shared()

    def each_sequence_sees_its_own_tokens_and_no_others(self):
        lengths = [len(x) for x in self.tokens[:SEQUENCES]]
        assert self.cache.lengths.tolist() == lengths
        assert self.cache.failed.tolist() == [b in self.failed for b in range(SEQUENCES)]
        assert self.cache.rewindable.tolist() == [self.rewindable(b) for b in range(SEQUENCES)]
        found = jax.device_get(look(self.cache))
        for (layer, window), b in itertools.product(enumerate(self.windows), range(SEQUENCES)):
            tokens = np.float64([x[layer] for x in self.tokens[b]] + [0] * (MAX_LEN - lengths[b]))
            held = tokens * (np.arange(MAX_LEN) >= (self.tables[1].start[b] if window else 0))
            want = {"keys": held, "values": held, "extra": tokens}
            want |= {"mean": np.zeros(ROWS), "mean by index": np.zeros(ROWS)}
            for row, position in enumerate(range(lengths[b] - self.pending[b], lengths[b])[:ROWS]):
                first = max(position + 1 - (window or MAX_LEN), 0)
                want["mean"][row] = tokens[first : position + 1].mean()
                want["mean by index"][row] = tokens[first : position + 1 if window else lengths[b]].mean()
            for name, got in found.items():
                if "mean" in name and (b in self.failed or self.pending[b] > ROWS):
                    assert np.isnan(got[layer, b]).all()
                    continue
                error = np.abs(got[layer, b] - want[name])
                assert (error <= 1e-5 * want[name] * ("mean" in name)).all(), (name, layer, b, got, want)


class Paged(Contiguous):
    seen = collections.Counter()  # noqa: RUF012
    pages, window_pages = 9, None

    def create(self):
        sizes = {"pages": self.pages, "window_pages": self.window_pages, "page_size": PAGE_SIZE, **SIZES}
        cache = jaxops.PagedKVCache.create(**sizes, windows=self.windows, prefixes=PREFIXES)
        table = functools.partial(page_model.Table, SEQUENCES + PREFIXES, page_size=PAGE_SIZE)
        tables = [table(self.pages)]
        if self.window_pages:
            tables.append(table(self.window_pages, window=max(filter(None, self.windows))))
        return cache.with_pool("extra", heads=1, head_dim=1, dtype="float32"), tables

    @rule(prefix=PREFIX, sequence=SEQUENCE)
    def save_prefix(self, prefix, sequence):
        self.call("save_prefix", prefix, sequence, raises=prefix == PREFIXES or sequence == SEQUENCES)
        if prefix in range(PREFIXES) and sequence == SEQUENCES:
            self.fail([SEQUENCES + prefix])
        elif prefix in range(PREFIXES):
            self.take({SEQUENCES + prefix: sequence})

    @rule(sequence=SEQUENCE, prefix=PREFIX, less=st.integers(-1, 4))
    def load_prefix(self, sequence, prefix, less):
        raises = sequence == SEQUENCES or prefix == PREFIXES
        whole = len(self.tokens[SEQUENCES + prefix]) if prefix in range(PREFIXES) else 0
        if sequence < SEQUENCES and prefix == PREFIXES:
            self.fail([sequence])
        elif sequence < SEQUENCES and prefix >= 0:
            self.take({sequence: SEQUENCES + prefix})
            if sequence not in self.failed:
                raises = self.cut_prefix(sequence, whole - less)
        self.call("load_prefix", sequence, prefix, whole - less, raises=raises)

    def cut_prefix(self, sequence, length):
        """Shortens a sequence that holds a whole prefix, and says whether the eager call raises."""
        whole = len(self.tokens[sequence])
        if not 0 <= length <= whole:
            self.fail([sequence])
            return True
        has_gap = 0 < length < whole - self.rewindable(sequence)
        self.seen["a prefix would have a gap" if has_gap else "a prefix is loaded"] += length > 0
        self.shorten(sequence, 0 if has_gap else length)
        return has_gap

    @rule(source=SEQUENCE, into=SEQUENCE, prefix=PREFIX, less=st.sampled_from([1, 4, 2, 0]))
    def share(self, source, into, prefix, less):
        self.save_prefix(prefix, source)
        self.load_prefix(into, prefix, less)

    @rule(prefix=PREFIX)
    def free_prefix(self, prefix):
        self.call("free_prefix", prefix, raises=prefix == PREFIXES)
        if prefix in range(PREFIXES):
            self.clear(SEQUENCES + prefix)

    def no_page_is_lost_or_wrongly_shared(self):
        # The pages of a sequence that failed in a `write` go back with the next call that changes a table.
        cache = self.cache.rewind(np.zeros(SEQUENCES, np.int32))
        assert cache.prefix_failed.tolist() == [SEQUENCES + x in self.failed for x in range(PREFIXES)]
        assert cache.prefix_lengths.tolist() == [len(x) for x in self.tokens[SEQUENCES:]]
        holders = self.tables[0].holders()
        alone = [sum(holders[page] == 1 for page in row.values()) for row in self.tables[0].rows[SEQUENCES:]]
        assert cache.prefix_pages.tolist() == alone
        state = cache._state
        for model, table, saved in zip(self.tables, state.tables, state.prefixes.pages, strict=True):
            rows = table.pages.tolist() + saved.tolist()
            model.assert_is(rows)
            held = {page for row in rows for page in row if page >= 0}
            free = table.allocator.stack.tolist()[: table.allocator.num_free.item()]
            assert sorted([*held, *free]) == list(range(model.pages))


class Windowed(Paged):
    seen = collections.Counter()  # noqa: RUF012
    windows = (4, None, 2)
    pages, window_pages = 11, 8


GROUP, RECENT = 2, 3
POOL = {"heads": 1, "head_dim": 1, "dtype": "float32", "layers": [1]}


def compress(cache, rows, size):
    """An entry is a hash of its group's rows, which come back from the window pool."""
    cache = cache.write_pool("recent", 1, rows)
    sequences, entries = cache.new_entries("entries", size.size)
    positions = entries[:, None] * GROUP + jnp.arange(GROUP)[None]
    groups = cache.read_pool("recent", 1, sequences[:, None], positions)
    return cache.write_pool("entries", 1, groups[:, 0] + 2 * groups[:, 1])


@jax.jit
def look_at_pools(cache):
    sequences, positions = jnp.arange(SEQUENCES)[:, None], jnp.arange(MAX_LEN)[None]
    found = {name: cache.read_pool(name, 1, sequences, positions) for name in ("entries", "recent")}
    found["mean"] = cache.attend(1, jnp.zeros((SEQUENCES, ROWS, 1, 1)), pool="entries")
    return {name: x[..., 0, 0] for name, x in found.items()}


class Compressed(Paged):
    """A token has two more numbers: its row in the window pool, and the entry that it completes."""

    seen = collections.Counter()  # noqa: RUF012
    pages = 12

    def create(self):
        cache, tables = super().create()
        cache = cache.with_pool("entries", compression=GROUP, pages=6, **POOL)
        cache = cache.with_pool("recent", window=RECENT, pages=9, **POOL)
        table = functools.partial(page_model.Table, SEQUENCES + PREFIXES)
        further = [table(6, GROUP * PAGE_SIZE, name="entries"), table(9, PAGE_SIZE, RECENT + 1, "recent")]
        return cache, tables + further

    @rule(counts=COUNTS)
    def step(self, counts):
        super().step(counts)
        self.compress(SEQUENCES * ROWS)

    @rule(size=st.sampled_from([2, SEQUENCES * ROWS]))
    def compress(self, size):
        rows = self.new_keys(SEQUENCES, ROWS)
        ends = np.cumsum(self.completed)
        wrong = [b for b in range(SEQUENCES) if self.pending[b] > ROWS]
        wrong += [b for b in range(SEQUENCES) if self.pending[b] and self.completed[b] and ends[b] > size]
        self.call(compress, rows, np.zeros(size, bool), raises=bool(wrong) or ends[-1] > size)
        self.fail(wrong)
        for b, tokens in enumerate(self.tokens[:SEQUENCES]):
            self.tokens[b] = tokens = list(tokens)
            for row, at in enumerate(range(len(tokens) - self.pending[b], len(tokens))):
                recent = rows[b, row].item()
                entry = tokens[at - 1][3] + 2 * recent if at % GROUP else 0
                tokens[at] = (*tokens[at][:3], recent, entry)

    def announce(self, lengths):
        self.completed = [
            (n + more) // GROUP - n // GROUP for n, more in zip(lengths, self.pending, strict=False)
        ]

    def can_keep(self, b, rows):
        first = len(self.tokens[b]) - self.pending[b]
        whole = (first + len(rows)) // GROUP * GROUP
        is_spared = all(row == place for place, row in enumerate(rows) if first + place < whole)
        self.seen["an entry stops a keep"] += not is_spared
        return is_spared

    @invariant()
    def check(self):
        super().check()
        found = jax.device_get(look_at_pools(self.cache))
        for b, tokens in enumerate(self.tokens[:SEQUENCES]):
            first = len(tokens) - self.pending[b]
            recent = [x[3] * (at >= first - RECENT) for at, x in enumerate(tokens)]
            entries = [x[4] for x in tokens[GROUP - 1 :: GROUP]]
            for name, want in (("recent", recent), ("entries", entries)):
                assert found[name][b].tolist() == want + [0] * (MAX_LEN - len(want)), (name, b)
            if b not in self.failed and self.pending[b] <= ROWS:
                seen = [entries[: (at + 1) // GROUP] or [0] for at in range(first, len(tokens))]
                np.testing.assert_allclose(found["mean"][b, : len(seen)], list(map(np.mean, seen)), rtol=1e-5)


def write_state(cache, layer, value):
    return cache.write_state("state", layer, value)


class WithState(Paged):
    """A sequence's state is kept beside its last token."""

    seen = collections.Counter()  # noqa: RUF012
    has_state = True

    def create(self):
        cache, tables = super().create()
        holders = SEQUENCES + PREFIXES
        states = page_model.Table(holders, holders, MAX_LEN + 1, name="states")
        return cache.with_state("state", (2,), "float32", layers=[0, 2]), [*tables, states]

    def rewindable(self, b):
        return 0

    def can_keep(self, b, rows):
        return len(rows) == self.pending[b]

    def announce(self, lengths):
        for tokens, before, count in zip(self.tokens, lengths, self.pending, strict=False):
            if before and count:
                tokens[-1] = (*tokens[-1][:3], *tokens[before - 1][3:])

    @rule(counts=COUNTS)
    def step(self, counts):
        super().step(counts)
        self.write_state(2)

    @rule(layer=mostly([0, 2], [1, 3]))
    def write_state(self, layer):
        values = self.new_keys(SEQUENCES).ravel()
        self.call(write_state, layer, np.stack([values, -values], 1), raises=layer not in (0, 2))
        for b in np.flatnonzero(self.pending):
            if layer in (0, 2):
                *older, last = self.tokens[b]
                self.tokens[b] = [*older, (*last[: 3 + layer // 2], values[b], *last[4 + layer // 2 :])]
            else:
                self.fail([b])

    @invariant()
    def check(self):
        super().check()
        for layer in (0, 2):
            want = [tokens[-1][3 + layer // 2] if tokens else 0 for tokens in self.tokens[:SEQUENCES]]
            assert self.cache.state("state", layer).tolist() == [[x, -x] for x in want]


# Random runs seldom come across all of this.
RARE = [
    ("step", [7, 7, 0, 0]),
    ("step", [0, 0, 7, 0]),  # It needs the stale pages of the two that are idle.
    ("free", 1),
    ("free_by_mask", 2),
    ("step", [7, 0, 0, 0]),
    ("step", [1, 0, 0, 0]),
    ("share", 0, 1, 0, 4),  # Further back than a window allows.
    ("fork", (0, 1)),
    ("rewind", [5, 5, 0, 0], 1),
    ("share", 0, 1, 0, 0),
    ("share", 0, 1, 1, 1),
    ("free_prefix", 1),
    ("free", 1),
    ("draft", [4, 0, 0, 0], [(0, 2, 3), (), (), ()]),
    ("step", [0, 0, 7, 0]),
    ("step", [0, 0, 1, 4]),
    ("restore", 0, 1, True),
    ("fork", (2, 1)),
    ("step", [0, 1, 1, 0]),
    ("extend", [2, 0, 0, 0], False),
    ("write", 3),
    ("restore", 0, 1, True),  # A snapshot of a failed sequence.
    ("share", 0, 1, 0, 0),
    ("free", 3, (3, 2)),
    ("free_by_mask", 0),
    ("extend", [5, 4, -1, 0], False),
    ("write_packed", 0),
    ("keep", [(1, 2, 4, 6), (), (), ()], 0),
    ("reorder", [3, 4, -1, 0]),
    ("fork", (0, 2), (3, 2)),
    ("share", 4, 0, 1, 0),
    ("free_prefix", 2),
    ("free_prefix", 0),
    ("free", 0, (1, 2)),
    ("free", 3),
    ("step", [7, 7, 4, 0]),
    ("fork", (2, 3)),
    ("step", [0, 0, 7, 0]),  # There is no room to copy the shared page.
    ("free", 0, (1, 2)),
    ("free", 3),
    ("step", [4, 0, 0, 0]),
    ("fork", (0, 1)),
    ("step", [0, 0, 7, 7]),
    ("step", [1, 0, 7, 0]),  # The copy takes the last page.
    ("free", 0, (1, 2)),
    ("free", 3),
    ("extend", [7, 7, 7, 7], True, [0, 1, 2, 1]),
    ("free", 0, (1, 2)),
    ("free", 3),
    ("step", [7, 7, 7, 7]),  # Only the first ones fit.
    ("free", 1, (2, 3)),
    ("restore", 0, 1, True),
    ("restore", 4, 1, True),
    ("rewind", [9, 0, 0, 0], 0),
    ("load_prefix", 0, 2, 0),
]
IN_ALL = {"a step goes on", "kept rows move", "a mark is passed on", ("restore", True)}
IN_ALL |= {("raises", x) for x in ("extend", "write", "keep", "fork", "reorder", "rewind", "free")}
IN_ALL |= {("raises", "take_snapshot"), ("raises", "restore")}
IN_PAGED = {*itertools.product(("copy", "growth"), (True, False)), ("restore", False)}
IN_PAGED |= {*IN_ALL, "a prefix is loaded", "out of full pages alone", "a priority decides"}
IN_PAGED |= {("raises", f"{x}_prefix") for x in ("save", "load", "free")}
IN_WINDOWED = {"out of window pages alone", "idle sequences give pages back"}
IN_WINDOWED |= {*IN_PAGED, "a window stops a rewind", "a prefix would have a gap"}
IN_COMPRESSED = {f"out of {name} pages alone" for name in ("entries", "recent")} | {"an entry stops a keep"}


@pytest.mark.parametrize(
    ("machine", "runs", "expected"),
    [
        (Contiguous, 8, IN_ALL),
        pytest.param(Paged, 8, IN_PAGED, marks=in_ci),
        pytest.param(Windowed, 25, IN_WINDOWED, marks=in_ci),
        pytest.param(Compressed, 40, IN_COMPRESSED, marks=in_the_rest),
        pytest.param(
            WithState, 20, {"a window stops a rewind", "a prefix would have a gap"}, marks=in_the_rest
        ),
    ],
    ids=["contiguous", "paged", "windowed", "compressed", "state"],
)
def test_a_cache_follows_the_model_even_out_of_pages(machine, runs, expected):
    state = machine()
    for name, *arguments in RARE:
        if hasattr(state, name):
            getattr(state, name)(*arguments)
            state.check()
    run_state_machine_as_test(machine, settings=settings(max_examples=runs, stateful_step_count=40))
    assert expected <= set(+machine.seen), machine.seen
