"""report.html: one page, with no script and nothing to fetch."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from eval.cascade.record import Calibration
from eval.cascade.stored import cascade_lines
from eval.records import side_of
from eval.report import charts
from eval.report.terminal import HEADINGS, STYLES, forgetting, gate_cells, length_change
from eval.results import GateResult, Results, Verdict, number, rows
from retort import __version__
from retort.config.schema import Config
from retort.io.console import printable
from retort.io.files import read_json, read_jsonl, write_text
from retort.privacy.findings import scope
from retort.privacy.outgoing import shareable
from retort.privacy.scrub import Scrubber
from retort.runs.folder import RunFolder
from retort.runs.history import History

WORST_ROWS = 6
SHOWN_CHARACTERS = 1200


@dataclass(frozen=True)
class Worst:
    """A gate's worst rows, each with the part about the other model if the gate has one."""

    name: str
    gate: GateResult
    rows: list[tuple[dict[str, Any], dict[str, Any] | None]]
    count: int


def write_report(
    folder: RunFolder,
    config: Config,
    title: str,
    results: Results,
    facts: Mapping[str, str],
    exports: Sequence[Any] = (),
    verdict: Verdict | None = None,
    comparison: Mapping[str, str] | None = None,
) -> None:
    """`verdict` is the run's, where an export has changed it."""
    history = History.read(folder.metrics) if folder.metrics.exists() else None
    data, teacher = (stage / "report.json" for stage in (folder.data, folder.teacher))
    scrubber = Scrubber(config.data.privacy, config.device)
    worst = [
        replace(each, rows=[tuple(shareable(list(pair), scrubber)) for pair in each.rows])
        for each in _worst(results, list(read_jsonl(folder.eval / "predictions.jsonl")))
    ]
    page = template("report.html.jinja").render(
        title=title,
        verdict=verdict or results.verdict,
        results=results,
        facts=facts,
        exports=exports,
        charts=charts,
        loss=charts.LossChart.of(history) if history else None,
        data=shareable(read_json(data), scrubber) if data.exists() else None,
        teacher=shareable(read_json(teacher), scrubber) if comparison else None,
        comparison=comparison,
        cascade=Calibration.stored(folder.cascade),
        cascade_lines=cascade_lines(folder, results),
        worst=worst,
        privacy=scope(config.data.privacy),
        version=__version__,
    )
    write_text(folder.report, page)


def verdict_table(title: str, verdict: Verdict | None, results: Results | None) -> str:
    """Returns the gates as HTML for a notebook."""
    rows = [gate_cells(name, gate) for name, gate in results.gates.items()] if results else []
    section = {"title": f"{verdict or 'No verdict'}: {title}", "headings": HEADINGS, "rows": rows}
    return template("tables.html.jinja").render(sections=[section], verdicts=STYLES)


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": number,
        "rows": rows,
        "forgetting": forgetting,
        "length_change": length_change,
        "excerpt": _excerpt,
        "count": "{:,}".format,
    }
    return environment.get_template(name)


def _worst(results: Results, predictions: Sequence[dict[str, Any]]) -> Iterator[Worst]:
    """Regressions against another model first, then the lowest scores. No row is shown twice."""
    shown: set[tuple[str, str]] = set()
    for name, gate in sorted(results.gates.items(), key=lambda item: (item[1].vs is None, item[1].verdict == "pass")):
        sign, key = 1 if gate.higher_is_better else -1, gate.score_key
        scored = [row for row in predictions if row["data"] == gate.data and row["scores"].get(key) is not None]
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
            yield Worst(name, gate, [(scored[at], others[at]) for at in chosen], regressions)


def _excerpt(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return printable(text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}")
