"""`jaxops train-indexer`, on the tiny model and random words."""

import contextlib
import errno
import functools
import gzip
import io
import json
import os
import re
import sys
import types

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxops._cli import new_file
from jaxops._cli.command import main
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import checkpoint
from jaxops._models.hugging_face.files import Folder
from jaxops._models.hugging_face.text import Text
from jaxops._models.indexer_training import corpus, evaluation, training
from tests.support import tiny_model
from tests.support.implementations import without_llvm_optimiser
from tests.support.marks import in_ci
from tests.support.tiny_model import (
    assert_one_line,
    configure,
    edit_weights,
    make_model,
    read_config,
    read_model,
    set_first,
    words,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

LENGTH, TOP_K, STEPS = 40, 8, 96
IDS = np.random.default_rng(0).integers(0, 32, (40, LENGTH))
TEXT = "\n".join(map(words, IDS))


@pytest.fixture
def tiny(tmp_path):
    return make_model(tmp_path)


def train(folder, *options, text=TEXT):
    (folder / "text").write_bytes(text.encode() if isinstance(text, str) else text)
    args = ["--model", folder, "--text", folder / "text", "--out", folder / "out", "--steps", STEPS]
    args += ["--length", LENGTH, "--top-k", TOP_K, *options]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["train-indexer", *map(str, args)])
    return status, out.getvalue(), err.getvalue()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One whole run. The model has a sliding window, which every part must respect."""
    folder = make_model(tmp_path_factory.mktemp("model"))
    configure(folder, "mistral", sliding_window=30)
    before = training._step._cache_size()
    with (
        jax.default_matmul_precision("highest"),
        without_llvm_optimiser(),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(checkpoint, "default_dtype", lambda: "float32")
        status, out, err = train(folder)
    assert status == 0, err
    rows = re.findall(r"^ *(?:\d+|all) +([\d. ]+)%$", out, re.M)
    return types.SimpleNamespace(
        folder=folder,
        err=err,
        table=np.array([row.split() for row in rows], float),
        perplexity={name: float(x) for name, x in re.findall(r"(dense|indexed|windowed) ([\d.]+)", out)},
        compilations=training._step._cache_size() - before,
    )


@in_ci
def test_the_trained_indexer_keeps_more_than_an_untrained_one_or_a_window(run):
    trained, untrained, window, best, _ = run.table.T
    assert (trained > 0.75 * best).all() and (trained <= best).all()
    assert (trained > np.maximum(untrained, window) + 0.1).all()


def test_the_report_is_what_numpy_finds_for_the_stored_file_on_the_end_of_the_text(run):
    model, tensors = read_model(run.folder), safetensors.numpy.load_file(run.folder / "out")
    config, indexed = model.config, functools.partial(tiny_model.index_scores, model.config, tensors)
    seen = tiny_model.visible(config, LENGTH)
    recency = np.arange(LENGTH) + LENGTH * (seen.cumsum(1) <= 4)

    def masses(layer, normal, p):
        masks = [tiny_model.best_of(config, scores, TOP_K) for scores in (indexed(layer, normal), recency, p)]
        return [(p * mask).sum(1)[TOP_K:].mean() for mask in masks]

    def surprise(ids, score):
        logits = tiny_model.decode(model, ids, score, TOP_K)[0][:-1]
        return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(LENGTH - 1), ids[1:]])

    held_out = IDS[-8:]
    mass = np.mean(
        [[masses(i, *x) for i, x in enumerate(tiny_model.decode(model, r)[1])] for r in held_out], 0
    )
    mass = np.vstack([mass, mass.mean(0)])
    np.testing.assert_allclose(run.table[:, [0, 2, 3]], mass, atol=2e-4)
    np.testing.assert_allclose(run.table[:, 4], 100 * mass[:, 0] / mass[:, 2], atol=0.02)
    scores = {"dense": None, "indexed": indexed, "windowed": lambda *_: recency}
    want = {
        name: np.exp(np.mean([surprise(ids, score) for ids in held_out])) for name, score in scores.items()
    }
    assert run.perplexity == pytest.approx(want, rel=1e-3)


def test_each_stage_compiles_once_for_all_layers(run):
    assert run.compilations == 2
    assert len(re.findall(r"^layer \d: loss .* dense warm-up .* sparse stage", run.err, re.M)) == 2


def test_the_file_names_its_format_and_model_and_nothing_else_is_left(run):
    with safetensors.safe_open(run.folder / "out", "numpy") as file:
        description = json.loads(file.metadata()["jaxops.indexer"])
    assert description.items() >= {"format": 1, "model": run.folder.name, "top_k": 8, "length": 40}.items()
    assert not list(run.folder.glob("*.tmp"))


def test_the_sparse_stage_learns_by_itself(run, monkeypatch):
    monkeypatch.setattr(training, "warmup_steps", lambda steps: 0)
    with jax.default_matmul_precision("highest"):
        first = next(training.train(read_model(run.folder), split(run.folder), TOP_K, STEPS, lambda: None))
    before, unchanged, after = first.losses
    assert after < 0.8 * before and unchanged == before


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("model.layers.0.mlp.up_proj", np.nan, "up_proj.weight holds numbers that are not finite"),
        ("lm_head", np.inf, "lm_head.weight holds numbers that are not finite"),
        ("model.embed_tokens", np.nan, "layer 0 is not finite: model.embed_tokens.weight holds"),
        ("model.layers.1.mlp.down_proj", 1e30, "layer 1 is not finite: the model's activations overflow"),
    ],
)
def test_numbers_that_are_not_finite_stop_the_run_and_write_nothing(run, tiny, name, value, cause):
    configure(tiny, "mistral", sliding_window=30)
    edit_weights(tiny, set_first(name, value))
    with jax.default_matmul_precision("highest"):
        status, out, err = train(tiny)
    assert (status, out) == (1, "") and cause in err.splitlines()[-1] and not (tiny / "out").exists()


def test_logits_that_overflow_give_no_report(run, tiny):
    configure(tiny, "mistral", sliding_window=30)
    edit_weights(tiny, set_first("lm_head", 3e38))
    with jax.default_matmul_precision("highest"):
        status, out, err = train(tiny)
    assert (status, out) == (
        1,
        "",
    ) and "held-out text are not finite: the model's activations overflow" in err


def test_a_dash_reads_the_text_from_standard_input(tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(words(IDS[0]).encode("utf-16"))))
    assert_one_line(*train(tiny, "--text", "-"), "standard input is too short: it has 40 tokens")


def test_the_window_is_four_sinks_and_the_latest_keys(tiny):
    rows = evaluation.window(read_config(tiny), 6, 10)[0].tolist()
    assert (rows[2], rows[5], rows[9]) == ([0, 1, 2, -1, -1, -1], [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 8, 9])


def split(folder, text=TEXT):
    return corpus.split(text, "the text", Text(Folder(folder)), read_config(folder), LENGTH)


def test_a_passage_of_the_held_out_text_is_not_trained_on(tiny):
    ids = IDS.copy()
    ids[3, 2:36] = ids[-1, 5:39]
    sequences = split(tiny, words(ids.ravel()))
    np.testing.assert_array_equal(sequences.held_out, ids[32:])
    np.testing.assert_array_equal(sequences.training, np.delete(ids[:32], 3, 0))


def test_a_paragraph_counts_once_however_it_is_wrapped(tiny):
    once = "\n\n".join(map(words, IDS))
    again = "\n \t\n\n".join("  " + words(row).replace(" ", "\n  ", 3) for row in IDS)
    jax.tree.map(np.testing.assert_array_equal, split(tiny, f"{once}\n\n{again}"), split(tiny))


def test_a_long_text_is_sampled_throughout_within_a_fixed_budget(tiny):
    ids = np.random.default_rng(1).integers(0, 32, (2000, LENGTH))
    sequences = split(tiny, words(ids.ravel()))
    assert (len(sequences.training), len(sequences.held_out)) == (32768 // LENGTH, 8192 // LENGTH)
    assert sequences.training[-1].tolist() in ids[-210:-204].tolist()


def test_every_other_sequence_reaches_far_positions_within_those_of_the_model(tiny):
    positions = split(tiny).positions
    assert (positions[::2] == np.arange(LENGTH)).all() and (positions[:, 0] == 0).all()
    assert (np.diff(positions) > 0).all() and positions[1::2, -1].min() >= LENGTH
    assert 128 < positions.max() < 256


def test_each_sequence_opens_with_the_token_that_the_tokenizer_puts_first(tiny):
    text, first = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "w1", "type_id": 0}}
    special = {"w1": {"id": "w1", "ids": [1], "tokens": ["w1"]}}
    opener = {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": special,
    }
    definition = json.loads((tiny / "tokenizer.json").read_text()) | {"post_processor": opener}
    (tiny / "tokenizer.json").write_text(json.dumps(definition))
    sequences = split(tiny)
    assert (sequences.training[:, 0] == 1).all() and (sequences.held_out[:, 0] == 1).all()
    np.testing.assert_array_equal(sequences.training[:2, 1:].ravel(), IDS.ravel()[:78])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding, bom, newline):
    text = "A \x1b[1mcafé\n\n\t中文 \U0001f600\f\n"
    (tmp_path / "text").write_bytes((bom + text.replace("\n", newline)).encode(encoding))
    assert corpus.read_text(str(tmp_path / "text")) == text


def test_a_huge_text_is_cut_between_characters_with_a_note(tmp_path, capsys):
    (tmp_path / "text").write_text("中" * corpus.MOST_BYTES, "utf-8")
    assert corpus.read_text(str(tmp_path / "text")) == "中" * (corpus.MOST_BYTES // 3)
    assert "Using the first 4 MiB" in capsys.readouterr().err


UNUSABLE = {
    "empty": ("", "too short: it has 0 tokens"),
    "short": (words(IDS.ravel()[:399]), "too short: it has 399 tokens"),
    "one paragraph again and again": (f"{words(IDS[0])}\n\n" * 99, "too short: it has 40 tokens"),
    "one line again and again": (f"{words(IDS[0])}\n" * 99, "repeats itself too much"),
    "gzip": (gzip.compress(TEXT.encode()), "not text in UTF-8 or UTF-16"),
    "cp1252": (f"{TEXT} café au lait".encode("cp1252"), "save it as UTF-8"),
    "cut UTF-16": (TEXT.encode("utf-16")[:-1], "not text in UTF-8 or UTF-16"),
    "token ids": (IDS.astype("<u2").tobytes(), "is not text"),
    "Git LFS": (tiny_model.LFS_POINTER, "is a Git LFS pointer"),
    "NUL": (f"{TEXT}\0", "is not text"),
}


@pytest.mark.parametrize(("text", "cause"), UNUSABLE.values(), ids=list(UNUSABLE))
def test_an_unusable_text_gets_one_line(tiny, text, cause):
    assert_one_line(*train(tiny, text=text), cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--top-k", 4], "more than the window's 4 sinks"),
        (["--top-k", 40], "less than --length 40"),
        (["--top-k", 20], "sliding window has only 20 keys"),
        (["--length", 257], "the model has 256 positions"),
        (["--steps", 10_000_000_000], "--steps is 10000000000; expected at most"),
        (["--text", "absent"], "cannot read absent: No such file"),
        (["--text", "."], "cannot read .: Is a directory"),
        (["--out", "config.json"], "config.json exists already"),
        (["--out", "dangling"], "dangling exists already"),
        (["--out", "."], ". exists already"),
        (["--out", ""], "'' is not the name of a file"),
        (["--out", "absent/"], "'absent/' is not the name of a file"),
        (["--out", "absent/out"], "cannot write absent/out: its folder does not exist"),
        (["--out", "config.json/out"], "Not a directory"),
        (["--out", "x" * 300], "too long"),
    ],
)
def test_an_unusable_option_gets_one_line_before_the_weights_are_read(tiny, monkeypatch, options, cause):
    monkeypatch.chdir(tiny)
    configure(tiny, "mistral", sliding_window=20)
    (tiny / "model.safetensors").unlink()
    (tiny / "dangling").symlink_to("absent")
    assert_one_line(*train(tiny, *options), cause)
    assert sorted(os.listdir()) == ["config.json", "dangling", "text", "tokenizer.json"]


def fail(code):
    raise OSError(code, os.strerror(code))


def test_a_disk_without_room_for_the_file_fails_before_training(tiny, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: os.fstat(fd).st_size > 4096 and fail(errno.ENOSPC))
    assert_one_line(*train(tiny), "No space left on device")
    assert not list(tiny.glob("*.tmp")) and not (tiny / "out").exists()


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_file_that_appears_during_training_is_kept_and_so_is_the_result(tmp_path, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", lambda *_: fail(errno.EPERM))
    new_file.write(str(tmp_path / "out"), b"first")
    assert os.listdir(tmp_path) == ["out"]
    with pytest.raises(CommandError, match="appeared meanwhile") as error:
        new_file.write(str(tmp_path / "out"), b"second")
    (spare,) = tmp_path.glob("*.tmp")
    assert ((tmp_path / "out").read_bytes(), spare.read_bytes()) == (b"first", b"second")
    assert str(spare) in str(error.value)
