"""The whole job: prepare, ask the teacher, train, gate, export. A stage that has finished is not run again."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice

from data_prep.prepare import prepare
from data_prep.prepared import Prepared
from data_prep.preview import show_examples
from distill import logits
from distill.comparison import Comparison, comparisons
from distill.stage import Distillation
from eval.evaluation import Evaluation
from eval.gates import BASE, NamedGate, named_gates
from eval.plan import Candidate, Planner
from eval.results import Results
from eval.rows import TEST, Rows
from retort.base_model import BaseModel
from retort.config import Config
from retort.console import say
from retort.device import Device, explaining_exhaustion, release_memory, why_no_gpu
from retort.errors import Exit, InputError
from retort.files import read_jsonl
from retort.models import LocalModel, Model
from retort.provenance import Provenance
from retort.run_folder import RunFolder
from retort.stored_run import StoredRun
from retort.teacher import TEACHER
from retort.tracking import Tracker, tracking
from train.export import stage as export
from train.methods import count_parameters
from train.plan import show_plan
from train.stage import tune
from train.summary import Ending

LARGEST_ON_CPU = 1_000_000_000


def run(config: Config) -> Exit:
    job = Job.plan(config)
    if config.dry_run:
        show_examples(job.data.train, job.model.encoder)
        say("dry run", f"Nothing was written. The run would go to {job.folder.path}")
        return Exit.DONE
    folder, device = job.folder, job.model.device
    say("device", device.describe())
    folder.refuse_other_precision(device)
    if not folder.model.exists():
        job.evaluation.check_models()
    with folder.open(config):
        folder.record_precision(device)
        job.data.store(folder.data)
        with tracking(config, folder) as tracker, explaining_exhaustion():
            ending = job.taught().finish(tracker)
        exit_code = folder.record_verdict(ending.verdict)
    ending.show()
    return exit_code


@dataclass(frozen=True)
class Job:
    config: Config
    folder: RunFolder
    model: LocalModel  # as it will be once trained
    parameters: tuple[int, int]  # trained, and in all
    data: Prepared
    distillation: Distillation | None
    gates: Sequence[NamedGate]
    planner: Planner
    evaluation: Evaluation
    lessons: Prepared | None = None  # the data with the teacher's answers

    @staticmethod
    def plan(config: Config) -> "Job":
        """All that can be refused is refused here, before anything is written, asked or trained."""
        gates = named_gates(config)
        export.check_tools(config)
        base = BaseModel.resolve(config.model)
        trained, total = count_parameters(base, config.method)
        device = Device.choose() if config.dry_run else _device(config, total)
        distillation = Distillation.of(config, base, device)
        if distillation and config.teacher.kl_weight:
            logits.refuse_unfit_teacher(distillation.teacher, base.encoder)
        folder = RunFolder.locate(config, base, distillation.identity if distillation else None)
        data = prepare(config, base, folder.data)

        nf4 = config.method.name == "qlora"
        model = LocalModel("the model", base, device, folder.model, nf4, StoredRun(folder.path))
        known: dict[str, Model] = {BASE: LocalModel(BASE, base, device, nf4=nf4)}
        known |= {TEACHER: distillation.teacher} if distillation else {}
        planner = Planner(config, device, known.get)
        evaluation = _evaluation(planner, gates, model, data, None)
        show_plan(config, data, trained, total)
        if distillation and not folder.teacher.exists():
            distillation.show_plan(data)
        return Job(config, folder, model, (trained, total), data, distillation, gates, planner, evaluation)

    def taught(self) -> "Job":
        if not self.distillation:
            return self
        lessons = self.distillation.taught(self.data, self.folder)
        return replace(
            self, lessons=lessons, evaluation=_evaluation(self.planner, self.gates, self.model, self.data, lessons)
        )

    def finish(self, tracker: Tracker) -> Ending:
        config, folder, data, (trained, total) = self.config, self.folder, self.lessons or self.data, self.parameters
        tracker.summarize({"model/trainable_parameters": trained, "model/parameters": total})
        if not folder.model.exists():
            self._tune(data, tracker)
        Provenance.of(self.model.base, nf4=self.model.nf4).write(folder.model)
        results = self._gate()
        comparison = Comparison.of(results, self.lessons.report, total) if self.lessons else None
        ending = Ending(config, self.model, folder, results, comparison)
        ending.write()  # an export that breaks still leaves the report
        if ending.verdict != "pass":
            export.withdraw(folder)
        elif exports := export.Exporter(config, self.model, data, self.evaluation, folder).run():
            ending = replace(ending, exports=exports)
            ending.write()
        _track_ending(tracker, ending, data)
        return ending

    def _tune(self, data: Prepared, tracker: Tracker) -> None:
        config, model = self.config, self.model
        with ExitStack() as stack:
            terms = []
            if self.distillation and config.teacher.kl_weight:
                term = logits.logit_term(self.distillation.teacher, model.encoder, data.train.examples, config)
                terms.append(stack.enter_context(term))
            tune(config, model.base, model.device, data, self.folder, tracker, terms)
        release_memory()

    def _gate(self) -> Results:
        folder, fingerprint = self.folder, self.evaluation.fingerprint(self.model)
        if (stored := Results.stored(folder.eval, fingerprint)) and stored.is_complete:
            return stored
        folder.forget_verdict()
        return self.evaluation.run(replace(self.model, name=str(folder.model)), folder.eval, fingerprint=fingerprint)


def _device(config: Config, parameters: int) -> Device:
    device = Device.choose(config.device, config.model.precision)
    if device.kind == "cpu" and config.device == "auto" and parameters > LARGEST_ON_CPU:
        raise InputError(
            f"{config.model.name} has {parameters / 1e9:.1f} billion parameters, and {why_no_gpu()}. "
            "Run this on a GPU, see the plan with dry_run=true, or set device=cpu to train very slowly."
        )
    return device


def _evaluation(
    planner: Planner, gates: Sequence[NamedGate], model: LocalModel, data: Prepared, lessons: Prepared | None
) -> Evaluation:
    config, rows = planner.config, lessons or data
    by_teacher = lessons is not None and lessons.report["test_answers"] == "teacher"
    test = Rows(
        TEST, list(rows.test.examples), data.report.get("answer_columns", ()), config.data.keep_together, by_teacher
    )
    awaits_teacher = config.teacher.is_set and lessons is None
    candidate = Candidate(model, test, lambda: rows.train.examples, test_is_unseen=True, awaits_teacher=awaits_teacher)
    shown = comparisons(config, gates, test) if config.teacher.is_set else []
    return Evaluation(config, planner.plan(gates, candidate), planner.plan(shown, candidate))


def _track_ending(tracker: Tracker, ending: Ending, data: Prepared) -> None:
    rows = {f"data/{name}_rows": len(part) for name, part in data.parts.items()}
    tracker.summarize(ending.figures() | rows | {"data/rejected_rows": len(data.rejected)})
    tested = (row for row in read_jsonl(ending.folder.eval / "predictions.jsonl") if row["data"] == TEST)
    table = [
        {"prompt": row["prompt"], "reference": row["reference"], "answer": row.get("prediction")}
        for row in islice(tested, ending.config.wandb.samples)
    ]
    tracker.log_table("samples/test", table)
