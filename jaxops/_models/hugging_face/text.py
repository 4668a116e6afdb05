"""From prompts to tokens and from tokens back to text, with the model's tokenizer and chat template."""

import re
from collections.abc import Iterator, Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files, tokenizer_loader

# A tokenizer needs hundreds of bytes for each character, so a long text is taken in pieces. Where it can, a
# piece ends before a word's space, where a token ends too.
_PIECE_SIZE = 1 << 16
_PIECE = re.compile(rf".{{1,{_PIECE_SIZE}}}(?= \S|\Z)|.{{1,{_PIECE_SIZE}}}", re.DOTALL)
_TOKENS_FROM_A_CUT = 64  # Far more than a cut adds.


class Text:
    def __init__(self, folder: files.Folder) -> None:
        self._tokenizer = tokenizer_loader.load(folder)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """What `as_chat` gives has its special tokens already."""
        try:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:  # tokenizers raises nothing more specific.
            raise CommandError(f"the model's tokenizer cannot encode the text: {error}") from None

    def surely_exceeds(self, most: int, text: str) -> bool:
        """Whether `encode` would give well over `most` tokens. It stops counting once that is clear."""
        count = 0
        for ids in self.encode_in_pieces(text) if len(text) > _PIECE_SIZE else ():
            count += len(ids) - _TOKENS_FROM_A_CUT
            if count > most:
                return True
        return False

    def encode_in_pieces(self, text: str) -> Iterator[list[int]]:
        """With no special tokens added, and in little memory. The tokens at a cut may be unusual."""
        return (self.encode(piece[0], add_special_tokens=False) for piece in _PIECE.finditer(text))

    def answer_to(self, prompt_ids: Sequence[int]) -> "Answer":
        return Answer(self._tokenizer.backend_tokenizer, prompt_ids)

    def check_system(self, system: str) -> None:
        """Some chat templates pass over a system message without an error."""
        if self.as_chat("Hi", system) == self.as_chat("Hi", f"{system}?"):
            raise CommandError("the model's chat template leaves out --system; put that text in the prompt")

    def as_chat(self, prompt: str, system: str | None = None) -> str:
        """A user's turn that awaits its answer."""
        if not self._tokenizer.chat_template:
            raise CommandError("the model has no chat template; pass --raw to continue the prompt as it is")
        opening = [] if system is None else [{"role": "system", "content": system}]
        try:
            return self._tokenizer.apply_chat_template(
                [*opening, {"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # The template is a program, which transformers runs in Jinja's sandbox.
            advice = "pass --raw to skip it" if system is None else "try without --system"
            raise CommandError(f"the model's chat template failed ({error}); {advice}") from None


class Answer:
    """The text that follows a prompt. It only ever grows, and by whole characters until `finish`."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, prompt_ids: Sequence[int]) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._held: list[int] = []
        self._start_after(prompt_ids)

    def add(self, token: int) -> None:
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:
            # One stray byte makes a byte-fallback decoder replace its whole run of bytes, with the
            # characters that the stream has already given. The stream raises when its past changes.
            self.finish()
        else:
            if piece is not None:
                self.text += piece
                self._held = []

    def finish(self) -> None:
        """Adds the tokens that the stream holds back. Bytes that make no character become U+FFFD."""
        self.text += self._tokenizer.decode(self._held, skip_special_tokens=True)
        self._start_after(self._held)

    def _start_after(self, context: Sequence[int]) -> None:
        """A decoder drops the space that opens a text, so the stream must see that something came before."""
        if self._tokenizer.decode(list(context), skip_special_tokens=True).endswith("\ufffd"):
            # The stream would take that for an unfinished character, and give the context as new text.
            context = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._stream = DecodeStream(list(context), skip_special_tokens=True)
        self._held = []
