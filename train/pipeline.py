"""The whole job: prepare, train, gate. A stage that has finished is not run again."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import torch

from data_prep.prepare import prepare
from data_prep.prepared import Prepared
from data_prep.preview import show_examples
from eval.gates import named_gates
from eval.stage import Report, run_gates
from retort.base_model import BaseModel
from retort.config import Config
from retort.console import say
from retort.device import Device, release_memory, why_no_gpu
from retort.errors import Exit, InputError, RunError, Stopped
from retort.files import read_json, read_jsonl
from retort.run_folder import RunFolder
from retort.tracking import Tracker
from train import summary
from train.history import History
from train.methods import count_parameters
from train.plan import show_plan
from train.stage import tune

LARGEST_ON_CPU = 1_000_000_000


def run(config: Config) -> Exit:
    named_gates(config.eval)
    base = BaseModel.resolve(config.model)
    trained, total = count_parameters(base, config.method)
    device = None if config.dry_run else _device(config, total)
    folder = RunFolder.locate(config, base)
    data = prepare(config.data, base, config.seed, folder.data)
    show_plan(config, data, trained, total)
    if device is None:
        show_examples(data.train, base.encoder)
        say("dry run", f"Nothing was written. The run would go to {folder.path}")
        return Exit.DONE

    say("device", device.describe())
    folder.refuse_other_precision(device)
    with folder.open(config):
        folder.record_precision(device)
        data.store(folder.data)
        with _tracking(config, folder) as tracker, _explaining_exhaustion():
            tracker.summarize({"model/trainable_parameters": trained, "model/parameters": total})
            if not folder.model.exists():
                tune(config, base, device, data, folder, tracker)
                release_memory()
            report = run_gates(config, base, device, data.test, folder)
            history = History.read(folder.metrics)
            _track_verdict(tracker, report, history, data, folder, config.wandb.samples)
        code = summary.loading_code(config, base, device, folder.model)
        summary.write_model_card(config, base, report, history, folder.model, code)
        exit_code = Exit.DONE if report.verdict == "pass" else Exit.NOT_PASSED
        folder.record_status(report.verdict, exit_code)
    summary.show_verdict(report, history, folder.path, code)
    return exit_code


def _device(config: Config, parameters: int) -> Device:
    device = Device.choose(config.device, config.model.precision)
    if device.kind == "cpu" and config.device == "auto" and parameters > LARGEST_ON_CPU:
        raise InputError(
            f"{config.model.name} has {parameters / 1e9:.1f} billion parameters, and {why_no_gpu()}. "
            "Run this on a GPU, see the plan with dry_run=true, or set device=cpu to train very slowly."
        )
    return device


@contextmanager
def _tracking(config: Config, folder: RunFolder) -> Iterator[Tracker]:
    tracker = Tracker()
    tracker.start(config, folder.path, read_json(folder.manifest)["id"])
    try:
        yield tracker
    except BaseException as error:
        tracker.summarize({"verdict": "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "broke"})
        tracker.finish(broke=True)
        raise
    tracker.finish(broke=False)


def _track_verdict(
    tracker: Tracker, report: Report, history: History, data: Prepared, folder: RunFolder, samples: int
) -> None:
    rows = {f"data/{name}_rows": len(part) for name, part in data.parts.items()}
    tracker.summarize(summary.figures(report, history) | rows | {"data/rejected_rows": len(data.rejected)})
    shown = islice(zip(data.test.examples, read_jsonl(folder.eval / "predictions.jsonl"), strict=True), samples)
    table = [
        {"prompt": example.prompt[-1]["content"], "reference": row["reference"], "answer": row.get("prediction")}
        for example, row in shown
    ]
    tracker.log_table("samples/test", table)


@contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The GPU ran out of memory. Lower train.pack_tokens (the run then resumes) or data.max_length, "
            "or use method=qlora."
        ) from error
