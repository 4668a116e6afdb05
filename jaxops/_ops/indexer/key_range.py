"""Builds the indexer's `key_range` for packed documents."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.ragged import count_up_to
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._parallel.sharding import gathered, sharded_like


def key_range_from_segment_ids(segment_ids: ArrayLike) -> tuple[Array, Array]:
    """The `key_range` that keeps each token within its own document.

    Args:
        segment_ids: `[B, T]`, for queries and keys alike. A document is a run of equal ids. A token with a
            negative id is padding, and sees nothing.

    Returns:
        `start` and `end`, each int32 `[B, T]`. The call's `causal` still applies.
    """
    given = _as_segment_ids(segment_ids)
    checks.check_rank("segment_ids", given, "B, T")
    ids = gathered(given)
    position = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    start = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, 1), position, 0), 1)
    end = lax.cummin(jnp.where(ids != jnp.roll(ids, -1, 1), position + 1, ids.shape[1]), 1, reverse=True)
    start, end = (sharded_like(jnp.where(ids >= 0, x, 0), given) for x in (start, end))
    return start, end


def _as_segment_ids(segment_ids: Any) -> Array:
    """Integers that are equal or negative exactly where the given ones are, however wide those are."""
    ids = checks.as_given("segment_ids", segment_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        return jnp.asarray(checks.as_indices("segment_ids", ids))  # An empty list, or an error.
    if not isinstance(ids, jax.Array) and ids.dtype.itemsize > 4:
        ranks = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
        ids = np.where(ids < 0, -1, ranks).astype(np.int32)
    return jnp.asarray(ids)


@refuses_symbolic_sizes
def key_range_from_offsets(
    q_offsets: ArrayLike, queries: int, *, k_offsets: ArrayLike | None = None, causal: bool | None = None
) -> tuple[Array, Array]:
    """The `key_range` of documents that are packed one after another.

    Args:
        q_offsets: `[N + 1]` or `[B, N + 1]`: document `i` owns the queries from `q_offsets[i]` up to
            `q_offsets[i + 1]`. A query that no document owns sees nothing.
        queries: `T`, the length of the packed axis. Static.
        k_offsets: The same for the keys, if they are packed differently.
        causal: Whether to align each document's last query with its last key, and hide later keys. With
            `k_offsets` it must be given. Then pass `causal=False` to the operator, which aligns whole rows.

    Returns:
        `start` and `end`, each int32 `[B, T]`, or `[1, T]` for offsets with one axis.
    """
    q_bounds = checks.as_indices("q_offsets", q_offsets)
    k_bounds = q_bounds if k_offsets is None else checks.as_indices("k_offsets", k_offsets)
    if q_bounds.ndim not in (1, 2) or q_bounds.shape[-1] == 0:
        raise ValueError(f"q_offsets has shape {q_bounds.shape}; expected [N + 1] or [B, N + 1]")
    if k_bounds.shape != q_bounds.shape:
        raise ValueError(f"k_offsets has shape {k_bounds.shape}; expected {q_bounds.shape}, like q_offsets")
    query = jnp.arange(checks.as_static_int("queries", queries, 0), dtype=jnp.int32)
    if causal is None and k_offsets is not None:
        raise ValueError(
            "k_offsets was given without causal, and an operator's own causal mask aligns whole rows, not "
            "documents; pass causal=True or causal=False here, and causal=False to the operator"
        )
    causal = causal is not None and checks.as_flag("causal", causal)

    def one_row(q_bounds: Array, k_bounds: Array) -> tuple[Array, Array]:
        q_bounds = checks.clamp_rising("q_offsets", q_bounds, len(query))
        k_bounds = checks.clamp_rising("k_offsets", k_bounds, jnp.iinfo(jnp.int32).max)
        after = count_up_to(q_bounds, query)
        owned = (after > 0) & (after < len(q_bounds))
        after = jnp.minimum(after, len(q_bounds) - 1)
        start = k_bounds[after - 1]
        end = k_bounds[after]
        end = jnp.maximum(end - (q_bounds[after] - 1 - query), start) if causal else end
        return jnp.where(owned, start, 0), jnp.where(owned, end, 0)

    return jax.vmap(one_row)(jnp.atleast_2d(q_bounds), jnp.atleast_2d(k_bounds))
