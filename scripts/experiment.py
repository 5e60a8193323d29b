"""What the experiment scripts share. Each can be run again, and goes on where it stopped."""

import argparse
import csv
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eval.intervals import Estimate, Sample, gap
from eval.results import GateResult, Results
from retort.io.files import read_jsonl
from train.__main__ import main as train

SMALL, MIDDLE, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
SMALL_MODEL = f"model.name={SMALL}"
INTENTS = 15
HELD_OUT = ("validation", "test")  # defaults are chosen on the first
TradeOff = tuple[Estimate, Estimate]  # the parity gap, and the accuracy


def folders(description: str | None) -> tuple[Path, Path]:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    return options.data, options.out


def gates_of(out: Path, settings: Sequence[str]) -> dict[str, GateResult]:
    """Whatever the verdict."""
    if (code := train([*settings, f"out={out}"])) not in (0, 3):
        raise SystemExit(code)
    return Results.read(out / "eval").gates


def distillation_job(out: Path, new_tokens: int, learning_rate: float, updates: int) -> list[str]:
    """From the 360M to the 135M, on the prompts in train.jsonl and test.jsonl. So small a teacher often runs on."""
    return [
        *(SMALL_MODEL, f"data.path={out}/train.jsonl", f"data.test={out}/test.jsonl", "data.validation=0"),
        *(f"teacher.model={MIDDLE}", f"teacher.max_new_tokens={new_tokens}", f"eval.max_new_tokens={new_tokens}"),
        *("teacher.max_lost=0.5", "data.near_duplicates=drop"),
        *(f"train.learning_rate={learning_rate}", f"train.max_steps={updates}"),
    ]


def decision_gates(folder: Path) -> list[str]:
    """They have the model decide every held-out row, for `trade_off` to read."""
    gate = "eval.gates.{0}_accuracy={{metric:exact_match,min:0.75,data:{1}/{0}.jsonl,interval:false}}"
    return ["eval.max_new_tokens=8", *(gate.format(part, folder) for part in HELD_OUT)]


def trade_off(run: Path, file: Path, positive: str, by: str, person: str | None = None) -> TradeOff:
    """A gate's interval counts like prompts as one row. Here they are different people, so each person counts once."""
    rows = list(read_jsonl(file))
    answers = {
        row["id"]: row["prediction"] for row in read_jsonl(run / "eval/predictions.jsonl") if "prediction" in row
    }
    said = np.array([_last_word(answers[f"{file}:{line}"]) for line in range(1, len(rows) + 1)])
    truth, groups = np.array([_last_word(row["completion"]) for row in rows]), np.array([row[by] for row in rows])
    people = np.unique([row[person] for row in rows], return_inverse=True)[1] if person else np.arange(len(rows))
    approvals = [
        Sample((said == positive)[chosen].astype(float), people[chosen], (0, 1), binary=True)
        for chosen in (groups == group for group in np.unique(groups))
    ]
    return gap(approvals), Sample((said == truth).astype(float), people, (0, 1), binary=True).estimate()


def _last_word(answer: str) -> str:
    return answer.strip().rpartition(" ")[2]


def percent(share: GateResult | Estimate) -> str:
    return f"{share.value:.1%} ({share.low:.1%} to {share.high:.1%})"


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")


def read_csv(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, skipinitialspace=True))


def fifteen_intents(banking77: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Their training messages, shuffled, and their official test rows."""
    messages, rng = read_csv(banking77 / "train.csv"), random.Random(0)
    intents = rng.sample(sorted({row["category"] for row in messages}), INTENTS)
    messages, test = (
        [row for row in rows if row["category"] in intents] for rows in (messages, read_csv(banking77 / "test.csv"))
    )
    rng.shuffle(messages)
    return messages, test
