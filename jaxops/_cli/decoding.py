"""How `jaxops generate` picks tokens and when it stops: as the options say, or else as the model does."""

import argparse
import secrets
from typing import NamedTuple

from jaxops._models import display
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face.generation_config import GenerationSettings
from jaxops._models.sampling import Sampler

_NEW_TOKENS = 128


class Decoding(NamedTuple):
    stop_ids: frozenset[int]
    repetition_penalty: float
    sampler: Sampler | None
    """None if decoding is greedy."""


def choose(args: argparse.Namespace, settings: GenerationSettings) -> Decoding:
    temperature = args.temperature
    if temperature is None:
        is_asked_for = args.top_p is not None or args.sample_top_k is not None
        temperature = settings.temperature if is_asked_for or settings.samples else 0
    if unsupported := ", ".join(settings.unsupported(is_sampling=temperature > 0)):
        if not args.ignore_unsupported_settings:
            raise CommandError(
                f"{settings.file} has {unsupported}, which would change the answer and is not implemented; "
                "pass --ignore-unsupported-settings to go on without it"
            )
        display.warn(f"ignoring {unsupported} in {settings.file}")
    penalty = args.repetition_penalty or settings.repetition_penalty
    return Decoding(settings.stop_ids, penalty, _sampler(args, settings, temperature))


def _sampler(args: argparse.Namespace, settings: GenerationSettings, temperature: float) -> Sampler | None:
    if temperature == 0:
        if (args.seed, args.top_p, args.sample_top_k) != (None, None, None):
            display.warn(
                "decoding is greedy, so --seed, --top-p and --sample-top-k do nothing; "
                "pass a --temperature above 0"
            )
        return None
    top_p = args.top_p or settings.top_p
    top_k = settings.top_k if args.sample_top_k is None else args.sample_top_k
    seed = secrets.randbits(32) if args.seed is None else args.seed
    if args.seed is None:
        display.note(
            f"Sampling with --temperature {temperature} --top-p {top_p} --sample-top-k {top_k} --seed {seed}"
        )
    return Sampler.create(seed, temperature, top_p, top_k)


def most_new_tokens(
    args: argparse.Namespace, settings: GenerationSettings, number: int, length: int, positions: int
) -> int:
    """For prompt `number`, which has `length` tokens. A model's own limit ends with its `positions`."""
    room = positions - length
    most = args.max_new_tokens
    if most is None:
        stated = settings.most_new_tokens(length)
        most = _NEW_TOKENS if stated is None else min(stated, max(room, 1))
    if most < 1:
        raise CommandError(
            f"prompt {number} has {length} tokens, which fill the max_length in {settings.file}; "
            "pass --max-new-tokens"
        )
    if most > room:
        fix = f"shorten it or pass --max-new-tokens {room}" if room > 0 else "shorten it"
        raise CommandError(
            f"prompt {number} is too long: its {length} tokens and {most} new ones "
            f"exceed the model's {positions} positions; {fix}"
        )
    return most
