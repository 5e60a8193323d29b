"""What happens after each update: record it, validate, and decide whether to save or stop."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from retort.config import TrainConfig
from retort.console import Advance, say
from retort.errors import RunError
from retort.memory import peak_gib
from retort.tracking import Tracker
from train.history import RECENT_STEPS, History
from train.trainer import StepTrainer


@dataclass(frozen=True)
class Validation:
    loss: Callable[[], float]
    every: int


class Monitor(TrainerCallback):
    def __init__(
        self,
        trainer: StepTrainer,
        history: History,
        validation: Validation | None,
        config: TrainConfig,
        tracker: Tracker,
        advance: Advance,
    ) -> None:
        self.trainer, self.history, self.validation = trainer, history, validation
        self.config, self.tracker, self.advance = config, tracker, advance
        self.signalled = False
        self._baseline: dict[str, float] = {}
        self._step_began = 0.0

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM waits for the step to be saved; a second one doesn't."""

        def note(*_: Any) -> None:
            if self.signalled:
                raise KeyboardInterrupt
            self.signalled = True

        previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.validation and not self.history.rows:
            self._baseline = {"base_validation_loss": self.validation.loss()}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step_began = time.perf_counter()

    def on_log(self, _: Any, state: TrainerState, control: TrainerControl, logs: dict[str, float], **__: Any) -> None:
        if "loss" not in logs:  # the closing summary
            return
        step, final = state.global_step, state.global_step == state.max_steps
        row = self._row(step, logs)
        if self.validation and (final or step % self.validation.every == 0):
            row["validation_loss"] = self.validation.loss()
        self.history.append(row)
        self.tracker.log_step(self.history.rows[-1])
        self._stop_if_diverged(step, final)

        improved = False
        if "validation_loss" in row:
            improved = self.history.best is self.history.rows[-1]
            say(
                "validate",
                f"step {step}: loss {row['validation_loss']:.4f}"
                + (", the best so far" * (improved and not self.history.keeps_last)),
            )
            if not final and self.history.out_of_patience(self.config.patience):
                say("train", f"Stopping early: {self.config.patience} validations in a row were no better.")
                final = True
        control.should_training_stop = final or self.signalled
        control.should_save = control.should_training_stop or improved or step % self.config.save_every == 0
        self.advance(1, f"loss {row['loss']:.3f}  {self.history.tokens_per_second(RECENT_STEPS):,.0f} tokens/s")

    def on_save(self, *_: Any, **__: Any) -> None:
        best = self.history.best
        self.trainer.checkpoints.prune(best["step"] if best else None)

    def _row(self, step: int, logs: dict[str, float]) -> dict[str, Any]:
        seconds = time.perf_counter() - self._step_began
        return {
            "step": step,
            "epoch": step / self.trainer.steps.per_epoch,
            **{key: logs[key] for key in ("loss", "grad_norm", "learning_rate")},
            "seconds": seconds,
            **self.trainer.last_step,
            "tokens_per_second": self.trainer.last_step["tokens"] / seconds,
            "memory_gib": peak_gib(self.trainer.runner.device),
            **(self._baseline if step == 1 else {}),
        }

    def _stop_if_diverged(self, step: int, final: bool) -> None:
        loss_scaling = self.trainer.runner.device.precision == "fp16"
        if symptom := self.history.divergence(loss_scaling=loss_scaling, final=final):
            raise RunError(
                f"Training diverged at step {step}: {symptom}. No model was saved. "
                f"Try a train.learning_rate below {self.config.learning_rate:g}."
            )
