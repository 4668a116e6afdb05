"""The target of the indexer's loss for Hopper: each slot's attention weight, summed over heads.

Blocks and their gathering are `sparse_attention`'s, whose kernel also finds the log-sum-exp if none is given.
Slots take wgmma's M axis here, so the sum over heads stays within a thread but for two shuffles. XLA adds the
units of a query and takes the divergence, on `[T, K]` values. Gathering the keys from L2 bounds it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._chunks import Chunk, chunk_shape, map_chunks
from jaxops._sparse_problem import Sparse
from jaxops._target import Target
from jaxops.pallas_kernels._softmax import LOG2_E
from jaxops.pallas_kernels.gpu import _sparse_forward
from jaxops.pallas_kernels.gpu._compat import launch, store, threads_for
from jaxops.pallas_kernels.gpu._operands import multiply, terms_of
from jaxops.pallas_kernels.gpu._sparse_gatherer import Gatherer, Ring, choose_stages
from jaxops.pallas_kernels.gpu._sparse_plan import TILE, Geometry, Lists, Tables, Work
from jaxops.pallas_kernels.gpu._tiles import PER_COLUMN, Ref, spread
from jaxops.pallas_kernels.gpu.sparse_attention import support as support

_CHUNK_SLOTS = 1 << 25  # Counted once for each unit: 128 MiB.


def indexer_kl_loss(problem: Sparse, lse: Array | None, *, target: Target) -> Array:
    heads = problem.heads(0)
    geometry = Geometry.of(heads)
    tables = Tables.of(geometry, problem)

    def of_chunk(chunk: Chunk) -> Array:
        lists = Lists.of_chunk(problem, chunk)
        if lse is None:
            _, by_unit = _sparse_forward.attend(
                geometry, tables, lists, tables.logit_scale, problem.sinks, target
            )
        else:
            by_unit = geometry.by_unit(chunk.queries_of(lse))
        mass = unit_mass(geometry, tables, lists, by_unit, target)
        return mass.sum(1).reshape(*chunk.shape, -1)[..., : heads.slots]

    most = 4 if target.interpret else max(_CHUNK_SLOTS // (geometry.units * max(heads.slots, TILE)), 1)
    return map_chunks(of_chunk, problem.q.shape, chunk_shape(problem.q.shape, most))


def unit_mass(geometry: Geometry, tables: Tables, lists: Lists, lse: Array, target: Target) -> Array:
    """`[n, units, slots]`: `Σ exp(logit - lse)` over each unit's heads. It is undefined in an empty slot."""
    queries, _, slots = lists.rows.shape

    def kernel(tables: Tables, lists: Lists, lse: Ref, mass: Ref, ring: Ring) -> None:
        work = Work(geometry, threads_for(target), tables, lists, lax.axis_index("block"))
        lax.cond(
            lax.axis_index("warpgroup") == 0, Gatherer(work, ring).run, lambda: _sum(work, ring, lse, mass)
        )

    return launch(
        kernel,
        name="attention_mass",
        target=target,
        blocks=queries * geometry.units,
        out_type=jax.ShapeDtypeStruct((queries, geometry.units, slots), jnp.float32),
        scratch_types=(Ring.scratch(geometry, choose_stages(geometry), readers=1),),
        num_threads=2,
        thread_name="warpgroup",
        approx_math=geometry.operands.q_terms == 1,
        auto_barriers=False,
    )(tables, lists, lse)


def _sum(work: Work, ring: Ring, lse_ref: Ref, mass_ref: Ref) -> None:
    (query, unit), tiles = work.place[::2], work.tiles()
    scale = work.tables.logit_scale[work.group] * LOG2_E
    lse = work.load_per_head(lse_ref.at[query, unit], PER_COLUMN, jnp.inf) * LOG2_E

    @pl.loop(0, tiles)
    def _(tile: Array) -> None:
        ring.wait(tile)
        logits = multiply(terms_of(ring.at(tile)[0]), terms_of(ring.q, transposed=True))
        ring.release(tile, tiles)
        weights = jnp.exp2(logits * scale - spread(lse, logits.shape, 1))
        store(mass_ref.at[query, unit, pl.ds(tile * TILE, TILE)], weights.sum(axis=1))
