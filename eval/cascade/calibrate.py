"""Calibrating a cascade: having both models answer its rows, and setting the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import chain, compress

import numpy as np

from data_prep import seen
from eval.cascade.record import Bin, Calibration, Point, quantiles_of
from eval.cascade.rows import CalibrationRows
from eval.cascade.threshold import THRESHOLDS, learn_then_test, rows_needed
from eval.gates import NamedGate
from eval.metrics import Outcome
from eval.predict import blank_outcome, measure, token_limit
from eval.rows import Rows
from eval.score import Task, score_tasks
from eval.verdicts import TOLERATED_SHARE
from retort.config.schema import Config, as_plain
from retort.errors import InputError, RunError
from retort.example import Example
from retort.inference.cached_model import CachedModel
from retort.inference.cascade import Cascade
from retort.inference.models import Model
from retort.io.files import digest, write_json
from retort.privacy.scrub import Scrubber
from retort.runs.folder import RunFolder
from retort.tokenization.replies import Prediction

CURVE_POINTS = 10
BINS = 10
LEAST_TEACHERS_ACCURACY = 0.05  # under it, nearly every mistake would be excused


@dataclass(frozen=True)
class Calibrator:
    config: Config
    chosen: CalibrationRows
    teacher: CachedModel | str
    quality: NamedGate  # its metric says whether an answer is right

    @property
    def rows(self) -> list[Example]:
        return self.chosen.examples

    def check(self, awaits_answers: bool = False) -> None:
        """Refuses before any training what could never be calibrated."""
        wanted, metric = self.config.cascade, self.quality.metric
        _refuse_too_few(len(self.rows), wanted.margin or 0)
        if isinstance(self.teacher, str) and (bare := next((row for row in self.rows if not row.has_answer), None)):
            raise InputError(
                f"cascade.fallback: with no teacher each row needs its true answer, and {bare.id} has none."
            )
        answers = {row.answer["content"] for row in self.rows}
        if (
            wanted.fallback
            and wanted.fallback not in answers
            and (close := get_close_matches(wanted.fallback, answers))
        ):
            raise InputError(f"cascade.fallback: no row's answer is {wanted.fallback}. Did you mean {close[0]}?")
        if awaits_answers:
            return
        if wanted.min_score is None and not metric.binary and self.quality.gate.metric.isidentifier():
            raise self._no_min_score()
        if not metric.bounds[0] < self._min_score <= metric.bounds[1]:
            least, most = metric.bounds
            raise InputError(f"cascade.min_score: {self.quality.gate.metric} runs from {least:g} to {most:g}.")

    def cascade(self, student: Model, folder: RunFolder) -> tuple[Cascade, Calibration]:
        """Calibrates, unless the folder's cascade.json was made from the same models, rows and settings."""
        limit = self.config.eval.max_new_tokens or self._token_limit(student)
        cascade = Cascade(f"{student.name}, in a cascade", student, self.teacher, None, limit)
        wanted, teacher = self.config.cascade, self.config.teacher
        settings = [
            wanted.margin,
            wanted.min_score,
            self.quality.fingerprint,
            teacher.input_price,
            teacher.output_price,
        ]
        rows = [[row.messages, row.tools, row.meta, self.chosen.group_sizes[row.id]] for row in self.rows]
        fingerprint = digest([cascade.identity(), settings, rows])
        found, damage = Calibration.stored(folder.cascade), folder.checksums.damage(folder.cascade)
        if damage or not found or found.fingerprint != fingerprint or not folder.checksums.has(folder.cascade):
            if damage:
                folder.set_aside(damage)
            folder.forget_cascade()  # the old threshold must not outlive a calibration that breaks
            found = self._calibrate(cascade, fingerprint)
            write_json(folder.cascade, as_plain(found))
            folder.checksums.record(folder.cascade)
        return replace(cascade, threshold=found.threshold), found

    @property
    def _min_score(self) -> float:
        given = self.config.cascade.min_score
        return self.quality.metric.bounds[1] if given is None else given

    def _no_min_score(self) -> InputError:
        return InputError(
            f"cascade.min_score is not set. Answers are scored by {self.quality.gate.metric}, "
            "so give the least score that counts as right, such as 0.6."
        )

    def _token_limit(self, student: Model) -> int:
        examples = chain(self.rows, student.run.examples("test") if student.run else ())
        return token_limit(student.encoder, examples, tight=False, tuned=True)

    def _calibrate(self, cascade: Cascade, fingerprint: str) -> Calibration:
        config, margin, rows = self.config, self.config.cascade.margin or 0, Rows("calibration", self.rows)
        left_out = cascade.too_private(self.rows, config)
        left_out.update(
            rows.seen_among(seen.of_model(cascade.student), lambda: Scrubber(config.data.privacy, config.device))
        )
        rows = replace(rows, examples=[row for row in self.rows if row.id not in left_out])
        _refuse_too_few(len(rows), margin)
        theirs = self._teachers_answers(rows)
        ours = measure("cascade", cascade.student, {rows: {"answer"}}, cascade.limit, config).outcomes[rows]
        answers = [outcome.prediction or Prediction.failed("", "") for outcome in ours]
        if all(answer.confidence is None for answer in answers) and any(answer.stopped for answer in answers):
            raise InputError(
                f"cascade: {cascade.student.name} gives no log-probabilities, so it has no confidence. "
                "For a server, set eval.request.logprobs=true."
            )
        our_scores, their_scores = self._scores(ours, theirs)
        is_right, is_teacher_right = our_scores >= self._min_score, their_scores >= self._min_score
        has_truth = np.array([row.has_answer for row in rows.examples])
        # A mistake that the teacher makes too is not the student's to answer for. An unscored row is no excuse.
        is_excused = has_truth & (their_scores < self._min_score) & ~np.isnan(our_scores)
        is_excused &= np.array([answer.stopped and not isinstance(self.teacher, str) for answer in theirs])
        if is_excused.mean() > 1 - LEAST_TEACHERS_ACCURACY:
            raise InputError(
                f"cascade: the teacher is right on only {is_teacher_right.sum():,} of {len(rows):,} calibration rows, "
                f"by {self.quality.gate.metric} of {self._min_score:g} or more. Check it, and cascade.min_score."
            )
        is_wrong = ~is_right & ~is_excused
        confidences = np.array([answer.confidence for answer in answers], dtype=float)
        threshold = learn_then_test(confidences, is_wrong, margin)
        is_kept = confidences >= (np.inf if threshold is None else threshold)

        def point(at: float | None) -> Point:
            kept = confidences >= (np.inf if at is None else at)
            quality, loss = float(np.where(kept, is_right, is_teacher_right).mean()), float(np.mean(kept & is_wrong))
            return Point(
                at, float(1 - kept.mean()), quality, loss, *self._costs(answers, list(compress(theirs, ~kept)))
            )

        points = list(map(point, [None, *THRESHOLDS]))
        shares, sizes = np.linspace(1, 0, CURVE_POINTS + 1), self.chosen.group_sizes
        curve = [min(points, key=lambda each: abs(each.teacher_share - share)) for share in shares]
        return Calibration(
            threshold=threshold,
            margin=margin,
            max_new_tokens=cascade.limit,
            teacher=None if isinstance(self.teacher, str) else self.teacher.model.name,
            fallback=self.teacher if isinstance(self.teacher, str) else None,
            metric=self.quality.gate.metric,
            min_score=self._min_score,
            against_teacher=not has_truth.all(),
            rows=len(rows),
            chosen=point(threshold),
            both_wrong=float(np.mean(is_kept & ~is_right & is_excused)),
            loss_with_repeats=float(np.average(is_kept & is_wrong, weights=[sizes[row.id] for row in rows.examples])),
            curve=list(dict.fromkeys(curve)),
            reliability=_reliability(confidences, is_right),
            confidence_quantiles=quantiles_of(answer.confidence for answer in answers),
            teacher_digest=teacher_digest(self.teacher),
            fingerprint=fingerprint,
        )

    def _teachers_answers(self, rows: Rows) -> list[Prediction]:
        if isinstance(self.teacher, str):
            return [Prediction("", self.teacher, True, None)] * len(rows)
        outcomes = measure("teacher", self.teacher, {rows: {"answer"}}, 0, self.config).outcomes[rows]
        answers = [outcome.prediction for outcome in outcomes if outcome.prediction]
        if (lost := sum(not answer.stopped for answer in answers)) > TOLERATED_SHARE * len(rows):
            raise RunError(f"cascade: the teacher gave no whole answer to {lost:,} of {len(rows):,} calibration rows.")
        return answers

    def _scores(self, ours: Sequence[Outcome], theirs: Sequence[Prediction]) -> list[np.ndarray]:
        """Returns each model's scores, with NaN for none. For a row with no true answer, the teacher's counts."""
        cases = [
            outcome
            if outcome.example.has_answer
            else replace(
                blank_outcome(replace(outcome.example, messages=[*outcome.prompt, answer.as_message()]), None),
                prediction=outcome.prediction,
            )
            for outcome, answer in zip(ours, theirs, strict=True)
        ]
        sides = [cases, [replace(case, prediction=answer) for case, answer in zip(cases, theirs, strict=True)]]
        scored = score_tasks([Task(self.quality, [side]) for side in sides], self.config)
        is_known = np.array(
            [row.example.has_answer or answer.stopped for row, answer in zip(ours, theirs, strict=True)]
        )
        scores = np.array([[score.value for score in each.sides[0]] for each in scored], dtype=float)
        if (
            self.config.cascade.min_score is None
            and not np.isin(scores[~np.isnan(scores)], self.quality.metric.bounds).all()
        ):
            raise self._no_min_score()
        return list(np.where(is_known, scores, np.nan))

    def _costs(self, students: Sequence[Prediction], sent: Sequence[Prediction]) -> tuple[float, float | None]:
        """Returns the seconds and the price of 1,000 prompts."""
        scale, teacher = 1000 / len(students), self.teacher
        seconds = scale * sum(answer.share_of_time or 0 for answer in (*students, *sent))
        if isinstance(teacher, str) or not (teacher.budget.input_price or teacher.budget.output_price):
            return seconds, None
        return seconds, scale * sum(teacher.budget.price(each.prompt_tokens or 0, each.tokens or 0) for each in sent)


def teacher_digest(teacher: CachedModel | str) -> str:
    return digest(teacher if isinstance(teacher, str) else teacher.portable_identity())


def _refuse_too_few(count: int, margin: float) -> None:
    if count < (needed := rows_needed(margin)):
        raise InputError(
            f"cascade.margin={margin:g} needs at least {needed:,} unrelated calibration rows, and there are {count:,}. "
            f"About {4 * needed:,} would leave room for a few mistakes. "
            "Raise cascade.data, name a file of prompts with it, or raise the margin."
        )


def _reliability(confidences: np.ndarray, is_right: np.ndarray) -> list[Bin]:
    bins = np.minimum(np.floor(confidences * BINS), BINS - 1)
    members = (bins == each for each in range(BINS))
    return [Bin(float(confidences[at].mean()), float(is_right[at].mean()), int(at.sum())) for at in members if at.any()]
