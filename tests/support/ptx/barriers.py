"""A block's barriers. Each passes on the clocks of the warps that arrive to those that wait."""

import numpy as np

from tests.support.ptx.races import SEEN, new_clock


class NamedBarrier:
    """One use of `bar.sync`, or of `bar.red`, which also counts votes."""

    def __init__(self, threads):
        self.missing, self.clock, self.votes = threads, new_clock(), 0

    def arrive(self, observer):
        """Returns what to wait for."""
        self.missing -= 32
        observer.release(self.clock)

        def has_passed():
            if not self.missing:
                observer.acquire(self.clock)
            return not self.missing

        return has_passed


class MBarrier:
    """The copies that count on it land only when a thread waits for them.

    A wait names only the parity of a phase. So each phase must be known to be over before anything arrives
    for the next, and its waiters must be known to have seen it before the next one ends.
    """

    def __init__(self, arrivals, agent):
        self.arrivals, self.agent = arrivals, agent
        self.phase = self.arrived = self.awaited_bytes = 0
        self.copies = []
        self.arriving, self.completed = new_clock(), new_clock()
        self.waits = {}
        """The time at which each warp saw the last phase end."""

    def arrive(self, observer, count, awaited_bytes=0):
        assert observer.clock[SEEN, self.agent] == self.phase, (
            "race: an arrival may count for the phase before"
        )
        self.arrived, self.awaited_bytes = self.arrived + count, self.awaited_bytes + awaited_bytes
        assert self.arrived <= self.arrivals, "too many arrivals in one phase"
        observer.release(self.arriving)
        self._end_phase_if_complete()

    def _end_phase_if_complete(self):
        if self.arrived < self.arrivals or self.awaited_bytes:
            return
        self._check_it_was_awaited()
        is_seen = all(time <= self.arriving[SEEN, warp] for warp, time in self.waits.items())
        assert is_seen, "race: a barrier may pass two phases before a warp has seen the first"
        self.phase, self.arrived, self.waits = self.phase + 1, 0, {}
        self.arriving[SEEN, self.agent] = self.phase
        self.completed = np.copy(self.arriving)

    def has_passed(self, observer, parity):
        while self.phase % 2 == parity and self.copies:
            self.awaited_bytes -= self.copies.pop(0)()
            self._end_phase_if_complete()
        if self.phase % 2 == parity:
            return False
        observer.acquire(self.completed)
        self.waits[observer.index] = observer.now
        return True

    def _check_it_was_awaited(self):
        assert self.waits or not self.phase, "nobody waited for a phase of a barrier"

    def check_at_the_end(self):
        """Pallas asks that a kernel leave no phase open or unseen."""
        assert not self.copies, "nobody waited for a TMA"
        assert not self.arrived, "a phase of a barrier lacks arrivals"
        self._check_it_was_awaited()
