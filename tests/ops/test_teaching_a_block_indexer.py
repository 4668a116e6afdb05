"""Teaches a small indexer of MiniMax-M3's kind to select for a layer of SmolLM2, as docs/training.md does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops._models.hugging_face import files, weight_files
from jaxops._models.hugging_face.text import Text
from jaxops._models.indexer_training import corpus, frozen
from jaxops._models.parts import rotate
from tests.support.marks import in_the_rest
from tests.support.oracle import F32, f64, normal
from tests.support.tiny_model import read_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 3  # The first in which the latest blocks are not the best.
TOKENS, BLOCK, TOP_K, GROUPS, DIM = 512, 16, 4, 3, 64
JUDGED = slice(2 * TOP_K * BLOCK, None)  # These queries must leave out over half of their blocks.
WARM_UP_STEPS, SPARSE_STEPS = 96, 96
ADAM = optax.adam(optax.cosine_decay_schedule(0.1, WARM_UP_STEPS + SPARSE_STEPS), b2=0.95)


def activations():
    """Those of 32 sequences to learn from, and of 4 that are held out. The layer's input is standardised."""
    folder = weight_files.fetch(files.fetch_description(MODEL)).path
    model = read_model(folder)
    text = corpus.split(corpus.default_text(), "the text", Text(files.Folder(folder)), model.config, TOKENS)
    tokens = np.concatenate([text.training[::2], text.held_out[::4]])
    streams = frozen.embed(model, tokens, np.broadcast_to(np.arange(TOKENS, dtype=np.int32), tokens.shape))
    for layer in model.layers[: LAYER + 1]:
        streams, found = zip(*(frozen.dense_layer(model.config, layer, x) for x in streams), strict=True)
    inputs = np.concatenate([x.normal for x in found[:-4]])
    mean = inputs.mean((0, 1), keepdims=True)
    deviation = (inputs - mean).std()
    found = [x._replace(normal=(x.normal - mean) / deviation) for x in found]
    return found[:-4], found[-4:]


def project(weights, x):
    matrix, bias = weights
    heads = (x.normal @ matrix * len(matrix) ** -0.5 + bias[None, None]).reshape(1, TOKENS, GROUPS + 1, DIM)
    heads = rotate(heads, *x.rotation)
    return heads[:, :, :GROUPS] * DIM**-0.5, heads[:, :, GROUPS]


@jax.jit
def select(weights, x):
    return jaxops.block_indexer(*project(weights, x), block_size=BLOCK, top_k=TOP_K, keep_last=1)


def warm_up_loss(weights, x):
    index_q, index_k = project(weights, x)

    def of_key_head(index_q, q, k):
        both = jnp.concatenate([index_q, -index_q], 2)
        signs = jnp.broadcast_to(jnp.array([1.0, -1.0]), both.shape[:3])
        return jaxops.indexer_warmup_loss(both, index_k, signs, q, k).mean()

    return sum(map(of_key_head, *(jnp.split(y, GROUPS, 2) for y in (index_q, x.q, x.k)))) / GROUPS


def sparse_loss(weights, x):
    return jaxops.indexer_kl_loss(
        *select(weights, x), x.q, x.k, block_size=BLOCK, causal=True, lse=x.lse
    ).mean()


@functools.partial(jax.jit, static_argnums=0)
def step(loss, weights, state, x):
    with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to the power of an integer count.
        updates, state = ADAM.update(jax.grad(loss)(weights, x), state)
    return optax.apply_updates(weights, updates), state


def block_mass(x):
    """`[queries, key heads, blocks]`, in float64."""
    q = f64(x.q[0]).reshape(TOKENS, GROUPS, -1, DIM)
    logits = np.einsum("tgrd,sgd->tgrs", q, f64(x.k[0]), optimize=True) * DIM**-0.5
    weights = np.exp(np.where(np.tri(TOKENS, dtype=bool)[:, None, None], logits, -np.inf))
    weights /= weights.sum(3, keepdims=True)
    return weights.sum(2).reshape(TOKENS, GROUPS, -1, BLOCK).sum(3)[JUDGED]


@in_the_rest
@pytest.mark.model
def test_it_recovers_95_percent_of_the_mass_that_the_best_blocks_hold():
    training, held_out = activations()
    mass = np.concatenate([block_mass(x) for x in held_out])

    def recovered(weights):
        blocks = np.concatenate([select(weights, x)[1][0, JUDGED] for x in held_out])
        assert (blocks >= 0).all()
        return np.take_along_axis(mass, blocks, 2).sum() / np.sort(mass)[..., -TOP_K:].sum()

    def trained(loss, steps, weights, state):
        for i in range(steps):
            weights, state = step(loss, weights, state, training[i % len(training)])
        return weights, state

    size = (GROUPS + 1) * DIM
    untrained = 0.15 * normal(0, (training[0].normal.shape[2], size)), np.zeros(size, F32)
    warm, state = trained(warm_up_loss, WARM_UP_STEPS, untrained, ADAM.init(untrained))
    final, _ = trained(sparse_loss, SPARSE_STEPS, warm, state)
    at_first, after_warm_up, at_last = map(recovered, (untrained, warm, final))
    assert at_first < 0.6 and 0.9 < after_warm_up < at_last and at_last >= 0.95
