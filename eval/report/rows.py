"""The rows that a report shows: each gate's worst, and a few typical ones."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eval.records import side_of
from eval.results import WORST_FIRST, GateResult, Results
from eval.rows import TEST

WORST_ROWS, TYPICAL_ROWS = 6, 3


@dataclass(frozen=True)
class Shown:
    """Some of a gate's rows, each with the part about the other model if the gate has one."""

    name: str
    gate: GateResult
    rows: list[tuple[dict[str, Any], dict[str, Any] | None]]
    count: int = 0  # of the rows on which the other model is better


def worst_rows(results: Results, predictions: Sequence[dict[str, Any]]) -> Iterator[Shown]:
    """Regressions against another model first, then the lowest scores. No row is shown twice."""
    shown: set[tuple[str, str]] = set()
    for name, gate in sorted(
        results.gates.items(), key=lambda item: (WORST_FIRST.index(item[1].verdict), not item[1].vs)
    ):
        sign, key = 1 if gate.higher_is_better else -1, gate.score_key
        scored = _scored(gate, predictions)
        others = [side_of(row, gate.vs) if gate.vs else None for row in scored]
        ours = [sign * row["scores"][key] for row in scored]
        behind = [
            sign * other["scores"][key] - score if other and other["scores"][key] is not None else 0
            for other, score in zip(others, ours, strict=True)
        ]
        # Rows that are all equally poor, or no worse than the other model's, still show why a gate didn't pass.
        best = max(ours, default=0)
        is_poor = gate.verdict == "fail" or (gate.verdict != "pass" and best != max(sign, 0))
        ranked = [
            (-behind[at], score, at)
            for at, score in enumerate(ours)
            if behind[at] > 0 or is_poor or (score < best and not (gate.vs and gate.verdict == "pass"))
        ]
        if any(score < best for score in ours):
            ranked = [rank for rank in ranked if rank[0] < 0 or rank[1] < best]
        unseen = (rank for rank in ranked if (gate.data, scored[rank[2]]["id"]) not in shown)
        chosen, regressions = [at for *_, at in heapq.nsmallest(WORST_ROWS, unseen)], sum(gap > 0 for gap in behind)
        shown |= {(gate.data, scored[at]["id"]) for at in chosen}
        if chosen or (gate.vs and scored and not regressions):
            yield Shown(name, gate, [(scored[at], others[at]) for at in chosen], regressions)


def typical_rows(results: Results, predictions: Sequence[dict[str, Any]], worst: Sequence[Shown]) -> Iterator[Shown]:
    """Yields the answers around the median score, by the gate that says most about the test rows."""
    shown = {row["id"] for each in worst for row, _ in each.rows}
    for name, gate in sorted(results.gates.items(), key=lambda item: (item[1].data != TEST, item[1].metric == "stops")):
        ranked = sorted(_scored(gate, predictions), key=lambda row: row["scores"][gate.score_key])
        outwards = sorted(range(len(ranked)), key=lambda at: abs(at - len(ranked) / 2))
        rows = [ranked[at] for at in outwards if "prediction" in ranked[at] and ranked[at]["id"] not in shown]
        if chosen := rows[:TYPICAL_ROWS]:
            yield Shown(name, gate, [(row, side_of(row, gate.vs) if gate.vs else None) for row in chosen])
            return


def _scored(gate: GateResult, predictions: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in predictions if row["data"] == gate.data and row["scores"].get(gate.score_key) is not None]
