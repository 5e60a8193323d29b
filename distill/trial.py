"""Trying the teacher on a few rows with true answers, before the rest are paid for."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from data_prep.prepared import Prepared
from eval.baselines import COMMONEST, Baseline
from eval.gates import NamedGate, name_gate
from eval.predict import blank_outcome
from eval.results import number
from eval.rows import Rows
from eval.score import Task, score_tasks
from eval.verdicts import GateScores, ModelScores, decide
from retort.config.schema import Config
from retort.errors import InputError
from retort.example import Example
from retort.io.console import say
from retort.io.files import digest
from retort.tokenization.replies import Prediction

FEWEST_ROWS = 10
ROWS_TO_STOP_ON = 30
WORTHWHILE = 0.25  # of the way from the commonest answer's score to a perfect one


def trial_rows(data: Prepared, count: int) -> list[Example]:
    """Takes validation rows first. Test rows only judge, so they never decide whether a run goes on."""
    rows: list[Example] = []
    for part in (data.validation, data.train):
        labelled = islice((row for row in part.examples if row.has_answer), 100 * count)
        rows += sorted(labelled, key=lambda row: digest(row.prompt))[: count - len(rows)]
    return rows if len(rows) >= FEWEST_ROWS else []


def judge_trial(
    rows: Sequence[Example], answers: Sequence[Prediction], quality: NamedGate, config: Config
) -> dict[str, Any] | None:
    """Prints and returns the teacher's score. Raises InputError if it is clearly not worth learning from."""
    ours = [replace(blank_outcome(row, None), prediction=answer) for row, answer in zip(rows, answers, strict=True)]
    (scored,) = score_tasks([Task(quality, [ours, Baseline(COMMONEST).outcomes(ours)], is_only_shown=True)], config)
    sides = [ModelScores(side, [False] * len(rows)) for side in scored.sides]
    groups, best = Rows("trial", rows).groups, quality.metric.bounds[1]
    alone = replace(quality, gate=replace(quality.gate, vs=None, min=quality.metric.bounds[0]))
    score = decide(alone, GateScores("trial", groups, sides[0], None))
    versus = name_gate(quality.key, quality.name, replace(quality.gate, vs=COMMONEST), config)
    lead = decide(versus, GateScores("trial", groups, sides[0], sides[1]))
    if score.value is None or lead.other is None:
        return None
    found = (
        f"{quality.gate.metric} {score.value_text} ({score.interval_text}) on {score.n:,} rows with true answers, "
        f"where the commonest answer scores {number(lead.other)}"
    )
    say("teacher", f"It scores {found}")
    is_ahead = lead.low is None or lead.low > 0
    may_be_useful = score.high is None or score.high >= lead.other + WORTHWHILE * (best - lead.other)
    if score.n >= ROWS_TO_STOP_ON and not is_ahead and not may_be_useful:
        raise InputError(
            f"The teacher is no better than always giving the commonest answer: it scores {found}. Choose another, "
            "or tell it more with teacher.system_file, teacher.show_labels=true or teacher.examples=5. "
            "To go on all the same, set teacher.trial_rows=0."
        )
    figures = {key: getattr(score, key) for key in ("metric", "n", "value", "low", "high")}
    return figures | {"commonest": lead.other}
