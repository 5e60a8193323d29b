"""The cascade of a finished run, and how a cascade did on the test rows."""

from pathlib import Path

from eval.cascade.calibrate import teacher_digest
from eval.cascade.record import Calibration
from eval.records import side_of
from eval.results import Results
from eval.rows import TEST
from eval.shown import CASCADE
from eval.teacher import stored_teacher
from retort.config.schema import Config
from retort.errors import InputError
from retort.inference.cascade import STUDENT, Cascade
from retort.inference.models import Model
from retort.io.console import say
from retort.io.files import read_jsonl
from retort.model.device import Device
from retort.runs.stored import StoredRun


def calibration_of(name: str) -> Calibration | None:
    """Returns the calibration of the run that `name` is. Its model and its exports are the student alone."""
    if not (run := StoredRun.around(name)) or not run.is_cascade(name):
        return None
    calibration = Calibration.stored(run.checked(run.cascade))
    if not calibration or calibration.margin != run.settings()["cascade"]["margin"]:
        raise InputError(f"{run.cascade} is missing or out of date. Run the training command again to calibrate.")
    return calibration


def stored_cascade(student: Model, calibration: Calibration, config: Config, device: Device) -> Cascade:
    teacher = calibration.fallback or stored_teacher(config, device, student.run)
    if not teacher or teacher_digest(teacher) != calibration.teacher_digest:
        raise InputError(
            f"The cascade was calibrated with another teacher, or {calibration.teacher} has changed since. "
            f"Run the training command again, or ask the student alone as {student.name}/model."
        )
    unsure = f"get the answer {teacher}" if isinstance(teacher, str) else f"go to {teacher.model.name}"
    say("cascade", f"At a margin of {calibration.margin * 100:g}%, prompts that the student is unsure of {unsure}.")
    return Cascade(student.name, student, teacher, calibration.threshold, calibration.max_new_tokens)


def cascade_lines(run: StoredRun, results: Results) -> list[str]:
    """Returns what the terminal, the report and the model card say of a run's cascade, if it has one."""
    if not (calibration := Calibration.stored(run.cascade)):
        return []
    return [*calibration.summary, *filter(None, [_on_test_rows(run.eval, results, calibration)])]


def _on_test_rows(folder: Path, results: Results, calibration: Calibration) -> str | None:
    """Says how many test rows the student kept, and how many of those it lost. `folder` holds the results."""
    if not (gate := results.shown.get(CASCADE)):
        return None
    key, rows, kept, lost = gate.score_key, 0, 0, 0
    for row in read_jsonl(folder / "predictions.jsonl"):
        if row["data"] == TEST and row["scores"].get(key) is not None:
            theirs = side_of(row, str(gate.vs))["scores"][key] if calibration.teacher else None
            is_excused = theirs is not None and theirs < calibration.min_score
            rows, kept = rows + 1, kept + (is_kept := row["answered_by"] == STUDENT)
            lost += is_kept and row["scores"][key] < calibration.min_score and not is_excused
    if not rows:
        return None
    return f"Of {rows:,} test rows, the student answered {kept / rows:.1%}, and kept and got wrong {lost / rows:.1%}."
