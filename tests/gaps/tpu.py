"""Prints the loops of each TPU kernel, and of JAX's own, from the compiler's final code.

A loop's bundles are its code's length: waits for DMA are not counted, and rare branches are. libtpu reads its
dump flags once, as it loads, so this is a process of its own. Start it only through tpu-offline.sh.
"""

import functools
import itertools
import os
import pathlib
import sys
import tempfile

import numpy as np
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

import jaxops
from jaxops._cli.cases import indexer, losses, sparse
from jaxops._cli.cases.call import with_gradient
from jaxops._cli.cases.inputs import BF16, K
from tests.compile.cases import GROUPS, Case, Spec, cases_of, compile_for, for_compiler, ints
from tests.compile.tpu_compiler import device, loop_depths

CASES = {name: case for group in GROUPS for name, case in cases_of(group, "tpu").items()}


def jax_decode():
    pages = Spec((8, 8 * K, 64, 128), BF16)
    args = (Spec((64, 32, 128), BF16), pages, pages, ints(64), ints(64, 128))
    return Case(functools.partial(paged_attention, pages_per_compute_block=32), lambda _: args)


def jax_prefill():
    mask = masks.MultiHeadMask([masks.CausalMask((8 * K, 8 * K))] * 32)
    blocks = splash.BlockSizes(block_q=512, block_kv=512)
    args = [Spec((heads, 8 * K, 128), BF16) for heads in (32, 8, 8)]
    return Case(
        lambda *args: splash.make_splash_mha_single_device(mask, block_sizes=blocks)(*args), lambda _: args
    )


FORWARD = for_compiler(indexer.forward(1, 32 * K, 32 * K, ragged=True))
BACKWARD = for_compiler(indexer.backward(1, 32 * K, 32 * K))
TRAINING = for_compiler(sparse.with_backward(sparse.attention(1, 8 * K, 8 * K, 2 * K, sparse.LATENT)))
LOSS = for_compiler(with_gradient(losses.kl_loss(1, 8 * K, 8 * K, 2 * K, sparse.LATENT)))
WARM_UP = for_compiler(with_gradient(losses.warm_up(1, 4 * K, 4 * K, (64, 128), sparse.Heads(128, 1, 128))))
BY_DMA = jaxops.Tuned("tpu", resident=0)
# Each case, and what one trip of its longest loop does.
ROWS = {
    "attention/decode": (CASES["attention-decode-64x8K"], "512 keys of 8 heads"),
    "JAX's paged_attention": (jax_decode(), "2048 keys of one head"),
    "attention/prefill": (CASES["attention-prefill-8K"], "512 rows by 512 keys"),
    "JAX's splash attention": (jax_prefill(), "512 rows by 512 keys"),
    "load/tokens-first": (CASES["load-64x8K"], "1 MiB"),
    "store/prefill": (CASES["store-prefill"], "a step's windows"),
    "shift/32K": (CASES["shift-32K"], "512 KiB"),
    "norm/4096": (CASES["norm-4096"], "64 rows"),
    "sum/whole": (CASES["sum-whole"], "1 MiB"),
    "indexer, forward": (FORWARD, "32 queries by 512 keys; 8 rows of 4096"),
    "indexer/backward": (BACKWARD, "512 slots, moved 16 at a time"),
    "sparse, resident": (TRAINING, "256 slots, moved 32 at a time"),
    "sparse, by DMA": (TRAINING, "256 slots, moved 16 at a time", BY_DMA),
    "sparse/loss, resident": (LOSS, "256 slots, moved 32 at a time"),
    "sparse/loss, by DMA": (LOSS, "256 slots, moved 16 at a time", BY_DMA),
    "sparse/warm-up": (WARM_UP, "512 queries by 512 keys"),
}


def describe(bundles, utilisation):
    """The stretches of code inside loops, of 50 bundles or more: `depth: length`. Then their use of slots."""
    depths, (_, names, capacity, _, *lines) = np.array(loop_depths(bundles)), utilisation.splitlines()
    used = dict(zip(names.split(", "), np.loadtxt(lines)[: len(depths)].T, strict=True))
    runs = [(depth, len(list(run))) for depth, run in itertools.groupby(depths)]
    inner = depths >= min(depths.max(), 2)
    matmuls = used[names.split(", ")[0]][inner].sum()
    spills = sum(x[inner].sum() for name, x in used.items() if "SPILL" in name)
    loops = " ".join(f"{depth}:{length}" for depth, length in runs if depth and length >= 50)
    return (
        f"{matmuls:6.0f} matrix slots of {capacity.split()[0]} a bundle, {spills:5.0f} spills; loops {loops}"
    )


def main(tpu, folder):
    os.environ["LIBTPU_INIT_ARGS"] += f" --xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
    for name, (case, trip, *implementation) in ROWS.items():
        text = compile_for(device(tpu), case, *implementation or ["tpu"]).as_text()
        print(f"{tpu} {name}: {trip}")
        kernels = [
            line.split(" = ")[0].split("%")[1] for line in text.splitlines() if "tpu_custom_call" in line
        ]
        found = set()
        for kernel in (x for x in kernels if not x.startswith("layout")):  # That one is empty.
            dumps = (
                sorted(folder.glob(f"*-{kernel}-[0-9][0-9]-{x}.txt"))[0]
                for x in ("final_bundles", "final_hlo-*")
            )
            found.add(f"    {kernel.split('.')[0][:22]:23}{describe(*(x.read_text() for x in dumps))}")
        print(*sorted(found), sep="\n", flush=True)
        for dump in folder.iterdir():
            dump.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], pathlib.Path(scratch))
