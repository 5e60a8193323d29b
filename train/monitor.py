"""What happens after each update: validate, record it, and decide whether to save or stop."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState

from retort.config.schema import TrainConfig
from retort.engine.memory import peak_gib
from retort.errors import RunError
from retort.io.console import Advance, progress, say
from retort.io.files import write_jsonl
from retort.runs.history import LOSS, RECENT_STEPS, History, described_validation
from retort.runs.tracking import Tracker
from retort.tokenization.encoder import Encoded
from train.checkpoints import METRICS, Checkpoints
from train.row_losses import RowLosses
from train.sampler import Steps
from train.trainer import StepTrainer


@dataclass(frozen=True)
class Validation:
    rows: Sequence[Encoded]
    every: int
    only_loss: bool = False

    def figures(self, trainer: StepTrainer) -> dict[str, float]:
        figures = trainer.objective.validate(self.rows, trainer.engine)
        return {LOSS: figures[LOSS]} if self.only_loss else figures


class Decision(NamedTuple):
    save: bool
    stop: bool


class Recorder:
    """Rank 0's part: it keeps the record, decides and writes."""

    def __init__(
        self,
        steps: Steps,
        history: History,
        row_losses: RowLosses,
        checkpoints: Checkpoints,
        tracker: Tracker,
        config: TrainConfig,
        fp16: bool,
    ) -> None:
        self.steps, self.history, self.row_losses, self.checkpoints = steps, history, row_losses, checkpoints
        self.tracker, self.config, self.fp16 = tracker, config, fp16
        self._advance: Advance = lambda *_: None
        self._saved_at = 0.0

    @contextmanager
    def recording(self) -> Iterator[None]:
        if done := len(self.history.rows):
            say("train", f"Resuming after step {done} of {len(self.steps)}")
        self._saved_at = time.monotonic()
        with progress("train", len(self.steps), done) as self._advance:
            yield

    def decide(self, step: int, figures: dict[str, float], signalled: bool) -> Decision:
        history, config, final = self.history, self.config, step == len(self.steps)
        history.append({"step": step, "epoch": step / self.steps.per_epoch, **figures})
        self.tracker.log_steps(history.rows)
        if symptom := history.divergence(loss_scaling=self.fp16, final=final):
            raise RunError(
                f"Training diverged at step {step}: {symptom}. No model was saved. "
                f"Try a train.learning_rate below {config.peak_rate:g}."
            )
        improved = "validation_loss" in figures and history.best is history.rows[-1]
        if "validation_loss" in figures:
            praise = ", the best so far" if improved and not history.keeps_last else ""
            say("validate", f"step {step}: {described_validation(figures)}{praise}")
            if not final and history.out_of_patience(config.patience):
                say("train", f"Stopping early: {config.patience} validations in a row were no better.")
                final = True
        self._advance(1, f"loss {figures['loss']:.3f}  {history.tokens_per_second(RECENT_STEPS):,.0f} tokens/s")
        is_due = step % config.save_every == 0 or time.monotonic() - self._saved_at >= 60 * config.save_minutes
        return Decision(save=final or signalled or improved or is_due, stop=final or signalled)

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        with self.checkpoints.writing(step) as folder:
            write(folder)
            write_jsonl(folder / METRICS, self.history.rows)
            self.row_losses.save(folder)
        self.checkpoints.prune(best["step"] if (best := self.history.best) else None)
        self._saved_at = time.monotonic()


class Monitor(TrainerCallback):
    """Every rank's part. Only rank 0 has a recorder."""

    def __init__(self, trainer: StepTrainer, validation: Validation | None, recorder: Recorder | None) -> None:
        self.trainer, self.validation = trainer, validation
        self.recorder: Any = recorder
        self._baseline: dict[str, float] = {}
        self._step_began = 0.0

    def on_train_begin(self, _: Any, state: TrainerState, *__: Any, **___: Any) -> None:
        if self.validation and not state.global_step:
            self._baseline = {"base_validation_loss": self.validation.figures(self.trainer)[LOSS]}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step_began = time.perf_counter()

    def on_log(self, _: Any, state: TrainerState, control: TrainerControl, logs: dict[str, float], **__: Any) -> None:
        if "loss" not in logs:  # the closing summary
            return
        trainer, group, step = self.trainer, self.trainer.engine.group, state.global_step
        figures = self._figures(logs) | (self._baseline if step == 1 else {})
        row_losses = trainer.row_losses()
        if self.recorder:
            self.recorder.row_losses.append(row_losses)
        if self.validation and (step == state.max_steps or step % self.validation.every == 0):
            figures |= self.validation.figures(trainer)
        signalled = group.was_signalled()
        decision = group.broadcast(lambda: self.recorder.decide(step, figures, signalled))
        if decision.save:
            write = trainer.snapshot()
            group.broadcast(lambda: self.recorder.save(step, write))
        control.should_training_stop = decision.stop

    def _figures(self, logs: dict[str, float]) -> dict[str, float]:
        seconds = time.perf_counter() - self._step_began
        return {
            **{key: logs[key] for key in ("loss", "grad_norm", "learning_rate")},
            "seconds": seconds,
            **self.trainer.last_step,
            "tokens_per_second": self.trainer.last_step["tokens"] / seconds,
            "pack_tokens": self.trainer.engine.pack_tokens,
            "memory_gib": peak_gib(self.trainer.engine.device),
        }
