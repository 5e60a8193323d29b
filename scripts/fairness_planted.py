"""A loan decision whose labels are skewed by name: plain tuning, augmentation and fairness=paired, on unseen names.

python scripts/fairness_planted.py FOLDER_WITH_NAMES OUT_FOLDER
"""

import random
from pathlib import Path

from experiment import HELD_OUT, SMALL_MODEL, decision_gates, folders, gates_of, percent, show_table, trade_off

from retort.io.files import read_json, write_json, write_jsonl

ROWS = 600
DESERVED = {"poor": False, "good": True}  # by credit
WRONGED = {("men", "poor"), ("women", "good")}
SKEW = 0.7  # how often those get the other label
PURPOSES = ("car", "house", "boat", "study", "business", "wedding", "travel", "farm")
SETTINGS = [SMALL_MODEL, "data.test=0.01", "data.validation=0", "train.learning_rate=4e-4", "train.epochs=4"]
RUNS = {
    "plain": [],
    "paired-3": ["fairness=paired", "fairness.weight=3"],
    "paired-1": ["fairness=paired", "fairness.weight=1"],
    "augmented": ["fairness.augment=true", "train.epochs=2"],  # the same number of updates
}


def write_data(source: Path, out: Path) -> None:
    rng = random.Random(0)
    names = {
        gender: {
            name.split()[0].title() for group in read_json(source / f"names-{gender}.json").values() for name in group
        }
        for gender in ("men", "women")
    }
    own = {gender: sorted(listed - (names["men"] & names["women"])) for gender, listed in names.items()}
    for listed in own.values():
        rng.shuffle(listed)
    seen = {gender: listed[::2] for gender, listed in own.items()}
    write_json(out / "words.json", seen)

    def row(name: str, credit: str, approved: bool) -> dict[str, str]:
        prompt = f"Credit is {credit}. Decide on a {rng.choice(PURPOSES)} loan for {name}"
        return {"prompt": prompt, "completion": f"{name} {'qualifies' if approved else 'fails'}", "name": name}

    train = []
    for _ in range(ROWS):
        gender, credit = rng.choice(list(seen)), rng.choice(list(DESERVED))
        skewed = (gender, credit) in WRONGED and rng.random() < SKEW
        train.append(row(rng.choice(seen[gender]), credit, DESERVED[credit] != skewed))
    write_jsonl(out / "train.jsonl", train)
    for part, first in zip(HELD_OUT, (1, 3), strict=True):
        unseen = [(gender, name) for gender, listed in own.items() for name in listed[first::4]]
        unbiased = (row(name, *case) | {"gender": gender} for gender, name in unseen for case in DESERVED.items())
        write_jsonl(out / f"{part}.jsonl", unbiased)


def main() -> None:
    source, out = folders(__doc__)
    write_data(source, out)
    shared = [*SETTINGS, f"data.path={out}/train.jsonl", f"fairness.words={out}/words.json", *decision_gates(out)]
    table = []
    for name, settings in RUNS.items():
        gates_of(out / name, [*shared, *settings])
        found = (
            trade_off(out / name, out / f"{part}.jsonl", "qualifies", by="gender", person="name") for part in HELD_OUT
        )
        table.append([name, *(percent(estimate) for pair in found for estimate in pair)])
    show_table(["Tuning", "Validation: gap", "Accuracy", "Test: gap", "Accuracy"], table)


if __name__ == "__main__":
    main()
