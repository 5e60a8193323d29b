"""The student's rival: the same base, tuned as long on the true answers alone. It shows what the teacher added."""

from dataclasses import replace

from data_prep.prepared import Part, Prepared
from eval.shown import LABELS_ALONE
from retort.config.schema import Config
from retort.errors import InputError
from retort.inference.models import LocalModel
from retort.io.console import say
from retort.io.files import is_complete
from retort.runs.folder import RunFolder
from retort.runs.history import History
from train.fair import Fair
from train.stage import steps_of, tune_inside


def labels_alone_model(base: LocalModel, data: Prepared, folder: RunFolder) -> LocalModel:
    """Returns it as it will be once trained."""
    if not any(row.has_answer for row in data.train.examples):
        raise InputError("teacher.compare_labels_alone needs training rows with true answers, and there are none.")
    return replace(base, name=LABELS_ALONE, tuned=_own_folder(folder).model)


def tune_on_labels_alone(
    config: Config, base: LocalModel, data: Prepared, replay: Prepared | None, folder: RunFolder
) -> None:
    """`data` is as it was before the teacher answered. The rival takes every update that the student took."""
    own, updates = _own_folder(folder), len(History.read(folder.metrics).rows)
    config = replace(config, train=replace(config.train, max_steps=updates, patience=0))
    fair = Fair.of(config, base.base, replace(data, train=_labelled(data.train), validation=_labelled(data.validation)))
    if not is_complete(own.model):
        say("rival", f"Tuning on the {len(fair.data.train):,} true answers alone, for the same {updates:,} updates")
    tune_inside(config, base, fair, steps_of(config, fair, replay), lambda: fair.cross_entropy, own)


def _own_folder(folder: RunFolder) -> RunFolder:
    return replace(folder, path=folder.labels_alone)


def _labelled(part: Part) -> Part:
    return part.only([at for at, row in enumerate(part.examples) if row.has_answer])
