"""Makes GPU kernels run as compiled PTX on `machine`, inside programs that otherwise run on the CPU."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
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


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel as it was traced. Its buffers are its inputs, what it updates in place, and its outputs."""

    gpu: str
    body: Callable
    options: dict
    operands: jax.tree_util.PyTreeDef
    inputs: list[Spec]
    updated: list[Spec]

    @property
    def name(self):
        return self.options["kernel_name"]

    @property
    def outputs(self):
        return jax.tree.leaves(self.options["out_type"])

    @property
    def results(self):
        """For the compiler, what a kernel updates in place is a result."""
        return [Spec(x.shape, x.dtype) for x in (*self.updated, *self.outputs)]

    def as_outputs(self, leaves):
        return jax.tree.unflatten(jax.tree.structure(self.options["out_type"]), leaves)

    def compile(self):
        """Traces the body anew. Returns a function from the operands' values to the results'."""
        watcher, given, count = Watcher(), self.operands.num_leaves, len(self.inputs) + len(self.results)

        def mentioning(*refs):
            for buffer in refs[:count]:
                watcher.mention(buffer)
            written = self.as_outputs(refs[given:count])
            written = written if isinstance(written, tuple | list) else [written]
            self.body(*self.operands.unflatten(refs[:given]), *written, *refs[count:])

        kernel = _kernel(mentioning, **self.options | {"out_type": self.results})
        case = Case(
            lambda *x: lowered_for(Target("gpu", GPUS[self.gpu][0]), kernel)(*x), lambda _: self.inputs
        )
        describe = functools.partialmethod(lambda *args, **options: watcher.describe(*args, **options))
        with mock.patch.object(launch_context.LaunchContext, "_get_tma_desc", describe):
            ptx = ptx_of(self.gpu, case)

        def run(*operands):
            buffers = [np.array(x) for x in operands] + [np.full(x.shape, 123, x.dtype) for x in self.outputs]
            named, first = list(zip(parameters(ptx), buffers, strict=True)), len(self.inputs)
            execute(ptx, dict(named[:first]), dict(named[first:]), watcher.tensor_maps, *self.options["grid"])
            return buffers[first:]

        return run


def emulated_kernel(gpu, on_launch, body, **options):
    def call(*args):
        leaves, tree = jax.tree.flatten(args)
        refs = [x for x in leaves if isinstance(jax.typeof(x), jax.ref.AbstractRef)]
        arrays = leaves[: len(leaves) - len(refs)]
        kernel = Kernel(
            gpu, body, options, tree, *([Spec(x.shape, x.dtype) for x in xs] for xs in (arrays, refs))
        )
        run = kernel.compile()

        def on_host(*operands):
            on_launch(kernel, operands)
            return run(*operands)

        values = (*arrays, *(ref[...] for ref in refs))
        found = jax.pure_callback(on_host, kernel.results, *values, vmap_method="sequential")
        for ref, value in zip(refs, found, strict=False):
            ref[...] = value
        return kernel.as_outputs(found[len(refs) :])

    return call


@contextlib.contextmanager
def as_ptx(gpu="h100", multiprocessors=4, on_launch=lambda kernel, operands: None):
    """The device seems to be this GPU. With few multiprocessors, few blocks fill it."""
    target = Target("gpu", GPUS[gpu][0], cores=multiprocessors)
    with (
        mock.patch.object(plgpu, "kernel", functools.partial(emulated_kernel, gpu, on_launch)),
        mock.patch.object(choice, "find_target", lambda _: target),
    ):
        yield
