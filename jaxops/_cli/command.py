"""The `jaxops` command: its arguments, and how its errors reach the user."""

import argparse
import contextlib
import importlib
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax

import jaxops
from jaxops._cli import startup
from jaxops._models.errors import CommandError, printable

_MODELS_EXTRA = ("huggingface_hub", "safetensors", "tokenizers", "transformers", "jinja2", "optax", "rich")
_MOST_SECONDS = (2**31 - 1) // 1000  # The operating system counts a wait in milliseconds, in an int32.
_MOST_STEPS = 10_000_000  # At a hundred steps a second, this is more than a day for each layer.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _number(
    kind: type[int | float], expected: str, accepts: Callable[[float], bool]
) -> Callable[[str], float]:
    """The type of an option that takes such a number. A whole one is only digits."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if (kind is float or text.isdecimal()) and abs(value := kind(text)) < math.inf and accepts(value):
                return value
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} {expected}, got {text!r}")

    return parse


_positive = _number(int, "above 0", lambda value: value > 0)


def _up_to(most: int, option: str) -> Callable[[str], float]:
    """A number that is too large is well formed, so it gets one line and not the usage."""

    def parse(text: str) -> float:
        if (value := _positive(text)) > most:
            raise CommandError(f"{option} is {value}; expected at most {most}")
        return value

    return parse


def _add_model(command: argparse.ArgumentParser) -> None:
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command.add_argument("--model", default=default, metavar="NAME_OR_FOLDER", help="(%(default)s)")


def _add_cases(command: argparse.ArgumentParser) -> None:
    add, seconds = command.add_argument, _up_to(_MOST_SECONDS, "--timeout")
    add("filters", nargs="*", metavar="FILTER", help="run only the cases whose names contain one of these")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--json", metavar="FILE", help="also write the results to FILE, which must not exist")
    add("--timeout", type=seconds, default=300, metavar="SECONDS", help="for each case (%(default)s)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("jaxops", description="Operators for long-context LLMs in JAX.")
    parser.add_argument("--version", action="version", version=f"jaxops {jaxops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "generate text with a Llama, Qwen, Gemma 3 or DeepSeek model, through the paged KV cache"
    generate = commands.add_parser("generate", help=summary, description=summary)
    generate.set_defaults(module="jaxops._cli.generate", usage_error=generate.error)
    add = generate.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="all prompts run as one batch; - is standard input")
    add(
        "--prompt-file",
        action="append",
        default=[],
        dest="prompt_files",
        metavar="FILE",
        help="one more prompt, in UTF-8 or UTF-16; it may be repeated",
    )
    _add_model(generate)
    add("--system", metavar="TEXT", help="the system message that comes before each prompt")
    add("--raw", action="store_true", help="continue each prompt as it is, with no chat template")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="(float32 on a CPU, else bfloat16)")
    add("--max-new-tokens", type=_positive, metavar="N", help="for each prompt (the model's, or 128)")
    temperature = _number(float, "from 0", lambda value: value >= 0)
    add("--temperature", type=temperature, metavar="T", help="sample at this one; 0 is greedy (the model's)")
    share = _number(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
    add(
        "--top-p",
        type=share,
        metavar="P",
        help="sample from the likeliest tokens that add up to P (the model's, or 1)",
    )
    add(
        "--sample-top-k",
        type=_number(int, "from 0", lambda value: value >= 0),
        metavar="N",
        help="sample from the N likeliest tokens; 0 is all (the model's, or 50)",
    )
    add(
        "--repetition-penalty",
        type=_number(float, "above 0", lambda value: value > 0),
        metavar="R",
        help="above 1, makes the tokens that came before less likely (the model's, or 1)",
    )
    add(
        "--ignore-unsupported-settings",
        action="store_true",
        help="go on without the model's generation settings that are not implemented, such as num_beams",
    )
    seed = _number(int, "from 0 to 2^64 - 1", lambda value: value < 2**64)
    add("--seed", type=seed, metavar="N", help="makes sampling repeatable (a new one each run)")
    add("--fp8-cache", action="store_true", help="store the keys and values in 8 bits, scaled by token")
    add("--json", action="store_true", help='print only {"results": [{"prompt", "text", "ids"}, ...]}')
    add("--indexer", metavar="FILE", help="attend only to the keys that this, from train-indexer, picks")
    add("--top-k", type=_positive, metavar="N", help="keys for each token (as the indexer was trained)")
    add(
        "--implementation",
        choices=["gpu", "tpu", "cpu", "xla", "reference"],
        help="of every operator; a CPU interprets gpu and tpu (the automatic choice)",
    )

    summary = "teach an indexer to pick the keys that a frozen model attends to, for generate --indexer"
    train = commands.add_parser("train-indexer", help=summary, description=summary)
    train.set_defaults(module="jaxops._cli.train_indexer")
    add = train.add_argument
    add("--out", required=True, metavar="FILE", help="the safetensors file to write, which must not exist")
    _add_model(train)
    add(
        "--text",
        metavar="FILE",
        help="to train and test on, in UTF-8 or UTF-16; - is standard input (Python's language reference)",
    )
    add("--top-k", type=_positive, default=64, metavar="N", help="keys for each token (%(default)s)")
    add("--length", type=_positive, default=512, metavar="N", help="tokens in a sequence (%(default)s)")
    steps = _up_to(_MOST_STEPS, "--steps")
    add("--steps", type=steps, default=256, metavar="N", help="for each layer (%(default)s)")

    summary = "hold every kernel of this device to the reference; run it first on a new chip"
    check = commands.add_parser("check", help=summary, description=summary)
    check.set_defaults(module="jaxops._cli.check.run")
    _add_cases(check)

    summary = "check each operator on this device, then time it beside its baselines"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.set_defaults(module="jaxops._cli.bench.run")
    _add_cases(bench)
    bench.add_argument("--tune", action="store_true", help="try each block setting in place of the baselines")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = argparse.Namespace()
    try:
        args = _parser().parse_args(argv)
        startup.collect_garbage_rarely()
        if "model" in args:
            startup.hide_pytorch()
        status = importlib.import_module(args.module).main(args)
        print(end="", flush=True)  # A write that fails at exit could no longer be reported.
        return status
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] not in _MODELS_EXTRA:
            raise
        cause = (
            f"this needs the extra 'models' ({error.name} is missing): run pip install '.[models]' in a clone"
        )
    except (CommandError, jaxops.UnsupportedError) as error:
        cause = str(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _discard_output()
        return 141
    except OSError as error:
        cause = _system_cause(error)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search(
            "RESOURCE_EXHAUSTED|Out of memory", str(error)
        ):
            raise
        cause = f"there is not enough memory for this model and these lengths ({str(error)[:200]})"
        if "max_new_tokens" in args:
            cause += "; the cache has room for the longest answers, which --max-new-tokens can limit"
    print(f"jaxops: error: {printable(' '.join(cause.split()))}", file=sys.stderr)
    return 1


def _system_cause(error: OSError) -> str:
    """The words for a failure, such as a full disk, that any read or write can meet."""
    reason = error.strerror or str(error)
    try:
        print(end="", flush=True)
    except OSError:
        _discard_output()
        return f"cannot write to standard output: {reason}"
    return f"{error.filename}: {reason}" if error.filename else reason


def _discard_output() -> None:
    """Otherwise Python would try the failed write again at exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
