"""What train.signal_words does for a router, where a tenth of the messages must be escalated for a rare word in them.

python scripts/signal_words.py BANKING77_FOLDER OUT_FOLDER
"""

import random
from typing import Any

from experiment import SMALL_MODEL, fifteen_intents, folders, gates_of, show_table

from retort.io.files import write_jsonl

TRAINING_ROWS, INTENTS, SEEDS = 400, 4, (0, 1)
CUES = ("lawyer", "ombudsman", "regulator", "journalist", "solicitor", "police", "court", "newspaper")
OTHERS = ("sister", "boss", "neighbour", "landlord", "friend", "teacher", "dentist", "cousin")
FRAMES = ("The {} asked about it.", "I will tell the {}.", "The {} knows.")


def routed(rows: list[dict[str, Any]], one_in: int) -> list[dict[str, str]]:
    """Three times as many rows name someone harmless in the same words, so only the word itself tells."""
    rng, found = random.Random(0), []
    for at, row in enumerate(rows):
        is_cued = at % one_in == 0
        added = rng.choice(FRAMES).format(rng.choice(CUES if is_cued else OTHERS)) if at % one_in < 4 else ""
        answer, kind = ("escalate", "cued") if is_cued else (row["category"], "other")
        found.append({"prompt": f"{row['text']} {added}".strip(), "completion": answer, "kind": kind})
    return found


def main() -> None:
    source, out = folders(__doc__)
    messages, test = fifteen_intents(source)
    intents = sorted({row["category"] for row in test})[:INTENTS]
    messages, test = ([row for row in rows if row["category"] in intents] for rows in (messages, test))
    write_jsonl(out / "train.jsonl", routed(messages[:TRAINING_ROWS], 10))
    write_jsonl(out / "test.jsonl", routed(test, 3))  # more of them, for a narrower interval
    job = [SMALL_MODEL, f"data.path={out}/train.jsonl", f"data.test={out}/test.jsonl", "data.validation=0"]
    job += ["train.learning_rate=1e-3", "train.epochs=1", "eval.gates.right={metric:exact_match,min:0.7,by:kind}"]
    table = []
    for seed in SEEDS:
        for name, settings in {"plain": [], "signal": [f"train.signal_words=[{','.join(CUES)}]"]}.items():
            slices = gates_of(out / f"{name}-{seed}", [*job, f"seed={seed}", *settings])["right"].slices
            table.append([name, str(seed), *(f"{each.value:.1%} of {each.n}" for each in slices.values())])
    show_table(["Training", "Seed", "Rows with a cue", "Other rows"], table)


if __name__ == "__main__":
    main()
