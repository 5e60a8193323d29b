import math

import numpy as np
import pytest
from scipy import optimize, stats

from eval import intervals
from eval.gates import judge, named_gates, overall
from eval.metrics import Outcome
from retort.config import EvalConfig, Gate
from retort.errors import InputError
from retort.generation import Prediction


def answered(right, n, stopped=True):
    return [Outcome("yes", prediction=Prediction("", "yes" if i < right else "no", stopped, 1)) for i in range(n)]


def scored(losses):
    return [Outcome("", loss=float(loss)) for loss in losses]


def test_wilson_matches_its_formula():
    z, share, n = 1.959964, 81 / 263, 263
    half = z * math.sqrt(share * (1 - share) / n + z * z / (4 * n * n))
    expected = [(share + z * z / (2 * n) + sign * half) / (1 + z * z / n) for sign in (-1, 1)]
    estimate = intervals.share([1] * 81 + [0] * 182)
    assert [estimate.low, estimate.high] == pytest.approx(expected)


@pytest.mark.parametrize(("wins", "losses", "n"), [(12, 3, 50), (1, 9, 30), (5, 5, 200)])
def test_tango_matches_a_score_test_solved_numerically(wins, losses, n):
    def statistic(d):
        def misfit(q):
            return -(wins * np.log(q + d) + losses * np.log(q) + (n - wins - losses) * np.log(1 - 2 * q - d))

        q = optimize.minimize_scalar(misfit, bounds=(max(0, -d), (1 - d) / 2), options={"xatol": 1e-10}).x
        return (wins - losses - n * d) / math.sqrt(n * (2 * q + d * (1 - d)))

    ties = [0] * (n - wins - losses)
    estimate = intervals.share_difference([1] * wins + [0] * losses + ties, [0] * wins + [1] * losses + ties)
    assert [statistic(estimate.low), statistic(estimate.high)] == pytest.approx([1.96, -1.96], abs=1e-3)


def test_ties_and_sweeps_still_have_width():
    tie, sweep = intervals.share_difference([1] * 30, [1] * 30), intervals.share_difference([1] * 30, [0] * 30)
    assert (tie.low, tie.high) == pytest.approx((-0.1135, 0.1135), abs=1e-3)
    assert 0.7 < sweep.low < sweep.high == 1


def test_a_difference_in_loss_matches_the_paired_t_test():
    ours, theirs = np.random.default_rng(0).random((2, 20))
    result = judge(Gate(metric="loss", vs="base"), scored(ours), scored(theirs))
    assert (result.low, result.high) == pytest.approx(tuple(stats.ttest_rel(ours, theirs).confidence_interval()))


@pytest.mark.parametrize(
    ("options", "right", "base_right", "verdict"),
    [
        ({"min": 0.8}, 95, 0, "pass"),
        ({"min": 0.8}, 83, 0, "inconclusive"),
        ({"min": 0.8}, 60, 0, "fail"),
        ({"max": 0.2}, 5, 0, "pass"),
        ({"min": 0.8, "interval": False}, 80, 0, "pass"),
        ({"min": 1, "interval": False}, 99, 0, "fail"),
        ({"vs": "base"}, 70, 50, "pass"),
        ({"vs": "base"}, 50, 50, "inconclusive"),
        ({"vs": "base"}, 30, 50, "fail"),
        ({"vs": "base", "interval": False}, 50, 50, "fail"),
        ({"vs": "base", "margin": 0.1}, 49, 50, "pass"),
        ({"vs": "base", "margin": 0.03}, 49, 50, "inconclusive"),
    ],
)
def test_a_gate_judges_the_interval(options, right, base_right, verdict):
    gate = Gate(metric="exact_match", **options)
    assert judge(gate, answered(right, 100), answered(base_right, 100)).verdict == verdict


@pytest.mark.parametrize(("change", "verdict"), [(-0.5, "pass"), (0, "fail"), (0.5, "fail")])
def test_a_lower_loss_is_better(change, verdict):
    losses = np.linspace(1, 2, 20)
    assert judge(Gate(metric="loss", vs="base"), scored(losses + change), scored(losses)).verdict == verdict


@pytest.mark.parametrize("n", [30, 200])
def test_a_model_at_the_limit_seldom_passes(n):
    gate = Gate(metric="exact_match", min=0.85)
    passing = [right for right in range(n + 1) if judge(gate, answered(right, n), []).verdict == "pass"]
    assert 0 < stats.binom.pmf(passing, n, 0.85).sum() < 0.05


def test_what_cannot_be_measured_never_passes():
    assert judge(Gate(metric="exact_match", min=0.5), answered(100, 100, stopped=False), []).verdict == "fail"
    assert judge(Gate(metric="loss", max=5), scored([1, 1, math.nan]), []).verdict == "fail"
    assert judge(Gate(metric="loss", max=5), [], []).verdict == "fail"
    assert judge(Gate(metric="loss", max=5), scored([1]), []).verdict == "inconclusive"
    assert overall([]) != "pass"


def test_one_failure_outweighs_everything():
    good, unsure, bad = (judge(Gate(metric="exact_match", min=0.8), answered(n, 100), []) for n in (95, 83, 10))
    assert [overall([good]), overall([good, unsure]), overall([good, unsure, bad])] == ["pass", "inconclusive", "fail"]


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        (Gate(metric="exact", min=0.5), "Did you mean exact_match"),
        (Gate(metric="exact_match", min=85), "write 0.85"),
        (Gate(metric="exact_match", min=1), "interval: false"),
        (Gate(metric="loss", min=1), "give max"),
    ],
)
def test_a_gate_that_could_never_work_is_refused(gate, message):
    with pytest.raises(InputError, match=message):
        named_gates(EvalConfig(gates={"mine": gate}))
