"""Runs the real GPU compiler with no GPU."""

import contextlib
import hashlib
import inspect
import os
import pathlib
import re
import shutil
import sys
import tempfile
import types
import uuid
from unittest import mock

from jax._src.lib import cuda_path
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.mosaic.gpu import core as mosaic_core

from jaxops._cli.described_gpus import GPUS, devices
from jaxops.pallas_kernels.gpu.lib import launch
from tests.compile import buffers
from tests.compile.cases import assert_no_cache_is_copied, compile_for, lowered_on
from tests.compile.gpu_reports import printed_ptx, reporting


def _put_our_ptxas_first():
    """Its cache lies in the environment, and goes with it."""
    os.environ.setdefault("REAL_PTXAS", shutil.which("ptxas") or f"{cuda_path}/bin/ptxas")
    os.makedirs(os.environ.setdefault("PTXAS_CACHE", f"{sys.prefix}/ptxas-cache"), exist_ok=True)
    os.environ["PATH"] = f"{pathlib.Path(__file__).with_name('bin')}:{os.environ['PATH']}"


PLANNED = {}
"""The blocks on an SM that each launch has counted on, by its card, its name and its shared memory."""


def _note_plans(check_room=launch.check_room):
    """For the whole process, since jax traces an operator only once for the same sizes."""

    def noting(name, card, shared_bytes, resident_blocks):
        PLANNED[card.capability, name, shared_bytes] = resident_blocks
        check_room(name, card, shared_bytes, resident_blocks)

    launch.check_room = noting


_put_our_ptxas_first()
_note_plans()
_select = FragmentedArray.select


def select_with_sign_check(mask, on_true, on_false):
    """Mosaic takes the sign of a selected integer from the mask if the first choice is a scalar."""
    result = _select(mask, on_true, on_false)
    assert result.is_signed == on_true.is_signed, (
        "where(mask, scalar, x) gives integers that Mosaic compares as unsigned, unlike the interpreter; "
        "write where(~mask, x, scalar), or use mask.astype(int32)"
    )
    return result


def salted_hashlib(salt):
    return types.SimpleNamespace(sha256=lambda data: hashlib.sha256(salt + data))


@contextlib.contextmanager
def lowering_for(gpu):
    """Gives a dict that gets the most shared memory that Mosaic asks for, in the kernels of each name."""
    shared_bytes, lower = {}, mosaic_core._lower_as_gpu_kernel

    def noting(*args, **options):
        given = inspect.signature(lower).bind(*args, **options).arguments
        name, size = given["kernel_name"], mosaic_core._smem_tree_size(given["smem_scratch_shape"])
        assert (GPUS[gpu][1], name, size) in PLANNED, f"{name}'s launch did not count {size} shared bytes"
        shared_bytes[name] = max(size, shared_bytes.get(name, 0))
        return lower(*args, **options)

    with (
        mock.patch.object(mosaic_core, "_lower_as_gpu_kernel", noting),
        mock.patch.object(FragmentedArray, "select", select_with_sign_check),
    ):
        yield shared_bytes


def compiled_anew():
    """Mosaic finds a kernel that this process has compiled by its hash, and then prints nothing of it."""
    return mock.patch.object(mosaic_core, "hashlib", salted_hashlib(uuid.uuid4().bytes))


@contextlib.contextmanager
def checking_buffers():
    """Gives the options to compile one program with."""
    with tempfile.TemporaryDirectory() as folder:
        yield {"xla_dump_to": folder}
        buffers.check_dump(pathlib.Path(folder))


@contextlib.contextmanager
def compiling_for(gpu):
    """Gives the options to compile with, and a list that gets each kernel's report. All are checked."""
    with (
        lowering_for(gpu) as shared_bytes,
        compiled_anew(),
        reporting(shared_bytes) as reports,
        checking_buffers() as options,
    ):
        yield options, reports
    _, capability, _, most_shared_bytes = GPUS[gpu]
    for report in reports:
        assert report.capability == capability and not report.waits_for_registers, report.name
        blocks, planned = report.resident_blocks(most_shared_bytes), PLANNED[capability, *report.identity]
        # No plan counts on more than two blocks.
        assert blocks and planned in (None, min(blocks, 2)), f"{report.name}: {blocks} blocks, not {planned}"


def compile_for_buffers(case):
    """Like `compile_on` for an H100, with no reports. Mosaic then compiles each kernel only once."""
    with checking_buffers() as options:
        return compile_for(devices("h100")[0], case, "gpu", **options)


def compile_on(gpu, case, implementation="gpu"):
    """The compiled program, and a report for each Mosaic kernel in it."""
    with compiling_for(gpu) as (options, reports):
        compiled = compile_for(devices(gpu)[0], case, implementation, **options)
    return compiled, reports


def automatic_kernels(gpu, case):
    """The reports of the kernels that the automatic choice takes, which must copy no cache."""
    compiled, reports = compile_on(gpu, case, implementation=None)
    assert_no_cache_is_copied(compiled, case)
    return reports


_PTX = {}


def ptx_of(gpu, case):
    """The PTX of a program's one kernel, which is compiled only if it is new to this process."""
    with lowering_for(gpu):
        lowered = lowered_on(devices(gpu)[0], case, "gpu")
    key = re.search(r'kernel_hash = "(.*?)", module', lowered.as_text())[1]
    if key not in _PTX:
        _PTX[key] = printed_ptx(lowered.compile)
    return _PTX[key]
