"""A model of a cache's page tables, in which a page is a Python object and a row is a dict of them."""

import collections
import copy
import itertools

_NEW_PAGE = itertools.count()


class Table:
    """The rows are the sequences and then the prefixes. Each holds its tokens from its `start`."""

    def __init__(self, rows, pages, page_size, window=None, name=None):
        self.rows, self.start = [{} for _ in range(rows)], [0] * rows
        self.pages, self.page_size, self.window = pages, page_size, window
        self.name = name or ("window" if window else "full")

    def holders(self):
        return collections.Counter(page for row in self.rows for page in row.values())

    def num_free(self):
        return self.pages - len(self.holders())

    def first_needed(self, length):
        return max(length - self.window + 1, 0) if self.window else 0

    def rewindable(self, b, length):
        """Going back must leave the next query's whole window."""
        return max(n for n in range(length + 1) if self.first_needed(length - n) >= self.start[b])

    def cut(self, b, length):
        self.rows[b] = {entry: x for entry, x in self.rows[b].items() if entry * self.page_size < length}
        self.start[b] *= length > 0

    def slide(self, b, length):
        first = self.first_needed(length) // self.page_size
        self.rows[b] = {entry: x for entry, x in self.rows[b].items() if entry >= first}
        self.start[b] = max(self.start[b], first * self.page_size)

    def must_copy(self, b, length):
        return length % self.page_size > 0 and self.holders()[self.rows[b][length // self.page_size]] > 1

    def needed(self, b, length, count):
        """The entries of a row that must get a page of their own for `count` more tokens."""
        first = -(-length // self.page_size) - self.must_copy(b, length)
        return range(first, -(-(length + count) // self.page_size))

    def grow(self, b, length, count):
        self.rows[b] = self.rows[b] | {entry: next(_NEW_PAGE) for entry in self.needed(b, length, count)}

    def renew(self, b, length, rewindable):
        self.start[b] = self.first_needed(length - min(rewindable, 1))
        entries = range(self.start[b] // self.page_size, -(-length // self.page_size))
        self.rows[b] = {entry: next(_NEW_PAGE) for entry in entries}

    def take(self, sources):
        """`sources` maps each row that is replaced to the one that it copies."""
        self.rows, self.start = (
            [x[sources.get(b, b)] for b in range(len(x))] for x in (self.rows, self.start)
        )

    def assert_is(self, table):
        """The real `table` has the same entries, and two of them hold one page exactly if they do here."""
        real = [{entry: page for entry, page in enumerate(row) if page >= 0} for row in table]
        assert [set(row) for row in real] == [set(row) for row in self.rows], (real, self.rows)
        pairs = {(x[entry], y[entry]) for x, y in zip(real, self.rows, strict=True) for entry in x}
        assert len(pairs) == len({x for x, _ in pairs}) == len({y for _, y in pairs}), (real, self.rows)


def changed(tables, change):
    """Copies of the tables, after `change` of each."""
    tables = copy.deepcopy(tables)
    for table in tables:
        change(table)
    return tables


def short_of_pages(tables):
    return [x.name for x in tables if x.num_free() < 0]


def extend(tables, lengths, counts, fits, seen, priority):
    """Changes the tables as a step does, and says who is admitted. `seen` counts what it comes across."""
    order = sorted(range(len(counts)), key=lambda b: -priority[b])
    active = [b for b in order if counts[b] and fits[b]]
    idle = [b for b, count in enumerate(counts) if not count]

    def slid(tables, rows):
        return changed(tables, lambda x: [x.slide(b, lengths[b]) for b in rows])

    def grown(tables, b):
        return changed(tables, lambda x: x.grow(b, lengths[b], counts[b]))

    needs = [{b: len(x.needed(b, lengths[b], counts[b])) for b in active} for x in tables]
    all_fit = all(sum(n.values()) <= x.num_free() for n, x in zip(needs, slid(tables, active), strict=True))
    queue = [b for b in active if not all_fit and any(n[b] for n in needs)]

    def rehearse(givers):
        """Who is admitted if these give their stale pages back first, and what that comes across."""
        admitted, found = list(fits), []
        trial = slid(tables, [*givers, *(b for b in active if b not in queue)])
        for b in queue:
            after = grown(slid(trial, [b]), b)
            short = short_of_pages(after)
            admitted[b] = not short
            found.append(("copy" if trial[0].must_copy(b, lengths[b]) else "growth", admitted[b]))
            found += [f"out of {name} pages alone" for name in short if len(short) == 1]
            trial = trial if short else after
        return admitted, found

    admitted, found = rehearse(idle)
    needs_the_idle = admitted != rehearse([])[0]
    seen.update(found)
    seen["idle sequences give pages back"] += needs_the_idle
    seen["a priority decides"] += any(admitted[b] and not admitted[c] and c < b for b in queue for c in queue)
    for table in tables:
        for b in [b for b in active if admitted[b]] + idle * needs_the_idle:
            table.slide(b, lengths[b])
        for b in sorted(active):
            if admitted[b]:
                table.grow(b, lengths[b], counts[b])
    return admitted
