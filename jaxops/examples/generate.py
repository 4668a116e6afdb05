"""`jaxops generate`: from prompts to text, and a summary of how it ran."""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

import jaxops
from jaxops._cli import CommandError
from jaxops.examples import checkpoint, display, files, indexer_file, serving
from jaxops.examples.indexer import Indexer
from jaxops.examples.llama import Config, Model
from jaxops.examples.text import Text


def main(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write what the locale cannot encode.
        sys.stdout.reconfigure(errors="replace")
    if args.top_k is not None and args.indexer is None:
        raise CommandError("--top-k needs --indexer FILE, which `jaxops train-indexer` makes")
    folder = files.fetch(args.model, files.DESCRIPTION, quiet=True)
    config, text = checkpoint.read_config(folder), Text(folder)
    prompts = [_encode(text, config, args, number, prompt) for number, prompt in enumerate(args.prompts, 1)]
    dtype = args.dtype or checkpoint.default_dtype()
    model, indexer = _load(args, config, dtype)
    with _using(args.implementation):
        with display.stage(f"Compiling {args.model} in {dtype}"):
            batch = serving.Batch(model, prompts, args.max_new_tokens, text.stop_ids, indexer=indexer)

        prompt_tokens, most_new = sum(map(len, prompts)), len(prompts) * args.max_new_tokens
        with display.Display(args.prompts, prompt_tokens, most_new, show_text=not args.json) as screen:
            for fed, ids, running in batch.run():
                texts = [] if args.json else list(map(text.continuation, prompts, ids))
                done = sum(
                    len(new) if alive else args.max_new_tokens
                    for new, alive in zip(ids, running, strict=True)
                )
                screen.update(fed, done, texts, running)

    if args.json:
        texts = list(map(text.continuation, prompts, ids))
        results = [
            {"prompt": p, "text": t, "ids": i} for p, t, i in zip(args.prompts, texts, ids, strict=True)
        ]
        print(json.dumps({"results": results}), flush=True)
    print(_summary(batch, prompt_tokens, ids), file=sys.stderr)
    return 0


@contextlib.contextmanager
def _using(implementation: Any) -> Iterator[None]:
    """Names every operator's implementation. None leaves the choice as it is."""
    with contextlib.ExitStack() as stack:
        if implementation is not None:
            stack.enter_context(jaxops.use_implementation(implementation))
        if implementation in ("gpu", "tpu") and jax.default_backend() == "cpu":
            display.note(
                f"The device is a CPU, so the {implementation} kernels are interpreted, which is slow"
            )
            stack.enter_context(jaxops.interpret())
        yield


def _load(args: argparse.Namespace, config: Config, dtype: str) -> tuple[Model, Indexer | None]:
    path = None if args.indexer is None else os.path.expanduser(args.indexer)
    stored = None if path is None else indexer_file.read(path, config, args.model)
    model = checkpoint.read_model(files.fetch(args.model, files.WEIGHTS), config, dtype)
    if stored is None:
        return model, None
    stored.check_weights(model, args.model)
    return model, dataclasses.replace(stored.indexer, top_k=args.top_k or stored.indexer.top_k)


def _encode(text: Text, config: Config, args: argparse.Namespace, number: int, prompt: str) -> list[int]:
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise CommandError(f"prompt {number} holds bytes that are not valid text in this locale")
    ids = text.encode(prompt, args.raw)
    if not ids:
        raise CommandError(f"prompt {number} is empty, so there is nothing to continue")
    if max(ids) >= config.vocabulary:
        raise CommandError(
            f"prompt {number} has the token {max(ids)}, but the model knows {config.vocabulary}"
        )
    if (room := config.max_positions - len(ids)) < args.max_new_tokens:
        fix = f"shorten it or pass --max-new-tokens {room}" if room > 0 else "shorten it"
        raise CommandError(
            f"prompt {number} is too long: its {len(ids)} tokens and {args.max_new_tokens} new ones "
            f"exceed the model's {config.max_positions} positions; {fix}"
        )
    return ids


def _summary(batch: serving.Batch, prompt_tokens: int, ids: list[list[int]]) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return (
            f"{tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s" if tokens else "0 tokens"
        )

    decoded = sum(map(len, ids)) - len(ids)  # The prefill gives each sequence its first token.
    return "\n".join(
        [
            "",
            f"prefill: {rate(prompt_tokens, batch.prefill_seconds)}",
            f"decode: {rate(decoded, batch.decode_seconds)}",
            f"pages used: {batch.peak_pages} of {batch.pages} at the peak, {serving.PAGE_SIZE} tokens each",
            *map(str, batch.choices),
        ]
    )
