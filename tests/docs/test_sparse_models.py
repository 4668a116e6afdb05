"""The manual's page of models gives transformers' attention, in training and from one cache."""

import ast
import functools
import io
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.manual import PAGES, ROOT, python_of
from tests.support.marks import in_the_rest

pytestmark = [in_the_rest, pytest.mark.usefixtures("quick_compiles")]

LATENT = ("deepseek_v32", "axk2", "glm_moe_dsa", "hy_v4", "mistral_large4", "dots3_note")
POOLED = ("qwen4", "glm5_next")
FAMILIES = (*LATENT, *POOLED, "deepseek_v4", "minimax_m3_vl", "kolibri1_1")
TOKENS, ROWS = 45, 24
SIZES = dict(pages=24, page_size=8, sequences=3, max_len=64, dtype=jnp.float32)
CONSTANTS = ("scale", "sinks")


@functools.cache
def page():
    """Its functions alone. `test_docs.py` runs its examples."""
    script = ast.parse(python_of(PAGES["docs/sparse-models.md"]))
    script.body = [x for x in script.body if isinstance(x, ast.Import | ast.FunctionDef)]
    names = {}
    exec(compile(script, "sparse-models.md", "exec"), names)
    return types.SimpleNamespace(**names)


def nvfp4(x):
    """Four-bit floats, with an fp8 scale for each 16 channels."""
    blocks = x.reshape(*x.shape[:-1], -1, 16)
    scale = (
        jnp.clip(abs(blocks).max(-1, keepdims=True) / 6, 2**-9, 448).astype(jnp.float8_e4m3fn).astype(x.dtype)
    )
    size = jnp.minimum(abs(blocks / scale), 6)
    spacing = jnp.where(size < 2, 0.5, jnp.where(size < 4, 1.0, 2.0))
    return (jnp.sign(blocks) * jnp.round(size / spacing) * spacing * scale).reshape(x.shape)


def spread(entries, size):
    """Tokens that all differ, and whose groups have these means. They stand in for a compressor's input."""
    noise = np.random.default_rng(0).standard_normal((len(entries), size, entries.shape[1]), np.float32)
    return (entries[:, None] + noise - noise.mean(1, keepdims=True)).reshape(-1, 1, entries.shape[1])[:TOKENS]


class Layer:
    """One recorded layer: its operands by the page's names, and the check of its result."""

    def __init__(self, family, recorded):
        self.recorded = recorded
        names = {"iq": "index_q", "w": "weights", "latent": "k" if family in POOLED else "latent"}
        kept = ("q", "k", "v", *CONSTANTS, *names)
        self.operands = x = {names.get(name, name): y for name, y in recorded.items() if name in kept}
        if "ik" in recorded:
            is_pooled = len(recorded["ik"]) < TOKENS
            x["index_k"] = spread(recorded["ik"], 4) if is_pooled else recorded["ik"][:, None]
        if "entries" in recorded:
            name, size = ("sparse", 4) if "ik" in recorded else ("heavy", 8)
            x[name] = spread(recorded["entries"], size)
        if "raw" in recorded:  # The file's keys are rounded already. The means need the first head as it was.
            x["k"] = np.concatenate([recorded["raw"][:, None], x["k"][:, 1:]], 1)
        if "kv_b" in recorded:
            nope = recorded["nope"]
            absorbed = np.einsum("thn,hnr->thr", x["q"][..., :nope], recorded["kv_b"][:, :nope])
            x["q"] = np.concatenate([absorbed, x["q"][..., nope:]], 2)
        if family == "mistral_large4" and "ik" in recorded and recorded["number"] == 2:
            del x["latent"]  # It is layer 0's.
        if family == "kolibri1_1" and recorded["number"] == 2:
            del x["k"], x["v"]

    def at(self, positions):
        return {name: x if name in CONSTANTS else x[positions] for name, x in self.operands.items()}

    def check(self, out, positions=slice(None)):
        if "kv_b" in self.recorded:
            out = np.einsum("thr,hvr->thv", out, self.recorded["kv_b"][:, self.recorded["nope"] :])
        np.testing.assert_allclose(out, self.recorded["out"][positions], atol=2e-5)


@functools.cache
def layers_of(family):
    with np.load(ROOT / f"tests/data/families/{family}.npz") as file:
        arrays = [(*name.split("."), file[name]) for name in file if name != "config"]
    numbers = range(int(max(number for number, _, _ in arrays)) + 1)
    return [
        Layer(family, {"number": i} | {name: x for at, name, x in arrays if int(at) == i}) for i in numbers
    ]


def served(family):
    """The family's empty cache, and its step."""
    names = page()
    if family in LATENT:
        return names.latent_cache(family, **SIZES), names.latent_step
    if family in POOLED:
        return names.pooled_cache(family, **SIZES), names.pooled_step
    if family == "kolibri1_1":
        return names.kolibri_cache(**SIZES), functools.partial(names.kolibri_step, rounded=nvfp4)
    if family == "deepseek_v4":
        return names.v4_cache(**SIZES), names.v4_step
    return names.minimax_cache(**SIZES), names.minimax_step


class Server:
    """Runs steps on a donated cache, and checks every row."""

    def __init__(self, family, has_state=False):
        self.layers, self.has_state = layers_of(family), has_state
        self.cache, step = served(family)
        if has_state:
            self.cache = self.cache.with_state("linear", (), jnp.float32, layers=[0])
        self.step = jax.jit(
            lambda cache, counts, layers: step(cache.extend(counts)[0], layers), donate_argnums=0
        )

    def run(self, *counts, drafts=()):
        """The sequences in `drafts` get wrong tokens, which a `rewind` must forget."""
        before = np.array(self.cache.lengths)
        positions = np.concatenate([np.arange(n, n + count) for n, count in zip(before, counts, strict=True)])
        is_right = ~np.isin(np.repeat(range(3), counts), drafts)
        given = np.pad(np.where(is_right, positions, 3 * positions % 7), (0, ROWS - len(positions)))
        layers = [layer.at(given) for layer in self.layers]
        if self.has_state:
            layers[0] = {"update": np.float32(counts)}
        self.cache, outs = self.step(self.cache, np.int32(counts), layers)
        assert self.cache.lengths.tolist() == (before + counts).tolist()
        assert set(outs) == {i for i, layer in enumerate(self.layers) if layer.operands}
        for number, out in outs.items():
            self.layers[number].check(np.asarray(out)[: len(positions)][is_right], positions[is_right])
        if self.has_state:  # It counts the tokens.
            assert self.cache.state("linear", 0).tolist() == self.cache.lengths.tolist()

    def move_through_a_file(self, source, target):
        file = io.BytesIO()
        np.savez(file, **self.cache.snapshot(source))
        self.cache, admitted = self.cache.free(source).restore(target, np.load(io.BytesIO(file.getvalue())))
        assert admitted

    def run_to_the_end(self):
        while (counts := np.minimum(TOKENS - np.array(self.cache.lengths), [1, 7, 3])).any():
            self.run(*counts)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_cache_serves_the_family(family):
    server = Server(family)
    server.run(13, 0, 0)
    server.run(9, 7, 0)
    server.cache = server.cache.fork(0, 2)
    server.run(1, 7, 11, drafts=[2])
    server.cache = server.cache.rewind([0, 3, 11])  # Both are then in the middle of a group.
    server.run(1, 1, 5)
    server.move_through_a_file(2, 1)
    server.run_to_the_end()


@pytest.mark.parametrize("family", POOLED)
def test_the_linear_layers_state_follows_its_sequence(family):
    server = Server(family, has_state=True)
    server.run(13, 6, 0)
    server.cache = server.cache.fork(0, 2)
    server.run(1, 0, 9)
    server.move_through_a_file(2, 1)
    server.run_to_the_end()


def trained(family, layers):
    """Each layer's attention and its indexer's loss, from `[1, T, ...]` operands."""
    names, found = page(), {}
    for number, x in enumerate(layers):
        if not x:
            continue
        pooled = x["index_k"][:, :44, 0].reshape(1, 11, 4, -1).mean(2) if "index_k" in x else None
        if family in LATENT:
            latent = x.get("latent", layers[0]["latent"])
            if "index_k" in x:
                selection = jaxops.lightning_indexer(
                    x["index_q"], x["index_k"][:, :, 0], x["weights"], top_k=8
                )
            if (family, number) == ("dots3_note", 1):
                found[number] = jaxops.range_attention(x["q"], latent, 32, window=6, scale=x["scale"]), 0
            else:
                found[number] = names.latent_train(x["q"], latent, 16, selection, x["scale"], x.get("sinks"))
        elif family in POOLED:
            indexer = x["index_q"], pooled, x["weights"]
            found[number] = names.pooled_train(x["q"], x["k"], x.get("v", 16), *indexer, x["scale"])
        elif family == "deepseek_v4":
            tokens, size = (x["heavy"], 8) if "heavy" in x else (x.get("sparse"), 4)
            entries = (
                None if tokens is None else tokens[:, : 45 // size * size].reshape(1, -1, size, 1, 16).mean(2)
            )
            indexer = None if pooled is None else (x["index_q"], pooled, x["weights"])
            found[number] = names.v4_train(x["q"], x["latent"], x["sinks"], entries, indexer)
        elif family == "minimax_m3_vl":
            found[number] = names.minimax_train(x["q"], x["k"], x["v"], x["index_q"], x["index_k"][:, :, 0])
        elif number == 0:
            found[number] = jaxops.range_attention(x["q"], x["k"], x["v"], window=6), 0
        else:
            k, v, index_q = layers[1]["k"], layers[1]["v"], nvfp4(x["q"][:, :, :4])
            if number == 1:
                means = nvfp4(k[:, :44, 0].reshape(1, 11, 4, 16).mean(2))
                _, candidates = jaxops.lightning_indexer(
                    index_q, means, jnp.ones((1, 45, 4)), top_k=4, compression=4
                )
            found[number] = names.kolibri_train(x["q"], nvfp4(k), v, index_q, candidates)
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_the_training_operators_give_the_family(family):
    layers = layers_of(family)

    def losses(operands):
        found = trained(family, operands)
        return sum(jnp.float32(loss).sum() for _, loss in found.values()), found

    operands = [layer.at(np.arange(TOKENS)[None]) for layer in layers]
    (loss, found), gradients = jax.jit(jax.value_and_grad(losses, has_aux=True))(operands)
    for number, (out, _) in found.items():
        layers[number].check(out[0])
    assert loss > 0 and all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    taught = {name for x in gradients for name, y in x.items() if y.any()}
    if family != "kolibri1_1":  # Its indexer has no operands of its own.
        assert taught == {"index_q", "index_k", "weights"} & set(layers[-1].operands)
