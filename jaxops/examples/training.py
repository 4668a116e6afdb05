"""Trains each layer's indexer to predict that layer's attention: on every key, then on those it picks."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jax import Array

import jaxops
from jaxops._cli import CommandError
from jaxops.examples import frozen, llama
from jaxops.examples.corpus import Corpus
from jaxops.examples.indexer import Weights, key_range, project, untrained

_SPARSE_SHARE = 1 / 8
# Adam moves every entry about as far, so the projection's rate is divided by the root of its width.
_PROJECTION_RATE, _VECTOR_RATE = 0.12, 0.04
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.95))


class Trained(NamedTuple):
    weights: Weights
    losses: list[float]
    """Of each step."""


class _Spread(NamedTuple):
    """Of a layer's input. Its mean is large and its size differs by layer, so training takes both out."""

    mean: Array
    deviation: Array


def warmup_steps(steps: int) -> int:
    return steps - math.ceil(steps * _SPARSE_SHARE) if steps > 1 else steps


def train(
    model: llama.Model, corpus: Corpus, top_k: int, steps: int, advance: Callable[[], None]
) -> Iterator[Trained]:
    """Yields each layer's indexer in turn. Calls `advance` after each sequence and each step."""
    streams = list(frozen.embed(model, corpus.training, corpus.positions))
    for index, layer in enumerate(model.layers):
        examples = []
        for i, stream in enumerate(streams):
            streams[i], activations = jax.block_until_ready(frozen.dense_layer(model.config, layer, stream))
            examples.append(activations)
            advance()
        yield train_layer(model.config, index, examples, top_k, steps, advance)


def train_layer(
    config: llama.Config,
    index: int,
    examples: Sequence[frozen.Activations],
    top_k: int,
    steps: int,
    advance: Callable[[], None],
) -> Trained:
    weights, spread, random = untrained(config, index), _measure(examples), np.random.default_rng(index)
    state, losses = _ADAM.init(weights), []
    order = np.concatenate([random.permutation(len(examples)) for _ in range(0, steps, len(examples))])
    for step in range(steps):
        # The rate climbs for a twentieth of the steps, holds, and falls towards 0 over the last 60%.
        rate = min((step + 1) / (0.05 * steps), 1.0, (steps - step) / (0.6 * steps))
        selected = None if step < warmup_steps(steps) else top_k
        weights, state, loss = _step(config, selected, weights, state, spread, examples[order[step]], rate)
        losses.append(float(loss))
        if not math.isfinite(losses[-1]):
            raise CommandError(f"the loss of layer {index} is {losses[-1]}; are the model's weights finite?")
        advance()
    return Trained(_for_raw_input(weights, spread), losses)


def loss(config: llama.Config, top_k: int | None, weights: Weights, example: frozen.Activations) -> Array:
    """The mean KL divergence from the attention to the indexer, over the `top_k` keys picked or over all."""
    operands = project(weights, example.normal, example.rotation)
    visible = key_range(config, jnp.arange(example.q.shape[1], dtype=jnp.int32)[None])
    # With the dense attention's `lse`, a head counts only for the mass that it has on the picked keys.
    target = (example.q, example.k)
    if top_k is None:
        return jaxops.indexer_warmup_loss(*operands, *target, lse=example.lse, key_range=visible).mean()
    scores, indices = jaxops.lightning_indexer(*operands, top_k=top_k, key_range=visible, sorted=False)
    return jaxops.indexer_kl_loss(scores, indices, *target, lse=example.lse).mean()


@functools.partial(jax.jit, static_argnames="top_k")
def _step(
    config: llama.Config,
    top_k: int | None,
    weights: Weights,
    state: optax.OptState,
    spread: _Spread,
    example: frozen.Activations,
    rate: float,
) -> tuple[Weights, optax.OptState, Array]:
    normal = example.normal.astype(jnp.float32)
    example = example._replace(normal=(normal - spread.mean[None, None]) / spread.deviation)
    value, gradients = jax.value_and_grad(functools.partial(loss, config, top_k))(weights, example)
    directions, state = _ADAM.update(gradients, state)
    rates = [_PROJECTION_RATE / config.width**0.5 if x.ndim == 2 else _VECTOR_RATE for x in weights]
    updates = Weights(*(-rate * own * x for own, x in zip(rates, directions, strict=True)))
    return optax.apply_updates(weights, updates), state, value


def _measure(examples: Sequence[frozen.Activations]) -> _Spread:
    def inputs() -> Iterator[np.ndarray]:
        return (np.asarray(example.normal, np.float32)[0] for example in examples)

    mean = np.mean([x.mean(0) for x in inputs()], 0)
    deviation = np.mean([np.square(x - mean).mean() for x in inputs()]) ** 0.5
    return _Spread(jnp.asarray(mean, jnp.float32), jnp.asarray(deviation or 1, jnp.float32))


@jax.jit
def _for_raw_input(weights: Weights, spread: _Spread) -> Weights:
    projection = weights.projection / spread.deviation
    bias = weights.bias - jnp.matmul(projection, spread.mean, precision="highest")
    return weights._replace(projection=projection, bias=bias)
