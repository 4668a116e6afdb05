"""`jaxops check`: it passes what is right, notices each way of being wrong, and outlives its workers."""

import dataclasses
import itertools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._cli.cases.inputs import normal
from jaxops._cli.cases.table import RECORDS
from jaxops._cli.check import decoder, run, worker
from jaxops._cli.check.callers import inside_callers
from jaxops._cli.check.case import Case
from jaxops._cli.check.catalogue import CASES, OPERATORS
from jaxops._cli.command import main
from jaxops._cli.workers import Worker
from jaxops._dispatch.operator import OPERATORS as DEFINED
from tests.support.marks import in_ci, in_the_rest

pytestmark = pytest.mark.usefixtures("quick_compiles")
X = (normal(jnp.float32, 4, 8),)


def unless_reference(change):
    """A function that is the identity under the reference."""

    def fn(x):
        (choice,) = jaxops.explain(jaxops.sum, x)
        return x if choice.implementation == "reference" else change(x)

    return fn


def test_every_operator_has_cases_and_the_decoders_come_last():
    records = {record.operator: record for record in RECORDS}
    for name, operator in DEFINED.items():
        if operator.forward is None:  # A backward pass is in its forward pass's cases.
            assert records[name].examples and records[name].checked, name
            assert not (operator.gpu or operator.tpu) or (records[name].compiled and records[name].drawn), (
                name
            )
    assert all("odd" in cases and any("long" in name for name in cases) for cases in OPERATORS.values())
    assert list(CASES)[-2:] == ["decoder/dense", "decoder/sparse"]


def test_listing_the_cases_of_either_command_starts_no_back_end(subprocess_env):
    script = "import jaxops._cli.check.run, jaxops._cli.bench.run as run; run.catalogue.cases('tpu')"
    subprocess.run(
        [sys.executable, "-c", script], env=subprocess_env | {"JAX_PLATFORMS": "absent"}, check=True
    )


@pytest.mark.parametrize("caller", inside_callers(OPERATORS["indexer_kl_loss"]["plain"]))
@in_ci
def test_each_caller_shows_a_wrong_value_and_a_wrong_gradient(caller):
    def status(fn):
        return worker.check(inside_callers(Case(fn, X, differentiated=1))[caller], "xla")["status"]

    assert status(jnp.sin) == "ok"
    assert status(unless_reference(lambda x: x + (x > 1).astype(x.dtype))) == "wrong"
    assert status(unless_reference(jax.lax.stop_gradient)) == "wrong"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.at[3, 5].set(jnp.nan), "errors against reference are inf"),
        (lambda x: x.at[2].multiply(1.05), "the limit is 0.03"),
        (lambda x: x[:3], r"a result is float32(3, 8); expected float32(4, 8)"),
    ],
)
def test_a_wrong_result_is_described(change, message):
    report = worker.check(Case(unless_reference(change), X, 3e-2), "xla")
    assert report["status"] == "wrong" and message in report["message"]
    json.dumps(report, allow_nan=False)


def test_one_wrong_index_is_too_many():
    indices = np.arange(1000, dtype=np.int32)
    assert worker.error(np.where(indices == 999, 998, indices).astype(np.int32), indices) == np.inf


def test_other_bits_on_a_second_run_are_wrong():
    runs = itertools.count()
    case = Case(lambda x: x + np.float32(1e-6 * next(runs)), X, 1e-3, jitted=False)
    assert "other bits" in worker.check(case, "xla")["message"]
    assert worker.check(dataclasses.replace(case, repeatable=False), "xla")["status"] == "ok"


def test_a_write_to_an_input_is_wrong(monkeypatch):
    def overwrite(x):
        x[0] = 7
        return x

    monkeypatch.setattr(jax, "device_put", lambda x: x)
    assert "wrote over an input" in worker.check(Case(overwrite, X, jitted=False), "xla")["message"]


def test_an_error_keeps_its_whole_message():
    def fail(_):
        raise RuntimeError("first line\n" + "x" * 5000 + "\nlast line")

    report = worker.check(Case(fail, X), "xla")
    assert report["status"] == "failed" and "x" * 5000 + "\nlast line" in report["message"]
    assert "x" * 5000 in run.summary([{"name": "case", **report}], 0)


def test_a_refused_kernel_leaves_the_case_to_xla_and_says_why():
    absent = "tpu" if jax.default_backend() == "gpu" else "gpu"
    report = worker.check(CASES["sum/odd"], absent)
    assert (report["status"], report["implementation"]) == ("ok", "xla")
    assert f"xla ran where sum cannot use implementation='{absent}'" in run.summary([report], 0)


@pytest.mark.parametrize("sparse", [pytest.param(False, marks=in_the_rest), True])
@in_ci
def test_a_small_decoder_agrees_with_the_reference(sparse):
    config = dataclasses.replace(decoder.SMOLLM2, layers=1, width=64, hidden=32, vocabulary=50)
    report = worker.check(decoder.decoder(config, jnp.float32, sparse), "xla")
    assert report["status"] == "ok" and 0 < report["error"] < 1e-3


def test_a_crash_or_a_hang_costs_only_its_case():
    script = """
import json, os, sys, time
for (name,) in map(json.loads, sys.stdin):
    print("a word from", name, file=sys.stderr, flush=True)
    {"crash": os.abort, "hang": lambda: time.sleep(60)}.get(name, int)()
    print(json.dumps({"status": "ok"}), "null", sep="\\n", flush=True)
"""
    names = ["first", "crash", "hang", "second", "third"]
    with run.side_by_side([Worker(sys.executable, "-c", script) for _ in range(2)], names, 3) as result:
        cases = {name: result(name) for name in names}
    assert [case["status"] for case in cases.values()] == ["ok", "failed", "failed", "ok", "ok"]
    assert cases["crash"]["message"] == "ended by SIGABRT\na word from crash"
    assert cases["hang"]["message"].startswith("no result after 3 s")
    assert run.summary(list(cases.values()), 0).endswith("3 passed, 2 failed, in 0 s")


@pytest.mark.parametrize(
    ("platform", "cores", "gibibytes", "workers"),
    [("gpu", 16, 60, 16), ("gpu", 64, 18, 6), ("cpu", 2, 24, 2), ("cpu", 8, 2, 1), ("tpu", 96, 16, 1)],
)
def test_workers_follow_the_cores_and_the_memory(platform, cores, gibibytes, workers):
    assert run.count_workers({"platform": platform, "cpu_cores": cores, "memory": gibibytes << 30}) == workers


def test_the_command_prints_a_table_and_never_overwrites_its_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run, "count_workers", lambda _: 1)
    path = tmp_path / "check.json"
    assert main(["check", "sum/odd", "top_k/odd", "--json", str(path)]) == 0
    table, written = capsys.readouterr().out, path.read_text()
    assert f"jax {jax.__version__}" in table and jax.devices()[0].device_kind in table
    assert "2 passed, 0 failed" in table
    cases = json.loads(written)["cases"]
    assert [(case["name"], case["status"]) for case in cases] == [("sum/odd", "ok"), ("top_k/odd", "ok")]

    monkeypatch.setattr(run, "describe_device", lambda *_: json.loads(written)["device"])
    assert main(["check", "sum/odd", "--json", str(path)]) == 1
    assert "File exists" in capsys.readouterr().err and path.read_text() == written
    assert main(["check", "summ"]) == 1
    assert "no case's name contains 'summ'" in capsys.readouterr().err

    monkeypatch.setattr(run, "_WORKER", "no_such_module")
    assert main(["check", "sum/odd"]) == 1
    assert "No module named no_such_module" in capsys.readouterr().out
