"""The benchmark of `batch_invariant()`: a call inside it, beside the same call outside."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._cli.bench.case import Case
from jaxops._cli.bench.job import Job
from jaxops._cli.cases import attention, indexer, sparse
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import K


def calls(platform: str) -> dict[str, Call]:
    """On a GPU the cost is highest for few long sequences, whose keys cannot be split over the blocks."""
    lengths = [4 * K] * 4 if platform == "cpu" else [8 * K] * 64
    return {
        "invariant/decode": attention.attention(lengths, 1),
        "invariant/decode-one-long": attention.attention([64 * K], 1, (4, 1)),
        "invariant/decode-latent": attention.latent(lengths, 1, 16),
        "invariant/decode-sparse": sparse.paged(lengths, 1, 512, sparse.Heads(32, 8, 128)),
        "invariant/decode-indexer": indexer.paged(lengths, 1, top_k=512),
        "invariant/prefill": attention.attention([K], K, (8, 2)),
    }


def cost(call: Call) -> Case:
    usual = Job(call, call.on_device(), _first_result)
    invariant = usual.by(jaxops.batch_invariant()(call))
    batch, queries, heads, dim = call.shape("q")
    return Case(
        f"{batch} x {queries} of {call.num_keys} tokens, {heads} heads, D {dim}, {call.dtype('k_pages')}",
        {
            "jaxops, as usual*": usual,
            "jaxops, invariant*": invariant,
            "jaxops xla, as usual": usual.on("xla"),
            "jaxops xla, invariant": invariant.on("xla"),
        },
        usual.expected,
        tolerance=1e-2,
    )


def _first_result(results: Any) -> Array:
    """An attention's output, or an indexer's scores."""
    return jnp.asarray(jax.tree.leaves(results)[0])
