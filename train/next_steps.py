"""What to do after a run, from what it measured. Faults in the data come first, since they spoil all else."""

import math
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from data_prep.labels import look_alikes
from data_prep.prepared import Prepared
from data_prep.report import described_pairs
from eval.gates import BASE, PROMPTED
from eval.report.findings import Findings, NextStep, weak_slices
from eval.results import NO_REFERENCE, GateResult, Results, rows
from eval.rows import TEST
from eval.verdicts import TOLERATED_SHARE
from retort.config.schema import Config
from retort.io.files import read_jsonl
from retort.io.sources import in_memory
from retort.runs.stored import CONFIG, StoredRun
from train.shares import FEWEST_VALIDATION_ROWS
from train.trend import Trend

MOST_STEPS = 3
# Every real file has a few hard rows. These shares are of the training rows, and of the answers.
SUSPECT_SHARE, NO_LABEL_SHARE, FEWEST_ROWS = 0.03, 0.01, 2
CLEAR_LOSS = 2.5  # under it, a suspect that the model has since learned is usually just a hard row
MISSPELT_SHARE = 1 / 3  # two labels that are both common, and differ by a letter, may well be meant
MOST_TEST_SHARE, MOST_VALIDATION_SHARE = 0.5, 0.3


@dataclass(frozen=True)
class Advisor:
    config: Config
    run: StoredRun
    results: Results
    quality_gates: Collection[str]  # by name
    data: Prepared
    findings: Findings
    trend: Trend | None
    updates: int

    def steps(self) -> list[NextStep]:
        kinds = (
            self._look_alikes,
            self._suspects,
            self._cut_off,
            self._unscored,
            self._no_label,
            self._weak_slices,
            self._unpassed,
        )
        return list(islice((step for kind in kinds for step in kind()), MOST_STEPS))

    def _look_alikes(self) -> Iterator[NextStep]:
        labels = self.data.train.labels
        pairs = [
            (rare, usual)
            for rare, usual in look_alikes(labels)
            if rare.casefold() == usual.casefold() or labels[rare] <= MISSPELT_SHARE * labels[usual]
        ]
        if pairs:
            evidence = f"These are learned as different labels: {described_pairs(pairs, labels)}."
            yield NextStep(
                "Check these labels for a misspelling, and correct it in the data file", evidence, self._new_run()
            )

    def _suspects(self) -> Iterator[NextStep]:
        listed, trained = len(self.findings.suspects), len(self.data.train)
        clear = sum(row["loss"] > CLEAR_LOSS or row.get("margin", 0) < 0 for row in self.findings.suspects)
        if clear >= max(FEWEST_ROWS, SUSPECT_SHARE * trained):
            files = ",".join(map(_quoted, [*self.config.data.drop, str(self.run.suspects)]))
            yield NextStep(
                "Read the suspect rows, and correct them or leave them out",
                f"{listed:,} of {trained:,} training rows ({listed / trained:.1%}) kept a high loss while the others "
                f"were learned. {self.run.suspects} lists them, likeliest to be wrong first.",
                self._new_run(f"data.drop=[{files}]"),
            )

    def _cut_off(self) -> Iterator[NextStep]:
        """A label that runs on is wrong at any limit."""
        cost = self.results.cost.get("model")
        names = [name for name, gate in self._not_passed.items() if gate.cut_off]
        if names and cost and not self.data.train.labels:
            limit = max(row.get("tokens") or 0 for row in read_jsonl(self.run.eval / "predictions.jsonl"))
            yield NextStep(
                "Give the answers more room, and gate again",
                f"{cost.cut_off:,} of {cost.answers:,} answers were cut off, which counted against {', '.join(names)}.",
                self._command(f"eval.max_new_tokens={max(2 * limit, 256)}"),
            )

    def _unscored(self) -> Iterator[NextStep]:
        gates = self._not_passed.items()
        for name, gate in islice(((n, g) for n, g in gates if g.unscored > TOLERATED_SHARE * (g.n + g.unscored)), 1):
            evidence = f"{name}: {gate.notes[0]}"
            if f"{NO_REFERENCE}cut_off" in gate.reasons:
                room = f"teacher.max_new_tokens={2 * self.config.teacher.max_new_tokens}"
                yield NextStep("Give the teacher more room", evidence, self._new_run(room))
            else:
                yield NextStep("Mend what left rows unscored, and gate again", evidence, self._command())

    def _no_label(self) -> Iterator[NextStep]:
        found = self.findings.mistakes
        if (
            found
            and not self.config.eval.labels_only
            and found.no_label >= max(FEWEST_ROWS, NO_LABEL_SHARE * found.answered)
        ):
            yield NextStep(
                "Hold the answers to the labels", found.outside_labels, self._command("eval.labels_only=true")
            )

    def _weak_slices(self) -> Iterator[NextStep]:
        if evidence := weak_slices(self.results):
            yield NextStep("Add training rows for the weakest slices", evidence, self._with_more_rows())

    def _unpassed(self) -> Iterator[NextStep]:
        """A gate that is close to its limit may need only more test rows. Any other needs a better model."""
        close = {name: gate for name, gate in self._not_passed.items() if gate.rows_needed and gate.is_within_limit}
        short = {
            name: gate for name, gate in self._not_passed.items() if name not in close and not gate.fails_within_limit
        }
        has_baseline = self.data.train.labels and not self.config.teacher.is_set
        if has_baseline and (rivalled := next((name for name, gate in short.items() if gate.vs == PROMPTED), None)):
            yield NextStep(
                "See whether prompting alone would do",
                f"The model is no better than its prompted base: {rivalled} is {short.pop(rivalled).change_text}.",
                self._command(verb="baseline"),
            )
        steps: dict[str, NextStep] = {}  # by their commands, since gates often share a remedy
        for name, gate in short.items():
            is_quality = name in self.quality_gates and gate.data == TEST
            for step in self._better_model(name, gate) if is_quality else [self._other_remedy(name, gate)]:
                steps.setdefault(step.command, step)
        yield from steps.values()
        if close:
            yield self._more_test_rows(*max(close.items(), key=lambda item: item[1].rows_needed or 0))

    def _better_model(self, name: str, gate: GateResult) -> Iterator[NextStep]:
        config, curve, trend, miss = self.config, self.findings.curve, self.trend, _miss(name, gate)
        if trend and trend.is_improving:
            key, length = ("max_steps", self.updates) if config.train.max_steps else ("epochs", round(trend.epochs, 2))
            yield NextStep("Train for longer", f"{miss} {trend}", self._new_run(f"train.{key}={2 * length}"))
        elif curve and curve.is_rising:
            yield NextStep("Add training rows", f"{miss} {curve.summary}", self._with_more_rows())
        elif curve and curve.is_flat:
            larger = self._new_run("model.name=LARGER_MODEL", "model.revision=null", "train.learning_rate=null")
            yield NextStep("Try a larger model", f"{miss} {curve.summary}", larger)
        elif curve:
            more = self._new_run("data.validation=MORE_VALIDATION_ROWS", "eval.learning_curve=true")
            yield NextStep("Draw the learning curve on more validation rows", f"{miss} {curve.summary}", more)
        else:
            if trend and trend.overfitted:
                gentler = f"train.learning_rate={config.train.peak_rate / 3:.1g}"
                yield NextStep("Train more gently", f"{miss} {trend}", self._new_run(gentler))
            yield self._learning_curve(miss)

    def _learning_curve(self, miss: str) -> NextStep:
        action, setting, data = "Find out whether more rows would help", "eval.learning_curve=true", self.data
        if len(data.validation) >= FEWEST_VALIDATION_ROWS:
            return NextStep(action, miss, self._command(setting))
        share = math.ceil(100 * 2 * FEWEST_VALIDATION_ROWS / sum(map(len, data.parts.values()))) / 100
        if share > MOST_VALIDATION_SHARE:
            return NextStep("Add training rows", f"{miss} It had only {len(data.train):,}.", self._with_more_rows())
        return NextStep(action, miss, self._new_run(setting, f"data.validation={share:g}"))

    def _other_remedy(self, name: str, gate: GateResult) -> NextStep:
        config, evidence = (
            self.config,
            " ".join([_miss(name, gate), *(f"{each.rstrip('.')}." for each in gate.remarks(1))]),
        )
        if gate.vs == BASE and gate.data != TEST and gate.requirement.startswith("within"):
            more = (
                f"replay.ratio={min(0.5, 2 * config.replay.ratio):g}"
                if config.replay.is_on
                else "replay.own_answers=true"
            )
            return NextStep("Replay general rows against forgetting", evidence, self._new_run(more))
        if gate.metric == "memorization":
            return NextStep(
                "Train for less long", evidence, self._new_run(f"train.max_steps={math.ceil(self.updates / 2)}")
            )
        if gate.metric == "pii" and config.data.privacy.level != "strict":
            strict = self._new_run("data.privacy.enabled=true", "data.privacy.level=strict")
            return NextStep("Scrub the rows more strictly", evidence, strict)
        return NextStep(f"Add training rows that show what {name} asks for", evidence, self._with_more_rows())

    def _more_test_rows(self, name: str, gate: GateResult) -> NextStep:
        data, needed = self.config.data, gate.rows_needed or 0
        share = math.ceil(100 * data.shares.get("test", 1) * needed / gate.n) / 100
        if gate.data != TEST:
            action, command = f"Give {name} more rows", self._command(f"eval.gates.{name}.data=MORE_TEST_ROWS")
        elif share <= MOST_TEST_SHARE and share + data.shares.get("validation", 0) + self.config.cascade.share < 1:
            action, command = "Hold out more test rows", self._new_run(f"data.test={share:g}")
        else:
            again = ["python", "-m", "eval", f"eval.model={self.run.path}", "data.test=MORE_TEST_ROWS"]
            action, command = "Gate it on more test rows", shlex.join(again)
        evidence = f"{name} is {gate.value_text}, within its limit, but {rows(gate.n)} can't show that."
        return NextStep(action, f"{evidence} About {needed:,} test rows would.", command)

    @property
    def _not_passed(self) -> dict[str, GateResult]:
        return {name: gate for name, gate in self.results.worst_first.items() if gate.verdict != "pass"}

    def _with_more_rows(self) -> str:
        return self._new_run(f"data.train_only=[{','.join([*map(_quoted, self.config.data.train_only), 'MORE_ROWS'])}]")

    def _new_run(self, *settings: str) -> str:
        """The settings change the weights, so the run needs a folder of its own."""
        no_curve = self.config.eval.learning_curve and not any("learning_curve" in each for each in settings)
        return self._command(
            *settings, *["eval.learning_curve=false"] * bool(no_curve), *["out=null"] * bool(self.config.out)
        )

    def _command(self, *settings: str, verb: str = "") -> str:
        data = self.config.data
        sources = {"path": data.path[0], "validation": data.validation, "test": data.test}
        files = [
            f"data.{key}=YOUR_{key.upper()}_ROWS".replace("PATH_", "")
            for key, name in sources.items()
            if name in in_memory
        ]
        return shlex.join(
            ["python", "-m", "train", *[verb] * bool(verb), f"recipe={self.run.path / CONFIG}", *files, *settings]
        )


def _miss(name: str, gate: GateResult) -> str:
    return f"{name} is {gate.value_text}, and needs to be {gate.requirement}."


def _quoted(path: str) -> str:
    """Quotes a path for Hydra, where it needs that."""
    return path if shlex.quote(path) == path and not set(path) & set(",=") else '"' + path.replace('"', '\\"') + '"'
