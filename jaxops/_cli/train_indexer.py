"""`jaxops train-indexer`: from text to an indexer's file, and a report on how well it picks keys."""

import argparse
import os
import sys
import time

from jaxops._cli import new_file
from jaxops._models import display
from jaxops._models.decoder import Config, Model
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import checkpoint, files, weight_files
from jaxops._models.hugging_face.text import Text
from jaxops._models.indexer import Indexer, Weights, check_model, untrained
from jaxops._models.indexer_training import corpus, evaluation, indexer_file, training


def main(args: argparse.Namespace) -> int:
    began, began_cpu = time.perf_counter(), time.process_time()
    if not evaluation.SINKS < args.top_k < args.length:
        raise CommandError(
            f"--top-k is {args.top_k}; expected more than the window's {evaluation.SINKS} sinks, "
            f"and less than --length {args.length}"
        )
    out = os.path.expanduser(args.out)
    new_file.check(out, 0)
    text = corpus.default_text() if args.text is None else corpus.read_text(os.path.expanduser(args.text))
    folder = files.fetch_description(args.model)
    config = checkpoint.read_config(folder)
    check_model(config)
    _check_sizes(args, config)
    source = "the default text" if args.text is None else corpus.name_of(args.text)
    sequences = corpus.split(text, source, Text(folder), config, args.length)
    model = checkpoint.read_model(weight_files.fetch(folder), checkpoint.default_dtype())

    def encode(indexer: Indexer) -> bytes:
        return indexer_file.encode(indexer, model, args.model, args.length)

    # Only now is the size known, for which the disk must have room.
    new_file.check(out, len(encode(Indexer([untrained(config, 0)] * config.layers, args.top_k))))
    with checkpoint.explaining_overflow(model):
        trained = _train(args, model, sequences)
    new_file.write(out, encode(trained))
    display.note(f"Saved {out}")

    # Read back, so that the report is about what was stored.
    indexer = indexer_file.read(out, config, args.model).indexer
    total = len(sequences.held_out) * config.layers
    with checkpoint.explaining_overflow(model), display.progress("Evaluating", total) as advance:
        report = evaluation.evaluate(model, indexer, sequences.held_out, advance)
    print(_format(args, len(sequences.held_out), report), flush=True)
    seconds, cpu = time.perf_counter() - began, time.process_time() - began_cpu
    print(f"\ntook {seconds:.0f} s, and {cpu:.0f} s of processor time", file=sys.stderr)
    return 0


def _check_sizes(args: argparse.Namespace, config: Config) -> None:
    if args.length > config.max_positions:
        raise CommandError(f"--length is {args.length}, but the model has {config.max_positions} positions")
    if config.window is not None and args.top_k >= config.window:
        raise CommandError(
            f"--top-k is {args.top_k}, but the model's sliding window has only {config.window} keys"
        )


def _train(args: argparse.Namespace, model: Model, sequences: corpus.Corpus) -> Indexer:
    count = len(sequences.training)
    layers: list[Weights] = []
    description = f"Training {model.config.layers} layers on {count} sequences of {args.length} tokens"
    with display.progress(description, model.config.layers * (count + args.steps)) as advance:
        for weights, losses in training.train(model, sequences, args.top_k, args.steps, advance):
            line = "layer {}: loss {:.3f}, after the dense warm-up {:.3f}, after the sparse stage {:.3f}"
            display.note(line.format(len(layers), *losses))
            layers.append(weights)
    return Indexer(layers, args.top_k)


def _format(args: argparse.Namespace, sequences: int, report: evaluation.Report) -> str:
    rows = [*enumerate(report.mass), ("all", report.mass.mean(0))]
    perplexities = zip(evaluation.ATTENTIONS, report.perplexity, strict=True)
    return "\n".join(
        [
            f"Attention mass kept by {args.top_k} keys of {args.length}, in {sequences} held-out sequences",
            "layer" + "".join(f"{name:>11}" for name in evaluation.CHOICES) + "  trained/best",
            *(
                f"{name:>5}" + "".join(f"{x:11.4f}" for x in mass) + f"{mass[0] / mass[-1]:14.2%}"
                for name, mass in rows
            ),
            "",
            "Perplexity: " + ", ".join(f"{name} {value:.3f}" for name, value in perplexities),
        ]
    )
