"""Distil an embedding classifier that has ten labels a class, and cascade to it from a student of those labels alone.

python scripts/distill_banking77.py BANKING77_FOLDER OUT_FOLDER
"""

import random
import shutil
from collections import Counter
from pathlib import Path

from experiment import SMALL_MODEL, folders, gates_of, percent, read_csv, show_table

import retort
from data_prep import dedup
from eval.results import GateResult
from retort.example import Example
from retort.io.files import write_jsonl

LABELS_A_CLASS, CALIBRATION_PROMPTS, UPDATES = 10, 2000, 1200
ACCURATE = "eval.gates.accurate={metric:exact_match,min:0.7}"


def write_files(source: Path, out: Path) -> None:
    """No labelled message is a near-duplicate of a test message, so that both students and the teacher get them all."""
    messages, test = read_csv(source / "train.csv"), read_csv(source / "test.csv")
    random.Random(0).shuffle(messages)
    like_test = dedup.among(*([_example(row["text"]) for row in rows] for rows in (messages, test)))
    labelled, bare, counts = [], [], Counter[str]()
    for at, row in enumerate(messages):
        if at not in like_test and counts[row["category"]] < LABELS_A_CLASS:
            labelled.append(row)
            counts[row["category"]] += 1
        else:
            bare.append({"text": row["text"]})
    files = {"labelled": labelled, "bare": bare, "calibration": bare[:CALIBRATION_PROMPTS], "test": test}
    for name, rows in files.items():
        write_jsonl(out / f"{name}.jsonl", rows)
    shutil.copyfile(Path(__file__).with_name("banking77_teacher.py"), out / "teacher.py")


def tuned(out: Path, name: str, settings: list[str]) -> dict[str, GateResult]:
    """There are no labels to spare for validation, so the last step is kept."""
    job = [SMALL_MODEL, f"data.test={out}/test.jsonl", "data.validation=0", "train.learning_rate=1e-3", ACCURATE]
    return gates_of(out / name, [*job, f"train.max_steps={UPDATES}", *settings])


def labels_alone(out: Path) -> dict[str, GateResult]:
    return tuned(out, "labels_alone", [f"data.path={out}/labelled.jsonl"])


def distilled(out: Path, function: str) -> dict[str, GateResult]:
    rows = f"data.path=[{out}/labelled.jsonl,{out}/bare.jsonl]"
    return tuned(out, function, [rows, f"teacher.model={out}/teacher.py:{function}", "teacher.keep_answers=true"])


def cascade(out: Path) -> retort.Run:
    settings = {"cascade.margin": 0.02, "cascade.data": out / "calibration.jsonl", "out": out / "cascade"}
    return retort.evaluate(out / "labels_alone", settings | {"teacher.model": f"{out}/teacher.py:classify"})


def _example(text: str) -> Example:
    return Example("", [{"role": "user", "content": text}]).awaiting_answer()


def main() -> None:
    source, out = folders(__doc__)
    write_files(source, out)
    results = {"labels_alone": labels_alone(out)} | {name: distilled(out, name) for name in ("classify", "propagate")}
    cascade(out)
    print(retort.compare(*(out / name for name in results)))
    show_table(["Student", "Exact match"], [[name, percent(gates["accurate"])] for name, gates in results.items()])


if __name__ == "__main__":
    main()
