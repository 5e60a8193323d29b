"""The quality of data preparation on public data: near-duplicates across the split, and split sizes.

    python scripts/check_data_prep.py DATA

DATA holds bitext/support.csv and fairness/adult.csv. docs/figures.md says where they come from, and has the
figures.
"""

import csv
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from scipy.sparse import csr_array

from data_prep.prepared import Prepared
from data_prep.stage import prepare_anew
from retort.cli.environment import quiet_libraries
from retort.config.schema import DataConfig, ModelConfig
from retort.io.console import console
from retort.io.files import write_jsonl
from retort.model.base import BaseModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADULT_FIVE = ("age", "education", "occupation", "sex", "hours_per_week")
SEEDS = range(5)


def prepared(base: BaseModel, path: Path, seed: int = 0) -> Prepared:
    with console.capture():
        return prepare_anew(DataConfig(path=(str(path),)), base, seed)


def with_near_duplicates(held_out: Sequence[str], train: Sequence[str]) -> int:
    """By brute force: how many held-out texts have character 5-gram Jaccard of 0.8 or more with one in train."""
    vocabulary: dict[str, int] = {}
    grams = [{text[i : i + 5] for i in range(max(1, len(text) - 4))} for text in [*held_out, *train]]
    cells = [(row, vocabulary.setdefault(gram, len(vocabulary))) for row, some in enumerate(grams) for gram in some]
    matrix = csr_array(([1] * len(cells), tuple(zip(*cells, strict=True))))
    ours, theirs = matrix[: len(held_out)], matrix[len(held_out) :]
    shared = (ours @ theirs.T).toarray()
    return int((shared >= 0.8 * (ours.sum(1)[:, None] + theirs.sum(1) - shared)).any(1).sum())


def shares(data: Prepared) -> str:
    total = sum(map(len, data.parts.values()))
    return ", ".join(f"{name} {len(part) / total:.1%}" for name, part in data.parts.items())


def check_near_duplicates(base: BaseModel, path: Path) -> None:
    for seed in SEEDS:
        data = prepared(base, path, seed)
        print(f"bitext, seed {seed}: {shares(data)}")
        prompts = [example.prompt[-1]["content"] for part in data.parts.values() for example in part.examples]
        instructions = [prompt.rpartition("\n\n")[0] for prompt in prompts]  # without the constant context
        views = {"prompts": prompts, "instructions": instructions, "lower case": [i.lower() for i in instructions]}
        for view, texts in views.items():
            mixed, cut = random.Random(seed).sample(texts, len(texts)), len(data.train)
            copies, by_chance = (
                with_near_duplicates(texts[cut:], texts[:cut]),
                with_near_duplicates(mixed[cut:], mixed[:cut]),
            )
            print(f"  {view}: {copies} of {len(texts) - cut} have a near-duplicate in train; at random, {by_chance}")


def check_templates(base: BaseModel, path: Path) -> None:
    with path.open(encoding="utf-8", newline="") as file:
        people = list(csv.DictReader(file, skipinitialspace=True))
    everything = [column for column in people[0] if column != "income"]
    for columns in (ADULT_FIVE, [column for column in everything if column != "fnlwgt"], everything):
        question = "Does this person earn over 50K a year? "
        rows = [
            {"prompt": question + ", ".join(f"{c}: {person[c]}" for c in columns), "completion": person["income"]}
            for person in people
        ]
        with tempfile.TemporaryDirectory() as folder:
            write_jsonl(Path(folder) / "adult.jsonl", rows)
            print(f"adult, {len(columns)} columns: {shares(prepared(base, Path(folder) / 'adult.jsonl'))}")


def main(data: Path) -> None:
    quiet_libraries()
    base = BaseModel.resolve(ModelConfig(name=MODEL))
    check_near_duplicates(base, data / "bitext/support.csv")
    check_templates(base, data / "fairness/adult.csv")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
