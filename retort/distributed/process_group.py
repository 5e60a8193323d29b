"""The ranks of a run on several devices.

Rank 0 runs the whole pipeline as one process would, and alone writes and prints. The workers wait for its
commands: to train, or to answer prompts. Commands go over a CPU group that waits for weeks, so no stage times them out.
"""

import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from threading import Event
from typing import Any

import torch
from torch import Tensor, distributed

from retort.distributed import signals
from retort.errors import RetortError, RunError, Stopped, first_line

POOLING_SECONDS = 0.25


class RankLost(RunError):
    def __init__(self) -> None:
        super().__init__("Another rank has ended, so this run can't go on. What was saved is kept: run it again.")


class ProcessGroup:
    """Unless its name says who calls it, every rank must call a method, and all in the same order."""

    def __init__(self, control: distributed.ProcessGroup | None = None) -> None:
        self._control = control
        self.rank, self.size = (control.rank(), control.size()) if control else (0, 1)
        self.has_lost_rank = False  # one rank has left a command that the others may still be in
        self.is_in_a_command = False
        self._shared_error: BaseException | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextmanager
    def commanding(self, function: Callable[..., Any], *arguments: Any) -> Iterator[None]:
        """The workers call the function while rank 0 runs the block."""
        self.is_in_a_command = True
        try:
            with self._in_step():
                self.broadcast(lambda: (function, arguments))
                yield
        finally:
            self.is_in_a_command = False

    def serve_until_dismissed(self) -> None:
        while True:
            try:
                with self._in_step():
                    if not (command := self.receive()):
                        return
                    function, arguments = command
                    function(*arguments)
            except Exception:
                if self.has_lost_rank:  # else rank 0 has the same error, and reports it
                    raise

    def dismiss_workers(self) -> None:
        with suppress(RankLost):
            self.broadcast(lambda: None)

    def all_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Every rank's result. If any rank raises, all do."""
        if not self._control:
            return [function()]
        if self.has_lost_rank:
            raise RankLost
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

    def everywhere[T](self, function: Callable[[], T]) -> T:
        """This rank's own result, once every rank has one."""
        kept: list[T] = []
        self.all_gather(lambda: kept.append(function()))
        return kept[0]

    def broadcast[T](self, function: Callable[[], T]) -> T:
        """Only rank 0 calls the function."""
        message: list[Any] = [self.everywhere(lambda: function() if self.is_main else None)]
        if self._control:
            with self._in_step():
                distributed.broadcast_object_list(message, 0, self._control)
        return message[0]

    def receive(self) -> Any:
        """A worker's side of `from_leader`."""
        return self.broadcast(lambda: None)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums it over the ranks, in place."""
        if self._control:
            distributed.all_reduce(tensor)
        return tensor

    def was_signalled(self) -> bool:
        return any(self.all_gather(signals.received))

    def pooled[T](self, own: Iterable[T]) -> Iterator[T]:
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
                reports = self.all_gather(news)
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
            self.has_lost_rank = True
            if isinstance(error, distributed.DistError) or (type(error) is RuntimeError and "gloo" in str(error)):
                raise RankLost from error
            raise

    def _portable(self, error: Exception) -> RetortError:
        if isinstance(error, RetortError):
            return error.plain(f"Rank {self.rank}: {error}")
        if not self.is_main and not isinstance(error, torch.OutOfMemoryError):
            traceback.print_exception(error)
        return RunError(f"Rank {self.rank} broke ({type(error).__name__}: {first_line(error)}).")


SINGLE_PROCESS = ProcessGroup()
_current = [SINGLE_PROCESS]


def current() -> ProcessGroup:
    """Like the process group beneath it, this group belongs to the whole process."""
    return _current[-1]


@contextmanager
def belonging_to(group: ProcessGroup) -> Iterator[None]:
    _current.append(group)
    try:
        yield
    finally:
        _current.pop()
