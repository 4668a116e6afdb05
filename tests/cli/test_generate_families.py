"""Qwen, Gemma 3 and DeepSeek against transformers. data/README.md says how the checkpoints were made."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

from jaxops._cli.command import main
from jaxops._models import decoder, serving
from jaxops._models.errors import CommandError
from tests.support.marks import in_ci, in_the_rest
from tests.support.tiny_model import (
    DATA,
    assert_one_line,
    configure,
    edit_weights,
    generate,
    greedy,
    make_model,
    read_config,
    read_model,
    write_json,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

MODELS, VARIANTS = DATA / "models", DATA / "variants"


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def altered(source, folder, without=(), **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = read_json(source / "config.json") | changes
    write_json(folder / "config.json", {name: x for name, x in config.items() if name not in without})
    return folder


@pytest.mark.parametrize(
    ("family", "operator"),
    [
        ("qwen2", "paged_attention"),
        ("qwen3", "paged_attention"),
        ("gemma3", "paged_attention"),
        pytest.param("deepseek_v3", "paged_attention", marks=in_ci),
        ("deepseek_v32", "paged_lightning_indexer"),
    ],
)
def test_float32_gives_every_token_of_transformers(capsys, family, operator):
    cases = read_json(MODELS / family / "expected.json")["cases"]
    options = ("--raw", "--json", "--dtype", "float32", "--max-new-tokens", 16)
    status, out, err = generate(capsys, "--model", MODELS / family, *options, *(x["prompt"] for x in cases))
    assert status == 0 and "warning" not in err, err
    assert [result["ids"] for result in json.loads(out)["results"]] == [case["ids"] for case in cases]
    assert f"{operator}: " in err


def last_logits(model, ids, cache_dtype):
    stored = serving.stored_as(model.config, cache_dtype)
    cache = model.config.create_cache(pages=1, sequences=1, max_len=len(ids), **stored)
    with jax.default_matmul_precision("highest"):
        _, x = decoder.forward(model, cache.extend(len(ids))[0], np.int32(ids), np.arange(len(ids)))
        return np.asarray(decoder.logits(model, x[-1]), np.float32)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_moe",
        "gemma3_text",
        "qwen2",
        "deepseek_v32",
        *(pytest.param(name, marks=in_the_rest) for name in ("qwen3", "gemma3", "deepseek_v3")),
    ],
)
@in_ci
def test_other_options_and_spellings_give_the_logits_of_transformers(capsys, name):
    expected = read_json(VARIANTS / name / "expected.json")
    logits = last_logits(read_model(VARIANTS / name), expected["ids"], np.float32)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
    err = capsys.readouterr().err
    assert "attn_logit_softcapping=1.0" in err if name == "gemma3_text" else not err


@in_ci
@pytest.mark.parametrize("name", ["gemma3_text", "deepseek_v32"])
def test_bfloat16_over_an_fp8_cache_stays_close(name):
    """Rounding can also change which keys and experts are chosen, so the bound is wide."""
    expected = read_json(VARIANTS / name / "expected.json")
    model = read_model(VARIANTS / name, "bfloat16")
    logits = last_logits(model, expected["ids"], jax.numpy.float8_e4m3fn)
    assert np.linalg.norm(logits - expected["logits"]) < 0.3 * np.linalg.norm(expected["logits"])


@in_ci
def test_window_layers_serve_prompts_that_are_longer_than_their_pool(tmp_path):
    configure(make_model(tmp_path), "mistral", sliding_window=70)
    model = read_model(tmp_path)
    prompts = [np.random.default_rng(n).integers(0, 32, n).tolist() for n in (767, 600)]
    batch = serving.Batch(model, prompts, 3)
    assert batch.window_pages * serving.PAGE_SIZE < sum(map(len, prompts))
    assert list(batch.run())[-1].ids == [greedy(model, prompt, 3) for prompt in prompts]


def test_gemmas_cache_has_its_windows():
    config = read_config(MODELS / "gemma3")
    assert jax.eval_shape(lambda: config.create_cache(pages=1, sequences=1, max_len=9)).windows == (
        8,
        None,
        8,
    )


def test_a_latent_cache_holds_one_row_for_each_token():
    config = read_config(MODELS / "deepseek_v3")
    cache = jax.eval_shape(lambda: config.create_cache(pages=64, sequences=1, max_len=64, dtype=np.float32))
    padded_row = 128 if jax.default_backend() == "tpu" else 64 + 16
    assert cache.nbytes < 1.01 * config.layers * 64 * 64 * padded_row * 4


def test_stacked_experts_and_a_layer_for_multi_token_prediction_change_nothing(tmp_path, capsys):
    def edit(tensors):
        name = "model.layers.1.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{name}.{i}.{part}_proj.weight") for i in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{name}.gate_up_proj": np.concatenate([gate, up], 1), f"{name}.down_proj": down}
        tensors["model.layers.2.eh_proj.weight"] = np.ones((32, 64), "f")

    edit_weights(altered(MODELS / "deepseek_v3", tmp_path), edit)
    jax.tree.map(np.testing.assert_array_equal, read_model(tmp_path), read_model(MODELS / "deepseek_v3"))
    assert capsys.readouterr().err == ""


def test_both_spellings_of_the_text_part_are_read(tmp_path, capsys):
    def edit(tensors):
        for name in list(tensors):
            tensors["model." + name.replace("language_model.model.", "language_model.")] = tensors.pop(name)

    edit_weights(altered(VARIANTS / "gemma3", tmp_path), edit)
    jax.tree.map(np.testing.assert_array_equal, read_model(tmp_path), read_model(VARIANTS / "gemma3"))
    assert capsys.readouterr().err == ""


def test_qwens_experts_are_in_every_so_many_layers(tmp_path):
    altered(VARIANTS / "qwen3_moe", tmp_path, ["mlp_only_layers"], decoder_sparse_step=2, num_local_experts=4)
    jax.tree.map(np.testing.assert_array_equal, read_model(tmp_path), read_model(VARIANTS / "qwen3_moe"))


def test_yarn_stretches_the_positions_once(tmp_path):
    for stated in (128, 512):
        altered(MODELS / "qwen2", tmp_path, max_position_embeddings=stated)
        assert read_config(tmp_path).max_positions == 512


def test_absent_keys_take_the_defaults_of_transformers(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "gemma3"})
    config = read_config(tmp_path)
    assert (config.window, config.full_layers, config.tied) == (4096, {5, 11, 17, 23}, True)
    write_json(tmp_path / "config.json", {"model_type": "deepseek_v32"})
    config = read_config(tmp_path)
    assert (config.head_dim, config.latent_dim) == (576, 512)
    assert dataclasses.astuple(config.selection) == (64, 128, 2048)
    assert dataclasses.astuple(config.routing) == (256, 8, 8, 4, True, 2.5, False)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen2", {"rope_scaling": {"type": "longrope"}}, "rope_scaling='longrope'"),
        ("qwen2", {"rope_scaling": {"type": "yarn"}}, "rope_scaling='yarn' with factor=None"),
        ("qwen2", {"rope_parameters": {"full_attention": {}}}, "rope_parameters for each type of layer"),
        ("qwen2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "sliding_window=None"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "with 'linear_attention'"),
        ("qwen3", {"layer_types": ["full_attention"]}, "an entry for each of 2 layers"),
        ("qwen3", {"attention_bias": "no"}, "attention_bias='no'"),
        ("qwen3", {"attention_bias": True}, "no model.layers.0.self_attn.q_proj.bias"),
        ("qwen3", {"model_type": "qwen2_moe"}, "unsupported architecture"),
        ("qwen3", {"model_type": "qwen3_moe", "mlp_only_layers": 1}, "mlp_only_layers=1"),
        ("qwen3", {"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok=8; expected at most 4"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation='gelu'"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "entries for full_attention"),
        ("gemma3", {"model_type": "gemma3", "text_config": [1]}, "text_config="),
        ("deepseek_v3", {"num_hidden_layers": 1}, "no use for .* such as model.layers.1."),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"n_group": 3}, "n_group=3"),
        ("deepseek_v3", {"num_experts_per_tok": 5}, "num_experts_per_tok=5; expected at most 4"),
        ("deepseek_v3", {"n_shared_experts": 2}, "shared_experts.gate_proj.weight is F32"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank=None"),
        ("deepseek_v32", {"index_head_dim": 8}, "index_head_dim=8"),
    ],
)
def test_what_the_decoder_cannot_run_is_refused_by_name(tmp_path, family, changes, cause):
    with pytest.raises(CommandError, match=cause):
        read_model(altered(MODELS / family, tmp_path, **changes))


@pytest.mark.parametrize(
    ("source", "cause"), [(MODELS / "deepseek_v32", "is a deepseek_v32"), (VARIANTS / "qwen2", "mixes full")]
)
def test_a_trained_indexer_is_refused_where_it_does_not_fit(tmp_path, capsys, source, cause):
    shutil.copy(MODELS / "qwen2/tokenizer.json", altered(source, tmp_path))
    assert_one_line(*generate(capsys, "--model", tmp_path, "--raw", "--indexer", "any", "!"), cause)
    status = main(["train-indexer", "--model", str(tmp_path), "--out", str(tmp_path / "out")])
    assert_one_line(status, *capsys.readouterr(), cause)
