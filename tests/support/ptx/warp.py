"""The instructions that reach memory: loads, stores, asynchronous copies, mbarriers, mma and wgmma."""

import functools
import re

import numpy as np

from tests.support.ptx import tensor_cores
from tests.support.ptx.arithmetic import LANE, TYPES, Arithmetic, as_list
from tests.support.ptx.barriers import MBarrier, NamedBarrier
from tests.support.ptx.memory import SHARED_BASE, WINDOW, Memory, in_block, swizzle
from tests.support.ptx.races import Observer, cells_of


class Groups:
    """A warp's asynchronous operations of one kind. A wait counts only the groups that were committed."""

    def __init__(self):
        self.open, self.committed, self.commits = [], [], 0

    def commit(self):
        self.committed.append(self.open)
        self.open, self.commits = [], self.commits + 1

    def wait(self, but_groups):
        """Returns the operations that end."""
        count = max(len(self.committed) - but_groups, 0)
        ended, self.committed = self.committed[:count], self.committed[count:]
        return [operation for group in ended for operation in group]

    @property
    def pending(self):
        return [operation for group in (*self.committed, self.open) for operation in group]


@functools.cache
def operand_addresses(descriptor, rows, transposed, rank):
    """Of each 16 bytes of wgmma's operand: row by row, or if it is transposed, column by column."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = 256 >> (descriptor >> 62)
    if transposed:
        k, row = np.ix_(range(16), rows[::8])
        address = start + 2 * row // span * leading + 2 * row % span + k // 8 * stride + k % 8 * span
    else:
        row, byte = np.ix_(rows, [0, 16])
        address = start + row // 8 * stride + row % 8 * span + byte
    addresses = in_block(swizzle(address, span).ravel(), rank)
    return addresses, cells_of(addresses, 16)


class Warp(Arithmetic):
    def __init__(self, block, constants, index, cluster):
        self.rank, own = divmod(index, block.threads // 32)
        place = {"%ctaid.x": block.index * cluster + self.rank, "%cluster_ctaid.x": self.rank}
        place |= {"__dynamic_shmem__0": SHARED_BASE + self.rank * WINDOW}
        super().__init__(constants | place | {"%tid.x": own * 32 + LANE, "%laneid": LANE})
        self.block, self.index, self.observer = block, index, Observer(block.history, index)
        self.memory = Memory(block, self.observer)
        self.fetches = Groups()
        """Of `cp.async`: the function that ends each."""
        self.sends = Groups()
        """Of bulk copies from shared memory: the cells that each reads, and the function that ends it."""
        self.products = Groups()
        """Of wgmma: the cells that each reads."""

    def check_at_the_end(self):
        for groups in (self.fetches, self.sends, self.products):
            assert not groups.pending, "a copy or a product is still on its way at the end"

    @property
    def lanes(self):
        return LANE[self.on, None]

    def address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        if re.fullmatch(r"%r\d+", base):
            return (self.get(base, "s32") + np.int32(offset or 0)).astype(np.int64)[self.on]
        return self.get(base, "s64")[self.on] + int(offset or 0)

    def vectors(self, names, kind):
        """The values of these registers, side by side, in the lanes that are on."""
        return np.stack([self.get(name, kind) for name in as_list(names)], 1)[self.on]

    def do_ld(self, options, to, where):
        if options[0].startswith("param"):
            return self.set(to, self.get(where.strip("[]"), "u64"))
        names, dtype = as_list(to), TYPES[options[-1]]
        values = np.zeros((32, len(names)), dtype)
        if "nc" in options:
            self.memory.check_is_constant(self.address(where), values[0].nbytes)
        values[self.on] = self.memory.read(self.address(where), values[0].nbytes, self.lanes).view(dtype)
        for name, value in zip(names, values.T, strict=True):
            self.set(name, value)

    def do_st(self, options, where, names):
        self.memory.write(self.address(where), self.vectors(names, options[-1]).view(np.uint8), self.lanes)

    def do_red(self, options, where, names):
        assert options[1] == "add"
        values = self.vectors(names, options[-1])
        self.memory.add(self.address(where), values, values[0].nbytes)

    def do_atom(self, options, to, where, amount):
        assert options[:4] == ["relaxed", "gpu", "global", "add"] and self.on.sum() == 1
        before = self.memory.count(self.address(where), self.vectors(amount, options[-1]))
        self.set(to, np.full(32, before.item(), before.dtype))

    def do_ldmatrix(self, options, names, where):
        rows = self.memory.read(self.address(where)[: 8 * len(names)], 16)
        for name, matrix in zip(names, rows.view(np.uint16).reshape(-1, 8, 8), strict=True):
            self.set(name, (matrix.T if "trans" in options else matrix).ravel().view(np.uint32))

    def do_stmatrix(self, options, where, names):
        matrices = np.stack([self.get(name, "b32") for name in names]).view(np.uint16).reshape(-1, 8, 8)
        rows = (matrices.swapaxes(1, 2) if "trans" in options else matrices).reshape(-1, 8).view(np.uint8)
        self.memory.write(self.address(where)[: len(rows)], rows)

    def do_bar(self, options, *operands):
        if options[0] == "warp":
            return NamedBarrier(32).arrive(self.observer)
        if options[0] == "red":
            return self.count_at_barrier(options, *operands)
        if options[0] == "cluster":
            return self.meet_cluster(options)
        assert options[-1] in ("sync", "aligned")
        return self.named_barrier(*operands).arrive(self.observer)

    do_barrier = do_bar

    def named_barrier(self, *operands):
        return self.block.named_barrier(self.rank, *(int(self.get(x, "s32")[0]) for x in operands))

    def meet_cluster(self, options):
        """Mosaic does so once, when the mbarriers are made. It is relaxed, and so passes on no clock."""
        block = self.block
        if options[1:3] == ["arrive", "relaxed"]:
            block.cluster_arrivals += 1
            return None
        assert options[1] == "wait" and block.cluster_arrivals <= block.history.warps
        return lambda: block.cluster_arrivals == block.history.warps

    def do_mapa(self, options, to, address, rank):
        self.set(to, in_block(self.get(address, "u32"), self.get(rank, "u32")))

    def count_at_barrier(self, options, to, number, threads, holds):
        assert options[1] == "popc"
        barrier = self.named_barrier(number, threads)
        barrier.votes += self.get(holds, "pred").sum()
        has_passed = barrier.arrive(self.observer)

        def has_counted():
            self.set(to, np.full(32, barrier.votes, np.uint32))
            return has_passed()

        return has_counted

    def do_fence(self, options):
        if options == ["acq_rel", "gpu"]:
            return self.memory.warp.fence()
        assert options[:2] == ["proxy", "async"]
        self.observer.fence()

    def do_mbarrier(self, options, *operands):
        barriers, addresses = self.block.mbarriers, self.address(operands[options[0] != "init"])
        address = addresses[0]
        amounts = self.get(operands[-1] if operands[-1][0] != "[" else "1", "s32")[self.on]
        if options[0] == "init":
            barriers[address] = MBarrier(amounts[0], agent=self.block.history.warps + len(barriers))
        elif options[0] == "arrive":
            for address in np.unique(addresses):  # In a cluster, lanes arrive in different blocks.
                own = amounts[addresses == address]
                counts = (len(own), own.sum()) if "expect_tx" in options else (own.sum(),)
                barriers[address].arrive(self.observer, *counts)
        else:
            assert options[0] in ("try_wait", "test_wait") and options[1] == "parity"
            self.set(operands[0], self.on)
            return functools.partial(
                barriers[address].has_passed, self.observer, self.get(operands[2], "s32")[0]
            )

    def do_cp(self, options, *operands):
        if options == ["async", "commit_group"]:
            self.fetches.commit()
        elif options == ["async", "wait_group"]:
            for finish in self.fetches.wait(int(operands[0])):
                finish()
        elif options == ["async", "wait_all"]:
            self.fetches.commit()
            self.do_cp(["async", "wait_group"], "0")
        elif options == ["async", "bulk", "commit_group"]:
            self.sends.commit()
        elif options[:3] == ["async", "bulk", "wait_group"]:
            self.end_sends(int(operands[0]))
        elif "tensor" in options:
            self.fetch_box(*operands)
        elif "reduce" in options:
            self.add_in_bulk(*map(self.address, operands[:2]), int(operands[2]), TYPES[options[-1]])
        else:
            size = int(operands[2])
            assert options[0] == "async" and size in {"cg": (16,), "ca": (4, 8, 16)}[options[1]]
            self.fetch(*map(self.address, operands[:2]), self.get(operands[3], "u32")[self.on, None], size)

    def start_copy(self, to, source, wanted=16, size=16):
        """Spoils the destination. The result finishes the copy, and returns its bytes."""
        self.memory.poke(to, np.full((len(to), size), 0xFF, np.uint8))

        def finish():
            found = self.memory.read(source, size)
            self.memory.poke(to, np.where(np.arange(size) < wanted, found, np.uint8(0)))
            return size * len(to)

        return finish

    def fetch(self, to, source, wanted, size):
        cells, finish_copy = cells_of(to, size), self.start_copy(to, source, wanted, size)
        self.observer.start_fetch(cells, self.lanes)

        def finish():
            finish_copy()
            self.observer.end_fetch(cells)

        self.fetches.open.append(finish)

    def fetch_box(self, to, tensor, barrier, multicast=None):
        assert self.on.sum() == 1
        descriptor, *corner = (
            int(self.get(x, "s32")[self.on][0]) for x in re.findall(r"[^][{},\s]+", tensor)
        )
        source, to = self.block.tensor_maps[descriptor // 128].pair(corner[::-1], self.address(to)[0])
        mask = 1 << self.rank if multicast is None else int(self.get(multicast, "u16")[self.on][0])
        for rank in (x for x in range(16) if mask >> x & 1):
            counter = self.block.mbarriers[in_block(self.address(barrier)[0], rank)]
            counter.copies.append(self.start_copy(in_block(to, rank), source))
            self.observer.start_tma(cells_of(in_block(to, rank), 16), counter)

    def add_in_bulk(self, to, source, size, dtype):
        def finish():
            self.memory.add(to, self.memory.peek(source, size, 16).view(dtype), 16)

        self.observer.start_send(cells := cells_of(source, size))
        self.sends.open.append((cells, finish))

    def end_sends(self, but_groups):
        ended = self.sends.wait(but_groups)
        for _, finish in ended:
            finish()
        self.observer.end_sends(*([cells for cells, _ in x] for x in (ended, self.sends.pending)))

    def read_operand(self, descriptor, rows, dtype, transposed):
        """These `rows` of a matrix in shared memory whose other axis is 32 bytes of the contraction."""
        descriptor = int(self.get(descriptor, "u64")[0])
        addresses, cells = operand_addresses(descriptor, rows, transposed == "1", self.rank)
        values = self.memory.peek(addresses, 16).view(dtype).astype("f4")
        self.observer.start_product(cells)
        self.products.open.append(cells)
        return values.reshape(16, -1).T if transposed == "1" else values.reshape(len(rows), -1)

    def left_operand(self, names, dtype):
        """A 16 x 16 matrix in registers. They hold 8 x 8 pieces, down and then across."""
        pieces = np.array([self.get(x, "b32") for x in names]).view(dtype).reshape(2, 2, 8, 8)
        return pieces.transpose(1, 2, 0, 3).reshape(16, 16).astype("f4")

    def accumulate(self, results, a, b, onto):
        """Adds a product of 16 rows. A thread holds two neighbours in two rows of each 8 columns."""
        parts = np.array([self.get(name, "f32") for name in onto]).reshape(-1, 2, 2, 8, 4)
        total = tensor_cores.multiply_add(a, b, parts.transpose(1, 3, 0, 4, 2).reshape(16, -1))
        parts = total.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
        self.registers.update(zip(results, parts.view(np.uint32), strict=True))

    def do_mma(self, options, results, a, b, onto):
        assert options[2:6] == ["m16n8k16", "row", "col", "f32"]
        dtype = TYPES[options[6]]
        # Each register holds 8 rows of `b`, and four neighbouring threads hold one column of them.
        right = np.array([self.get(x, "b32") for x in b]).view(dtype).reshape(2, 8, 8).swapaxes(1, 2)
        self.accumulate(results, self.left_operand(a, dtype), right.reshape(16, 8).astype("f4"), onto)

    def do_wgmma(self, options, *operands):
        if options[0] == "commit_group":
            self.products.commit()
        elif options[0] == "wait_group":
            self.observer.end_products(self.products.wait(int(operands[0])), self.products.pending)
            first = self.products.commits - len(self.products.committed)
            self.awaited = {name: group for name, group in self.awaited.items() if group >= first}
        else:
            self.start_product(options, *operands)

    def start_product(self, options, total, a, b, accumulate, a_sign, b_sign, *transposed):
        assert options[-3] == "f32" and self.get(accumulate, "pred").all() and a_sign == b_sign
        (a_type, b_type), transposed = (TYPES[x] for x in options[-2:]), transposed or ["0"]
        if isinstance(a, list):
            a = self.left_operand(a, a_type)
        else:
            first = self.index % 4 * 16  # PTX does not promise that a warp reads only its own rows.
            a = self.read_operand(a, range(64), a_type, transposed[0])[first : first + 16]
        b = self.read_operand(b, range(2 * len(total)), b_type, transposed[-1])
        awaited, self.awaited = self.awaited, {}  # A wgmma may add to the result of one that still runs.
        self.accumulate(total, a, b.T, total)
        self.awaited = awaited | dict.fromkeys(total, self.products.commits)
