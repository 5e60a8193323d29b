"""The quality of data preparation on public data: twins across the split, split sizes, and private data found.

    python scripts/check_data_prep.py DATA

DATA holds bitext/support.csv, fairness/adult.csv, dolly/dolly.jsonl and pii/spans.json. docs/data-checks.md says
where they come from, and has the figures.
"""

import csv
import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from scipy.sparse import csr_array

from data_prep.prepare import prepare
from data_prep.prepared import Prepared
from retort.base_model import BaseModel
from retort.cli import quiet_libraries
from retort.compose import compose
from retort.config import DataConfig, ModelConfig
from retort.console import console
from retort.files import read_json, write_jsonl
from retort.privacy.detect import find_private

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = {
    "EMAIL_ADDRESS": "email",
    "CREDIT_CARD": "card",
    "IBAN_CODE": "iban",
    "US_SSN": "national_id",
    "PHONE_NUMBER": "phone",
}
ADULT_FIVE = ("age", "education", "occupation", "sex", "hours_per_week")
SEEDS = range(5)


def prepared(base: BaseModel, path: Path, seed: int = 0) -> Prepared:
    with console.capture(), tempfile.TemporaryDirectory() as folder:
        return prepare(
            replace(compose([], training_job=False), data=DataConfig(path=(str(path),)), seed=seed),
            base,
            Path(folder) / "data",
        )


def with_twins(held_out: Sequence[str], train: Sequence[str]) -> int:
    """By brute force: how many held-out texts have character 5-gram Jaccard of 0.8 or more with one in train."""
    vocabulary: dict[str, int] = {}
    grams = [{text[i : i + 5] for i in range(max(1, len(text) - 4))} for text in [*held_out, *train]]
    cells = [(row, vocabulary.setdefault(gram, len(vocabulary))) for row, some in enumerate(grams) for gram in some]
    matrix = csr_array(([1] * len(cells), tuple(zip(*cells, strict=True))))
    ours, theirs = matrix[: len(held_out)], matrix[len(held_out) :]
    shared = (ours @ theirs.T).toarray()
    return int((shared >= 0.8 * (ours.sum(1)[:, None] + theirs.sum(1) - shared)).any(1).sum())


def shares(data: Prepared) -> str:
    total = sum(map(len, data.parts.values()))
    return ", ".join(f"{name} {len(part) / total:.1%}" for name, part in data.parts.items())


def check_twins(base: BaseModel, path: Path) -> None:
    for seed in SEEDS:
        data = prepared(base, path, seed)
        print(f"bitext, seed {seed}: {shares(data)}")
        prompts = [example.prompt[-1]["content"] for part in data.parts.values() for example in part.examples]
        instructions = [prompt.rpartition("\n\n")[0] for prompt in prompts]  # without the constant context
        views = {"prompts": prompts, "instructions": instructions, "lower case": [i.lower() for i in instructions]}
        for view, texts in views.items():
            mixed, cut = random.Random(seed).sample(texts, len(texts)), len(data.train)
            twins, by_chance = with_twins(texts[cut:], texts[:cut]), with_twins(mixed[cut:], mixed[:cut])
            print(f"  {view}: {twins} of {len(texts) - cut} held out have a twin in train; at random, {by_chance}")


def check_templates(base: BaseModel, path: Path) -> None:
    with path.open(encoding="utf-8", newline="") as file:
        people = list(csv.DictReader(file, skipinitialspace=True))
    everything = [column for column in people[0] if column != "income"]
    for columns in (ADULT_FIVE, [column for column in everything if column != "fnlwgt"], everything):
        question = "Does this person earn over 50K a year? "
        rows = [
            {"prompt": question + ", ".join(f"{c}: {person[c]}" for c in columns), "completion": person["income"]}
            for person in people
        ]
        with tempfile.TemporaryDirectory() as folder:
            write_jsonl(Path(folder) / "adult.jsonl", rows)
            print(f"adult, {len(columns)} columns: {shares(prepared(base, Path(folder) / 'adult.jsonl'))}")


def check_detection(path: Path) -> None:
    wanted, found, flagged, right = (Counter[str]() for _ in range(4))
    for row in read_json(path):
        spans = [(KINDS.get(s["entity_type"]), s["start_position"], s["end_position"]) for s in row["spans"]]
        findings = find_private(row["full_text"], "US")
        for kind, start, end in spans:  # recalled only if all of it is covered
            wanted[kind or ""] += 1
            found[kind or ""] += any(f.kind == kind and f.start <= start and end <= f.end for f in findings)
        for f in findings:
            flagged[f.kind] += 1
            right[f.kind] += any(f.kind == kind and f.start < end and start < f.end for kind, start, end in spans)
    for kind in [*KINDS.values(), "secret"]:
        print(f"{kind}: recall {found[kind]}/{wanted[kind]}, precision {right[kind]}/{flagged[kind]}")


def check_false_alarms(base: BaseModel, path: Path) -> None:
    report = prepared(base, path).report
    aside = {reason: n for reason, n in report["rejected"].items() if reason in (*KINDS.values(), "secret")}
    changed = report["privacy"]["rows_with_stand_ins"]
    share = (changed + sum(aside.values())) / report["read"]
    print(f"{path.name}: {share:.2%} of rows touched; {changed} changed, set aside {json.dumps(aside)}")


def main(data: Path) -> None:
    quiet_libraries()
    base = BaseModel.resolve(ModelConfig(name=MODEL))
    check_detection(data / "pii/spans.json")
    check_false_alarms(base, data / "dolly/dolly.jsonl")
    check_false_alarms(base, data / "bitext/support.csv")
    check_twins(base, data / "bitext/support.csv")
    check_templates(base, data / "fairness/adult.csv")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
