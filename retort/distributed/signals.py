"""SIGTERM, SIGUSR1 and Ctrl-C all ask a run to stop. Most stages stop at once; training first saves its step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@dataclass
class _State:
    received: bool = False
    deferring: bool = False


_state = _State()


def received() -> bool:
    return _state.received


@contextmanager
def interrupting() -> Iterator[None]:
    """Within the block, a signal raises KeyboardInterrupt."""
    previous = {number: signal.signal(number, _handle) for number in STOPPING}
    try:
        yield
    finally:
        _state.received = False
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def deferred() -> Iterator[None]:
    """Within the block, a signal is only noted, for `received` to tell."""
    before, _state.deferring = _state.deferring, True
    try:
        yield
    finally:
        _state.deferring = before


def _handle(number: int, _: Any) -> None:
    # Schedulers often send two signals, so only a second Ctrl-C cuts a save short.
    is_repeat, _state.received = _state.received, True
    if (is_repeat and number == signal.SIGINT) or not (is_repeat or _state.deferring):
        raise KeyboardInterrupt


def exit_with(parent: int) -> None:
    """For a child process: after a kill -9 of its parent, nothing else would end it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
