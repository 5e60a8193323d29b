"""The gates stage: load what the run saved, measure it on the test rows, and store the verdict."""

import math
from dataclasses import dataclass
from typing import Any

import pydantic
from peft import PeftModel

from data_prep.prepared import Part
from eval.gates import SANITY_CHECK, GateResult, Verdict, judge, named_gates, overall
from eval.measure import measure
from eval.metrics import METRICS, Outcome
from retort.base_model import BaseModel
from retort.config import Config, as_plain
from retort.device import Device, release_memory
from retort.files import digest, discard, file_digest, read_json, whole, write_json, write_jsonl
from retort.loading import load_tuned, load_weights
from retort.run_folder import RunFolder


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    gates: dict[str, GateResult]
    sanity_check_only: bool
    fingerprint: str  # of the gates, the weights and the rows


def run_gates(config: Config, base: BaseModel, device: Device, rows: Part, folder: RunFolder) -> Report:
    named = named_gates(config.eval)
    gates = named or SANITY_CHECK
    judged = [*sorted(folder.model.glob("*.safetensors")), folder.data / "test.jsonl"]
    fingerprint = digest([as_plain(config.eval), [file_digest(path) for path in judged]])
    if (stored := folder.eval / "gates.json").is_file():
        if read_json(stored)["fingerprint"] == fingerprint:
            return pydantic.TypeAdapter(Report).validate_python(read_json(stored))
        discard(folder.eval)  # an old verdict must not outlive a run that breaks

    needs = {METRICS[gate.metric].needs for gate in gates.values()}
    model = load_tuned(base, device, folder.model, nf4=config.method.name == "qlora")
    outcomes = measure("gates", model, rows, needs, base.encoder, device, config)
    base_outcomes: list[Outcome] = []
    if base_needs := {METRICS[gate.metric].needs for gate in gates.values() if gate.vs}:
        model = model.unload() if isinstance(model, PeftModel) else None
        release_memory()
        model = load_weights(base, device) if model is None else model
        base_outcomes = measure("base", model, rows, base_needs, base.encoder, device, config)

    results = {name: judge(gate, outcomes, base_outcomes) for name, gate in gates.items()}
    report = Report(overall(results.values()), results, not named, fingerprint)
    with whole(folder.eval) as partial:
        write_jsonl(partial / "predictions.jsonl", _predictions(rows, outcomes, base_outcomes))
        write_json(partial / "gates.json", as_plain(report))
    return report


def _predictions(rows: Part, outcomes: list[Outcome], base_outcomes: list[Outcome]) -> list[dict[str, Any]]:
    return [
        {"id": example.id, "reference": outcome.reference, **_fields(outcome)}
        | ({"base": _fields(base_outcomes[index])} if base_outcomes else {})
        for index, (example, outcome) in enumerate(zip(rows.examples, outcomes, strict=True))
    ]


def _fields(outcome: Outcome) -> dict[str, Any]:
    scores = {name: metric.score(outcome) for name, metric in METRICS.items()}
    answer = outcome.prediction
    return ({"prediction": answer.text, "stopped": answer.stopped, "tokens": answer.tokens} if answer else {}) | {
        "scores": {name: score if math.isfinite(score) else None for name, score in scores.items() if score is not None}
    }
