"""The target of the indexer's loss for TPU: each slot's attention weight, summed over heads.

One grid step owns a query, and gathers its keys once, as `sparse_attention` does. Its logits stay in vector
memory until their log-sum-exp is known. XLA adds up the slots of a chunk's blocks and takes the divergence,
on `[T, K]` values. Moving the rows bounds it.

The loss is that of the sparse training stage of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.args.losses import AttentionMassArgs
from jaxops._core.args.sparse import SparseSpec
from jaxops._core.chunks import Chunk, map_chunks
from jaxops._core.sizes import round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref
from jaxops.pallas_kernels.tpu.lib.softmax import Softmax
from jaxops.pallas_kernels.tpu.sparse.grid import AnyGather, for_each_query
from jaxops.pallas_kernels.tpu.sparse.groups import heads_of, map_groups, one_group
from jaxops.pallas_kernels.tpu.sparse.plan import SlotLists, one_pool, selection_drawback, sparse_refusal
from jaxops.pallas_kernels.tpu.sparse.sparse_attention import chunks, in_whole_pieces, logits_of, per_head

_MOST_LOGITS = 1 << 22


def support(spec: SparseSpec, target: Target) -> Support:
    if spec.groups * round_up(spec.ratio, 16) * spec.slots > _MOST_LOGITS:
        return Support(f"one query's logits for {spec.slots} slots do not fit in vector memory")
    return Support(sparse_refusal(target, spec), selection_drawback(spec))


def attention_mass(args: AttentionMassArgs, target: Target) -> Array:
    if not args.attention.spec.per_group:
        return _mass_of_one_list(args, target)
    groups = args.attention.spec.groups

    def of_group(group: Array) -> Array:
        lse = None if args.lse is None else heads_of(args.lse, group, groups)
        return _mass_of_one_list(AttentionMassArgs(lse, one_group(args.attention, group)), target)[:, :, None]

    return map_groups(of_group, groups)


def _mass_of_one_list(args: AttentionMassArgs, target: Target) -> Array:
    attention = in_whole_pieces(args.attention)
    geometry, pool = one_pool(attention, target)
    constants = per_head(geometry, attention.scale, attention.sinks[None, None])[0]

    def kernel(gather: AnyGather, q_ref: Ref, *refs: Ref) -> None:
        *given_lse, constants_ref, mass_ref, logits_ref = refs
        scale = constants_ref[:, :, :1]
        sinks = constants_ref[:, :, 1:]

        def keep(
            tile: Array, marks: Array, rows: list[Array], state: tuple[Array, Array]
        ) -> tuple[Array, Array]:
            logits = logits_ref[tile] = logits_of(geometry, q_ref[...], rows[0], scale, marks)
            if given_lse:
                return state
            previous_max, denominator = state
            running_max = jnp.maximum(previous_max, logits.max(2, keepdims=True))
            denominator *= jnp.exp(previous_max - running_max)
            return running_max, denominator + jnp.exp(logits - running_max).sum(2, keepdims=True)

        running_max, denominator = gather.fold(keep, Softmax.start(sinks))
        lse = given_lse[0][...] if given_lse else Softmax(running_max, denominator).lse
        lse = jnp.where(lax.broadcasted_iota(jnp.int32, lse.shape, 1) < geometry.spec.ratio, lse, jnp.inf)

        @pl.loop(0, gather.lists.tiles[0, 0])
        def _(tile: Array) -> None:
            mass_ref[pl.ds(tile, 1)] = jnp.exp(logits_ref[tile] - lse).sum(0).sum(0, keepdims=True)

    def of_chunk(chunk: Chunk) -> Array:
        entries = attention.lists(chunk)
        lists = SlotLists.of_sequences(geometry, chunk.corner[0], entries.keys())
        q = geometry.by_group(chunk.queries_of(attention.q), geometry.layouts[0].lanes)
        (mass,) = for_each_query(
            kernel,
            "attention_mass",
            geometry,
            target,
            lists,
            [pool],
            sequences=chunk.shape[0],
            per_query=[q] if args.lse is None else [q, per_head(geometry, chunk.queries_of(args.lse))],
            shared=[constants],
            results=[jax.ShapeDtypeStruct(lists.marks.shape, jnp.float32)],
            scratch=[pltpu.VMEM((lists.marks.shape[1], *q.shape[1:3], geometry.tile), jnp.float32)],
        )
        return entries.entry_sums(mass.reshape(*chunk.shape, -1)[..., : geometry.spec.slots])

    return map_chunks(of_chunk, attention.q.shape, chunks(geometry, attention.q))
