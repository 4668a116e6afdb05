"""Greedy generation for a batch of prompts over one pool of pages."""

import functools
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops._models import llama, sparse_llama
from jaxops._models.indexer import Indexer

PAGE_SIZE = 64
PREFILL_CHUNK = 256
NOT_FINITE = -1
"""What a step gives in the place of a token if its logits are not finite."""

# Donation makes these write into the cache's own buffers.
_extend = jax.jit(jaxops.PagedKVCache.extend, donate_argnums=0)
_free = jax.jit(jaxops.PagedKVCache.free, donate_argnums=0)


def prefill_step(
    model: llama.Model,
    cache: jaxops.PagedKVCache,
    tokens: Array,
    positions: Array,
    counts: Array,
    indexer: Indexer | None = None,
) -> tuple[jaxops.PagedKVCache, Array]:
    """Feeds a chunk of packed prompt tokens, `counts[b]` of them from sequence `b`.

    A chunk has enough work to hide a dispatch per layer, so it is not jitted whole: that way all layers
    share one compilation.
    """
    cache, _ = _extend(cache, counts)
    if indexer is None:
        cache, x = llama.forward(model, cache, tokens, positions)
    else:
        owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        owners = np.pad(owners, (0, len(tokens) - len(owners)), constant_values=-1)
        cache, x = sparse_llama.forward(model, indexer, cache, tokens, positions, jnp.asarray(owners))
    return cache, _predict_after(model, x, counts)


@jax.jit
def _predict_after(model: llama.Model, x: Array, counts: Array) -> Array:
    return _greedy(llama.logits(model, x[jnp.cumsum(counts) - 1]))


def _greedy(logits: Array) -> Array:
    """`argmax` alone would take the first NaN or infinity for the best token."""
    best = logits.argmax(-1)
    return jnp.where(jnp.isfinite(jnp.take_along_axis(logits, best[:, None], -1)[:, 0]), best, NOT_FINITE)


@functools.partial(jax.jit, donate_argnames="cache")
def decode_step(
    model: llama.Model,
    cache: jaxops.PagedKVCache,
    tokens: Array,
    running: Array,
    indexer: Indexer | None = None,
) -> tuple[jaxops.PagedKVCache, Array]:
    """Feeds one token to each running sequence."""
    positions = cache.lengths
    cache, _ = cache.extend(running.astype(jnp.int32))
    if indexer is None:
        cache, x = llama.forward(model, cache, tokens[:, None], positions[:, None])
    else:
        owners = jnp.where(running, jnp.arange(len(running), dtype=jnp.int32), -1)
        cache, x = sparse_llama.forward(model, indexer, cache, tokens[:, None], positions[:, None], owners)
    return cache, _greedy(llama.logits(model, x[:, 0]))


class Progress(NamedTuple):
    prompt_tokens: int
    """How many have been fed."""
    ids: list[list[int]]
    """Each sequence's new tokens so far."""
    running: list[bool]


class Batch:
    """Compiles the steps for these prompts; `run` then yields after each step.

    With an `indexer`, attention is sparse in prefill and in decode.
    """

    def __init__(
        self,
        model: llama.Model,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        stop_ids: Collection[int] = (),
        chunk: int = PREFILL_CHUNK,
        indexer: Indexer | None = None,
    ) -> None:
        self._model = model
        self._indexer = indexer
        self._prompts = prompts
        self._max_new_tokens = max_new_tokens
        self._stop_ids = stop_ids
        self.prefill_seconds = self.decode_seconds = 0.0
        self.peak_pages = 0

        # The pool has room for every sequence at its longest, so `extend` never refuses one.
        longest = [len(prompt) + max_new_tokens - 1 for prompt in prompts]
        self.pages = sum(-(-n // PAGE_SIZE) for n in longest)
        self.cache = jaxops.PagedKVCache.create(
            layers=model.config.layers,
            pages=self.pages,
            sequences=len(prompts),
            max_len=max(longest),
            kv_heads=model.config.kv_heads,
            head_dim=model.config.head_dim,
            page_size=PAGE_SIZE,
            dtype=model.embedding.dtype,
        )
        if indexer is not None:
            self.cache = sparse_llama.with_index_keys(model, self.cache)
        self._chunks = _pack(prompts, chunk)

        # Steps that feed nothing compile everything, so that the times reported later are of the work alone.
        zeros = np.zeros(len(prompts), np.int32)
        nobody = np.zeros(len(prompts), bool)
        self._step(prefill_step, *self._chunks[0][:2], zeros)
        self._step(decode_step, zeros, nobody)
        self.cache = _free(self.cache, nobody)
        self.choices = jaxops.explain(decode_step, model, self.cache, zeros, nobody, indexer)

    def run(self) -> Iterator[Progress]:
        """Raises `FloatingPointError` if a running sequence's logits are not finite."""
        self.prefill_seconds = self.decode_seconds = 0.0
        ids: list[list[int]] = [[] for _ in self._prompts]
        running = np.ones(len(ids), bool)
        tokens = np.zeros(len(ids), np.int32)
        fed = 0
        for *chunk, counts in self._chunks:
            predicted, seconds = self._step(prefill_step, *chunk, counts)
            self.prefill_seconds += seconds
            tokens = np.where(counts > 0, predicted, tokens)
            fed = fed + int(counts.sum())
            yield Progress(fed, ids, running.tolist())

        while True:
            for b in np.flatnonzero(running):
                if tokens[b] == NOT_FINITE:
                    raise FloatingPointError(
                        f"the logits of prompt {b + 1} are not finite at new token {len(ids[b]) + 1}"
                    )
                ids[b].append(int(tokens[b]))
            finished = running & [len(x) == self._max_new_tokens or x[-1] in self._stop_ids for x in ids]
            if finished.any():
                self.peak_pages = max(self.peak_pages, int(self.cache.pages_used))
                self.cache = _free(self.cache, finished)
                running = running & ~finished
            yield Progress(fed, ids, running.tolist())
            if not running.any():
                return
            tokens, seconds = self._step(decode_step, tokens, running)
            self.decode_seconds += seconds

    def _step(self, step: Any, *inputs: Any) -> tuple[np.ndarray[Any, Any], float]:
        start = time.perf_counter()
        # Accelerators multiply float32 in fewer bits unless they are told not to.
        with jax.default_matmul_precision("highest" if self._model.embedding.dtype == jnp.float32 else None):
            self.cache, predicted = step(self._model, self.cache, *inputs, self._indexer)
        return np.asarray(predicted, np.int32), time.perf_counter() - start


def _pack(prompts: Sequence[Sequence[int]], most: int) -> list[tuple[np.ndarray[Any, Any], ...]]:
    """The prompts end to end, in chunks of one size: each one's tokens, positions and counts."""
    rows = np.array([(token, i, b) for b, ids in enumerate(prompts) for i, token in enumerate(ids)], np.int32)
    parts = np.array_split(rows, -(-len(rows) // most))
    chunks: list[tuple[np.ndarray[Any, Any], ...]] = []
    for part in parts:
        tokens, positions, _ = np.pad(part, ((0, len(parts[0]) - len(part)), (0, 0))).T
        chunks.append((tokens, positions, np.bincount(part[:, 2], minlength=len(prompts)).astype(np.int32)))
    return chunks
