"""What is particular to the CPU kernels. Each operator's own suite runs on them too."""

import os
import pickle
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, serialize_executable

import jaxops
from jaxops._core.config import using_configs
from jaxops._cpu import library
from tests.support import indexer_oracle, oracle
from tests.support.attention_checks import check, problem, random_trees
from tests.support.implementations import CPU_OPERATORS, skip_unless_on_a_cpu_with_its_kernels
from tests.support.marks import in_ci
from tests.support.operator_table import ALL, assert_close, by_reference
from tests.support.oracle import BF16, F16, F32, FP8, assert_same, f64, normal
from tests.support.scaled_rows import Problem

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("quick_compiles")]
FORMATS = [F32, BF16, F16, FP8, jnp.float8_e5m2]


@pytest.fixture(autouse=True)
def built():
    skip_unless_on_a_cpu_with_its_kernels()


@pytest.fixture(params=[16, 8, 4], ids="{}-lanes".format)
def each_instruction_set(request):
    """One that this processor lacks gives way to the next."""
    with using_configs(library.Config(most_lanes=request.param)), jaxops.use_implementation("cpu"):
        yield


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("stored", FORMATS[1:])
def test_every_stored_number_is_read_exactly(stored):
    """Subnormals, infinities and NaNs among them. With one key, the result is its value."""
    itemsize = jnp.dtype(stored).itemsize
    v = np.arange(256**itemsize).astype(f"u{itemsize}").view(stored).reshape(1, 1, 1, -1)
    out = jaxops.paged_attention(np.zeros((1, 1, 1, 16), F32), np.zeros((1, 1, 1, 16), stored), v, [[0]], 1)
    with np.errstate(invalid="ignore"):
        want = f64(v)
    # XLA has the processor flush float32's own subnormals, which are bfloat16's.
    assert_same(out, np.where(np.abs(want) < np.finfo(F32).tiny, 0, want))


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(
    ("stored", "queries", "heads", "page_size", "dims", "options"),
    [
        (F32, 1, (6, 2), 64, (64, 80), {}),
        (BF16, 1, (4, 1), 5, (128, 144), {"soft_cap": 3.0, "sinks": F32([1, -np.inf, 9, 0])}),
        (F16, 3, (7, 1), 16, (20, 7), {"window": 1100}),
        (FP8, 35, (4, 2), 48, (32, 33), {"q_lengths": [35, 2, 0], "soft_cap": 1e6}),
    ],
)
def test_split_keys_keep_float32s_precision(stored, queries, heads, page_size, dims, options):
    check(problem([2100, 33, 0], queries, heads, page_size, dims, F32, stored), tolerance=5e-6, **options)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(
    ("stored", "queries", "heads", "dims", "options"),
    [
        (F32, 1, (61, 1), (96, 64), {"soft_cap": 3.0}),
        (BF16, 4, (16, 2), (50, 37), {"tree_mask": random_trees(2, 4), "window": 70, "q_lengths": [4, 1]}),
    ],
)
def test_many_rows_over_latent_keys(stored, queries, heads, dims, options):
    q, k, _, table, lengths = problem([2100, 33], queries, heads, 48, dims, F32, stored)
    check((q, k, dims[1], table, lengths), tolerance=5e-6, **options)


@in_ci
@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(
    ("stored", "queries", "heads", "dims", "options"),
    [
        (F32, 90, (3, 1), (64, 80), {}),
        (BF16, 300, (1, 1), (20, 7), {"window": 90, "q_lengths": [300, 31]}),
    ],
)
def test_prompts(stored, queries, heads, dims, options):
    """Many rows have products of their own, in blocks of 8, 16 or 32. The last queries have two parts."""
    check(problem([2100, 33], queries, heads, 48, dims, F32, stored), tolerance=5e-6, **options)


@in_ci
@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (1, {}),
        (32, {"form": "plain", "codes": FP8}),
        (32, {"dims": (13, 8), "block": 5, "wide": 3, "codes": FP8}),
    ],
)
def test_scales_for_each_token(queries, options):
    Problem((1100, 37), queries=queries, dtype=F32, **options).check_attention()


def test_keys_and_values_may_be_one_array_with_different_scales():
    codes, scales = np.ones((1, 1, 2, 4), np.int8), F32([1, 3]).reshape(1, 1, 2, 1)

    @jax.jit
    def attend(codes):
        q = np.zeros((1, 1, 1, 4), F32)
        return jaxops.paged_attention(
            q,
            codes,
            codes,
            [[0]],
            2,
            k_scale=np.ones((1, 1, 2, 2), F32),
            v_scale=scales,
            implementation="cpu",
        )

    assert attend(codes).ravel().tolist() == [2, 2, 2, 2]


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(("heads", "dim", "dtype"), [(3, 64, F16), (13, 20, F32)])
def test_the_indexer_over_split_keys(heads, dim, dtype):
    q, k, weights = indexer_oracle.operands(1, 2, 2100, heads, dim, dtype)
    got = jaxops.paged_lightning_indexer(q, k.reshape(21, 1, 100, dim), weights, [range(21)], 2100, top_k=300)
    indexer_oracle.assert_selects(got, indexer_oracle.lightning_indexer(q, k, weights, 300))


def test_a_head_of_padding_adds_nothing_to_the_score_of_an_infinite_key():
    k = F32([-np.inf, 2, np.inf]).reshape(1, 1, 3, 1)
    ones = np.ones((1, 1, 1, 1), F32)
    scores, _ = jaxops.paged_lightning_indexer(ones, k, ones[0], [[0]], 3, top_k=3, implementation="cpu")
    assert scores.ravel().tolist() == [np.inf, 2, 0]


@pytest.mark.parametrize("where", [0, 1, 2], ids=["q", "k", "v"])
def test_a_nan_in_one_part_of_a_sequence_shows_in_its_result_alone(where):
    *arrays, table, lengths = problem([2100, 40], heads=(1, 1), page_size=64, dtype=F32)
    arrays[where][table[0, 20] if where else 0, 0, 0] = np.nan
    out = jaxops.paged_attention(*arrays, table, lengths, implementation="cpu")
    assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()


def test_a_sequences_bits_do_not_depend_on_the_others():
    q, k, v, table, lengths = problem([2100, 700, 9], dtype=F32)
    together = jaxops.paged_attention(q, k, v, table, lengths, implementation="cpu")
    assert_same(
        jaxops.paged_attention(q[:1], k, v, table[:1], lengths[:1], implementation="cpu"), together[:1]
    )


DIGEST = """
import hashlib, jax, jaxops, numpy as np
rng = np.random.default_rng(0)
q, pages = (rng.standard_normal(shape, np.float32) for shape in [(1, 1, 8, 64), (300, 1, 64, 64)])
paged = np.arange(300)[None], 19000
with jaxops.use_implementation("cpu"):
    scores, indices = jaxops.paged_lightning_indexer(q, pages, q[..., 0], *paged, top_k=4096)
    sparse = jaxops.paged_sparse_attention(q, pages, 32, *paged, indices)
    results = scores, indices, sparse, jaxops.paged_attention(q, pages, pages, *paged)
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results)).hexdigest())
"""


@in_ci
def test_the_bits_do_not_depend_on_the_number_of_threads(subprocess_env):
    def digest(threads):  # XLA sizes its pool from these.
        env = subprocess_env | {"NPROC": threads, "PJRT_NPROC": threads}
        return subprocess.run([sys.executable, "-c", DIGEST], env=env, capture_output=True, check=True).stdout

    assert digest("1") == digest("7") != b""


LOAD = """
import pickle, sys, jax, jaxops
from jax.experimental.serialize_executable import deserialize_and_load
saved, x = pickle.load(sys.stdin.buffer)
print(deserialize_and_load(*saved, execution_devices=jax.devices()[:1])(x)[1].tolist())
"""


def test_a_saved_executable_runs_in_a_process_that_only_imports_the_package(subprocess_env):
    x = np.float32([[3, 9, 1, 7]])
    compiled = jax.jit(lambda x: jaxops.top_k(x, 2, implementation="cpu")).lower(x).compile()
    saved = pickle.dumps((serialize_executable.serialize(compiled), x))
    done = subprocess.run([sys.executable, "-c", LOAD], env=subprocess_env, input=saved, capture_output=True)
    assert done.stdout.strip() == b"[[1, 3]]", done.stderr.decode()


@pytest.mark.parametrize(
    ("queries", "stored", "name", "reason"),
    [
        (1, BF16, "cpu", "supports"),
        (512, BF16, "cpu", "supports"),
        (1, jnp.float8_e4m3fnuz, "xla", "float8_e4m3fnuz"),
    ],
)
def test_the_automatic_choice_takes_every_call_that_it_can_read(queries, stored, name, reason):
    (choice,) = jaxops.explain(jaxops.paged_attention, *problem([600], queries, kv_dtype=stored))
    assert choice.implementation == name and reason in choice.reason


def test_an_operator_with_no_kernel_is_refused_in_a_call_and_takes_xla_in_a_context():
    with pytest.raises(jaxops.UnsupportedError, match="sum has no CPU kernel"):
        jaxops.sum(np.ones(3), implementation="cpu")
    with jaxops.use_implementation("cpu"):
        assert str(*jaxops.explain(jaxops.sum, np.ones(3))) == "sum: xla (sum has no CPU kernel)"


@pytest.mark.parametrize(
    ("found", "reason"), [(None, "not built"), (mock.Mock(origin=os.devnull), "do not load")]
)
def test_without_the_library_the_choice_is_xla_and_says_why(found, reason):
    args = problem([5])
    with (
        mock.patch.object(library, "load", library.load.__wrapped__),
        mock.patch("importlib.util.find_spec", return_value=found),
    ):
        (choice,) = jaxops.explain(jaxops.paged_attention, *args)
        with pytest.raises(jaxops.UnsupportedError, match=reason):
            jaxops.paged_attention(*args, implementation="cpu")
    assert choice.implementation == "xla" and reason in choice.reason


@pytest.mark.parametrize("name", CPU_OPERATORS)
@in_ci
def test_one_trace_runs_the_kernel_here_and_xla_anywhere_else(name):
    arguments = {"x": normal(0, (2, 600))} if name == "top_k" else ALL[name].arguments()
    if name == "paged_cache_store":
        arguments["pages"] = arguments["pages"].astype(FP8)
    call = jax.jit(ALL[name])
    assert "custom_call @jaxops_" in call.lower(arguments).as_text()
    assert "custom_call @jaxops_" not in call.trace(arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert_close(jax.export.export(call)(arguments).call(arguments), by_reference(name)(arguments))


def test_a_named_kernel_is_not_swapped_in_an_exported_program():
    with pytest.raises(ValueError, match="jaxops_top_k"):
        jax.export.export(jax.jit(lambda x: jaxops.top_k(x, 1, implementation="cpu")))(np.ones(3, F32))


def test_checkify_reports_a_bad_page_and_the_kernel_skips_it():
    q, k, v, table, lengths = problem([40])
    table[0, 1] = len(k)
    failure, out = checkify.checkify(jax.jit(jaxops.paged_attention))(q, k, v, table, lengths)
    assert "page id outside" in failure.get()
    np.testing.assert_allclose(f64(out), oracle.paged_attention(q, k, v, table, lengths)[0], atol=2e-2)
