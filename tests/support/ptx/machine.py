"""Executes a compiled kernel's PTX on the CPU. That finds what goes wrong below the interpreter's sight.

The machine is as unkind as the rules allow. Each warp runs alone until it has to wait. An asynchronous copy
spoils its destination at once, and moves its data only when it is waited for. `races` then checks what any
other order could have done. Approximate instructions are exact.
"""

import collections
import functools
import re

import numpy as np

from tests.support.ptx.barriers import NamedBarrier
from tests.support.ptx.memory import BUFFER_SHIFT, Buffer, shared_noise
from tests.support.ptx.races import SharedHistory
from tests.support.ptx.warp import Warp

IGNORED = ("fence.mbarrier_init", "prefetch", "setmaxnreg", "wgmma.fence")
WHOLE_WARP = {"bar", "barrier", "ret", "shfl", "ldmatrix", "stmatrix", "mma", "wgmma"}


@functools.lru_cache(16)
def parse(ptx):
    """`(guard, name, options, operands)` for each instruction, and the instruction that each label is at."""
    body = ptx[ptx.index(".reg") :]
    # Here a wait returns only when it is over, so the loop around it goes.
    body = re.sub(r"//.*|\.(loc|reg|shared|pragma)\s[^;\n]*;?|.*(LAB_WAIT|DONE).*", "", body)
    program, labels, mentions = [], {}, collections.Counter(re.findall(r"%\w+", body))
    for statement in body.split(";"):
        labels |= dict.fromkeys(re.findall(r"(\$L\w+):", statement), len(program))
        found = re.fullmatch(
            r"[\s{}]*(?:@(!?\S+)\s+)?([a-z]\S*)\s*(.*)", re.sub(r"\$L\w+:", "", statement), re.S
        )
        if found and not found[2].startswith(IGNORED):
            (name, *options), operands = (
                found[2].split("."),
                re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", found[3]),
            )
            operands = [re.findall(r"[^{},\s]+", x) if x[0] == "{" else x for x in operands]
            # Before jax 0.12 a store first loads what it replaces, and nothing reads that.
            if name == "ldmatrix" and all(mentions[register] == 1 for register in operands[0]):
                continue
            program.append((found[1], name, options, operands))
    return program, labels


class Block:
    """A block, or all the blocks of a cluster, whose warps and shared memory are then numbered as one."""

    def __init__(self, index, buffers, tensor_maps, threads, cluster):
        self.index, self.buffers, self.tensor_maps, self.threads = index, buffers, tensor_maps, threads
        self.shared = shared_noise(cluster).copy()
        self.history = SharedHistory(len(self.shared), cluster * threads // 32)
        self.mbarriers, self.named_barriers = {}, {}
        self.acquired = []
        """For each fence: its warp, its time, and what it brought from other blocks."""
        self.cluster_arrivals = 0

    def named_barrier(self, rank, number, threads=None):
        """The use of this barrier that is still open."""
        if (rank, number) not in self.named_barriers or not self.named_barriers[rank, number].missing:
            self.named_barriers[rank, number] = NamedBarrier(threads or self.threads)
        return self.named_barriers[rank, number]


def run(warp, program, labels):
    """Yields each condition that the warp must wait for. Lanes that diverge go on from the lowest address."""
    at, active, parked = 0, np.ones(32, bool), {}
    while True:
        if parked:
            parked[at] = parked.get(at, False) | active
            at = min(where for where, lanes in parked.items() if lanes.any())
            active = parked.pop(at)
            parked = {where: lanes for where, lanes in parked.items() if lanes.any()}
        (guard, name, options, operands), at = program[at], at + 1
        on = active if guard is None else active & (warp.get(guard.lstrip("!"), "pred") ^ (guard[0] == "!"))
        if not warp.switch_on(on):
            continue
        assert warp.all_on or name not in WHOLE_WARP, f"the warp has diverged at {name}"
        if name == "bra":
            target = labels[operands[0]]
            parked[target], active = parked.get(target, False) | warp.on, active & ~warp.on
        elif name == "ret":
            return warp.check_at_the_end()
        elif condition := warp.perform(name, options, operands):
            yield condition


def in_order(blocks):
    """The order in which blocks run. A test may replace it."""
    return range(blocks)


def execute(ptx, inputs, results, tensor_maps, blocks):
    """Runs `blocks` blocks, or clusters. `inputs` and `results` are arrays, by their parameters' names."""
    threads = int(re.search(r"\.maxntid (\d+)", ptx)[1])
    cluster = int((re.findall(r"\.reqnctapercluster (\d+)", ptx) or [1])[0])
    constants = dict.fromkeys(re.findall(r"(\w+_param_\d+)\[", ptx), 0)
    constants |= {name: (i + 1) << BUFFER_SHIFT for i, name in enumerate(inputs | results)}
    buffers = [Buffer.of(x, is_result=name in results) for name, x in (inputs | results).items()]
    for index in in_order(blocks):
        block = Block(index, buffers, tensor_maps, threads, cluster)
        warps = (Warp(block, constants, i, cluster) for i in range(cluster * threads // 32))
        waiting = {run(warp, *parse(ptx)): lambda: True for warp in warps}
        while waiting:
            ready = next((warp for warp, condition in waiting.items() if condition()), None)
            assert ready, "deadlock"
            with np.errstate(all="ignore"):
                waiting[ready] = next(ready, None)
            waiting = {warp: condition for warp, condition in waiting.items() if condition}
        for barrier in block.mbarriers.values():
            barrier.check_at_the_end()
