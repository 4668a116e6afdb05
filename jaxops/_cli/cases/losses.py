"""The calls of the indexer's two losses."""

from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import sparse as bench
from jaxops._cli.cases import indexer
from jaxops._cli.cases.call import ROUNDING, Call, highest, with_gradient
from jaxops._cli.cases.draw import Draw
from jaxops._cli.cases.example import (
    ATTENTION,
    MASKS,
    QUERIES,
    SLOTS,
    Example,
    Labelled,
    ints,
)
from jaxops._cli.cases.inputs import BF16, F32, MIB, K, integers, key_indices, normal
from jaxops._cli.cases.record import Cases, Timed
from jaxops._cli.cases.sparse import LATENT, NSA, Heads, timed_sizes
from jaxops._core.sizes import ceil_div


def kl_loss(batch: int, queries: int, keys: int, slots: int, heads: Heads, dtype: DTypeLike = BF16) -> Call:
    arguments = dict(
        scores=normal(F32, batch, queries, slots),
        indices=key_indices(keys, batch, queries, slots),
        **heads.q_and_k(dtype, batch, queries, keys),
    )
    return Call(jaxops.indexer_kl_loss, arguments, ROUNDING, differentiated=1, scratch=2048 * MIB)


def warm_up(
    batch: int, queries: int, keys: int, index: tuple[int, int], heads: Heads, dtype: DTypeLike = BF16
) -> Call:
    """`index` has the number of the indexer's heads, and their size."""
    index_q, index_k, _ = indexer.forward(batch, queries, keys, *index, dtype).inputs.values()
    arguments = dict(
        index_q=index_q,
        index_k=index_k,
        weights=normal(F32, batch, queries, index[0], scale=(index[0] * index[1]) ** -0.5),
        **heads.q_and_k(dtype, batch, queries, keys),
        causal=queries <= keys,
    )
    return Call(jaxops.indexer_warmup_loss, arguments, ROUNDING, differentiated=3, scratch=2048 * MIB)


def block_loss(
    batch: int, tokens: int, entries: int, block_size: int, heads: Heads, per_group: bool = True
) -> Call:
    """A causal `kl_loss` of blocks."""
    lists = (batch, tokens, *[heads.key] * per_group, entries)
    indices = integers(-1, ceil_div(tokens, block_size), *lists)
    call = kl_loss(batch, tokens, tokens, entries, heads)
    return call.passing(scores=normal(F32, *lists), indices=indices, block_size=block_size, causal=True)


def pooled(warm_up: Call, block_size: int) -> Call:
    """Gives a warm-up one index key for each block."""
    batch, keys, dim = warm_up.shape("index_k")
    index_k = indexer.forward(batch, 1, keys // block_size, 1, dim).inputs["k"]
    return warm_up.passing(index_k=index_k, block_size=block_size)


def _drawn_kl_loss(d: Draw) -> Call:
    scores, lse = d.per_query(d.slots, dtype=F32), d.of((None, d.per_query(d.heads, dtype=F32)))
    q, k = d.per_query(d.heads, d.dim), d.per_key(d.groups, d.dim)
    arguments = dict(scores=scores, indices=d.indices, q=q, k=k, lse=lse, causal=False)
    return Call(jaxops.indexer_kl_loss, arguments).passing(block_size=d.of((1, 1, 4, 6, 64)))


def _drawn_warm_up(d: Draw) -> Call:
    index_q, index_k, weights = indexer.drawn_operands(d).values()
    q, k = d.per_query(d.heads, d.value_dim), d.per_key(d.groups, d.value_dim)
    arguments = dict(index_q=index_q, index_k=index_k, weights=weights, q=q, k=k)
    return Call(jaxops.indexer_warmup_loss, arguments, differentiated=3)


def _timed_warm_up(platform: str) -> Timed:
    if platform == "cpu":
        return {"sparse/warm-up": (bench.warm_up, warm_up(1, K, K, (4, 64), Heads(9, 1, 64)))}
    return {"sparse/warm-up": (bench.warm_up, warm_up(1, 4 * K, 4 * K, (64, 128), Heads(128, 1, 128)))}


_SMALL_INDEXER = dict(index_q=QUERIES, index_k=Labelled("BSD"), weights=Labelled("BTH", unit=0.25))
_SMALL_BLOCKS = dict(scores=Labelled("BTGK"), indices=ints("BTGK", -1, 16), block_size=4, key_range=(2, 47))

INDEXER_KL_LOSS = Cases(
    "indexer_kl_loss",
    examples=[
        Example(jaxops.indexer_kl_loss, dict(scores=Labelled("BTK"), indices=SLOTS, **ATTENTION), "BT"),
        Example(jaxops.indexer_kl_loss, _SMALL_BLOCKS | ATTENTION, "BT", name="block_kl_loss"),
    ],
    checked={
        "plain": kl_loss(1, 64, 256, 128, Heads(8, 2, 64)),
        "odd": highest(kl_loss(3, 5, 83, 7, Heads(9, 3, 20), F32)),
        "latent": kl_loss(1, 24, 3000, 600, LATENT),
        "soft-cap": kl_loss(1, 24, 300, 100, Heads(8, 2, 64)).passing(soft_cap=2.0),
        "long": kl_loss(1, 8300, 50, 7, Heads(64, 64, 8)),
        "blocks-128": block_loss(2, 301, 3, 128, Heads(32, 2, 128)),
        "blocks-4": block_loss(1, 301, 40, 4, Heads(16, 2, 256), per_group=False),
    },
    compiled={
        "loss-latent-32K": with_gradient(kl_loss(1, 32 * K, 32 * K, 2048, LATENT)),
        "loss-blocks-128": with_gradient(block_loss(1, 32 * K, 16, 128, NSA)),
        "loss-9-heads-float32": with_gradient(kl_loss(2, 512, 512, 64, Heads(9, 3, 64), F32)),
    },
    compiled_odd={"loss-odd-soft-cap": with_gradient(kl_loss(1, K, K, 256, LATENT).passing(soft_cap=50.0))},
    drawn=_drawn_kl_loss,
    timed=lambda platform: {"sparse/loss": (bench.loss, kl_loss(*timed_sizes(platform), LATENT))},
)

INDEXER_WARMUP_LOSS = Cases(
    "indexer_warmup_loss",
    examples=[
        Example(jaxops.indexer_warmup_loss, _SMALL_INDEXER | ATTENTION | MASKS, "BT", derivative="reverse")
    ],
    checked={
        "plain": warm_up(1, 128, 128, (4, 64), Heads(4, 2, 64)),
        "odd": highest(warm_up(2, 70, 83, (3, 20), Heads(6, 3, 7), F32)),
        "many-keys": warm_up(1, 1100, 1300, (4, 128), Heads(4, 1, 576)),
        "window-soft-cap": warm_up(1, 200, 200, (4, 64), Heads(4, 2, 64)).passing(window=70, soft_cap=2.0),
        "pooled": pooled(warm_up(1, 301, 301, (4, 64), Heads(4, 2, 64)), 4),
        "long": warm_up(1, 4300, 70, (64, 128), Heads(2, 1, 64)),
    },
    compiled={
        "warmup-latent-32K": with_gradient(warm_up(1, 32 * K, 32 * K, (64, 128), LATENT)),
        "warmup-grouped-4K": with_gradient(warm_up(1, 4 * K, 4 * K, (64, 128), Heads(32, 8, 128))),
    },
    compiled_odd={
        "warmup-odd-83-tokens": with_gradient(warm_up(3, 83, 83, (3, 20), Heads(9, 3, 32), F32)),
        "warmup-odd-soft-cap": with_gradient(
            warm_up(1, K, K, (4, 64), Heads(8, 2, 128)).passing(soft_cap=50.0)
        ),
    },
    drawn=_drawn_warm_up,
    timed=_timed_warm_up,
)
