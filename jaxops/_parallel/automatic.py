"""Runs a function on the shards that XLA chooses along automatic mesh axes, by `custom_partitioning`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, AxisType, use_abstract_mesh

from jaxops._core.args.record import POSITIONS
from jaxops._core.jax_internals import spec_reader
from jaxops._parallel.axes import Axes, FlatFunction, has_slots, holds_keys, is_cache, is_split
from jaxops._parallel.exported import unless_exported
from jaxops._parallel.joint import joining, joint_axes
from jaxops._parallel.partition import partition
from jaxops._parallel.ring import Ring


def on_automatic_shards(
    axes: Axes, fn: FlatFunction, arrays: Sequence[Array], mesh: AbstractMesh
) -> list[Array]:
    """Left to itself, XLA would gather every array that a loop takes slices of, caches included.

    The other axes of `mesh`, if it has any, must be manual.
    """
    precision = jax.config.jax_default_matmul_precision
    x64 = jax.config.jax_enable_x64
    outer_joint, outer_ring = joint_axes(), Ring.current()
    manual = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))

    # Under manual axes, XLA partitions each group of devices apart, and jax leaves its shardings unnamed.
    group = AbstractMesh(tuple(mesh.shape[name] for name in mesh.auto_axes), mesh.auto_axes)
    read_spec = spec_reader(group) if mesh.manual_axes else None

    def divide(given_mesh: Any, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
        placed = functools.partial(jax.NamedSharding, group if read_spec else given_mesh)
        if read_spec:
            operands = [x.update(sharding=placed(read_spec(x))) for x in operands]
        parts = partition(axes, operands, mesh.shape, explicit=False).gathered_by_xla()

        def run(*shards: Array) -> tuple[Array, ...]:
            # This is traced while XLA compiles, when the caller's contexts may have ended.
            with (
                jax.default_matmul_precision(precision),
                jax.enable_x64(x64),
                use_abstract_mesh(manual),
                joining(outer_joint),
                outer_ring.entered(),
            ):
                return tuple(parts.run(fn, *shards))

        given = parts.operand_specs(operands)
        results = parts.result_specs()
        return mesh if read_spec else given_mesh, run, tuple(map(placed, results)), tuple(map(placed, given))

    def rule(_: Any, operands: Sequence[Any], results: Sequence[Any]) -> SdyShardingRule:
        """Tells XLA which axes are one, so that it carries shardings through the call."""

        def factors(place: str, labels: str, shape: Sequence[int]) -> ArrayMapping:
            """Axes count from the last, since `vmap` may add one to a gradient and not to its keys."""
            found = zip(labels.ljust(len(shape), "d"), shape, range(len(shape), 0, -1), strict=False)
            shared = {x for x in labels if is_split(x) or (x == POSITIONS and has_slots(labels))}
            return ArrayMapping(*(f"x{ord(x)}_{n}" if x in shared else f"{place}_{i}" for x, n, i in found))

        def place_of(result: int) -> str:
            """The gradient of keys is sharded as they are."""
            model = axes.models[result]
            return f"a{model}" if model is not None and holds_keys(axes.results[result]) else f"r{result}"

        taken = [factors(f"a{i}", axes.operands[i], x.shape) for i, x in enumerate(operands)]
        given = [factors(place_of(i), axes.results[i], x.shape) for i, x in enumerate(results)]
        return SdyShardingRule(tuple(taken), tuple(given))

    jitted = jax.jit(fn)  # This keeps the function's constants out of sight, and none is allowed.
    call = custom_partitioning(lambda *arrays: tuple(jitted(*arrays)))
    call.def_partition(divide, sharding_rule=rule)

    # The partitioning is a Python callback, which an exported program cannot hold.
    caches = [name for name, labels in zip(axes.names, axes.operands, strict=True) if is_cache(labels)]
    warning = None
    if caches:
        warning = (
            f"{axes.operator} is exported on automatic axes, where XLA may gather {caches[0]}. "
            "Make the axes explicit or manual around the call."
        )
    if caches and mesh.manual_axes:
        warning = (
            f"{axes.operator} is on a mesh with both automatic and other axes, where XLA may gather "
            f"{caches[0]} along {mesh.auto_axes}. Call it under jax.set_mesh, and outside jax.export."
        )
    return unless_exported(lambda *arrays: list(call(*arrays)), jitted, arrays, warning)
