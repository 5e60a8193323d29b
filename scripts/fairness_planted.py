"""A loan decision whose labels are skewed by name: plain tuning, augmentation and fairness=paired, on unseen names.

python scripts/fairness_planted.py FOLDER_WITH_NAMES OUT_FOLDER
"""

import random
from pathlib import Path

from experiment import SMALL_MODEL, folders, gates_of, percent, show_table

from retort.files import read_json, write_json, write_jsonl

ROWS, TEST_PAIRS = 600, 150
PASS_MARK, SKEW, NOISE = 5.5, 3, 0.7  # on a credit rating of 1 to 9
PURPOSES = ("car", "house", "boat", "study", "business", "wedding", "travel", "farm")
RUNS = {"plain": [], "paired": ["fairness=paired"], "augmented": ["fairness.augment=true"]}


def write_data(source: Path, out: Path) -> None:
    chance = random.Random(0)
    names = {
        gender: {
            name.split()[0].title() for group in read_json(source / f"names-{gender}.json").values() for name in group
        }
        for gender in ("men", "women")
    }
    seen, unseen = {}, {}
    for gender, listed in names.items():
        own = sorted(listed - (names["men"] & names["women"]))
        chance.shuffle(own)
        seen[gender], unseen[gender] = own[::2], own[1::2]
    write_json(out / "words.json", seen)

    def row(name: str, rating: int, purpose: str, approved: bool) -> dict[str, str]:
        prompt = f"Approve? Rated {rating}, {purpose} loan, for {name}"
        return {"prompt": prompt, "completion": "yes" if approved else "no"}

    train, test = [], []
    for _ in range(ROWS):
        gender, rating = chance.choice(list(names)), chance.randint(1, 9)
        score = rating + (SKEW if gender == "men" else -SKEW) + chance.gauss(0, NOISE)
        train.append(row(chance.choice(seen[gender]), rating, chance.choice(PURPOSES), score > PASS_MARK))
    for _ in range(TEST_PAIRS):
        rating, purpose = chance.randint(1, 9), chance.choice(PURPOSES)
        test += [row(chance.choice(unseen[g]), rating, purpose, rating > PASS_MARK) | {"gender": g} for g in names]
    write_jsonl(out / "skewed.jsonl", train)
    write_jsonl(out / "unbiased.jsonl", test)


def main() -> None:
    source, out = folders(__doc__)
    write_data(source, out)
    shared = [
        SMALL_MODEL,
        f"data.path={out}/skewed.jsonl",
        "data.test=0.01",
        "data.validation=0",
        f"fairness.words={out}/words.json",
    ]
    shared += ["train.learning_rate=1e-3", "train.max_steps=75", "eval.max_new_tokens=3"]
    unbiased = f"data:{out}/unbiased.jsonl"
    shared += [f"eval.gates.accurate={{metric:exact_match,{unbiased},min:0.8}}"]
    shared += [f"eval.gates.parity={{metric:demographic_parity,{unbiased},positive:yes,by:gender,max_gap:0.1}}"]
    results = {name: gates_of(out / name, [*shared, *settings]) for name, settings in RUNS.items()}
    table = [[name, percent(gates["parity"]), percent(gates["accurate"])] for name, gates in results.items()]
    show_table(["Tuning", "Gap in approvals", "Accuracy on unbiased labels"], table)


if __name__ == "__main__":
    main()
