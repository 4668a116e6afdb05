"""Packed rows, latent values and trees under `vmap`, on meshes and under `grad`."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.support.attention_checks import random_trees
from tests.support.indexer_oracle import grid
from tests.support.marks import in_ci
from tests.support.meshes import make_mesh, place, sent
from tests.support.operator_table import assert_close, stack
from tests.support.oracle import F32

pytestmark = [in_ci, pytest.mark.usefixtures("quick_compiles")]


def arguments(seed=0):
    rng = np.random.default_rng(seed)
    return {
        "q": grid(rng, F32, 2, 3, 4, 16),
        "packed": grid(rng, F32, 6, 4, 16),
        "pages": grid(rng, F32, 40, 2, 8, 16),
        "index_pages": grid(rng, F32, 40, 1, 8, 16),
        "table": rng.permutation(40)[:4].reshape(2, 2),
        "lengths": np.array([16 - seed, 7]),
        "offsets": np.array([0, 3 - seed, 5 - seed]),
        "tree": np.roll(random_trees(2, 3), seed, 0),
    }


def sparse_step(x):
    paged = x["table"], x["lengths"]
    scores, indices = jaxops.paged_lightning_indexer(
        x["packed"],
        x["index_pages"],
        x["packed"][..., 0],
        *paged,
        q_offsets=x["offsets"],
        top_k=4,
        k_scale=2.0,
    )
    return jaxops.paged_sparse_attention(
        x["packed"], x["pages"], 8, *paged, indices, q_offsets=x["offsets"]
    ), scores


def sparse_tree_step(x, q, **rows):
    paged, options = (x["table"], x["lengths"]), dict(tree_mask=x["tree"], **rows)
    scores, indices = jaxops.paged_lightning_indexer(
        q, x["index_pages"], q[..., 0], *paged, top_k=4, **options
    )
    return jaxops.paged_sparse_attention(
        q, x["pages"], 8, *paged, indices // 2, block_size=2, **options
    ), scores


def step(x):
    dense = x["pages"], 8, x["table"], x["lengths"]
    return (
        *sparse_step(x),
        *sparse_tree_step(x, x["q"]),
        *sparse_tree_step(x, x["packed"], q_offsets=x["offsets"]),
        jaxops.paged_attention(x["q"], *dense, tree_mask=x["tree"], window=5),
        jaxops.paged_attention(x["packed"], *dense, tree_mask=x["tree"], window=5, q_offsets=x["offsets"]),
    )


alone = jax.jit(step)


def test_vmap_over_everything_but_the_pages():
    shared = {name: arguments()[name] for name in ("pages", "index_pages")}
    entries = [{name: x for name, x in arguments(seed).items() if name not in shared} for seed in (0, 1)]
    got = jax.jit(jax.vmap(lambda x: step(x | shared)))(stack(entries))
    assert_close(got, stack([alone(x | shared) for x in entries]))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_on_a_mesh_no_pages_are_sent(kind):
    mesh = make_mesh(kind)
    specs = dict.fromkeys(arguments(), jax.P()) | dict.fromkeys(("table", "lengths", "tree"), jax.P("x"))
    specs |= {"q": jax.P("x", None, "y"), "packed": jax.P(None, "y"), "pages": jax.P(None, "y")}
    placed = place(arguments(), specs, mesh)
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(placed).compile()
        got = compiled(placed)
    assert_close(got, alone(arguments()))
    assert all(size <= arguments()["packed"].size for _, size in sent(compiled))


def test_the_gradient_of_packed_rows_is_that_of_padded_ones():
    x = arguments() | {"offsets": np.array([0, 3, 6])}

    def packed(q):
        return sum(result.sum() for result in sparse_step(x | {"packed": q.reshape(6, 4, 16)}))

    def padded(q):
        paged = x["table"], x["lengths"]
        scores, indices = jaxops.paged_lightning_indexer(
            q, x["index_pages"], q[..., 0], *paged, top_k=4, k_scale=2.0
        )
        return jaxops.paged_sparse_attention(q, x["pages"], 8, *paged, indices).sum() + scores.sum()

    assert_close(jax.jit(jax.grad(packed))(x["q"]), jax.jit(jax.grad(padded))(x["q"]))
