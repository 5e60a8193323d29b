"""Flips 5% of Banking77's training labels at random, and counts how many of them the run's suspects find.

python scripts/find_flips.py BANKING77_FOLDER OUT_FOLDER

The share of the time is that of one command, so it means nothing for a run that was resumed.
"""

import random
import time
from typing import Any
from unittest.mock import patch

from experiment import SMALL_MODEL, folders, gates_of, read_csv, show_table

from retort.io.files import read_jsonl, write_jsonl
from train import pipeline
from train.suspects import find_suspects

FLIPPED_SHARE = 0.05


def main() -> None:
    source, out = folders(__doc__)
    rows, rng = read_csv(source / "train.csv"), random.Random(0)
    labels = sorted({row["category"] for row in rows})
    truth = {}
    for at in rng.sample(range(len(rows)), round(FLIPPED_SHARE * len(rows))):
        truth[f"{out}/flipped.jsonl:{at + 1}"] = label = rows[at]["category"]
        rows[at]["category"] = rng.choice([other for other in labels if other != label])
    write_jsonl(out / "flipped.jsonl", rows)
    seconds = []

    def timed(*arguments: Any) -> Any:
        started, found = time.process_time(), find_suspects(*arguments)
        seconds.append(time.process_time() - started)
        return found

    started = time.process_time()
    with patch.object(pipeline, "find_suspects", timed):
        job = [SMALL_MODEL, f"data.path={out}/flipped.jsonl", "data.test=0.02", "data.validation=0", "train.epochs=1"]
        gates_of(out / "run", job)
    flips = truth.keys() & {row["id"] for row in read_jsonl(out / "run/data/train.jsonl")}
    suspects = list(read_jsonl(out / "run/data/suspects.jsonl"))
    found = [row for row in suspects[: len(flips)] if row["id"] in flips]
    mended = [row for row in found if row["suggested"] == truth[row["id"]]]
    figures = {
        "Flipped training rows": len(flips),
        "Suspects": len(suspects),
        "Flips among as many top suspects": f"{len(found) / len(flips):.1%}",
        "Flips anywhere in the list": f"{sum(row['id'] in flips for row in suspects) / len(flips):.1%}",
        "Found flips whose suggestion is the true label": f"{len(mended) / len(found):.1%}",
        "Share of this command's processor time": f"{sum(seconds) / (time.process_time() - started):.1%}",
    }
    show_table(["Figure", "Value"], [[name, str(value)] for name, value in figures.items()])


if __name__ == "__main__":
    main()
