"""Prints, for each GPU kernel at its benchmark's sizes, its work beside the least, and the compiler's report.

Issued bytes are those that blocks ask L1 or L2 for. A kernel that streams is executed on a small input, and
its accesses are counted. The others' work is counted from their tile sizes, for the default settings. Their
gap is an estimate: the time that the issued work would take at the rates below, over the least's.
"""

from typing import NamedTuple

import numpy as np

import jaxops
from jaxops._cli.cases import cache, losses, sparse
from jaxops._cli.cases.call import with_gradient
from jaxops._cli.cases.indexer import backward, forward
from jaxops._cli.cases.inputs import K
from tests.compile.cases import GROUPS, cases_of, for_compiler
from tests.compile.gpu_compiler import GPUS, compile_on
from tests.support.oracle import BF16, normal
from tests.support.ptx.traffic import issued_bytes

FLOPS, HBM, L2 = 990e12, 3.35e12, 5.5e12  # The first two are NVIDIA's for an H100 SXM; the last is a guess.
CASES = {name: case for group in GROUPS for name, case in cases_of(group, "gpu").items()}


class Work(NamedTuple):
    bytes: float
    flops: float = 0


def streams():
    """Each row's benchmark case, and a small call of the same kernel with the bytes that it must move."""
    pages, table = normal(0, (16, 8, 64, 128), BF16), np.arange(16).reshape(1, 16)
    rows, x = normal(1, (1, 128, 8, 128), BF16), normal(2, (248, 4 * K), BF16)
    q, gamma, norm = normal(3, (1, 1, 32, 128), BF16), x[0], jaxops.quant_rms_norm
    return {
        "attention/decode": (
            CASES["attention-decode-64x8K"],
            2 * pages.nbytes,
            lambda: jaxops.paged_attention(q, pages, pages, table, K),
        ),
        "load/tokens-first": (
            CASES["load-64x8K"],
            2 * rows.nbytes,
            lambda: jaxops.paged_cache_load(pages, table[:, :2], 128),
        ),
        "store/prefill": (
            for_compiler(cache.store(16, 4 * K, pooled=True)),
            2 * rows.nbytes,
            lambda: jaxops.paged_cache_store(pages, table, rows, 0),
        ),
        "shift/32K": (
            CASES["shift-32K"],
            2 * rows.nbytes,
            lambda: jaxops.kv_cache_shift(rows, rows[:, :1], 5),
        ),
        "norm/4096": (CASES["norm-4096"], 3 * x.size, lambda: norm(x, gamma, gamma, 0.05, 3)),
        "sum/whole": (CASES["sum-whole"], x.nbytes, lambda: jaxops.sum(x)),
    }


def prefill(length=8 * K):
    tiles, own = 32 * (length // 128) * (length // 128 + 1) // 2, length * 32 * 512
    least = Work(own + length * 8 * 512, 32 * length * (length + 1) * 256)
    return CASES["attention-prefill-8K"], least, Work(own + tiles * 128 * 512, tiles * 128**2 * 512)


def top_k(rows=64, width=64 * K):
    """Two passes over the row, and over the winners of its two parts."""
    issued = rows * (2 * 4 * width + 2 * 2 * K * (8 + 2 * 4))
    return CASES["top_k-64x64K"], Work(rows * 4 * width), Work(issued)


def indexer(length=32 * K):
    """Eight queries share a key. Each score is written, and then read twice."""
    pairs, own = length * (length + 1) // 2, length * (64 * 256 + 2 * K * 8)
    issued = Work(own + pairs * (256 / 8 + 3 * 4), (pairs + 32 * length) * 64 * 256)
    return for_compiler(forward(1, length, length, ragged=True)), Work(own, pairs * 64 * 256), issued


def indexer_backward(length=32 * K):
    """A slot is gathered twice and added to. With float32 weights it meets 3 products first, and then 5."""
    slots, own = length * 2 * K, length * (2 * 64 * 256 + 2 * K * 8)
    issued = Work(own + slots * (2 * 256 + 512), 8 * slots * 64 * 256)
    return for_compiler(backward(1, length, length)), Work(own, 3 * slots * 64 * 256), issued


def latent(call, key_products, value_products, bytes_per_slot, more_channels, own, queries=4 * K):
    def flops(more_channels):
        return 2 * queries * 2 * K * 128 * (576 * key_products + 512 * value_products + more_channels)

    own *= queries * 128 * 2
    issued = Work(own + queries * 2 * K * bytes_per_slot, flops(more_channels))
    return for_compiler(call), Work(own + 32 * K * 1152, flops(0)), issued


def warm_up(length=4 * K):
    """The attention's product comes three times, and the indexer's twice and twice more per gradient."""
    pairs, own = length * (length + 64) // 2, length * 256 * (128 + 2 * 64)
    shared, alone = 3 * 128 + 3 * 64, 64  # Passes in which a streamed tile meets 256 rows, and 128.
    issued = Work(own + pairs * 256 * (shared / 256 + alone / 128), pairs * 256 * (3 * 128 + 6 * 64))
    least = Work(own, length * (length + 1) * 128 * (128 + 3 * 64))
    call = losses.warm_up(1, length, length, (64, 128), sparse.Heads(128, 1, 128))
    return for_compiler(with_gradient(call)), least, issued


LATENT_ATTENTION = sparse.attention(1, 4 * K, 32 * K, 2 * K, sparse.LATENT)
LATENT_LOSS = with_gradient(losses.kl_loss(1, 4 * K, 32 * K, 2 * K, sparse.LATENT))
LATENT_TRAINING = sparse.with_backward(LATENT_ATTENTION)
ROWS = {
    "attention/prefill": prefill(),
    "top_k/64x64K": top_k(),
    "indexer, forward at 32K": indexer(),
    "indexer/backward-32K": indexer_backward(),
    # Each 64 heads gather a key, of 1152 bytes, and backward they gather it twice and add 2304 to it. The
    # loss's kernel gathers it once a sweep for all 128.
    "sparse/forward": latent(LATENT_ATTENTION, 1, 1, 2 * 1152, 0, 576 + 512),
    "sparse/backward": latent(LATENT_TRAINING, 3, 2, 2 * 4608, 576 + 512, 2 * 576 + 2 * 512),
    "sparse/loss": latent(LATENT_LOSS, 1, 0, 2 * 1152, 576, 576),
    "sparse/warm-up": warm_up(),
}


def gap(least, issued):
    bound = max(least.bytes / HBM, least.flops / FLOPS)
    return max(bound, issued.bytes / L2, issued.flops / FLOPS) / bound


def describe(report):
    blocks = report.resident_blocks(GPUS["h100"][3])
    loads = {"TMA": "UTMALDG", "16 B": r"(LDG?|LDGSTS)\.E\S*\.128", "8 B": r"LDG?\.E\.64", "4 B": r"LDG?\.E"}
    load = next(name for name, instruction in loads.items() if report.count(instruction))
    return (
        f"{report.registers:3} registers, {report.spilled_bytes} spilled, {report.shared_bytes / K:3.0f} KiB "
        f"shared, {blocks:2} blocks an SM, loads {load:4}, {report.count('[HQ]GMMA'):3} wgmma"
    )


def print_kernels(case):
    print(
        *sorted({f"    {x.name:24}{describe(x)}" for x in compile_on("h100", case)[1]}), sep="\n", flush=True
    )


def main():
    print(f"{'H100, from executed PTX':28}{'least MB':>10}{'issued':>10}{'ratio':>8}")
    for name, (case, least, call) in streams().items():
        # On one multiprocessor, the norm's blocks have as many rows as its case gives them on an H100.
        issued = issued_bytes(call, multiprocessors=1 if name.startswith("norm") else 4)
        print(f"{name:28}{least / 1e6:10.3f}{issued / 1e6:10.3f}{issued / least:8.2f}")
        print_kernels(case)

    print(f"\n{'H100, from tile sizes':28}  least GB    issued  least TFLOP  issued   gap")
    for name, (case, least, issued) in ROWS.items():
        amounts = f"{least.bytes / 1e9:10.3f}{issued.bytes / 1e9:10.3f}"
        amounts += f"{least.flops / 1e12:13.2f}{issued.flops / 1e12:8.2f}"
        print(f"{name:28}{amounts}{gap(least, issued):6.1f}")
        print_kernels(case)


if __name__ == "__main__":
    main()
