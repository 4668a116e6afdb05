"""From logits to the next token: the likeliest, or a draw at a temperature from the likeliest few."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

NOT_FINITE = -1
"""What stands in the place of a token if its logits are not finite."""

_ONE_AS_BITS = int(np.float32(1).view(np.int32))


class Penalty(NamedTuple):
    """The repetition penalty (https://arxiv.org/abs/1909.05858), in the form that transformers gives it."""

    factor: ArrayLike
    seen: Array
    """`[B, vocabulary]`: whether a token is in the sequence's prompt or answer."""

    @classmethod
    def create(cls, factor: float, prompts: Sequence[Sequence[int]], shape: tuple[int, int]) -> "Penalty":
        seen = np.zeros(shape, bool)
        for row, prompt in enumerate(prompts):
            seen[row, list(prompt)] = True
        # Past these bounds a logit would overflow, and the likeliest token no longer changes.
        return cls(np.float32(min(max(factor, 1e-20), 1e20)), jnp.asarray(seen))

    @jax.jit
    def after(self, tokens: Array) -> "Penalty":
        """With one more token in each sequence."""
        return self._replace(seen=self.seen.at[jnp.arange(len(tokens)), tokens].set(True))

    def apply(self, logits: Array) -> Array:
        wide = logits.astype(jnp.float32)
        return jnp.where(self.seen, jnp.where(wide < 0, wide * self.factor, wide / self.factor), wide)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Its settings but `top_k` are traced, so other values compile nothing."""

    key: Array
    temperature: ArrayLike
    top_p: ArrayLike | None
    top_k: int = dataclasses.field(metadata={"static": True})
    """0 is every token."""

    @classmethod
    def create(cls, seed: int, temperature: float, top_p: float, top_k: int = 0) -> "Sampler":
        key = jax.random.wrap_key_data(
            jnp.asarray(np.array(divmod(seed, 2**32), np.uint32)), impl="threefry2x32"
        )
        # Past these bounds float32 would divide by 0 or infinity, and the draws no longer change.
        bounded = np.float32(min(max(temperature, 1e-30), 1e30))
        return cls(key, bounded, np.float32(top_p) if top_p < 1 else None, top_k)


def next_tokens(logits: Array, lengths: Array, sampler: Sampler | None) -> Array:
    """A token for each row of `logits`, `[B, vocabulary]`. Without a sampler it is the likeliest.

    A draw's randomness follows from the seed, the row and its sequence's length, so it does not depend on
    how the prompts were cut into steps.
    """
    tokens = logits.argmax(-1)  # It takes a NaN for the largest.
    largest = jnp.take_along_axis(logits, tokens[:, None], -1)
    if sampler is not None:
        wide = logits.astype(jnp.float32)
        if 0 < sampler.top_k < wide.shape[-1]:  # Tokens that tie with the last are in too.
            wide = jnp.where(wide < lax.top_k(wide, sampler.top_k)[0].min(-1, keepdims=True), -jnp.inf, wide)
        scores = (wide - largest.astype(jnp.float32)) / sampler.temperature
        tokens = jax.vmap(_draw, (None, 0, 0, 0))(sampler, scores, jnp.arange(len(scores)), lengths)
    return jnp.where(jnp.isfinite(largest[:, 0]), tokens, NOT_FINITE)


def _draw(sampler: Sampler, scores: Array, row: Array, length: Array) -> Array:
    if sampler.top_p is not None:
        scores = jnp.where(_nucleus(jnp.exp(scores), sampler.top_p), scores, -jnp.inf)
    return jax.random.categorical(jax.random.fold_in(jax.random.fold_in(sampler.key, row), length), scores)


def _nucleus(weights: Array, top_p: ArrayLike) -> Array:
    """The fewest of the largest `weights`, which are at most 1, that make up `top_p` of their sum.

    Those that tie with the last are in too. Positive floats are ordered as their bits are, so the least
    weight is found a bit at a time, which costs far less than sorting a vocabulary.
    """
    bits = lax.bitcast_convert_type(weights, jnp.int32)
    wanted = top_p * weights.sum()

    def try_bit(i: Array, least: Array) -> Array:
        raised = least | (jnp.int32(1 << 29) >> i)
        is_enough = jnp.where(bits >= raised, weights, 0).sum() >= wanted
        return jnp.where(is_enough & (raised <= _ONE_AS_BITS), raised, least)

    return bits >= lax.fori_loop(jnp.int32(0), jnp.int32(30), try_bit, jnp.int32(0))
