"""What an evaluation leaves on disk: gates.json, junit.xml, and predictions.jsonl with every row's scores."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from data_prep.labels import answer_of
from data_prep.readers.records import cell
from eval.gates import BASE
from eval.metrics import Outcome, Score
from eval.plan import PlannedGate
from eval.results import Agreement, GateResult, Results, rows
from eval.rows import REFERENCES, TEST
from eval.verdicts import GateScores
from retort.config.schema import as_plain
from retort.inference.cascade import CascadePrediction
from retort.io.console import printable
from retort.io.files import atomic_write, write_json, write_jsonl, write_text
from retort.privacy.outgoing import shareable
from retort.privacy.scrub import Scrubber
from retort.tokenization.replies import with_calls

FAILING_ROWS_LISTED = 50


@dataclass(frozen=True)
class ScoredGate:
    gate: PlannedGate
    outcomes: Sequence[Sequence[Outcome]]  # the model's, then the other's
    gate_scores: GateScores
    agreement: Agreement | None


def with_stand_ins(results: Results, scored_gates: Sequence[ScoredGate], scrubber: Scrubber) -> Results:
    """Scrubs the texts that came from rows: slices' names, reasons and notes."""
    sliced = [(each.gate.named.gate.by, each.gate.slices or ()) for each in scored_gates]
    sliced += [((results.breakdown.by,), list(results.breakdown.slices))] if results.breakdown else []
    columns = {
        cell: column
        for by, names in sliced
        for name in set(names)
        for column, cell in zip(by, name.split(" / ", len(by) - 1), strict=True)
    }
    gates = [*results.gates.values(), *results.shown.values()]
    texts = [*sorted(columns), *(text for gate in gates for text in (*gate.slices, *gate.reasons, *gate.notes))]
    new = dict(zip(texts, shareable(texts, scrubber, dict(sorted(columns.items()))), strict=True))

    def renamed(named: dict[str, Any]) -> dict[str, Any]:
        """Two dates may be cut to one year."""
        found: dict[str, Any] = {}
        for at, (name, value) in enumerate(named.items(), 1):
            found[f"{new[name]} ({at})" if new[name] in found else new[name]] = value
        return found

    def scrubbed(gate: GateResult) -> GateResult:
        notes = tuple(new[note] for note in gate.notes)
        return replace(gate, notes=notes, reasons=renamed(gate.reasons), slices=renamed(gate.slices))

    return replace(
        results,
        gates={name: scrubbed(gate) for name, gate in results.gates.items()},
        shown={name: scrubbed(gate) for name, gate in results.shown.items()},
        breakdown=(by := results.breakdown) and replace(by, slices=renamed(by.slices), weak=renamed(by.weak)),
    )


def store(results: Results, scored_gates: Sequence[ScoredGate], folder: Path, scrubber: Scrubber) -> None:
    """predictions.jsonl is the user's own record, and has the rows as they are. The other files can be shared."""
    with atomic_write(folder) as partial:
        write_jsonl(partial / "predictions.jsonl", _predictions(scored_gates))
        write_text(partial / "junit.xml", _junit(results, scored_gates, scrubber))
        write_json(partial / "gates.json", as_plain(results))


def side_of(row: dict[str, Any], other: str) -> dict[str, Any]:
    """The part of a row of predictions.jsonl that is about another model."""
    side: dict[str, Any] = (
        row.setdefault(BASE, {}) if other == BASE else row.setdefault("others", {}).setdefault(other, {})
    )
    return side


def _predictions(scored_gates: Sequence[ScoredGate]) -> list[dict[str, Any]]:
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for each in sorted(scored_gates, key=lambda each: (each.gate.rows.name != TEST, bool(each.gate.rows.source))):
        data, key, other = each.gate.rows.name, each.gate.named.score_key, each.gate.other
        for at, outcome in enumerate(each.outcomes[0]):
            reference = with_calls(outcome.reference, outcome.expected_calls)
            about = {
                "id": outcome.example.id,
                "data": data,
                **_previous_turn(outcome),
                "prompt": outcome.prompt[-1]["content"] if outcome.prompt else "",
                "reference": reference,
            }
            if outcome.example.rejected:
                about["rejected"] = answer_of(outcome.example.sides()[1])
            row = found.setdefault((data, outcome.example.id), about)
            if each.gate.named.metric.pools_references and isinstance(more := cell(outcome.meta, REFERENCES), list):
                row[REFERENCES] = more
            _add(row, key, outcome, each.gate_scores.ours.rows[at])
            if other and each.gate_scores.theirs:
                _add(side_of(row, other.name), key, each.outcomes[1][at], each.gate_scores.theirs.rows[at])
    return list(found.values())


def _previous_turn(outcome: Outcome) -> dict[str, str]:
    """The assistant's question may show what a prompt is, such as a date of birth, so the report's scrub needs it."""
    has_one = len(outcome.prompt) > 1 and outcome.prompt[-2]["role"] == "assistant"
    return {"previous": outcome.prompt[-2]["content"]} if has_one else {}


def _add(row: dict[str, Any], key: str, outcome: Outcome, score: Score) -> None:
    if answer := outcome.prediction:
        row |= {
            "prediction": with_calls(answer.text, answer.tool_calls),
            "stopped": answer.stopped,
            "tokens": answer.tokens,
        }
    if isinstance(answer, CascadePrediction):
        row |= {"answered_by": answer.answered_by, "confidence": answer.confidence}
        row |= {"note": answer.note} if answer.note else {}
    row.setdefault("scores", {})[key] = score.value if score.value is not None and math.isfinite(score.value) else None
    if score.reasons:
        row.setdefault("reasons", {})[key] = list(score.reasons)


def _junit(results: Results, scored_gates: Sequence[ScoredGate], scrubber: Scrubber) -> str:
    """An inconclusive gate is a failure here, since CI systems let a skipped test through."""

    def text(value: str) -> str:
        return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", printable(value))

    failures = sum(result.verdict != "pass" for result in results.gates.values())
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name="gates", tests=str(len(results.gates)), failures=str(failures), errors="0"
    )
    for (name, result), each in zip(results.gates.items(), scored_gates, strict=False):
        case = ElementTree.SubElement(suite, "testcase", classname="gates", name=text(name))
        figure = f"{result.measure} is {result.value_text} (interval {result.interval_text}, {rows(result.n)})"
        summary = text(f"{figure}; it needs to be {result.requirement}")
        if result.verdict == "pass":
            ElementTree.SubElement(case, "system-out").text = summary
            continue
        named = zip(each.gate.rows.examples, each.gate_scores.ours.rows, strict=True)
        failing = [f"{example.id}: {'; '.join(score.reasons)}" for example, score in named if score.reasons]
        details = text("\n".join([*result.remarks(0), *shareable(failing[:FAILING_ROWS_LISTED], scrubber)]))
        ElementTree.SubElement(case, "failure", type=result.verdict, message=summary).text = details
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
