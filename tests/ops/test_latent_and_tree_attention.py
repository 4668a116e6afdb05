"""`paged_attention` with values that are a part of the keys, and with trees of draft tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops._core.pool import as_pool
from tests.support import oracle
from tests.support.attention_checks import assert_close, check, problem, random_trees
from tests.support.devices import V5E, on
from tests.support.implementations import skip_if_jax_is_too_old_for
from tests.support.marks import unusual, unusual_but, unusual_case, usual_on
from tests.support.oracle import BF16, F32, FP8, assert_same

pytestmark = [pytest.mark.has_cpu_kernel, pytest.mark.has_portable_kernel]


def latent(value_dim, *args, **options):
    q, k, _, table, lengths = problem(*args, **options)
    return q, k, value_dim, table, lengths


LATENT = {
    "deepseek_decode": (512, [330, 0, 64], 1, (16, 1), 64, (576, 1)),
    "deepseek_with_all_heads": (512, [70], 1, (128, 1), 64, (576, 1)),
    "odd": (13, [83, 4], 2, (6, 2), 5, (20, 1), F32),
    "all_channels": (64, [83], 1, (2, 1), 16, (64, 1)),
}


@pytest.mark.parametrize("case", unusual_but(["deepseek_decode"], LATENT))
def test_latent_decode(implementation, case):
    check(latent(*LATENT[case]))


@unusual
def test_latent_prefill_beside_decode(implementation):
    args = latent(512, [140, 30, 9], 9, (16, 1), 32, (576, 1))
    check(args, q_lengths=[9, 1, 0], window=100, sinks=np.linspace(-1, 4, 16, dtype=F32))


@unusual
def test_fp8_latent_values_take_the_keys_scale(implementation):
    check(latent(128, [90], 1, (4, 2), 32, (192, 1), kv_dtype=FP8), k_scale=F32([0.5, 1.5]))


@pytest.mark.shipped
@usual_on("tpu")
def test_a_latent_tree_crosses_the_shipped_blocks(implementation):
    """A TPU takes several blocks of keys, two tiles of queries and two words of each mask."""
    check(latent(512, [600], 34, (16, 1), 128, (576, 1)), tree_mask=random_trees(1, 34))


@pytest.mark.parametrize("window", [None, unusual_case(3), unusual_case(70)])
def test_trees(implementation, window):
    """The first tree crosses a tile of keys, the second is padded, and the third has nothing before it."""
    q, *rest = problem([133, 40, 11], 11, (2, 1), 32)
    q[1, 6:] = np.nan
    check((q, *rest), q_lengths=[11, 6, 11], tree_mask=random_trees(3, 11), window=window)


@unusual
@pytest.mark.parametrize(("queries", "window"), [(64, None), (70, 40)])
def test_any_mask_over_latent_keys(implementation, queries, window):
    """A row may see later rows, and need not see itself or anything."""
    mask = np.random.default_rng(0).random((2, queries, queries)) < 0.5
    mask[:, 5] = False
    check(latent(128, [200, queries], queries, (3, 1), 16, (192, 1)), tree_mask=mask, window=window)


@unusual
def test_a_tree_over_latent_pages_that_are_folded_for_a_tpu(implementation):
    q, k, *rest = latent(24, [70, 9], 5, (2, 1), 32, (32, 1))
    pool = as_pool(jnp.asarray(k))
    pool = pool.converted(pool.layout.for_tpu())
    assert pool.layout.fold == 4
    options = {"tree_mask": random_trees(2, 5), "window": 40}
    got = jaxops.paged_attention(q, pool, *rest, layer=0, return_lse=True, **options)
    assert_close(got, oracle.paged_attention(q, k, *rest, **options), BF16)


@unusual
def test_packed_trees_match_padded_ones(implementation):
    q_lengths = [5, 0, 2]
    q, *rest = problem([40, 9, 20], 6, (2, 1))
    options = {"tree_mask": random_trees(3, 6), "window": 4}
    want = oracle.paged_attention(q, *rest, q_lengths=q_lengths, **options)

    def pack(x):  # The last row has no owner.
        return np.concatenate([x[0, :5], x[2, :3]])

    got = jaxops.paged_attention(pack(q), *rest, q_offsets=[0, 5, 5, 7], return_lse=True, **options)
    assert_close(got, [pack(x) for x in want], BF16)


def test_a_branch_of_a_tree_gets_what_it_would_get_alone():
    q, k, v, table, lengths = problem([16], 6, page_size=16, dtype=F32)
    parents = [-1, 0, 0, 1, 2, 4]
    mask = np.eye(6, dtype=bool)
    for row, parent in enumerate(parents[1:], 1):
        mask[row] |= mask[parent]
    branch = [0, 2, 4, 5]
    alone = [x[:, :, [*range(10), *(10 + row for row in branch)]] for x in (k, v)]
    want, _ = oracle.paged_attention(q[:, branch], *alone, table, [14], window=3)
    got = jaxops.paged_attention(q, k, v, table, lengths, tree_mask=mask[None], window=3)
    np.testing.assert_allclose(np.asarray(got)[:, branch], want, atol=2e-4)


@pytest.mark.usefixtures("quick_compiles")
def test_packed_queries_past_the_tree_are_padding_and_are_reported():
    q, k, v, table, lengths = problem([9], 3, dtype=F32)
    mask = np.ones((1, 2, 2), bool)

    def attend(offsets):
        return jaxops.paged_attention(q[0], k, v, table, lengths, q_offsets=offsets, tree_mask=mask)

    error, got = jax.jit(checkify.checkify(attend))(np.array([0, 3]))
    assert "more than the 2 queries of tree_mask" in error.get()
    want, _ = oracle.paged_attention(q[:, :2], k, v, table, [8], tree_mask=mask)
    np.testing.assert_allclose(got[:2], want[0], atol=2e-4)
    assert_same(got[2], np.zeros(got.shape[1:]))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("changes", "form"), [({"v_pages": 64}, "an int for v_pages"), ({"tree_mask": [[[True]]]}, "a tree_mask")]
)
def test_a_tpu_takes_these_forms_of_its_kernel_only_by_name(changes, form):
    skip_if_jax_is_too_old_for("tpu")
    q, k, v, table, lengths = problem([5], dims=(128, 128))
    arguments = {"q": q, "k_pages": k, "v_pages": v, "page_table": table, "lengths": lengths} | changes
    with on(V5E):
        (automatic,) = jaxops.explain(jaxops.paged_attention, **arguments)
        (named,) = jaxops.explain(jaxops.paged_attention, **arguments, implementation="tpu")
    assert (automatic.implementation, named.implementation) == ("xla", "tpu")
    assert f"with {form} the kernel has not been through the TPU compiler" in automatic.reason
