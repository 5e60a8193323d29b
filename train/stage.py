"""The train stage: from encoded rows to model/."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open

from data_prep.prepared import Prepared
from retort.base_model import BaseModel
from retort.config import Config, TrainConfig
from retort.console import progress, say
from retort.device import Device
from retort.encoding import Encoded
from retort.errors import RunError, Stopped
from retort.fast_path import checked_runner
from retort.files import digest, whole
from retort.forward import Runner
from retort.memory import checkpoint_layers, plan_memory
from retort.run_folder import RunFolder
from retort.step import Term
from retort.tracking import Tracker
from train.checkpoints import Checkpoints
from train.history import History
from train.methods import load_for_training
from train.monitor import Monitor, Validation
from train.steps import Steps
from train.trainer import StepTrainer

VALIDATIONS_PER_RUN = 10
# Validating a row costs under half of training on one, so this keeps validation to about a tenth of the run.
TRAINED_PER_VALIDATED_ROW = 4


def tune(
    config: Config,
    base: BaseModel,
    device: Device,
    data: Prepared,
    folder: RunFolder,
    tracker: Tracker,
    steps: Steps,
    terms: Sequence[Term],
) -> None:
    checkpoints = Checkpoints(folder.checkpoints)
    history = History.resume(folder.metrics, checkpoints.newest)
    runner, pack_tokens = _ready(
        config, base, device, [*steps[0].examples, data.train.longest, *_longest(steps.mix.replay)]
    )
    generation = copy.deepcopy(runner.causal_lm.generation_config)  # Trainer rewrites its special tokens

    if checkpoints.newest < len(steps) and not history.out_of_patience(config.train.patience):
        trainer = StepTrainer(runner, base.encoder.tokenizer, steps, config.train, pack_tokens, checkpoints, terms)
        validation = _validation(runner, data.validation.encoded, steps, config.train, pack_tokens)
        _train(trainer, history, validation, config.train, tracker)

    with whole(folder.model) as partial:
        checkpoints.copy_weights(history.best["step"] if history.best else checkpoints.newest, partial)
        _refuse_non_finite(partial)
        base.encoder.tokenizer.save_pretrained(partial)
        generation.save_pretrained(partial)


def _longest(rows: Sequence[Encoded]) -> list[Encoded]:
    return [max(rows, key=lambda row: row.length)] if rows else []


def _ready(config: Config, base: BaseModel, device: Device, examples: Sequence[Encoded]) -> tuple[Runner, int]:
    model = load_for_training(base, config.method, device, config.seed)
    runner = checked_runner(model, device, examples, fast=config.train.fast_path, autocast=True)
    plan = plan_memory(runner.causal_lm, device, examples, config.train.pack_tokens)
    checkpoint_layers(runner.causal_lm, plan.checkpointed_layers)
    if runner.fast:
        say("speed", f"Fast path, matching the stock forward pass; Packs of up to {plan.pack_tokens:,} tokens")
    if plan.checkpointed_layers:
        say("memory", f"Recomputing {plan.checkpointed_layers} layers in the backward pass, to fit")
    return runner, plan.pack_tokens


def _train(
    trainer: StepTrainer, history: History, validation: Validation | None, config: TrainConfig, tracker: Tracker
) -> None:
    done = trainer.checkpoints.newest
    if done:
        say("train", f"Resuming after step {done} of {len(trainer.steps)}")
    with progress("train", len(trainer.steps), done) as advance:
        monitor = Monitor(trainer, history, validation, config, tracker, advance)
        trainer.add_callback(monitor)
        with monitor.catching_signals():
            trainer.train(resume_from_checkpoint=str(trainer.checkpoints.path(done)) if done else None)
    if monitor.signalled:
        raise Stopped(f"Stopped, with step {trainer.checkpoints.newest} saved. Run the same command to go on.")


def _validation(
    runner: Runner, examples: Sequence[Encoded], steps: Steps, config: TrainConfig, pack_tokens: int
) -> Validation | None:
    if not examples:
        return None
    # A file may be sorted by label, so the first rows are no sample.
    rows = sorted(examples, key=lambda row: digest(row.threads[0].ids.tolist()))[: config.validation_rows]

    def loss() -> float:
        threads = [thread for row in rows for thread in row.threads]
        total = sum(float(losses.sum()) for _, losses in runner.token_losses(threads, pack_tokens))
        return total / sum(row.supervised_tokens for row in rows)

    spaced = max(len(steps) / VALIDATIONS_PER_RUN, TRAINED_PER_VALIDATED_ROW * len(rows) / config.batch_size)
    return Validation(loss, config.validate_every or min(steps.per_epoch, math.ceil(spaced)))


def _refuse_non_finite(folder: Path) -> None:
    """The last update comes after the last loss, so nothing else would see it go wrong."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as weights:
            if not all(weights.get_tensor(name).isfinite().all() for name in weights.keys()):  # noqa: SIM118
                raise RunError("Training diverged: the weights are not finite. Try a lower train.learning_rate.")
