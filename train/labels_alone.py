"""The student's rival: the same base, tuned as long on the true answers alone. It shows what the teacher added."""

from dataclasses import replace

from data_prep.prepared import Part, Prepared
from eval.shown import LABELS_ALONE
from retort.config.schema import Config
from retort.errors import InputError
from retort.inference.models import LocalModel
from retort.io.console import say
from retort.io.files import clear_unfinished, is_complete
from retort.model.provenance import Provenance
from retort.runs.folder import RunFolder
from retort.runs.history import History
from retort.runs.tracking import Tracker
from train.checkpoints import Checkpoints
from train.fair import Fair
from train.objectives import CrossEntropy
from train.stage import save_model, steps_of, tune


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
        own.path.mkdir(exist_ok=True)
        for place in (own.path, own.checkpoints):
            clear_unfinished(place)
        steps = steps_of(config, fair, replay)
        tune(config, base.base, base.device, fair.data, own, Tracker(), steps, CrossEntropy(terms=fair.terms))
    save_model(config, base.base, own, fair.data.train.examples)
    Checkpoints(own.checkpoints).drop_optimizer_states()
    Provenance.of(base.base, nf4=base.nf4).write(own.model)


def _own_folder(folder: RunFolder) -> RunFolder:
    return replace(folder, path=folder.labels_alone)


def _labelled(part: Part) -> Part:
    return part.only([at for at, row in enumerate(part.examples) if row.has_answer])
