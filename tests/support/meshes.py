"""Puts calls on a mesh, and reads what the compiled program sends between devices."""

import jax
import pytest
from jax.sharding import AxisType

from jaxops._cli.bench.collectives import collectives_of

# Which mesh axis each of the table's axes is sharded over.
BY_HEAD = {"B": "x", "H": "y", "G": "y"}
BY_QUERY = {"B": "x", "T": "y"}


def make_mesh(*types, devices=None):
    devices = devices or jax.devices()[:4]
    if len(devices) < 4:
        pytest.skip(f"this needs 4 devices, and there are {len(devices)}")
    return jax.make_mesh((2, 2), ("x", "y"), (types * 2)[:2] or (AxisType.Explicit,) * 2, devices=devices)


def spec(axes, layout):
    return jax.P(*(layout.get(axis) for axis in axes))


def specs(op, layout):
    return {name: spec(array.axes, layout) for name, array in op.arrays.items()}


def place(arguments, specs, mesh):
    return jax.tree.map(lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec)), arguments, specs)


def sent(compiled):
    """Each collective's kind, and how many elements its largest result has."""
    return [(x.kind, x.largest) for x in collectives_of(compiled)]
