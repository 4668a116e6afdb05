"""`compat.ragged_paged_attention`, against float64, tpu-inference's recorded results and jax's reference."""

import functools
import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxops
from jaxops._cli.cases import servers as cases
from jaxops._cli.cases.inputs import K
from jaxops.compat import ragged_paged_attention
from tests.support import meshes
from tests.support.devices import V5E, on
from tests.support.implementations import (
    CPU,
    skip_if_jax_is_too_old_for,
    skip_unless_on_a_cpu_with_its_kernels,
)
from tests.support.marks import in_ci, in_the_rest, usual_on
from tests.support.oracle import BF16, F16, F32, FP8, assert_same, f64
from tests.support.servers import Step

RECORDED = pathlib.Path(__file__).parents[1] / "data" / "ragged_paged_attention.npz"
SMALL = Step([21, 5, 9], [1, 5, 2], page_size=4, dtype=F32)
CALL = jax.jit(ragged_paged_attention, static_argnames=("sliding_window", "update_kv_cache"))


def every_implementation(test):
    """The TPU kernel refuses this pool."""
    kernels = [pytest.param(x, marks=pytest.mark.kernel) for x in ("gpu", "portable")]
    names = [pytest.param("reference", marks=pytest.mark.reference), "xla", CPU, *kernels]
    marks = pytest.mark.has_cpu_kernel(pytest.mark.has_portable_kernel(test))
    return pytest.mark.parametrize("implementation", names, indirect=True)(marks)


@every_implementation
@pytest.mark.parametrize(
    "case", [pytest.param("a", marks=usual_on("xla", "cpu")), pytest.param("b", marks=in_the_rest)]
)
def test_gives_what_tpu_inference_recorded(implementation, case):
    with np.load(RECORDED) as file:
        given = {name[2:]: file[name] for name in file if name.startswith(case)}
    dtype, options = jnp.dtype(str(given.pop("dtype"))), json.loads(str(given.pop("options")))
    want, new_cache = given.pop("out"), given.pop("new_cache")
    given = {name: x.astype(dtype) if x.dtype == F32 else x for name, x in given.items()}
    out, pool = ragged_paged_attention(**given, **options)
    np.testing.assert_allclose(f64(out[: len(want)]), want, atol=1e-4 if dtype == F32 else 3e-2)
    assert not out[len(want) :].any()
    assert_same(pool, new_cache)


STEPS = {
    "pages of one token": (Step([70, 3, 140], [1, 3, 20], page_size=1), dict(sliding_window=90)),
    "pages of 16": (Step([150, 0, 33], [1, 0, 33], dim=128), dict(soft_cap=2.0)),
    "fp8 with a head of padding": (
        Step([130, 9], [2, 9], (6, 3), 128, stored=FP8),
        dict(k_scale=[0.5, 1, 0.25], v_scale=2.0),
    ),
    "one fp8 head on small pages": (Step([75, 9], [1, 2], (4, 1), 2, 128, stored=FP8), dict(k_scale=0.5)),
    "odd sizes": (Step([83, 3], [3, 3], (3, 1), 5, 20, F32), dict(use_causal_mask=False)),
    "wide heads": (Step([70], [2], (2, 2), 8, 160, F16), {}),
}


@every_implementation
@pytest.mark.parametrize("name", STEPS)
@in_the_rest
def test_padding_that_holds_anything_reaches_no_row_and_no_page(implementation, name):
    step, options = STEPS[name]
    step.check(**options)


@in_the_rest
@pytest.mark.usefixtures("quick_compiles")
def test_agrees_with_the_reference_that_jax_ships():
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

    step = Step([13, 13], [4, 4], page_size=4, dim=128, dtype=F32)
    given = step.arguments | {"kv_cache": np.nan_to_num(step.before)}
    options = dict(sm_scale=0.1, sliding_window=6, soft_cap=3.0, k_scale=0.5, v_scale=2.0)
    out, pool = ragged_paged_attention(**given, **options)
    table = np.clip(step.table, 0, len(pool) - 1)
    theirs = (given["queries"], pool[:, :, :, 0], given["kv_lens"], table, given["cu_q_lens"], np.int32([2]))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        np.testing.assert_allclose(out[:8], ref_ragged_paged_attention(*theirs, **options), atol=1e-5)


@in_the_rest
def test_without_an_update_it_reads_only_the_pool():
    given = SMALL.arguments
    given |= {"kv_cache": SMALL.after, "keys": given["keys"] * np.nan, "values": given["values"] * np.nan}
    SMALL.assert_gives(*CALL(**given, update_kv_cache=False))


@in_the_rest
def test_pages_behind_the_window_may_be_gone():
    table = SMALL.table.copy()
    table[0, :4] = -1
    given = SMALL.arguments | {"page_indices": table.ravel()}
    SMALL.assert_gives(*CALL(**given, sliding_window=5), sliding_window=5)
    with pytest.raises(ValueError, match="page_indices has an id"):
        ragged_paged_attention(**given, sliding_window=6)


@in_the_rest
def test_q_scale_rounds_the_queries_and_out_dtype_keeps_their_sums():
    step = Step([40], [3], stored=FP8)
    out, _ = ragged_paged_attention(
        **step.arguments, q_scale=2**-8, sm_scale=0.1, out_dtype=F32, debug_mode=True
    )
    step.q = [f64((f64(q) * 2**8).clip(-448, 448).astype(FP8)) / 2**8 for q in step.q]
    assert out.dtype == F32
    np.testing.assert_allclose(out, step.expected(sm_scale=0.1), atol=1e-5)


@in_the_rest
@pytest.mark.usefixtures("quick_compiles")
def test_it_is_mapped_scanned_and_exported_and_has_no_derivative():
    given = SMALL.arguments
    twice = jax.tree.map(lambda x: np.stack([x, x]), given)
    wide = jax.tree.map(lambda x: x.astype(np.int64) if x.dtype == np.int32 else x, given)

    def call(given):
        return ragged_paged_attention(**given)

    for stacked in (jax.jit(jax.vmap(call))(twice), jax.lax.map(call, twice)):
        SMALL.assert_gives(*(x[1] for x in stacked))
    SMALL.assert_gives(*jax.export.export(jax.jit(call))(given).call(given))
    with jax.enable_x64():
        SMALL.assert_gives(*jax.jit(call)(wide))
    with pytest.raises(TypeError, match="is for inference"):
        jax.grad(lambda q: call(given | {"queries": q})[0].sum())(given["queries"])


@pytest.mark.has_cpu_kernel
@pytest.mark.parametrize("implementation", [CPU], indirect=True)
@pytest.mark.parametrize(
    "heads", [pytest.param((6, 3), marks=in_ci), pytest.param((12, 12), marks=in_the_rest)]
)
def test_a_cpu_reads_the_heads_of_a_long_step_together(implementation, heads):
    """That takes 4096 keys for each thread."""
    Step([2100, 2500], [1, 2 * os.cpu_count() + 6], heads, dim=32, stored=FP8).check(
        k_scale=np.arange(1, heads[1] + 1) / 4
    )


def changed(name, index, value):
    array = SMALL.arguments[name].copy()
    array[index] = value
    return SMALL.arguments | {name: array}


ALL_ROWS, SECOND = slice(None), slice(1, 6)
BAD_VALUES = [
    ("distribution", 2, 6, ALL_ROWS),
    ("distribution", 2, -1, ALL_ROWS),
    ("cu_q_lens", 2, 0, ALL_ROWS),
    ("cu_q_lens", 3, 12, ALL_ROWS),
    ("kv_lens", 1, 4, SECOND),
    ("kv_lens", 1, 29, SECOND),
    ("page_indices", SMALL.table.shape[1] + 1, -1, SECOND),
    ("page_indices", SMALL.table.shape[1], len(SMALL.before), SECOND),
]


@in_ci
@pytest.mark.usefixtures("quick_compiles")
def test_a_bad_value_raises_or_under_jit_fails_only_its_own_rows():
    for name, index, value, rows in BAD_VALUES:
        given = changed(name, index, value)
        with pytest.raises(ValueError, match=f"^{name}"):
            ragged_paged_attention(**given)
        out, pool = CALL(**given)
        want, kept = SMALL.expected(), SMALL.before.copy() if rows == ALL_ROWS else SMALL.after.copy()
        want[rows], kept[SMALL.table[1, :2]] = np.nan, np.nan
        np.testing.assert_allclose(out, want, atol=1e-4)
        assert_same(pool, kept)
    out, pool = CALL(**changed("distribution", 2, 0) | {"cu_q_lens": np.full(6, -9, np.int32)})
    assert_same(out, np.zeros(out.shape))
    assert_same(pool, SMALL.before)


@in_the_rest
def test_checkify_names_a_bad_value_and_passes_over_the_padding():
    call = jax.jit(checkify.checkify(ragged_paged_attention))
    assert call(**SMALL.arguments)[0].get() is None
    for name, index, value, _ in BAD_VALUES:
        assert call(**changed(name, index, value))[0].get().startswith(name)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(queries=np.zeros((11, 3, 64), F32)), ValueError, "3 heads, which is not a multiple of the 2"),
        (dict(keys=np.zeros((10, 2, 64), F32)), ValueError, "keys has shape"),
        (dict(values=np.zeros((11, 2, 32), F32)), ValueError, "values has shape"),
        (dict(values=np.zeros((11, 2, 64), BF16)), TypeError, "values is bfloat16 but kv_cache is float32"),
        (dict(kv_cache=np.zeros((9, 4, 4, 128), F32)), ValueError, r"expected \[P, page_size, 4, 1, 128\]"),
        (dict(kv_cache=np.zeros((9, 4, 1, 4, 128), np.int8)), TypeError, "kv_cache is int8"),
        (dict(kv_lens=3), ValueError, "kv_lens has shape"),
        (dict(page_indices=SMALL.table), ValueError, "expected a flat table"),
        (dict(cu_q_lens=[0, 1]), ValueError, r"expected \[6\]"),
        (dict(distribution=[3]), ValueError, "distribution has shape"),
        (dict(sliding_window=4, use_causal_mask=False), ValueError, "use_causal_mask=False"),
        (dict(out_dtype=FP8), TypeError, "out_dtype is float8"),
        (dict(k_scale=[1, 2, 3]), ValueError, "one for each head of keys"),
        (dict(attention_sink=1.0), TypeError, "no argument attention_sink"),
    ],
)
def test_a_bad_shape_type_or_option_is_named(change, error, message):
    with pytest.raises(error, match=message):
        ragged_paged_attention(**SMALL.arguments | change)


def test_a_tpu_gets_xla():
    skip_if_jax_is_too_old_for("tpu")
    with on(V5E):
        choices = jaxops.explain(ragged_paged_attention, **SMALL.arguments)
    assert [x.implementation for x in choices] == ["xla", "xla"] and "servers' pool" in choices[1].reason


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=in_ci),
        pytest.param(dict(stored=FP8), marks=in_ci),
        pytest.param(dict(stored=FP8, counts=[1, 1, 1, 256], heads=(24, 3)), marks=in_the_rest),
        pytest.param(dict(dtype=F32, counts=[1, 1, 1, 256], page_size=1), marks=in_the_rest),
    ],
    ids=str,
)
@pytest.mark.usefixtures("quick_compiles")
def test_a_donated_pool_is_not_copied_on_a_cpu(options):
    skip_unless_on_a_cpu_with_its_kernels()
    call = cases.step([256 * K] * 4, **options)
    memory = jax.jit(call, donate_argnums=0).lower(*call.specs("cpu")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < call.scratch < memory.alias_size_in_bytes


BY_HEAD = dict.fromkeys(("queries", "keys", "values"), jax.P(None, "y")) | {
    "kv_cache": jax.P(None, None, "y")
}


@pytest.mark.parametrize("kind", ["explicit", "automatic", "manual"])
@pytest.mark.parametrize("stored", [pytest.param(BF16, marks=in_ci), pytest.param(FP8, marks=in_the_rest)])
@pytest.mark.usefixtures("quick_compiles")
def test_heads_are_sharded_with_no_traffic(kind, stored):
    step = Step([21, 5], [1, 5], (8, 4), 4, stored=stored)
    mesh = meshes.make_mesh(AxisType.Auto if kind == "automatic" else AxisType.Explicit)
    specs = [BY_HEAD.get(name, jax.P()) for name in step.arguments]
    call = functools.partial(ragged_paged_attention, sm_scale=0.1)
    if kind == "manual":
        call = jax.shard_map(call, mesh=mesh, in_specs=tuple(specs), out_specs=(specs[0], specs[3]))
    arguments = meshes.place(list(step.arguments.values()), specs, mesh)
    compiled = jax.jit(call).lower(*arguments).compile()
    out, pool = compiled(*arguments)
    step.assert_gives(out, pool, sm_scale=0.1)
    assert not meshes.sent(compiled) and pool.sharding.is_equivalent_to(arguments[3].sharding, 5)


@in_the_rest
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_queries_share_one_key_head_and_its_padding(kind):
    step = Step([21, 5], [1, 5], (2, 1), 4, stored=FP8)
    specs = {name: jax.P(None, "y") if name == "queries" else jax.P() for name in step.arguments}
    step.assert_gives(
        *CALL(**meshes.place(step.arguments, specs, meshes.make_mesh(kind)), sm_scale=0.1), sm_scale=0.1
    )


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, None, "y")])
def test_a_pool_that_is_not_sharded_by_whole_heads_is_refused(spec):
    given = Step([3], [1], (2, 1), dtype=F32).arguments
    given["kv_cache"] = meshes.place(given["kv_cache"], spec, meshes.make_mesh())
    with pytest.raises(ValueError, match="shard only its axis 2"):
        ragged_paged_attention(**given)
