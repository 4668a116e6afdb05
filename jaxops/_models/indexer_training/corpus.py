"""From text to the sequences that train an indexer, and the held-out ones that test it."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxops._models import display, text_files
from jaxops._models.decoder import Config
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files
from jaxops._models.hugging_face.text import Text

Tokens = NDArray[np.int32]

# These bound the time and the memory of a run, whatever the size of the text.
MOST_BYTES = 4 << 20
_TRAINING_TOKENS, _HELD_OUT_TOKENS = 32768, 8192
_FEWEST_TRAINING, _FEWEST_HELD_OUT = 8, 2
_SHARED_RUN = 32
_JUMPS = 3


class Corpus(NamedTuple):
    """Each is `[sequences, length]`."""

    training: Tokens
    positions: Tokens
    """Of the training tokens."""
    held_out: Tokens


def default_text() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise CommandError("this Python lacks pydoc_data, the default text; pass --text FILE") from None
    return "\n\n".join(topics.values())


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def read_text(path: str) -> str:
    """The text in the first `MOST_BYTES` of a file, a pipe or standard input (`-`), with plain line ends."""
    name = name_of(path)
    content = text_files.read_start(path, name, MOST_BYTES)
    text = text_files.decode(content, name, is_whole=len(content) < MOST_BYTES)
    files.refuse_lfs_pointer(name, content)
    if len(re.findall(r"[\x01-\x08\x0e-\x1a\x1c-\x1f\x7f]", text)) > len(text) / 100:
        raise CommandError(f"{name} is not text: it holds many control characters")
    if len(content) == MOST_BYTES:
        display.note(f"Using the first {MOST_BYTES >> 20} MiB of {name}")
    return text


def split(text: str, source: str, tokenizer: Text, config: Config, length: int) -> Corpus:
    """Holds out the end of the text, and trains on sequences spread evenly over the rest."""
    sequences = _sequences(_without_repeats(text), source, tokenizer, config, length)
    count = max(min(len(sequences) // 5, _HELD_OUT_TOKENS // length), _FEWEST_HELD_OUT)
    held_out = sequences[-count:]
    seen = {run for row in sequences[-count:] for run in _runs(row)}
    # A passage can recur inside different paragraphs, or in a text that has none.
    unseen = [row for row in sequences[:-count] if seen.isdisjoint(_runs(row))]
    if len(unseen) < _FEWEST_TRAINING:
        raise CommandError(
            f"{source} repeats itself too much: {len(unseen)} of its sequences share no passage with "
            f"its end, which is held out, and training needs {_FEWEST_TRAINING}"
        )
    count = min(len(unseen), max(_TRAINING_TOKENS // length, _FEWEST_TRAINING))
    training = np.stack([unseen[i * len(unseen) // count] for i in range(count)])
    return Corpus(training, _positions(count, length, config.max_positions), held_out)


def _without_repeats(text: str) -> str:
    paragraphs: dict[str, str] = {}
    for paragraph in re.split(r"\n\s*\n", text.strip()):
        paragraphs.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(paragraphs.values())


def _sequences(text: str, source: str, tokenizer: Text, config: Config, length: int) -> Tokens:
    body = np.fromiter(itertools.chain.from_iterable(tokenizer.encode_in_pieces(text)), np.int32)
    # If the tokenizer opens every text with a token, the model expects it at the start of each sequence.
    first = tokenizer.encode(text[:100])[:1]
    opening = first if first == tokenizer.encode("")[:1] else []
    if (largest := max([int(body.max(initial=0)), *opening])) >= config.vocabulary:
        raise CommandError(f"{source} has the token {largest}, but the model knows {config.vocabulary}")
    size = length - len(opening)
    if len(body) < (needed := (_FEWEST_TRAINING + _FEWEST_HELD_OUT) * size):
        raise CommandError(
            f"{source} is too short: it has {len(body)} tokens once repeated paragraphs are dropped, "
            f"and --length {length} needs {needed}"
        )
    rows = body[: len(body) // size * size].reshape(-1, size)
    return np.concatenate([np.tile(np.array(opening, np.int32), (len(rows), 1)), rows], 1)


def _runs(row: Tokens) -> Iterator[bytes]:
    return (
        run.tobytes() for run in np.lib.stride_tricks.sliding_window_view(row, min(_SHARED_RUN, len(row)))
    )


def _positions(count: int, length: int, most: int) -> Tokens:
    """Every other sequence jumps ahead a few times, which shows the indexer distances beyond `length`."""
    strides = np.ones((count, length), np.int32)
    random = np.random.default_rng(0)
    if (longest := (most - length) // _JUMPS) > 0:
        shortest = min(length / 4, longest)
        for row in strides[1::2]:
            jumps = shortest * (longest / shortest) ** random.random(_JUMPS)
            row[random.integers(1, length, _JUMPS)] += jumps.astype(np.int32)
    return np.cumsum(strides, 1, np.int32) - 1
