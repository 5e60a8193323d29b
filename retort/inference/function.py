"""Any Python function as a model: it takes a list of prompts, and returns an answer to each."""

import json
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from retort.config.schema import Config
from retort.errors import InputError, RunError, first_line
from retort.example import Example, Message
from retort.inference.local import Samplings
from retort.io.files import existing_file, file_digest
from retort.io.users_code import load_function, source_files
from retort.reasoning import split_reasoning
from retort.tokenization.replies import Prediction, calls_of

BATCH = 64


class Prompt(str):
    """The text of the user's last turn, with the whole conversation and its tools as attributes."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None

    @staticmethod
    def of(example: Example) -> "Prompt":
        prompt = Prompt(example.request)
        messages = [{key: value for key, value in each.items() if key != "weight"} for each in example.prompt]
        prompt.messages, prompt.tools = deepcopy((messages, example.tools))
        return prompt


@dataclass(frozen=True)
class FunctionModel:
    name: str
    function: str  # FILE.py:NAME
    revision: str | None = None  # the user changes it when the function's data does
    encoder: None = None
    run: None = None

    def identity(self) -> Any:
        return ["function", self.function.rpartition(":")[2], self.revision, *self._code]

    def check(self) -> None:
        _ = self._callable

    @contextmanager
    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> Iterator["FunctionModel"]:
        yield self

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        function = self._callable
        for batch in (examples[start : start + BATCH] for start in range(0, len(examples), BATCH)):
            started = time.perf_counter()
            answers = self._answers(function, list(map(Prompt.of, batch)))
            seconds = time.perf_counter() - started
            for example, answer in zip(batch, answers, strict=True):
                yield self._prediction(example.id, answer, seconds, len(batch))

    @cached_property
    def _code(self) -> list[str]:
        return list(map(file_digest, source_files(self._path).values()))

    @cached_property
    def _callable(self) -> Any:
        return load_function(f"The model {self.name}", self.function)

    @property
    def _path(self) -> Path:
        return existing_file("its file", self.function.rpartition(":")[0])

    def _answers(self, function: Callable[[list[Prompt]], Any], prompts: list[Prompt]) -> list[Any]:
        try:
            returned = function(prompts)
            is_list = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping)
            answers = list(returned) if is_list else []
        except (Exception, SystemExit) as error:  # the user's code can fail in any way
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((each for each in reversed(frames) if Path(each.filename) == self._path), None)
            place = f" on line {frame.lineno}" if frame else ""
            raise RunError(f"{self.function} failed{place}: {type(error).__name__}: {first_line(error)}") from error
        if len(answers) != len(prompts):
            found = f"{len(answers)} answers" if is_list else f"a {type(returned).__name__}"
            raise InputError(
                f"{self.function} returned {found} for {len(prompts)} prompts. It takes a list of prompts, "
                "and returns a list with an answer or None for each."
            )
        return answers

    def _prediction(self, id: str, answer: Any, seconds: float, among: int) -> Prediction:
        answer = answer.tolist() if hasattr(answer, "tolist") else answer  # NumPy's and torch's values
        if answer is None or answer != answer:  # pandas writes a missing value as NaN
            return Prediction.failed(id, "the function returned None")
        is_message = isinstance(answer, dict) and answer.get("role") == "assistant"
        said, calls = (answer.get("content") or "", calls_of(answer)) if is_message else (answer, ())
        try:
            text = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False, allow_nan=False)
            reasoning, text = split_reasoning(text.encode().decode())
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.function} returned an answer that is neither text nor JSON: {error}.") from error
        return Prediction(id, text, True, None, calls, reasoning, seconds, share_of_time=seconds / among)
