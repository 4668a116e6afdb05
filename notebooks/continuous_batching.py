"""SmolLM2 with continuous batching through the servers' call: `python continuous_batching.py PROMPT...`.

The scheduler owns the pages, as vLLM's does. Every step has one shape, so a layer compiles once. Afterwards
each request's attention is computed again, alone and as one prompt, and the bits are compared.
"""

import collections
import dataclasses
import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
import smollm

ROWS, SEQUENCES = 32, 3  # The most that a step holds.
PAGES, PAGE_SIZE, MAX_LEN, NEW_TOKENS = 24, 16, 320, 24

attend = functools.partial(jaxops.compat.ragged_paged_attention, sm_scale=smollm.HEAD_DIM**-0.5)


@dataclasses.dataclass
class Request:
    prompt: list[int]
    answer: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    stored: int = 0
    """How many of its tokens are in the pool."""
    history: list[list[list[np.ndarray]]] = dataclasses.field(default_factory=list)
    """For each step and each layer, its rows of the attention's queries, keys, values and output."""

    @property
    def waiting(self) -> list[int]:
        return (self.prompt + self.answer)[self.stored :]

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + NEW_TOKENS) // PAGE_SIZE)


class Tables(NamedTuple):
    kv_lens: np.ndarray
    page_indices: np.ndarray
    cu_q_lens: np.ndarray
    distribution: np.ndarray


def empty_pool() -> Array:
    return jnp.zeros((PAGES, PAGE_SIZE, 2 * smollm.KV_HEADS, 1, 128), jnp.float32)


def padded(numbers: list[int], size: int) -> np.ndarray:
    return np.array(numbers + [0] * (size - len(numbers)), np.int32)


def tables_of(step: list[tuple[Request, int]]) -> Tables:
    """`step` pairs each of its requests with a number of rows."""
    table = [page for request, _ in step for page in padded(request.pages, MAX_LEN // PAGE_SIZE)]
    return Tables(
        kv_lens=padded([request.stored + rows for request, rows in step], SEQUENCES),
        page_indices=padded(table, SEQUENCES * MAX_LEN // PAGE_SIZE),
        cu_q_lens=padded([0, *np.cumsum([rows for _, rows in step])], SEQUENCES + 1),
        distribution=np.array([0, 0, len(step)], np.int32),
    )


@functools.partial(jax.jit, donate_argnames="pool")
def run_layer(
    layer: smollm.Params, pool: Array, x: Array, positions: np.ndarray, tables: Tables
) -> tuple[Array, Array, list[Array]]:
    q, k, v = smollm.attention_inputs(layer, x, positions)
    out, pool = attend(q, k, v, pool, *tables)
    return pool, smollm.after_attention(layer, x, out), [q, k, v, out]


def next_step(running: list[Request]) -> list[tuple[Request, int]]:
    """Each request gets a row. Prompts share the others, so a long one is cut into chunks."""
    spare, step = ROWS - len(running), []
    for request in running:
        extra = min(len(request.waiting) - 1, spare)
        step.append((request, 1 + extra))
        spare -= extra
    return step


def serve(params: smollm.Params, prompts: list[list[int]]) -> list[Request]:
    """Answers each prompt greedily. A request starts as soon as there are a place and pages for it."""
    if not all(0 < len(prompt) <= MAX_LEN - NEW_TOKENS for prompt in prompts):
        raise ValueError(f"each prompt must have from 1 to {MAX_LEN - NEW_TOKENS} tokens")
    layers = [{name: w[i] for name, w in params["layers"].items()} for i in range(smollm.LAYERS)]
    pools, free = [empty_pool() for _ in layers], list(range(PAGES))
    requests = [Request(prompt) for prompt in prompts]
    queue, running = collections.deque(requests), list[Request]()
    choose = jax.jit(lambda params, x, rows: smollm.logits(params, x[rows]).argmax(1))
    while queue or running:
        while queue and len(running) < SEQUENCES and queue[0].pages_needed <= len(free):
            running.append(queue.popleft())
            running[-1].pages = [free.pop() for _ in range(running[-1].pages_needed)]

        step = next_step(running)
        tables = tables_of(step)
        tokens = padded([token for request, rows in step for token in request.waiting[:rows]], ROWS)
        positions = padded([request.stored + i for request, rows in step for i in range(rows)], ROWS)
        x, attentions = params["embedding"][tokens], []
        for i, layer in enumerate(layers):
            pools[i], x, attention = run_layer(layer, pools[i], x, positions, tables)
            attentions.append(jax.device_get(attention))
        chosen = choose(params, x, tables.cu_q_lens[1:] - 1).tolist()

        for (request, rows), first, token in zip(step, tables.cu_q_lens, chosen, strict=False):
            request.history.append([[x[first : first + rows] for x in layer] for layer in attentions])
            request.stored += rows
            if not request.waiting:
                request.answer.append(token)
            if len(request.answer) == NEW_TOKENS:
                free += request.pages
        running = [request for request in running if len(request.answer) < NEW_TOKENS]
    return requests


def has_the_same_bits_alone(request: Request) -> bool:
    """Whether each layer's attention gives what it gave in the batch, for all the tokens at once."""
    alone = Request(request.prompt, pages=list(range(request.pages_needed)))
    tables, call = tables_of([(alone, request.stored)]), jax.jit(attend)
    for steps in zip(*request.history, strict=True):
        *inputs, batched = (np.concatenate(rows) for rows in zip(*steps, strict=True))
        q, k, v = (np.pad(x, [(0, MAX_LEN - len(x)), (0, 0), (0, 0)]) for x in inputs)
        out, _ = call(q, k, v, empty_pool(), *tables)
        if np.asarray(out)[: request.stored].tobytes() != batched.tobytes():
            return False
    return True


def main(prompts: list[str]) -> None:
    with jaxops.batch_invariant():
        requests = serve(smollm.load(), [smollm.encode(prompt) for prompt in prompts])
        for prompt, request in zip(prompts, requests, strict=True):
            bits = "the same bits" if has_the_same_bits_alone(request) else "OTHER BITS"
            print(f"{prompt!r} -> {smollm.decode(request.answer)!r}; attention has {bits} alone")


if __name__ == "__main__":
    main(sys.argv[1:] or ["The capital of France is", "def fibonacci(n):", "One, two,", "Once upon a time"])
