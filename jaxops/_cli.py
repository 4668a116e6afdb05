"""The `jaxops` command: its arguments, and how its errors reach the user."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import jaxops

_MODELS_EXTRA = ("huggingface_hub", "safetensors", "tokenizers", "jinja2", "optax", "rich")


class CommandError(Exception):
    """A cause that the user can act on. It is printed as one line, with no traceback."""


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _add_model(command: argparse.ArgumentParser) -> None:
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command.add_argument("--model", default=default, metavar="NAME_OR_FOLDER", help="(%(default)s)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxops", description="Operators for long-context LLMs in JAX.")
    parser.add_argument("--version", action="version", version=f"jaxops {jaxops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "generate text greedily with a Llama-family model, through the paged KV cache"
    generate = commands.add_parser("generate", help=summary, description=summary)
    generate.set_defaults(module="jaxops.examples.generate")
    add = generate.add_argument
    add("prompts", nargs="+", metavar="PROMPT", help="all prompts run as one batch")
    _add_model(generate)
    add("--raw", action="store_true", help="continue each prompt as it is, with no chat template")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="(float32 on a CPU, else bfloat16)")
    add("--max-new-tokens", type=_positive, default=128, metavar="N", help="for each prompt (%(default)s)")
    add("--json", action="store_true", help='print only {"results": [{"prompt", "text", "ids"}, ...]}')
    add("--indexer", metavar="FILE", help="attend only to the keys that this, from train-indexer, picks")
    add("--top-k", type=_positive, metavar="N", help="keys for each token (as the indexer was trained)")
    add(
        "--implementation",
        choices=["gpu", "tpu", "xla", "reference"],
        help="of every operator; on a CPU a kernel is interpreted (the automatic choice)",
    )

    summary = "teach an indexer to pick the keys that a frozen model attends to, for generate --indexer"
    train = commands.add_parser("train-indexer", help=summary, description=summary)
    train.set_defaults(module="jaxops.examples.train_indexer")
    add = train.add_argument
    add("--out", required=True, metavar="FILE", help="the safetensors file to write, which must not exist")
    _add_model(train)
    add(
        "--text",
        metavar="FILE",
        help="to train and test on, in UTF-8 or UTF-16 (Python's language reference)",
    )
    add("--top-k", type=_positive, default=64, metavar="N", help="keys for each token (%(default)s)")
    add("--length", type=_positive, default=512, metavar="N", help="tokens in a sequence (%(default)s)")
    add("--steps", type=_positive, default=256, metavar="N", help="for each layer (%(default)s)")

    summary = "check each operator on this device, then time it beside its baselines"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.set_defaults(module="jaxops.bench.run")
    add = bench.add_argument
    add("filters", nargs="*", metavar="FILTER", help="run only the cases whose names contain one of these")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--tune", action="store_true", help="try each block setting in place of the baselines")
    add("--json", metavar="FILE", help="also write the results to FILE, which must not exist")
    add("--timeout", type=_positive, default=300, metavar="SECONDS", help="for each case (%(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return importlib.import_module(args.module).main(args)
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] not in _MODELS_EXTRA:
            raise
        cause = (
            f"this needs the extra 'models' ({error.name} is missing): run pip install '.[models]' in a clone"
        )
    except (CommandError, jaxops.UnsupportedError) as error:
        cause = " ".join(str(error).split())
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    print(f"jaxops: error: {cause}", file=sys.stderr)
    return 1
