"""Makes a function that knows one device and no mapped axis work under `vmap` and on any mesh.

Use these inside a derivative rule and after the `checked` calls. Neither differentiation nor `checkify` sees
into them, unless the function `is_reference`: plain jnp, which JAX can transform by itself.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxops._core.args.record import GATHERED, JOINT, Record, ResultAxes, RowsRecord
from jaxops._core.pool import Pool
from jaxops._parallel.axes import Axes, FlatFunction
from jaxops._parallel.batching import batched
from jaxops._parallel.ring import Travel
from jaxops._parallel.sharding import on_shards, reference_on_shards, sharded_like

Args = TypeVar("Args", bound=Record)
Result = TypeVar("Result")


def run_per_shard(
    operator: str, fn: Callable[[Args], Result], args: Args, is_reference: bool, travel: Travel | None = None
) -> Result:
    """`fn(args)`, by the labels that the record carries."""
    labels = args.operand_axes()
    operands, record = jax.tree.flatten(args, is_leaf=lambda x: x is None or isinstance(x, Pool))

    def on_shard(*operands: Any) -> Result:
        return fn(jax.tree.unflatten(record, operands).on_one_device())

    if isinstance(args, RowsRecord):
        return _per_shard_of_rows(operator, on_shard, labels, args.result_axes, is_reference)(*operands)
    return per_shard(operator, on_shard, labels, args.result_axes, is_reference, travel)(*operands)


def per_shard(
    operator: str,
    fn: Callable[..., Any],
    labels: dict[str, str],
    results: ResultAxes,
    is_reference: bool,
    travel: Travel | None = None,
) -> Callable[..., Any]:
    """Wraps `fn`, whose arguments have these names and `labels` in order.

    Each argument is an array, a `Pool` or None, and `fn` must close over no traced value. An operator with
    a cache names its index `layer`.
    """
    if is_reference:  # A formula knows nothing of other devices.
        travel = None
        whole = str.maketrans(dict.fromkeys(JOINT, GATHERED))
        labels = {name: text.translate(whole) for name, text in labels.items()}
        results = jax.tree.map(lambda text: text if text.startswith("=") else text.translate(whole), results)
    result_labels, result_tree = jax.tree.flatten(results)

    def run(*operands: Any) -> Any:
        arrays, tree = jax.tree.flatten(operands)
        given = {name: x for name, x in zip(labels, operands, strict=True) if x is not None}
        labelled = {name: (labels[name], x) for name, x in zip(given, arrays, strict=True)}

        def flat(*arrays: Array) -> list[Array]:
            # 64-bit mode would widen positions and Python numbers, which no kernel can take.
            with jax.enable_x64(jax.config.jax_enable_x64 and any(x.dtype.itemsize > 4 for x in arrays)):
                return jax.tree.leaves(fn(*jax.tree.unflatten(tree, arrays)))

        def restore(result: str, x: Array) -> Any:
            if not result.startswith("="):
                return x
            return jax.tree.map(functools.partial(sharded_like, x), given[result[1:]])

        place = reference_on_shards if is_reference else _with_vmap_rule
        out = place(Axes.of(operator, labelled, result_labels, travel), flat, *arrays)
        return jax.tree.unflatten(result_tree, map(restore, result_labels, out))

    return run


def _per_shard_of_rows(
    operator: str, fn: Callable[..., Any], labels: dict[str, str], results: ResultAxes, is_reference: bool
) -> Callable[..., Any]:
    """`per_shard` for arguments that come without the axis `B` that their labels start with."""

    def each(change: Callable[[Array], Array], operands: tuple[Any, ...]) -> list[Any]:
        pairs = zip(labels.values(), operands, strict=True)
        return [jax.tree.map(change, x) if axes.startswith("B") else x for axes, x in pairs]

    def on_shard(*operands: Any) -> Any:
        if len(operands[0]) > 1:
            return fn(*operands)
        # A kernel chooses its tiles by the shape, so it must see the one that its `support` saw.
        return jax.tree.map(lambda y: y[None], fn(*each(lambda x: x[0], operands)))

    run = per_shard(operator, on_shard, labels, results, is_reference)
    return lambda *operands: jax.tree.map(lambda y: y[0], run(*each(lambda x: x[None], operands)))


def _with_vmap_rule(axes: Axes, fn: FlatFunction, *arrays: Array) -> list[Array]:
    """The rule stands outside the sharding, because the mapped axis may itself be sharded."""

    def rule(_: int, mapped: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        stacked = functools.partial(batched, axes, fn, mapped)
        return _with_vmap_rule(axes.under_vmap(mapped), stacked, *arrays), [True] * len(axes.results)

    call = jax.custom_batching.custom_vmap(lambda *arrays: on_shards(axes, fn, *arrays))
    call.def_vmap(rule)
    return call(*arrays)
