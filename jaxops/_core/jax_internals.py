"""What depends on jax's version or on its private modules, for the code that no back end owns.

A private name is looked up by the feature that needs it, when that feature is used, and never at import. So
a jax that lacks one loses that feature alone.
"""

import contextlib
import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxops._core.errors import UnsupportedError

KERNELS_NEED = (0, 11, 0)
TPU_KERNELS_ARE_AUTOMATIC = jax.__version_info__ >= (0, 11, 2)
INTERPRETERS_NEED = (0, 12, 1)
# Before this, XLA drops an `optimization_barrier` before it fuses, so only a `cond` keeps a read in place.
BARRIERS_OUTLAST_FUSION = jax.__version_info__ >= (0, 11, 2)
# Before this, XLA's CPU back end converts a whole bfloat16 buffer to update one row of it.
CPU_UPDATES_BFLOAT16_IN_PLACE = jax.__version_info__ >= (0, 11, 2)
# Before this, it fails at run time on some shapes of a bfloat16 product with a float32 result.
CPU_MULTIPLIES_BFLOAT16 = jax.__version_info__ >= (0, 12)
_THREADS_FOR_A_BLOCK = 10  # Up to eight warpgroups can wait at once, and the rest compute.


def _internals(feature: str, module: str, *names: str) -> list[Any]:
    """These attributes of a private module. If one is missing, the error says that `feature` needs it."""
    found = []
    for name in names:
        try:
            found.append(operator.attrgetter(name)(importlib.import_module(module)))
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(
                f"{feature} needs {module}.{name}, which jax {jax.__version__} does not have"
            ) from error
    return found


@contextlib.contextmanager
def _blaming(missing: UnsupportedError, symptom: type[Exception], text: str) -> Iterator[None]:
    """Goes on without an internal, for a feature whose use shows only in the error that jax then raises."""
    try:
        yield
    except symptom as error:
        if text in str(error):
            raise missing from error
        raise


_checked_p = core.Primitive("jaxops_checked")


def checked(indices: Array, ok: Array, message: str) -> Array:
    """Returns `indices`. Under `checkify` it also reports `message` unless all of `ok` is true.

    `checkify.debug_check` means the same, but it has an effect, and any effect takes the caller's whole
    jitted function off jax's fast dispatch path, which adds 0.1 ms or more to each call. So it is used only
    where `checkify` cannot be given a rule.
    """
    try:
        rules, _ = _checkify_internals()
    except UnsupportedError:
        checkify.debug_check(jnp.all(ok), message)
        return indices
    rules[_checked_p] = _report
    return _checked_p.bind(indices, ok, message=message)


def _checkify_internals() -> list[Any]:
    return _internals("checkify of a jaxops call", "jax._src.checkify", "error_checks", "check_p")


def _report(*args: Any, message: str) -> tuple[Any, Array]:
    *state, indices, ok = args  # How much state comes first depends on jax's version.
    failure, _ = checkify.checkify(lambda: checkify.check(jnp.all(ok), message))()
    leaves, tree = jax.tree.flatten(failure)
    rules, check_p = _checkify_internals()
    return rules[check_p](*state, *leaves, err_tree=tree, debug=True)[0], indices


_checked_p.def_impl(lambda indices, ok, message: indices)
_checked_p.def_abstract_eval(lambda indices, ok, message: indices)
mlir.register_lowering(_checked_p, lambda ctx, indices, ok, message: [indices])
batching.fancy_primitive_batchers[_checked_p] = lambda _, args, axes, message: (
    _checked_p.bind(*args, message=message),
    axes[0],
)
ad.primitive_jvps[_checked_p] = lambda primals, tangents, message: (
    _checked_p.bind(*primals, message=message),
    tangents[0],
)

_invariant_p = core.Primitive("jaxops_invariant")
_invariant_p.def_impl(lambda x: x)
_invariant_p.def_abstract_eval(lambda x: x.update_manual_axis_type(jax.sharding.ManualAxisType()))
mlir.register_lowering(_invariant_p, lambda ctx, x: [x])


@contextlib.contextmanager
def without_variance(arrays: Sequence[Array]) -> Iterator[list[Array]]:
    """Suspends `shard_map`'s checks, and gives `arrays` without the types that say where they vary.

    Otherwise each loop's carry and each kernel's result would have to declare them, and an in-place GPU
    kernel could not run at all. The caller marks the results as varying again.
    """
    varying = [bool(jax.typeof(x).mat.varying) for x in arrays]
    suspended: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if any(varying) or jax.sharding.get_abstract_mesh().manual_axes:
        feature = "a jaxops call inside jax.shard_map, unless that has check_vma=False,"
        try:
            (check_vma,) = _internals(feature, "jax._src.config", "_check_vma")
            _internals(feature, "jax._src.core", "ShapedArray.update_manual_axis_type")
            suspended = check_vma(False)
        except UnsupportedError:
            if any(varying):
                raise
    plain = [_invariant_p.bind(x) if varies else x for x, varies in zip(arrays, varying, strict=True)]
    with suspended:
        yield plain


def mapped_mesh_axes_released() -> contextlib.AbstractContextManager[None]:
    """Lets `shard_map` take the mesh axes that an enclosing `vmap` maps over."""
    feature = "jax.vmap of a jaxops call over an axis that is sharded"
    try:
        get_env, release, _ = _internals(
            feature,
            "jax._src.core",
            "get_axis_env",
            "remove_explicit_mesh_axis_names",
            "AxisEnv.explicit_mesh_axis_names",
        )
    except UnsupportedError as missing:
        return _blaming(missing, ValueError, "axis_names")
    return release(tuple(get_env().explicit_mesh_axis_names))


def spec_reader(mesh: jax.sharding.AbstractMesh) -> Callable[[jax.ShapeDtypeStruct], jax.P]:
    """Gives the function that names, by the axes of `mesh`, a sharding that XLA has chosen."""
    feature = "a jaxops call on a mesh that mixes automatic axes with others"
    (parse,) = _internals(feature, "jax._src.sharding_impls", "parse_flatten_op_sharding")
    _internals(feature, "jax._src.sharding", "Sharding._to_xla_hlo_sharding")
    return lambda x: parse(x.sharding._to_xla_hlo_sharding(x.ndim), mesh)[0]


def callbacks_rematerialised() -> contextlib.AbstractContextManager[None]:
    """Lets `jax.checkpoint` take an interpreted kernel, which is made of callbacks. Its results are saved."""
    feature = "jax.checkpoint of an interpreted kernel"
    try:
        (allowed,) = _internals(feature, "jax._src.effects", "remat_allowed_effects._effect_types")
        effects = _internals(feature, "jax._src.callback", "IOEffect", "OrderedIOEffect")
    except UnsupportedError as missing:
        return _blaming(missing, NotImplementedError, "checkpoint")
    return _added_to(allowed, set(effects) - allowed)


@contextlib.contextmanager
def _added_to(members: set[Any], added: set[Any]) -> Iterator[None]:
    members |= added
    try:
        yield
    finally:
        members -= added


def synchronise_gpu_interpreter() -> None:
    """Makes the GPU interpreter's devices end each block together. On one device this changes nothing.

    Left as it is, it clears every device's clocks and registers when any one of them ends a block. The
    change stays, since a kernel's callbacks are bound when it is lowered, which may be much later.
    """
    get_memory, fail_on_exception, _ = _internals(
        "interpreting a GPU kernel on a mesh",
        "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks",
        "_get_shared_memory",
        "fail_on_exception",
        "cluster_finished",
    )

    def cluster_finished(*, token: Any) -> Any:
        memory = get_memory()
        if memory.barrier.wait() == 0:
            memory.reset_per_cluster_state()
        memory.barrier.wait()
        return token

    inspect.getmodule(get_memory).cluster_finished = fail_on_exception(cluster_finished)  # type: ignore[union-attr]


def give_gpu_interpreter_its_own_threads() -> None:
    """Runs each interpreted warpgroup on a CPU client whose pool of threads outnumbers the warpgroups.

    A warpgroup is a program whose callbacks block at barriers, and XLA may run those on its pool, which has a
    thread for each core. Once all of them wait, the warpgroup that they wait for cannot go on. The change
    stays, since a kernel may run long after it was traced.
    """
    feature = "interpreting a GPU kernel"
    (run,) = _internals(feature, "jax._src.pallas.mosaic.interpret.thread_map", "_run_jaxpr")
    (make_client,) = _internals(feature, "jax._src.lib", "xla_client.make_cpu_client")
    if hasattr(run, "__wrapped__"):
        return
    # A client has at least as many threads as devices, and no other setting for them.
    device = make_client(num_devices=_THREADS_FOR_A_BLOCK * jax.local_device_count("cpu")).devices()[0]

    @functools.wraps(run)
    def run_apart(jaxpr: Any, *arguments: Any) -> None:
        # A new thread is outside its caller's `jax.enable_x64()`, under which the program may have been made.
        is_wide = any(x.aval.dtype == np.int64 for x in (*jaxpr.constvars, *jaxpr.invars))
        with jax.default_device(device), jax.enable_x64(is_wide or jax.config.jax_enable_x64):
            run(jaxpr, *jax.tree.map(np.asarray, arguments))

    inspect.getmodule(run)._run_jaxpr = run_apart  # type: ignore[union-attr]


def is_whole_cache_entry(content: bytes) -> bool:
    """Whether a file of the compilation cache can be decompressed, by whichever library this jax uses."""
    feature = "mending the compilation cache"
    (decompress,) = _internals(feature, "jax._src.compilation_cache", "decompress_executable")
    try:
        return bool(decompress(content))
    except Exception:  # Each library has an error of its own.
        return False
