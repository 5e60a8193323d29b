"""The whole job: prepare, ask the teacher, train, gate, export. A stage that has finished is not run again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from data_prep import seen
from data_prep.job import locate_job, resolve_job
from data_prep.prepared import Prepared
from data_prep.preview import show_examples
from data_prep.stage import prepare
from data_prep.weights import describe_weights
from distill import losses
from distill.comparison import Comparison
from distill.on_policy import OnPolicy
from distill.stage import Distillation
from eval.baselines import Baseline
from eval.cascade.calibrate import Calibrator
from eval.cascade.rows import CalibrationRows
from eval.defaults import default_gates, sanity_check
from eval.gates import BASE, NamedGate, named_gates
from eval.labels_only import held_to_labels
from eval.plan import Candidate, Planner
from eval.results import Results
from eval.rows import REPLAY, TEST, Rows, lost_prompts
from eval.shown import LABELS_ALONE, row_quality, shown_gates
from eval.stage import Evaluation
from retort.config.schema import Config
from retort.distributed import process_group
from retort.errors import Exit, InputError
from retort.example import Example
from retort.inference.cascade import STUDENT, Cascade
from retort.inference.labels import grammar_of
from retort.inference.models import LocalModel, Model
from retort.inference.resolve import as_started
from retort.inference.teacher import TEACHER
from retort.io.console import console, say
from retort.io.files import is_complete, read_jsonl, write_jsonl, write_text
from retort.model.device import Device, cuda_failure, explaining_exhaustion, why_no_gpu
from retort.model.provenance import Provenance
from retort.runs.finished import Finished, inputs_of
from retort.runs.folder import RunFolder
from retort.runs.history import History
from retort.runs.tracking import Tracker, tracking
from train import row_losses
from train.checkpoints import Checkpoints
from train.dpo import Dpo
from train.export import stage as export
from train.fair import Fair
from train.labels_alone import labels_alone_model, tune_on_labels_alone
from train.lineage import keep_parent, lineage_of, with_own_copy
from train.memory.forecast import Forecast, planned_device, show_plan
from train.memory.workload import Workload
from train.methods import count_parameters
from train.objectives import Objective
from train.parallel import refuse_idle_sharding
from train.predictor import ROWS_READ
from train.reference import NO_REFERENCE, ReferenceLogProbs, stored_reference
from train.replay import planned_replay, stored_replay
from train.row_losses import RowLosses
from train.sampler import Steps
from train.shares import Shares
from train.stage import save_model, steps_of, tune, validation_of
from train.summary import RunResult
from train.suspects import find_suspects

LARGEST_ON_CPU = 1_000_000_000


@dataclass(frozen=True)
class TrainingInputs:
    """The rows of a job, and all that follows from them. It is made again once models have answered the prompts."""

    data: Prepared
    replay: Prepared | None
    fair: Fair
    steps: Steps
    evaluation: Evaluation
    trained_on: Callable[[], Iterable[Example]]
    calibrator: Calibrator | None
    model: LocalModel  # as it will be gated
    shares: Shares | None  # for a learning curve


@dataclass(frozen=True)
class Job:
    config: Config
    folder: RunFolder
    model: LocalModel  # as it will be once trained
    base: LocalModel
    parameters: tuple[int, int]  # trained, and in all
    distillation: Distillation | None
    gates: Sequence[NamedGate]
    planner: Planner
    data: Prepared  # before any teacher has answered
    command: Config  # before `resolve_job` filled it in
    inputs_digest: str | None  # from before they were read

    @staticmethod
    def of(config: Config) -> "Job":
        """Finds the models and prepares the data. Nothing is written."""
        gates = named_gates(command := config)
        export.check_tools(config)
        config, base = resolve_job(command)
        parameters = count_parameters(base, config.method)
        device = Device.choose() if config.dry_run else _device(config, parameters[1])
        distillation = Distillation.of(config, base, device)
        if distillation and (config.teacher.kl_weight or config.teacher.on_policy):
            key = "teacher.on_policy" if config.teacher.on_policy else "teacher.kl_weight"
            losses.refuse_unfit_teacher(distillation.teacher, base.encoder, key)
        config, folder = locate_job(command, config, base, distillation.identity if distillation else None)
        base = with_own_copy(base, config.method, folder)
        digest, data = None if config.dry_run else inputs_of(command), prepare(config, base, folder)
        untuned = as_started(base, config.method, device)
        model = LocalModel("the model", base, device, folder.model, config.method.name == "qlora", folder)
        known: dict[str, Model] = {BASE: untuned, **({STUDENT: Baseline(STUDENT)} if config.cascade.margin else {})}
        if distillation:
            distillation = distillation.briefed_on(data)
            known[TEACHER] = distillation.teacher
        if config.teacher.compare_labels_alone:
            known[LABELS_ALONE] = labels_alone_model(untuned, data, folder)
        planner = Planner(config, device, known.get)
        return Job(config, folder, model, untuned, parameters, distillation, gates, planner, data, command, digest)

    def run(self) -> Exit:
        config, folder, device, inputs = self.config, self.folder, self.model.device, self.inputs_digest
        planned = self.plan()
        if config.dry_run:
            base, longest = self.model.base, planned.fair.data.train.longest
            workload = Workload.of(
                config, base, planned_device(config), planned.steps, longest, self._objective(planned.fair)
            )
            Forecast.of(config, base, workload).show()
            show_examples(planned.data.train, self.model.encoder)
            say("dry run", f"Nothing was written. The run would go to {folder.path}")
            return Exit.DONE
        say("device", device.describe())
        if device.kind == "cpu" and config.device == "auto" and (failure := cuda_failure()):
            say("", f"No GPU is used, since {failure}.", "yellow")
        folder.refuse_other_precision(device)
        if not is_complete(folder.model):
            if config.train.shard:
                refuse_idle_sharding(process_group.current())
            planned.evaluation.check_models()
        with folder.open(config):
            folder.record_precision(device)
            with tracking(config, folder) as tracker, explaining_exhaustion():
                result = self.finish(self.answered(planned), tracker)
            exit_code = folder.record_verdict(result.verdict)
            if inputs and result.is_complete:
                with console.capture() as summary:
                    result.show()
                Finished(folder.path, exit_code, summary.get().rstrip()).save(self.command, inputs)
        result.show()
        return exit_code

    def plan(self) -> TrainingInputs:
        """All that can be refused is refused here, before anything is written, asked or trained."""
        config, data = self.config, self.data
        replay = planned_replay(config, self.base, data, self.folder)
        inputs = self._inputs(data, replay, awaits_answers=self._asks_models)
        for note in inputs.fair.notes:
            say("fairness", note)
        if (weights := inputs.steps.mix.weights) is not None:
            say("weights", describe_weights(weights))
        if lineage := lineage_of(self.base.base):
            say("parent", f"Going on from {lineage[-1]}, which `vs: base` means")
        if inputs.calibrator:
            say("cascade", str(inputs.calibrator.chosen))
        show_plan(config, inputs.steps, *self.parameters)
        if self.distillation and not self.folder.is_sound(self.folder.teacher):
            self.distillation.show_plan(data, inputs.calibrator.rows if inputs.calibrator else ())
        return inputs

    def answered(self, planned: TrainingInputs) -> TrainingInputs:
        self.folder.store(self.folder.data, planned.data.write)
        keep_parent(self.base.base, self.folder)
        data = self.distillation.taught(planned.data, self.folder) if self.distillation else planned.data
        replay = stored_replay(self.config, self.base, planned.replay, self.folder) if planned.replay else None
        inputs = self._inputs(data, replay) if self._asks_models else planned
        if len(inputs.steps) != len(planned.steps):
            say("plan", f"With these rows, it is {len(inputs.steps):,} updates")
        return inputs

    def finish(self, inputs: TrainingInputs, tracker: Tracker) -> RunResult:
        config, folder, data, (trained, total) = self.config, self.folder, inputs.data, self.parameters
        tracker.summarize({"model/trainable_parameters": trained, "model/parameters": total})
        objective = cache(partial(self._to_train, inputs.fair, inputs.steps, folder))
        if is_untrained := not is_complete(folder.model):
            tune(
                config, self.model.base, self.model.device, inputs.fair.data, folder, tracker, inputs.steps, objective()
            )
        save_model(config, self.model.base, folder, inputs.trained_on())
        if is_untrained:
            Checkpoints(folder.checkpoints).drop_optimizer_states()
        tracker.log_steps(History.read(folder.metrics).rows)
        Provenance.of(self.model.base, nf4=self.model.nf4).write(folder.model)
        if not folder.suspects.exists():
            self._list_suspects(inputs.fair.data, objective)
        if config.teacher.compare_labels_alone:
            tune_on_labels_alone(config, self.base, self.data, inputs.replay, folder)
        model = inputs.model
        folder.grammar.unlink(missing_ok=True)
        if model.labels:
            write_text(folder.grammar, grammar_of(model.labels, model.encoder))
        cascade = inputs.calibrator.cascade(model, folder)[0] if inputs.calibrator else None
        if not cascade:
            folder.forget_cascade()
        export.drop_damaged(folder, config.export.formats)
        lost_verdict = is_complete(folder.eval) and not folder.is_sound(folder.eval)
        results = self._gate(inputs.evaluation, cascade or model)
        comparison = Comparison.of(results, data.report, total) if self.distillation else None
        shares, updates = inputs.shares, len(inputs.steps)
        curve = shares.curve(self.base, model, folder, updates, self._to_train) if shares else None
        quality = [gate.named.name for gate in inputs.evaluation.gates if gate.named.measures_quality]
        result = RunResult(config, model, folder, results, quality, data, updates, comparison, curve)
        result.write()  # an export that breaks still leaves the report
        if result.verdict != "pass":
            # A verdict that was damaged may have been by other gates, so its exports are set aside, not deleted.
            export.withdraw(folder, keep=tuple(export.PLACES) if lost_verdict else ())
        elif exports := export.Exporter(config, model, data, inputs.evaluation, folder, cascade).run():
            result = replace(result, exports=exports)
            result.write()
        _track_result(tracker, result, data)
        return result

    @property
    def _asks_models(self) -> bool:
        return bool(self.distillation) or self.config.replay.own_answers

    def _inputs(self, data: Prepared, replay: Prepared | None, awaits_answers: bool = False) -> TrainingInputs:
        """`data` has the teacher's answers, once there are any."""
        config, prepared, fair = self.config, self.data, Fair.of(self.config, self.base.base, data)
        by_teacher = data.report.get("test_answers") == "teacher"
        reasons = {rejection.id: rejection.reason for rejection in data.rejected} if data is not prepared else {}
        columns, lost = prepared.report.get("answer_columns", ()), lost_prompts(prepared.test.examples, reasons)
        test = Rows(TEST, list(data.test.examples), columns, config.data.keep_together, by_teacher, lost)

        def trained_on() -> Iterable[Example]:
            return chain(fair.data.train.examples, replay.train.examples if replay else ())

        is_unanswered = awaits_answers and bool(self.distillation)
        model = self.model if is_unanswered else held_to_labels(self.model, config, lambda: data.train.examples)
        candidate = Candidate(
            model,
            test,
            trained_on,
            ancestry=lambda: seen.inherited(self.base.base),
            replay=Rows(REPLAY, list(replay.test.examples)) if replay else None,
            test_is_unseen=True,
            awaits_answers=awaits_answers,
            examples=lambda: data.train.examples,
        )
        stored = Results.stored(self.folder.eval)
        is_sanity_check = bool(not self.gates and stored and stored.sanity_check_only)
        named = self.gates or (
            sanity_check(config) if is_sanity_check else default_gates(config, test, data.train.examples)
        )
        gates, shown = (self.planner.plan(some, candidate) for some in (named, shown_gates(config, named, test)))
        evaluation, calibrator = Evaluation(config, gates, shown, is_sanity_check), None
        if config.cascade.margin:
            others = chain(trained_on(), data.validation.examples, evaluation.rows())
            teacher: Any = config.cascade.fallback or (self.distillation and self.distillation.teacher)
            rows = CalibrationRows.of(config, prepared.calibration, data.train.examples[:ROWS_READ], others)
            calibrator = Calibrator(config, rows, teacher, row_quality(config, named, test.examples))
            calibrator.check(awaits_answers and not all(row.has_answer for row in test.examples))
        steps = steps_of(config, fair, replay)
        wants_curve = config.eval.learning_curve and not is_unanswered
        shares = Shares.of(config, data, replay, named, self.planner, model) if wants_curve else None
        return TrainingInputs(data, replay, fair, steps, evaluation, trained_on, calibrator, model, shares)

    def _list_suspects(self, data: Prepared, objective: Callable[[], Objective]) -> None:
        checkpoints = Checkpoints(self.folder.checkpoints)
        last = checkpoints.path(checkpoints.newest_sound())
        if (last / row_losses.FILE).is_file():  # the first release kept none
            visits, model = RowLosses.read(last).visits, replace(self.model, name="the model, to check its suspects")
            found = find_suspects(self.config, model, data.train, visits, objective(), self.data.train)
            write_jsonl(self.folder.suspects, found)

    def _to_train(self, fair: Fair, steps: Steps, folder: RunFolder) -> Objective:
        """Returns the objective with the reference that DPO needs, which is computed unless it is stored."""
        if self.config.objective != "dpo":
            return self._objective(fair)
        validation = validation_of(fair.data.validation.encoded, steps, self.config.train)
        rows = validation.rows if validation else ()
        return self._objective(fair, stored_reference(self.config, self.base, fair.data, steps, rows, folder))

    def _objective(self, fair: Fair, reference: ReferenceLogProbs = NO_REFERENCE) -> Objective:
        wanted, data = self.config.teacher, fair.data
        if self.config.objective == "dpo":
            return Dpo(self.config.dpo, reference)
        if not self.distillation or not (wanted.kl_weight or wanted.on_policy):
            return fair.cross_entropy
        load = losses.teacher_loader(self.distillation.teacher, data.train.examples, self.config)
        if not wanted.has_own_objective:
            return replace(fair.cross_entropy, makers=[partial(losses.kl_term, load, wanted)])
        rows, vocabulary = {row.id: row for row in data.validation.examples}, len(self.model.encoder.tokenizer)
        return OnPolicy(load, wanted, self.data.report["max_length"], vocabulary, rows)

    def _gate(self, evaluation: Evaluation, model: LocalModel | Cascade) -> Results:
        folder, fingerprint = self.folder, evaluation.fingerprint(model)
        stored = Results.stored(folder.eval)
        if is_complete(folder.eval) and (damage := folder.checksums.damage(folder.eval)):
            folder.set_aside(damage)
        elif stored and stored.fingerprint == fingerprint and stored.is_complete:
            return stored
        folder.forget_verdict()
        name = folder.cascade if isinstance(model, Cascade) else folder.model
        results = evaluation.run(replace(model, name=str(name)), folder.eval, fingerprint=fingerprint)
        folder.checksums.record(folder.eval)
        return results


def _device(config: Config, parameters: int) -> Device:
    device = Device.choose(config.device, config.model.precision)
    if device.kind == "cpu" and config.device == "auto" and parameters > LARGEST_ON_CPU:
        raise InputError(
            f"{config.model.name} has {parameters / 1e9:.1f} billion parameters, and {why_no_gpu()}. "
            "Run this on a GPU, see the plan with dry_run=true, or set device=cpu to train very slowly."
        )
    return device


def _track_result(tracker: Tracker, result: RunResult, data: Prepared) -> None:
    rows = {f"data/{name}_rows": len(part) for name, part in data.parts.items()}
    tracker.summarize(result.figures() | rows | {"data/rejected_rows": len(data.rejected)})
    tested = (row for row in read_jsonl(result.folder.eval / "predictions.jsonl") if row["data"] == TEST)
    table = [
        {"prompt": row["prompt"], "reference": row["reference"], "answer": row.get("prediction")}
        for row in islice(tested, result.config.wandb.samples)
    ]
    tracker.log_table("samples/test", table)
