"""The indexer's two losses where a score stands for a block, or each key head has a list of its own."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops._cli.bench.catalogue import ON_REQUEST
from tests.support import sparse_oracle as oracle
from tests.support.indexer_oracle import assert_near
from tests.support.losses import dense, selected, warmup_operands
from tests.support.marks import in_ci, in_the_rest, unusual
from tests.support.oracle import BF16, F32, f64, normal
from tests.support.sparse_checks import TOLERANCE

pytestmark = pytest.mark.has_portable_kernel


def pooled_operands(batch, queries, keys, rows, **sizes):
    index_q, index_k, *others = warmup_operands(batch, queries, keys, **sizes)
    return index_q, index_k[:, :rows], *others


@pytest.mark.tier("ci", xla="test")
@pytest.mark.parametrize(
    ("block_size", "lists", "heads", "dtype", "softmax"),
    [
        (4, (2, 19), (6, 2), F32, ["sinks"]),
        pytest.param(6, (5,), (4, 2), F32, ["lse", "soft_cap"], marks=in_the_rest),
        pytest.param(128, (2, 2), (32, 2), BF16, ["lse"], marks=in_the_rest),
        pytest.param(1, (3, 70), (3, 3), F32, [], marks=in_the_rest),
        pytest.param(16, (1, 5), (72, 1), BF16, [], marks=in_the_rest),
    ],
)
def test_a_listed_block_has_the_attention_of_its_visible_keys(
    implementation, block_size, lists, heads, dtype, softmax
):
    keys, positions = 203, np.array([[202, 129, -1], [5, 70, 190]])
    q, k, _, _ = oracle.operands(2, 3, keys, 1, heads, (32, 1), dtype)
    indices = np.random.default_rng(0).integers(-1, keys // block_size + 2, (2, 3, *lists))
    indices[..., 0] = (
        positions.reshape(2, 3, *[1] * (len(lists) - 1)) // block_size
    )  # It is cut at the query.
    options = dict(sinks=normal(6, heads[0]), lse=5 + normal(7, q.shape[:3]), soft_cap=1.5)
    options = {name: options[name] for name in softmax} | dict(block_size=block_size)
    is_empty = (indices * block_size > positions.reshape(2, 3, *[1] * len(lists))) | (
        (indices + 1) * block_size <= 2
    )
    scores = np.where(is_empty, np.nan, normal(5, indices.shape)).astype(F32)
    q[0, 2] = k[:, :2] = k[1, 191:] = np.nan
    found = selected(scores, indices, q, k, q_positions=positions, key_range=(2, keys), **options)
    assert_near(
        found, oracle.indexer_kl_loss(scores, indices, q, k, key_range=(2, positions + 1), **options), 1e-4
    )


@unusual
def test_each_list_keeps_its_target_when_its_sinks_take_everything(implementation):
    q, k, _, _ = oracle.operands(1, 2, 16, 1)
    indices, scores = np.broadcast_to([0, 3, 1], (1, 2, 2, 3)), normal(5, (1, 2, 2, 3))
    options = dict(block_size=4, key_range=(0, 14), sinks=np.array([200, 201, 0, 1], F32))
    expected = oracle.indexer_kl_loss(scores, indices, q, k, **options)
    assert_near(selected(scores, indices, q, k, **options), expected, 1e-4)


@pytest.mark.tier("rest", xla="test", reference="ci")
@pytest.mark.parametrize(
    ("block_size", "rows", "dtype", "options"),
    [
        (4, 37, F32, dict(sinks=normal(6, 4), key_range=(np.arange(70)[None] + 9, 150))),
        pytest.param(16, 10, BF16, dict(lse=5 + normal(6, (1, 70, 4)), soft_cap=1.5), marks=in_the_rest),
        pytest.param(3, 50, F32, dict(q_lengths=[66], k_lengths=[65]), marks=in_the_rest),
        pytest.param(7, 22, F32, dict(causal=False), marks=in_the_rest),
    ],
)
def test_the_warm_up_of_pooled_keys_sees_whole_blocks(implementation, block_size, rows, dtype, options):
    args = pooled_operands(1, 70, 150, rows, dtype=dtype)
    args[1][:, 150 // block_size :] = np.nan
    found, expected = (
        f(*args, block_size=block_size, **options) for f in (dense, oracle.indexer_warmup_loss)
    )
    assert_near(found[:1], expected[:1], 1e-4)
    assert_near(found[1:], expected[1:], TOLERANCE[dtype])


@unusual
def test_the_warm_up_keeps_its_target_when_the_unfinished_block_takes_everything(implementation):
    *_, q, k, _ = args = pooled_operands(1, 1, 14, 3)
    q[..., 0], k[..., 0] = 1, 0
    k[:, 13, :, 0] = 1000
    assert_near(dense(*args, block_size=4), oracle.indexer_warmup_loss(*args, block_size=4), 1e-4)


@in_ci
@pytest.mark.usefixtures("quick_compiles")
def test_the_warm_up_is_the_selected_loss_with_every_block_that_the_indexer_sees():
    *indexer, q, k, dloss = args = pooled_operands(1, 23, 23, 5)

    @jax.jit
    def loss(*indexer):
        selection = jaxops.lightning_indexer(*indexer, top_k=5, compression=4, window=10)
        _, lse = jaxops.range_attention(q, k, k, window=10, return_lse=True)
        return jaxops.indexer_kl_loss(*selection, q, k, block_size=4, causal=True, window=10, lse=lse)

    expected, backward = jax.vjp(loss, *indexer)
    assert_near(dense(*args, block_size=4, window=10), map(f64, (expected, *backward(dloss))), 1e-4)


@pytest.mark.usefixtures("quick_compiles")
def test_the_warm_up_of_no_whole_block_gives_zeros():
    assert not any(x.any() for x in dense(*pooled_operands(1, 3, 3, 1), block_size=4))


@in_ci
@pytest.mark.usefixtures("quick_compiles")
def test_neither_loss_stores_a_number_for_each_key_of_its_blocks():
    tokens = 16384

    def both(scores, indices, *args):
        listed = selected(scores, indices, *args[3:5], block_size=128, causal=True, sinks=1.0)
        return listed, dense(*args, block_size=4)

    args = [jax.ShapeDtypeStruct((1, tokens, *x.shape[2:]), F32) for x in warmup_operands(1, 1, 1)]
    args[1] = args[1].update(shape=(1, tokens // 4, 32))
    lists = [jax.ShapeDtypeStruct((1, tokens, 2, 16), dtype) for dtype in (F32, np.int32)]
    with jaxops.use_implementation("xla"):
        scratch = jax.jit(both).lower(*lists, *args).compile().memory_analysis().temp_size_in_bytes
    assert scratch < tokens * 2 * 16 * 128 * 4 / 4


@in_the_rest
def test_a_block_indexer_with_its_loss_takes_at_most_1_gib_at_128k_tokens():
    assert 0 < ON_REQUEST["layer/memory-block-indexer-128K"]().contenders["jaxops"]().scratch <= 1 << 30


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (4, {}, "if each is pooled from n keys, pass block_size=n"),
        (4, dict(compression=4), "if each is pooled from n keys, pass block_size=n"),
        (16, dict(block_size=4), "pool them, or leave block_size out"),
        (5, dict(block_size=4), "5 rows, but k has 16 keys and block_size is 4; expected 4"),
        (4, dict(block_size=4, compression=4, q_positions=np.arange(16)), "leave compression out"),
        (4, dict(block_size=0), "block_size"),
    ],
)
def test_a_warm_up_whose_keys_do_not_match_raises_with_the_fix(rows, options, message):
    with pytest.raises(ValueError, match=message):
        jaxops.indexer_warmup_loss(*pooled_operands(1, 16, 16, rows)[:5], **options)


@pytest.mark.parametrize(
    ("lists", "options", "message"),
    [
        ((3,), dict(block_size=4), "pass causal=True to hide them"),
        ((3,), dict(block_size=4, causal=True, compression=4), "leave compression out"),
        ((4, 3), {}, r"expected \[B, T, K\] or \[B, T, G, K\]"),
    ],
)
def test_a_selected_loss_in_doubt_raises_with_the_fix(lists, options, message):
    q, k, _, _ = oracle.operands(1, 16, 16, 1)
    indices = np.zeros((1, 16, *lists), int)
    with pytest.raises(ValueError, match=message):
        jaxops.indexer_kl_loss(indices.astype(F32), indices, q, k, **options)


def test_blocks_that_the_attention_read_are_not_taken_for_keys():
    q, k, v, _ = oracle.operands(1, 16, 16, 1)

    def layer(blocks):
        def loss(indices, **options):
            return jaxops.indexer_kl_loss(indices.astype(F32), indices, q, k, **options)

        _, lse = jaxops.sparse_attention(q, k, v, blocks, block_size=4, causal=True, return_lse=True)
        with pytest.raises(ValueError, match=r"^indices belongs .* pass block_size=4"):
            loss(blocks)
        with pytest.raises(ValueError, match=r"^lse belongs .* pass block_size=4"):
            loss(blocks[..., :2], lse=lse)
        return loss(blocks.repeat(4, 2) * 4 + np.tile(np.arange(4), 3)[None, None], causal=True, lse=lse)

    assert jax.eval_shape(layer, np.zeros((1, 16, 3), np.int32)).shape == (1, 16)


def test_an_indexers_blocks_are_not_taken_for_keys():
    def losses(q, k):
        heads, pooled = q[:, :, :1], k[:, ::4]
        of_blocks = jaxops.block_indexer(heads, k[:, :, 0], block_size=4, top_k=2)
        of_pooled = jaxops.lightning_indexer(heads, pooled[:, :, 0], heads[..., 0], top_k=2, compression=4)
        for selection in (of_blocks, of_pooled):
            with pytest.raises(ValueError, match=r"^indices belongs to a \w+_indexer .* pass block_size=4"):
                jaxops.indexer_kl_loss(*selection, q, k)
        return jaxops.indexer_kl_loss(*of_pooled, q, pooled)  # DeepSeek-V4 attends to the compressed keys.

    assert jax.eval_shape(losses, np.zeros((1, 16, 2, 8), F32), np.zeros((1, 16, 1, 8), F32)).shape == (1, 16)


@pytest.mark.parametrize("tokens", [4, 7, 12, 16])
def test_compressed_keys_with_the_tokens_after_them_are_taken_as_keys(tokens):
    def loss(q, pooled, k):
        selection = jaxops.lightning_indexer(q, pooled[:, :, 0], q[..., 0], top_k=1, compression=4)
        return jaxops.indexer_kl_loss(*selection, q, jax.numpy.concatenate([pooled, k], 1))

    shapes = (jax.ShapeDtypeStruct((1, rows, 1, 8), F32) for rows in (tokens, tokens // 4, tokens))
    assert jax.eval_shape(loss, *shapes).shape == (1, tokens)
