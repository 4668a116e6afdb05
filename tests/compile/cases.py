"""Makes cases of the operators' calls, and lowers or compiles one for a chip that is not there."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jaxops
from jaxops._cli.cases.attention import attention
from jaxops._cli.cases.cache import load
from jaxops._cli.cases.inputs import K
from jaxops._cli.cases.table import FAMILIES
from tests.support.marks import in_the_rest_but

Spec = jax.ShapeDtypeStruct
CHIPS = {
    "h100": ("NVIDIA H100 80GB HBM3", "gpu", "cuda"),
    "rtx4090": ("NVIDIA GeForce RTX 4090", "gpu", "cuda"),
    "v5e": ("TPU v5 lite", "tpu", "tpu"),
    "7x": ("TPU7x", "tpu", "tpu"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable
    args: Callable
    """From the platform, since the pytrees lay their pages out for it."""
    donated: int = 0
    """How many of the leading arguments."""
    scratch: int | None = 1 << 20
    """The bound on XLA's temporary bytes: far below the cache's size, or None where a copy is expected."""
    highest: bool = False

    @property
    def tuned(self):
        return self.scratch is not None


def ints(*shape):
    return Spec(shape, jnp.int32)


def for_compiler(call, tuned=True):
    return Case(call, call.specs, call.in_place, call.scratch if tuned else None, call.highest)


# Each group has test modules of its own. The general ones take every other family, and so a new one.
GROUPS = {"indexer": ["top_k", "indexer", "block_indexer"], "sparse": ["sparse", "losses"]}
GROUPS |= {"streams": ["norm", "sum"], "range": ["range_attention"]}
GROUPS["serving"] = [family for family in FAMILIES if not any(family in group for group in GROUPS.values())]


def cases_of(group, platform):
    """A group's cases, by name. A GPU gets all of a TPU's, and a few more."""
    cases = {}
    for rows in (record for family in GROUPS[group] for record in FAMILIES[family]):
        odd = {**rows.compiled_odd, **(rows.compiled_for_gpu if platform == "gpu" else {})}
        cases |= {name: for_compiler(call) for name, call in rows.compiled.items()}
        cases |= {name: for_compiler(call, tuned=False) for name, call in odd.items()}
    return cases


def first_of_each_kind(cases):
    """A case's kind is the first word of its name. Attention's are two, since it has several kernels."""
    kinds = {}
    for name in cases:
        kinds.setdefault(tuple(name.split("-")[: 2 if name.startswith("attention") else 1]), name)
    return set(kinds.values())


_QUICK_KINDS = ("load", "store", "update", "shift", "norm", "sum")


def each_of(cases):
    """CI compiles the first case of each kind. Of the others it takes those whose speed matters, if they are
    quick to compile, as the kernels that multiply nothing are."""
    firsts = first_of_each_kind(cases)

    def is_in_ci(name):
        return name in firsts or (cases[name].tuned and name.startswith(_QUICK_KINDS))

    return pytest.mark.parametrize("name", in_the_rest_but(set(filter(is_in_ci, cases)), cases))


PAST_32_BITS = {
    "attention": for_compiler(attention([32 * K] * 128, 1, pooled=True)),
    "load": for_compiler(load([32 * K] * 64, pooled=True)),
}


@contextlib.contextmanager
def traced_for(mesh, case, implementation):
    with (
        jax.sharding.use_abstract_mesh(mesh),
        jaxops.use_implementation(implementation),
        jax.default_matmul_precision("highest" if case.highest else None),
    ):
        yield


def lower_for(chip, case):
    """Lowers `case` with the kernels of a chip that is only described. This needs no compiler."""
    kind, platform, lowering = CHIPS[chip]
    device = AbstractDevice(kind, 132 if platform == "gpu" else 1, platform)
    with traced_for(
        AbstractMesh((1,), ("device",), (AxisType.Auto,), abstract_device=device), case, platform
    ):
        jitted = jax.jit(lambda *args: case.fn(*args), donate_argnums=range(case.donated))
        return jitted.trace(*case.args(platform)).lower(lowering_platforms=(lowering,))


def lowered_on(device, case, implementation):
    """Traces and lowers `case` for a device that is not there."""
    mesh = jax.sharding.Mesh([device], ("device",))
    sharding = jax.NamedSharding(mesh, jax.P())
    with traced_for(mesh.abstract_mesh, case, implementation):
        args = case.args("tpu" if device.platform == "tpu" else "gpu")
        args = jax.tree.map(lambda x: Spec(x.shape, x.dtype, sharding=sharding), args)
        # A new function each time, so that nothing comes from a cache and the compiler writes its reports.
        return jax.jit(lambda *args: case.fn(*args), donate_argnums=range(case.donated)).lower(*args)


def compile_for(device, case, implementation, **compiler_options):
    return lowered_on(device, case, implementation).compile(compiler_options)


def assert_no_cache_is_copied(compiled, case):
    memory = compiled.memory_analysis()
    if case.tuned:
        assert memory.temp_size_in_bytes <= case.scratch
        if case.donated:
            assert memory.alias_size_in_bytes >= 0.99 * memory.output_size_in_bytes
