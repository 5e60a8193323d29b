"""Setting runs beside each other: the settings that differ, each gate, time and size."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from eval.bootstrap import SetSample
from eval.intervals import Estimate, Sample
from eval.metrics import Metric, Outcome
from eval.metrics.registry import METRICS
from eval.results import Figure, GateResult, Verdict, results_of, verdict_of
from eval.rows import REFERENCES, TEST, Rows
from retort.errors import InputError
from retort.example import Example
from retort.io.files import digest, read_jsonl
from retort.model.provenance import Provenance
from retort.runs.history import History
from retort.runs.stored import StoredRun
from retort.tokenization.replies import Prediction

NOT_SETTINGS = ("out", "name", "dry_run")
LIMITS = ("min", "max", "vs", "margin", "interval")  # of a gate; they don't change a row's score


@dataclass(frozen=True)
class ComparedRun:
    name: str
    run: StoredRun
    verdict: Verdict | None
    gates: dict[str, GateResult]
    history: History

    @staticmethod
    def of(name: str, run: StoredRun) -> "ComparedRun":
        results, metrics = results_of(run.path), run.metrics
        if not results:
            raise InputError(f"The run in {run.path} has no verdict yet. Run its training command again.")
        return ComparedRun(name, run, verdict_of(run.path), results.gates, History.read(run.checked(metrics)))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Data counts by its contents, which may have changed under the same name."""
        settings, identity = dict(_flat(self.run.settings())), self.run.manifest()["identity"]
        usual = r"eval\.gates\..+\.(interval|system|scrub)"  # true unless they are set
        settings = {key: value for key, value in settings.items() if not (value is True and re.fullmatch(usual, key))}
        files = [key for key in ("data.path", "data.validation", "data.test") if isinstance(identity.get(key), list)]
        return settings | {f"{key} (contents)": digest(identity[key])[:8] for key in files}

    @property
    def validation_loss(self) -> float | None:
        return best["validation_loss"] if (best := self.history.best) else None

    @property
    def seconds(self) -> float:
        return float(sum(row["seconds"] for row in self.history.rows))

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.run.model.glob("*.safetensors"))

    @cached_property
    def tokenizer(self) -> str | None:
        return provenance.tokenizer_fingerprint if (provenance := Provenance.read(self.run.model)) else None

    @cached_property
    def predictions(self) -> list[dict[str, Any]]:
        return list(read_jsonl(self.run.eval / "predictions.jsonl"))

    @cached_property
    def test_rows(self) -> dict[str, Example]:
        return {example.id: example for example in self.run.examples(TEST)}

    def scored(self, gate: GateResult) -> dict[tuple[str, int], dict[str, Any]]:
        """Returns a gate's rows by their contents and a count of repeats, since another file gives other ids."""
        found: dict[tuple[str, int], dict[str, Any]] = {}
        counts: dict[str, int] = {}
        for row in self.predictions:
            if row["data"] == gate.data and gate.score_key in row["scores"]:
                example = self.test_rows.get(row["id"]) if gate.data == TEST else None
                turns = [m["content"] for m in example.prompt if m["role"] != "system"] if example else row["prompt"]
                key = digest([turns, row["reference"]])
                counts[key] = counts.get(key, 0) + 1
                found[key, counts[key]] = row
        return found

    def scoring(self, name: str) -> dict[str, Any]:
        """Returns the settings of a gate that decide a row's score."""
        prefix = f"eval.gates.{name}."
        own = {key.removeprefix(prefix): value for key, value in self.settings.items() if key.startswith(prefix)}
        return {key: value for key, value in own.items() if value and key not in (*LIMITS, "metric", "system", "scrub")}


@dataclass(frozen=True)
class GateComparison:
    """One run's result on one gate. `difference` is its score less the first run's, where their rows can be paired."""

    result: GateResult
    difference: Figure | None
    why_unpaired: str = ""

    @property
    def score(self) -> float | None:
        """The run's own, also where the gate's value is a difference from a rival."""
        return self.result.model if self.result.vs else self.result.value


@dataclass(frozen=True)
class RunComparison:
    runs: list[ComparedRun]
    settings: dict[str, list[Any]]  # those that differ, with each run's value
    gates: dict[str, list[GateComparison | None]]  # None for a run without that gate

    @staticmethod
    def of(paths: Sequence[str], names: Sequence[str] = ()) -> "RunComparison":
        if len(paths) < 2:
            raise InputError("A comparison takes two runs or more.")
        stored = list(map(StoredRun.named, paths))
        short = [run.path.name for run in stored]
        names = names or (short if len(set(short)) == len(short) else paths)
        runs = list(map(ComparedRun.of, names, stored))
        keys = dict.fromkeys(key for run in runs for key in run.settings if key not in NOT_SETTINGS)
        values = {key: [run.settings.get(key) for run in runs] for key in keys}
        differing = {
            key: each for key, each in values.items() if len({json.dumps(_or_unset(value)) for value in each}) > 1
        }
        gates = dict.fromkeys(name for run in runs for name in run.gates)
        return RunComparison(runs, differing, {name: [_compared(name, run, runs[0]) for run in runs] for name in gates})

    def save(self, path: str | Path) -> Path:
        """Writes the comparison as one page, with the loss curves overlaid."""
        from eval.report.comparison import write_page

        write_page(self, path := Path(path).expanduser())
        return path

    def __repr__(self) -> str:
        from eval.report.comparison import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from eval.report.comparison import as_html

        return as_html(self)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _or_unset(value: Any) -> Any:
    """A key that one release lacks is no difference from another's empty one."""
    return None if value == [] else value


def _compared(name: str, run: ComparedRun, first: ComparedRun) -> GateComparison | None:
    if not (gate := run.gates.get(name)):
        return None
    if run is first:
        return GateComparison(gate, None)
    if not (other := first.gates.get(name)):
        return GateComparison(gate, None, "the first run lacks this gate")
    if gate.metric != other.metric or run.scoring(name) != first.scoring(name):
        return GateComparison(gate, None, "scored differently")
    if gate.slices or run.scoring(name).get("percentile") or gate.metric in ("preference", "tool_entropy"):
        return GateComparison(gate, None, "not a score over all rows")
    if gate.metric in ("loss", "tokens") and run.tokenizer != first.tokenizer:
        return GateComparison(gate, None, "another tokenizer")
    ours, theirs = run.scored(gate), first.scored(other)
    if ours.keys() != theirs.keys():
        return GateComparison(gate, None, "other rows")
    pairs = [(ours[key], theirs[key]) for key in ours]
    pairs = [(a, b) for a, b in pairs if None not in (a["scores"][gate.score_key], b["scores"][other.score_key])]
    if not pairs:
        return GateComparison(gate, None, "no scored rows")
    estimate = _paired(gate, other, pairs, _groups(run, gate, [row for row, _ in pairs]))
    value, low, high = (end if math.isfinite(end) else None for end in (estimate.value, estimate.low, estimate.high))
    scores = (each.model if each.vs else each.value for each in (gate, other))
    return GateComparison(gate, Figure(len(pairs), None, value, low, high, *scores))


def _groups(run: ComparedRun, gate: GateResult, rows: Sequence[dict[str, Any]]) -> Any:
    known = run.test_rows if gate.data == TEST else {}
    examples = [known.get(row["id"]) or _as_outcome(row).example for row in rows]
    return Rows(gate.data, examples, keep_together=run.settings["data.keep_together"]).groups


def _paired(gate: GateResult, other: GateResult, pairs: Sequence[tuple[Any, Any]], groups: Any) -> Estimate:
    ours, theirs = (
        np.array([pair[at]["scores"][each.score_key] for pair in pairs]) for at, each in enumerate((gate, other))
    )
    metric = METRICS.get(gate.metric) or _users_metric(np.concatenate([ours, theirs]))
    span = metric.bounds[1] - metric.bounds[0]
    if not metric.aggregate:
        return Sample(ours - theirs, groups, (-span, span), metric.binary, paired=True).estimate()
    counts = [
        [getattr(metric.score(_as_outcome(row)), "counts", {}) for row in side] for side in zip(*pairs, strict=True)
    ]
    return SetSample(counts, groups, metric.aggregate, (-span, span)).estimate()


def _users_metric(scores: Any) -> Metric:
    """Its code is not run, so its range is taken from its scores."""
    is_share = bool(((scores >= 0) & (scores <= 1)).all())
    return Metric(float, bounds=(0, 1) if is_share else (-math.inf, math.inf), binary=set(scores) <= {0, 1})


def _as_outcome(row: dict[str, Any]) -> Outcome:
    """A cut-off answer counts as an empty one, as it did in its gate."""
    messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["reference"]}]
    answer = Prediction("", row.get("prediction", "") if row.get("stopped", True) else "", True, None)
    return Outcome(Example(row["id"], messages, meta={REFERENCES: row.get(REFERENCES)}), row["reference"], (), answer)
