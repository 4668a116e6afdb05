"""Prints the bundles per key and head in decode's inner loop, for our kernel and for JAX's, as JSON.

    tests/compile/tpu-offline.sh .venv-tpu-compiler/bin/python -m tests.compile.tpu_bundles v5e

libtpu reads its dump flags once, as it loads, so this is a process of its own.
"""

import functools
import json
import os
import pathlib
import sys
import tempfile

from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention as jax_paged_attention

from jaxops._cli.cases.inputs import BF16
from jaxops._core.args.attention import PagedAttentionArgs
from jaxops.pallas_kernels.tpu.attention.paged_attention import Config, _choose_blocking
from tests.compile.cases import Case, Spec, cases_of, compile_for, ints
from tests.compile.tpu_compiler import device, inner_loop_bundles


def bundles(tpu, folder, case):
    compile_for(device(tpu), case, "tpu")
    (dump,) = (path for path in folder.glob("*paged_attention*-final_bundles.txt"))
    count = inner_loop_bundles(dump.read_text())
    dump.unlink()
    return count


def main(tpu, folder):
    os.environ["LIBTPU_INIT_ARGS"] += f" --xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
    ours = cases_of("serving", "tpu")["attention-decode-64x8K"]
    blocking = _choose_blocking(PagedAttentionArgs(*ours.args("tpu")[:4], *[None] * 12, 128), Config())
    found = {"jaxops": bundles(tpu, folder, ours) / (blocking.tokens * blocking.heads)}
    pages = Spec((8, 8192, 64, 128), BF16)
    args = (Spec((64, 32, 128), BF16), pages, pages, ints(64), ints(64, 128))
    for count in (8, 32, 64):  # One trip of its loop takes this many pages of one head.
        peer = Case(functools.partial(jax_paged_attention, pages_per_compute_block=count), lambda _: args)
        found[f"JAX, {count} pages a block"] = bundles(tpu, folder, peer) / (count * 64)
    print(json.dumps(found))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], pathlib.Path(scratch))
