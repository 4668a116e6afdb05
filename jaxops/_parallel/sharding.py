"""Runs a function on each device's shards, for the three kinds of mesh axis, and types what comes back."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import TypeVar

import jax
from jax import Array, lax

from jaxops._core.jax_internals import mapped_mesh_axes_released, without_variance
from jaxops._core.target import automatic_devices, find_mesh
from jaxops._parallel.automatic import on_automatic_shards
from jaxops._parallel.axes import Axes, FlatFunction
from jaxops._parallel.partition import partition

Tree = TypeVar("Tree")


def on_shards(axes: Axes, fn: FlatFunction, *arrays: Array) -> list[Array]:
    """`fn` sees plain arrays on one device. The call has no derivative."""
    varying = variance(arrays)
    with without_variance(arrays) as plain:
        mesh = find_mesh(plain)
        if automatic_devices(mesh) > 1:
            fn = functools.partial(_on_automatic_shards, axes, fn)
        if mesh.explicit_axes:
            # A kernel needs every axis to be manual, even one of size 1.
            names = {*mesh.explicit_axes, *(() if automatic_devices(mesh) > 1 else mesh.auto_axes)}
            with mapped_mesh_axes_released():
                results = _on_explicit_shards(axes, fn, plain, names)
        else:
            results = fn(*plain)
    return vary(results, varying)


def reference_on_shards(axes: Axes, fn: FlatFunction, *arrays: Array) -> list[Array]:
    """For plain jnp, which JAX can differentiate, map, and partition over automatic axes by itself."""
    return _on_explicit_shards(axes, fn, arrays, None) if any(map(_is_sharded, arrays)) else fn(*arrays)


def _on_explicit_shards(
    axes: Axes, fn: FlatFunction, arrays: Sequence[Array], unchecked: set[Hashable] | None
) -> list[Array]:
    """Goes manual over the `unchecked` axes, or with JAX's checks on over only those that divide the call."""
    mesh = find_mesh(arrays)
    parts = partition(axes, [jax.typeof(x) for x in arrays], mesh.shape, explicit=True)
    if not unchecked or automatic_devices(mesh) > 1:  # Not every axis becomes manual.
        parts = parts.gathered_by_xla()
    if not unchecked:  # jax 0.11.2 cannot lower a reduce-scatter while another axis is still explicit.
        parts = parts.scattered_by_xla()
    specs = tuple(parts.operand_specs(arrays))
    names = unchecked or {name for names in (*parts.split.values(), parts.slots) for name in names}
    first_type = jax.typeof(arrays[0])
    with mesh_of(arrays):
        arrays = list(map(_resharded, arrays, specs))
        if not names:
            return fn(*arrays)

        @jax.jit  # Or its constants would be operands, and an empty one crashes the compiler of jax 0.11.2.
        def on_shard(*shards: Array) -> list[Array]:
            # Otherwise a formula's own `vjp` would sum the gradient of a shared operand, before `run` does.
            return parts.run(fn, *(shards if unchecked else vary(shards, frozenset(names))))

        results = jax.shard_map(
            on_shard,
            in_specs=specs,
            out_specs=parts.result_specs(),
            axis_names=names,
            check_vma=not unchecked,
        )(*arrays)
        return list(map(_resharded, results, parts.specs_for_caller(first_type))) if parts.slots else results


def _on_automatic_shards(axes: Axes, fn: FlatFunction, *arrays: Array) -> list[Array]:
    return on_automatic_shards(axes, fn, arrays, find_mesh(arrays))


def mesh_of(operands: object) -> contextlib.AbstractContextManager[object]:
    """Sets the operands' explicit mesh, for a caller who has placed arrays on one but set none."""
    mesh = find_mesh(operands)
    unset = mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(mesh) if unset else contextlib.nullcontext()


def is_concrete(x: Array) -> bool:
    """Whether this process can read the values of `x`."""
    return not isinstance(x, jax.core.Tracer) and (
        not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
    )


def _is_sharded(x: Array) -> bool:
    return any(entry is not None for entry in jax.typeof(x).sharding.spec.partitions)


def _resharded(x: Array, spec: jax.P) -> Array:
    spec = spec.update(partitions=(*spec.partitions, *[None] * (x.ndim - len(spec.partitions))))
    with mesh_of(x):
        return x if jax.typeof(x).sharding.spec == spec else jax.reshard(x, spec)


def sharded_like(x: Array, model: Array) -> Array:
    with mesh_of((x, model)):
        return _resharded(x, jax.P(*jax.typeof(model).sharding.spec.partitions))


def gathered(tree: Tree) -> Tree:
    """Small arrays with no explicit sharding."""
    return jax.tree.map(lambda x: _resharded(x, jax.P()), tree)


def shard_of(x: Array) -> jax.ShapeDtypeStruct:
    """One device's part of `x`, as far as its type tells."""
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.sharding.shard_shape(x.shape) if _is_sharded(x) else x.shape, x.dtype)


def variance(tree: object) -> frozenset[Hashable]:
    """The axes of a checked `shard_map` along which any of these arrays differs between devices."""
    return frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(tree)))


def vary(tree: Tree, names: frozenset[Hashable]) -> Tree:
    def cast(x: Array) -> Array:
        missing = names - variance(x)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(cast, tree)


def as_cotangent(gradient: Array | None, primal: Array | None) -> Array | None:
    """What a backward rule must return for `primal`: summed over the devices that share it, in its type."""
    if gradient is None or primal is None:
        return None
    if shared := variance(gradient) - variance(primal):
        gradient = lax.psum(gradient, tuple(sorted(shared, key=str)))
    return sharded_like(vary(gradient, variance(primal)).astype(primal.dtype), primal)
