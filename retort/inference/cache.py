"""Answers kept between runs, so that none is paid for twice. docs/runs.md describes the format.

Each process appends to a file of its own, so runs can share the cache over a network file system with no locks.
"""

import json
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import uuid4

import platformdirs

from retort.engine.sampling import GREEDY, Sampling
from retort.example import Example
from retort.io.files import digest, unwritable
from retort.tokenization.replies import Prediction, ToolCall

FOLDER = "answers-v1"
FILE_SECONDS = 300


def request_key(example: Example, sampling: Sampling = GREEDY) -> str:
    prompt = [{key: value for key, value in message.items() if key != "weight"} for message in example.prompt]
    settings = [float(sampling.temperature), float(sampling.top_p), sampling.seed]
    return digest([prompt, example.tools, *settings, *["as written"] * example.is_sent_as_written])


class AnswerCache:
    """One model's answers. Each one's id is its request's key."""

    def __init__(self, cache_dir: str | None, model_identity: Any) -> None:
        root = Path(cache_dir).expanduser() if cache_dir else platformdirs.user_cache_path("retort")
        self.folder = root / FOLDER / digest(model_identity)

    def find(self, keys: Iterable[str], limit: int) -> dict[str, Prediction]:
        wanted, found = set(keys), {}
        for row in self._rows():
            if row["id"] in wanted and row["id"] not in found:
                asked_with, calls = row.pop("limit"), tuple(ToolCall(**call) for call in row.pop("tool_calls"))
                if (answer := Prediction(**row, tool_calls=calls)).serves(limit, asked_with) and not answer.is_empty:
                    found[answer.id] = answer
        return found

    def storing(self, predictions: Iterable[Prediction], limit: int) -> Iterator[Prediction]:
        """Each is on disk before the next is asked for. An empty reply is not kept, nor a failure that was free."""
        waiting = iter(predictions)
        while (yield from self._into_one_file(waiting, limit)):
            pass

    def _into_one_file(self, predictions: Iterator[Prediction], limit: int) -> Generator[Prediction, None, bool]:
        """Whether more may follow. A bucket keeps a file only once it is closed, so none stays open for long."""
        path, closing_time = self.folder / f"{uuid4().hex}.jsonl", time.monotonic() + FILE_SECONDS
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = path.open("a", encoding="utf-8", buffering=1)
        except OSError as error:
            raise unwritable("cache_dir", self.folder, error) from None
        try:
            for prediction in predictions:
                if not prediction.is_empty and (not prediction.error or prediction.tokens is not None):
                    file.write(json.dumps(asdict(prediction) | {"limit": limit}) + "\n")
                yield prediction
                if time.monotonic() > closing_time:
                    return True
            return False
        finally:
            is_empty = not file.tell()
            file.close()
            if is_empty:
                path.unlink()

    def _rows(self) -> Iterator[dict[str, Any]]:
        for path in sorted(self.folder.glob("*.jsonl")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):  # a kill cut the line short
                        yield json.loads(line)
