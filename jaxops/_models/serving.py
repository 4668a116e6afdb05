"""Generation for a batch of prompts over one pool of pages.

A step is not jitted whole. It calls one jitted layer again and again, so a layer is compiled once, and sizes
are rounded to a few buckets, so other prompts find the same programs in the compilation cache.
"""

import dataclasses
import math
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

import jaxops
from jaxops._models import decoder, deepseek, sparse_llama
from jaxops._models.indexer import Indexer
from jaxops._models.sampling import NOT_FINITE, Penalty, Sampler, next_tokens

PAGE_SIZE = 64
PREFILL_CHUNK = 256
_SHORT_CHUNK = 64
_LEAST_PAGES = 16
_LATENT_SCALE_BLOCK = 128

# Donation makes these write into the cache's own buffers.
_extend = jax.jit(jaxops.PagedKVCache.extend, donate_argnums=0)
_free = jax.jit(jaxops.PagedKVCache.free, donate_argnums=0)


def stored_as(config: decoder.Config, dtype: DTypeLike) -> dict[str, object]:
    """The arguments of `create` for a cache of this type.

    In 8 bits each head of each token gets a scale. A latent is stored as DeepSeek does, with its rotated
    channels in bfloat16. A TPU would pad such rows to the size of bfloat16 ones, so it gets no scales.
    """
    if jnp.dtype(dtype).itemsize > 1 or jax.default_backend() == "tpu":
        return {"dtype": dtype}
    if isinstance(config, deepseek.Config):
        block = math.gcd(config.latent_dim, _LATENT_SCALE_BLOCK)
        return {"dtype": dtype, "scale_block": block, "wide_channels": config.rope_dim}
    return {"dtype": dtype, "scale_block": config.head_dim}


def prefill_step(
    model: decoder.Model,
    cache: jaxops.PagedKVCache,
    tokens: Array,
    positions: Array,
    counts: Array,
    indexer: Indexer | None = None,
    sampler: Sampler | None = None,
    penalty: Penalty | None = None,
) -> tuple[jaxops.PagedKVCache, Array]:
    """Feeds a chunk of packed prompt tokens, `counts[b]` of them from sequence `b`."""
    cache, x = _forward(model, indexer, cache, tokens, positions, counts)
    return cache, _predict(model._replace(layers=[]), _last_rows(x, counts), cache.lengths, sampler, penalty)


def _forward(
    model: decoder.Model,
    indexer: Indexer | None,
    cache: jaxops.PagedKVCache,
    tokens: Array,
    positions: Array,
    counts: Array,
) -> tuple[jaxops.PagedKVCache, Array]:
    cache, _ = _extend(cache, counts)
    if indexer is None:
        return decoder.forward(model, cache, tokens, positions)
    return sparse_llama.forward(model, indexer, cache, tokens, positions)


@jax.jit
def _last_rows(x: Array, counts: Array) -> Array:
    return x[jnp.cumsum(counts) - 1, None]


@jax.jit
def _predict(
    model: decoder.Model, x: Array, lengths: Array, sampler: Sampler | None, penalty: Penalty | None
) -> Array:
    """The token after each of `x`, `[B, 1, width]`."""
    logits = decoder.logits(model, x[:, 0])
    return next_tokens(logits if penalty is None else penalty.apply(logits), lengths, sampler)


def decode_step(
    model: decoder.Model,
    cache: jaxops.PagedKVCache,
    tokens: Array,
    positions: Array,
    counts: Array,
    indexer: Indexer | None = None,
    sampler: Sampler | None = None,
    penalty: Penalty | None = None,
) -> tuple[jaxops.PagedKVCache, Array]:
    """Feeds `tokens`, `[B, 1]`, to the sequences whose count is 1."""
    cache, x = _forward(model, indexer, cache, tokens, positions, counts)
    return cache, _predict(model._replace(layers=[]), x, cache.lengths, sampler, penalty)


# An accelerator ends a layer of a decode step sooner than Python can start the next.
_whole_decode_step = jax.jit(decode_step, donate_argnames="cache")


class Progress(NamedTuple):
    prompt_tokens: int
    """How many have been fed."""
    ids: list[list[int]]
    """Each sequence's new tokens so far."""
    running: list[bool]


class Batch:
    """Compiles the steps for these prompts; `run` then yields after each step.

    `max_new_tokens` is one limit for all, or one for each prompt. With an `indexer`, attention is sparse in
    prefill and in decode. Without a `sampler`, decoding is greedy. The cache has the model's type unless
    `cache_dtype` names another. An 8-bit one has a scale for each token.
    """

    def __init__(
        self,
        model: decoder.Model,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | Sequence[int],
        stop_ids: Collection[int] = (),
        chunk: int | None = None,
        indexer: Indexer | None = None,
        sampler: Sampler | None = None,
        cache_dtype: DTypeLike | None = None,
        repetition_penalty: float = 1,
    ) -> None:
        self._model = model
        self._indexer = indexer
        self._sampler = sampler
        self._prompts = prompts
        self._limits: list[int] = np.broadcast_to(max_new_tokens, len(prompts)).tolist()
        self._stop_ids = stop_ids
        self.prefill_seconds = self.decode_seconds = 0.0
        self.peak_pages = 0

        self._sequences = _bucket(len(prompts))
        self._prompts_penalty = None
        if repetition_penalty != 1:
            shape = (self._sequences, model.config.vocabulary)
            self._prompts_penalty = Penalty.create(repetition_penalty, prompts, shape)
        self._penalty = self._prompts_penalty
        is_short = sum(map(len, prompts)) <= PREFILL_CHUNK
        self._chunks = _pack(prompts, chunk or (_SHORT_CHUNK if is_short else PREFILL_CHUNK), self._sequences)

        # The pools have room for every sequence at its longest, so `extend` never refuses one.
        longest = [len(prompt) + limit - 1 for prompt, limit in zip(prompts, self._limits, strict=True)]
        pages_each = [-(-length // PAGE_SIZE) for length in longest]
        self.pages = _bucket(max(sum(pages_each), _LEAST_PAGES))
        self.window_pages = None
        if (window := model.config.window) is not None:
            # A window and the step after it can begin and end inside a page.
            most = (window + (chunk or PREFILL_CHUNK)) // PAGE_SIZE + 2
            self.window_pages = _bucket(max(sum(min(x, most) for x in pages_each), _LEAST_PAGES))
            if not model.config.full_layers:
                self.pages = self.window_pages
        self.cache = model.config.create_cache(
            pages=self.pages,
            window_pages=self.window_pages,
            sequences=self._sequences,
            max_len=_bucket(max(*pages_each, _LEAST_PAGES)) * PAGE_SIZE,
            page_size=PAGE_SIZE,
            **stored_as(model.config, cache_dtype or model.embedding.dtype),
        )
        if indexer is not None:
            self.cache = sparse_llama.with_index_keys(model, self.cache)
        self._decode_step = decode_step if jax.default_backend() == "cpu" else _whole_decode_step
        self.choices = self._compile()

    def _compile(self) -> list[jaxops.Choice]:
        """Takes steps that feed nothing, so that the times reported later are of the work alone."""
        whole = self._model, self._indexer
        kinds = list({jax.tree.structure(layer): layer for layer in self._model.layers}.values())
        one_of_each = (
            self._model._replace(layers=kinds),
            self._indexer and dataclasses.replace(self._indexer, layers=self._indexer.layers[: len(kinds)]),
        )
        zeros = np.zeros(self._sequences, np.int32)
        nothing = (zeros[:, None], zeros[:, None], zeros)
        self._step(prefill_step, *one_of_each, *self._chunks[0][:2], zeros)
        self._step(self._decode_step, *one_of_each if self._decode_step is decode_step else whole, *nothing)
        self.cache = _free(self.cache, zeros > 0)
        return jaxops.explain(decode_step, one_of_each[0], self.cache, *nothing, one_of_each[1])

    def run(self) -> Iterator[Progress]:
        """Raises `FloatingPointError` if a running sequence's logits are not finite."""
        self.prefill_seconds = self.decode_seconds = 0.0
        self._penalty = self._prompts_penalty
        ids: list[list[int]] = [[] for _ in self._prompts]
        running = np.arange(self._sequences) < len(ids)  # The other sequences fill the bucket.
        tokens = np.zeros(self._sequences, np.int32)
        lengths = np.zeros(self._sequences, np.int32)
        for *chunk, counts in self._chunks:
            predicted, seconds = self._step(prefill_step, self._model, self._indexer, *chunk, counts)
            self.prefill_seconds += seconds
            tokens = np.where(counts > 0, predicted, tokens)
            lengths = lengths + counts
            yield Progress(int(lengths.sum()), ids, running[: len(ids)].tolist())

        fed = int(lengths.sum())
        while True:
            for b in np.flatnonzero(running):
                if tokens[b] == NOT_FINITE:
                    raise FloatingPointError(
                        f"the logits of prompt {b + 1} are not finite at new token {len(ids[b]) + 1}"
                    )
                ids[b].append(int(tokens[b]))
            ended = [len(x) == n or x[-1] in self._stop_ids for x, n in zip(ids, self._limits, strict=True)]
            finished = running & np.pad(ended, (0, self._sequences - len(ids)))
            if finished.any():
                self.peak_pages = max(self.peak_pages, int(self.cache.pages_used))
                self.cache = _free(self.cache, finished)
                running = running & ~finished
            yield Progress(fed, ids, running[: len(ids)].tolist())
            if not running.any():
                return
            if self._penalty is not None:
                self._penalty = self._penalty.after(tokens)
            inputs = tokens[:, None], lengths[:, None], running.astype(np.int32)
            tokens, seconds = self._step(self._decode_step, self._model, self._indexer, *inputs)
            lengths = lengths + running
            self.decode_seconds += seconds

    def _step(
        self, step: Any, model: decoder.Model, indexer: Indexer | None, *inputs: NDArray[np.int32]
    ) -> tuple[NDArray[np.int32], float]:
        start = time.perf_counter()
        # Accelerators multiply float32 in fewer bits unless they are told not to.
        with jax.default_matmul_precision("highest" if self._model.embedding.dtype == jnp.float32 else None):
            self.cache, predicted = step(model, self.cache, *inputs, indexer, self._sampler, self._penalty)
        return np.asarray(predicted, np.int32), time.perf_counter() - start


def _bucket(size: int) -> int:
    """Rounds up to a power of two and, past 64, where that would waste much, by at most a quarter."""
    power = 1 << (size - 1).bit_length()
    step = power if size <= 64 else power // 8
    return -(-size // step) * step


def _pack(prompts: Sequence[Sequence[int]], size: int, sequences: int) -> list[tuple[NDArray[np.int32], ...]]:
    """The prompts end to end, in chunks of `size` rows: each one's tokens, positions and counts."""
    rows = np.array([(token, i, b) for b, ids in enumerate(prompts) for i, token in enumerate(ids)], np.int32)
    chunks: list[tuple[NDArray[np.int32], ...]] = []
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        tokens, positions, _ = np.pad(part, ((0, size - len(part)), (0, 0))).T
        chunks.append((tokens, positions, np.bincount(part[:, 2], minlength=sequences).astype(np.int32)))
    return chunks
