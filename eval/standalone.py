"""python -m eval: the gates on a model that this command didn't train."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from data_prep import seen
from data_prep.job import locate_job, resolve_job
from data_prep.labels import label_counts
from data_prep.prepared import CALIBRATION
from data_prep.readers.as_is import PAIRS, read_as_is
from data_prep.readers.records import as_text, cell
from data_prep.screen import is_filtered
from data_prep.stage import prepare
from eval.baselines import Baseline
from eval.cascade.calibrate import Calibrator
from eval.cascade.rows import CalibrationRows
from eval.cascade.stored import calibration_of, cascade_lines, stored_cascade
from eval.defaults import default_gates
from eval.gates import BASE, NamedGate, name_gate, named_gates
from eval.labels_only import held_to_labels
from eval.metrics.definition import NEED_NO_PROMPT
from eval.mistakes import Mistakes
from eval.plan import Candidate, Planner
from eval.prompted import ROWS_READ
from eval.report import terminal
from eval.report.findings import Findings
from eval.report.page import write_report
from eval.results import rows as count_of
from eval.rows import REPLAY, TEST, Rows, lost_prompts
from eval.shown import LABELS_ALONE, cascade_gates, groups_own_scores, row_quality
from eval.stage import Evaluation
from eval.teacher import stored_teacher
from retort.config.schema import Config, ModelSource
from retort.errors import Exit, InputError, RunError
from retort.example import Example, usual_system_prompt
from retort.inference.cascade import STUDENT
from retort.inference.models import Model
from retort.inference.resolve import device_for, resolve_model, untuned
from retort.inference.teacher import TEACHER
from retort.io.console import say
from retort.io.files import read_users_text
from retort.model.device import explaining_exhaustion
from retort.runs.folder import RunFolder
from retort.runs.stored import StoredRun
from retort.runs.tracking import tracking


def run(config: Config, on_folder: Callable[[Path], None] = lambda _: None) -> Exit:
    """`on_folder` is told where the verdict goes."""
    try:
        return _run(config, on_folder)
    except RunError as error:  # as a dead server does, before the folder is even known by its identity
        if config.out and (earlier := RunFolder.of_evaluation(Path(config.out).expanduser())):
            earlier.forget_verdict()
            earlier.record_status("broke", Exit.BROKE, str(error))
        raise


def _run(config: Config, on_folder: Callable[[Path], None]) -> Exit:
    gates = named_gates(config)
    device = device_for(config.eval.model or "", config)
    source = config.eval.models.get(config.eval.model or "", config.eval)
    model: Model = resolve_model("eval.model", source, config, device, base_name=config.model.name)
    test, stored = _test_rows(config, model, gates), model.run

    def task_rows() -> Iterable[Example]:
        return stored.examples("train") if stored else test.examples if test else ()

    model = held_to_labels(model, config, task_rows)
    known: dict[str, Callable[[], Any]] = {
        BASE: lambda: untuned(model, config, device),
        TEACHER: cache(lambda: stored_teacher(config, device, stored)),
    }
    if stored and config.teacher.compare_labels_alone:
        rival = ModelSource(model=str(StoredRun(stored.labels_alone).model))
        known[LABELS_ALONE] = lambda: replace(resolve_model("vs", rival, config, device), name=LABELS_ALONE)
    calibration = None if config.cascade.margin else calibration_of(config.eval.model or "")
    if calibration or config.cascade.margin:
        known[STUDENT] = lambda: Baseline(STUDENT)
    if not gates and test and all(row.has_answer for row in test.examples):
        gates = default_gates(config, test, stored.examples("train") if stored else None)
        gates = (
            []
            if BASE not in config.eval.models and any(g.gate.vs == BASE for g in gates) and not known[BASE]()
            else gates
        )
    if not gates:
        raise InputError("No gate is named. Add one, as in 'eval.gates.accurate={metric:exact_match,min:0.85}'.")
    planner = Planner(config, device, lambda name: known[name]() if name in known else None)
    candidate = Candidate(
        model,
        test,
        trained_on=(lambda: stored.examples("train")) if stored else None,
        ancestry=lambda: seen.of_model(model),
        replay=Rows(REPLAY, stored.replayed("test")) if stored else None,
        system=read_users_text("eval.system_file", source.system_file).strip() if source.system_file else None,
        examples=task_rows if stored else None,
    )
    shown = groups_own_scores(config, gates, test) if test and all(row.has_answer for row in test.examples) else []
    shown = shown if shown and (BASE in config.eval.models or known[BASE]()) else []
    if config.cascade.margin and test:
        shown += [name_gate("cascade", *named, config) for named in cascade_gates(config, gates, test).items()]
    evaluation = Evaluation(config, planner.plan(gates, candidate), planner.plan(shown, candidate))
    calibrator = _calibrator(config, model, gates, evaluation, known[TEACHER]) if config.cascade.margin else None
    judged = [gate.rows.name if gate.rows is not test else gate.rows.fingerprint for gate in evaluation.gates]
    identity = {"eval.model": model.name, "data.test": test.fingerprint if test else sorted(set(judged))}
    folder = RunFolder.at(config.out, f"{config.name}-eval".removeprefix("run-"), identity)
    on_folder(folder.path)
    say("model", model.name)
    for gate in evaluation.gates:
        say(
            "gate",
            f"{gate.named.name}: {gate.named.gate.metric} {gate.named.requirement}, on {count_of(len(gate.rows))}",
        )
    if config.dry_run:
        say("dry run", f"Nothing was written. The verdict would go to {folder.path}")
        return Exit.DONE

    with folder.open(config), tracking(config, folder) as tracker, explaining_exhaustion():
        folder.forget_verdict()  # what answers at a URL can change, so nothing is reused
        model.check()
        evaluation.check_models()
        folder.forget_cascade()
        if calibrator:
            model, calibration = calibrator.cascade(model, folder)
        elif calibration:
            model = stored_cascade(model, calibration, config, device)
        results = evaluation.run(model, folder.eval)
        folder.checksums.record(folder.eval)
        tracker.summarize(terminal.figures(results))
        labels = label_counts(list(islice(task_rows(), ROWS_READ)))
        findings = Findings(mistakes=Mistakes.stored(folder, config, labels), labels=labels)
        title = config.name if config.name != "run" else model.name
        write_report(folder, config, title, results, {"Model": model.name}, findings)
        exit_code = folder.record_verdict(results.verdict)
    terminal.show_gates(results)
    terminal.show_findings(findings, folder)
    for line in cascade_lines(folder, results):
        say("cascade", line)
    terminal.show_verdict(results.verdict, results.note)
    say("report", str(folder.report))
    return exit_code


def _calibrator(
    config: Config, model: Model, gates: Sequence[NamedGate], evaluation: Evaluation, teacher: Callable[[], Any]
) -> Calibrator:
    run, others = model.run, evaluation.rows()
    if not config.cascade.file and not (run and (run.data / f"{CALIBRATION}.jsonl").exists()):
        raise InputError("cascade.data: this model has no rows split off for calibration. Name a file of prompts.")
    split_off = list(run.prepared_rows(CALIBRATION)) if run and not config.cascade.file else []
    trained = list(run.examples("train")) if run else []
    others += [*trained, *run.examples("validation"), *run.replayed("train")] if run else []
    # Gates' own files may lack the system prompt that a run was tuned with, but they do get eval.system_file.
    gated = evaluation.gates[0].rows.examples
    like = trained if run and not config.eval.system_file else gated
    if config.eval.system_file:
        split_off = list(
            Rows("", split_off).with_system(usual_system_prompt(like), usual_system_prompt(split_off)).examples
        )
    say("cascade", str(rows := CalibrationRows.of(config, split_off, like, others)))
    quality = row_quality(config, gates, gated)
    (calibrator := Calibrator(config, rows, config.cascade.fallback or teacher(), quality)).check()
    return calibrator


def _test_rows(config: Config, model: Model, gates: Sequence[NamedGate]) -> Rows | None:
    data = config.data
    if config.model.name and data.path:  # a whole training job, whose split this repeats
        config, base = resolve_job(command := replace(config, out=None))
        prepared = prepare(config, base, locate_job(command, config, base)[1])
        return Rows(TEST, list(prepared.test.examples), prepared.report.get("answer_columns", ()), data.keep_together)
    key, names = ("data.test", [data.test]) if isinstance(data.test, str) else ("data.path", list(data.path))
    if not names and (run := model.run):
        columns = run.data_report().get("answer_columns", ())
        lost = lost_prompts(run.prepared_rows(TEST), run.teachers_rejections())
        return Rows(TEST, list(run.examples(TEST)), columns, data.keep_together, run.is_tested_against_teacher(), lost)
    if not names:
        return None
    needs = {named.metric.needs for named in gates if not named.gate.data}
    takes_text = bool(needs) and needs.issubset(NEED_NO_PROMPT)
    found = read_as_is(
        key, names, data, objective=PAIRS if config.objective == "auto" and not takes_text else config.objective
    )
    kept = []
    for example in found.examples:
        fields = dict.fromkeys(found.answer_columns, example.answer["content"]) | example.meta
        if not is_filtered({name: as_text(cell(fields, name)).strip() for name in data.only | data.exclude}, data):
            kept.append(example)
    if len(kept) < len(found.examples):
        say("data", f"data.only and data.exclude leave {len(kept):,} of {count_of(len(found.examples))}")
    if not kept:
        raise InputError(f"{key}: data.only and data.exclude leave no rows.")
    return Rows(TEST, kept, found.answer_columns, data.keep_together)
