"""The mixture of experts of DeepSeek-V3 (https://arxiv.org/abs/2412.19437, section 2.1.2) and of Qwen3."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._models.parts import gated_mlp, linear


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routing:
    experts: int
    per_token: int
    groups: int = 1
    groups_per_token: int = 1
    normalised: bool
    """Whether a token's weights are made to sum to 1, before `scale`."""
    scale: float = 1.0
    softmax: bool = False
    """Whether the affinities are a softmax over the experts, as Qwen's are, or each a sigmoid."""


class Experts(NamedTuple):
    router: Array
    """`[experts, width]`, in float32."""
    router_bias: Array | None
    """It takes part in choosing the experts, and not in weighing them."""
    gate_up: Array
    """`[experts, 2 * hidden, width]`."""
    down: Array


def mix(routing: Routing, experts: Experts, x: Array) -> Array:
    """Each expert that any token chose runs on all of them.

    That suits decode, whose time goes into reading weights. A fast prefill would sort its tokens by expert.
    """
    rows = x.reshape(-1, x.shape[-1])
    weights = _route(routing, experts, rows)
    is_needed = (weights != 0).any(0)
    (needed,) = jnp.nonzero(is_needed, size=routing.experts)

    def add_expert(i: Array, total: Array) -> Array:
        expert = needed[i]
        output = gated_mlp(rows, experts.gate_up[expert], experts.down[expert], jax.nn.silu)
        weight = weights[:, expert, None]
        return total + jnp.where(weight != 0, weight * output.astype(jnp.float32), 0)

    total = lax.fori_loop(0, is_needed.sum(), add_expert, jnp.zeros(rows.shape, jnp.float32))
    return total.astype(x.dtype).reshape(x.shape)


def _route(routing: Routing, experts: Experts, rows: Array) -> Array:
    """`[tokens, experts]`: the weight of each expert that a token chose, and 0 for the others."""
    logits = linear(rows.astype(jnp.float32), experts.router)
    affinity = jax.nn.softmax(logits) if routing.softmax else jax.nn.sigmoid(logits)
    merit = affinity if experts.router_bias is None else affinity + experts.router_bias[None]
    merit = merit.reshape(len(rows), routing.groups, -1)
    if routing.groups_per_token < routing.groups:
        group_merit = lax.top_k(merit, 2)[0].sum(-1)
        merit = jnp.where(_is_among_best(group_merit, routing.groups_per_token)[..., None], merit, -jnp.inf)
    weights = jnp.where(_is_among_best(merit.reshape(affinity.shape), routing.per_token), affinity, 0)
    if routing.normalised:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return weights * routing.scale


def _is_among_best(scores: Array, count: int) -> Array:
    return jax.nn.one_hot(lax.top_k(scores, count)[1], scores.shape[-1], dtype=bool).any(-2)
