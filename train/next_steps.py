"""What to do after a run, from what it measured. Faults in the data come first, since they spoil all else."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from data_prep.labels import look_alikes
from data_prep.prepared import Prepared
from data_prep.report import described_pairs
from eval.gates import PROMPTED
from eval.report.findings import Findings, NextStep, weak_slices
from eval.results import GateResult, Results, rows
from eval.rows import TEST
from retort.config.schema import Config
from retort.runs.stored import CONFIG, StoredRun
from train.shares import FEWEST_VALIDATION_ROWS
from train.trend import Trend

MOST_STEPS = 3
# Every real file has a few hard rows. These shares are of the training rows, and of the answers.
SUSPECT_SHARE, NO_LABEL_SHARE, FEWEST_ROWS = 0.03, 0.01, 2
MISSPELT_SHARE = 1 / 3  # two labels that are both common, and differ by a letter, may well be meant
MOST_TEST_SHARE = 0.5


@dataclass(frozen=True)
class Advisor:
    config: Config
    run: StoredRun
    results: Results
    data: Prepared
    findings: Findings
    trend: Trend | None

    def steps(self) -> list[NextStep]:
        kinds = (self._look_alikes, self._suspects, self._cut_off, self._no_label, self._weak_slices, self._unpassed)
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
            yield NextStep("Spell each label one way in the data file, and train again", evidence, self._new_run())

    def _suspects(self) -> Iterator[NextStep]:
        listed, trained = len(self.findings.suspects), len(self.data.train)
        if listed >= max(FEWEST_ROWS, SUSPECT_SHARE * trained):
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
        if names and cost and cost.p99 and not self.data.train.labels:
            limit = self.config.eval.max_new_tokens or cost.p99
            yield NextStep(
                "Give the answers more room, and gate again",
                f"{cost.cut_off:,} of {cost.answers:,} answers were cut off, which counted against {', '.join(names)}.",
                self._same_run(f"eval.max_new_tokens={max(2 * limit, 256):.0f}"),
            )

    def _no_label(self) -> Iterator[NextStep]:
        found = self.findings.mistakes
        if found and found.no_label >= max(FEWEST_ROWS, NO_LABEL_SHARE * found.answered):
            yield NextStep(
                "Hold the answers to the labels", found.outside_labels, self._same_run("eval.labels_only=true")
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
        if rivalled := next((name for name, gate in short.items() if gate.vs == PROMPTED), None):
            yield NextStep(
                "See whether prompting alone would do",
                f"The model is no better than its prompted base: {rivalled} is {short.pop(rivalled).change_text}.",
                self._command("baseline"),
            )
        yield from self._better_model(*next(iter(short.items()))) if short else ()
        yield from self._more_test_rows(*max(close.items(), key=lambda item: item[1].rows_needed or 0)) if close else ()

    def _better_model(self, name: str, gate: GateResult) -> Iterator[NextStep]:
        config, curve, trend = self.config, self.findings.curve, self.trend
        miss = f"{name} is {gate.value_text}, and needs to be {gate.requirement}."
        if gate.data != TEST or gate.metric == "rules":
            evidence = " ".join([miss, *(f"{remark.rstrip('.')}." for remark in gate.remarks(1))])
            yield NextStep(f"Add training rows that show what {name} asks for", evidence, self._with_more_rows())
        elif trend and trend.is_improving:
            longer = (
                f"train.max_steps={2 * trend.updates}"
                if config.train.max_steps
                else f"train.epochs={2 * trend.epochs:.3g}"
            )
            yield NextStep("Train for longer", f"{miss} {trend}", self._new_run(longer))
        elif curve and curve.is_rising:
            yield NextStep("Add training rows", f"{miss} {curve.summary}", self._with_more_rows())
        elif curve:
            yield NextStep(
                "Try a larger model",
                f"{miss} {curve.summary}",
                self._new_run("model.name=LARGER_MODEL", "model.revision=null", "train.learning_rate=null"),
            )
        else:
            if trend and trend.overfitted:
                gentler = f"train.learning_rate={config.train.peak_rate / 3:.1g}"
                yield NextStep("Train more gently", f"{miss} {trend}", self._new_run(gentler))
            command = self._same_run if len(self.data.validation) >= FEWEST_VALIDATION_ROWS else self._with_validation
            yield NextStep("Find out whether more rows would help", miss, command("eval.learning_curve=true"))

    def _more_test_rows(self, name: str, gate: GateResult) -> Iterator[NextStep]:
        data, needed = self.config.data, gate.rows_needed or 0
        share = math.ceil(100 * data.shares.get("test", 1) * needed / gate.n) / 100
        if gate.data != TEST:
            action, command = f"Add rows to {gate.data}", self._same_run()
        elif share <= MOST_TEST_SHARE and share + data.shares.get("validation", 0) + self.config.cascade.share < 1:
            action, command = "Hold out more test rows", self._new_run(f"data.test={share:g}")
        else:
            action, command = (
                "Gate it on more test rows",
                self._command(f"eval.model={_quoted(str(self.run.path))}", "data.test=MORE_TEST_ROWS", module="eval"),
            )
        evidence = f"{name} is {gate.value_text}, within its limit, but {rows(gate.n)} can't show that"
        yield NextStep(action, f"{evidence}. About {needed:,} test rows would.", command)

    @property
    def _not_passed(self) -> dict[str, GateResult]:
        return {name: gate for name, gate in self.results.worst_first.items() if gate.verdict != "pass"}

    def _with_more_rows(self) -> str:
        return self._new_run(f"data.train_only=[{','.join([*map(_quoted, self.config.data.train_only), 'MORE_ROWS'])}]")

    def _with_validation(self, setting: str) -> str:
        return self._new_run(setting, "data.validation=0.2")

    def _new_run(self, *settings: str) -> str:
        return self._command(*settings, *["out=null"] * bool(self.config.out))

    def _same_run(self, *settings: str) -> str:
        """Its weights stay, so nothing is trained again."""
        return self._command(*settings)

    def _command(self, *words: str, module: str = "train") -> str:
        recipe = [f"recipe={self.run.path / CONFIG}"] * (module == "train")
        verb = [word for word in words if "=" not in word]
        return shlex.join(["python", "-m", module, *verb, *recipe, *(word for word in words if "=" in word)])


def _quoted(path: str) -> str:
    """Quotes a path for Hydra, where it needs that."""
    return path if shlex.quote(path) == path and not set(path) & set(",=") else '"' + path.replace('"', '\\"') + '"'
