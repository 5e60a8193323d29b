"""What new prompts add to five labelled messages for each of 15 intents.

python scripts/synthesize_banking77.py BANKING77_FOLDER OUT_FOLDER
"""

import shutil
from collections import Counter
from pathlib import Path

from experiment import LARGE, SMALL_MODEL, fifteen_intents, folders, gates_of, percent, show_table

from retort.io.files import write_jsonl

LABELS_A_CLASS, NEW_PROMPTS = 5, 300
TASK = "Tell the intent of a customer's message to their bank."


def settings(source: Path, out: Path) -> list[str]:
    """The teacher is a classifier of the same labels. It only turns down prompts that it would label otherwise."""
    (messages, test), counts, labelled = fifteen_intents(source), Counter[str](), []
    for row in messages:
        counts[row["category"]] += 1
        labelled += [row] * (counts[row["category"]] <= LABELS_A_CLASS)
    write_jsonl(out / "labelled.jsonl", labelled)
    write_jsonl(out / "test.jsonl", test)
    shutil.copyfile(Path(__file__).with_name("banking77_teacher.py"), out / "teacher.py")
    return [
        *(SMALL_MODEL, f"data.path={out}/labelled.jsonl", f"data.test={out}/test.jsonl", "data.validation=0"),
        *("data.near_duplicates=drop", "train.learning_rate=1e-3", "train.epochs=4", "teacher.keep_answers=true"),
        *(f"teacher.model={out}/teacher.py:classify", f"teacher.writer={LARGE}", "teacher.max_new_tokens=48"),
        *(f"teacher.synthesize={NEW_PROMPTS}", f'teacher.task="{TASK}"', "teacher.compare_labels_alone=true"),
        "eval.gates.accurate={metric:exact_match,min:0.5}",
        "eval.gates.gain={metric:exact_match,vs:labels_alone}",
    ]


def main() -> None:
    source, out = folders(__doc__)
    gates = gates_of(out / "run", settings(source, out))
    row = [percent(gates["accurate"]), f"{gates['gain'].other:.1%}", percent(gates["gain"])]
    show_table(["With new prompts", "The labels alone", "Gain"], [row])


if __name__ == "__main__":
    main()
