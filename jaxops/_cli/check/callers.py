"""Puts a case inside the kinds of program that models write around an operator.

A kernel that is right alone can be wrong there, because XLA decides which buffers it gets. Each program
invites one of XLA's passes: the fusion of neighbouring slices and updates, the merging of equal values, the
choice of layouts, the folding of constants, the unrolling of loops, or offloading to the host.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._cli.cases.inputs import Input
from jaxops._cli.check.case import Case

_STACKED = 3
_CONSTANT_BYTES = 4 << 10  # XLA would take minutes to fold the reference over larger constants.


def _beside_slices(case: Case, *stacks: Array) -> object:
    results = case(*(stack[1] for stack in stacks))
    return jax.tree.map(lambda x: jnp.ones((_STACKED, *x.shape), x.dtype).at[1].set(x), results)


def _under_scan(case: Case, *stacks: Array) -> object:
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


def _under_vmap(case: Case, *stacks: Array) -> object:
    return jax.vmap(case)(*stacks)


def _under_checkpoint(case: Case, *stacks: Array) -> object:
    return _under_scan(dataclasses.replace(case, fn=jax.checkpoint(case.fn)), *stacks)


def _with_repeated_operands(case: Case, *stacks: Array) -> object:
    """Two calls share their first operand, which is also returned. Floats of one shape are one array."""

    def operands(entry: int) -> list[Array]:
        arrays = [stacks[0][0], *(stack[entry] for stack in stacks[1:])]
        first = {_kind(x): x for x in reversed(arrays)}
        return [first[_kind(x)] if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]

    return case(*operands(1)), case(*operands(2)), stacks[0][0]


def _at_odd_offsets(case: Case, *flat: Array) -> object:
    """As when queries are cut from a fused projection. Each result lands one element into a larger array."""
    results = case(*_cut_from(flat, case, 0))
    return jax.tree.map(lambda x: _put(_spacious(x), x, 0), results)


def _at_odd_offsets_in_a_loop(case: Case, *flat: Array) -> object:
    def step(i: Array, buffers: object) -> object:
        return jax.tree.map(lambda buffer, x: _put(buffer, x, i), buffers, case(*_cut_from(flat, case, i)))

    results = jax.eval_shape(case, *(x.spec("") for x in case.inputs))
    buffers = lax.fori_loop(0, _STACKED, step, jax.tree.map(_spacious, results))
    return jax.tree.map(lambda buffer, x: buffer[1:].reshape(_STACKED, *x.shape), buffers, results)


def _cut_from(flat: tuple[Array, ...], case: Case, entry: Array | int) -> list[Array]:
    pairs = zip(flat, case.inputs, strict=True)
    return [
        lax.dynamic_slice_in_dim(whole, 1 + entry * x.size, x.size).reshape(x.shape) for whole, x in pairs
    ]


def _spacious(x: Array) -> Array:
    """Without the barrier, XLA would pad a result in place of writing it into this."""
    return lax.optimization_barrier(jnp.ones(1 + _STACKED * x.size, x.dtype))


def _put(buffer: Array, x: Array, entry: Array | int) -> Array:
    return lax.dynamic_update_slice_in_dim(buffer, x.ravel(), 1 + entry * x.size, 0)


def _transposed(case: Case, *stacks: Array) -> object:
    """The operands arrive with their axes reversed, and the results leave so."""
    return jax.tree.map(jnp.transpose, case(*(stack[..., 1].T for stack in stacks)))


def _on_constants(case: Case, *stacks: Array) -> object:
    """Small operands are part of the program. Two calls get the same zeros, which one may write over."""
    rng = np.random.default_rng(1)
    _, *others = (
        jnp.asarray(x.on_host(rng)) if x.nbytes <= _CONSTANT_BYTES else stack[0]
        for x, stack in zip(case.inputs, stacks, strict=True)
    )
    zeros = jnp.zeros_like(stacks[0][0])
    return case(zeros, *others), case(zeros, *(stack[1] for stack in stacks[1:])), case(stacks[0][2], *others)


def _under_cond(case: Case, *stacks: Array) -> object:
    """Each branch is taken once. The first operand outlives the call."""

    def step(is_first: Array, arrays: tuple[Array, ...]) -> tuple[Array, object]:
        results = lax.cond(is_first, case, lambda *_: case(*(stack[0] for stack in stacks)), *arrays)
        return ~is_first, (results, arrays[0])

    return lax.scan(step, jnp.bool_(True), stacks)[1]


def _unrolled(case: Case, *stacks: Array) -> object:
    """Loops with two calls a trip. Each uses only one result: the first, or the last."""

    def loop(used: int) -> Array:
        return lax.scan(lambda _, xs: (None, jax.tree.leaves(case(*xs))[used]), None, stacks, unroll=2)[1]

    return loop(0), loop(-1)


def _offloaded(case: Case, *stacks: Array) -> object:
    """The operands come from the host's memory, and the results go there, as offloaded activations do."""

    def through_host(arrays: object) -> Sequence[Array]:
        on_host = lax.optimization_barrier(jax.device_put(arrays, jax.memory.Space.Host))
        return jax.device_put(on_host, jax.memory.Space.Device)

    return through_host(case(*through_host([stack[1] for stack in stacks])))


def _kind(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _stacked(x: Input) -> Input:
    return Input((_STACKED, *x.shape), x.dtype, lambda rng, _: [x.on_host(rng) for _ in range(_STACKED)])


def _flat_after_one_element(x: Input) -> Input:
    return Input((1 + _STACKED * x.size,), x.dtype, lambda rng, _: np.insert(_stacked(x).on_host(rng), 0, 0))


def _stacked_in_reverse(x: Input) -> Input:
    return Input((*x.shape[::-1], _STACKED), x.dtype, lambda rng, _: _stacked(x).on_host(rng).T)


# Each program, and the form in which it takes several draws of an input.
_PROGRAMS: dict[str, tuple[Callable[..., object], Callable[[Input], Input]]] = {
    "beside-slices": (_beside_slices, _stacked),
    "at-odd-offsets": (_at_odd_offsets, _flat_after_one_element),
    "at-odd-offsets-in-a-loop": (_at_odd_offsets_in_a_loop, _flat_after_one_element),
    "under-scan": (_under_scan, _stacked),
    "in-place": (_in_place, _stacked),
    "under-vmap": (_under_vmap, _stacked),
    "under-checkpoint": (_under_checkpoint, _stacked),
    "under-cond": (_under_cond, _stacked),
    "unrolled": (_unrolled, _stacked),
    "repeated-operands": (_with_repeated_operands, _stacked),
    "constants": (_on_constants, _stacked),
    "transposed": (_transposed, _stacked_in_reverse),
    "offloaded": (_offloaded, _stacked),
}


def inside_callers(case: Case) -> dict[str, Case]:
    """`checkpoint` changes only a backward pass, so a case without one leaves it out."""
    return {
        name: dataclasses.replace(
            case,
            fn=functools.partial(program, case),
            inputs=tuple(map(form, case.inputs)),
            differentiated=0,
            donated=program is _in_place,
        )
        for name, (program, form) in _PROGRAMS.items()
        if case.differentiated or program is not _under_checkpoint
    }
