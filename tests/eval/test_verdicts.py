import math

import numpy as np
import pytest

from eval.gates import NamedGate
from eval.metrics import Score
from eval.metrics.registry import METRICS
from eval.results import overall
from eval.verdicts import GateScores, ModelScores, decide
from retort.config.schema import Gate


def right(count, n=100):
    return [1] * count + [0] * (n - count)


def judged(ours, theirs=None, slices=None, cut_off=0, metric="exact_match", **options):
    def marks(scores, cut):
        return ModelScores([Score(score) for score in scores], [row < cut for row in range(len(scores))])

    named = NamedGate("gate", Gate(metric=metric, **options), METRICS[metric], None)
    return decide(
        named, GateScores("test", np.arange(len(ours)), marks(ours, cut_off), theirs and marks(theirs, 0), slices)
    )


@pytest.mark.parametrize(
    ("options", "ours", "theirs", "verdict"),
    [
        ({"min": 0.8}, 95, None, "pass"),
        ({"min": 0.8}, 83, None, "inconclusive"),
        ({"min": 0.8}, 60, None, "fail"),
        ({"max": 0.2}, 5, None, "pass"),
        ({"min": 0.8, "interval": False}, 80, None, "pass"),
        ({"min": 1, "interval": False}, 99, None, "fail"),
        ({"vs": "base"}, 70, 50, "pass"),
        ({"vs": "base"}, 50, 50, "inconclusive"),
        ({"vs": "base"}, 30, 50, "fail"),
        ({"vs": "base", "better": "lower"}, 30, 50, "pass"),
        ({"vs": "base", "interval": False}, 50, 50, "fail"),
        ({"vs": "base", "margin": 0.1}, 49, 50, "pass"),
        ({"vs": "base", "margin": 0.03}, 49, 50, "inconclusive"),
    ],
)
def test_a_gate_judges_the_interval(options, ours, theirs, verdict):
    assert judged(right(ours), theirs and right(theirs), **options).verdict == verdict


@pytest.mark.parametrize(("change", "verdict"), [(-0.5, "pass"), (0, "fail"), (0.5, "fail")])
def test_a_lower_loss_is_better(change, verdict):
    losses = np.linspace(1, 2, 30)
    assert judged(list(losses + change), list(losses), metric="loss", vs="base").verdict == verdict


@pytest.mark.parametrize(("share", "options"), [(90, {"min": 0.85}), (100, {"min": 0.99}), (80, {"min": 0.85})])
def test_inconclusive_says_how_many_rows_would_settle_it(share, options):
    needed = judged(right(share), **options).rows_needed

    def verdict(n):
        return judged(right(round(n * share / 100), n), **options).verdict

    assert verdict(math.ceil(needed / 10) * 10) != "inconclusive"
    assert verdict(needed * 8 // 100 * 10) == "inconclusive"


def test_a_model_right_at_the_limit_gets_no_estimate():
    result = judged(right(85), min=0.85)
    assert (result.rows_needed, result.notes) == (None, ("It is too close to its limit to settle.",))


@pytest.mark.parametrize(
    ("scores", "options", "verdict"),
    [
        ([1] * 95 + [None] * 5, {}, "pass"),
        ([1] * 94 + [None] * 6, {}, "fail"),
        ([1] * 99 + [None], {"interval": False}, "fail"),
        ([1] * 99 + [math.nan], {}, "fail"),
        ([None] * 10, {}, "fail"),
        ([], {}, "fail"),
    ],
)
def test_what_was_not_measured_never_passes(scores, options, verdict):
    assert judged(scores, min=0.5, **options).verdict == verdict


def test_one_weak_slice_fails_the_gate_though_the_mean_is_good():
    result = judged(right(900, 900) + right(40), slices=["big"] * 900 + ["small"] * 100, by="topic", min=0.7)
    assert (result.verdict, result.value, result.n) == ("fail", 0.4, 1000)
    assert {name: part.verdict for name, part in result.slices.items()} == {"big": "pass", "small": "fail"}


def test_a_slice_that_went_unscored_is_not_overlooked():
    assert judged([1] * 98 + [None] * 2, slices=["big"] * 98 + ["small"] * 2, by="topic", min=0.7).verdict == "fail"


@pytest.mark.parametrize(("second", "verdict"), [(1800, "pass"), (1720, "inconclusive"), (1500, "fail")])
def test_max_gap_compares_the_groups(second, verdict):
    result = judged(right(1800, 2000) + right(second, 2000), slices=["a"] * 2000 + ["b"] * 2000, by="g", max_gap=0.05)
    assert (result.verdict, result.value) == (verdict, pytest.approx(0.9 - second / 2000))


def test_cut_off_answers_count_as_endless_in_a_percentile():
    gate = {"metric": "tokens", "percentile": 99, "max": 60}
    assert judged([50] * 1000, **gate).verdict == "pass"
    assert judged([50] * 1000, cut_off=40, **gate).verdict == "fail"


def test_a_slice_whose_answers_never_stop_is_not_overlooked():
    slices = ["rare"] * 45 + ["usual"] * 955
    assert judged([0] * 1000, slices=slices, cut_off=45, metric="refusal", by="language", max=0.1).verdict == "fail"


def test_one_failure_outweighs_everything():
    verdicts = [[], ["pass"], ["pass", "inconclusive"], ["pass", "inconclusive", "fail"]]
    assert list(map(overall, verdicts)) == ["inconclusive", "pass", "inconclusive", "fail"]


@pytest.mark.parametrize("theirs", [None, [9.0] * 9])
def test_too_few_unbounded_scores_are_inconclusive_however_good(theirs):
    result = judged([1.0] * 9, theirs, metric="loss", **{"vs": "base"} if theirs else {"max": 50})
    assert (result.verdict, result.rows_needed) == ("inconclusive", pytest.approx(10, abs=1))
