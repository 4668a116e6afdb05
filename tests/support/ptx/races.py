"""Finds accesses that nothing orders, in whatever order the machine happened to run them.

Shared memory is tracked with vector clocks. Each warp counts its own time, and a `Clock` says how far it has
heard of every other agent's. An agent is a warp, or an mbarrier, whose time is its phase: what a TMA writes
belongs to the phase that counts its bytes.

TMA, wgmma and bulk copies reach shared memory through the async proxy. A barrier alone does not order them
after ordinary loads and stores; a `fence.proxy.async` must lie between. So a clock has a second row, of the
accesses that are known to be fenced.
"""

import numpy as np

SEEN, FENCED = 0, 1
AGENTS = 96
IN_FLIGHT = np.iinfo(np.int32).max  # The time of an asynchronous access until it is waited for.
CELL = 2  # The bytes that are tracked as one.
ANY_LANE = -1


def new_clock():
    return np.zeros((2, AGENTS), np.int32)


def cells_of(addresses, size):
    return (addresses // CELL)[:, None] + np.arange(max(size // CELL, 1))


class SharedHistory:
    """Each cell's last write, and each warp's last access of the kinds that several may make at once."""

    def __init__(self, size, warps):
        cells = size // CELL
        self.warps = warps
        self.writer, self.lane = np.zeros(cells, np.int8), np.zeros(cells, np.int8)
        self.written = np.zeros(cells, np.int32)
        self.read, self.multiplied = (np.zeros((cells, warps), np.int32) for _ in range(2))
        self.sent = None
        """Reads by bulk copies, which only the lane that started one waits for. Most kernels have none."""
        self.merged = None
        """Atomics, and stores of the value that another warp stores too. These are rare too."""


class Observer:
    """One warp's knowledge, and the checks on its accesses to shared memory."""

    def __init__(self, history, index):
        self.history, self.index = history, index
        self.now, self.clock = 1, new_clock()
        """The warp's own entry in its clock is how far its lanes have heard of each other."""

    def release(self, clock):
        """Tells whoever acquires `clock` of all that this warp has done and heard of."""
        np.maximum(clock, self.clock, out=clock)
        clock[SEEN, self.index] = self.now
        self.now += 1

    def acquire(self, clock):
        np.maximum(self.clock, clock, out=self.clock)

    def fence(self):
        np.maximum(self.clock[FENCED], self.clock[SEEN], out=self.clock[FENCED])
        self.clock[FENCED, self.index] = self.now
        self.now += 1

    def _seen(self):
        seen = self.clock[SEEN].copy()
        seen[self.index] = self.now
        return seen

    def _follows_writes(self, cells, seen):
        return (self.history.written[cells] <= seen[self.history.writer[cells]]).all()

    def _follows(self, accesses, cells, seen):
        return accesses is None or (accesses[cells] <= seen[: self.history.warps]).all()

    def _check_against_writes(self, access, cells, seen):
        assert self._follows_writes(cells, seen), f"race: {access} of what may not be written yet"
        assert self._follows(self.history.merged, cells, seen), f"race: {access} beside another warp's atomic"

    def _check_against_reads(self, access, cells, seen):
        history = self.history
        for reads, known in (
            (history.read, seen),
            (history.multiplied, seen),
            (history.sent, self.clock[SEEN]),
        ):
            assert self._follows(reads, cells, known), f"race: {access} over what may not be read yet"

    def _check_writes_are_fenced(self, access, cells):
        fenced = self.clock[FENCED].copy()
        fenced[self.history.warps :] = IN_FLIGHT  # A TMA wrote in the async proxy itself.
        is_fenced = self._follows_writes(cells, fenced) and self._follows(self.history.merged, cells, fenced)
        assert is_fenced, f"no proxy fence between an ordinary write and {access}"

    def load(self, cells, lanes=ANY_LANE):
        history = self.history
        if not self._follows_writes(cells, self.clock[SEEN]) or history.merged is not None:
            self._check_against_writes("a load", cells, self._seen())
            unheard = history.written[cells] > self.clock[SEEN, history.writer[cells]]
            is_own = (history.lane[cells] == lanes) & (lanes != ANY_LANE)
            assert not (unheard & ~is_own).any(), "race: a load of what another lane may not have written yet"
        history.read[cells, self.index] = self.now

    def store(self, cells, lanes=ANY_LANE, changes=True):
        """Threads that hold copies of a value may all store it. Only the first `changes` the memory."""
        seen = self._seen()
        if not changes and not self._follows_writes(cells, seen):
            assert (self.history.written[cells] != IN_FLIGHT).all(), "race: a store beside a copy"
            self._merge(cells)
            return
        self._check_against_writes("a store", cells, seen)
        self._check_against_reads("a store", cells, seen)
        self._note_write(cells, self.index, self.now, lanes)

    def atomic(self, cells):
        seen = self._seen()
        assert self._follows_writes(cells, seen), "race: an atomic on what may not be written yet"
        self._check_against_reads("an atomic", cells, seen)
        self._merge(cells)

    def _merge(self, cells):
        if self.history.merged is None:
            self.history.merged = np.zeros_like(self.history.read)
        self.history.merged[cells, self.index] = self.now

    def _note_write(self, cells, agent, time, lanes):
        self.history.writer[cells], self.history.written[cells], self.history.lane[cells] = agent, time, lanes

    def start_fetch(self, cells, lanes):
        """`cp.async` is an ordinary store that ends at `end_fetch`."""
        self.store(cells, lanes)
        self.history.written[cells] = IN_FLIGHT

    def end_fetch(self, cells):
        self.history.written[cells] = self.now

    def start_tma(self, cells, barrier):
        seen = self._seen()
        assert seen[barrier.agent] == barrier.phase, "race: a TMA may count for the phase before"
        self._check_against_writes("a TMA", cells, seen)
        self._check_against_reads("a TMA", cells, seen)
        self._check_writes_are_fenced("a TMA", cells)
        is_fenced = self._follows(self.history.read, cells, self.clock[FENCED])
        assert is_fenced, "no proxy fence between an ordinary read and a TMA"
        self._note_write(cells, barrier.agent, barrier.phase + 1, ANY_LANE)

    def start_product(self, cells):
        self._start_async_read("a wgmma", self.history.multiplied, cells)

    def end_products(self, ended, going_on):
        """Each is a list of the operands' cells."""
        self._end_async_reads(self.history.multiplied, ended, going_on)

    def start_send(self, cells):
        if self.history.sent is None:
            self.history.sent = np.zeros_like(self.history.read)
        self._start_async_read("a bulk copy", self.history.sent, cells)

    def end_sends(self, ended, going_on):
        self._end_async_reads(self.history.sent, ended, going_on)

    def _start_async_read(self, access, reads, cells):
        self._check_against_writes(f"{access}'s read", cells, self._seen())
        self._check_writes_are_fenced(access, cells)
        reads[cells, self.index] = IN_FLIGHT

    def _end_async_reads(self, reads, ended, going_on):
        for time, operations in ((self.now, ended), (IN_FLIGHT, going_on)):
            for cells in operations:
                reads[cells, self.index] = time


class GlobalObserver:
    """What a warp knows of other blocks' stores to global memory.

    A fence, and then an atomic, leave with a counter all that the warp has heard of. An atomic on that
    counter, and then a fence, bring it to another block, whose barriers pass it on.
    """

    def __init__(self, block, observer):
        self.block, self.observer = block, observer
        self.number = 1 + block.index * observer.history.warps + observer.index
        """This warp's among all of the grid's."""
        self.released, self.found = {}, {}

    def heard(self):
        """How far all of this warp's lanes have heard of each block's warps."""
        seen = self.observer.clock[SEEN]
        known = {self.block.index: seen.copy()}
        for warp, time, found in self.block.acquired:
            if time <= seen[warp]:
                known = _joined(known, found)
        return known

    def fence(self):
        self.released = self.heard()
        self.block.acquired.append((self.observer.index, self.observer.now, self.found))

    def pass_through(self, left):
        """Takes what earlier atomics have `left` with a counter, and returns what is left after this one."""
        self.found = _joined(self.found, left)
        return _joined(left, self.released)

    def follows(self, writers, times):
        """Whether the warp has heard of all these stores, each by a warp of the grid at a time of its own."""
        known = self.heard()
        places = (divmod(writer - 1, self.observer.history.warps) for writer in writers)
        return all(b in known and t <= known[b][warp] for (b, warp), t in zip(places, times, strict=True))


def _joined(a, b):
    return {block: np.maximum(a.get(block, 0), b.get(block, 0)) for block in a | b}


class GlobalHistory:
    """Which warp of the grid has touched each byte of a result. Only a load may follow another's store."""

    SEVERAL = -1

    def __init__(self, size):
        self.writer, self.written, self.reader = (np.zeros(size, np.int32) for _ in range(3))
        self.left = {}
        """What atomics have left with each counter, by its first byte."""

    def load(self, where, warp):
        foreign = where[~self._is_none_but(self.writer[where], warp.number)]
        if foreign.size:
            stores = np.unique([self.writer[foreign], self.written[foreign]], axis=1)
            assert warp.follows(*stores), "race: a load of what another warp writes"
        is_alone = self._is_none_but(self.reader[where], warp.number)
        self.reader[where] = np.where(is_alone, warp.number, self.SEVERAL)

    def store(self, where, warp, changes):
        is_own = self._is_none_but(self.writer[where], warp.number)
        is_own &= self._is_none_but(self.reader[where], warp.number)
        assert (is_own | ~changes).all(), "race: a store over what another warp reads or writes"
        self.writer[where] = np.where(is_own, warp.number, self.SEVERAL)
        self.written[where] = warp.observer.now

    def atomic(self, where):
        is_plain = (self.writer[where] > 0) | (self.reader[where] != 0)
        assert not is_plain.any(), "race: an atomic on what a warp loads or stores"
        self.writer[where] = self.SEVERAL

    def pass_through(self, counter, warp):
        self.left[counter] = warp.pass_through(self.left.get(counter, {}))

    @staticmethod
    def _is_none_but(warps, warp):
        return (warps == 0) | (warps == warp)
