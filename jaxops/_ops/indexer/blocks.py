"""`block_indexer`: each head's best blocks of keys, and the hand-written gradient of their scores."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxops._core.args.indexer import IndexerArgs, UnpagedIndexerArgs
from jaxops._core.args.record import Record, ResultAxes, axes, static
from jaxops._core.args.top_k import Selection
from jaxops._core.chunks import Chunk, chunk_shape, scan_chunks
from jaxops._core.scaling import is_fp8
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose, choose_for_later, resumed
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops import block_notes
from jaxops._ops.checkpoint_names import SELECTION
from jaxops._ops.indexer import forward, indexer_checks
from jaxops._ops.indexer.forward import ForwardPlan
from jaxops._ops.indexer.kept import Request
from jaxops._ops.indexer.operators import BLOCK_INDEXER, BLOCK_INDEXER_GRAD
from jaxops._ops.masks import Masks, as_array_masks
from jaxops._parallel.per_shard import run_per_shard
from jaxops._parallel.sharding import as_cotangent, mesh_of
from jaxops._xla.steps import add_rows

_BackwardPlan = Plan[IndexerArgs, Array]
_Saved = tuple[Array, Array, Array, Masks]  # The blocks, `q`, `k` and the masks.


@refuses_symbolic_sizes
def block_indexer(
    q: ArrayLike,
    k: ArrayLike,
    *,
    block_size: int,
    top_k: int,
    keep_first: int = 0,
    keep_last: int = 0,
    causal: bool = True,
    window: int | None = None,
    q_lengths: ArrayLike | None = None,
    k_lengths: ArrayLike | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    sorted: bool = True,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Each head's best blocks, where a block's score is the largest `q[t, g] · k[s]` over its visible keys.

    There is no ReLU and no scale. The `T * S` products are not stored. A score's reverse derivative goes to
    the first key that has it, and has the same bits on every run.

    Args:
        q: `[B, T, G, D]`, one index query for each of the attention's key heads. It may be fp8.
        k: `[B, S, D]`, one key for all heads. It may be fp8. The scores of fp8 inputs have no derivative.
        block_size: Block `j` has the keys from `j * block_size` up to the next block. Static.
        top_k: How many blocks each head selects. Static.
        keep_first: How many of a query's first visible blocks it always takes. Static.
        keep_last: The same for its last ones, so 1 takes a causal query's own. Both count within `top_k`,
            and keep their true scores.
        causal: Whether a query sees only the keys up to its position.
        window: A causal query sees only the last `window` tokens, its own included. Static.
        q_lengths: `[B]`; the queries past a length select nothing. By default `T`.
        k_lengths: `[B]`; the keys past a length are not seen. By default `S`. A padded causal batch needs
            both lengths, or `q_positions`.
        key_range: `(start, end)`, each `[B, T]`: a query sees only `start <= s < end`, besides the rest.
        q_positions: `[T]` or `[B, T]`, where each query stands, as in `lightning_indexer`.
        compression: How many tokens each key stands for, as in `lightning_indexer`. Static.
        sorted: Best first. If False, the same blocks in ascending order.
        implementation: `"gpu"`, `"tpu"`, `"cpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        float32 scores and int32 blocks, each `[B, T, G, top_k]`, as `sparse_attention` takes them with this
        `block_size`. A query that sees fewer blocks has `(-inf, -1)` in its last slots.

    Examples:
        >>> q, k = jnp.ones((1, 1, 1, 1)), jnp.array([1.0, 5.0, 4.0, 4.0, -2.0]).reshape(1, 5, 1)
        >>> scores, blocks = jaxops.block_indexer(q, k, block_size=2, top_k=2, keep_last=1)
        >>> scores.ravel().tolist(), blocks.ravel().tolist()
        ([5.0, -2.0], [0, 2])
    """
    queries = indexer_checks.as_heads(q, "G", fp8=True)
    keys = indexer_checks.as_keys(k, queries, fp8=True)
    masks = as_array_masks(
        queries,
        keys,
        causal=causal,
        q_lengths=q_lengths,
        k_lengths=k_lengths,
        window=window,
        key_range=key_range,
        q_positions=q_positions,
        compression=compression,
    )
    request = indexer_checks.as_request(top_k, sorted, keep_first, keep_last, block_size, keys.shape[1])
    spec = forward.spec_of(queries, keys, request)
    plan = choose(BLOCK_INDEXER, implementation, (queries, keys), spec)
    one_head = jax.ShapeDtypeStruct((*queries.shape[:2], 1, queries.shape[3]), queries.dtype)
    spec = spec._replace(q=one_head, listed=request.selection.k * request.block_size)
    backward = choose_for_later(BLOCK_INDEXER_GRAD, implementation, (queries, keys), spec)
    scores, blocks = _index(_Options(plan, backward, request), queries, keys, masks)
    block_notes.note(block_notes.Blocks("block_indexer", request.block_size, blocks.shape[-1]), blocks)
    return scores, blocks


@dataclasses.dataclass(frozen=True)
class _Options:
    plan: ForwardPlan
    backward: _BackwardPlan
    request: Request


@functools.partial(jax.jit, static_argnums=0)
def _index(options: _Options, q: Array, k: Array, masks: Masks) -> tuple[Array, Array]:
    operands = lax.stop_gradient((q, k, None, None, None, masks))
    scores, blocks = checkpoint_name(
        call(forward.select, options.plan, options.request, *operands), SELECTION
    )
    return _with_gradient(options, scores, (blocks, q, k, masks)), blocks


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(options: _Options, scores: Array, saved: _Saved) -> Array:
    """Gives the scores their gradient. A caller who uses only the blocks never meets this rule."""
    return scores


def _forward(options: _Options, scores: Array, saved: _Saved) -> tuple[Array, _Saved]:
    return scores, saved


def _backward(options: _Options, saved: _Saved, dy: Array) -> tuple[None, tuple[Array | None, ...]]:
    _, q, k, _ = saved
    for name, x in (("q", q), ("k", k)):
        if is_fp8(x.dtype):
            raise TypeError(
                f"block_indexer's scores cannot be differentiated with {name} in {x.dtype}; "
                "put them under jax.lax.stop_gradient, or train the indexer in a wider type"
            )
    with resumed(options.backward) as plan, mesh_of(saved):
        dq, dk = call(_gradient, plan, options.request.block_size, dy, *saved)
        return None, (None, as_cotangent(dq, q), as_cotangent(dk, k), None)


_with_gradient.defvjp(_forward, _backward)


class _GradArgs(Record):
    q: Array = axes("BTH")
    k: Array = axes("Bs")
    start: Array = axes("BT", name="key_range")
    end: Array = axes("BT", name="key_range's end")
    blocks: Array = axes("BTH")
    dy: Array = axes("BTH")
    block_size: int = static()

    @property
    def result_axes(self) -> ResultAxes:
        return "=q", "=k"


def _gradient(
    plan: _BackwardPlan, block_size: int, dy: Array, blocks: Array, q: Array, k: Array, masks: Masks
) -> tuple[Array, Array]:
    """`dk` stays in float32."""
    if 0 in (blocks.size, k.size):
        return jnp.zeros_like(q), jnp.zeros(k.shape, jnp.float32)
    args = _GradArgs(q, k, *masks.ranges(q, k), blocks, dy, block_size)
    on_shard = functools.partial(_gradient_on_one_device, plan)
    return run_per_shard(plan.operator.name, on_shard, args, plan.implementation == "reference")


def _gradient_on_one_device(plan: _BackwardPlan, args: _GradArgs) -> tuple[Array, Array]:
    """The implementation scores the selected blocks again, to find their best keys.

    What is left is one row of `dq` and one of `dk` for each block, a `block_size`-th of that work.
    """
    batch, num_keys, dim = args.k.shape
    unused = Selection(0, sorted=False)
    listed = UnpagedIndexerArgs(
        args.q, None, args.start, args.end, args.k, None, None, unused, args.block_size
    )
    candidates = lax.collapse(args.blocks, 1, 3)
    best = plan.run_on_one_device(listed.as_pages().head_by_head().replace(candidates=candidates))
    best = best.reshape(args.blocks.shape)
    all_keys = lax.collapse(args.k, 0, 2)

    def step(dk: Array, chunk: Chunk) -> tuple[Array, Array]:
        q, keys, dy = map(chunk.queries_of, (args.q, best, args.dy))
        filled = keys >= 0
        sequence = chunk.corner[0] + jnp.arange(len(q), dtype=jnp.int32)
        rows = lax.expand_dims(sequence, (1, 2, 3)) * num_keys + keys
        k = all_keys.at[rows].get(mode="clip").astype(jnp.float32)
        dq = jnp.where(filled[..., None], dy[..., None] * k, 0).sum(3)
        terms = jnp.where(filled[..., None], dy[..., None] * q.astype(jnp.float32)[..., None, :], 0)
        rows = jnp.where(filled & chunk.fresh[..., None, None], rows, len(dk))
        return add_rows(dk, rows, terms, True, plan.target), dq.astype(q.dtype)

    elements = 1 << (19 if plan.target.platform == "cpu" else 25)
    shape = chunk_shape(args.q.shape, max(elements // (best[0, 0].size * dim), 1))
    dk, dq = scan_chunks(step, jnp.zeros((batch * num_keys, dim), jnp.float32), args.q.shape, shape)
    return dq, dk.reshape(args.k.shape)
