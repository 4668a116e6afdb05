"""The benchmarks of the indexer of blocks."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._cli.bench.attention import causal_pairs
from jaxops._cli.bench.case import Case, Contender, scratch_of
from jaxops._cli.bench.job import Job, multiplied_as, over_chunks
from jaxops._cli.cases.call import Call


def _sizes(call: Call) -> str:
    _, _, heads, dim = call.shape("q")
    blocks = f"{call.constant('top_k')} blocks of {call.constant('block_size')}"
    return f"G {heads}, D {dim}, {blocks}, {call.dtype('q')}"


def _plain(call: Call, q: Array, k: Array, end: Array) -> Array:
    """The selected scores of queries that see the keys before `end`, and keep their own block."""
    size = call.constant("block_size")
    products = jnp.einsum("btgd,bsd->btgs", multiplied_as(q), multiplied_as(k), preferred_element_type="f")
    end = end[..., None, None]
    products = jnp.where(lax.broadcasted_iota(jnp.int32, products.shape, 3) < end, products, -jnp.inf)
    scores = products.reshape(*q.shape[:3], -1, size).max(4)
    is_own = lax.broadcasted_iota(jnp.int32, scores.shape, 3) == (end - 1) // size
    return jnp.take_along_axis(
        scores, lax.top_k(jnp.where(is_own, jnp.inf, scores), call.constant("top_k"))[1], 3
    )


def _total(results: Array | tuple[Array, Array]) -> Array:
    """The sum of each head's scores, which does not depend on their order."""
    scores = jax.tree.leaves(results)[0]
    return jnp.where(scores > -jnp.inf, scores, 0).sum(-1)


def forward(call: Call) -> Case:
    def plain(q: Array, k: Array) -> Array:
        ends = jnp.arange(1, q.shape[1] + 1)[None]
        return over_chunks(lambda q, end: _plain(call, q, k, end), 64, q, ends)

    job, (_, tokens, heads, dim) = Job(call, call.on_device(), _total), call.shape("q")
    return Case(
        f"{tokens} tokens, {_sizes(call)}",
        job.ours() | {"jnp by 64": job.by(plain)},
        job.by(plain).expected,
        tolerance=2e-2,
        flops=2 * causal_pairs(tokens, tokens) * heads * dim,
    )


def decode(call: Call) -> Case:
    q, pages, _, lengths = args = call.on_device()

    def plain(q: Array, pages: Array, table: Array, lengths: Array) -> Array:
        def one(sequence: tuple[Array, Array, Array]) -> Array:
            q, table, length = sequence
            return _plain(call, q[None], pages[table].reshape(1, -1, q.shape[2]), length[None, None])[0]

        return lax.map(one, (q, table, lengths))

    def scratch() -> Contender:
        return Contender(None, scratch=scratch_of(jax.jit(call).lower(*args).compile()))

    job = Job(call, args, _total)
    return Case(
        f"{len(q)} x 1 query, {lengths[0]} of {call.num_keys} tokens, {_sizes(call)}",
        job.ours() | {"jnp gather, score, top_k": job.by(plain), "jaxops*, compiled": scratch},
        job.by(plain).expected,
        tolerance=1e-3,
        bytes=int(lengths.sum()) * q.shape[3] * pages.dtype.itemsize,
        only_reads=True,
    )
