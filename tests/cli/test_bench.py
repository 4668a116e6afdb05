"""The benchmark's machinery. No test here asserts a speed."""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._cli.bench import attention_peers, catalogue, run, table, worker
from jaxops._cli.bench.case import Case, Contender
from jaxops._cli.bench.job import Job, swept
from jaxops._cli.cases import cache as cache_calls
from jaxops._cli.cases import cache_steps, losses
from jaxops._cli.cases import indexer as indexer_calls
from jaxops._cli.cases import range_attention as range_calls
from jaxops._cli.cases import sparse as sparse_calls
from jaxops._cli.cases.attention import attention, latent, trees
from jaxops._cli.cases.blocks import in_blocks
from jaxops._cli.cases.inputs import BF16, F32, FP8, given, normal
from jaxops._cli.cases.norm import norm
from jaxops._cli.cases.sum import total
from jaxops._cli.cases.table import RECORDS
from jaxops._cli.command import main
from jaxops._cli.workers import Worker
from jaxops._models.errors import CommandError
from tests.support.marks import in_ci, in_the_rest

LATENT = (1, 8, 32, 8, sparse_calls.Heads(2, 1, 16, 8, latent=True))
GROUPED = sparse_calls.attention(1, 8, 32, 3, sparse_calls.Heads(2, 2, 8), sinks=False)
# A small call for each kind of row. It gets the benchmark of the row whose name starts most like its own.
SMALL = {
    "attention/decode": attention([64, 64], 1, capacity=128),
    "attention/decode-fp8": attention([64], 1, stored=FP8),
    "attention/prefill": attention([64], 32),
    "attention/latent-decode": latent([64, 64], 1, 2, dims=(32, 16)),
    "attention/window": attention([64], 1, (2, 1), window=9),
    "attention/tree": attention([64], 5, (2, 1), tree_mask=trees(1, 5)),
    "load/transposed": cache_calls.load([63, 63], layout="BGDS"),
    "store/prefill": cache_calls.store(2, 3, capacity=128),
    "update/8": cache_calls.update((2, 8, 8, 128), 1).passing(step=given(2)),
    "shift/8": cache_calls.shift((2, 8, 8, 128), 1).passing(step=given(5)),
    "write/paged": cache_steps.write(64, pages=2),
    "indexer/train": indexer_calls.forward(1, 64, 64, 2, 8, F32, top_k=8),
    "indexer/decode": indexer_calls.paged([128, 128], 1, 2, top_k=8),
    "indexer/packed": indexer_calls.packed(indexer_calls.paged([64, 64], 1, 2, top_k=8), (3, 1)),
    "sparse/forward": sparse_calls.attention(*LATENT, sinks=False),
    "sparse/backward": sparse_calls.attention(*LATENT, sinks=False),
    "sparse/blocks-forward": in_blocks(GROUPED, 4),
    "sparse/blocks-backward": in_blocks(GROUPED, 4, common=1),
    "sparse/loss": losses.kl_loss(*LATENT),
    "sparse/warm-up": losses.warm_up(1, 64, 64, (2, 8), sparse_calls.Heads(2, 1, 8)),
    "sparse/decode": sparse_calls.decode_step([128], 8),
    "range/training": range_calls.attention(2, 16, 16, sparse_calls.Heads(4, 2, 8), F32, sinks=False),
    "drop-in/forward": range_calls.attention(1, 16, 16, sparse_calls.Heads(4, 2, 8), F32, sinks=False),
    "norm/given-scale": norm((4, 128)),
    "norm/add-dynamic-fp8": norm((4, 128), result=FP8, dynamic=True, residual=BF16),
    "sum/several": total((3, 4, 5), (0, 2)),
}


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(worker, "_ROUND_SECONDS", 0)


@pytest.fixture
def small_programs(monkeypatch, quick_compiles):
    """Draws with NumPy, because jax compiles its generator again for each shape."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        jax.random, "normal", lambda _, shape, dtype: jnp.asarray(rng.normal(size=shape), dtype)
    )


def small_case(name):
    rows = {name: row for record in RECORDS for name, row in record.timed("cpu").items()}
    starts = (name[:end] for end in range(len(name), 0, -1))
    benchmark, _ = next(rows[row] for start in starts for row in rows if row.startswith(start))
    return benchmark(SMALL[name])


def statuses(case):
    return {row["name"]: row["status"] for row in worker.measure(case) if "name" in row}


@pytest.mark.usefixtures("small_programs")
@pytest.mark.parametrize("name", SMALL)
@in_ci
def test_we_and_the_baseline_agree_with_the_reference(name):
    found = statuses(small_case(name))
    ours_and_baselines = [
        status
        for name, status in found.items()
        if name.endswith("*") or name.startswith(("jnp", "jax.nn", "dense", "a sequence", "keys listed"))
    ]
    assert len(ours_and_baselines) >= 2 and set(ours_and_baselines) == {"ok"}


@pytest.mark.usefixtures("small_programs")
def test_a_sweep_checks_each_setting_and_names_one_that_can_be_pasted():
    description, *reports = worker.measure(swept(small_case("sparse/forward"), "cpu"))
    case = {"name": "case", **description, "rows": [row for row in reports if "name" in row]}
    assert [row["status"] for row in case["rows"]] == ["ok"] * 5
    case["rows"][2] |= {"seconds": 1e-9, "slowest": 1e-9}
    case["rows"][3] = {"name": "wrong", "status": "wrong", "note": "error 1"}
    assert "implementation=jaxops.Tuned('xla', elements=1048576), " in table.verdict(case)
    assert "spread" not in table.verdict(case) and "wrong: error 1" in table.rows(case, [case])
    assert not swept(small_case("update/8"), "cpu").contenders


@pytest.mark.usefixtures("quick_compiles")
def test_inputs_are_drawn_on_the_device_and_differ_by_their_seed():
    x = dataclasses.replace(normal(F32, 1000, scale=0.5), host_values=None)
    first, second = (np.asarray(x.on_device(seed)) for seed in range(2))
    assert first.dtype == F32 and first.std() == pytest.approx(0.5, rel=0.1) and (first != second).any()


def test_a_contender_that_is_wrong_absent_or_broken_loses_only_its_row():
    contenders = {
        "wrong": lambda: Contender(lambda: jnp.full(3, 1.1)),
        "nan": lambda: Contender(lambda: jnp.full(3, jnp.nan)),
        "absent": lambda: __import__("no_such_peer"),
        "broken": lambda: Contender(lambda: jnp.ones((3, 1))),
        "right": lambda: Contender(lambda: jnp.ones(3)),
    }
    found = statuses(Case("", contenders, lambda: jnp.ones(3), tolerance=0.01))
    assert list(found.values()) == ["wrong", "wrong", "absent", "failed", "ok"]


@pytest.mark.parametrize(
    ("end", "note"), [("os._exit(9)", "exit status 9"), ("time.sleep(60)", "no result after")]
)
def test_a_crash_or_a_hang_keeps_the_rows_before_it(end, note):
    reports = [
        {"sizes": "small"},
        {"name": "first", "status": "absent", "note": "no peer"},
        {"running": "second"},
    ]
    script = f"import os, time; print({chr(10).join(map(json.dumps, reports))!r}, flush=True); {end}"
    case = {"name": "case", **run.run_case(Worker(sys.executable, "-c", script), "case", False, timeout=3)}
    assert [(row["name"], row["status"]) for row in case["rows"]] == [
        ("first", "absent"),
        ("second", "failed"),
    ]
    assert note in table.rows(case, [case])


def test_a_crash_while_contenders_are_built_side_by_side_is_traced_to_one_of_them():
    script = """
import json, os, sys
print(json.dumps({"sizes": "small"}), flush=True)
if not json.loads(input())[2]:
    print(json.dumps({"running": "a peer"}), flush=True)
os._exit(9)
"""
    (row,) = run.run_case(Worker(sys.executable, "-c", script), "case", False, timeout=30)["rows"]
    assert (row["name"], row["status"]) == ("a peer", "failed")


def test_a_contender_is_compiled_when_it_is_built_and_not_again(caplog):
    contender = Job(lambda x: x * 3, [jnp.ones(3)])()
    with jax.log_compiles():
        assert contender.run().tolist() == [3, 3, 3]
    assert "Finished XLA compilation" not in caplog.text


@pytest.mark.parametrize("queries", [1, 64])
def test_cudnn_gets_shapes_that_it_accepts(queries, monkeypatch):
    """Only a GPU can run it. This traces its calls as far as jax's own checks go."""
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda x: x == "9.0")
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(Job, "__call__", lambda job: jax.eval_shape(job.fn, *job.args))
    pages, q = jnp.zeros((2, 8, 64, 128), jnp.bfloat16), jnp.zeros((2, queries, 32, 128), jnp.bfloat16)
    peers = attention_peers.attention_peers(q, pages, pages, jnp.array([[1], [0]]), jnp.array([64, 64]))
    results = {name: build() for name, build in peers.items() if name.startswith("cuDNN")}
    assert "cuDNN, paged" in results and {x.size for x in results.values()} == {q.size}


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_filters_keep_the_ceilings_and_the_default_needs_no_model(platform):
    names = list(catalogue.cases(platform))
    assert run.select(names, ["1-prompt"]) == [*catalogue.CEILINGS, "generate/1-prompt"]
    assert not [name for name in run.select(names, []) if name.startswith("generate")]
    with pytest.raises(CommandError, match="'atention'"):
        run.select(names, ["atention"])


@in_the_rest
def test_the_command_prints_a_table_and_never_overwrites_its_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(catalogue, "CEILINGS", ("ceiling/copy",))
    path = tmp_path / "results.json"
    assert main(["bench", "update/32K", "--json", str(path)]) == 0
    assert "GB/s" in capsys.readouterr().out
    written = path.read_text()
    cases = json.loads(written)["cases"]
    assert [case["name"] for case in cases] == [*catalogue.CEILINGS, "update/32K"]
    assert {row["status"] for case in cases for row in case["rows"]} == {"ok"}
    assert main(["bench", "update/32K", "--json", str(path)]) == 1
    assert "File exists" in capsys.readouterr().err
    assert path.read_text() == written
