"""The ranks of a run on several devices.

The leader, rank 0, runs the whole pipeline as one process would, and alone writes and prints. The helpers wait for its
orders: to train, or to answer prompts. Orders go over a CPU group that waits for weeks, so no stage times them out.
"""

import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from threading import Event
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from retort.distributed import signals
from retort.errors import RetortError, RunError, Stopped, first_line

T = TypeVar("T")
POOLING_SECONDS = 0.25


class Scattered(RunError):
    def __init__(self) -> None:
        super().__init__("Another rank has ended, so this run can't go on. What was saved is kept: run it again.")


class Team:
    """Unless its name says who calls it, every rank must call a method, and all in the same order."""

    def __init__(self, control: distributed.ProcessGroup | None = None) -> None:
        self._control = control
        self.rank, self.size = (control.rank(), control.size()) if control else (0, 1)
        self.is_scattered = False  # one rank has left an order that the others may still be in
        self.is_in_an_order = False
        self._shared_error: BaseException | None = None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @contextmanager
    def leading(self, function: Callable[..., Any], *arguments: Any) -> Iterator[None]:
        """The helpers call the function while the leader runs the block."""
        self.is_in_an_order = True
        try:
            with self._in_step():
                self.from_leader(lambda: (function, arguments))
                yield
        finally:
            self.is_in_an_order = False

    def help_until_dismissed(self) -> None:
        while True:
            try:
                with self._in_step():
                    if not (order := self.hear()):
                        return
                    function, arguments = order
                    function(*arguments)
            except Exception:
                if self.is_scattered:  # else the leader has the same error, and reports it
                    raise

    def dismiss_helpers(self) -> None:
        with suppress(Scattered):
            self.from_leader(lambda: None)

    def each(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result. If any rank raises, all do."""
        if not self._control:
            return [function()]
        if self.is_scattered:
            raise Scattered
        result, failure = None, None
        try:
            result = function()
        except Exception as error:
            failure = error
        replies: list[Any] = [None] * self.size
        with self._in_step():
            distributed.all_gather_object(replies, (result, failure and self._portable(failure)), self._control)
        if failure := failure or next((error for _, error in replies if error), None):
            self._shared_error = failure
            raise failure
        return [result for result, _ in replies]

    def everywhere(self, function: Callable[[], T]) -> T:
        """This rank's own result, once every rank has one."""
        kept: list[T] = []
        self.each(lambda: kept.append(function()))
        return kept[0]

    def from_leader(self, function: Callable[[], T]) -> T:
        """Only the leader calls the function."""
        message: list[Any] = [self.everywhere(lambda: function() if self.is_leader else None)]
        if self._control:
            with self._in_step():
                distributed.broadcast_object_list(message, 0, self._control)
        return message[0]

    def hear(self) -> Any:
        """A helper's side of `from_leader`."""
        return self.from_leader(lambda: None)

    def total(self, tensor: Tensor) -> Tensor:
        """Sums it over the ranks, in place."""
        if self._control:
            distributed.all_reduce(tensor)
        return tensor

    def was_signalled(self) -> bool:
        return any(self.each(signals.received))

    def pooled(self, own: Iterable[T]) -> Iterator[T]:
        """All that the ranks yield, as it comes. Each works in a thread, so that none waits for another."""
        found: deque[T] = deque()
        over = Event()

        def news() -> tuple[bool, list[T]]:
            if is_done := bool(wait([work], POOLING_SECONDS).done):
                work.result()
            return is_done, [found.popleft() for _ in range(len(found))]

        with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
            stack.callback(over.set)
            work = pool.submit(found.extend, takewhile(lambda _: not over.is_set(), own))
            while True:
                reports = self.each(news)
                yield from (item for _, items in reports for item in items)
                if all(is_done for is_done, _ in reports):
                    return
                if self.was_signalled():
                    self._shared_error = Stopped()
                    raise self._shared_error

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self._control or error is self._shared_error:
                raise
            self.is_scattered = True
            if isinstance(error, distributed.DistError) or (type(error) is RuntimeError and "gloo" in str(error)):
                raise Scattered from error
            raise

    def _portable(self, error: Exception) -> RetortError:
        if isinstance(error, RetortError):
            return error.plain(f"Rank {self.rank}: {error}")
        if not self.is_leader and not isinstance(error, torch.OutOfMemoryError):
            traceback.print_exception(error)
        return RunError(f"Rank {self.rank} broke ({type(error).__name__}: {first_line(error)}).")


SOLO = Team()
_current = [SOLO]


def current() -> Team:
    """Like the process group beneath it, a team belongs to the whole process."""
    return _current[-1]


@contextmanager
def belonging_to(team: Team) -> Iterator[None]:
    _current.append(team)
    try:
        yield
    finally:
        _current.pop()
