"""What a metric is. Built-in metrics and users' own are written with these same names."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from data_prep.readers.records import BadRow, as_text, cell, parse_json
from retort.config.schema import Config, Gate
from retort.example import Example, Message
from retort.tokenization.replies import Prediction, ToolCall

# What the model is asked for: its answer to the last turn, to every turn or to a counterfactual too; its loss;
# training text; or the log-probabilities of a pair's answers, which the base is asked for too.
Need = Literal["answer", "turns", "counterfactual", "loss", "memorized", "pair"]
NEED_NO_PROMPT: tuple[Need, ...] = ("loss", "memorized")  # so raw text will do
NEED_TOKENS: tuple[Need, ...] = (*NEED_NO_PROMPT, "pair")
Values = NDArray[np.float64]
Counts = Mapping[Any, float]  # one row's part in a metric of the whole set
Totals = Mapping[Any, Values]  # the rows' counts added up, once for each bootstrap draw


@dataclass(frozen=True)
class Outcome:
    """What a model did with one example. Only what some metric needs is filled in."""

    example: Example
    reference: str = ""  # the row's own answer, without reasoning and tool calls
    expected_calls: tuple[ToolCall, ...] = ()
    prediction: Prediction | None = None
    earlier_turns: tuple["Outcome", ...] = ()
    counterfactual: "Outcome | None" = None
    loss: float | None = None
    memorized: bool | None = None
    pair: tuple[Values, Values] | None = None  # each token's log-probability, in the chosen and the rejected answer
    bases_pair: tuple[Values, Values] | None = None

    @property
    def answer(self) -> str:
        return self.prediction.text if self.prediction else ""

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return self.prediction.tool_calls if self.prediction else ()

    @property
    def prompt(self) -> list[Message]:
        return self.example.prompt

    @property
    def meta(self) -> dict[str, Any]:
        return self.example.meta

    @property
    def references(self) -> list[str]:
        """The row's answer, and those in its `references` column."""
        own = [self.reference] if self.example.has_answer else []
        if not (references := own + listed(cell(self.meta, "references"))):
            raise Unfit("has no answer to compare with")
        return references


@dataclass(frozen=True)
class Score:
    value: float | None
    reasons: tuple[str, ...] = ()  # counted in gates.json, so they hold none of the answer's text
    counts: Counts | None = None  # for a metric of the whole set, where `value` only ranks the rows


@dataclass(frozen=True)
class Aggregate:
    """How a metric of the whole set is computed from its rows' counts."""

    value: Callable[[Totals], Values]
    extremes: Callable[[Counts, int], list[Counts]]  # unseen rows that would move it most; they widen its interval
    sides: Callable[[Totals], list[Values]] | None = None  # where it is a difference, its two terms


class Unfit(Exception):
    """The row lacks what the metric needs. The message follows the row's name."""


@dataclass(frozen=True)
class Metric:
    """`score` takes an Outcome, and also what `setup` returned if there is one. None leaves a row unscored.

    An answer that was cut off gets the lowest score where higher is better. Elsewhere it is scored as it stands.
    """

    score: Callable[..., Score | float | None]
    higher_is_better: bool = True
    bounds: tuple[float, float] = (0, 1)  # a score outside them is an error
    binary: bool = False  # every score is 0 or 1, which allows narrower intervals
    needs: Need = "answer"
    uses_reference: bool = False  # it reads the row's answer, so it can measure a teacher or a cascade
    pools_references: bool = False  # rows with the same prompt are one case, with all their answers as references
    aggregate: Aggregate | None = None
    either_way: bool = False  # a gate's min or max says which way is better
    surprise: float = 0  # for an unbounded score: its interval allows for an unseen row this far from the mean
    options: tuple[str, ...] = ()  # the gate keys that it takes
    setup: Callable[[Gate, Config], Any] | None = None
    check: Callable[[Sequence[Outcome], Any], None] | None = None  # of all its rows together, before any is answered
    stratum: Callable[[Outcome, Any], str] | None = None  # gaps are then taken within each


def metric(**traits: Any) -> Callable[[Callable[..., Any]], Metric]:
    """A decorator that takes Metric's fields."""
    return lambda score: Metric(score, **traits)


def listed(value: Any) -> list[str]:
    """A cell that holds one text, a list, or in a table a list as JSON."""
    if isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]"):
        with suppress(BadRow):
            value = parse_json(value)
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise Unfit(
                'has a cell in brackets that is not a list of texts in plain double quotes, such as ["a", "[1]"]'
            )
    texts = (as_text(item).strip() for item in (value if isinstance(value, list) else [value]))
    return [text for text in texts if text]
