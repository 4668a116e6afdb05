"""Makes GPU kernels run as compiled PTX on `machine`, inside programs that otherwise run on the CPU."""

import contextlib
import functools
import re
from unittest import mock

import jax
import numpy as np
from jax.experimental.mosaic.gpu import launch_context, utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.target import Target
from jaxops._dispatch import choice
from jaxops.pallas_kernels.gpu.lib import ptx as ptx_lib
from jaxops.pallas_kernels.gpu.lib.launch import READ_ONLY, lowered_for
from tests.compile.cases import Case, Spec
from tests.compile.gpu_compiler import GPUS, ptx_of
from tests.support.ptx.machine import execute
from tests.support.ptx.memory import TensorMap

_kernel, _get_tma_desc = plgpu.kernel, launch_context.LaunchContext._get_tma_desc
_argument_of = launch_context._find_kernel_argument_for_gmem_ref


class Watcher:
    """Notes, while a kernel is lowered, what its host code would give it."""

    def __init__(self):
        self.arguments, self.tensor_maps = [], []

    def mention(self, ref):
        """Mosaic reorders a kernel's parameters. A comment in the PTX shows which register holds this one."""

        @plgpu.inline_mgpu(arg_types=(READ_ONLY,))
        def emit(_, ref):
            self.arguments.append(_argument_of(ref))
            ptx_lib.asm("// buffer $0", ptx_lib.address(ref, 0))

        emit(ref)

    def describe(self, context, ref, transforms, peer, box, swizzle, *rest, **options):
        descriptor = _get_tma_desc(context, ref, transforms, peer, box, swizzle, *rest, **options)
        if len(context.tma_descriptors) > len(self.tensor_maps):
            view = functools.reduce(
                lambda ref, transform: transform.apply(ref), transforms, _argument_of(ref)
            ).type
            layout = (view.shape, view.get_strides_and_offset()[0], box, utils.bytewidth(view.element_type))
            self.tensor_maps.append(
                TensorMap(self.arguments.index(_argument_of(ref)), *layout, int(swizzle or 16))
            )
        return descriptor


def parameters(ptx):
    """The name of each mentioned buffer's parameter."""
    loaded = dict(re.findall(r"ld\.param\S*\s+(%\w+), \[(\w+)\]", ptx))
    return [loaded[register] for register in re.findall(r"// buffer (%\w+)", ptx)]


def emulated_kernel(gpu, body, *, out_type=(), scratch_types=(), grid, **options):
    def run(*args):
        (leaves, tree), (outputs, out_tree), watcher = (
            jax.tree.flatten(args),
            jax.tree.flatten(out_type),
            Watcher(),
        )
        refs = [x for x in leaves if isinstance(jax.typeof(x), jax.ref.AbstractRef)]
        arrays = leaves[: len(leaves) - len(refs)]
        # For the compiler, the refs that a kernel updates in place, which come last, are results.
        results = [Spec(x.shape, x.dtype) for x in (*refs, *outputs)]

        def mentioning(*given):
            buffers, scratch = given[: len(arrays) + len(results)], given[len(arrays) + len(results) :]
            for buffer in buffers:
                watcher.mention(buffer)
            written = jax.tree.unflatten(out_tree, buffers[len(leaves) :])
            written = written if isinstance(written, tuple | list) else [written]
            body(*jax.tree.unflatten(tree, buffers[: len(leaves)]), *written, *scratch)

        kernel = _kernel(mentioning, out_type=results, scratch_types=scratch_types, grid=grid, **options)
        describe = functools.partialmethod(lambda *args, **options: watcher.describe(*args, **options))
        with mock.patch.object(launch_context.LaunchContext, "_get_tma_desc", describe):
            ptx = ptx_of(gpu, Case(lambda *x: lowered_for(GPUS[gpu][1], kernel)(*x), lambda _: arrays))

        def on_host(*given):
            buffers = [np.array(x) for x in given] + [np.full(x.shape, 123, x.dtype) for x in outputs]
            named = list(zip(parameters(ptx), buffers, strict=True))
            execute(ptx, dict(named[: len(arrays)]), dict(named[len(arrays) :]), watcher.tensor_maps, *grid)
            return buffers[len(arrays) :]

        found = jax.pure_callback(
            on_host, results, *arrays, *(ref[...] for ref in refs), vmap_method="sequential"
        )
        for ref, value in zip(refs, found, strict=False):
            ref[...] = value
        return jax.tree.unflatten(out_tree, found[len(refs) :])

    return run


@contextlib.contextmanager
def as_ptx(gpu="h100"):
    """The device seems to be this GPU."""
    target = Target("gpu", GPUS[gpu][0], cores=4)  # With few multiprocessors, few blocks fill the GPU.
    with (
        mock.patch.object(plgpu, "kernel", functools.partial(emulated_kernel, gpu)),
        mock.patch.object(choice, "find_target", lambda _: target),
    ):
        yield
