"""Raw text, then tuning, then DPO, each run going on from the last, and a checked merge at the end.

python scripts/chained_runs.py DATA_FOLDER OUT_FOLDER

DATA_FOLDER holds formats/raw-text.jsonl and dolly/dolly.jsonl.
"""

from typing import Any

from experiment import folders, gates_of, show_table

from retort.io.files import read_jsonl, write_jsonl

BASE = "HuggingFaceTB/SmolLM2-135M"
LONGEST = 260  # characters of a prompt with its answer, to keep this within reach of a CPU
TUNED_ROWS, FIRST_PAIR, PAIRS = 300, 150, 450  # so a third of the pairs have prompts that the second run saw
OPENINGS = ("Good question.", "Here you go.")


def pair(row: dict[str, Any]) -> dict[str, str]:
    """The rule: the first opening suits a prompt with a question mark, and the second any other."""
    chosen, rejected = OPENINGS if "?" in row["prompt"] else OPENINGS[::-1]
    return {
        "prompt": row["prompt"],
        "chosen": f"{chosen} {row['completion']}",
        "rejected": f"{rejected} {row['completion']}",
    }


def main() -> None:
    source, out = folders(__doc__)
    dolly = [row for row in read_jsonl(source / "dolly/dolly.jsonl") if not row["context"]]
    rows = [{"prompt": row["instruction"], "completion": row["response"]} for row in dolly]
    rows = [row for row in rows if len(row["prompt"] + row["completion"]) <= LONGEST]
    write_jsonl(out / "answers.jsonl", rows[:TUNED_ROWS])
    write_jsonl(out / "pairs.jsonl", map(pair, rows[FIRST_PAIR : FIRST_PAIR + PAIRS]))
    runs = {
        "text": [f"model.name={BASE}", f"data.path={source}/formats/raw-text.jsonl", "data.max_length=512"],
        "tuned": [f"model.name={out}/text", f"data.path={out}/answers.jsonl", "model.template=chatml"],
        "dpo": [f"model.name={out}/tuned", f"data.path={out}/pairs.jsonl", "export.formats=merged"],
    }
    runs["text"] += ["train.epochs=1", "train.batch_size=8"]
    runs["tuned"] += ["eval.gates.improved={metric:loss,vs:base}"]
    runs["dpo"] += ["data.test=0.2"]
    table, trained = [], set[str]()
    for name, settings in runs.items():
        gates = gates_of(out / name, [*settings, "train.learning_rate=2e-4", f"name={name}"])
        train, test = (
            {row["messages"][0]["content"] for row in read_jsonl(out / name / f"data/{part}.jsonl")}
            for part in ("train", "test")
        )
        for key, gate in gates.items():
            figure = f"{gate.change_text or gate.value_text} ({gate.interval_text})"
            table.append([name, key, figure, gate.verdict, f"{len(test & trained)} of {len(test)}"])
        trained |= train
    show_table(["Run", "Gate", "Figure", "Verdict", "Test rows that an ancestor saw"], table)


if __name__ == "__main__":
    main()
