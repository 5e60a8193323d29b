"""What the experiment scripts share. Each can be run again, and goes on where it stopped."""

import argparse
import csv
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from eval.results import GateResult, Results
from train.__main__ import main as train

SMALL_MODEL = "model.name=HuggingFaceTB/SmolLM2-135M-Instruct"
INTENTS = 15


def folders(description: str | None) -> tuple[Path, Path]:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    return options.data, options.out


def gates_of(
    out: Path, settings: Sequence[str], command: Callable[[Sequence[str]], int] = train
) -> dict[str, GateResult]:
    """Whatever the verdict."""
    if (code := command([*settings, f"out={out}"])) not in (0, 3):
        raise SystemExit(code)
    return Results.read(out / "eval").gates


def percent(gate: GateResult) -> str:
    return f"{gate.value:.1%} ({gate.low:.1%} to {gate.high:.1%})"


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")


def read_csv(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, skipinitialspace=True))


def fifteen_intents(banking77: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Their training messages, shuffled, and their official test rows."""
    messages, chance = read_csv(banking77 / "train.csv"), random.Random(0)
    intents = chance.sample(sorted({row["category"] for row in messages}), INTENTS)
    messages, test = (
        [row for row in rows if row["category"] in intents] for rows in (messages, read_csv(banking77 / "test.csv"))
    )
    chance.shuffle(messages)
    return messages, test
