"""`jaxops generate --indexer`, and the indexer's file.

data/tiny_indexer_format_1.safetensors was written by `jaxops train-indexer`. Never write it again: it stands
for the files that users keep.
"""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from jaxops._models.indexer_training import indexer_file
from tests.support import tiny_model
from tests.support.marks import in_ci
from tests.support.tiny_model import (
    DATA,
    TINY,
    assert_one_line,
    configure,
    generate,
    make_model,
    read_config,
    read_model,
    words,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

FILE = DATA / "tiny_indexer_format_1.safetensors"
PROMPTS = [TINY["ids"] * 4, TINY["ids"][:1], TINY["ids"][::-1] * 3]


@pytest.fixture
def tiny(tmp_path):
    return make_model(tmp_path / "mine")


def greedy(model, prompt, top_k=None, count=6):
    score = functools.partial(tiny_model.index_scores, model.config, safetensors.numpy.load_file(FILE))
    return tiny_model.greedy(model, prompt, count, score if top_k else None, top_k)


def run(capsys, folder, *options):
    fixed = ("--raw", "--json", "--dtype", "float32", "--max-new-tokens", 6, "--indexer", FILE)
    status, out, err = generate(capsys, "--model", folder, *fixed, *options, *map(words, PROMPTS))
    assert status == 0, err
    return [result["ids"] for result in json.loads(out)["results"]], err


@in_ci
def test_a_format_1_file_picks_the_keys_that_the_manual_defines(tiny, capsys):
    """With a sliding window, prompts that cross pages and chunks, and one that stops before the others."""
    configure(tiny, "mistral", sliding_window=70)
    model = read_model(tiny)
    want = [greedy(model, prompt, top_k=8) for prompt in PROMPTS]
    assert want[0] != greedy(model, PROMPTS[0])
    stop = next(token for token in want[1][:4] if token not in want[0])
    configure(tiny, "mistral", sliding_window=70, eos_token_id=stop)
    ids, err = run(capsys, tiny)
    assert ids == [x[: x.index(stop) + 1] if stop in x else x for x in want]
    assert "paged_lightning_indexer: " in err and "paged_sparse_attention: " in err
    assert "paged_attention: " not in err


def test_a_top_k_past_the_length_gives_the_dense_tokens(tiny, capsys):
    configure(tiny, "mistral", sliding_window=70, eos_token_id=None)  # The cache's programs are those above.
    assert run(capsys, tiny, "--top-k", 10**12)[0] == [greedy(read_model(tiny), prompt) for prompt in PROMPTS]


def test_the_same_model_is_accepted_in_bfloat16(tiny):
    config = read_config(tiny)
    stored = indexer_file.read(str(FILE), config, "mine")
    stored.check_weights(read_model(tiny, jnp.bfloat16), "mine")
    assert (stored.model_name, stored.indexer.top_k) == ("tiny-llama", 8)


def refusal(capsys, folder, file=FILE):
    return generate(capsys, "--model", folder, "--raw", "--indexer", file, "w1")


def test_a_model_of_other_sizes_is_refused_by_name_before_its_weights_are_read(tiny, capsys):
    configure(tiny, num_hidden_layers=3)
    (tiny / "model.safetensors").unlink()
    assert_one_line(*refusal(capsys, tiny), f"for the model tiny-llama, and {tiny} has layers=3, not 2")


def test_a_fine_tuned_model_in_a_folder_of_the_same_name_is_refused(tmp_path, capsys):
    folder = make_model(tmp_path / "tiny-llama")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.layers.1.self_attn.q_proj.weight"] *= 1.03
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert_one_line(
        *refusal(capsys, folder), f"tiny-llama, and {folder} has the same sizes but other weights"
    )


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({"format": 2, "model": None}, {}, "has format 2, and this jaxops reads up to 1; upgrade"),
        ({"format": "1"}, {}, "damaged: its description has format='1'"),
        ({"top_k": 0}, {}, "damaged: its description has top_k=0"),
        ({"model_sizes": None}, {}, "damaged: its description has model_sizes=None"),
        ({"heads": 5}, {}, "damaged: it has no float32 tensor projection of shape [2, 53, 16]"),
        ({}, {"key_gain": None}, "damaged: it has no float32 tensor key_gain"),
        ({}, {"key_gain": np.ones((2, 8), np.int32)}, "damaged: it has no float32 tensor key_gain"),
        ({}, {"key_bias": np.full((2, 8), np.nan, "f")}, "key_bias holds numbers that are not finite"),
    ],
)
def test_a_newer_or_altered_file_gets_one_line(tiny, capsys, fields, tensors, cause):
    with safetensors.safe_open(FILE, "numpy") as file:
        description = json.dumps(json.loads(file.metadata()["jaxops.indexer"]) | fields)
    kept = {name: x for name, x in (safetensors.numpy.load_file(FILE) | tensors).items() if x is not None}
    safetensors.numpy.save_file(kept, tiny / "altered", {"jaxops.indexer": description})
    assert_one_line(*refusal(capsys, tiny, tiny / "altered"), cause)


def zero_second_half(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


@pytest.mark.parametrize(
    "damage",
    [
        zero_second_half,
        lambda content: content[:-900] + bytes([content[-900] ^ 1]) + content[-899:],
        lambda content: content.replace(b'top_k\\": 8', b'top_k\\": 9'),
    ],
    ids=["zeros", "a bit of a weight", "a bit of the description"],
)
def test_a_new_file_has_a_checksum_that_shows_any_damage(tiny, capsys, damage):
    model, path = read_model(tiny), tiny / "new"
    indexer = indexer_file.read(str(FILE), model.config, "mine").indexer
    path.write_bytes(indexer_file.encode(indexer, model, "mine", 40))
    jax.tree.map(
        np.testing.assert_array_equal, indexer_file.read(str(path), model.config, "mine").indexer, indexer
    )
    path.write_bytes(damage(path.read_bytes()))
    assert_one_line(*refusal(capsys, tiny, path), "its checksum does not match")


def test_a_file_without_a_checksum_that_ends_in_zeros_gets_one_line(tiny, capsys):
    (tiny / "zeros").write_bytes(zero_second_half(FILE.read_bytes()))
    assert_one_line(*refusal(capsys, tiny, tiny / "zeros"), "it ends in zeros")


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_cut_file_gets_one_line(tiny, capsys, size):
    (tiny / "cut").write_bytes(FILE.read_bytes()[:size])
    assert_one_line(*refusal(capsys, tiny, tiny / "cut"), "is cut short")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.safetensors", "not an indexer from `jaxops train-indexer`"),
        ("config.json", "not a safetensors file"),
        ("absent", "No such file"),
        (".", "Is a directory"),
    ],
)
def test_a_foreign_file_gets_one_line(tiny, capsys, name, cause):
    assert_one_line(*refusal(capsys, tiny, tiny / name), cause)


def test_top_k_without_an_indexer_gets_one_line(tiny, capsys):
    assert_one_line(*generate(capsys, "--model", tiny, "--top-k", 8, "w1"), "--top-k needs --indexer")
