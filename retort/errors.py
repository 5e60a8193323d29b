"""The ways a command can end."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    BROKE = 1
    BAD_INPUT = 2
    NOT_PASSED = 3
    STOPPED = 75


class RetortError(Exception):
    """An ending that one message explains: the place, the cause and the remedy, with no traceback."""

    exit_code: Exit

    def plain(self, message: str) -> "RetortError":
        """The same ending in other words, and of a kind that can be sent to another process."""
        return next(kind for kind in (InputError, RunError, Stopped) if isinstance(self, kind))(message)


class InputError(RetortError):
    """Bad config or input."""

    exit_code = Exit.BAD_INPUT


class ModelError(InputError):
    """A fault in one key of a model. A teacher or a judge has the same keys as the model in training, under its own."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(key, cause)
        self.key, self.cause = key, cause

    def __str__(self) -> str:
        return f"model.{self.key}: {self.cause}"


class RunError(RetortError):
    """The run broke; what was finished is kept."""

    exit_code = Exit.BROKE


class Stopped(RetortError):
    """A signal ended the run, and the same command goes on from there."""

    exit_code = Exit.STOPPED

    def __init__(self, message: str = "Stopped. Finished stages are kept: run the same command to go on.") -> None:
        super().__init__(message)


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "X is unknown"."""
    choices = list(known)
    close = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
