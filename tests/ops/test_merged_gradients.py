"""16-bit gradients through `merge_attention` are within 2% of float64, beside the parts' offsets."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._ops.attention import origins
from tests.support import sparse_oracle
from tests.support.key_offsets import assert_within_2_percent, with_offset
from tests.support.marks import in_ci, in_the_rest, unusual, unusual_but, usual_on
from tests.support.meshes import make_mesh, place
from tests.support.operator_table import only_xla
from tests.support.oracle import BF16, F16, F32

pytestmark = pytest.mark.has_portable_kernel

TOKENS, WINDOW, GROUP = 16, 4, 4
POSITION = np.arange(TOKENS)[None, :, None]
NEAR = POSITION - np.arange(WINDOW)
FAR = np.where(np.arange(TOKENS // GROUP) < (POSITION + 1) // GROUP, np.arange(TOKENS // GROUP), -1)


def operands(k_offset=40, v_offset=None, dtype=BF16, sink=-np.inf, first_logit=None):
    """The queries, the sinks, the keys and any values: those of the tokens, and then of the entries."""
    q = with_offset(0, (1, TOKENS, 2), 0, dtype)
    offsets = [k_offset] if v_offset is None else [k_offset, v_offset]
    stored = [with_offset(1 + i, (1, TOKENS + TOKENS // GROUP, 1), x, dtype) for i, x in enumerate(offsets)]
    if first_logit is not None:  # The first entry takes nearly all the weight of the queries that see it.
        q[..., 0], stored[0][..., 0] = 8, 0
        stored[0][:, TOKENS, :, 0] = first_logit
        stored[0][:, TOKENS, :, 1:] = stored[0][..., 1:].mean(1, F32)
    return q, np.full(2, sink, F32), *stored


def parts(q, sinks, k, v=None, sparse=False):
    """The manual's DeepSeek-V4 layers."""
    tokens, entries = ((k[:, x], 64 if v is None else v[:, x]) for x in (np.s_[:TOKENS], np.s_[TOKENS:]))
    near = jaxops.range_attention(q, *tokens, window=WINDOW, sinks=sinks, return_lse=True)
    if sparse:
        return near, jaxops.sparse_attention(q, *entries, FAR, return_lse=True)
    return near, jaxops.range_attention(q, *entries, compression=GROUP, return_lse=True)


def merged(*args, sparse=False):
    return jaxops.merge_attention(*parts(*args, sparse=sparse))[0]


def dout_for(q, first_query=0):
    return np.where(POSITION[..., None] >= first_query, with_offset(4, q.shape[:3], 0), 0).astype(q.dtype)


def gradients(attend, *args, first_query=0):
    dq, dsinks, *others = jax.vjp(attend, *args)[1](dout_for(args[0], first_query))
    return [dq, *others, dsinks]


def exact_gradients(q, sinks, k, v=64, first_query=0):
    """Those of one attention over all the keys."""
    keys = np.concatenate([NEAR, np.where(FAR >= 0, FAR + TOKENS, -1)], 2)
    *others, dsinks = sparse_oracle.sparse_attention_grad(
        q, k, v, keys, dout_for(q, first_query), sinks=sinks
    )
    return [*others, np.where(sinks == -np.inf, 0, dsinks)]


CASES = {
    "latent": dict(),
    "keys": dict(v_offset=0),
    "values": dict(k_offset=0, v_offset=40),
    "sinks": dict(v_offset=40, sink=1),
    "first-key": dict(v_offset=40, first_logit=8),
    "float16": dict(v_offset=200, dtype=F16),
}


@usual_on("xla")
@pytest.mark.parametrize("case", unusual_but(["latent"], CASES))
def test_two_parts(implementation, case):
    if (implementation, case) != ("tpu", "float16"):
        args, rows = operands(**CASES[case]), dict(first_query=GROUP if case == "first-key" else 0)
        got = jax.jit(functools.partial(gradients, merged, **rows))(*args)
        assert_within_2_percent(got, exact_gradients(*args, **rows))


@unusual
def test_with_selected_entries_in_a_jitted_and_checkpointed_layer(implementation):
    layer = jax.checkpoint(jax.jit(functools.partial(merged, sparse=True)))
    assert_within_2_percent(gradients(layer, *operands()), exact_gradients(*operands()))


@in_the_rest
@only_xla
def test_eagerly_in_a_merge_of_merges_beside_nan_that_no_query_sees(implementation):
    def attend(q, sinks, k):
        padded = jnp.pad(k[:, TOKENS:], ((0, 0), (0, 2), (0, 0), (0, 0)), constant_values=jnp.nan)
        padded = padded.at[:, -1].set(-k[:, 0])
        early, late = (
            jaxops.sparse_attention(q, padded, 64, x, return_lse=True) for x in np.split(FAR, 2, axis=2)
        )
        return jaxops.merge_attention(jaxops.merge_attention(parts(q, sinks, k)[0], early), late)[0]

    assert_within_2_percent(gradients(attend, *operands()), exact_gradients(*operands()))


@in_ci
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.usefixtures("quick_compiles")
def test_with_sharded_heads_and_queries(kind):
    mesh = make_mesh(kind)
    args = place(list(operands()), [jax.P(None, "x", "y"), jax.P("y"), jax.P()], mesh)
    dout = place([dout_for(operands()[0])], [jax.P(None, "x", "y")], mesh)[0]
    with jax.set_mesh(mesh):
        attend = functools.partial(merged, sparse=True)
        dq, dsinks, dk = jax.jit(lambda dout, *args: jax.vjp(attend, *args)[1](dout))(dout, *args)
    assert_within_2_percent([dq, dk, dsinks], exact_gradients(*operands()))


@in_ci
@pytest.mark.usefixtures("quick_compiles")
def test_under_vmap_and_shard_map():
    q, sinks, k = operands()
    expected = exact_gradients(q, sinks, k)
    mapped = jax.vmap(merged, (2, 0, None), 2)
    got = gradients(lambda q, sinks, k: mapped(q[:, :, :, None], sinks, k)[:, :, :, 0], q, sinks, k)
    assert_within_2_percent(got, expected)
    by_head = jax.P(None, None, "y")
    specs = dict(in_specs=(by_head, jax.P("y"), jax.P()), out_specs=by_head)
    sharded = jax.shard_map(merged, mesh=make_mesh(AxisType.Auto), **specs)
    assert_within_2_percent(jax.jit(functools.partial(gradients, sharded))(q, sinks, k), expected)


@in_the_rest
def test_each_attention_runs_once_each_way_and_no_tracer_is_kept():
    def loops(attend):
        def both_passes(*args):
            out, backward = jax.vjp(attend, *args)
            return out, backward(out)

        with jaxops.use_implementation("xla"), jax.checking_leaks():
            return jax.jit(both_passes).lower(*operands()).as_text().count("stablehlo.while")

    def across_a_boundary(*args):
        return jaxops.merge_attention(*jax.jit(parts)(*args))[0]

    assert loops(merged) == loops(across_a_boundary) > 0
    gc.collect()
    assert not origins._origins
