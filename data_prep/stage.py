"""The prepare stage: read → clean → scrub → dedupe → split."""

from collections import Counter

from data_prep import drop, seen
from data_prep.assign import assign
from data_prep.intake import Intake, max_length_of
from data_prep.prepared import CALIBRATION, PARTS, Part, Prepared, Rejection
from data_prep.report import build_report, show_report
from data_prep.screen import Row, Screener
from data_prep.spool import Selection
from retort.config.schema import Config, DataConfig
from retort.errors import InputError
from retort.model.base import BaseModel
from retort.runs.folder import RunFolder


def prepare(config: Config, base: BaseModel, folder: RunFolder) -> Prepared:
    """The data stored in `folder` if it is sound, else the data prepared anew. Nothing is written."""
    if folder.is_sound(folder.data):
        prepared = Prepared.load(folder.data, base.encoder)
    else:
        prepared = prepare_anew(
            config.data,
            base,
            config.seed,
            needs_answers=not config.teacher.is_set,
            device=config.device,
            calibration=config.cascade.share,
            objective=config.objective,
            inherited=seen.inherited(base),
        )
    show_report(prepared.report)
    return prepared


def prepare_anew(
    data: DataConfig,
    base: BaseModel,
    seed: int,
    *,
    needs_answers: bool = True,
    drops_long_rows: bool = False,
    device: str = "auto",
    calibration: float = 0,
    objective: str = "sft",
    inherited: seen.Hashes = seen.NONE,
) -> Prepared:
    """No row whose hash is among the `inherited` is held out."""
    screener = Screener(data, base, max_length_of(data, base), needs_answers, device, objective, inherited)
    intake = Intake(screener, base.context_length).run(drops_long_rows)
    parts: dict[str, list[Row]] = {name: [] for name in (*PARTS, *[CALIBRATION] * bool(calibration))}
    shares = data.shares | {CALIBRATION: calibration}
    for placed in assign(intake.rows, intake.examples, data, shares, seed) if intake.rows else ():
        if placed.place in parts:
            parts[placed.place].append(placed.row)
        else:
            match = placed.match and f"{placed.match.file}:{placed.match.line}"
            intake.rejected.append(Rejection(placed.row.file, placed.row.line, placed.place, match or None))
    if listed := drop.listed_rows(parts["train"], intake):  # after the split, so that the same rows are held out
        intake.rejected += [Rejection(r.file, r.line, drop.REASON) for r in parts["train"] if r.index in listed]
        parts["train"] = [row for row in parts["train"] if row.index not in listed]
    _refuse_empty(parts, intake)
    train, validation, test = (_part(parts[name], intake) for name in PARTS)
    rejected = sorted(intake.rejected, key=lambda rejection: (rejection.file, rejection.line))
    changed = sorted((row for rows in parts.values() for row in rows if row.replaced), key=lambda row: row.index)
    scrubbed = [{"id": f"{row.file}:{row.line}", "kinds": list(row.replaced)} for row in changed]
    split_off = (
        {CALIBRATION: [intake.examples[row.index].as_row() for row in parts[CALIBRATION]]} if calibration else {}
    )
    report = build_report(intake, parts, train.labels)
    return Prepared(train, validation, test, rejected, report, {"scrubbed": scrubbed} | split_off)


def _part(rows: list[Row], intake: Intake) -> Part:
    """A document gives way to its windows."""
    indices = [row.index + at for row in rows for at in (range(1, len(row.windows) + 1) if row.windows else [0])]
    lengths = [length for row in rows for length in row.windows or [row.length]]
    return Part(Selection(intake.examples, indices), Selection(intake.encoded, indices), lengths)


def _refuse_empty(parts: dict[str, list[Row]], intake: Intake) -> None:
    wanted = [name for name in ("train", "test", "validation") if name != "validation" or intake.data.validation]
    if (empty := next((name for name in wanted if not parts[name]), None)) is None:
        return
    reasons = Counter(rejection.reason for rejection in intake.rejected).most_common()
    aside = f" Set aside: {', '.join(f'{count:,} {reason}' for reason, count in reasons)}." if reasons else ""
    remedy = "Add rows, or set data.validation=0." if empty == "validation" else "Add rows that differ from the others."
    if inherited := sum(row.is_inherited for row in intake.rows):
        remedy = f"The weights in model.name were trained on {inherited:,} of them, which can't be held out. {remedy}"
    elif any(row.windows for row in intake.rows):
        remedy = f"A document stays whole, so split a single file into several, as by chapter. {remedy}"
    key = f"{intake.data.SECTION}.path: " * (intake.data.SECTION != "data")
    raise InputError(
        f"{key}No {empty} rows are left of the {intake.read:,} read; related rows stay together.{aside} {remedy}"
    )
