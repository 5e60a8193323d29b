"""How often the gates pass and fail simulated models whose true scores are known.

python scripts/simulate_gates.py
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from eval.gates import Mark, NamedGate
from eval.intervals import Scores
from eval.metrics.registry import METRICS
from eval.verdicts import Evidence, Marks, decide
from retort.config import Gate

SIZES = (30, 200, 2000)
Draw = Callable[[Generator, int], Scores]


@dataclass(frozen=True)
class Scenario:
    gate: Gate
    ours: Draw
    theirs: Draw | None = None
    twins: int = 1  # rows a group, all scoring alike
    slices: int = 1

    def shares(self, n: int, trials: int) -> dict[str, float]:
        chance, groups = np.random.default_rng(n), np.arange(n) // self.twins
        named = NamedGate("simulated", self.gate, METRICS[self.gate.metric], None)
        slices = [str(row % self.slices) for row in range(n)] if self.gate.by else None

        def marks(draw: Draw) -> Marks:
            return Marks([Mark(score) for score in draw(chance, n)[groups].tolist()], [False] * n)

        verdicts = Counter(
            decide(
                named, Evidence("test", groups, marks(self.ours), marks(self.theirs) if self.theirs else None, slices)
            ).verdict
            for _ in range(trials)
        )
        return {verdict: verdicts[verdict] / trials for verdict in ("pass", "fail")}


def right(share: float) -> Draw:
    return lambda chance, n: (chance.random(n) < share).astype(float)


def rarely_awful(chance: Generator, n: int) -> Scores:
    """Its mean is 0.9188."""
    return np.where(chance.random(n) < 0.08, 0.2 * chance.random(n), 1 - 0.02 * chance.random(n))


def classifier_loss(chance: Generator, n: int) -> Scores:
    """Its mean is 0.2576."""
    return np.where(chance.random(n) < 0.12, chance.exponential(2, n), chance.exponential(0.02, n))


def long_tailed(chance: Generator, n: int) -> Scores:
    return chance.lognormal(0, 1, n)


ACCURATE, EVEN = Gate(metric="exact_match", min=0.85), Gate(metric="exact_match", by=("group",), max_gap=0.05)
AT_THE_LIMIT = {
    "exact_match, min": Scenario(ACCURATE, right(0.85)),
    "the same, in twin groups of 5": Scenario(ACCURATE, right(0.85), twins=5),
    "exact_match, vs with margin": Scenario(
        Gate(metric="exact_match", vs="base", margin=0.05), right(0.9), right(0.95)
    ),
    "exact_match, max_gap": Scenario(
        Gate(metric="exact_match", by=("group",), max_gap=0.3),
        lambda chance, n: (chance.random(n) < np.resize([0.95, 0.65], n)).astype(float),
        slices=2,
    ),
    "rouge_l, rarely awful": Scenario(Gate(metric="rouge_l", min=0.9188), rarely_awful),
    "loss of a classifier": Scenario(Gate(metric="loss", max=0.2576), classifier_loss),
    "loss, log-normal": Scenario(Gate(metric="loss", max=math.exp(0.5)), long_tailed),
    "loss, vs an equal model": Scenario(Gate(metric="loss", vs="base"), long_tailed, long_tailed),
    "tokens, p95": Scenario(Gate(metric="tokens", percentile=95, max=math.exp(1.644854)), long_tailed),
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
    tables = [("At the limit: passes", AT_THE_LIMIT, "pass"), ("Fair: fails", FAIR, "fail")]
    for title, scenarios, verdict in [*tables, ("Clearly good: passes", CLEARLY_GOOD, "pass")]:
        print(f"| **{title}** | {' | '.join(f'{n:,}' for n in SIZES)} |")
        for name, scenario in scenarios.items():
            print(f"| {name} | {' | '.join(f'{scenario.shares(n, trials)[verdict]:.1%}' for n in SIZES)} |", flush=True)


if __name__ == "__main__":
    main()
