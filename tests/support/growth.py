"""The calls of the operator table at a model's sizes, and at ten times those."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxops._core.jax_internals import CPU_UPDATES_BFLOAT16_IN_PLACE
from tests.support.operator_table import OPERATORS, SIZES

FLOAT = jnp.bfloat16 if CPU_UPDATES_BFLOAT16_IN_PLACE else jnp.float32
USUAL = SIZES | {"B": 4, "T": 256, "H": 16, "D": 128, "S": 8192, "K": 256, "P": 1024, "p": 64, "N": 128}
AXES = {"length": "SNT", "batch": "B", "pool": "P"}


def grown(*ways, usual=USUAL):
    return usual | {axis: 10 * usual[axis] for way in ways for axis in AXES[way]}


def at_size(name, sizes):
    """A function of the call's arrays, first the one that it writes, and their shapes."""
    op = OPERATORS[name]
    wider = {"k": sizes["K"], "top_k": sizes["K"], "v_pages": sizes["D"]}
    op = dataclasses.replace(op, options={x: wider.get(x, value) for x, value in op.options.items()})
    shapes = {
        x: jax.ShapeDtypeStruct([sizes[a] for a in array.axes], FLOAT if "D" in array.axes else array.dtype)
        for x, array in op.arrays.items()
    }
    written = {op.written: shapes.pop(op.written)} if op.written else {}

    def call(written, others):
        return op.gradient(others) if op.derivative == "reverse" else op(written | others)

    return call, (written, shapes)
