"""A finished run's model, asked as its gates asked it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from data_prep.readers.as_is import example_of
from data_prep.readers.records import BadRow, SetAside
from eval.cascade.record import Calibration
from eval.cascade.stored import calibration_of, stored_cascade
from eval.labels_only import held_to_labels
from eval.predict import token_limit
from retort.config.compose import compose_for_run
from retort.config.schema import Config, ModelSource
from retort.errors import InputError
from retort.example import Example, usual_system_prompt, usual_tools
from retort.inference.cascade import CascadePrediction
from retort.inference.local import Generator, answer_each
from retort.inference.models import Model
from retort.inference.resolve import device_for, resolve_model
from retort.io.console import say
from retort.io.files import digest, read_users_text
from retort.model.device import explaining_exhaustion
from retort.runs.stored import StoredRun
from retort.tokenization.rendering import TemplateMismatch
from retort.tokenization.replies import Prediction

ROWS_READ = 1000  # of the run's own, to see what its prompts share and how long its answers are
LOOK_AHEAD = 2048  # rows that are answered together, so that the batch stays full and prefixes are shared


@dataclass(frozen=True)
class Predictor:
    config: Config
    model: Model
    trained: Sequence[Example]  # the first of the run's training rows
    system: str  # for a prompt that has none
    tools: list[dict[str, Any]] | None
    limit: int  # on an answer's tokens
    calibration: Calibration | None = None  # where the model is a cascade
    generator: Generator | None = None

    @staticmethod
    def of(name: str, config: Config) -> "Predictor":
        """Loads no weights. `name` is a run's folder, or its model or export."""
        run = StoredRun.named(name)
        device = device_for(name, config)
        model: Model = resolve_model("run", ModelSource(model=name), config, device, base_name=config.model.name)
        model = held_to_labels(model, config, lambda: run.examples("train"))
        trained, file = list(islice(run.examples("train"), ROWS_READ)), config.data.system_file
        system = read_users_text("data.system_file", file).strip() if file else usual_system_prompt(trained)
        limit = config.eval.max_new_tokens or token_limit(
            model.encoder, [*trained, *islice(run.examples("test"), ROWS_READ)], tight=False, tuned=True
        )
        if calibration := calibration_of(name):
            model = stored_cascade(model, calibration, config, device)
        return Predictor(config, model, trained, system, usual_tools(trained), limit, calibration)

    @staticmethod
    @contextmanager
    def loaded(name: str, settings: Mapping[str, Any]) -> Iterator["Predictor"]:
        with Predictor.of(name, compose_for_run(name, (), settings)).load() as predictor:
            yield predictor

    @contextmanager
    def load(self, examples: Sequence[Example] = ()) -> Iterator["Predictor"]:
        """`examples` are like those that it will be asked, and by default are training rows."""
        with explaining_exhaustion(), self.model.load(examples or self.trained, self.limit, self.config) as generator:
            yield replace(self, generator=generator)

    @property
    def identity(self) -> str:
        """Changes with anything that changes an answer to the same Example."""
        return digest([self.model.identity(), self.limit])

    def example(self, place: str, fields: dict[str, Any]) -> Example | str:
        """Returns a row as the model is asked it, or why it can't be asked."""
        try:
            example = example_of(place, fields, self.config.data, self.system)
            example = replace(example, tools=example.tools or self.tools)
            if encoder := self.model.encoder:
                encoder.check_prompt(example)
        except (BadRow, SetAside, TemplateMismatch) as problem:
            return str(problem)
        return example

    def predict(
        self, examples: Sequence[Example | str], on_rows: Callable[[int], None] = lambda _: None
    ) -> list[Prediction]:
        """Returns the answers in the examples' order. In place of an example, a reason gives a failed prediction."""
        assert self.generator
        asked = [example for example in examples if isinstance(example, Example)]
        with explaining_exhaustion():
            answers = iter(answer_each(self.generator, asked, self.limit, lambda _, askers: on_rows(askers)))
        return [
            replace(next(answers), id=example.id) if isinstance(example, Example) else Prediction.failed("", example)
            for example in examples
        ]

    def predict_rows(self, prompts: Iterable[Any]) -> list[Prediction]:
        """Answers texts, lists of messages or rows. Each prediction's id is its prompt's index."""
        examples = [self._given(str(at), prompt) for at, prompt in enumerate(prompts)]
        if examples and all(isinstance(example, str) for example in examples):
            raise InputError(f"predict: none of the prompts can be asked. Of the first: {examples[0]}.")
        starts = range(0, len(examples), LOOK_AHEAD)
        answers = (answer for start in starts for answer in self.predict(examples[start : start + LOOK_AHEAD]))
        found = [replace(answer, id=str(at)) for at, answer in enumerate(answers)]
        self.warn_of_drift(answer.confidence for answer in found if isinstance(answer, CascadePrediction))
        return found

    def warn_of_drift(self, confidences: Iterable[float | None]) -> None:
        if self.calibration and (warning := self.calibration.drift(confidences)):
            say("drift", warning, "yellow")

    def _given(self, place: str, prompt: Any) -> Example | str:
        if isinstance(prompt, dict):
            return self.example(place, prompt)
        messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt or ""}]
        return self.example(place, {"messages": messages})
