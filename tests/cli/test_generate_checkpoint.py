"""How a model's config and weights are read. No model is run here."""

import dataclasses
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files, weight_files
from tests.support.tiny_model import (
    DATA,
    configure,
    edit_weights,
    make_model,
    read_config,
    read_model,
    set_first,
    write_json,
)

STORED = safetensors.numpy.load_file(DATA / "tiny_llama.safetensors")
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def tiny(tmp_path):
    return make_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "hidden", "kv_heads", "positions", "window"),
    [("llama", 11008, 32, 2048, None), ("mistral", 14336, 8, 131072, 4096)],
)
def test_absent_keys_take_the_defaults_of_transformers(tmp_path, family, hidden, kv_heads, positions, window):
    write_json(tmp_path / "config.json", {"model_type": family})
    config = read_config(tmp_path)
    assert dataclasses.astuple(config)[:10] == (
        family,
        32,
        4096,
        hidden,
        32,
        kv_heads,
        128,
        32000,
        positions,
        1e-6,
    )
    assert (config.window, config.tied) == (window, False)
    np.testing.assert_allclose(config.rope.frequencies, 1e4 ** -(np.arange(64) / 64), rtol=1e-6)


@pytest.mark.parametrize("changes", [{"without": ["num_key_value_heads"]}, {"num_key_value_heads": None}])
def test_a_mistral_with_a_key_head_for_each_query_head_need_not_say_so(tiny, changes):
    configure(tiny, "mistral", **changes)
    edit_weights(
        tiny,
        lambda x: x.update({k: np.tile(v, (2, 1)) for k, v in x.items() if "k_proj" in k or "v_proj" in k}),
    )
    assert read_model(tiny).config.kv_heads == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": 16.0, "num_hidden_layers": 2.0},
        {"rms_norm_eps": None, "hidden_act": None, "tie_word_embeddings": None, "attention_bias": 0},
        {"initializer_range": 7, "use_cache": "yes", "attention_dropout": "0.1", "pretraining_tp": 1.5},
        {"eos_token_id": "30", "pad_token_id": [-1], "id2label": {"a": "b"}, "dtype": "float99"},
        {"architectures": None, "auto_map": {"AutoConfig": "absent.Config"}, "layer_types": None},
        {"architectures": ["LLaMAForCausalLM"], "sliding_window": 4, "rope_theta": "overridden"},
        {"rope_parameters": None, "rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 3}},
        {"rope_theta": 100, "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": None}},
    ],
)
def test_another_spelling_or_an_unused_setting_changes_nothing(tiny, changes):
    configure(tiny, "linear")
    want = read_config(tiny)
    configure(tiny, "linear", **changes)
    assert read_config(tiny) == want


def test_the_heads_need_not_divide_the_width(tiny):
    configure(tiny, num_attention_heads=6)
    config = read_config(tiny)
    assert (config.width, config.heads, config.head_dim) == (16, 6, 8)


def test_llama3_scaling_finds_its_original_length_where_transformers_does(tiny):
    want = read_config(tiny).rope.frequencies
    rope = {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "rope_theta": 100,
    }
    for changes in ({"max_position_embeddings": 32}, {"original_max_position_embeddings": 32}):
        configure(tiny, rope_parameters=rope, **changes)
        assert read_config(tiny).rope.frequencies == want
    configure(tiny, rope_parameters=rope)
    assert read_config(tiny).rope.frequencies != want


def test_linear_scaling_stretches_the_positions(tiny):
    configure(tiny, max_position_embeddings=32, rope_parameters={"rope_type": "linear", "factor": 4})
    assert read_config(tiny).max_positions == 128


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": ["llama"]}, "unsupported architecture"),
        ({"without": ["model_type"]}, "of model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": ["linear"]}}, "rope_scaling=\\['linear'\\]"),
        ({"rope_scaling": {"type": "linear"}}, "factor=None"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps=1000"),
        ({"head_dim": None, "hidden_size": 2}, "head_dim=0"),
        ({"head_dim": 10**10}, "head_dim=10000000000"),
        ({"rope_parameters": None, "rope_theta": "1e4"}, "rope_theta='1e4'"),
    ],
)
def test_an_unusable_config_is_refused_by_name(tiny, changes, cause):
    configure(tiny, **changes)
    with pytest.raises(CommandError, match=cause):
        read_config(tiny)


@pytest.mark.parametrize(
    ("edit", "embedding", "head"),
    [
        (lambda x: None, EMBEDDING, HEAD),
        (lambda x: x.pop(HEAD), EMBEDDING, EMBEDDING),
        (lambda x: x.pop(EMBEDDING), HEAD, HEAD),
        (lambda x: x.update({HEAD: x[EMBEDDING].copy()}), EMBEDDING, EMBEDDING),
    ],
    ids=["both", "no head", "no embedding", "equal"],
)
def test_tying_stands_in_only_for_what_is_not_stored(tiny, edit, embedding, head):
    configure(tiny, tie_word_embeddings=True)
    edit_weights(tiny, edit)
    model = read_model(tiny)
    np.testing.assert_array_equal(model.embedding, STORED[embedding])
    np.testing.assert_array_equal(model.unembedding, STORED[head])
    assert (model.unembedding is model.embedding) == (embedding == head)


def test_a_stored_tensor_that_the_config_has_no_use_for_is_refused_unless_it_is_known_to_be_idle(tiny):
    edit_weights(tiny, lambda x: x.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, "f")}))
    read_model(tiny)
    edit_weights(tiny, lambda x: x.update({"model.layers.0.self_attn.q_proj.bias": np.ones(32, "f")}))
    with pytest.raises(CommandError, match=r"no use for 1 stored tensors, such as .*q_proj\.bias"):
        read_model(tiny)


def write_shards(folder, owner_of_norm="a"):
    """Both shards hold the final norm: as ones in a, and as twos in b."""
    safetensors.numpy.save_file(STORED | {NORM: np.ones(16, "f")}, folder / "a")
    safetensors.numpy.save_file({NORM: np.full(16, 2, "f"), HEAD: STORED[HEAD]}, folder / "b")
    write_json(folder / INDEX, {"weight_map": dict.fromkeys(STORED, "a") | {HEAD: "b", NORM: owner_of_norm}})


@pytest.mark.parametrize(("owner", "value"), [("a", 1), ("b", 2)])
def test_a_tensor_in_two_shards_comes_from_the_one_in_the_index(tiny, owner, value):
    (tiny / "model.safetensors").unlink()
    write_shards(tiny, owner)
    np.testing.assert_array_equal(read_model(tiny).final_norm, value)


@pytest.mark.parametrize(
    "stale",
    [lambda f: None, lambda f: (f / "a").unlink(), lambda f: (f / INDEX).write_text("{")],
    ids=["old shards", "deleted shards", "a damaged index"],
)
def test_the_single_file_comes_before_an_index(tiny, capsys, stale):
    want = read_model(tiny)
    write_shards(tiny)
    stale(tiny)
    jax.tree.map(np.testing.assert_array_equal, read_model(tiny), want)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("named", "value"), [("own.safetensors", 3), ("own.safetensors.index.json", 2)])
def test_the_weights_that_the_config_names_come_before_all_others(tiny, named, value):
    write_shards(tiny, "b")
    shutil.copy(tiny / INDEX, tiny / "own.safetensors.index.json")
    safetensors.numpy.save_file(STORED | {NORM: np.full(16, 3, "f")}, tiny / "own.safetensors")
    configure(tiny, transformers_weights=named)
    np.testing.assert_array_equal(read_model(tiny).final_norm, value)


@pytest.mark.parametrize("named", ["absent.safetensors", "../model.safetensors", "model.bin", 5])
def test_other_weights_do_not_stand_in_for_those_that_the_config_names(tiny, named):
    configure(tiny, transformers_weights=named)
    with pytest.raises(CommandError, match=str(named)):
        read_model(tiny)


@pytest.mark.parametrize(
    ("absent", "named", "wanted"),
    [
        ([], None, {"tokenizer.json", "model.safetensors"}),
        (["model.safetensors"], None, {"tokenizer.json", INDEX, "pytorch_model-[1].safetensors"}),
        (["tokenizer.json"], "own.safetensors", {"vocab.json", "merges.txt", "own.safetensors"}),
    ],
)
def test_only_the_files_that_transformers_would_read_are_downloaded(
    tiny, tmp_path_factory, monkeypatch, absent, named, wanted
):
    configure(tiny, transformers_weights=named)
    write_json(tiny / INDEX, {"weight_map": dict.fromkeys(STORED, "pytorch_model-[1].safetensors")})
    for name in ("pytorch_model-[1].safetensors", "own.safetensors", "vocab.json", "merges.txt", "own.py"):
        shutil.copy(tiny / "model.safetensors", tiny / name)
    offered, cache = (
        [x.name for x in tiny.iterdir() if x.name not in absent],
        tmp_path_factory.mktemp("cache"),
    )

    def download(model, allow_patterns):
        for name in huggingface_hub.utils.filter_repo_objects(offered, allow_patterns=allow_patterns):
            shutil.copy(tiny / name, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    folder = weight_files.fetch(files.fetch_description("some/model")).path
    assert {path.name for path in folder.iterdir()} == {"config.json", *wanted}
    np.testing.assert_array_equal(read_model(folder).final_norm, STORED[NORM])


@pytest.mark.parametrize(
    "weight_map", [None, {}, ["a"], "a", {HEAD: None}, {HEAD: ["a"]}, {HEAD: "a\0"}, {HEAD: "../a"}]
)
def test_an_unusable_index_is_refused_by_name(tiny, weight_map):
    (tiny / "model.safetensors").rename(tiny / "a")
    write_json(tiny / INDEX, {"weight_map": weight_map})
    with pytest.raises(CommandError, match=f"{INDEX} has weight_map="):
        read_model(tiny)


@pytest.mark.parametrize(
    ("name", "value", "dtype", "cause"),
    [
        ("model.layers.1.self_attn.v_proj", np.nan, "bfloat16", "are not finite"),
        ("lm_head", -np.inf, "float32", "are not finite"),
        ("model.norm", 1e5, "float16", "overflow float16"),
    ],
)
def test_a_weight_that_is_not_finite_is_refused_by_name(tiny, name, value, dtype, cause):
    edit_weights(tiny, set_first(name, value))
    with pytest.raises(CommandError, match=f"{name}.weight holds numbers that {cause}"):
        read_model(tiny, dtype)
