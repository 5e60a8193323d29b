import math

import numpy as np
import pytest
from scipy import optimize, stats

from eval.intervals import Sample, gap
from scripts import simulate_gates


def sample(scores, bounds=(0, 1), groups=None, **traits):
    scores = np.array(scores, dtype=float)
    return Sample(scores, np.arange(len(scores)) if groups is None else np.array(groups), bounds, **traits)


def ends(estimate):
    return estimate.low, estimate.high


def test_a_share_has_wilsons_interval():
    expected = stats.binomtest(81, 263).proportion_ci(method="wilson")
    assert ends(sample([1] * 81 + [0] * 182, binary=True).estimate()) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("wins", "losses", "n"), [(12, 3, 50), (1, 9, 30), (5, 5, 200)])
def test_tango_matches_a_score_test_solved_numerically(wins, losses, n):
    def statistic(d):
        def misfit(q):
            return -(wins * np.log(q + d) + losses * np.log(q) + (n - wins - losses) * np.log(1 - 2 * q - d))

        q = optimize.minimize_scalar(misfit, bounds=(max(0, -d), (1 - d) / 2), options={"xatol": 1e-10}).x
        return (wins - losses - n * d) / math.sqrt(n * (2 * q + d * (1 - d)))

    differences = [1] * wins + [-1] * losses + [0] * (n - wins - losses)
    estimate = sample(differences, (-1, 1), binary=True, paired=True).estimate()
    assert [statistic(estimate.low), statistic(estimate.high)] == pytest.approx([1.96, -1.96], abs=1e-3)


@pytest.mark.parametrize("right", [0, 7, 30])
def test_bounded_scores_of_two_values_have_clopper_and_pearsons_interval(right):
    expected = stats.binomtest(right, 30).proportion_ci()
    assert ends(sample([1] * right + [0] * (30 - right)).estimate()) == pytest.approx(tuple(expected))


def test_bounded_scores_match_the_bootstrap_that_the_formula_stands_for():
    rng = np.random.default_rng(0)
    scores, weights = rng.integers(2, 6, 40), rng.dirichlet(np.ones(41), 100_000)
    expected = [np.quantile(weights @ [*scores, worst], level) for worst, level in ((1, 0.025), (5, 0.975))]
    assert ends(sample(scores, (1, 5)).estimate()) == pytest.approx(expected, abs=0.02)


def test_unbounded_scores_get_at_least_students_interval():
    scores = np.random.default_rng(0).normal(size=500)
    low, high = stats.ttest_1samp(scores, 0).confidence_interval()
    estimate = sample(scores, (-math.inf, math.inf)).estimate()
    assert low - 0.03 < estimate.low <= low + 1e-12
    assert high - 1e-12 <= estimate.high < high + 0.03


@pytest.mark.parametrize("binary", [True, False])
def test_ties_still_have_width(binary):
    low, high = ends(sample([0] * 30, (-1, 1), binary=binary, paired=True).estimate())
    assert (low, high) == pytest.approx((-0.115, 0.115), abs=0.002)


def test_copies_of_a_row_add_no_certainty():
    scores = [1] * 16 + [0] * 4
    copied = sample(np.repeat(scores, 10), groups=np.repeat(range(20), 10), binary=True)
    assert ends(copied.estimate()) == pytest.approx(ends(sample(scores, binary=True).estimate()))


def test_related_rows_that_score_independently_count_almost_in_full():
    scores = np.random.default_rng(0).random(4000) < 0.5
    assert sample(scores, groups=np.arange(4000) // 4, binary=True).effective_rows > 3500


@pytest.mark.parametrize("n", [30, 72, 500])
def test_a_percentile_has_the_interval_of_order_statistics(n):
    scores = np.random.default_rng(0).random(n)
    expected = stats.quantile_test(scores, p=0.95).confidence_interval()
    assert ends(sample(scores, percentile=95).estimate()) == (expected.low, np.nan_to_num(expected.high, nan=math.inf))


def test_a_gap_matches_newcombes_worked_example():
    estimate = gap([sample([1] * 56 + [0] * 14, binary=True), sample([1] * 48 + [0] * 32, binary=True)])
    assert (estimate.value, estimate.high) == pytest.approx((0.2, 0.3339), abs=1e-4)
    assert 0.02 < estimate.low < 0.0524  # his is for one direction, chosen beforehand


@pytest.mark.parametrize(("n", "trials"), [(8, 200), (30, 200), (200, 100), (2000, 20)])
def test_simulated_models_get_the_verdicts_they_deserve(n, trials):
    def shares(scenarios, verdict):
        return [
            each.shares(n, trials)[verdict] for each in scenarios.values() if isinstance(each, simulate_gates.Scenario)
        ]

    at_the_limit = shares(simulate_gates.AT_THE_LIMIT, "pass")
    assert max(at_the_limit) <= stats.binom.ppf(0.99, trials, 0.05) / trials
    assert np.mean(at_the_limit) < 0.04
    assert max(shares(simulate_gates.FAIR, "fail")) <= 0.025
    assert n < 30 or min(shares(simulate_gates.CLEARLY_GOOD, "pass")) > 0.9


def test_whole_set_metrics_seldom_pass_at_their_limit(monkeypatch):
    monkeypatch.setattr(simulate_gates, "POPULATION", 400)
    scenarios = [each for each in simulate_gates.AT_THE_LIMIT.values() if isinstance(each, simulate_gates.SetScenario)]
    assert np.mean([each.shares(n, 25)["pass"] for each in scenarios for n in (5, 60)]) < 0.04


@pytest.mark.parametrize("n", [5, 8, 20, 100])
def test_no_limit_on_a_share_is_passed_by_chance_over_five_times_in_a_hundred(n):
    for right in range(1, n + 1):
        limit = sample([1] * right + [0] * (n - right), binary=True).estimate().low
        assert stats.binom.sf(right - 1, n, limit) < 0.05
