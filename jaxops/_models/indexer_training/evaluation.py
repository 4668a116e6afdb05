"""Compares an indexer with other ways to pick keys, by the attention mass kept and by perplexity."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

import jaxops
from jaxops._models import decoder, llama
from jaxops._models.indexer import Indexer, Weights, key_range, project, untrained
from jaxops._models.indexer_training import frozen
from jaxops._models.indexer_training.corpus import Tokens

SINKS = 4
CHOICES = ("trained", "untrained", "window", "best")
ATTENTIONS = ("dense", "indexed", "windowed")
_ATTENTION_ROWS, _LOGIT_ROWS = 64, 512  # How many are held at a time.


class Report(NamedTuple):
    mass: NDArray[np.floating]
    """`[layers, CHOICES]`: the share of the dense attention that lies on the picked keys."""
    perplexity: NDArray[np.floating]
    """`[ATTENTIONS]`, each used in every layer."""


def evaluate(model: decoder.Model, indexer: Indexer, tokens: Tokens, advance: Callable[[], None]) -> Report:
    """Calls `advance` after each layer of each sequence. Raises `FloatingPointError` on overflow."""
    config, top_k = model.config, indexer.top_k
    fresh = [untrained(config, index) for index in range(config.layers)]
    mass = np.zeros((config.layers, len(CHOICES)))
    surprise = np.zeros(len(ATTENTIONS))
    positions = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape)
    for row, dense in zip(tokens, frozen.embed(model, tokens, positions), strict=True):
        indexed = windowed = dense
        for index, (layer, weights) in enumerate(zip(model.layers, indexer.layers, strict=True)):
            dense, activations = frozen.dense_layer(config, layer, dense)
            indexed = _sparse_layer(config, top_k, layer, weights, indexed)
            windowed = _sparse_layer(config, top_k, layer, None, windowed)
            mass[index] += np.asarray(_mass(config, top_k, weights, fresh[index], activations))
            advance()
        surprise += [float(_surprise(model, stream.x[0], row)) for stream in (dense, indexed, windowed)]
    if not (np.isfinite(mass).all() and np.isfinite(surprise).all()):
        raise FloatingPointError("the attention or the logits on the held-out text are not finite")
    with np.errstate(over="ignore"):  # A model can be so wrong that its perplexity is past float64's range.
        return Report(mass / len(tokens), np.exp(surprise / len(tokens)))


def window(config: decoder.Config, top_k: int, length: int) -> Array:
    """`[1, length, top_k]`: the first `SINKS` keys that each query sees, and the latest for the rest."""
    start, end = (x[..., None] for x in _visible(config, length))
    slot = jnp.arange(top_k, dtype=jnp.int32)[None, None]
    skipped = jnp.maximum(end - start - top_k, 0)
    indices = start + slot + jnp.where(slot < SINKS, 0, skipped)
    return jnp.where(indices < end, indices, -1)


def _visible(config: decoder.Config, length: int) -> tuple[Array, Array]:
    return key_range(config, jnp.arange(length, dtype=jnp.int32)[None])


def _pick(
    config: decoder.Config, top_k: int, weights: Weights | None, normal: Array, rotation: tuple[Array, Array]
) -> Array:
    """The indexer's keys, or without one the window's."""
    if weights is None:
        return window(config, top_k, normal.shape[1])
    operands = project(weights, normal, rotation)
    visible = _visible(config, normal.shape[1])
    return jaxops.lightning_indexer(*operands, top_k=top_k, key_range=visible, sorted=False)[1]


@functools.partial(jax.jit, static_argnames="top_k")
def _sparse_layer(
    config: decoder.Config, top_k: int, layer: llama.Layer, weights: Weights | None, stream: frozen.Stream
) -> frozen.Stream:
    normal, q, k, v = llama.before_attention(config, layer, *stream)
    attended = jaxops.sparse_attention(q, k, v, _pick(config, top_k, weights, normal, stream.rotation))
    return stream._replace(x=llama.after_attention(config, layer, stream.x, attended))


@functools.partial(jax.jit, static_argnames="top_k")
def _mass(
    config: decoder.Config, top_k: int, trained: Weights, fresh: Weights, seen: frozen.Activations
) -> Array:
    """`[CHOICES]`, averaged over heads and over the queries past the first `top_k`, which keep every key."""
    q = seen.q[0].astype(jnp.float32)
    k = seen.k[0].astype(jnp.float32)
    picks = [_pick(config, top_k, x, seen.normal, seen.rotation)[0] for x in (trained, fresh, None)]
    keys = jnp.arange(len(k), dtype=jnp.int32)

    def of_query(query: tuple[Array, Array, Array, Array]) -> Array:
        heads, picked, start, end = query
        logits = jnp.einsum("ghd,sgd->ghs", heads.reshape(config.kv_heads, -1, config.head_dim), k)
        visible = ((keys >= start) & (keys < end))[None, None]
        p = jax.nn.softmax(jnp.where(visible, logits * config.head_dim**-0.5, -jnp.inf)).mean((0, 1))
        return jnp.append(jnp.where(picked >= 0, p[picked], 0).sum(1), lax.top_k(p, top_k)[0].sum())

    start, end = _visible(config, len(q))
    queries = tuple(x[top_k:] for x in (q, jnp.stack(picks, 1), start[0], end[0]))
    return lax.map(of_query, queries, batch_size=_ATTENTION_ROWS).mean(0)


@jax.jit
def _surprise(model: decoder.Model, x: Array, tokens: Array) -> Array:
    """The mean negative log-probability of each token after the first."""

    def of_token(pair: tuple[Array, Array]) -> Array:
        return -jax.nn.log_softmax(decoder.logits(model, pair[0]).astype(jnp.float32))[pair[1]]

    return lax.map(of_token, (x, jnp.roll(tokens, -1)), batch_size=_LOGIT_ROWS)[:-1].mean()
