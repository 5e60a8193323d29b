"""eval.labels_only: holding a model's answers to the labels of its rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from data_prep.labels import label_counts, teaches_only_its_answer
from retort.config.schema import Config
from retort.errors import InputError
from retort.example import Example
from retort.inference.models import GgufModel, LocalModel, Model


def held_to_labels[M: Model](model: M, config: Config, rows: Callable[[], Iterable[Example]]) -> M:
    """Returns the model as it is, unless the config asks for labels only."""
    return _held(model, list(rows())) if config.eval.labels_only else model


def as_its_run_has_it[M: Model](model: M) -> M:
    """A rival answers as its own run's gates had it answer."""
    is_held = model.run and model.run.settings()["eval"].get("labels_only")
    return _held(model, list(model.run.examples("train"))) if model.run and is_held else model


def _held[M: Model](model: M, rows: Sequence[Example]) -> M:
    if not isinstance(model, LocalModel | GgufModel):
        raise InputError(
            "eval.labels_only needs a model that runs on this machine. "
            "For a server, put the text of a run's labels.gbnf into eval.request.grammar."
        )
    if not all(map(teaches_only_its_answer, rows)) or not (labels := label_counts(rows)):
        raise InputError("eval.labels_only needs rows with one short answer each, from a fixed set, and no reasoning.")
    return replace(model, labels=sorted(labels))
