"""Several runs in turn, ranked on their validation rows. Test rows decide each verdict, and never the ranking."""

import math
import os
import re
import traceback
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from eval.compare import RunComparison
from eval.report.comparison import tables
from retort.config.schema import Config
from retort.distributed import process_group
from retort.errors import Exit, InputError, RetortError, Stopped
from retort.io.console import complain, console, printable, say
from retort.io.files import digest, explaining_full_disk, file_digest, is_complete, read_json
from retort.model.provenance import Provenance
from retort.runs.folder import RunFolder
from retort.runs.history import ERROR, LOSS, History
from train.pipeline import Job

LONGEST_NAME = 100
WORST_FIRST = (Exit.BROKE, Exit.BAD_INPUT, Exit.NOT_PASSED, Exit.DONE)


@dataclass(frozen=True)
class Trial:
    label: str
    own_exit_code: Exit | None  # None for a run that another task does
    folder: RunFolder | None

    @property
    def exit_code(self) -> Exit:
        """Returns STOPPED for a run that has not ended."""
        if self.own_exit_code is None and self.folder:
            with suppress(OSError, ValueError):
                status = read_json(self.folder.status)
                return Exit.STOPPED if status["state"] in ("prepared", "answered") else Exit(status["exit_code"])
        return Exit.STOPPED if self.own_exit_code is None else self.own_exit_code

    @property
    def has_ended(self) -> bool:
        return self.exit_code != Exit.STOPPED

    @property
    def is_trained(self) -> bool:
        return bool(self.folder and is_complete(self.folder.model))

    @cached_property
    def best(self) -> dict[str, Any]:
        """The kept step's row of metrics.jsonl, which is empty if there is none."""
        return (History.read(self.folder.metrics).best if self.folder and self.is_trained else None) or {}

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
    task = _array_task(len(configs))
    trials: list[Trial] = []
    for number, (label, config) in enumerate(configs.items()):
        if task in (None, number):
            say("sweep", f"{number + 1} of {len(configs)}: {label}", "bold")
        taken = {trial.folder.path for trial in trials if trial.folder}
        trials.append(_try(label, config, taken, is_ours=task in (None, number)))
        if process_group.current().has_lost_rank:
            complain(
                f"The ranks have lost each other, so the sweep ends with {len(configs) - number - 1} runs not begun."
            )
            break
    first = next(iter(configs.values()))
    if task is not None and (waiting := sum(not trial.has_ended for trial in trials)):
        say("sweep", f"{waiting} other runs have not ended. The last task to end compares them all.")
    elif not first.dry_run:
        _show(
            trials,
            Path(first.out or "runs").expanduser()
            / f"sweep-{digest(sorted(str(t.folder and t.folder.path) for t in trials))[:8]}.html",
        )
    return min(
        (trial.exit_code for trial in (trials if task is None else trials[task : task + 1])), key=WORST_FIRST.index
    )


def _array_task(runs: int) -> int | None:
    """Returns which run is this process's, if it is a task of a Slurm array."""
    if (task := os.environ.get("SLURM_ARRAY_TASK_ID")) is None:
        return None
    if not task.isdecimal() or int(task) >= runs:
        raise InputError(
            f"This is task {task} of a Slurm array, and the sweep has {runs} runs. Use --array=0-{runs - 1}."
        )
    return int(task)


def _try(label: str, config: Config, taken: Collection[Path], is_ours: bool) -> Trial:
    """Runs it, or for another task's run only finds its folder."""
    job = None
    try:
        with explaining_full_disk():
            job = Job.of(replace(config, out=config.out and str(Path(config.out, _folder_name(label)))))
            if job.folder.path in taken:  # by a run with the same weights, whose gates or exports may differ
                job = Job.of(replace(config, out=f"{job.folder.path}-{digest(label)[:4]}"))
            return Trial(label, job.run() if is_ours else None, job.folder)
    except Stopped:
        raise
    except Exception as error:
        if is_ours:
            complain(str(error) if isinstance(error, RetortError) else traceback.format_exc())
        return Trial(label, getattr(error, "exit_code", Exit.BROKE), job.folder if job else None)


def _folder_name(label: str) -> str:
    name = re.sub(r"[^\w.+-]", "_", label.replace("=", "-"))[:LONGEST_NAME]
    return f"{name}-{digest(label)[:4]}"


def _show(trials: list[Trial], page: Path) -> None:
    key = ERROR if all(ERROR in trial.best for trial in trials if trial.best) else LOSS
    ranked, measure = sorted(trials, key=lambda trial: trial.best.get(key, math.inf)), key.replace("_", " ")
    judged = [trial for trial in ranked if trial.folder and trial.exit_code in (Exit.DONE, Exit.NOT_PASSED)]
    if len(judged) > 1:
        paths = [str(trial.folder.path) for trial in judged if trial.folder]
        comparison = RunComparison.of(paths, [trial.label for trial in judged])
        console.print(*tables(comparison))
        say("page", str(comparison.save(page)))
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("rank", "settings", measure, "verdict", "folder"):
        table.add_column(heading, overflow="fold")
    for rank, trial in enumerate(ranked, 1):
        place, loss = (str(rank), f"{trial.best[key]:.4f}") if trial.best else ("", "")
        folder = str(trial.folder.path) if trial.folder and trial.folder.path.exists() else ""
        table.add_row(place, printable(trial.label), loss, trial.result, printable(folder))
    console.print(table)
    if len({_yardstick(trial.folder) for trial in ranked if trial.folder and trial.is_trained}) > 1:
        note = "These runs differ in their validation rows, tokens or objectives, so their losses don't compare."
        say("sweep", note, "yellow")
    elif (best := ranked[0]).folder and best.best:
        say("winner", f"{best.label}, by its {measure}. Its verdict is {best.result}: {best.folder.path}", "bold")


def _yardstick(folder: RunFolder) -> str:
    """Returns a digest of all that the scale of a validation loss depends on."""
    rows = (folder.teacher if is_complete(folder.teacher) else folder.data) / "validation.jsonl"
    provenance = Provenance.read(folder.model)
    objective = [folder.identity.get(f"teacher.{key}") for key in ("on_policy", "on_policy_beta", "cross_entropy")]
    objective += [folder.identity.get(f"teacher.{key}") for key in ("kl_weight", "kl_temperature") if any(objective)]
    if folder.identity.get("objective") == "dpo":  # its loss is measured from where each run began
        objective = [{key: value for key, value in folder.identity.items() if key.startswith(("dpo.", "model."))}]
    return digest([file_digest(rows), provenance and provenance.tokenizer_fingerprint, objective])
