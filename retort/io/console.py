"""What a person sees. Text goes through here as text: rich's markup and terminal escapes in it stay inert."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

PLAIN_LINE_SECONDS = 5, 60  # between the lines in a log, at first and at most
console = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)
errors = Console(markup=False, highlight=False, emoji=False, force_jupyter=False, stderr=True)


def is_interactive() -> bool:
    """A notebook takes colours, but can't redraw a line."""
    return console.is_terminal and "ipykernel" not in sys.modules


if not is_interactive():
    console.width = max(console.width, 120)  # a log has no edge to wrap a table at

# Called with the amount just done and a note such as the speed.
Advance = Callable[[int, str], None]


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def counted(counts: Mapping[str, int], most: int | None = None) -> str:
    """The first and the last of them, where there are too many to show."""
    entries = [f"{count:,} {name or '(empty)'}" for name, count in counts.items()]
    if most and len(entries) > most:
        entries = [*entries[: most // 2], "…", *entries[-most // 2 :]]
    return ", ".join(entries)


def say(label: str, text: str, style: str = "") -> None:
    console.print(Text.assemble((f"{label:<9}", "bold cyan"), (printable(text), style)), soft_wrap=True)


def complain(text: str) -> None:
    errors.print(Text(printable(text), "red"), soft_wrap=True)


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """A bar on a terminal; in a log, a plain line now and then."""
    if not is_interactive():
        yield _PlainProgress(label, total, done).advance
        return
    columns = (
        TextColumn(f"{label:<8}", style="bold cyan", markup=False),
        BarColumn(bar_width=24),
        *((MofNCompleteColumn(), TimeRemainingColumn(compact=True), "left ") if total else ("{task.completed:,}",)),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=300) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda amount, note: bar.update(task, advance=amount, description=note)


class _PlainProgress:
    def __init__(self, label: str, total: int | None, done: int) -> None:
        self.label, self.total, self.done, self.done_at_start = label, total, done, done
        self.started = self.shown = time.monotonic()
        self.is_first = True

    def advance(self, amount: int, note: str) -> None:
        self.done += amount
        now = time.monotonic()
        if self.is_first:  # it has waited for loading and warming up, which says nothing of the pace
            self.is_first, self.started, self.shown, self.done_at_start = False, now, now, self.done
        first, most = PLAIN_LINE_SECONDS
        if now - self.shown < min(max(first, (now - self.started) / 10), most):
            return
        self.shown = now
        if self.total is None:
            say(self.label, f"{self.done:,} {note}")
        else:
            left = (now - self.started) / (self.done - self.done_at_start) * (self.total - self.done)
            say(self.label, f"{self.done}/{self.total}  {timedelta(seconds=round(left))} left  {note}".rstrip())
