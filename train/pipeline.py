"""The whole job: prepare, train, gate, export. A stage that has finished is not run again."""

from dataclasses import replace
from itertools import islice

from data_prep.prepare import prepare
from data_prep.prepared import Prepared
from data_prep.preview import show_examples
from eval.evaluation import Evaluation
from eval.gates import BASE, named_gates
from eval.plan import Candidate, Planner
from eval.results import Results
from eval.rows import TEST, Rows
from retort.base_model import BaseModel
from retort.config import Config
from retort.console import say
from retort.device import Device, explaining_exhaustion, release_memory, why_no_gpu
from retort.errors import Exit, InputError
from retort.files import read_jsonl
from retort.models import LocalModel
from retort.provenance import Provenance
from retort.run_folder import RunFolder
from retort.stored_run import StoredRun
from retort.tracking import Tracker, tracking
from train.export import stage as export
from train.methods import count_parameters
from train.plan import show_plan
from train.stage import tune
from train.summary import Ending

LARGEST_ON_CPU = 1_000_000_000


def run(config: Config) -> Exit:
    gates = named_gates(config)
    export.check_tools(config)
    base = BaseModel.resolve(config.model)
    trained, total = count_parameters(base, config.method)
    device = Device.choose() if config.dry_run else _device(config, total)
    folder = RunFolder.locate(config, base)
    data = prepare(config.data, base, config.seed, folder.data)
    model = LocalModel("the model", base, device, folder.model, config.method.name == "qlora", StoredRun(folder.path))
    evaluation = Evaluation(config, Planner(config, device, _candidate(model, data, config)).plan(gates))
    show_plan(config, data, trained, total)
    if config.dry_run:
        show_examples(data.train, base.encoder)
        say("dry run", f"Nothing was written. The run would go to {folder.path}")
        return Exit.DONE

    say("device", device.describe())
    folder.refuse_other_precision(device)
    if not folder.model.exists():
        evaluation.check_models()
    with folder.open(config):
        folder.record_precision(device)
        data.store(folder.data)
        with tracking(config, folder) as tracker, explaining_exhaustion():
            tracker.summarize({"model/trainable_parameters": trained, "model/parameters": total})
            if not folder.model.exists():
                tune(config, base, device, data, folder, tracker)
                release_memory()
            Provenance.of(base, nf4=model.nf4).write(folder.model)
            ending = Ending(config, model, folder, _gate(evaluation, model, folder))
            ending.write()  # an export that breaks still leaves the report
            if ending.verdict != "pass":
                export.withdraw(folder)
            elif exports := export.Exporter(config, model, data, evaluation, folder).run():
                ending = replace(ending, exports=exports)
                ending.write()
            _track_ending(tracker, ending, data)
        exit_code = folder.record_verdict(ending.verdict)
    ending.show()
    return exit_code


def _device(config: Config, parameters: int) -> Device:
    device = Device.choose(config.device, config.model.precision)
    if device.kind == "cpu" and config.device == "auto" and parameters > LARGEST_ON_CPU:
        raise InputError(
            f"{config.model.name} has {parameters / 1e9:.1f} billion parameters, and {why_no_gpu()}. "
            "Run this on a GPU, see the plan with dry_run=true, or set device=cpu to train very slowly."
        )
    return device


def _candidate(model: LocalModel, data: Prepared, config: Config) -> Candidate:
    test = Rows(TEST, list(data.test.examples), data.report.get("answer_columns", ()), config.data.keep_together)
    known = {BASE: replace(model, name=BASE, tuned=None, run=None)}
    return Candidate(model, test, known.get, lambda: data.train.examples, test_is_unseen=True)


def _gate(evaluation: Evaluation, model: LocalModel, folder: RunFolder) -> Results:
    fingerprint = evaluation.fingerprint(model)
    if (stored := Results.stored(folder.eval, fingerprint)) and stored.is_complete:
        return stored
    folder.forget_verdict()
    return evaluation.run(replace(model, name=str(folder.model)), folder.eval, fingerprint=fingerprint)


def _track_ending(tracker: Tracker, ending: Ending, data: Prepared) -> None:
    rows = {f"data/{name}_rows": len(part) for name, part in data.parts.items()}
    tracker.summarize(ending.figures() | rows | {"data/rejected_rows": len(data.rejected)})
    tested = (row for row in read_jsonl(ending.folder.eval / "predictions.jsonl") if row["data"] == TEST)
    table = [
        {"prompt": row["prompt"], "reference": row["reference"], "answer": row.get("prediction")}
        for row in islice(tested, ending.config.wandb.samples)
    ]
    tracker.log_table("samples/test", table)
