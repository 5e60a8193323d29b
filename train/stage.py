"""The train stage: from encoded rows to model/."""

import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import safe_open

from data_prep import seen
from data_prep.prepared import Prepared
from data_prep.weights import row_weights
from retort.config.schema import Config, TrainConfig
from retort.errors import RunError, Stopped
from retort.example import Example
from retort.inference.models import LocalModel
from retort.io.console import say
from retort.io.files import clear_unfinished, digest, discard, is_complete, read_jsonl, write_jsonl
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.model.loading import greedy_decoding
from retort.model.provenance import Provenance
from retort.runs.checksums import WEIGHT_FILES
from retort.runs.folder import RunFolder
from retort.runs.history import History
from retort.runs.tracking import Tracker
from retort.tokenization.encoder import Encoded
from train.checkpoints import METRICS, Checkpoints
from train.fair import Fair
from train.memory.workload import Workload
from train.monitor import Recorder, Validation
from train.objectives import Objective
from train.row_losses import RowLosses
from train.sampler import Mix, Steps, epochs_for_labels
from train.tokens import added_tokens_in
from train.tuning import Tuning

VALIDATIONS_PER_RUN = 10
# Validating a row costs under half of training on one, so this keeps validation to about a tenth of the run.
TRAINED_PER_VALIDATED_ROW = 4
UNREADABLE = "The newest checkpoint didn't read back as it was written. Check the disk, and run again."


def steps_of(config: Config, fair: Fair, replay: Prepared | None) -> Steps:
    mix = Mix(
        groups=fair.groups, balance=config.fairness.balance, weights=row_weights(fair.data.train.examples, config)
    )
    mix = replace(mix, replay=replay.train.encoded, ratio=config.replay.ratio) if replay else mix
    rows, train = fair.data.train, config.train
    train = replace(train, epochs=train.epochs or epochs_for_labels(len(rows))) if rows.labels else train
    return Steps(rows.encoded, train, config.seed, mix, rows.examples)


def tune(
    config: Config,
    base: BaseModel,
    device: Device,
    data: Prepared,
    folder: RunFolder,
    tracker: Tracker,
    steps: Steps,
    objective: Objective,
) -> None:
    checkpoints = Checkpoints(folder.checkpoints)
    done = checkpoints.newest_sound()
    if done and not checkpoints.can_resume_from(done):  # a finished run's, whose model/ has been deleted since
        is_last = done == len(steps) or History.read(checkpoints.path(done) / METRICS).out_of_patience(
            config.train.patience
        )
        if not is_last:
            discard(folder.checkpoints)
            done = 0
    folder.checksums.forget(folder.metrics)
    with History.resumed(folder.metrics, checkpoints.path(done) / METRICS, done) as history:
        if done < len(steps) and not history.out_of_patience(config.train.patience):
            tuning = Tuning(
                config,
                base,
                device,
                checkpoints.folder,
                resumed=checkpoints.path(done) if done else None,
                updates=len(steps),
                workload=Workload.of(config, base, device, steps, data.train.longest, objective),
                validation=validation_of(data.validation.encoded, steps, config.train),
                objective=objective,
                added_tokens=() if done else added_tokens_in(chain(data.train.encoded, steps.mix.replay), base),
                found_pack_tokens=history.rows[-1].get("pack_tokens") if done else None,
            )
            losses, fp16 = RowLosses.read(checkpoints.path(done)), device.precision == "fp16"
            if tuning.run(Recorder(steps, history, losses, checkpoints, tracker, config.train, fp16)):
                raise Stopped(f"Stopped, with step {len(history.rows)} saved. Run the same command to go on.")

    _settle_kept_step(history, checkpoints)
    folder.checksums.record(folder.metrics)


def save_model(config: Config, base: BaseModel, folder: RunFolder, trained_on: Iterable[Example]) -> None:
    """Writes model/ from the kept checkpoint, or repairs it."""
    checkpoints = Checkpoints(folder.checkpoints)
    _repair_history(folder, checkpoints)

    def write(destination: Path) -> None:
        if checkpoints.keep_if_sound(step := History.read(folder.metrics).kept_step):
            checkpoints.copy_weights(step, destination)
            _refuse_non_finite(destination)
        elif is_complete(folder.model):  # its checksums will tell whether these are sound
            for file in (file for pattern in WEIGHT_FILES for file in folder.model.glob(pattern)):
                shutil.copyfile(file, destination / file.name)
        else:
            raise RunError(UNREADABLE)
        base.encoder.tokenizer.save_pretrained(destination)
        greedy_decoding(base).save_pretrained(destination)
        if config.method.name == "full":
            base.copy_processor_files(destination)
        seen.write(np.union1d(seen.hashes_of_rows(trained_on), seen.inherited(base)), destination)

    folder.store(folder.model, write)


def tune_inside(
    config: Config, base: LocalModel, fair: Fair, steps: Steps, objective: Callable[[], Objective], own: RunFolder
) -> None:
    """Trains a further model in a folder inside the run's, unless it is there. It resumes as the run does."""
    if not is_complete(own.model):
        own.path.mkdir(parents=True, exist_ok=True)
        for place in (own.path, own.checkpoints):
            clear_unfinished(place)
        tune(config, base.base, base.device, fair.data, own, Tracker(), steps, objective())
    save_model(config, base.base, own, fair.data.train.examples)
    Checkpoints(own.checkpoints).drop_optimizer_states()
    Provenance.of(base.base, nf4=base.nf4).write(own.model)


def _repair_history(folder: RunFolder, checkpoints: Checkpoints) -> None:
    """The last checkpoint has a copy of metrics.jsonl."""
    checksums, newest = folder.checksums, max(checkpoints.steps, default=0)
    damage = checksums.damage(folder.metrics)
    if not damage and not checksums.has(folder.metrics):
        is_whole_run = folder.metrics.exists() and len(History.read(folder.metrics).rows) >= max(newest, 1)
        damage = {} if is_whole_run else {METRICS: "is missing or cut short"}
    if damage:
        if not checkpoints.keep_if_sound(newest):
            raise folder.unrepairable(folder.metrics)
        folder.set_aside(damage)
        write_jsonl(folder.metrics, read_jsonl(checkpoints.path(newest) / METRICS))
        _settle_kept_step(History.read(folder.metrics), checkpoints)
    if damage or not checksums.has(folder.metrics):
        checksums.record(folder.metrics)


def _settle_kept_step(history: History, checkpoints: Checkpoints) -> None:
    if (best := history.best) and not checkpoints.keep_if_sound(best["step"]):
        history.choose_among([step for step in checkpoints.steps if checkpoints.keep_if_sound(step)])
        if not history.best:
            raise RunError(UNREADABLE)
        say("train", f"Step {best['step']} was the best, but is lost. Keeping step {history.best['step']}.", "yellow")


def validation_of(examples: Sequence[Encoded], steps: Steps, config: TrainConfig) -> Validation | None:
    if not examples:
        return None
    # A file may be sorted by label, so the first rows are no sample.
    rows = sorted(examples, key=lambda row: digest(row.sequences[0].ids.tolist()))[: config.validation_rows]
    spaced = max(len(steps) / VALIDATIONS_PER_RUN, TRAINED_PER_VALIDATED_ROW * len(rows) / config.batch_size)
    return Validation(rows, config.validate_every or min(steps.per_epoch, math.ceil(spaced)), config.best_by == "loss")


def _refuse_non_finite(folder: Path) -> None:
    """The last update comes after the last loss, so nothing else would see it go wrong."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as weights:
            if not all(weights.get_tensor(name).isfinite().all() for name in weights.keys()):  # noqa: SIM118
                raise RunError("Training diverged: the weights are not finite. Try a lower train.learning_rate.")
