"""A comparison of runs as tables: for the terminal, for a notebook, and as one page with the loss curves."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box, filesize
from rich.table import Table
from rich.text import Text

from data_prep.readers.records import as_text as cell_text
from eval.cascade.record import Calibration
from eval.report import charts
from eval.report.page import template
from eval.report.terminal import STYLES, plain_text
from eval.results import number
from retort import __version__
from retort.config.schema import PrivacyConfig
from retort.io.console import printable
from retort.io.files import unwritable, write_text
from retort.privacy.outgoing import shareable
from retort.privacy.scrub import Scrubber

if TYPE_CHECKING:
    from eval.compare import GateComparison, RunComparison

LONGEST_SETTING = 80  # characters
# These may hold private values in a form that no scrub would know.
PRIVATE_SETTINGS = (
    ".privacy.allow",
    ".privacy.replace",
    ".privacy.patterns",
    "data.only",
    "data.exclude",
    ".request",
    ".rules",
)


@dataclass(frozen=True)
class Section:
    title: str
    headings: list[str]
    rows: list[list[str]]


def sections(comparison: "RunComparison", is_shared: bool = False) -> list[Section]:
    runs, first = comparison.runs, comparison.runs[0].name
    overview = [
        [
            run.name,
            run.verdict or "none",
            "" if run.validation_loss is None else f"{run.validation_loss:.4f}",
            f"{len(run.history.rows):,}",
            str(timedelta(seconds=round(run.seconds))),
            f"{run.history.tokens_per_second():,.0f}",
            filesize.decimal(run.weight_bytes),
        ]
        for run in runs
    ]
    found = [
        Section(
            "Runs", ["run", "verdict", "validation loss", "steps", "training time", "tokens/s", "weights"], overview
        )
    ]
    calibrations = {run.name: each for run in runs if (each := Calibration.stored(run.run.cascade))}
    if calibrations:
        shares = [[name, f"{c.margin:.1%}", f"{1 - c.chosen.teacher_share:.1%}"] for name, c in calibrations.items()]
        found.append(Section("Gated as cascades", ["run", "margin", "answered by the student"], shares))
    if comparison.settings:
        rows = [
            [key, *(_setting(key, value, is_shared) for value in values)] for key, values in comparison.settings.items()
        ]
        rows = shareable(rows, Scrubber(PrivacyConfig(), "cpu")) if is_shared else rows
        rows = [
            [cell if len(cell) <= LONGEST_SETTING else cell[:LONGEST_SETTING] + "…" for cell in row] for row in rows
        ]
        found.append(Section("Settings that differ", ["setting", *(run.name for run in runs)], rows))
    for name, results in comparison.gates.items():
        rows = [[run.name, *_gate_cells(each)] for run, each in zip(runs, results, strict=True) if each]
        headings = ["run", "needs", "score", "verdict", f"less {first}", "95% interval", "rows"]
        found.append(Section(f"Gate {name}", headings, rows))
    return found


def tables(comparison: "RunComparison") -> list[Table]:
    found = []
    for section in sections(comparison):
        table = Table(
            title=Text(printable(section.title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
        )
        for heading in section.headings:
            table.add_column(Text(printable(heading)), overflow="fold")
        for row in section.rows:
            table.add_row(*(Text(printable(cell), STYLES.get(cell, "")) for cell in row))
        found.append(table)
    return found


def as_text(comparison: "RunComparison") -> str:
    return "".join(map(plain_text, tables(comparison)))


def as_html(comparison: "RunComparison") -> str:
    return template("tables.html.jinja").render(sections=sections(comparison, is_shared=True), verdicts=STYLES)


def write_page(comparison: "RunComparison", path: Path) -> None:
    page = template("comparison.html.jinja").render(
        sections=sections(comparison, is_shared=True),
        verdicts=STYLES,
        curves=list(
            zip(comparison.runs, charts.LossChart.overlaid([run.history for run in comparison.runs]), strict=True)
        ),
        charts=charts,
        version=__version__,
    )
    try:
        write_text(path, page)
    except OSError as error:
        raise unwritable("out", path, error) from None


def _setting(key: str, value: Any, is_shared: bool) -> str:
    if value in (None, []):
        return "not set"
    return "not shown" if is_shared and any(part in key for part in PRIVATE_SETTINGS) else cell_text(value)


def _gate_cells(compared: "GateComparison") -> list[str]:
    result, difference = compared.result, compared.difference
    paired = [difference.value_text, difference.interval_text] if difference else [compared.why_unpaired, ""]
    return [f"{result.measure} {result.requirement}", number(compared.score), result.verdict, *paired, f"{result.n:,}"]
