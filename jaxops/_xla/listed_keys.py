"""The indexer's scores of listed keys: gather each query's, and multiply."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxops._core import listed_ranks
from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.listed_ranks import Places, Ranker
from jaxops._core.target import Target
from jaxops._xla.steps import as_operand, gather_tokens, product


def ranker(args: IndexerArgs, target: Target) -> Ranker:
    """A CPU gathers only as much as stays in its cache."""
    elements = 1 << (20 if target.platform == "cpu" else 26)
    most_slots = 1 if target.batch_invariant else elements // sum(args.q.shape[2:])
    return Ranker(functools.partial(_rank_slots, target=target), most_slots)


def best_keys(args: IndexerArgs, target: Target) -> Array:
    return listed_ranks.best_keys(args, ranker(args, target))


def _rank_slots(args: IndexerArgs, target: Target) -> Array:
    places = Places.of(args)
    k = as_operand(gather_tokens(args.k, args.layer, places.page, 0, places.offset), target)
    products = product("bthd,btsd->bths", as_operand(args.q, target), k, target)
    if args.selects_blocks:
        return places.ranks(args, products[:, :, 0])
    return places.ranks(args, (jnp.maximum(products, 0) * args.head_weights[..., None]).sum(2))
