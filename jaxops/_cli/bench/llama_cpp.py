"""llama.cpp as a peer of `jaxops generate`. It needs `llama-completion` on the path, and Python's `gguf`."""

import importlib
import json
import pathlib
import re
import shutil
import subprocess
import time

import numpy as np

PROGRAM = "llama-completion"


def write_model(folder: pathlib.Path, path: pathlib.Path) -> None:
    """Saves SmolLM2's checkpoint in llama.cpp's format, with float32 weights."""
    if not shutil.which(PROGRAM):
        raise ModuleNotFoundError(name=PROGRAM)
    gguf, safetensors = map(importlib.import_module, ("gguf", "safetensors.numpy"))
    config, tokenizer = (json.loads((folder / x).read_bytes()) for x in ("config.json", "tokenizer.json"))
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in safetensors.load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its RoPE pairs neighbouring channels.
            halves = weight.reshape(-1, 2, config["hidden_size"] // heads // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def complete(path: pathlib.Path, prompt: str, new_tokens: int, flash: bool) -> tuple[str, float, float]:
    """The greedy continuation, the seconds of the whole command, and those of the tokens after the first."""
    options = ["-no-cnv", "--no-display-prompt", "--temp", "0", "-fa", "on" if flash else "off"]
    command = [PROGRAM, "-m", str(path), "-n", str(new_tokens), *options, "-p", prompt]
    start = time.perf_counter()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    decode = re.search(r"eval time = +([\d.]+) ms / +\d+ runs", done.stderr)
    if done.returncode or not decode:
        raise RuntimeError(done.stderr[-200:])
    return done.stdout.removesuffix("\n\n"), seconds, float(decode[1]) / 1000
