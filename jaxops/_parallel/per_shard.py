"""Makes an implementation, which knows one device and no mapped axis, work under `vmap` and on any mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxops._dispatch.choice import Plan
from jaxops._parallel.axes import Axes, FlatFunction
from jaxops._parallel.batching import batched
from jaxops._parallel.sharding import formula_on_shards, on_shards, sharded_like


def spread(
    plan: Plan, fn: Callable[..., Any], results: str | tuple[str, ...], /, **labels: str
) -> Callable[..., Any]:
    """Wraps `fn`, whose arguments have these `labels` in order; `_axes` says what they mean.

    Each argument is an array, a `Pool` or None, and `fn` must close over no traced value. An operator with
    a cache names its index `layer`. Use this inside a derivative rule and after the `checked` calls: neither
    differentiation nor `checkify` sees into it, unless the plan is the reference.
    """
    wanted = (results,) if isinstance(results, str) else results

    def run(*operands: Any) -> Any:
        arrays, tree = jax.tree.flatten(operands)
        given = {name: x for name, x in zip(labels, operands, strict=True) if x is not None}
        leaves = dict(zip(given, arrays, strict=True))
        axes = Axes.of(plan.operator, {name: (labels[name], x) for name, x in leaves.items()}, wanted)

        def flat(*arrays: Array) -> list[Array]:
            # 64-bit mode would widen positions and Python numbers, which no kernel can take.
            with jax.enable_x64(jax.config.jax_enable_x64 and any(x.dtype.itemsize > 4 for x in arrays)):
                return jax.tree.leaves(fn(*jax.tree.unflatten(tree, arrays)))

        def restore(result: str, x: Array) -> Any:
            if not result.startswith("="):
                return x
            return jax.tree.map(functools.partial(sharded_like, x), given[result[1:]])

        place = formula_on_shards if plan.implementation == "reference" else _with_vmap_rule
        out = tuple(map(restore, wanted, place(axes, flat, *arrays)))
        return out[0] if isinstance(results, str) else out

    return run


def spread_rows(
    plan: Plan, fn: Callable[..., Any], results: tuple[str, ...], /, **labels: str
) -> Callable[..., tuple[Array, ...]]:
    """`spread` for an `fn` that takes an optional leading axis, which `vmap` can then fill.

    That axis is `B` in the labels, and the arguments come without it.
    """

    def each(change: Callable[[Array], Array], operands: tuple[Any, ...]) -> list[Any]:
        pairs = zip(labels.values(), operands, strict=True)
        return [jax.tree.map(change, x) if axes.startswith("B") else x for axes, x in pairs]

    def on_shard(*operands: Any) -> Any:
        if len(operands[0]) > 1:
            return fn(*operands)
        # A kernel chooses its tiles by the shape, so it must see the one that its `support` saw.
        return jax.tree.map(lambda y: y[None], fn(*each(lambda x: x[0], operands)))

    run = spread(plan, on_shard, results, **labels)
    return lambda *operands: tuple(y[0] for y in run(*each(lambda x: x[None], operands)))


def _with_vmap_rule(axes: Axes, fn: FlatFunction, *arrays: Array) -> list[Array]:
    """The rule stands outside the sharding, because the mapped axis may itself be sharded."""

    def rule(_: int, mapped: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        stacked = functools.partial(batched, axes, fn, mapped)
        return _with_vmap_rule(axes.under_vmap(mapped), stacked, *arrays), [True] * len(axes.results)

    call = jax.custom_batching.custom_vmap(lambda *arrays: on_shards(axes, fn, *arrays))
    call.def_vmap(rule)
    return call(*arrays)
