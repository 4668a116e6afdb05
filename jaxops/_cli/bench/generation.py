"""The case of `jaxops generate`, beside transformers on the same prompts."""

import functools
import importlib
import os
import pathlib

import numpy as np
from jax.typing import ArrayLike

import jaxops
from jaxops._cli.bench import pytorch
from jaxops._cli.bench.case import Case, Contender

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Paged attention keeps the keys and values of a sequence in blocks, so that",
    "Once upon a time, in a village at the foot of a mountain, there lived a baker who " * 4,
]
NEW_TOKENS = 32


def model_folder() -> pathlib.Path:
    """Needs the extra `models`, and the model in the hub's cache, where `jaxops generate` leaves it."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    from jaxops._models.hugging_face import files, weight_files

    return weight_files.fetch(files.fetch_description(_MODEL)).path


def generate(count: int) -> Case:
    folder = model_folder()
    from jaxops._models import serving
    from jaxops._models.hugging_face import checkpoint, files, text

    described = files.Folder(folder)
    model = checkpoint.read_model(described, np.float32)
    tokenizer = text.Text(described)
    prompts = [tokenizer.encode(prompt) for prompt in _PROMPTS[:count]]

    def serve(batch: serving.Batch) -> ArrayLike:
        return np.array(list(batch.run())[-1].ids)

    def served() -> Contender:
        return Contender(functools.partial(serve, serving.Batch(model, prompts, NEW_TOKENS)))

    def expected() -> ArrayLike:
        with jaxops.use_implementation("reference"):
            return serve(serving.Batch(model, prompts, NEW_TOKENS))

    def transformers() -> Contender:
        torch, device, library = pytorch.library(), pytorch.device(), importlib.import_module("transformers")
        peer = library.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return Contender(lambda: peer.generate(ids, attention_mask=mask, **options)[:, width:].cpu().numpy())

    return Case(
        f"SmolLM2-135M in float32, prompts of {[len(p) for p in prompts]} tokens, {NEW_TOKENS} new each",
        expected=expected,
        contenders={"jaxops*": served, "transformers": transformers},
        tokens=count * NEW_TOKENS,
    )
