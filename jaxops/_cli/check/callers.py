"""Puts a case inside the kinds of program that models write around an operator.

A kernel that is right alone can be wrong there, because XLA fuses neighbouring slices and updates into it,
and gives equal operands one buffer. Each program takes a stack of every input.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._cli.cases.inputs import Input
from jaxops._cli.check.case import Case

_STACKED = 3


def _beside_slices(case: Case, *stacks: Array) -> Any:
    results = case(*(stack[1] for stack in stacks))
    return jax.tree.map(lambda x: jnp.ones((_STACKED, *x.shape), x.dtype).at[1].set(x), results)


def _under_scan(case: Case, *stacks: Array) -> Any:
    return lax.scan(lambda _, arrays: (None, case(*arrays)), None, stacks)[1]


def _in_place(case: Case, *stacks: Array) -> list[Array]:
    """A loop that writes each result over an input of its shape and type, where there is one."""
    buffers: list[Array] = list(stacks)
    places: list[int] = []
    for result in jax.tree.leaves(jax.eval_shape(functools.partial(_under_scan, case), *stacks)):
        alike = (i for i, x in enumerate(stacks) if _kind(x) == _kind(result) and i not in places)
        places.append(next(alike, len(buffers)))
        if places[-1] == len(buffers):
            buffers.append(jnp.zeros(result.shape, result.dtype))

    def step(i: Array, buffers: list[Array]) -> list[Array]:
        results = case(*(x[i] for x in buffers[: len(stacks)]))
        written = dict(zip(places, jax.tree.leaves(results), strict=True))
        return [x.at[i].set(written[place]) if place in written else x for place, x in enumerate(buffers)]

    return lax.fori_loop(0, _STACKED, step, buffers)


def _under_vmap(case: Case, *stacks: Array) -> Any:
    return jax.vmap(case)(*stacks)


def _under_checkpoint(case: Case, *stacks: Array) -> Any:
    return _under_scan(dataclasses.replace(case, fn=jax.checkpoint(case.fn)), *stacks)


def _with_repeated_operands(case: Case, *stacks: Array) -> Any:
    """Two calls share their first operand, which is also returned. Floats of one shape are one array."""

    def operands(entry: int) -> list[Array]:
        arrays = [stacks[0][0], *(stack[entry] for stack in stacks[1:])]
        first = {_kind(x): x for x in reversed(arrays)}
        return [first[_kind(x)] if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]

    return case(*operands(1)), case(*operands(2)), stacks[0][0]


def _kind(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _stacked(x: Input) -> Input:
    return Input((_STACKED, *x.shape), x.dtype, lambda rng, _: [x.on_host(rng) for _ in range(_STACKED)])


_PROGRAMS: dict[str, Callable[..., Any]] = {
    "beside-slices": _beside_slices,
    "under-scan": _under_scan,
    "in-place": _in_place,
    "under-vmap": _under_vmap,
    "under-checkpoint": _under_checkpoint,
    "repeated-operands": _with_repeated_operands,
}


def inside_callers(case: Case) -> dict[str, Case]:
    """`checkpoint` changes only a backward pass, so a case without one leaves it out."""
    return {
        name: dataclasses.replace(
            case,
            fn=functools.partial(program, case),
            inputs=tuple(map(_stacked, case.inputs)),
            differentiated=0,
            donated=program is _in_place,
        )
        for name, program in _PROGRAMS.items()
        if case.differentiated or program is not _under_checkpoint
    }
