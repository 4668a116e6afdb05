"""The calls of sparse attention that select blocks, with a list for each key head."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import Shape, integers
from jaxops._core.sizes import ceil_div


def ends(queries: int, keys: int) -> Array:
    """`[1, T]`: the end of what each query sees, if the queries are the last of the keys' tokens."""
    return jnp.arange(keys - queries + 1, keys + 1, dtype=jnp.int32)[None]


def _causal(q: Array, k: Array, **arguments: Any) -> object:
    return jaxops.sparse_attention(q, k, key_range=(0, ends(q.shape[1], k.shape[1])), **arguments)


def in_blocks(call: Call, block_size: int, common: int = 0) -> Call:
    """Makes a call select as many blocks as it selected keys. Each query's own block ends at the query.

    The check's blocks include repeats and empty entries. In the benchmark a query takes its own block, then
    `common` that all the queries of that block take, and the others at random.
    """
    batch, queries, entries = call.shape("indices")
    is_paged, keys = "k_pages" in call.arguments, call.num_keys
    groups = call.shape("k_pages")[1] if is_paged else call.shape("k")[2]
    blocks = ceil_div(keys, block_size)

    def on_device(key: Array, _: Shape) -> Array:
        own = (ends(queries, keys)[0] - 1) // block_size
        shapes = ((batch, queries, groups, blocks), (batch, blocks, groups, blocks))
        scores, of_block = map(jax.random.uniform, jax.random.split(key), shapes)
        after = lax.broadcasted_iota(jnp.int32, scores.shape, 3) - own[None, :, None, None]
        of_block = jnp.where(after < 0, of_block[:, own], -1)
        is_common = of_block > lax.top_k(of_block, common + 1)[0][..., -1:]
        scores = jnp.where(after == 0, 3, jnp.where(is_common, 2, jnp.where(after < 0, scores, -1)))
        return lax.top_k(scores, entries)[1]

    indices = integers(-1, blocks, batch, queries, groups, entries)
    call = call.passing(indices=dataclasses.replace(indices, device_values=on_device), block_size=block_size)
    return call if is_paged else dataclasses.replace(call, operator=_causal)
