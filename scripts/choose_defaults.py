"""Tries training settings on several tasks, and scores each on held-out rows. No official test row is read.

python scripts/choose_defaults.py DATA OUT_FOLDER    # DATA holds banking77/, dolly/ and formats/
"""

from itertools import islice
from pathlib import Path

from experiment import SMALL_MODEL, folders, gates_of, read_csv, show_table

from retort.io.files import read_jsonl, write_jsonl

DOLLY_ROWS, DOLLY_CHARACTERS, PAGES = 520, 400, 60
USUAL_RATE, TWO_EPOCHS = "train.learning_rate=2e-4", "train.epochs=2"
SHORT_TRIALS = ("", USUAL_RATE, "train.learning_rate=3e-3", "method.rank=64 method.alpha=128")
TRIALS = {
    "intents": ["", *(f"{TWO_EPOCHS} {trial}".strip() for trial in SHORT_TRIALS)],
    "dolly": ["", USUAL_RATE],
    "text": ["", USUAL_RATE],
    "tools": ["", USUAL_RATE],
}


def jobs(data: Path, out: Path) -> dict[str, list[str]]:
    """Writes each task's rows, and returns its settings. The ten intents about transfers are hard to tell apart."""
    intents = [row for row in read_csv(data / "banking77/train.csv") if "transfer" in row["category"]]
    dolly = [row for row in read_jsonl(data / "dolly/dolly.jsonl") if _characters(row) <= DOLLY_CHARACTERS]
    write_jsonl(out / "intents.jsonl", intents)
    write_jsonl(out / "dolly.jsonl", dolly[:DOLLY_ROWS])
    write_jsonl(out / "text.jsonl", islice(read_jsonl(data / "formats/raw-text.jsonl"), PAGES))
    accuracy, loss = "eval.gates.score={metric:exact_match,min:0.5}", "eval.gates.score={metric:loss,vs:base}"
    windows = ["data.max_length=512", "train.batch_size=2", "train.epochs=1"]
    return {
        "intents": [f"data.path={out}/intents.jsonl", "data.test=0.35", "data.stratify=category", accuracy],
        "dolly": [f"data.path={out}/dolly.jsonl", "data.test=0.4", loss],
        "text": [f"data.path={out}/text.jsonl", "data.test=0.25", *windows, loss],
        "tools": ["data.path=bundled:support_tools.jsonl", "model.template=chatml", "data.test=0.4", loss],
    }


def _characters(row: dict[str, str]) -> int:
    return len(row["instruction"] + row["context"] + row["response"])


def main() -> None:
    data, out = folders(__doc__)
    table = []
    for task, job in jobs(data, out).items():
        for number, trial in enumerate(TRIALS[task]):
            settings = [SMALL_MODEL, "data.validation=0", *job, *trial.split()]
            score = gates_of(out / f"{task}-{number}", settings)["score"]
            table.append(
                [task, trial or "the defaults", f"{score.change_text or score.value_text} ({score.interval_text})"]
            )
    show_table(["Task", "Settings", "Exact match for intents, and else the change in loss"], table)


if __name__ == "__main__":
    main()
