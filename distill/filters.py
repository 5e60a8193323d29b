"""Choosing among the teacher's answers: by filters, which are any metrics, then by rank or by vote."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import mode, multimode

from data_prep.labels import is_json
from distill.vetting import Completion
from eval.gates import NamedGate, about, name_gate
from eval.metrics import Outcome
from eval.plan import Planner, refuse_unfit_rows
from eval.predict import blank_outcome, measure
from eval.rows import Rows
from eval.score import Task, score_tasks
from retort.config.schema import Config, TeacherConfig
from retort.errors import InputError, RunError
from retort.example import Example
from retort.inference.models import LocalModel
from retort.tokenization.final_answer import concludes, final_answer, normalized
from retort.tokenization.replies import with_calls


class Filters:
    def __init__(self, config: Config, student: LocalModel) -> None:
        self.config, self.student = config, student
        # A filter judges each answer by itself, so it has no interval.
        given = {name: replace(gate, interval=False) for name, gate in config.teacher.filters.items() if gate}
        self.gates = [name_gate(f"teacher.filters.{name}", name, gate, config) for name, gate in given.items()]
        for named in self.gates:
            with about(named.key):
                _refuse_as_filter(named)
        planner = Planner(config, student.device)
        self.judges = [planner.judges(named) for named in self.gates]

    def check(self, questions: Sequence[Example]) -> None:
        """Before any answer is paid for."""
        for named, judges in zip(self.gates, self.judges, strict=True):
            if named.metric.needs != "loss":
                with about(named.key):
                    refuse_unfit_rows(named, Rows("prompts", questions), None)
            for judge in judges:
                judge.check()

    def select(self, vetted: Sequence[Sequence[Completion | str]]) -> list[list[Completion | str]]:
        """Returns for each prompt the completions to learn, or else the reasons that there are none."""
        ranks = iter(self._ranks([each for samples in vetted for each in samples if isinstance(each, Completion)]))
        selected: list[list[Completion | str]] = []
        for samples in vetted:
            judged = [(each, next(ranks)) for each in samples if isinstance(each, Completion)]
            if passed := [(completion, rank) for completion, rank in judged if not isinstance(rank, str)]:
                selected.append([*choose(passed, self.config.teacher)] or ["no_majority"])
            else:
                selected.append([*(each for each in samples if isinstance(each, str)), *(str(r) for _, r in judged)])
        return selected

    def _ranks(self, completions: Sequence[Completion]) -> list[float | str]:
        """For each answer, the filter that it failed, or else its rank by the first filter: higher is better."""
        if not self.gates or not completions:
            return [0.0] * len(completions)
        outcomes = self._outcomes(completions)
        tasks = [Task(named, [outcomes], judges) for named, judges in zip(self.gates, self.judges, strict=True)]
        task_scores = score_tasks(tasks, self.config)
        for named, scored in zip(self.gates, task_scores, strict=True):
            for objection in scored.objections:
                raise RunError(f"{named.key}: {objection}")

        def verdict(at: int) -> float | str:
            scores = [scored.sides[0][at].value for scored in task_scores]
            for named, score in zip(self.gates, scores, strict=True):
                if score is None or not named.acceptable[0] <= score <= named.acceptable[1]:
                    return f"filter: {named.name}" + " (unscored)" * (score is None)
            return (scores[0] or 0.0) * (1 if self.gates[0].higher_is_better else -1)

        return list(map(verdict, range(len(completions))))

    def _outcomes(self, completions: Sequence[Completion]) -> list[Outcome]:
        outcomes = [
            replace(blank_outcome(completion.question, None), prediction=completion.answer)
            for completion in completions
        ]
        if not any(named.metric.needs == "loss" for named in self.gates):
            return outcomes
        rows = Rows("answers", [completion.row for completion in completions])
        scored = measure("filter", self.student, {rows: {"loss"}}, 0, self.config).outcomes[rows]
        return [replace(outcome, loss=row.loss) for outcome, row in zip(outcomes, scored, strict=True)]


def choose(ranked: Sequence[tuple[Completion, float]], config: TeacherConfig) -> list[Completion]:
    """Among one prompt's answers that passed. An empty list means that they had no majority."""
    if config.select == "best":
        return [max(ranked, key=lambda pair: pair[1])[0]]
    if config.select == "majority":
        return list(_majority([completion for completion, _ in ranked], config.vote_on))
    return list({repr(completion.row.answer): completion for completion, _ in ranked}.values())


def _majority(completions: Sequence[Completion], pattern: re.Pattern[str] | None) -> Iterator[Completion]:
    """One with the commonest final answer, if that has two votes or more and no equal. Its wording is the commonest."""

    def text(completion: Completion) -> str:
        return with_calls(completion.answer.text, completion.answer.tool_calls)

    def vote(completion: Completion) -> str | None:
        if pattern:
            return final_answer(text(completion), pattern)
        if completion.answer.tool_calls or is_json(text(completion)) or not concludes(text(completion)):
            return normalized(text(completion))
        stance = re.match(r"\W*(yes|no)\b", text(completion).casefold())  # both may cite the same number
        return f"{stance[1] if stance else ''}{final_answer(text(completion))}"

    votes = list(map(vote, completions))
    winners = multimode(filter(None, votes))
    if len(winners) == 1 and votes.count(winners[0]) > 1:
        agreeing = [completion for completion, each in zip(completions, votes, strict=True) if each == winners[0]]
        wordings = [normalized(text(completion)) for completion in agreeing]
        yield agreeing[wordings.index(mode(wordings))]


def _refuse_as_filter(named: NamedGate) -> None:
    gate = named.gate
    if gate.vs or gate.by or gate.data or gate.percentile or gate.labels:
        raise InputError("a filter judges one answer at a time, so it takes only a metric, its options, min and max.")
    if named.metric.needs == "memorized" or named.metric.aggregate:
        raise InputError(f"{gate.metric} measures a model over many rows, not one answer.")
