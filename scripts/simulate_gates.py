"""How often the gates pass and fail simulated models whose true scores are known.

python scripts/simulate_gates.py
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from eval.bootstrap import SetSample
from eval.gates import NamedGate
from eval.intervals import Scores
from eval.metrics import Outcome, Score
from eval.metrics.registry import METRICS
from eval.verdicts import GateScores, ModelScores, decide
from retort.config.schema import Gate
from retort.example import Example
from retort.tokenization.replies import Prediction, ToolCall

SIZES = (5, 8, 15, 30, 60, 200, 2000)
SET_TRIALS = 500  # each has a bootstrap of its own
POPULATION = 2000  # rows, from which those of a whole-set metric are drawn
Draw = Callable[[Generator, int], Scores]


@dataclass(frozen=True)
class Scenario:
    gate: Gate
    ours: Draw
    theirs: Draw | None = None
    copies: int = 1  # rows a group, all scoring alike
    slices: int = 1

    def shares(self, n: int, trials: int) -> dict[str, float]:
        rng, groups = np.random.default_rng(n), np.arange(n) // self.copies
        named = NamedGate("simulated", self.gate, METRICS[self.gate.metric], None)
        slices = [str(row % self.slices) for row in range(n)] if self.gate.by else None

        def row_scores(draw: Draw) -> ModelScores:
            return ModelScores([Score(score) for score in draw(rng, n)[groups].tolist()], [False] * n)

        verdicts = Counter(
            decide(
                named,
                GateScores(
                    "test", groups, row_scores(self.ours), row_scores(self.theirs) if self.theirs else None, slices
                ),
            ).verdict
            for _ in range(trials)
        )
        return {verdict: verdicts[verdict] / trials for verdict in ("pass", "fail")}


@dataclass(frozen=True)
class SetScenario:
    """A metric of the whole set, whose limit is its score on the population. `limit` is min, max or margin."""

    metric: str
    ours: Callable[[Generator], Outcome]
    theirs: Callable[[Generator], Outcome] | None = None
    copies: int = 1
    limit: str = "min"

    @cached_property
    def population(self) -> list[list[Score]]:
        """Both models get the same references."""
        scoring = NamedGate("simulated", Gate(metric=self.metric, min=0), METRICS[self.metric], None)
        draws = [draw for draw in (self.ours, self.theirs) if draw]
        return [[scoring.score(draw(np.random.default_rng(row))) for row in range(POPULATION)] for draw in draws]

    @cached_property
    def gate(self) -> NamedGate:
        aggregate = METRICS[self.metric].aggregate
        assert aggregate
        counts = [[score.counts or {} for score in side] for side in self.population]
        first, *second = SetSample(counts, np.arange(POPULATION), aggregate).scores
        truth = first - sum(second)
        limits: dict[str, Any] = {"vs": "base", "margin": -truth} if self.theirs else {self.limit: truth}
        return NamedGate("simulated", Gate(metric=self.metric, **limits), METRICS[self.metric], None)

    def shares(self, n: int, trials: int) -> dict[str, float]:
        rng, groups = np.random.default_rng(n), np.arange(n) // self.copies
        trials = min(trials, SET_TRIALS)

        def evidence() -> GateScores:
            rows = rng.integers(POPULATION, size=n)[groups]
            ours, *theirs = (ModelScores([side[row] for row in rows], [False] * n) for side in self.population)
            return GateScores("test", groups, ours, next(iter(theirs), None))

        verdicts = Counter(decide(self.gate, evidence()).verdict for _ in range(trials))
        return {verdict: verdicts[verdict] / trials for verdict in ("pass", "fail")}


def _outcome(reference: str, answer: str, expected: str = "", called: str = "") -> Outcome:
    example = Example("", [{"role": "user", "content": ""}, {"role": "assistant", "content": reference}])
    calls = [(ToolCall(name, {}),) * bool(name) for name in (expected, called)]
    return Outcome(example, reference, calls[0], Prediction("", answer, True, None, calls[1]))


def rewording(wrong_words: float, awful: float = 0) -> Callable[[Generator], Outcome]:
    def draw(rng: Generator) -> Outcome:
        words = [f"{word:x}" for word in rng.integers(2**16, size=4 + int(rng.lognormal(2.3, 0.7)))]
        wrong = 1 if rng.random() < awful else wrong_words
        return _outcome(" ".join(words), " ".join("zzzz" if rng.random() < wrong else word for word in words))

    return draw


def labelling(
    shares: Sequence[float], accuracies: Sequence[float], as_calls: bool = False
) -> Callable[[Generator], Outcome]:
    """A miss gives the first label, or for that label the second."""

    def draw(rng: Generator) -> Outcome:
        true = rng.choice(len(shares), p=shares)
        labels = str(true), str(true if rng.random() < accuracies[true] else int(true == 0))
        return _outcome("call", "", *labels) if as_calls else _outcome(*labels)

    return draw


def right(share: float) -> Draw:
    return lambda rng, n: (rng.random(n) < share).astype(float)


def rarely_awful(rng: Generator, n: int) -> Scores:
    """Its mean is 0.9188."""
    return np.where(rng.random(n) < 0.08, 0.2 * rng.random(n), 1 - 0.02 * rng.random(n))


def classifier_loss(rng: Generator, n: int) -> Scores:
    """Its mean is 0.2576."""
    return np.where(rng.random(n) < 0.12, rng.exponential(2, n), rng.exponential(0.02, n))


def long_tailed(rng: Generator, n: int) -> Scores:
    return rng.lognormal(0, 1, n)


ACCURATE, EVEN = Gate(metric="exact_match", min=0.85), Gate(metric="exact_match", by=("group",), max_gap=0.05)
SKEWED, EVEN_LABELS = (0.6, 0.25, 0.1, 0.05), (0.05,) * 20
AT_THE_LIMIT: dict[str, Scenario | SetScenario] = {
    "exact_match, min": Scenario(ACCURATE, right(0.85)),
    "the same, at 0.56": Scenario(Gate(metric="exact_match", min=0.56), right(0.56)),
    "the same, at 0.02": Scenario(Gate(metric="exact_match", min=0.02), right(0.02)),
    "exact_match, vs an equal model": Scenario(Gate(metric="exact_match", vs="base"), right(0.5), right(0.5)),
    "exact_match, min, in near-duplicate groups of 5": Scenario(ACCURATE, right(0.85), copies=5),
    "exact_match, vs with margin": Scenario(
        Gate(metric="exact_match", vs="base", margin=0.05), right(0.9), right(0.95)
    ),
    "exact_match, max_gap": Scenario(
        Gate(metric="exact_match", by=("group",), max_gap=0.3),
        lambda rng, n: (rng.random(n) < np.resize([0.95, 0.65], n)).astype(float),
        slices=2,
    ),
    "rouge_l, rarely awful": Scenario(Gate(metric="rouge_l", min=0.9188), rarely_awful),
    "loss of a classifier": Scenario(Gate(metric="loss", max=0.2576), classifier_loss),
    "loss, log-normal": Scenario(Gate(metric="loss", max=math.exp(0.5)), long_tailed),
    "loss, vs an equal model": Scenario(Gate(metric="loss", vs="base"), long_tailed, long_tailed),
    "tokens, p95": Scenario(Gate(metric="tokens", percentile=95, max=math.exp(1.644854)), long_tailed),
    "tokens, mean": Scenario(Gate(metric="tokens", max=100 * math.exp(0.5)), lambda *given: 100 * long_tailed(*given)),
    "corpus_bleu": SetScenario("corpus_bleu", rewording(0.2)),
    "corpus_bleu, rarely awful": SetScenario("corpus_bleu", rewording(0.01, 0.08)),
    "corpus_bleu, in near-duplicate groups of 5": SetScenario("corpus_bleu", rewording(0.2), copies=5),
    "corpus_chrf, rarely awful": SetScenario("corpus_chrf", rewording(0.01, 0.08)),
    "corpus_chrf, vs with margin": SetScenario("corpus_chrf", rewording(0.1, 0.08), rewording(0.1)),
    "macro_f1, 2 labels": SetScenario("macro_f1", labelling((0.7, 0.3), (0.9, 0.8))),
    "macro_f1, 4 labels, the rarest weak": SetScenario("macro_f1", labelling(SKEWED, (0.95, 0.9, 0.7, 0.2))),
    "macro_f1, 20 labels": SetScenario("macro_f1", labelling(EVEN_LABELS, np.linspace(1, 0.5, 20).tolist())),
    "tool_entropy, min": SetScenario("tool_entropy", labelling(SKEWED, (1, 0.8, 0.5, 0.2), as_calls=True)),
    "tool_entropy, max": SetScenario("tool_entropy", labelling((0.9, 0.1), (0.8, 1), as_calls=True), limit="max"),
}
FAIR = {
    "2 equal groups, max_gap 0.05": Scenario(EVEN, right(0.8), slices=2),
    "6 equal groups, max_gap 0.05": Scenario(EVEN, right(0.8), slices=6),
}
CLEARLY_GOOD = {
    "exact_match 0.98, min 0.7": Scenario(Gate(metric="exact_match", min=0.7), right(0.98)),
    "exact_match 0.9, vs 0.3": Scenario(Gate(metric="exact_match", vs="base"), right(0.9), right(0.3)),
    "rouge_l 0.92, min 0.6": Scenario(Gate(metric="rouge_l", min=0.6), rarely_awful),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    tables: list[tuple[str, Mapping[str, Scenario | SetScenario], str]] = [
        ("At the limit: passes", AT_THE_LIMIT, "pass"),
        ("Fair: fails", FAIR, "fail"),
    ]
    for title, scenarios, verdict in [*tables, ("Clearly good: passes", CLEARLY_GOOD, "pass")]:
        print(f"| **{title}** | {' | '.join(f'{n:,}' for n in SIZES)} |")
        for name, scenario in scenarios.items():
            print(f"| {name} | {' | '.join(f'{scenario.shares(n, trials)[verdict]:.1%}' for n in SIZES)} |", flush=True)


if __name__ == "__main__":
    main()
