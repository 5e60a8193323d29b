"""Several runs in turn, ranked on their validation rows. Test rows decide each verdict, and never the ranking."""

import math
import re
import traceback
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rich import box
from rich.table import Table

from retort.config.schema import Config
from retort.distributed import process_group
from retort.errors import Exit, InputError, RetortError, Stopped
from retort.io.console import complain, console, printable, say
from retort.io.files import digest, explaining_full_disk, file_digest, is_complete, read_json
from retort.model.provenance import Provenance
from retort.runs.folder import RunFolder
from retort.runs.history import History
from train.pipeline import Job

LONGEST_NAME = 100
WORST_FIRST = (Exit.BROKE, Exit.BAD_INPUT, Exit.NOT_PASSED, Exit.DONE)


@dataclass(frozen=True)
class Trial:
    label: str
    exit_code: Exit
    folder: RunFolder | None

    @property
    def is_trained(self) -> bool:
        return bool(self.folder and is_complete(self.folder.model))

    @property
    def loss(self) -> float:
        best = History.read(self.folder.metrics).best if self.folder and self.is_trained else None
        return float(best["validation_loss"]) if best else math.inf

    @property
    def result(self) -> str:
        if self.folder and self.exit_code in (Exit.DONE, Exit.NOT_PASSED):
            return str(read_json(self.folder.status)["state"])
        return "broke" if self.exit_code == Exit.BROKE else "refused"


def sweep(configs: Mapping[str, Config]) -> Exit:
    """The configs come by the settings that tell them apart."""
    if any(config.data.validation == 0 for config in configs.values()):
        raise InputError("A sweep is ranked on validation rows, so data.validation can't be 0.")
    if len({(config.device, config.devices) for config in configs.values()}) > 1:
        raise InputError("A sweep's runs share their devices, so device and devices take one value each.")
    trials: list[Trial] = []
    for number, (label, config) in enumerate(configs.items(), 1):
        say("sweep", f"{number} of {len(configs)}: {label}", "bold")
        trials.append(_try(label, config, taken={trial.folder.path for trial in trials if trial.folder}))
        if process_group.current().has_lost_rank:
            complain(f"The ranks have lost each other, so the sweep ends with {len(configs) - number} runs not begun.")
            break
    if not next(iter(configs.values())).dry_run:
        _show(sorted(trials, key=lambda trial: trial.loss))
    return min((trial.exit_code for trial in trials), key=WORST_FIRST.index)


def _try(label: str, config: Config, taken: Collection[Path]) -> Trial:
    job = None
    try:
        with explaining_full_disk():
            job = Job.of(replace(config, out=config.out and str(Path(config.out, _folder_name(label)))))
            if job.folder.path in taken:  # by a run with the same weights, whose gates or exports may differ
                job = Job.of(replace(config, out=f"{job.folder.path}-{digest(label)[:4]}"))
            return Trial(label, job.run(), job.folder)
    except Stopped:
        raise
    except Exception as error:
        complain(str(error) if isinstance(error, RetortError) else traceback.format_exc())
        return Trial(label, getattr(error, "exit_code", Exit.BROKE), job.folder if job else None)


def _folder_name(label: str) -> str:
    name = re.sub(r"[^\w.+-]", "_", label.replace("=", "-"))[:LONGEST_NAME]
    return f"{name}-{digest(label)[:4]}"


def _show(ranked: list[Trial]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("rank", "settings", "validation loss", "verdict", "folder"):
        table.add_column(heading, overflow="fold")
    for rank, trial in enumerate(ranked, 1):
        place, loss = (str(rank), f"{trial.loss:.4f}") if math.isfinite(trial.loss) else ("", "")
        folder = str(trial.folder.path) if trial.folder and trial.folder.path.exists() else ""
        table.add_row(place, printable(trial.label), loss, trial.result, printable(folder))
    console.print(table)
    if len({_yardstick(trial.folder) for trial in ranked if trial.folder and trial.is_trained}) > 1:
        say("sweep", "These runs differ in their validation rows or tokens, so their losses don't compare.", "yellow")


def _yardstick(folder: RunFolder) -> tuple[str, str | None]:
    rows = (folder.teacher if is_complete(folder.teacher) else folder.data) / "validation.jsonl"
    provenance = Provenance.read(folder.model)
    return file_digest(rows), provenance.tokenizer_fingerprint if provenance else None
