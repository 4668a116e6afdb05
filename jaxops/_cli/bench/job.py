"""A jax function with its arrays, from which a case gets our contenders, its baselines and its reference."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

import jaxops
from jaxops._cli.bench.case import Builder, Case, Contender
from jaxops._core.jax_internals import CPU_MULTIPLIES_BFLOAT16
from jaxops._core.target import find_target
from jaxops._dispatch.operator import KERNELS, OPERATORS
from jaxops._dispatch.tuning import sweep


@dataclasses.dataclass(frozen=True)
class Job:
    """Calling it compiles `fn` for `args` and returns the contender, so it is a `Builder`."""

    fn: Callable[..., object]
    args: Sequence[object]
    as_result: Callable[[Any], ArrayLike] = lambda result: result
    """Makes the one array that is compared."""
    donate: bool = False
    """Whether each run takes the result of the one before as its first argument."""
    dout: Array | None = None
    """With this cotangent only the backward pass is timed, for every argument but the last."""
    implementation: jaxops.Implementation | None = None

    def __call__(self) -> Contender:
        fn, args = self._timed_part()
        jitted = jax.jit(fn, donate_argnums=(0,) * self.donate)
        jitted.lower(*args).compile()  # Now, beside the other contenders. A run finds it in jit's cache.
        if not self.donate:
            return Contender(lambda: jitted(*args), as_result=self.as_result)
        state = jax.tree.map(jnp.copy, args[0])

        def run() -> object:
            nonlocal state
            state = jitted(state, *args[1:])
            return state

        return Contender(run, as_result=self.as_result)

    def by(self, fn: Callable[..., object], args: Sequence[object] | None = None) -> Self:
        """The same job done by another function, which may take its arrays in another form."""
        return dataclasses.replace(self, fn=fn, args=self.args if args is None else args)

    def on(self, implementation: jaxops.Implementation) -> Self:
        return dataclasses.replace(self, implementation=implementation)

    def expected(self) -> ArrayLike:
        fn, args = self.on("reference")._timed_part()
        return self.as_result(jax.jit(fn)(*args))

    def for_comparison(self) -> Contender:
        """In a case whose job is another, this is held to its own reference."""
        return dataclasses.replace(self(), expected=self.expected)

    def ours(self) -> dict[str, Builder]:
        """The automatic choice, then the other implementations that are meant to be fast on this device."""
        choice = self.first_choice()
        operator, platform = OPERATORS[choice.operator], jax.default_backend()
        kernels = [name for name in KERNELS if name == platform and operator.has_kernel(name)]
        rows: dict[str, Builder] = {f"jaxops {choice.implementation}*": self.on(choice.implementation)}
        for name in (*kernels, "xla"):
            if name != choice.implementation:
                rows[f"jaxops {name}"] = self.on(name)
        if find_target().is_hopper and operator.multiplies:
            rows["jaxops gpu, portable"] = self.on(jaxops.Tuned("gpu", portable=1))
        return rows

    def first_choice(self) -> jaxops.Choice:
        """The automatic choice for the first operator that the job calls."""
        return jaxops.explain(self.fn, *self.args)[0]

    def _named(self, *args: object) -> object:
        if self.implementation is None:
            return self.fn(*args)
        precision = "highest" if self.implementation == "reference" else None
        with jaxops.use_implementation(self.implementation), jax.default_matmul_precision(precision):
            return self.fn(*args)

    def _timed_part(self) -> tuple[Callable[..., object], Sequence[object]]:
        def fn(*args: object) -> object:
            return self._named(*args)

        if self.dout is None:
            return fn, self.args
        # The forward pass runs now, and saves what it likes.
        _, pull_back = jax.jit(functools.partial(forward_pass, fn))(*self.args)
        return backward_pass, (pull_back, self.dout)


def forward_pass(fn: Callable[..., object], *args: object) -> tuple[object, object]:
    """Returns the result, and the function that gives the gradients of every argument but the last."""
    return jax.vjp(lambda *floats: fn(*floats, args[-1]), *args[:-1])


def backward_pass(pull_back: Callable[[Array], object], dout: Array) -> object:
    return pull_back(dout)


def swept(case: Case, platform: str) -> Case:
    """The device's own implementation, and then that with each combination of its settings."""
    wanted = next((name for name in ("gpu", "tpu") if name == platform), "xla")
    for label, job in case.contenders.items():
        if isinstance(job, Job) and job.implementation == wanted:
            tuned = {f"jaxops.{x}": job.on(x) for x in sweep(wanted, job.first_choice().operator)}
            return dataclasses.replace(case, contenders={label: job, **tuned} if tuned else {})
    return dataclasses.replace(case, contenders={})


def first(results: Sequence[Array]) -> Array:
    return results[0]


def flattened(arrays: object) -> Array:
    return jnp.concatenate([x.astype(jnp.float32).ravel() for x in jax.tree.leaves(arrays)])


def gradients(loss_and_gradients: tuple[Array, object]) -> Array:
    return flattened(loss_and_gradients[1])


def multiplied_as(x: Array) -> Array:
    """`x` in a type that a baseline's products can take on this device."""
    return x if CPU_MULTIPLIES_BFLOAT16 or jax.default_backend() != "cpu" else x.astype(jnp.float32)


def in_a_row(attend: Callable[..., object], times: int) -> Callable[..., object]:
    """Each result is the next call's queries. One short call alone would time the host, not the device."""
    return lambda q, *others: functools.reduce(lambda q, _: attend(q, *others), range(times), q)


def over_chunks(
    fn: Callable[..., Array], size: int, *arrays: Array, policy: Callable[..., bool] | None = None
) -> Array:
    """`fn` of `size` queries of the `[1, T, ...]` arrays at a time, under `jax.checkpoint`."""
    chunks = [x.reshape(-1, 1, min(size, x.shape[1]), *x.shape[2:]) for x in arrays]
    results = lax.map(jax.checkpoint(lambda chunk: fn(*chunk), policy=policy), chunks)
    return results.reshape(1, -1, *results.shape[3:])
