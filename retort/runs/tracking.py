"""Weights & Biases. It never prompts, waits for long or breaks a run, and gets no row text unless asked."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from retort.config.schema import Config, as_plain
from retort.errors import Stopped, first_line
from retort.io.console import say
from retort.privacy.outgoing import shareable
from retort.privacy.scrub import Scrubber
from retort.runs.folder import RunFolder

PATIENCE_SECONDS = 20
NOT_CURVES = ("step", "examples", "pack_tokens", "base_validation_loss", "checkpoint_lost")
# The part before the slash is a dashboard section. Any other figure, such as an objective's own, goes under train/.
CURVES = {
    "validation_loss": "validation/loss",
    "validation_error": "validation/error",
    "tokens_per_second": "speed/tokens_per_second",
    "seconds": "speed/step_seconds",
    "tokens": "tokens/per_step",
    "computed_tokens": "tokens/computed",
    "supervised_tokens": "tokens/supervised",
    "memory_gib": "memory/gib",
}


class Tracker:
    """Does nothing until started, and nothing again after W&B's first failure."""

    def __init__(self) -> None:
        self._run: Any = None
        self._logged = 0
        self._scrubber: Any = None

    def start(self, config: Config, folder: Path, run_id: str) -> None:
        if "disabled" in (config.wandb.mode, os.environ.get("WANDB_MODE")):
            return
        with self._guard():
            self._scrubber = Scrubber(config.data.privacy, config.device)
            self._run = _start(config, folder, run_id)
            self._logged = max(0, self._run.step - 1)
            self._run.define_metric("step", hidden=True)
            self._run.define_metric("*", step_metric="step")
            self._run.define_metric("validation/loss", step_metric="step", summary="min")
            self._run.define_metric("speed/tokens_per_second", step_metric="step", summary="mean")
            self._run.define_metric("memory/gib", step_metric="step", summary="max")
            if not self._run.offline:
                say("wandb", str(self._run.url))

    def log_steps(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Of all the run's steps so far, those that W&B lacks. After a kill, it may be ahead of them or behind."""
        if self._run is not None:
            with self._guard():
                for row in rows[self._logged :]:
                    curves = {CURVES.get(key, f"train/{key}"): row[key] for key in row if key not in NOT_CURVES}
                    self._run.log({"step": row["step"]} | curves, step=row["step"], commit=True)
                self._logged = max(self._logged, len(rows))

    def summarize(self, figures: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._guard():
                self._run.summary.update(shareable(dict(figures), self._scrubber))

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if self._run is not None and rows:
            with self._guard():
                import wandb

                cells = shareable([list(row.values()) for row in rows], self._scrubber)
                self._run.log({name: wandb.Table(columns=list(rows[0]), data=cells)})

    def finish(self, broke: bool) -> None:
        if self._run is not None:
            with self._guard():
                offline, folder = self._run.offline, Path(self._run.dir).parent
                self._run.finish(exit_code=int(broke))
                if offline:
                    say("wandb", f"Logged offline. To upload: wandb sync {shlex.quote(str(folder))}")
            self._run = None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever W&B does, the run goes on
            self._run = None
            say("wandb", f"Tracking stopped ({first_line(error)}). metrics.jsonl has every figure.", "yellow")
            with suppress(Exception):  # or its hook at exit shows the same failure as a traceback
                import wandb

                wandb.teardown()


@contextmanager
def tracking(config: Config, folder: RunFolder) -> Iterator[Tracker]:
    tracker = Tracker()
    tracker.start(config, folder.path, folder.manifest()["id"])
    try:
        yield tracker
    except BaseException as error:
        tracker.summarize({"verdict": "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "broke"})
        tracker.finish(broke=True)
        raise
    tracker.finish(broke=False)


def _start(config: Config, folder: Path, run_id: str) -> Any:
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    def init(**connection: Any) -> Any:
        settings = wandb.Settings(
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_meta=True,  # it holds the command line, privacy lists and all
            init_timeout=PATIENCE_SECONDS,
            finish_timeout=3 * PATIENCE_SECONDS,
        )
        return wandb.init(
            name=folder.name,
            group=config.name,
            project=config.wandb.project or os.environ.get("WANDB_PROJECT", "retort"),
            entity=config.wandb.entity,
            config=_shareable_config(config),
            dir=os.environ.get("WANDB_DIR", folder),
            settings=settings,
            reinit="create_new",
            **connection,
        )

    if config.wandb.mode == "auto":
        try:
            if wandb.login(prompt=False, verify=False):
                return init(mode="online", id=run_id, resume="allow")
        except wandb.Error as error:
            say("wandb", f"Can't connect ({first_line(error)}), so logging offline.", "yellow")
            return init(mode="offline")  # under a new id, since the attempt still holds this one
    return init(mode="offline", id=run_id)


def _shareable_config(config: Config) -> dict[str, Any]:
    """Leaves out what may be private in a form that no scrub would know: listed values, rules and request fields."""
    plain: dict[str, Any] = as_plain(config)
    data, privacy = plain["data"], plain["data"]["privacy"]
    privacy |= {key: len(privacy[key]) for key in ("allow", "replace", "patterns")}
    data |= {key: list(data[key]) for key in ("only", "exclude")}
    for gate in filter(None, [*plain["eval"]["gates"].values(), *plain["teacher"]["filters"].values()]):
        gate["rules"] = len(gate["rules"])
    plain["teacher"] |= {key: bool(plain["teacher"][key]) for key in ("task", "topics", "labels")}
    for source in (plain["teacher"], plain["eval"], *plain["eval"]["models"].values()):
        source["request"] = list(source["request"])
    return dict(shareable(plain, Scrubber(replace(config.data.privacy, enabled=True, level="standard"))))
