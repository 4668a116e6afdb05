"""The random two-layer model on which the commands are tested, and its sparse form in float64 NumPy."""

import json
import pathlib
import shutil

import jax
import numpy as np
import safetensors.numpy

from jaxops._cli.command import main
from jaxops._models.hugging_face import checkpoint
from jaxops._models.hugging_face.files import Folder

DATA = pathlib.Path(__file__).parents[1] / "data"
TINY = json.loads((DATA / "tiny_llama.json").read_text("utf-8"))
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


def make_model(folder):
    """Its tokens are the words w0 to w31."""
    folder.mkdir(exist_ok=True)
    shutil.copy(DATA / "tiny_llama.safetensors", folder / "model.safetensors")
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(32)}, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    configure(folder, eos_token_id=None)
    return folder


def configure(folder, case="llama3", without=(), **changes):
    config = TINY["cases"][case]["config"] | changes
    write_json(folder / "config.json", {name: value for name, value in config.items() if name not in without})


def write_json(path, content):
    path.write_text(json.dumps(content))


def edit_weights(folder, edit):
    """`edit` changes the dictionary of tensors in place."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def set_first(name, value):
    """The edit that puts `value` first in the weight `name`."""

    def edit(tensors):
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].astype(np.float32)
        tensors[f"{name}.weight"].flat[0] = value

    return edit


def read_config(folder):
    return checkpoint.read_config(Folder(folder))


def read_model(folder, dtype=np.float32):
    return checkpoint.read_model(Folder(folder), dtype)


def chat_ids(text, prompt):
    return text.encode(text.as_chat(prompt), add_special_tokens=False)


def words(ids):
    return " ".join(f"w{i}" for i in ids)


def generate(capsys, *args):
    status = main(["generate", *map(str, args)])
    return status, *capsys.readouterr()


def assert_one_line(status, out, err, cause):
    assert (status, out, err.count("\n")) == (1, "", 1), err
    assert err.startswith("jaxops: error: ") and cause in err, err


def rms(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def rope(config, x):
    """Of `[T, heads, D]`."""
    turn = np.exp(1j * np.outer(np.arange(len(x)), config.rope.frequencies))[:, None]
    a, b = np.split(x, 2, -1)
    return np.concatenate([((a + 1j * b) * turn).real, ((a + 1j * b) * turn).imag], -1)


def index_scores(config, tensors, layer, normal):
    """`[T, T]`, from a file's tensors, as docs/contributing/formats.md defines format 1."""
    heads, dim = 4, config.head_dim
    y = normal @ tensors["projection"][layer].T + tensors["bias"][layer]
    q, k, w = np.split(y, [heads * dim, heads * dim + dim], -1)
    k = rms(k - k.mean(-1, keepdims=True), 1e-6) * tensors["key_gain"][layer] + tensors["key_bias"][layer]
    products = np.einsum("thd,sod->ths", rope(config, q.reshape(-1, heads, dim)), rope(config, k[:, None]))
    return np.einsum("th,ths->ts", w, np.maximum(products, 0)) / np.sqrt(heads * dim)


def visible(config, length):
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    return (distance >= 0) & (distance < (config.window or length))


def best_of(config, scores, top_k):
    """The mask of each query's `top_k` best visible keys."""
    allowed = visible(config, len(scores))
    order = np.argsort(np.where(allowed, -scores, np.inf), kind="stable")
    return allowed & (np.argsort(order) < top_k)


def decode(model, ids, score=None, top_k=None):
    """The logits, and each layer's input and attention. `score(layer, normal)` ranks the keys, if given."""
    config, model = model.config, jax.tree.map(lambda x: np.asarray(x, np.float64), model)
    x, seen = model.embedding[np.asarray(ids)], []
    for index, layer in enumerate(model.layers):
        normal = rms(x, config.norm_eps) * layer.attention_norm
        heads = (normal @ layer.qkv.T).reshape(len(x), -1, config.head_dim)
        q, k, v = np.split(heads, [config.heads, config.heads + config.kv_heads], 1)
        k, v = (np.repeat(part, config.heads // config.kv_heads, 1) for part in (k, v))
        mask = visible(config, len(x)) if score is None else best_of(config, score(index, normal), top_k)
        p = np.exp(np.einsum("thd,shd->hts", rope(config, q), rope(config, k)) / config.head_dim**0.5) * mask
        p /= p.sum(-1, keepdims=True)
        x = x + np.einsum("hts,shd->thd", p, v).reshape(len(x), -1) @ layer.out.T
        gate, up = np.split(rms(x, config.norm_eps) * layer.mlp_norm @ layer.gate_up.T, 2, -1)
        x = x + gate / (1 + np.exp(-gate)) * up @ layer.down.T
        seen.append((normal, p.mean(0)))
    return rms(x, config.norm_eps) * model.final_norm @ model.unembedding.T, seen


def greedy(model, prompt, count, score=None, top_k=None):
    """The `count` tokens that follow `prompt` when the likeliest is taken each time."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(decode(model, ids, score, top_k)[0][-1].argmax()))
    return ids[len(prompt) :]
