"""The verdict for the terminal, for a model card and for W&B."""

import io
import re
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from eval.report.findings import Findings, NextStep, weak_slices
from eval.results import Cost, GateResult, Results
from retort.io.console import console, printable, say
from retort.runs.stored import StoredRun

STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_PLAIN_LABEL = re.compile(r"(?!(?:.*\d){5})[\w /()+-]{1,40}")
CONFUSIONS_SHOWN = 3
HEADINGS = ("gate", "needs", "value", "95% interval", "rows", "verdict")


def gates_text(results: Results | None) -> str:
    return plain_text(_gates_table(results)) if results else ""


def plain_text(table: Table) -> str:
    Console(file=(text := io.StringIO()), width=console.width, color_system=None, force_jupyter=False).print(table)
    return text.getvalue()


def _gates_table(results: Results) -> Table:
    table = Table(*HEADINGS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, result in results.worst_first.items():
        *cells, verdict = gate_cells(name, result)
        table.add_row(*(Text(printable(cell), overflow="fold") for cell in cells), Text(verdict, STYLES[verdict]))
    return table


def show_gates(results: Results) -> None:
    console.print(_gates_table(results))
    for name, result in results.worst_first.items():
        for remark in result.remarks():
            say("gate", f"{name}: {remark}")
    if weak := weak_slices(results):
        say("weak", weak, "yellow")
    if "forgetting" in results.shown:
        say("replay", forgetting(results.shown["forgetting"]))
    if "length" in results.shown:
        say("length", length_change(results.shown["length"]))
    if (cost := results.cost.get("model")) and cost.p50 is not None:
        speed = f"; {cost.tokens_per_second:,.1f} tokens/s" if cost.tokens_per_second else ""
        say("cost", f"tokens an answer: {_percentiles(cost)}{speed}")


def show_findings(findings: Findings, run: StoredRun) -> None:
    if (mistakes := findings.mistakes) and mistakes.no_label:
        say("labels", mistakes.outside_labels)
    if mistakes and (repeated := [str(each) for each in mistakes.confusions[:CONFUSIONS_SHOWN] if each.count > 1]):
        say("confused", "; ".join(repeated))
    if findings.suspects:
        say("suspects", f"Training rows that may be wrong: {len(findings.suspects):,}, in {run.suspects}")
    for text in filter(None, [findings.trend, findings.curve.summary if findings.curve else ""]):
        say("curve", text)


def show_steps(steps: Sequence[NextStep]) -> None:
    for number, step in enumerate(steps, 1):
        say("next" * (number == 1), f"{number}. {step.action}. {step.evidence}")
        say("", f"   {step.command}", "bold")


def forgetting(result: GateResult) -> str:
    change = f"{result.change_text}, or {result.value_text} ({result.interval_text})"
    return f"Loss on {result.n:,} held-out general rows: {change}."


def length_change(result: GateResult) -> str:
    return f"Mean tokens in an answer: {result.change_text}, or {result.value_text} ({result.interval_text})."


def show_verdict(verdict: str, note: str) -> None:
    say("verdict", verdict.upper(), STYLES[verdict])
    if note:
        say("", note, "yellow")


def markdown_table(results: Results) -> str:
    rows = [HEADINGS, ["---"] * len(HEADINGS), *(gate_cells(name, result) for name, result in results.gates.items())]
    table = "\n".join(f"| {' | '.join(map(markdown, row))} |" for row in rows)
    remarks = [
        f"- {markdown(f'{name}: {remark}')}" for name, gate in results.gates.items() for remark in gate.remarks(0)
    ]
    if "forgetting" in results.shown:
        remarks.append(f"- {forgetting(results.shown['forgetting'])}")
    if "length" in results.shown:
        remarks.append(f"- {length_change(results.shown['length'])}")
    if (cost := results.cost.get("model")) and cost.p50 is not None:
        remarks.append(f"- Tokens an answer: {_percentiles(cost)}")
    return "\n\n".join(filter(None, [table, "\n".join(remarks), results.note]))


def markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(text.split()))


def figures(results: Results, prefix: str = "") -> dict[str, Any]:
    """Flat, for W&B's summary. A slice goes by its number unless its name is a plain label."""
    found: dict[str, Any] = {"verdict": results.verdict}
    for name, result in results.gates.items():
        found |= {f"gates/{name}/{key}": getattr(result, key) for key in ("verdict", "value", "low", "high", "n")}
        for number, (part, figure) in enumerate(result.slices.items(), 1):
            found[f"gates/{name}/slices/{part if _PLAIN_LABEL.fullmatch(part) else number}"] = figure.value
    found |= {f"shown/{name}": result.value for name, result in results.shown.items() if not result.slices}
    for name, cost in results.cost.items():
        found |= {f"cost/{name}/{key}": value for key, value in vars(cost).items()}
    return {prefix + key: value for key, value in found.items()}


def _percentiles(cost: Cost) -> str:
    return f"p50 {cost.p50:,g}, p95 {cost.p95:,g}, p99 {cost.p99:,g}"


def gate_cells(name: str, result: GateResult) -> list[str]:
    value = result.value_text + (f"\n({result.change_text})" if result.change_text else "")
    return [
        name,
        f"{result.measure}\n{result.requirement}",
        value,
        result.interval_text,
        f"{result.n:,}",
        result.verdict,
    ]
