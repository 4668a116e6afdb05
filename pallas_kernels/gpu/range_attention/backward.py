"""Range attention's backward pass on a GPU: one kernel for `dq`, and one for `dk` and `dv`.

Both recompute the weights from the saved log-sum-exp, as in FlashAttention-2 (arXiv:2307.08691). That makes
seven products of a pair of tiles where one kernel would make five, but no sum needs atomics, so the result is
always deterministic. The tensor cores bound both.

`delta` comes from the output, which is rounded if the queries are 16-bit. The first kernel finds its error,
as what the logits' gradients miss of their known total, so the second starts from the exact value. In `dq`
the error has multiplied the mean of the keys under the weights. An eighth product finds that mean, and the
kernel takes the error back out before it rounds `dq`.

The registers do not hold that mean beside a very wide `dq`. There a first walk of two products corrects
`delta`, and `key_offsets` restores what the rounded factors then lose.

Under a soft cap the factor that multiplies the keys has the cap's slope in it. The sums that find the error
are still those of the capped logits' gradients, and the mean key is weighted by the slope too.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core import key_offsets
from jaxops._core.args.attention_grad import sink_weights
from jaxops._core.args.indexer import seen_keys, tile_range
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeAttentionGradArgs, RangeSpec
from jaxops._core.config import config_for
from jaxops._core.sizes import ceil_div, pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.softmax import LOG2_E
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Config
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.tiles import Ref
from jaxops.pallas_kernels.gpu.range_attention import coverage, forward, pipeline
from jaxops.pallas_kernels.gpu.range_attention.passes import Found, KeyPass, Pass, QueryPass
from jaxops.pallas_kernels.gpu.range_attention.plan import PassPlan, Side, choose_plans
from jaxops.pallas_kernels.gpu.range_attention.sides import Schedule, Statistics, Tables, Totals


def support(spec: RangeSpec, target: Target) -> Support:
    if refusal := forward.support(spec, target).refusal:
        return Support(refusal)
    if choose_plans(spec, target) is None:
        return Support(card_for(target).no_room(f"tiles of {spec.k_dtype} keys of size {spec.dim}"))
    return Support()


def range_attention_grad(args: RangeAttentionGradArgs, target: Target) -> tuple[Array, Array, Array | None]:
    call, cotangents = args.forward, args.cotangents
    plans = choose_plans(call.spec, target)
    assert plans is not None
    of_queries, of_keys = plans
    one_walk = of_queries.finds_mean_key or call.q.dtype == jnp.float32
    first_walk = of_queries if one_walk else of_queries.without_gradients()
    stored = [x for x in (call.k, call.v) if x is not None]
    sees = (call.end > 0)[..., None]

    def as_terms(arrays: list[Array], side: Side) -> list[Array]:
        padded = (pad_to(x, {3: lanes}) for x, lanes in zip(arrays, side.lanes, strict=True))
        return [jnp.stack(of_queries.operands.split_outside_kernel(x, side.terms)) for x in padded]

    delta = jnp.where(sees, cotangents.delta * call.scale, 0)
    sink_share = sink_weights(call.sinks, cotangents.lse)
    dlogits_total = jnp.where(sees, cotangents.logits_total(call.sinks) * call.scale, 0)
    tables = Tables(
        queries=as_terms([call.q, cotangents.dout], of_queries.resident),
        keys=as_terms(stored, of_keys.resident),
        statistics=Statistics(call.start, call.end, jnp.where(sees, cotangents.lse * LOG2_E, 0), delta),
        totals=Totals(dlogits_total, 1 - sink_share) if of_queries.finds_mean_key else None,
        seen=seen_keys(call.start, call.end, call.k.shape[1]).astype(jnp.int32),
        scale=call.scale[None],
    )
    *gradients, dlogits_sum = _query_pass(first_walk, tables, call, target)
    delta_error = jnp.where(sees, dlogits_total - dlogits_sum, 0)
    tables = tables._replace(statistics=tables.statistics._replace(delta=delta - delta_error))
    if one_walk:
        (dq,) = gradients
    else:
        dq, dlogits_sum = _query_pass(of_queries, tables, call, target)
        missed = jnp.where(sees, dlogits_total - sink_share * delta_error - dlogits_sum, 0)
        typical = key_offsets.typical_of_range(call.k, call.start, call.end)
        dq = key_offsets.restore_in_queries(dq, missed, typical)
    dk, *dv = (
        sums.sum(0)[..., : x.shape[3]]
        for sums, x in zip(_key_pass(of_keys, tables, call, target), stored, strict=True)
    )
    return dq, dk, dv[0] if dv else None


def _ranges_of_tiles(call: RangeAttentionArgs, queries: int, keys: int) -> tuple[tuple[Array, Array], Array]:
    """For tiles of these sizes: the key tiles that any query of a tile sees, and the keys that all do."""
    start, end = (
        pad_to(x, {1: round_up(x.shape[1], queries)}).reshape(len(x), -1, queries)
        for x in (call.start, call.end)
    )
    return tile_range(start, end, keys), jnp.stack([start.max(2), end.min(2)])


def _query_pass(plan: PassPlan, tables: Tables, call: RangeAttentionArgs, target: Target) -> list[Array]:
    """Returns `dq` if the plan has pieces of it, and then the sum of each head's logits' gradients."""
    batch, queries, heads, dim = call.q.shape
    steps, common = _ranges_of_tiles(call, plan.block_rows, plan.height)
    dq_type = jax.ShapeDtypeStruct((batch, queries, heads, plan.resident.lanes[0]), call.q.dtype)
    sum_type = jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)
    name, results = ("range_dq", [dq_type, sum_type]) if any(plan.parts) else ("range_delta", [sum_type])
    blocks = steps[0].size * heads * plan.blocks_for_parts
    *gradients, dlogits_sum = _run(
        name, QueryPass.find, plan, tables, Schedule(jnp.stack(steps), common), results, blocks, target
    )
    return [*(dq[..., :dim] for dq in gradients), dlogits_sum.swapaxes(1, 2)]


def _key_pass(plan: PassPlan, tables: Tables, call: RangeAttentionArgs, target: Target) -> list[Array]:
    batch, keys, groups, _ = call.k.shape
    tiles, common = _ranges_of_tiles(call, plan.height, plan.block_rows)
    steps = coverage.viewers(*tiles, ceil_div(keys, plan.block_rows))
    blocks = steps[0].size * groups * plan.blocks_for_parts
    # Few keys would leave the GPU idle, so the steps are dealt out to blocks whose sums XLA adds.
    wanted = (config_for(Config, target).waves or 2) * plan.operands.card.multiprocessors
    most_steps = common.shape[2] * call.spec.ratio
    splits = max(min(ceil_div(wanted, blocks), most_steps // 8), 1)
    results = [
        jax.ShapeDtypeStruct((splits, batch, keys, groups, lanes), jnp.float32)
        for lanes in plan.resident.lanes
    ]
    return _run(
        "range_dk",
        KeyPass.find,
        plan,
        tables,
        Schedule(jnp.stack(steps), common),
        results,
        blocks * splits,
        target,
    )


def _run(
    name: str,
    find: Callable[[PassPlan, Tables, Schedule, list[Ref]], Pass[Found]],
    plan: PassPlan,
    tables: Tables,
    schedule: Schedule,
    results: list[jax.ShapeDtypeStruct],
    blocks: int,
    target: Target,
) -> list[Array]:
    def kernel(tables: Tables, schedule: Schedule, results: list[Ref], shared: pipeline.Scratch) -> None:
        pipeline.run_block(plan, lambda: find(plan, tables, schedule, results), shared)

    (found,) = launch(
        kernel,
        name=name,
        target=target,
        blocks=blocks,
        out_type=(results,),
        scratch_types=(pipeline.Scratch.of(plan),),
        num_threads=pipeline.warpgroups(plan),
        thread_name="warpgroup",
        approx_math=plan.factor_terms == 1,
        resident_blocks=plan.resident_blocks,
        auto_barriers=False,
    )(tables, schedule)
    return found
