"""data/suspects.jsonl: the training rows that the model found hardest to believe, likeliest to be wrong first.

A wrong row goes on having a high loss while the rows around it are learned. So the rows are ranked by their losses in
training, and the kept model passes once more over the top of that list.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_prep.drop import key_of
from data_prep.labels import answer_of, look_alikes
from data_prep.prepared import Part
from retort.config.schema import Config
from retort.example import Example
from retort.inference.labels import LabelTokens
from retort.inference.local import TokenGenerator
from retort.inference.models import LocalModel
from retort.io.console import progress
from retort.io.files import read_jsonl
from retort.runs.stored import StoredRun
from train.objectives import Objective, losses_by_row

LEAST_LOSS = 1.5  # of a suspect, which for a label is a probability of 22%
DEVIATIONS = 6  # median absolute deviations above the median row
CHECKED_SHARE_OF_ROWS, CHECKED_SHARE_OF_VISITS, FEWEST_CHECKED = 0.2, 0.1, 20
PERIOD_VISITS, LABELS_VISITS = 64, 12  # whose median is the typical loss of their time
ROWS_SEARCHED_TOGETHER = 64


@dataclass(frozen=True)
class Evidence:
    """Each row's losses as a weighted sum. A visit weighs as much as the model then believed a typical row.

    Some labels are learned later than others, so for labels that is a typical row with the same label.
    """

    sums: NDArray[np.float64]
    typical_sums: NDArray[np.float64]  # what a typical row would have got at the same visits
    weights: NDArray[np.float64]
    last_weights: NDArray[np.float64]

    @staticmethod
    def of(visits: NDArray[Any], train: Part) -> "Evidence":
        codes = {label: code for code, label in enumerate(train.labels)}
        groups = np.array([codes[answer_of(row)] for row in train.examples]) if codes else np.zeros(len(train), int)
        visits = visits[np.argsort(groups[visits["row"]], kind="stable")]
        losses, sizes = visits["loss"].astype(np.float64), np.bincount(groups[visits["row"]], minlength=len(codes))
        period = LABELS_VISITS if codes else PERIOD_VISITS
        by_group = [_typical_losses(own, period) for own in np.split(losses, sizes.cumsum()[:-1])]
        last, typical = np.exp([-own[-1] if len(own) else -np.inf for own in by_group]), np.concatenate(by_group)
        sums, typical_sums, totals = (
            np.bincount(visits["row"], np.exp(-typical) * each, len(train)).astype(np.float64)
            for each in (losses, typical, 1)
        )
        return Evidence(sums, typical_sums, totals, last[groups])

    @property
    def losses(self) -> NDArray[np.float64]:
        """NaN for a row that a short run never reached."""
        return self.sums / np.where(self.weights > 0, self.weights, np.nan)

    @property
    def threshold(self) -> float:
        middle = np.nanmedian(losses := self.losses)
        return max(LEAST_LOSS, float(middle + DEVIATIONS * np.nanmedian(abs(losses - middle))))

    def outliers(self) -> list[int]:
        """Returns the rows over the threshold, by how far they exceeded a typical row of their time.

        By loss alone, the rows that a short run saw only in its first updates would crowd out the others.
        """
        rows = np.flatnonzero(self.losses > self.threshold)
        excess = (self.sums - self.typical_sums)[rows] / self.weights[rows]
        return [int(at) for at in rows[np.argsort(-excess, kind="stable")]]

    def after_last_pass(self, rows: Sequence[int], losses: Sequence[float]) -> NDArray[np.float64]:
        last = self.last_weights[rows]
        return (self.sums[rows] + last * np.array(losses)) / (self.weights[rows] + last)


def _typical_losses(losses: NDArray[np.float64], period: int) -> NDArray[np.float64]:
    periods = np.array_split(losses, max(1, len(losses) // period))
    return np.repeat([np.median(each) if len(each) else 0.0 for each in periods], list(map(len, periods)))


def find_suspects(
    config: Config, model: LocalModel, train: Part, visits: NDArray[Any], objective: Objective, as_read: Part
) -> list[dict[str, Any]]:
    """`as_read` has the rows before any teacher answered. The model is loaded only if some row stands out."""
    if not len(visits):
        return []
    evidence = Evidence.of(visits, train)
    most = max(FEWEST_CHECKED, int(min(CHECKED_SHARE_OF_ROWS * len(train), CHECKED_SHARE_OF_VISITS * len(visits))))
    if not (checked := _without_unlearned_labels(evidence.outliers(), train)[:most]):
        return []
    top = train.only(checked)
    with model.load(top.examples, 0, config) as scorer:
        losses = evidence.after_last_pass(checked, _losses(scorer, top, objective))
        listed = _highest(losses, evidence.threshold)
        rows = [top.examples[at] for at in listed]
        suggestions = list(_suggestions(scorer, model, rows, train.labels))
    wanted = {row.source_id for row in rows} if config.teacher.is_set else set()
    sources = {row.id: row for row in as_read.examples if row.id in wanted} if wanted else {}
    return [
        {"id": row.id, "loss": round(float(losses[at]), 3), "prompt": row.request, "answer": answer_of(row)}
        | ({"rejected": answer_of(row.sides()[1])} if row.rejected else {})
        | suggestion
        | {"key": key_of(sources.get(row.source_id, row))}
        for at, row, suggestion in zip(listed, rows, suggestions, strict=True)
    ]


def stored_suspects(run: StoredRun) -> list[dict[str, Any]]:
    """Returns none where the user has edited the file out of shape, which must not break the run's report."""
    with suppress(OSError, ValueError, TypeError):
        rows = (row for row in read_jsonl(run.suspects) if {"id", "loss", "prompt", "answer"} <= set(row))
        return [row | {key: float(row[key]) for key in ("loss", "margin") if key in row} for row in rows]
    return []


def _highest(losses: NDArray[np.float64], threshold: float) -> list[int]:
    order = np.argsort(-losses, kind="stable")
    return [int(at) for at in order[losses[order] > threshold]]


def _without_unlearned_labels(listed: list[int], rows: Part) -> list[int]:
    """Where most of a label's rows stand out, the label is hard or rare. Leaving them out would lose it."""
    if not (labels := rows.labels):
        return listed
    answers = [answer_of(rows.examples[at]) for at in listed]
    misspelt = {rare for rare, _ in look_alikes(labels)}
    unlearned = {label for label, count in Counter(answers).items() if count > labels[label] / 2} - misspelt
    return [at for at, answer in zip(listed, answers, strict=True) if answer not in unlearned]


def _losses(scorer: TokenGenerator, part: Part, objective: Objective) -> list[float]:
    rows, logprobs = [row.with_rejected for row in part.encoded], {}
    sequences = [sequence for row in rows for sequence in row]
    with progress("suspects", len(sequences)) as advance:
        for at, token_losses in scorer.token_losses(sequences):
            logprobs[at] = -float(token_losses.sum())
            advance(1, "checking")
    return losses_by_row(objective, rows, logprobs)


def _suggestions(
    scorer: TokenGenerator, model: LocalModel, rows: Sequence[Example], labels: dict[str, int]
) -> Iterator[dict[str, Any]]:
    """A long run learns even a wrong label by heart, so the suggestion is the likeliest of the other labels."""
    if not labels:
        yield from ({} for _ in rows)
        return
    tokens = LabelTokens(model.encoder, labels)
    with progress("suspects", len(rows)) as advance:
        for start in range(0, len(rows), ROWS_SEARCHED_TOGETHER):
            some = rows[start : start + ROWS_SEARCHED_TOGETHER]
            prompts, own = list(map(model.encoder.prompt_ids, some)), list(map(answer_of, some))
            for label, margin in tokens.best_others(scorer.token_losses, prompts, own):
                yield {"suggested": label, "margin": round(margin, 3)}
            advance(len(some), "choosing labels")
