"""`indexer_kl_loss`: teaches the indexer to predict the attention over the keys that it selected."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxops._core.args.losses import AttentionMassArgs
from jaxops._core.args.record import Record, ResultAxes, axes, nested, static
from jaxops._core.divergence import divergence, is_out_of_range, rescaled
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops import block_notes
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.derivative import Operands
from jaxops._ops.attention.sinks import finite_sinks
from jaxops._ops.checkpoint_names import LOSS
from jaxops._ops.masks import MaskKeywords
from jaxops._ops.sparse import loss_checks
from jaxops._ops.sparse.lists import MaskedLists
from jaxops._ops.sparse.operators import INDEXER_KL_LOSS
from jaxops._parallel.per_shard import run_per_shard
from jaxops._parallel.sharding import mesh_of
from jaxops._xla import sparse_attention as xla
from jaxops.reference import _operators as reference

_Plan = Plan[AttentionMassArgs, Array]


@refuses_symbolic_sizes
def indexer_kl_loss(
    scores: ArrayLike,
    indices: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    *,
    block_size: int = 1,
    causal: bool | None = None,
    window: int | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    lse: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`KL(p || softmax(scores))` over each query's selected keys: the loss of the sparse training stage.

    `p` is the attention of `q` on those keys, summed over heads and normalised to 1. It is a target: only
    `scores` has a gradient. No `T * H * K` array is stored, nor one of `T * K * block_size`.

    Give it the attention's `block_size` and masks. They mean what they do on `sparse_attention`. A missing
    `block_size` raises where it shows: if `indices` or `lse` comes straight from an operator over blocks.

    Args:
        scores: Shaped like `indices`, from `lightning_indexer` or `block_indexer`. What it holds at an empty
            slot does not matter.
        indices: `[B, T, K]`, or `[B, T, G, K]` with a list for each key head. Each such list's target comes
            from its own heads, and the loss is the lists' mean. An index that stands for no visible key is an
            empty slot.
        q: The attention's queries, `[B, T, H, D]`.
        k: The attention's keys, `[B, S, G, D]`.
        block_size: With `n`, index `j` stands for the keys `j * n` to `j * n + n - 1`, and its target is the
            sum over the visible ones. Static. Blocks need `causal` or `key_range`.
        causal: Whether the keys after a query are hidden. By default a listed key counts as listed, unless
            `window`, `q_positions` or `compression` is given. Static.
        window: Keys before a causal query's last `window` tokens are hidden. Static.
        key_range: `(start, end)`, which broadcast to `[B, T]`. Keys outside a query's range are hidden.
        q_positions: `[T]` or `[B, T]`, where each query stands.
        compression: How many tokens each key of `k` stands for. Static. An indexer that pools its own keys
            alone needs `block_size` here instead.
        scale: The attention's, by default `D ** -0.5`.
        soft_cap: The attention's. Static.
        sinks: The attention's, `[H]`. Each head's softmax includes its sink.
        lse: `[B, T, H]`, the attention's own log-sum-exp, sinks included, to use as each head's denominator.
            It saves a pass, and it is the right one if the attention also saw other keys.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 `[B, T]`, 0 for a query with no key.

    Examples:
        >>> q, k = jnp.zeros((1, 1, 1, 1)), jnp.ones((1, 2, 1, 1))  # Both keys get half of the attention.
        >>> scores = jnp.log(jnp.array([[[0.8, 0.2]]]))
        >>> round(jaxops.indexer_kl_loss(scores, [[[0, 1]]], q, k).item(), 3)
        0.223
    """
    queries, keys = attention_checks.as_queries_and_keys(q, k)
    block_size = checks.as_static_int("block_size", block_size, 1)
    loss_checks.check_compression(block_size, compression, queries, keys)
    given = MaskKeywords(window=window, key_range=key_range, q_positions=q_positions, compression=compression)
    slots = checks.as_indices("indices", indices)
    lists = MaskedLists.checked(slots, block_size, queries, keys, causal, **given)
    if block_size == 1:
        block_notes.check_single_keys(
            slots.shape[-1], queries.shape[1], keys.shape[1], indices=indices, lse=lse
        )
    predicted = checks.as_floats("scores", scores)
    if predicted.shape != slots.shape:
        raise ValueError(f"scores has shape {predicted.shape}; expected {slots.shape}, like indices")
    softmax = attention_checks.as_softmax(scale, sinks, queries)
    operands = Operands(queries, keys, None, *softmax, 0, attention_checks.as_soft_cap(soft_cap))
    plan = choose(INDEXER_KL_LOSS, implementation, (queries, keys), lists.spec(operands))
    return _loss(plan, sinks is not None, predicted, lists, operands, attention_checks.as_lse(lse, queries))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _loss(
    plan: _Plan, has_sinks: bool, scores: Array, lists: MaskedLists, operands: Operands, lse: Array | None
) -> Array:
    if 0 in (scores.size, operands.k.size):
        return jnp.zeros(scores.shape[:2], jnp.float32)
    with mesh_of((scores, lists, operands)):
        args = AttentionMassArgs(lse, lists.arguments(operands))
        mass = checkpoint_name(call(_mass, plan, has_sinks, lax.stop_gradient(args)), LOSS)
        if scores.ndim > mass.ndim:  # The one list of one key head.
            scores = scores[:, :, 0]
        losses = divergence(scores, mass, args.attention.filled)
        return losses.mean(2) if losses.ndim == 3 else losses


def _mass(plan: _Plan, has_sinks: bool, args: AttentionMassArgs) -> Array:
    attention = args.attention
    if has_sinks:
        attention = attention.replace(sinks=finite_sinks(attention.sinks))
    args = args.replace(attention=attention)
    if args.lse is None and not has_sinks:  # Each head's weights add up to 1.
        return plan.run(args)
    if plan.implementation == "reference":
        return _rescaled_mass(plan, args, needed=None)
    # The sinks, or keys that were not selected, can take so much that what is left underflows.
    mass = plan.run(args)
    is_lost = is_out_of_range(mass, attention.filled)
    return jnp.where(is_lost[..., None], _rescaled_mass(plan, args, is_lost), mass)


class _Step(Record):
    """A step that a device skips, and that then gives zeros, if none of its own queries needs it."""

    args: AttentionMassArgs = nested()
    needed: Array | None = axes(lambda self: self.args.result_axes)
    """For each list, or None if every query does."""
    result: ResultAxes = static()

    @property
    def result_axes(self) -> ResultAxes:
        return self.result


def _rescaled_mass(plan: _Plan, args: AttentionMassArgs, needed: Array | None) -> Array:
    """The mass times a factor for each list, which makes the best head's weights add up to 1."""
    is_reference = plan.implementation == "reference"

    def own_lse(shard: AttentionMassArgs) -> Array:
        """Each head's log-sum-exp over the selected keys alone."""
        if is_reference:
            return jax.nn.logsumexp(reference.slot_logits(shard.attention), 3)
        no_sinks = jnp.full_like(shard.attention.sinks, -jnp.inf)
        _, lse = xla.sparse_attention(shard.attention.replace(sinks=no_sinks, value_dim=1), plan.target)
        return lse

    def run(fn: Callable[[AttentionMassArgs], Array], args: AttentionMassArgs, result: ResultAxes) -> Array:
        def on_shard(step: _Step) -> Array:
            if step.needed is None:
                return fn(step.args)
            attention = step.args.attention
            shape = attention.q.shape[:3] if fn is own_lse else attention.indices.shape
            return lax.cond(step.needed.any(), fn, lambda _: jnp.zeros(shape, jnp.float32), step.args)

        return run_per_shard(plan.operator.name, on_shard, _Step(args, needed, result), is_reference)

    own = run(own_lse, args, "BTH")
    whole = jnp.logaddexp(own, args.attention.sinks[None, None]) if args.lse is None else args.lse
    spec = args.attention.spec
    by_list = (*own.shape[:2], spec.groups, spec.ratio) if spec.per_group else own.shape
    lse = rescaled(own.reshape(by_list), whole.reshape(by_list), -1).reshape(own.shape)
    return run(plan.run_on_one_device, args.replace(lse=lse), args.result_axes)
