"""retort baseline: a job's gates on a prompted model, to see whether tuning is needed at all."""

import shlex
from collections.abc import Sequence
from dataclasses import fields, replace

from data_prep import seen
from data_prep.job import locate_job, resolve_job
from data_prep.prepared import Prepared
from data_prep.stage import prepare
from eval.baselines import BASELINES
from eval.defaults import default_gates
from eval.gates import UNTUNED, NamedGate, name_gate, named_gates
from eval.metrics.definition import NEED_TOKENS
from eval.mistakes import Mistakes
from eval.plan import Candidate, Planner
from eval.prompted import prompted
from eval.report import terminal
from eval.report.findings import Findings, NextStep
from eval.report.page import write_report
from eval.results import Results, rows
from eval.rows import REPLAY, TEST, Rows
from eval.shown import LABELS_ALONE
from eval.stage import Evaluation
from eval.teacher import briefed
from eval.verdicts import TOLERATED_SHARE
from retort.config.schema import Config, Gate, ModelSource
from retort.errors import Exit, InputError
from retort.example import Example, Message
from retort.inference.cached_model import CachedModel
from retort.inference.cascade import STUDENT
from retort.inference.models import LocalModel, Model
from retort.inference.resolve import as_started, resolve_model
from retort.inference.teacher import TEACHER, find_teacher
from retort.io.console import say
from retort.io.files import digest, read_users_text, write_json
from retort.model.device import Device, explaining_exhaustion
from retort.runs.folder import RunFolder

PROMPT_FILE = "prompt.json"
OF_THE_ASKED_MODEL = {f"eval.{field.name}" for field in fields(ModelSource)}
ACCURATE = Gate(metric="exact_match", min=0.9)  # for labels, where no gate says how good is good enough


def baseline(command: Config, arguments: Sequence[str]) -> Exit:
    """`arguments` are the command's, for the advice to repeat."""
    config, base = resolve_job(command)
    if config.objective == "text":
        raise InputError("Raw text has no prompts, so there is no baseline to try.")
    device = Device.choose(config.device, config.model.precision)
    data = prepare(config, base, locate_job(command, replace(config, out=None), base)[1])
    if not all(row.has_answer for row in data.test.examples):
        raise InputError(
            "The baseline needs test rows with answers. Where only a teacher has any, gate the run with vs: prompted."
        )
    model = prompted(_asked(config, as_started(base, config.method, device)), config, data.train.examples)
    if config.eval.system_file:
        own = read_users_text("eval.system_file", config.eval.system_file).strip()
        model = replace(model, system=f"{own}\n\n{model.system}".strip())
    test = Rows(TEST, list(data.test.examples), data.report.get("answer_columns", ()), config.data.keep_together)
    gates, left_out = _gates(config, test, data)

    def known(name: str) -> Model | None:
        teacher = find_teacher(config, device) if name == TEACHER else None
        return teacher and briefed(teacher, config, data.train.examples)

    candidate = Candidate(model, test, None, lambda: seen.of_model(model.model))
    evaluation = Evaluation(config, Planner(config, device, known).plan(gates, candidate))
    identity = {"eval.model": f"{model.model.name}, prompted", "data.test": test.fingerprint}
    out = config.out and f"{config.out.rstrip('/')}-baseline-{digest(identity)[:8]}"
    folder = RunFolder.at(out, f"{config.name}-baseline", identity)
    facts = {
        "Model": config.model.name if model.model.name in UNTUNED else model.model.name,
        "Prompt": _described(model),
    }
    say("baseline", f"{facts['Model']}, prompted with {facts['Prompt']}")
    if left_out:
        say("", f"These gates measure what tuning changes, and are left out: {', '.join(left_out)}")
    if config.dry_run:
        say("dry run", f"Nothing was written. The verdict would go to {folder.path}")
        return Exit.DONE

    with folder.open(config), explaining_exhaustion():
        folder.forget_verdict()
        evaluation.check_models()
        write_json(folder.path / PROMPT_FILE, _opening(model, test.examples[0]))
        results = replace(evaluation.run(model, folder.eval), default_gates=False)
        folder.checksums.record(folder.eval)
        advice = _advice(results, folder, arguments)
        labels = model.briefing.labels
        findings = Findings([advice], Mistakes.stored(folder, config, labels), labels=labels)
        write_report(folder, config, f"{config.name}, without tuning", results, facts, findings)
        exit_code = folder.record_verdict(results.verdict)
    terminal.show_gates(results)
    terminal.show_findings(findings, folder)
    say("advice", f"{advice.action}. {advice.evidence}", terminal.STYLES[results.verdict])
    say("", advice.command, "bold")
    say("report", str(folder.report))
    return exit_code


def _asked(config: Config, base: LocalModel) -> Model:
    if not (config.eval.model or config.eval.url):
        return base
    return resolve_model(
        "eval.model", config.eval.models.get(config.eval.model or "", config.eval), config, base.device
    )


def _gates(config: Config, test: Rows, data: Prepared) -> tuple[list[NamedGate], list[str]]:
    """Returns the gates that an untuned model can be held to, and the names of the job's others."""
    own = named_gates(config)
    gates = [
        named
        for named in own or default_gates(config, test, data.train.examples)
        if named.gate.vs not in (*UNTUNED, *BASELINES, STUDENT, LABELS_ALONE)
        and named.metric.needs not in NEED_TOKENS
        and named.gate.data != REPLAY
    ]
    left_out = [named.name for named in own if named not in gates]
    if any(named.measures_quality for named in gates) or (own and not left_out):
        return gates, left_out
    if not data.train.labels:
        raise InputError(
            "The baseline needs a gate that says how good is good enough, as in "
            "'eval.gates.close={metric:rouge_l,min:0.4}'. One that compares with the base can't."
        )
    say("gate", f"No gate says how good is good enough, so the bar is an exact_match of {ACCURATE.min}.", "yellow")
    return [*gates, name_gate("eval.gates", "right_label", ACCURATE, config)], left_out


def _described(model: CachedModel) -> str:
    briefing = model.briefing
    parts = [f"the {len(briefing.labels):,} labels"] * bool(briefing.labels) + ["an instruction"] * bool(model.system)
    return " and ".join([*parts, f"{rows(briefing.rows_shown)} as examples"])


def _opening(model: CachedModel, example: Example) -> list[Message]:
    """Returns the messages that ask a prompt."""
    system = [message for message in example.prompt[:1] if message["role"] == "system"]
    return model.as_asked(replace(example, messages=[*system, {"role": "user", "content": "YOUR_PROMPT"}])).messages


def _advice(results: Results, folder: RunFolder, arguments: Sequence[str]) -> NextStep:
    name, gate = next(iter(results.worst_first.items()))
    figure = f"Prompted, {name} is {gate.value_text} ({gate.interval_text}), and needs to be {gate.requirement}."
    if results.verdict == "pass":
        evidence = f"{figure} These are the messages to send:"
        return NextStep(
            "Don't tune: prompting already passes", evidence, shlex.join(["cat", str(folder.path / PROMPT_FILE)])
        )
    again = ["python", "-m", "train", "baseline", *arguments]
    if gate.unscored > TOLERATED_SHARE * (gate.n + gate.unscored):
        return NextStep("Too few answers to say", " ".join(gate.remarks(1)), shlex.join(again))
    if gate.cut_off > gate.n / 2 and (cost := results.cost["model"]).p99:
        evidence = f"{cost.cut_off:,} of {cost.answers:,} were cut off. A model that reasons first needs more room."
        room = f"eval.max_new_tokens={4 * cost.p99:.0f}"
        return NextStep("Too few whole answers to say", evidence, shlex.join([*again, room]))
    if results.verdict == "fail":
        job = [each for each in arguments if each.lstrip("+").partition("=")[0] not in OF_THE_ASKED_MODEL]
        evidence = " ".join([figure, *gate.remarks(0)])
        return NextStep("Tune: prompting is not enough", evidence, shlex.join(["python", "-m", "train", *job]))
    again.append("data.test=MORE_TEST_ROWS")
    return NextStep("Too few test rows to say", " ".join([figure, *gate.notes]), shlex.join(again))
