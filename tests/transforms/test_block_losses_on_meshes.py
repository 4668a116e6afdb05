"""The losses of blocks on four devices and under `vmap`, with sinks that take nearly all of some heads."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.support import sparse_oracle as oracle
from tests.support.indexer_oracle import assert_near
from tests.support.losses import dense, selected, warmup_operands
from tests.support.marks import in_the_rest
from tests.support.meshes import make_mesh, place, spec
from tests.support.operator_table import only_xla
from tests.support.oracle import F32, normal

pytestmark = [in_the_rest, pytest.mark.usefixtures("quick_compiles")]

SINKS = np.array([200, 201, 0, 1], F32)
AXES = ("BTGK", "BTGK", "BTHD", "BSD", "BTH", "BTHD", "BSGD", "BT")


def operands():
    index_q, index_k, *others = warmup_operands(2, 16, 16)
    blocks = np.random.default_rng(0).integers(-1, 4, (2, 16, 2, 3), np.int32)
    return normal(5, blocks.shape), blocks, index_q, index_k[:, :4], *others


def both_losses(scores, blocks, *args):
    options = dict(block_size=4, causal=True, sinks=SINKS)
    return *selected(scores, blocks, *args[3:5], **options), *dense(*args, **options)


def in_float64(scores, blocks, *args):
    options = dict(block_size=4, sinks=SINKS)
    listed = oracle.indexer_kl_loss(scores, blocks, *args[3:5], key_range=(0, np.arange(16) + 1), **options)
    return *listed, *oracle.indexer_warmup_loss(*args, **options)


@only_xla
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_by_position_and_head(implementation, kind):
    mesh, layout = make_mesh(kind), dict(T="x", S="x", H="y", G="y")
    placed = place(operands(), tuple(spec(axes, layout) for axes in AXES), mesh)
    with jax.set_mesh(mesh):
        found = jax.jit(both_losses)(*placed)
    assert_near(found, in_float64(*operands()), 1e-4)


@only_xla
def test_under_vmap(implementation):
    found = jax.jit(jax.vmap(both_losses))(*(x[:, None] for x in operands()))
    assert_near([x[:, 0] for x in found], in_float64(*operands()), 1e-4)
