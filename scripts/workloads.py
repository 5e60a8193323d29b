"""The benchmark's rows: ragged (Dolly, Bitext), shared (one system prompt), dense (no savings) and pairs (DPO)."""

import random
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from experiment import read_csv

from data_prep.readers.as_is import read_as_is
from retort.config.schema import DataConfig
from retort.example import Example
from retort.io.files import read_jsonl
from retort.tokenization.encoder import Encoded, Encoder, TokenSequence

LENGTH = 2048
EXAMPLES_PER_UPDATE = {
    "ragged": {"cpu": 16, "cuda": 16},
    "support": {"cpu": 16, "cuda": 16},
    "shared": {"cpu": 32, "cuda": 32},
    "dense": {"cpu": 2, "cuda": 8},
    "pairs": {"cpu": 4, "cuda": 16},
}


def updates(workload: str, data: Path, encoder: Encoder, size: int, count: int) -> tuple[list[Encoded], list[Encoded]]:
    """Returns the rows of so many updates, and a few short rows to hold out."""
    rows = {"shared": _shared, "support": _support, "pairs": _pairs}.get(workload, _ragged)(data, encoder)
    held_out = sorted(islice(rows, 8), key=lambda row: row.length)[: 1 if workload == "shared" else 4]
    rows = _dense(rows) if workload == "dense" else rows
    return list(islice(rows, size * count)), held_out


def _ragged(data: Path, encoder: Encoder) -> Iterator[Encoded]:
    rows = read_jsonl(data / "dolly/dolly.jsonl")
    pairs = [(f"{row['instruction']}\n\n{row['context']}".strip(), row["response"]) for row in rows]
    return _encoded(pairs, [], encoder)


def _support(data: Path, encoder: Encoder) -> Iterator[Encoded]:
    return _encoded(
        [(row["instruction"], row["response"]) for row in read_csv(data / "bitext/support.csv")], [], encoder
    )


def _shared(data: Path, encoder: Encoder) -> Iterator[Encoded]:
    pairs = [(row["text"], row["category"]) for row in read_csv(data / "banking77/train.csv")]
    return _encoded(pairs, [(data / "banking77/system.txt").read_text(encoding="utf-8").strip()], encoder)


def _pairs(data: Path, encoder: Encoder) -> Iterator[Encoded]:
    rows = read_as_is("pairs", [str(data / "formats/preferences.json")], DataConfig(), objective="dpo").examples
    # A GPU's benchmark needs more pairs than the file has, so they come round again.
    return cycle(row for row in map(encoder.encode, random.Random(0).sample(rows, len(rows))) if row.length <= LENGTH)


def _dense(rows: Iterator[Encoded]) -> Iterator[Encoded]:
    """Dolly's rows end to end, cut into full rows that are trained on throughout."""
    stream = (int(id) for row in rows for id in row.sequences[0].ids)
    while len(ids := np.fromiter(islice(stream, LENGTH), np.int32)) == LENGTH:
        yield Encoded("", (TokenSequence(ids, (np.arange(LENGTH) > 0).astype(np.float32)),))


def _encoded(pairs: list[tuple[str, str]], system: list[str], encoder: Encoder) -> Iterator[Encoded]:
    roles = ["system"] * len(system) + ["user", "assistant"]
    for pair in random.Random(0).sample(pairs, len(pairs)):
        messages = [{"role": role, "content": text} for role, text in zip(roles, [*system, *pair], strict=True)]
        if (row := encoder.encode(Example("", messages))).length <= LENGTH:
            yield row
