"""Answers kept between runs, so that none is paid for twice. docs/runs.md describes the format.

Each process appends to a file of its own, so runs can share the cache over a network file system with no locks.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from uuid import uuid4

import platformdirs

from retort.config import Config
from retort.errors import InputError
from retort.example import Example
from retort.files import digest
from retort.models import Model
from retort.replies import Prediction, ToolCall

FOLDER = "answers-v1"


class AnswerCache:
    """One model's answers."""

    def __init__(self, model: Model, config: Config) -> None:
        self.model, self.config = model, config
        root = Path(config.cache_dir).expanduser() if config.cache_dir else platformdirs.user_cache_path("retort")
        self.folder = root / FOLDER / digest(model.identity())

    def answers(self, examples: Sequence[Example], max_new_tokens: int) -> Iterator[Prediction]:
        """The model is loaded only if some answer is missing, and a prompt that recurs is asked once."""
        askers: dict[str, list[Example]] = {}
        for example in examples:
            askers.setdefault(digest([example.prompt, example.tools, max_new_tokens]), []).append(example)
        for key, prediction in self._stored():
            yield from (replace(prediction, id=example.id) for example in askers.pop(key, ()))
        if not askers:
            return
        missing = [replace(same[0], id=key) for key, same in askers.items()]
        with ExitStack() as stack:
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                file = stack.enter_context((self.folder / f"{uuid4().hex}.jsonl").open("a", buffering=1))
            except OSError as error:
                raise InputError(f"cache_dir: {self.folder} can't be written: {error.strerror}.") from error
            generator = stack.enter_context(self.model.load(missing, max_new_tokens, self.config))
            for prediction in generator.generate(missing, max_new_tokens):
                if not prediction.error:
                    file.write(json.dumps(asdict(prediction)) + "\n")
                yield from (replace(prediction, id=example.id) for example in askers[prediction.id])

    def _stored(self) -> Iterator[tuple[str, Prediction]]:
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):  # a kill cut the line short
                        row = json.loads(line)
                        calls = tuple(ToolCall(**call) for call in row.pop("tool_calls"))
                        yield row["id"], Prediction(**row, tool_calls=calls)
