"""The pipeline of `cp.async`, with which each thread copies 16 bytes from an address of its own.

It gathers any rows, can put zeros in the place of one, and works on every card. A thread can wait only for
its own copies, in the order of their groups, so the warps must meet before any reads a tile.

A warpgroup that fetches for itself uses a `CopyRing`, and one that fetches for others runs `produce`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.stages import Handoff

Found = TypeVar("Found")
"""What a fetch needs from global memory, such as its rows' numbers."""


@dataclasses.dataclass(frozen=True)
class CopyRing:
    """Call `start`, then `advance` before each step reads its buffer, then `end`."""

    operands: Operands
    depth: int
    """The buffers that fetches go round. With one, no fetch overlaps a product."""
    meet: Callable[[], None]
    """Waits for every warp that reads the ring, and lets the tensor cores see what they wrote."""
    fetches: bool = True
    """False for a second warpgroup, which only reads."""

    @property
    def ahead(self) -> int:
        """How many steps before it is read a fetch starts."""
        return self.depth - 1

    def start(self, fetch: Callable[[int], None]) -> None:
        """Starts the first steps' fetches. What was started before this lands with the first."""
        for step in range(self.ahead):
            self._as_one_group(functools.partial(fetch, step))

    def advance(self, fetch_ahead: Callable[[], None]) -> None:
        """Waits for this step's fetch, and starts that of the step `ahead`, over the step before this one."""
        if not self.ahead:
            self.meet()
            self._as_one_group(fetch_ahead)
        if self.fetches:
            self.operands.threads.wait_for_own_fetches(but_groups=max(self.ahead - 1, 0))
        self.meet()
        if self.ahead:
            self._as_one_group(fetch_ahead)

    def end(self) -> None:
        """A block may not end while a copy is on its way to its shared memory."""
        if self.fetches:
            self.operands.threads.wait_for_own_fetches()

    def _as_one_group(self, fetch: Callable[[], None]) -> None:
        """Past the last step the group is empty, and keeps the count right."""
        if self.fetches:
            fetch()
            self.operands.threads.end_group_of_fetches()


def for_steps(
    num_steps: Array, look_up: Callable[[Array], Found], step: Callable[[Array, Found], None]
) -> None:
    """Calls `step(n, look_up(n))`. Each is looked up a step early, and so is the one after the last."""

    def body(n: Array, found: Found) -> Found:
        following = look_up(n + 1)
        step(n, found)
        return following

    lax.fori_loop(jnp.int32(0), num_steps, body, look_up(jnp.int32(0)))


def produce(
    operands: Operands,
    parts: Sequence[Handoff],
    num_steps: Array,
    look_up: Callable[[Array], Found],
    fetch: Callable[[Array, int, Found], None],
    finish: Callable[[Array, int], None] = lambda step, part: None,
    lag: int = 0,
    looks_ahead: bool = True,
) -> None:
    """Fills each part of each step's stage with `fetch`, and announces it `lag` steps later.

    `finish` may change what this thread has fetched, before the others see it. Looking a step ahead
    hides the latency of `look_up`, and takes registers for a second result.
    """

    def hand_over(step: Array, part: int) -> None:
        finish(step, part)
        operands.commit()
        parts[part].announce(step)

    def fill(step: Array, found: Found) -> None:
        for part, handoff in enumerate(parts):
            handoff.wait_until_free(step)
            fetch(step, part, found)
            operands.threads.end_group_of_fetches()
        for part in range(len(parts)):
            operands.threads.wait_for_own_fetches(but_groups=(lag + 1) * len(parts) - 1 - part)
            pl.when(step >= lag)(functools.partial(hand_over, step - lag, part))

    if looks_ahead:
        for_steps(num_steps, look_up, fill)
    else:
        pl.loop(0, num_steps)(lambda step: fill(step, look_up(step)))
    if lag:
        operands.threads.wait_for_own_fetches()

        @pl.loop(jnp.maximum(num_steps - lag, 0), num_steps)
        def _(step: Array) -> None:
            for part in range(len(parts)):
                hand_over(step, part)
