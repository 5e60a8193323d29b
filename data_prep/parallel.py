"""Row-by-row work on every core, in order and in bounded memory."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any

from retort.distributed import signals

CHUNK = 500
ROWS_WORTH_WORKERS = 2000
MOST_WORKERS = 16
_work: Callable[[Any], Any]  # a worker's function, inherited by fork since tokenizers and scanners don't pickle


def parallel_map[In, Out](function: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
    items = iter(items)
    # The first rows are done here: most files end there, and most mistakes show there.
    yield from map(function, islice(items, ROWS_WORTH_WORKERS))
    chunks = iter(lambda: list(islice(items, CHUNK)), [])
    if not (first := next(chunks, None)):
        return
    workers = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2, MOST_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function, os.getpid())) as pool:
        running: deque[Future[list[Out]]] = deque()
        for chunk in chain([first], chunks):
            running.append(pool.submit(_run, chunk))
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for number in signals.STOPPING:  # a scheduler signals every process, and it is for the parent to act
        signal.signal(number, signal.SIG_IGN)
    signals.exit_with(parent)


def _run(chunk: list[Any]) -> list[Any]:
    return [_work(item) for item in chunk]
