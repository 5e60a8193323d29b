"""Tunes with LoRA, full tuning and QLoRA, each at its defaults, and pairs their answers on the same held-out rows.

python scripts/compare_methods.py BANKING77_FOLDER OUT_FOLDER

All rows are from the training file, so defaults may be chosen on them.
"""

from experiment import SMALL_MODEL, fifteen_intents, folders, gates_of

import retort
from retort.io.files import write_jsonl

METHODS, MESSAGES, HELD_OUT_SHARE = ("lora", "full", "qlora"), 1500, 0.7


def main() -> None:
    source, out = folders(__doc__)
    write_jsonl(out / "intents.jsonl", fifteen_intents(source)[0][:MESSAGES])
    job = [SMALL_MODEL, f"data.path={out}/intents.jsonl", "data.stratify=category", "data.validation=0"]
    job += [f"data.test={HELD_OUT_SHARE}", "eval.gates.accurate={metric:exact_match,min:0.8}"]
    for method in METHODS:
        gates_of(out / method, [*job, f"method={method}"])
    print(retort.compare(*(out / method for method in METHODS)))


if __name__ == "__main__":
    main()
