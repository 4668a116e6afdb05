"""The cases of the whole `jaxops generate` command, from its start to its exit, beside its peers."""

import functools
import importlib.util
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxops._cli.bench import llama_cpp, pytorch
from jaxops._cli.bench.case import Case, Contender
from jaxops._cli.bench.generation import NEW_TOKENS, model_folder

_SENTENCE = "Once upon a time, in a village at the foot of a mountain, there lived a baker. "
_SENTENCE_TOKENS = 20
_PEER = pathlib.Path(__file__).with_name("transformers_command.py")


class _Run(NamedTuple):
    ids: list[int]
    seconds: float
    decode_seconds: float


def command(sentences: int, rounds: int, only_decode: bool = False) -> Case:
    """A first run has an empty compilation cache. A later one has what a longer prompt left there.

    With `only_decode`, the time is that of the new tokens after the first, as each command reports it.
    """
    folder = str(model_folder())
    prompt = _SENTENCE * sentences + "Once upon a"
    scratch = tempfile.TemporaryDirectory(prefix="jaxops-")
    filled_cache = tempfile.mkdtemp(dir=scratch.name)

    def ours(prompt: str, cache: str | None, *more: str) -> _Run:
        options = ["--model", folder, "--raw", "--json", "--dtype=float32", f"--max-new-tokens={NEW_TOKENS}"]
        cache = cache or tempfile.mkdtemp(dir=scratch.name)
        return _run(["-m", "jaxops", "generate", *options, *more, prompt], XDG_CACHE_HOME=cache)

    def later_run() -> _Run:
        if not os.listdir(filled_cache):
            ours(_SENTENCE * 2 + prompt, filled_cache)
        return ours(prompt, filled_cache)

    def peer() -> _Run:
        if not importlib.util.find_spec("torch"):
            raise ModuleNotFoundError(name="torch")
        return _run(["-P", str(_PEER), folder, pytorch.device(), str(NEW_TOKENS), prompt])

    @functools.cache
    def native_model() -> tuple[pathlib.Path, Callable[[str], list[int]]]:
        from jaxops._models.hugging_face import files, text

        model = pathlib.Path(scratch.name, "model.gguf")
        llama_cpp.write_model(pathlib.Path(folder), model)
        return model, text.Text(files.Folder(pathlib.Path(folder))).encode

    def native_peer(flash: bool) -> _Run:
        model, encode = native_model()
        answer, *seconds = llama_cpp.complete(model, prompt, NEW_TOKENS, flash)
        return _Run(encode(answer), *seconds)

    def contender(run: Callable[[], _Run]) -> Contender:
        def timed() -> tuple[object, list[float]]:
            runs = [run() for _ in range(rounds)]
            return np.array(runs[0].ids), [x.decode_seconds if only_decode else x.seconds for x in runs]

        return Contender(None, self_timed=timed)

    runs: dict[str, Callable[[], _Run]] = {"jaxops*, first run": functools.partial(ours, prompt, None)}
    runs |= {} if only_decode else {"jaxops*, later run": later_run}
    runs["transformers"] = peer
    runs["llama.cpp"] = functools.partial(native_peer, flash=False)
    runs["llama.cpp, flash attention"] = functools.partial(native_peer, flash=True)
    return Case(
        f"SmolLM2-135M in float32, about {sentences * _SENTENCE_TOKENS} tokens and {NEW_TOKENS} new ones",
        {name: functools.partial(contender, run) for name, run in runs.items()},
        lambda: np.array(ours(prompt, None, "--implementation=xla").ids),
        tokens=NEW_TOKENS - only_decode,
    )


def _run(arguments: list[str], **variables: str) -> _Run:
    environment = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **variables}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    decode = re.search(r"^decode: \d+ tokens in ([\d.]+) s", done.stderr, re.MULTILINE)
    if done.returncode or not decode:
        raise RuntimeError(done.stderr[-200:])
    return _Run(json.loads(done.stdout)["results"][0]["ids"], seconds, float(decode[1]))
