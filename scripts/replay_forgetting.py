"""How much general loss rises after tuning on 15 Banking77 intents: plain, replaying Dolly, and with self-replay.

python scripts/replay_forgetting.py DATA_FOLDER OUT_FOLDER

DATA_FOLDER holds banking77/, dolly/dolly.jsonl and formats/alpaca.json.
"""

import json

from experiment import SMALL_MODEL, fifteen_intents, folders, gates_of, percent, show_table

from retort.io.files import read_json, read_jsonl, write_jsonl

TASK_ROWS, REPLAY_ROWS, GENERAL_ROWS = 650, 500, 100
LONGEST = 700  # characters of a general row, to keep this within reach of a CPU


def main() -> None:
    source, out = folders(__doc__)
    messages, test = fifteen_intents(source / "banking77")
    dolly = [row for row in read_jsonl(source / "dolly/dolly.jsonl") if len(json.dumps(row)) <= LONGEST]
    held_out = {row["instruction"].strip().casefold() for row in dolly[-GENERAL_ROWS:]}  # Dolly repeats some prompts
    files = {
        "task": messages[:TASK_ROWS],
        "test": test[::2],
        "replay": [row for row in dolly[:REPLAY_ROWS] if row["instruction"].strip().casefold() not in held_out],
        "dolly": dolly[-GENERAL_ROWS:],
        "alpaca": read_json(source / "formats/alpaca.json"),
    }
    for name, rows in files.items():
        write_jsonl(out / f"{name}.jsonl", rows)
    shared = [SMALL_MODEL, f"data.path={out}/task.jsonl", f"data.test={out}/test.jsonl", "data.validation=0"]
    shared += ["train.epochs=2", "train.learning_rate=1e-3", "eval.gates.accurate={metric:exact_match,min:0.7}"]
    shared += [
        f"eval.gates.{name}={{metric:loss,data:{out}/{name}.jsonl,vs:base,margin:0.05}}" for name in ("dolly", "alpaca")
    ]
    runs = {
        "plain": [],
        "dolly": [f"replay.path={out}/replay.jsonl"],
        "self": ["replay.own_answers=true", "replay.max_new_tokens=192"],
    }
    table = []
    for name, settings in runs.items():
        gates = gates_of(out / name, [*shared, *settings])
        rises = [f"{gates[general].value_text} ({gates[general].interval_text})" for general in ("dolly", "alpaca")]
        table.append([name, *rises, percent(gates["accurate"])])
    show_table(["Replay", "Rise in loss: Dolly", "Alpaca", "Task accuracy"], table)


if __name__ == "__main__":
    main()
