"""Shows text on standard output as it is generated, and progress on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

import rich.console
import rich.live
import rich.panel
import rich.progress
import rich.text

from jaxops._models.errors import printable

_errors = rich.console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    """A spinner on a terminal, and a line in a log."""
    if not _errors.is_terminal:
        note(f"{description}...")
        yield
        return
    with _errors.status(rich.text.Text(printable(description))):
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
    _errors.print(printable(line), emoji=False)


def warn(cause: str) -> None:
    note(f"jaxops: warning: {' '.join(cause.split())}")


class Display:
    """On a terminal every answer grows in a panel of its own. A pipe gets them in order, each as it comes.

    A terminal would obey the control characters in a prompt or an answer, so there they are shown as text.
    """

    def __init__(self, prompts: Sequence[str], prompt_tokens: int, new_tokens: int, show_text: bool) -> None:
        self._on_terminal = sys.stdout is not None and sys.stdout.isatty()
        self._titles = [self._shown(" ".join(prompt.split())) for prompt in prompts]
        self._in_panels = show_text and _errors.is_terminal and self._on_terminal
        self._streaming = show_text and not self._in_panels
        self._texts = [""] * len(prompts)
        self._current, self._printed = 0, 0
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
        elif self._printed:  # The run was cut short, and its error should have a line of its own.
            print(flush=True)

    def update(self, prompt_tokens: int, new_tokens: int, texts: list[str], running: Sequence[bool]) -> None:
        self._bars.update(self._prefill, completed=prompt_tokens)
        self._bars.update(self._decode, completed=new_tokens)
        self._texts = list(map(self._shown, texts))
        self._live.update(rich.console.Group(self._bars, *self._panels()))
        if self._streaming:
            self._stream(self._texts, running)

    def _shown(self, text: str) -> str:
        return printable(text) if self._on_terminal else text

    def _panels(self) -> Iterator[rich.panel.Panel]:
        """The end of each answer, in as many lines as let all of them share the screen."""
        height = max((_errors.height - 3) // len(self._titles) - 2, 1)
        for prompt, text in zip(self._titles, self._texts, strict=True) if self._in_panels else ():
            lines = rich.text.Text(text).wrap(_errors, _errors.width - 4)
            title = rich.text.Text(prompt, overflow="ellipsis")
            yield rich.panel.Panel(
                rich.text.Text("\n").join(lines[-height:]), title=title, title_align="left"
            )

    def _stream(self, texts: Sequence[str], running: Sequence[bool]) -> None:
        while self._current < len(texts):
            b = self._current
            heading = f"> {self._titles[b]}\n" if len(texts) > 1 else ""
            text = "\n" * (b > 0) + heading + texts[b] + ("" if running[b] else "\n")
            print(text[self._printed :], end="", flush=True)
            if running[b]:
                self._printed = len(text)
                return
            self._current = b + 1
            self._printed = 0
