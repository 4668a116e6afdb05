"""A model's generation settings are the defaults of `jaxops generate`, and its options override them."""

import json

import pytest

from jaxops._cli import command, decoding
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face.files import Folder
from jaxops._models.hugging_face.generation_config import GenerationSettings
from tests.support.tiny_model import TINY, assert_one_line, configure, generate, make_model, words, write_json

GENERATION = TINY["generation"]
QWEN = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}


@pytest.fixture
def tiny(tmp_path):
    return make_model(tmp_path)


def parse(folder, settings, options):
    write_json(folder / "generation_config.json", settings)
    return command._parser().parse_args(["generate", *options.split(), "w1"]), GenerationSettings(
        Folder(folder)
    )


def choose(folder, settings, options=""):
    return decoding.choose(*parse(folder, settings, options))


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("case", GENERATION["cases"], ids=lambda case: str(case["settings"]))
def test_the_models_settings_give_the_tokens_of_transformers(tiny, capsys, case):
    write_json(tiny / "generation_config.json", case["settings"])
    options = ("--model", tiny, "--raw", "--json", "--dtype", "float32")
    status, out, err = generate(capsys, *options, *map(words, GENERATION["prompts"]))
    assert status == 0 and "warning" not in err, err
    assert [result["ids"] for result in json.loads(out)["results"]] == case["ids"]


@pytest.mark.parametrize(
    ("settings", "options", "penalty", "sampling"),
    [
        ({}, "", 1, None),
        (QWEN, "", 1.1, (0.7, 0.8, 20)),
        (QWEN, "--temperature 0", 1.1, None),
        (QWEN, "--temperature 2 --top-p 1 --sample-top-k 0 --repetition-penalty 1", 1, (2, None, 0)),
        (QWEN | {"do_sample": False}, "", 1.1, None),
        (QWEN | {"do_sample": False}, "--sample-top-k 3", 1.1, (0.7, 0.8, 3)),
        (QWEN | {"temperature": 0}, "", 1.1, None),
        ({"do_sample": True, "top_k": None}, "", 1, (1, None, 50)),
        ({}, "--top-p 0.5", 1, (1, 0.5, 50)),
        ({"temperature": "hot", "top_k": -1}, "", 1, None),
        ({"repetition_penalty": 0}, "--repetition-penalty 2", 2, None),
    ],
)
def test_an_option_overrides_the_model_which_overrides_transformers(
    tiny, settings, options, penalty, sampling
):
    _, got, sampler = choose(tiny, settings, options)
    assert got == penalty
    assert (sampler and (sampler.temperature, sampler.top_p, sampler.top_k)) == pytest.approx(sampling)


def test_config_json_holds_the_settings_only_if_there_is_no_other_file(tiny):
    configure(tiny, repetition_penalty=1.5, text_config={"repetition_penalty": 3, "top_k": 4})
    assert (GenerationSettings(Folder(tiny)).repetition_penalty, GenerationSettings(Folder(tiny)).top_k) == (
        1.5,
        4,
    )
    assert choose(tiny, {}).repetition_penalty == 1


@pytest.mark.parametrize(
    ("settings", "options", "most"),
    [
        ({}, "", 128),
        ({"max_new_tokens": 150.0, "max_length": 20}, "", 150),
        ({"max_length": 20}, "", 10),
        ({"max_length": 4096}, "", 246),
        ({"max_length": 5}, "--max-new-tokens 7", 7),
    ],
)
def test_an_answers_limit_is_the_options_or_the_models_within_its_positions(tiny, settings, options, most):
    assert decoding.most_new_tokens(*parse(tiny, settings, options), 1, length=10, positions=256) == most


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 1, "min_new_tokens": 1, "num_beams": 4},
        {"suppress_tokens": [0], "bad_words_ids": [[3]], "stop_strings": ["w3"], "forced_eos_token_id": 0},
        {"min_p": 0.05, "typical_p": 0.9, "cache_implementation": "quantized", "token_healing": True},
    ],
)
def test_any_other_setting_is_refused_by_name_unless_it_is_to_be_ignored(tiny, capsys, settings):
    with pytest.raises(CommandError, match="pass --ignore-unsupported-settings") as refusal:
        choose(tiny, QWEN | settings)
    assert choose(tiny, QWEN | settings, "--ignore-unsupported-settings").repetition_penalty == 1.1
    for message in (str(refusal.value), capsys.readouterr().err):
        assert all(f"{name}={value!r}" in message for name, value in settings.items())


@pytest.mark.parametrize(
    "settings",
    [
        {"bos_token_id": 1, "_from_model_config": True, "use_cache": True, "cache_implementation": "hybrid"},
        {"num_beams": 1, "suppress_tokens": [], "min_length": 0, "length_penalty": 2.0, "own": 5},
        {"min_p": 0.05, "typical_p": 0.9, "early_stopping": True, "prompt_lookup_num_tokens": 3},
        {"do_sample": True, "min_p": 0.0, "typical_p": 1.0, "penalty_alpha": 0.6, "token_healing": False},
    ],
)
def test_a_setting_that_changes_no_token_passes_in_silence(tiny, capsys, settings):
    choose(tiny, settings, "--seed 1" if settings.get("do_sample") else "")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("stated", "stop_ids"), [(0, {0}), ([3, 4], {3, 4}), (14.0, {14}), ([], set()), (None, {7})]
)
def test_the_stop_tokens_are_those_of_config_json_unless_others_are_stated(tiny, stated, stop_ids):
    configure(tiny, eos_token_id=7.0)
    assert choose(tiny, {"eos_token_id": stated}).stop_ids == stop_ids


def test_the_text_part_may_name_the_stop_token(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "gemma3", "text_config": {"eos_token_id": [1, 106]}})
    assert GenerationSettings(Folder(tmp_path)).stop_ids == {1, 106}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eos_token_id": "30"}, "generation_config.json has eos_token_id='30'"),
        ({"eos_token_id": [2, 30.5]}, "eos_token_id=[2, 30.5]"),
        ({"eos_token_id": True}, "eos_token_id=True"),
        ({"do_sample": "false"}, "do_sample='false'"),
        ({"do_sample": True, "temperature": float("nan")}, "temperature=nan"),
        ({"do_sample": True, "top_k": 0.5}, "top_k=0.5"),
        ({"repetition_penalty": "1.1"}, "repetition_penalty='1.1'"),
        ({"max_new_tokens": -1}, "max_new_tokens=-1"),
        ({"max_length": 2}, "fill the max_length in generation_config.json; pass --max-new-tokens"),
        ({"num_beams": 2}, "num_beams=2, which would change the answer"),
    ],
)
def test_an_unusable_setting_gets_one_line_before_the_weights_are_read(tiny, capsys, settings, cause):
    (tiny / "model.safetensors").unlink()
    write_json(tiny / "generation_config.json", settings)
    assert_one_line(*generate(capsys, "--model", tiny, "--raw", "w1 w2"), cause)
