"""Tune a teacher on a third of the messages, let it label the rest, and distil it into a smaller student.

python scripts/distill_banking77.py BANKING77_FOLDER OUT_FOLDER
"""

import argparse
import csv
import random
from pathlib import Path

from retort.files import read_json, write_jsonl
from train.__main__ import main as train

INTENTS = 15
TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_data(source: Path, folder: Path) -> None:
    with (source / "train.csv").open(encoding="utf-8") as first, (source / "test.csv").open(encoding="utf-8") as second:
        messages, test = list(csv.DictReader(first)), list(csv.DictReader(second))
    chance = random.Random(0)
    intents = chance.sample(sorted({row["category"] for row in messages}), INTENTS)
    messages = [row for row in messages if row["category"] in intents]
    chance.shuffle(messages)
    third = len(messages) // 3
    write_jsonl(folder / "labelled.jsonl", messages[:third])
    write_jsonl(folder / "unlabelled.jsonl", ({"text": row["text"]} for row in messages[third:]))
    write_jsonl(folder / "test.jsonl", (row for row in test if row["category"] in intents))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    out, labelled = options.out, options.out / "labelled.jsonl"
    write_data(options.source, out)
    shared = [
        f"data.test={out}/test.jsonl",
        "train.learning_rate=1e-3",
        "eval.gates.accurate={metric:exact_match,min:0.8}",
    ]
    runs = {
        "teacher": [f"model.name={TEACHER}", f"data.path={labelled}", "train.epochs=3"],
        # About as many updates as the distilled student gets.
        "third_alone": [f"model.name={STUDENT}", f"data.path={labelled}", "train.epochs=6"],
        "distilled": [
            f"model.name={STUDENT}",
            f"data.path=[{labelled},{out}/unlabelled.jsonl]",
            f"teacher.model={out}/teacher",
            "teacher.keep_answers=true",
            "eval.gates.kept_up={metric:exact_match,vs:teacher,margin:0.03}",
            f"eval.gates.worth_it={{metric:exact_match,vs:{out}/third_alone}}",
        ],
    }
    for name, settings in runs.items():
        if (code := train([*shared, *settings, f"out={out / name}"])) not in (0, 3):
            raise SystemExit(code)
    for name in runs:
        gate = read_json(out / name / "eval/gates.json")["gates"]["accurate"]
        print(f"{name:<12} {gate['value']:.1%} ({gate['low']:.1%} to {gate['high']:.1%}) on {gate['n']} rows")


if __name__ == "__main__":
    main()
