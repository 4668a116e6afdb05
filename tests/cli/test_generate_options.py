"""Sampling, system messages, prompt files and the fp8 cache of `jaxops generate`."""

import json

import jax
import numpy as np
import pytest

from jaxops._cli import prompts
from jaxops._models.sampling import NOT_FINITE, Sampler, next_tokens
from tests.support.marks import in_ci
from tests.support.tiny_model import assert_one_line, generate, greedy, make_model, read_model, write_json

pytestmark = pytest.mark.usefixtures("quick_compiles")

DRAWS = 4000
LOGITS = np.float32([0.5, 2, -1, 1.5, -np.inf, 0, 1])
TEMPLATE = "{% for m in messages %}{{ 'w1' if m.role == 'system' else 'w2' }} {{ m.content }} {% endfor %}w3"


@pytest.fixture
def tiny(tmp_path):
    folder = make_model(tmp_path / "model")
    write_json(folder / "tokenizer_config.json", {"chat_template": TEMPLATE})
    return folder


def run(capsys, folder, *arguments):
    options = ("--model", folder, "--json", "--dtype", "float32", "--max-new-tokens", 8)
    status, out, err = generate(capsys, *options, *arguments)
    assert status == 0, err
    return [result["ids"] for result in json.loads(out)["results"]], err


def draw(logits, temperature, top_p, top_k=0, lengths=0):
    rows = np.broadcast_to(logits, (DRAWS, len(LOGITS)))
    sampler = Sampler.create(2**63 + 1, temperature, top_p, top_k)
    return np.asarray(jax.jit(next_tokens)(rows, np.full(DRAWS, lengths, np.int32), sampler))


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"),
    [
        *[(1, 1, 0), (0.5, 1, 0), (2, 0.7, 0), (1, 0.42, 0), (1, 0.4, 0), (1e-300, 1, 0), (5, 1e-300, 0)],
        *[(1, 0.75, 3), (1e300, 0.99, 3), (1, 1, 50)],
    ],
)
def test_draws_follow_the_tempered_distribution_of_the_fewest_tokens_that_reach_top_p(
    temperature, top_p, top_k
):
    """As in transformers, `top_p` is a share of what `top_k` leaves."""
    p = np.exp((LOGITS.astype(np.float64) - LOGITS.max()) / temperature)
    p[np.argsort(-LOGITS)[top_k or len(p) :]] = 0
    likelier = np.array([p[p > x].sum() for x in p]) / p.sum()
    p = np.where(likelier < top_p, p, 0)
    p /= p.sum()
    shares = np.bincount(draw(LOGITS, temperature, top_p, top_k), minlength=len(p)) / DRAWS
    assert (np.abs(shares - p) <= 4 * np.sqrt(p * (1 - p) / DRAWS)).all()


def test_each_position_draws_anew():
    assert (draw(LOGITS, 1, 1, lengths=5) != draw(LOGITS, 1, 1, lengths=6)).mean() > 0.6


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nothing_is_drawn_from_logits_that_are_not_finite(value):
    assert (draw(np.where(LOGITS == 0, value, LOGITS), 1, 0.5) == NOT_FINITE).all()


@in_ci
def test_a_seed_repeats_a_run_and_greedy_is_the_default(tiny, capsys):
    twice = ("--raw", "w12 w15", "w12 w15")
    first, err = run(capsys, tiny, "--temperature", 9, "--top-p", 0.99, *twice)
    seed = int(err.split("--seed ")[1].split()[0])
    assert first[0] != first[1]
    assert run(capsys, tiny, "--temperature", 9, "--top-p", 0.99, "--seed", seed, *twice)[0] == first
    assert run(capsys, tiny, "--temperature", 9, "--top-p", 0.99, "--seed", seed + 1, *twice)[0] != first

    likeliest = [greedy(read_model(tiny), [12, 15], 8)] * 2
    assert run(capsys, tiny, "--top-p", 1e-6, *twice)[0] == likeliest
    ids, err = run(capsys, tiny, "--seed", seed, *twice)
    assert ids == likeliest and "decoding is greedy" in err


@pytest.mark.parametrize(
    "option",
    [
        "--temperature=-1",
        "--temperature=nan",
        "--temperature=hot",
        "--top-p=0",
        "--top-p=1.5",
        "--seed=-1",
        "--sample-top-k=-1",
        "--repetition-penalty=0",
    ],
)
def test_a_number_out_of_range_is_named(capsys, option):
    with pytest.raises(SystemExit):
        generate(capsys, option, "w1")
    assert f"argument {option.split('=')[0]}: expected a" in capsys.readouterr().err


def test_a_system_message_opens_each_prompt_and_files_follow_the_arguments(tiny, capsys):
    (tiny / "prompt").write_text("w15 w16\n")
    ids, _ = run(capsys, tiny, "--system", "w9 {{ 1 }}", "--prompt-file", tiny / "prompt", "w12")
    opening = [1, 9, 0, 0, 0, 2]  # The braces stay text: three unknown words.
    assert ids == [greedy(read_model(tiny), [*opening, *prompt, 3], 8) for prompt in ([12], [15, 16])]


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        (TEMPLATE, ["--raw"], "which --raw skips"),
        ("{{ messages[-1].content }}", [], "leaves out --system"),
        ("{{ raise_exception('No system role') }}", [], "(No system role); try without --system"),
        (TEMPLATE, ["--system", "\udcff"], "--system holds bytes"),
    ],
)
def test_a_system_message_that_cannot_be_used_gets_one_line(tiny, capsys, template, options, cause):
    write_json(tiny / "tokenizer_config.json", {"chat_template": template})
    assert_one_line(*generate(capsys, "--model", tiny, "--system", "w9", *options, "w1"), cause)


@pytest.mark.parametrize(
    ("content", "prompt"), [("\ufeffé\r\n\r\n", "é\n"), ("-\n", "-"), (" \\n ", " \\n ")]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_is_its_text_without_the_last_line_end(tmp_path, content, prompt, encoding):
    (tmp_path / "file").write_bytes(content.encode(encoding))
    assert prompts.read([], [str(tmp_path / "file")]) == [prompt]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"\n", "is empty"), ("né à".encode("cp1252"), "save it as UTF-8")],
)
def test_an_unusable_file_gets_one_line(tmp_path, capsys, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    result = generate(capsys, "--prompt-file", tmp_path / "file")
    assert_one_line(*result, cause)
    assert str(tmp_path / "file") in result[2]


def test_some_prompt_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        generate(capsys, "--raw")
    assert "PROMPT, or --prompt-file" in capsys.readouterr().err


@in_ci
def test_an_fp8_cache_is_used_and_keeps_a_clear_first_token(tiny, capsys):
    ids, err = run(capsys, tiny, "--raw", "--fp8-cache", "w12 w15")
    assert "of float8_e4m3fn" in err
    assert ids[0][:1] == greedy(read_model(tiny), [12, 15], 1)
