"""Scoring outcomes, asking the judges where a metric needs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from eval import judges
from eval.gates import NamedGate, about
from eval.judges import Case, Labelled, Panel
from eval.metrics import Outcome, Score, Unfit
from eval.metrics.judged import Judging
from eval.metrics.privacy import expect_answers
from eval.results import UNFIT, Agreement
from retort.config.schema import Config
from retort.errors import InputError
from retort.example import Example
from retort.inference.models import Model
from retort.privacy.scrub import Scrubber


@dataclass(frozen=True)
class Task:
    named: NamedGate
    sides: Sequence[Sequence[Outcome]]  # the model's, then any other's
    judges: Sequence[Model] = ()
    labelled: Sequence[Labelled] = ()
    is_only_shown: bool = False


@dataclass(frozen=True)
class TaskScores:
    sides: list[list[Score]]
    objections: list[str] = field(default_factory=list)  # to the judges
    agreement: Agreement | None = None


def score_tasks(tasks: Sequence[Task], config: Config) -> list[TaskScores]:
    """Each judge is loaded once, for all the tasks."""
    cases = [_cases(task, task.named.judging) if task.named.judging else [] for task in tasks]
    questions: dict[str, tuple[Model, list[Example]]] = {}
    for task, sides in zip(tasks, cases, strict=True):
        if judging := task.named.judging:
            judged = [case for side in sides for case in side if isinstance(case, Case)] + [
                row.case for row in task.labelled
            ]
            asked = judges.controls(judging) * config.eval.judge_controls + [
                q for case in judged for q in case.questions
            ]
            for judge in task.judges:
                questions.setdefault(judge.name, (judge, []))[1].extend(asked)
    replies = {name: judges.ask(judge, asked, config) for name, (judge, asked) in questions.items()}
    return [
        _judged(task, task.named.judging, sides, replies, config) if task.named.judging else _scored(task)
        for task, sides in zip(tasks, cases, strict=True)
    ]


def _scored(task: Task) -> TaskScores:
    def score(outcome: Outcome, is_rival: bool) -> Score:
        try:
            return task.named.forced_score(outcome, is_rival) or task.named.score(outcome)
        except Unfit as problem:
            return _unfit(problem)
        except InputError as error:  # a user's metric may fail on an answer that no gate of theirs asked for
            if not task.is_only_shown:
                raise
            return Score(None, (f"the metric failed: {type(error.__cause__ or error).__name__}",))

    if isinstance(task.named.setting, Scrubber):
        expect_answers((outcome for side in task.sides for outcome in side), task.named.setting)
    with about(task.named.key):
        return TaskScores([[score(row, at > 0) for row in side] for at, side in enumerate(task.sides)])


def _judged(
    task: Task, judging: Judging, cases: list[list[Case | Score]], replies: Mapping[str, dict[str, str]], config: Config
) -> TaskScores:
    panel = Panel(task.named, judging, [replies[judge.name] for judge in task.judges])
    scores = [[panel.score(case) if isinstance(case, Case) else case for case in side] for side in cases]
    if judging.question.pairwise:
        scores = [[_won(score, side) for score in scores[0]] for side in (1, -1)]
    objections = list(panel.objections([case for case in cases[0] if isinstance(case, Case)]))
    for judge in task.judges if config.eval.judge_controls else ():
        if fault := judges.misread_control(judging, replies[judge.name]):
            objections.append(f"The judge {judge.name} {fault}, so its verdicts don't count.")
    return TaskScores(scores, objections, panel.agreement(task.labelled))


def _cases(task: Task, judging: Judging) -> list[list[Case | Score]]:
    """What the judges are asked of each row, or its score where they needn't be. A preference has one side."""

    def case(outcome: Outcome, is_rival: bool = False, other: Outcome | None = None) -> Case | Score:
        forced = task.named.forced_score(outcome, is_rival) or (other and task.named.forced_score(other, is_rival=True))
        if forced:
            return replace(forced, value=-1) if other and forced.value is not None else forced  # a loss, not a tie
        try:
            return Case.of(judging, outcome, other)
        except Unfit as problem:
            return _unfit(problem)

    if judging.question.pairwise:
        return [[case(ours, other=theirs) for ours, theirs in zip(*task.sides, strict=True)]]
    return [[case(row, at > 0) for row in side] for at, side in enumerate(task.sides)]


def _won(score: Score, side: int) -> Score:
    """A preference as two scores of 0 or 1, so that the paired difference is the net share of wins."""
    return score if score.value is None else Score(float(score.value == side), score.reasons if side == 1 else ())


def _unfit(problem: Unfit) -> Score:
    return Score(None, (f"{UNFIT}{problem}",))
