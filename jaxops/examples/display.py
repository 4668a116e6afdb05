"""Shows text on standard output as it is generated, and progress on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

import rich.console
import rich.live
import rich.panel
import rich.progress
import rich.text

_errors = rich.console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    """A spinner on a terminal, and a line in a log."""
    if not _errors.is_terminal:
        note(f"{description}...")
    with _errors.status(rich.text.Text(description)) if _errors.is_terminal else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a line in a log. It gives the function that counts one of `total` as done."""
    if not _errors.is_terminal:
        note(f"{description}...")
        yield lambda: None
        return
    with rich.progress.Progress(console=_errors, redirect_stdout=False, speed_estimate_period=120) as bars:
        task = bars.add_task(description, total=total)
        yield lambda: bars.advance(task)


def note(line: str) -> None:
    """Above the bar, if there is one."""
    _errors.print(line, emoji=False)


class Display:
    """On a terminal every answer grows in a panel of its own. A pipe gets them in order, each as it comes."""

    def __init__(self, prompts: Sequence[str], prompt_tokens: int, new_tokens: int, show_text: bool) -> None:
        self._prompts = prompts
        self._in_panels = show_text and _errors.is_terminal and sys.stdout.isatty()
        self._streaming = show_text and not self._in_panels
        self._texts = [""] * len(prompts)
        self._current, self._printed = 0, ""
        columns = (rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), "tokens")
        self._bars = rich.progress.Progress("{task.description}", *columns, console=_errors)
        self._prefill = self._bars.add_task("prefill", total=prompt_tokens)
        self._decode = self._bars.add_task("decode", total=new_tokens)
        self._live = rich.live.Live(
            console=_errors, transient=True, redirect_stdout=False, refresh_per_second=10
        )

    def __enter__(self) -> "Display":
        if _errors.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if self._in_panels:
            self._stream(self._texts, [False] * len(self._texts))

    def update(self, prompt_tokens: int, new_tokens: int, texts: list[str], running: Sequence[bool]) -> None:
        self._bars.update(self._prefill, completed=prompt_tokens)
        self._bars.update(self._decode, completed=new_tokens)
        self._texts = texts
        self._live.update(rich.console.Group(self._bars, *self._panels()))
        if self._streaming:
            self._stream(texts, running)

    def _panels(self) -> Iterator[rich.panel.Panel]:
        """The end of each answer, in as many lines as let all of them share the screen."""
        height = max((_errors.height - 3) // len(self._prompts) - 2, 1)
        for prompt, text in zip(self._prompts, self._texts, strict=True) if self._in_panels else ():
            lines = rich.text.Text(text).wrap(_errors, _errors.width - 4)
            title = rich.text.Text(" ".join(prompt.split()), overflow="ellipsis")
            yield rich.panel.Panel(
                rich.text.Text("\n").join(lines[-height:]), title=title, title_align="left"
            )

    def _stream(self, texts: Sequence[str], running: Sequence[bool]) -> None:
        while self._current < len(texts):
            b = self._current
            heading = f"> {' '.join(self._prompts[b].split())}\n" if len(texts) > 1 else ""
            # A character can span tokens, and decodes as U+FFFD until its last byte has come.
            text = "\n" * (b > 0) + heading + (texts[b].rstrip("\ufffd") if running[b] else texts[b] + "\n")
            print(text[len(self._printed) :], end="", flush=True)
            if running[b]:
                self._printed = max(text, self._printed, key=len)
                return
            self._current, self._printed = b + 1, ""
