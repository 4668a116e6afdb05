"""A Flax NNX block of sparse attention takes the same Optax step on a mesh as on one device.

Flax uses jax's internals and lags behind its newest release, so this folder runs with the pinned jax.
"""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxops
from tests.support.meshes import make_mesh
from tests.support.operator_table import assert_close
from tests.support.oracle import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")
P = jax.P
WIDTH, X = 16, normal(0, (2, 24, 16))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.q, self.k, self.v = (
            nnx.LinearGeneral(WIDTH, (n, 8), use_bias=False, rngs=rngs) for n in (4, 2, 2)
        )
        self.index_q = nnx.LinearGeneral(WIDTH, (3, 8), use_bias=False, rngs=rngs)
        self.index_k, self.weights = (nnx.Linear(WIDTH, n, use_bias=False, rngs=rngs) for n in (8, 3))

    def __call__(self, x):
        q, k, v = self.q(x), self.k(x), self.v(x)
        scores, indices = jaxops.lightning_indexer(self.index_q(x), self.index_k(x), self.weights(x), top_k=6)
        out, lse = jaxops.sparse_attention(q, k, v, indices, return_lse=True)
        return out, jaxops.indexer_kl_loss(scores, indices, q, k, lse=lse)


@nnx.jit
def train(block, optimizer, x):
    def loss(block):
        out, divergence = block(x)
        return (out**2).mean() + divergence.mean()

    value, gradients = nnx.value_and_grad(loss)(block)
    optimizer.update(block, gradients)
    return value


def step(place=lambda x, _: x):
    """The loss, and how far each parameter moved. The attention's are sharded by head."""
    block = Block(nnx.Rngs(0))
    before = jax.device_get(nnx.to_pure_dict(nnx.state(block)))
    for name in before:
        kernel = getattr(block, name).kernel
        kernel.set_value(place(kernel[...], P(None, "y") if name in "qkv" else P()))
    arguments = block, nnx.Optimizer(block, optax.sgd(1.0, momentum=0.9), wrt=nnx.Param), place(X, P("x"))
    loss = train(*arguments)
    return loss, jax.tree.map(np.subtract, nnx.to_pure_dict(nnx.state(block)), before), block


@pytest.fixture(scope="module")
def on_one_device():
    return step()[:2]


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_sharded_step_matches_the_single_device_one(kind, on_one_device):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        loss, moved, block = step(jax.device_put)
    assert_close((loss, moved), on_one_device)
    assert all(np.abs(x).max() > 1e-3 for x in jax.tree.leaves(moved))
    assert block.k.kernel[...].sharding.is_equivalent_to(jax.NamedSharding(mesh, P(None, "y")), 3)
