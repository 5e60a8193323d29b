"""Critique and revision: each answer is checked against written rules, and one that breaks any is rewritten."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from distill.generate import Question, ask
from eval.gates import NamedGate, name_gate
from eval.metrics import Unfit
from eval.metrics.rules import Rule, parse_rules
from eval.predict import blank_outcome
from eval.score import Task, score_tasks
from retort.config.schema import Config, Gate
from retort.errors import InputError, RunError
from retort.example import Example
from retort.inference.cached_model import CachedModel
from retort.io.files import read_users_text
from retort.tokenization.replies import Prediction

KEY = "teacher.principles"
KEPT_FROM = 4  # the critic's rating, from 1 to 5
MOST_PRINCIPLES = 100
RUBRIC = "The answer keeps this rule. Rate only that, and give 5 if the rule doesn't apply: «{rule}»"
REWRITE = (
    "Your answer breaks these rules:\n{breaches}\n\n"
    "Rewrite it so that it keeps them, and still answers me. Reply with the new answer alone."
)
Breaches = dict[str, str]  # what the writer is told, by the rule's name


@dataclass
class Revision:
    """One answer on its way through the rounds."""

    question: Example
    draft: Prediction
    answer: Prediction
    first_breaches: list[str] = field(default_factory=list)
    breaches: Breaches = field(default_factory=dict)  # of `answer`
    failure: str | None = None  # of the critic or the writer, which says nothing of the answer


class Reviser:
    def __init__(self, config: Config, teacher: CachedModel, writer: CachedModel) -> None:
        self.config, self.teacher, self.writer = config, teacher, writer
        principles = read_principles(str(config.teacher.principles))
        self.rules = [each for each in principles if isinstance(each, Rule)]
        self.worded = {each: self._rubric(each) for each in principles if isinstance(each, str)}

    def revise(self, questions: Sequence[Example], answers: Sequence[Prediction]) -> list[Revision]:
        """An answer that isn't whole, or that calls a tool, is left as it is."""
        revisions = [Revision(*pair, pair[1]) for pair in zip(questions, answers, strict=True)]
        pending = self._breaching([each for each in revisions if _is_text(each.draft)])
        for each in pending:
            each.first_breaches = list(each.breaches)
        for round_ in range(self.config.teacher.revisions):
            if not pending:
                break
            requests = [self._request(each, round_) for each in pending]
            with self.writer.load([each.example for each in requests], 0, self.config) as generator:
                rewrites = [answer for (answer,) in ask(generator, self.writer, requests)]
            for each, answer in zip(pending, rewrites, strict=True):
                each.failure = f"no_answer: {answer.error}" if answer.error else None
            rewritten = [(each, answer) for each, answer in zip(pending, rewrites, strict=True) if _is_text(answer)]
            for each, answer in rewritten:
                each.answer = replace(answer, reasoning="")  # it reasoned about the rewrite, not about the question
            self._breaching([each for each, _ in rewritten])
            pending = [each for each in pending if each.breaches and not each.failure]
        return revisions

    def _breaching(self, revisions: Sequence[Revision]) -> list[Revision]:
        """Notes each answer's breaches, and returns those that have any."""
        for each in revisions:
            each.breaches = {}
            for rule in self.rules:
                if failures := replace(rule, name="").failures(each.answer.text):
                    told = "; ".join(failures)
                    each.breaches |= {rule.name: f"{rule.name}: {told}"} if rule.name else {f: f for f in failures}
        outcomes = [
            replace(blank_outcome(each.question.answered(""), None), prediction=each.answer) for each in revisions
        ]
        tasks = [Task(named, [outcomes], [self.writer]) for named in self.worded.values() if outcomes]
        for principle, scored in zip(self.worded, score_tasks(tasks, self.config), strict=False):
            for objection in scored.objections:
                raise RunError(f"{KEY}: {objection} Name a stronger critic with teacher.writer.")
            for each, score in zip(revisions, scored.sides[0], strict=True):
                if score.value is None:
                    each.failure = "no_answer: the critic gave no verdict"
                elif score.value < KEPT_FROM:
                    each.breaches[principle] = principle
        return [each for each in revisions if each.breaches and not each.failure]

    def _request(self, revision: Revision, round_: int) -> Question:
        breaches = "\n".join(f"- {told}" for told in revision.breaches.values())
        asked = self.teacher.as_asked(revision.question).answered(revision.answer.text)
        turn = [{"role": "user", "content": REWRITE.format(breaches=breaches)}, {"role": "assistant", "content": ""}]
        request = replace(asked, messages=[*asked.messages, *turn])
        if not round_:
            return Question(request)
        # A model that gave its answer back unchanged would do so again, unless it samples.
        sampled = Question.sampled(request, replace(self.config.teacher, temperature=0.8))
        return replace(sampled, samplings=(replace(sampled.samplings[0], seed=sampled.samplings[0].seed + round_),))

    def _rubric(self, principle: str) -> NamedGate:
        gate = Gate(metric="rubric", rubric=RUBRIC.format(rule=principle), judges=("writer",), min=KEPT_FROM)
        return name_gate(KEY, principle, gate, self.config)


def read_principles(file: str) -> list[Rule | str]:
    """Takes a text with a rule on each line, or a YAML or JSON list of sentences and golden rules."""
    text = read_users_text(KEY, file)
    try:
        if file.lower().endswith((".yaml", ".yml", ".json")):
            given = yaml.load(text, yaml.BaseLoader)
            entries = given if isinstance(given, list) else [given] * bool(given)
        else:
            lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
            # An indented line with no bullet goes on from the line before.
            entries = re.split(r"\n(?:\s*(?:[-*•]|\d+[.)])\s+|(?=\S))", "\n" + "\n".join(lines))
        found: list[Rule | str] = []
        for entry in entries:
            found += [" ".join(entry.split())] * bool(entry.strip()) if isinstance(entry, str) else parse_rules(entry)
    except yaml.YAMLError as error:
        raise InputError(f"{KEY}: {file} is not valid YAML: {' '.join(str(error).split())}") from error
    except Unfit as problem:
        raise InputError(f"{KEY}: {file} {problem}. Put a sentence that has a colon in quotes.") from problem
    if not 0 < len(found) <= MOST_PRINCIPLES:
        raise InputError(f"{KEY}: {file} has {len(found):,} rules. Give from 1 to {MOST_PRINCIPLES}.")
    return found


def counts_of(revisions: Sequence[Revision]) -> dict[str, Any]:
    """Returns the teacher report's part on revision."""
    revisions = [each for each in revisions if not each.failure]
    return {
        "checked": sum(_is_text(each.draft) for each in revisions),
        "revised": sum(bool(each.first_breaches) and not each.breaches for each in revisions),
        "still_breaching": sum(bool(each.breaches) for each in revisions),
        "breaches": dict(Counter(name for each in revisions for name in each.first_breaches).most_common()),
        "breaches_left": dict(Counter(name for each in revisions for name in each.breaches).most_common()),
    }


def _is_text(answer: Prediction) -> bool:
    return answer.stopped and bool(answer.text) and not answer.tool_calls
