"""`jaxops generate`: from prompts to text, and a summary of how it ran."""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import sys
from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp

import jaxops
from jaxops._cli import cut_programs, decoding, prompts, startup
from jaxops._models import display, serving
from jaxops._models.decoder import Config, Model
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import checkpoint, files, weight_files
from jaxops._models.hugging_face.generation_config import GenerationSettings
from jaxops._models.hugging_face.text import Answer, Text
from jaxops._models.indexer import Indexer, check_model
from jaxops._models.indexer_training import indexer_file


def main(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write what the locale cannot encode.
        sys.stdout.reconfigure(errors="replace")
    _check_options(args)
    startup.keep_compiled_programs()
    with cut_programs.removing():
        _generate(args)
    return 0


def _generate(args: argparse.Namespace) -> None:
    texts = prompts.read(args.prompts, args.prompt_files)
    folder = files.fetch_description(args.model)
    config, tokenizer = checkpoint.read_config(folder), Text(folder)
    settings = GenerationSettings(folder)
    if args.system is not None:
        tokenizer.check_system(args.system)
    prompt_ids, limits = [], []
    for number, text in enumerate(texts, 1):
        ids = prompts.encode(number, text, tokenizer, config, args.raw, args.system)
        prompt_ids.append(ids)
        limits.append(decoding.most_new_tokens(args, settings, number, len(ids), config.max_positions))
    stop_ids, repetition_penalty, sampler = decoding.choose(args, settings)
    dtype = args.dtype or checkpoint.default_dtype()
    model, indexer = _load(args, folder, config, dtype)

    answers = [tokenizer.answer_to(ids) for ids in prompt_ids]
    prompt_tokens = sum(map(len, prompt_ids))
    with _using(args.implementation), checkpoint.explaining_overflow(model):
        with display.stage(f"Compiling {args.model} in {dtype}"):
            batch = serving.Batch(
                model,
                prompt_ids,
                limits,
                stop_ids,
                indexer=indexer,
                sampler=sampler,
                repetition_penalty=repetition_penalty,
                cache_dtype=jnp.float8_e4m3fn if args.fp8_cache else None,
            )
        with display.Display(texts, prompt_tokens, sum(limits), show_text=not args.json) as screen:
            new_ids = _run(batch, answers, stop_ids, limits, screen)

    if args.json:
        results = [
            {"prompt": text, "text": answer.text, "ids": ids}
            for text, answer, ids in zip(texts, answers, new_ids, strict=True)
        ]
        print(json.dumps({"results": results}), flush=True)
    print(_summary(batch, prompt_tokens, new_ids), file=sys.stderr)


def _check_options(args: argparse.Namespace) -> None:
    if not args.prompts and not args.prompt_files:
        args.usage_error("the following arguments are required: PROMPT, or --prompt-file")
    if args.top_k is not None and args.indexer is None:
        raise CommandError(
            "--top-k needs --indexer FILE, which `jaxops train-indexer` makes: it counts keys, and "
            "--sample-top-k is what limits sampling"
        )
    if args.system is not None:
        if args.raw:
            raise CommandError("--system goes into the chat template, which --raw skips; pass only one")
        prompts.check_text("--system", args.system)


def _run(
    batch: serving.Batch,
    answers: Sequence[Answer],
    stop_ids: Collection[int],
    limits: Sequence[int],
    screen: display.Display,
) -> list[list[int]]:
    """Passes each new token to its answer, and the answers to the screen. Returns the new tokens."""
    taken = [0] * len(answers)
    for progress in batch.run():
        for b, (answer, ids) in enumerate(zip(answers, progress.ids, strict=True)):
            for token in ids[taken[b] :]:
                if token not in stop_ids:
                    answer.add(token)
                if not progress.running[b]:
                    answer.finish()
            taken[b] = len(ids)
        done = sum(
            n if alive else most for n, most, alive in zip(taken, limits, progress.running, strict=True)
        )
        screen.update(progress.prompt_tokens, done, [answer.text for answer in answers], progress.running)
    return progress.ids


@contextlib.contextmanager
def _using(implementation: jaxops.Implementation | None) -> Iterator[None]:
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


def _load(
    args: argparse.Namespace, folder: files.Folder, config: Config, dtype: str
) -> tuple[Model, Indexer | None]:
    if args.indexer is None:
        return checkpoint.read_model(weight_files.fetch(folder), dtype), None
    check_model(config)
    stored = indexer_file.read(os.path.expanduser(args.indexer), config, args.model)
    model = checkpoint.read_model(weight_files.fetch(folder), dtype)
    stored.check_weights(model, args.model)
    return model, dataclasses.replace(stored.indexer, top_k=args.top_k or stored.indexer.top_k)


def _summary(batch: serving.Batch, prompt_tokens: int, ids: list[list[int]]) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return (
            f"{tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s" if tokens else "0 tokens"
        )

    decoded = sum(map(len, ids)) - len(ids)  # The prefill gives each sequence its first token.
    windows = f", with {batch.window_pages} pages for each window layer" if batch.window_pages else ""
    return "\n".join(
        [
            "",
            f"prefill: {rate(prompt_tokens, batch.prefill_seconds)}",
            f"decode: {rate(decoded, batch.decode_seconds)}",
            f"pages used: {batch.peak_pages} of {batch.pages} at the peak, {serving.PAGE_SIZE} tokens each",
            f"cache: {batch.cache.nbytes / 2**20:.1f} MiB of {batch.cache.keys.dtype}{windows}",
            *map(str, batch.choices),
        ]
    )
