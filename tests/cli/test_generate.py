"""`jaxops generate`. The expected tokens and logits in data/ come from transformers; each file says how."""

import contextlib
import json
import pathlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxops
from jaxops._models import decoder, serving
from jaxops._models.hugging_face import files, weight_files
from jaxops._models.hugging_face.files import Folder
from jaxops._models.hugging_face.generation_config import GenerationSettings
from jaxops._models.hugging_face.text import Text
from jaxops._models.indexer_training.corpus import default_text
from tests.support.implementations import skip_if_jax_is_too_old_for
from tests.support.marks import in_ci, in_the_rest, unusual, unusual_case
from tests.support.tiny_model import (
    DATA,
    TINY,
    assert_one_line,
    chat_ids,
    configure,
    edit_weights,
    generate,
    greedy,
    make_model,
    read_model,
)

SMOL = json.loads((DATA / "smollm2_greedy.json").read_text("utf-8"))


@pytest.fixture(scope="session")
def smol():
    try:
        return weight_files.fetch(files.fetch_description(SMOL["model"])).path
    except files.HubUnreachable as error:
        pytest.skip(str(error))


@pytest.fixture
def tiny(tmp_path):
    return make_model(tmp_path)


@pytest.mark.model
def test_float32_gives_every_token_of_transformers(smol, capsys):
    prompts = [case["prompt"] for case in SMOL["cases"]]
    status, out, err = generate(
        capsys, "--raw", "--dtype", "float32", "--max-new-tokens", 24, "--json", *prompts
    )
    assert status == 0
    results = json.loads(out)["results"]
    assert [(r["prompt"], r["ids"]) for r in results] == [(c["prompt"], c["ids"]) for c in SMOL["cases"]]
    assert results[1]["text"].startswith(" Paris. Paris is the largest city")
    assert all(words in err for words in ("tokens/s", "pages used", "paged_attention: "))


@pytest.mark.model
def test_the_chat_template_wraps_the_prompt(smol):
    text = Text(Folder(smol))
    system = "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    want = f"<|im_start|>{system}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert chat_ids(text, "Hi") == text.encode(want)
    assert GenerationSettings(Folder(smol)).stop_ids == {2}


@in_the_rest
@pytest.mark.model
def test_8_bit_rows_keep_the_perplexity_of_bfloat16(smol):
    """On four passages of 1,024 tokens from Python's manual. Run it with `-s` for the figures."""
    model, text, size = read_model(smol), default_text(), 1024
    starts = range(0, len(text) // 4 * 4, len(text) // 4)
    passages = [np.int32(Text(Folder(smol)).encode(text[at : at + 8 * size])[: size + 1]) for at in starts]

    def perplexity(dtype):
        losses = []
        for ids in passages:
            stored = serving.stored_as(model.config, dtype)
            cache = model.config.create_cache(pages=size // 64, sequences=1, max_len=size, **stored)
            _, x = decoder.forward(model, cache.extend(size)[0], ids[:-1], np.arange(size))
            losses.append(-jax.nn.log_softmax(decoder.logits(model, x))[np.arange(size), ids[1:]])
        return np.exp(np.mean(losses, dtype=np.float64))

    wide, int8, fp8 = map(perplexity, (jnp.bfloat16, jnp.int8, jnp.float8_e4m3fn))
    print(f"perplexity: bfloat16 {wide:.3f}, int8 {int8:.3f}, fp8 {fp8:.3f}")
    assert wide < 30 and wide not in (int8, fp8)
    assert abs(int8 / wide - 1) < 0.005 and abs(fp8 / wide - 1) < 0.03


@unusual
@pytest.mark.model
def test_real_activations_pass_through_the_kernels(smol, kernel):
    """Three decode steps. Only two layers take the kernel, since each costs about a second."""
    model, case = read_model(smol), SMOL["cases"][1]
    prompt = np.int32(case["prompt_ids"])
    sizes = {"layers": 30, "pages": 2, "sequences": 1, "max_len": 64, "kv_heads": 3, "head_dim": 64}
    cache = jaxops.PagedKVCache.create(**sizes, dtype=np.float32)
    with jaxops.use_implementation("xla"), jax.default_matmul_precision("highest"):
        cache, _ = serving.prefill_step(model, cache, prompt, np.arange(5), np.int32([5]))
        for step, token in enumerate(case["ids"][:3]):
            cache, _ = cache.extend(1)
            x, rotation = decoder.embed(model, np.int32([[token]]), np.int32([[5 + step]]))
            for index, layer in enumerate(model.layers):
                spare = jax.tree.map(jax.numpy.copy, cache) if index in (0, 29) else None
                cache, want = decoder.decoder_layer(model.config, layer, index, cache, x, rotation)
                if spare is not None:
                    with jaxops.use_implementation(kernel):
                        cache, x = decoder.decoder_layer(model.config, layer, index, spare, x, rotation)
                    assert np.linalg.norm(x - want) < 1e-5 * np.linalg.norm(want)
                else:
                    x = want
            assert decoder.logits(model, x).argmax() == case["ids"][step + 1]


@pytest.mark.parametrize("case", TINY["cases"])
@pytest.mark.usefixtures("quick_compiles")
@in_ci
def test_rope_scaling_and_windows_match_transformers(tiny, case):
    configure(tiny, case)
    model, ids = read_model(tiny), np.int32([TINY["ids"]])
    cache = model.config.create_cache(pages=1, sequences=1, max_len=40, dtype=np.float32)
    with jax.default_matmul_precision("highest"):
        _, x = decoder.forward(model, cache.extend(40)[0], ids, np.arange(40)[None])
        np.testing.assert_allclose(decoder.logits(model, x)[0, -1], TINY["cases"][case]["logits"], atol=2e-4)


@pytest.mark.usefixtures("quick_compiles")
def test_a_chunked_batch_gives_each_prompt_its_own_tokens_and_frees_its_pages(tiny):
    model, prompts = read_model(tiny), [TINY["ids"] * 2, TINY["ids"][:1], TINY["ids"][5:14]]

    alone = [greedy(model, prompt, 6) for prompt in prompts]
    stop = next(token for x in alone for token in x[:4] if not all(token in y for y in alone))
    batch = serving.Batch(model, prompts, 6, chunk=16, stop_ids={stop})
    ids, used = zip(*((progress.ids, int(batch.cache.pages_used)) for progress in batch.run()), strict=True)
    assert ids[-1] == [x[: x.index(stop) + 1] if stop in x else x for x in alone]
    assert max(used) > used[-2] > used[-1] == 0


@pytest.mark.usefixtures("quick_compiles")
def test_streamed_text_is_the_text_of_the_json(tiny, capsys):
    args = ("--model", tiny, "--raw", "--max-new-tokens", 5, "--dtype", "bfloat16", "w1 w2", "w3")
    first, second = (r["text"] for r in json.loads(generate(capsys, "--json", *args)[1])["results"])
    assert len(first.split()) == 5
    assert generate(capsys, *args)[1] == f"> w1 w2\n{first}\n\n> w3\n{second}\n"


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["gpu", unusual_case("tpu")])
@in_ci
def test_a_named_kernel_runs_and_gives_the_tokens_of_the_formula(tiny, capsys, quick_compiles, name):
    if jax.default_backend() not in ("cpu", name):
        pytest.skip(f"the device is no {name}, and only a CPU interprets")
    skip_if_jax_is_too_old_for(name)
    configure(tiny, num_hidden_layers=1, eos_token_id=None)  # Each layer takes seconds to compile.
    edit_weights(tiny, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".layers.1." in name])
    options = ("--raw", "--json", "--dtype", "float32", "--max-new-tokens", 2, "--implementation", name)
    status, out, err = generate(capsys, "--model", tiny, *options, "w12 w15 w21")
    assert status == 0, err
    assert json.loads(out)["results"][0]["ids"] == greedy(read_model(tiny), [12, 15, 21], 2)
    assert f"paged_attention: {name} (named" in err
    assert ("are interpreted" in err) == (jax.default_backend() == "cpu")


@pytest.mark.usefixtures("quick_compiles")
def test_an_implementation_that_cannot_run_gets_one_line(tiny, capsys, monkeypatch):
    """Without the interpreter, the operator refuses a kernel that is for another device."""
    other = "gpu" if jax.default_backend() == "tpu" else "tpu"
    monkeypatch.setattr(jaxops, "interpret", contextlib.nullcontext)
    status, out, err = generate(capsys, "--model", tiny, "--raw", "--implementation", other, "w1")
    assert (status, out) == (1, "")
    assert re.match(rf"jaxops: error: \w+ cannot use implementation='{other}'", err.splitlines()[-1])


def test_sharded_weights_and_a_config_with_a_bom_are_read(tiny):
    want, tensors = read_model(tiny), safetensors.numpy.load_file(tiny / "model.safetensors")
    (tiny / "model.safetensors").unlink()
    owners = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(owners.values()):
        safetensors.numpy.save_file({k: v for k, v in tensors.items() if owners[k] == shard}, tiny / shard)
    (tiny / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    (tiny / "config.json").write_text((tiny / "config.json").read_text(), "utf-8-sig")
    jax.tree.map(np.testing.assert_array_equal, read_model(tiny), want)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "unsupported architecture ['GPT2LM"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_scaling='dynamic'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "16"}, "hidden_size='16'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"num_hidden_layers": 3}, "no model.layers.2"),
        ({"num_hidden_layers": 1}, "no use for 9 stored tensors, such as model.layers.1."),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types with 'sliding_attention'"),
        ({"intermediate_size": 25}, "gate_proj.weight is F16[24, 16]"),
        ({"max_position_embeddings": 100}, "too long: its 2 tokens and 128 new ones"),
    ],
)
def test_an_unusable_config_gets_one_line(tiny, capsys, changes, cause):
    configure(tiny, **changes)
    assert_one_line(*generate(capsys, "--model", tiny, "--raw", "w1 w2"), cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize(
    "damage", [pathlib.Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99])]
)
def test_a_missing_or_cut_file_gets_one_line(tiny, capsys, name, damage):
    damage(tiny / name)
    assert_one_line(*generate(capsys, "--model", tiny, "--raw", "w1"), name)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["w1"], "no chat template"),
        (["--raw", "w1", ""], "prompt 2 is empty"),
        (["--raw", "\udcff"], "not valid text"),
    ],
)
def test_an_unusable_prompt_gets_one_line(tiny, capsys, args, cause):
    assert_one_line(*generate(capsys, "--model", tiny, *args), cause)


def test_a_folder_that_does_not_exist_gets_one_line(tmp_path, capsys):
    assert_one_line(*generate(capsys, "--model", tmp_path / "absent", "Hi"), "neither a folder nor")


def run_command(env, prelude=""):
    env = {name: value for name, value in env.items() if name != "TRANSFORMERS_VERBOSITY"}
    script = f"{prelude}\nimport runpy; runpy.run_module('jaxops', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", script, "generate", "Hi"], env=env, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


def test_an_unreachable_hub_gets_one_line(tmp_path, subprocess_env):
    with socket.socket() as closed:  # Bound, so that the port is ours, but not listening.
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        env = subprocess_env | hub | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        assert_one_line(*run_command(env), "from the hub at http://127.0.0.1")


def test_without_the_extra_the_decoder_imports_and_the_command_gets_one_line(subprocess_env):
    prelude = (
        "import sys; from jaxops._cli import command as _cli\n"
        "sys.modules.update(dict.fromkeys(_cli._MODELS_EXTRA))\n"
        "from jaxops._models import deepseek, gemma, serving, sparse_llama"
    )
    assert_one_line(*run_command(subprocess_env, prelude), "extra 'models'")
