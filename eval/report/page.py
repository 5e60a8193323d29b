"""report.html: one page, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from eval.cascade.record import Calibration
from eval.cascade.stored import cascade_lines
from eval.report import charts
from eval.report.findings import Findings, weak_slices
from eval.report.rows import typical_rows, worst_rows
from eval.report.terminal import HEADINGS, STYLES, forgetting, gate_cells, length_change
from eval.results import Results, Verdict, number, rows
from retort import __version__
from retort.config.schema import Config
from retort.io.console import printable
from retort.io.files import read_json, read_jsonl, write_text
from retort.privacy.findings import scope
from retort.privacy.outgoing import sharing
from retort.runs.folder import RunFolder
from retort.runs.history import History

SUSPECTS_SHOWN = 5
SHOWN_CHARACTERS = 1200


def write_report(
    folder: RunFolder,
    config: Config,
    title: str,
    results: Results,
    facts: Mapping[str, str],
    findings: Findings,
    exports: Sequence[Any] = (),
    verdict: Verdict | None = None,
    comparison: Mapping[str, str] | None = None,
) -> None:
    """`verdict` is the run's, where an export has changed it."""
    history = History.read(folder.metrics) if folder.metrics.exists() else None
    data, teacher = (stage / "report.json" for stage in (folder.data, folder.teacher))
    stored = read_json(data) if data.exists() else {}
    counts = stored.pop("labels", {})
    share = sharing(config, {*findings.labels, *counts})
    predictions = list(read_jsonl(folder.eval / "predictions.jsonl"))
    worst = list(worst_rows(results, predictions))
    worst, typical = (
        [replace(each, rows=[tuple(share(list(pair))) for pair in each.rows]) for each in some]
        for some in (worst, typical_rows(results, predictions, worst))
    )
    page = template("report.html.jinja").render(
        title=title,
        verdict=verdict or results.verdict,
        results=results,
        facts={**facts, **({"Date": results.date} if results.date else {})},
        findings=findings,
        steps=[replace(step, evidence=share(step.evidence)) for step in findings.steps],
        suspects=share([row | {"key": ""} for row in findings.suspects[:SUSPECTS_SHOWN]]),
        weak=weak_slices(results),
        typical=typical,
        exports=exports,
        charts=charts,
        loss=charts.LossChart.of(history) if history else None,
        data=share(stored),
        labels=share([[label, count] for label, count in counts.items()]),
        teacher=share(read_json(teacher)) if comparison else None,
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
    rows = [gate_cells(name, gate) for name, gate in results.worst_first.items()] if results else []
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


def _excerpt(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return printable(text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}")
