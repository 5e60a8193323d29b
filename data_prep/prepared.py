"""Prepared data, and its place in the run folder."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.labels import ROWS_SAMPLED, label_counts, teaches_only_its_answer
from data_prep.parallel import parallel_map
from data_prep.spool import Selection, Spool
from retort.example import Example
from retort.io.files import read_json, read_jsonl, write_json, write_jsonl
from retort.tokenization.encoder import Encoded, Encoder

PARTS = ("train", "validation", "test")
CALIBRATION, PREFERENCES = READ_AGAIN = "calibration", "preferences"  # of the listings
EncodedRow = tuple[Example, Encoded]


@dataclass(frozen=True, slots=True)
class Rejection:
    file: str
    line: int
    reason: str
    matches: str | None = None  # the held-out row that it is a near-duplicate of

    @staticmethod
    def of(example: Example, reason: str, matches: str | None = None) -> "Rejection":
        file, _, line = example.source_id.rpartition(":")
        return Rejection(file, int(line), reason, matches)

    @property
    def id(self) -> str:
        return f"{self.file}:{self.line}"

    def as_row(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Part:
    """The rows are read from disk as they are asked for."""

    examples: Sequence[Example]
    encoded: Sequence[Encoded]
    lengths: Sequence[int]

    @staticmethod
    def of(rows: Iterable[dict[str, Any]], encoder: Encoder) -> "Part":
        """Encodes the rows on every core."""
        return Part.of_encoded(parallel_map(lambda row: (e := Example(**row), encoder.encode(e)), iter(rows)))

    @staticmethod
    def of_encoded(rows: Iterable[EncodedRow]) -> "Part":
        examples, tokens, lengths = Spool[Example](), Spool[Encoded](), []
        for example, encoded in rows:
            examples.append(pickle.dumps(example))
            tokens.append(pickle.dumps(encoded))
            lengths.append(encoded.tokens_in_one_pack)
        return Part(Selection(examples, range(len(lengths))), Selection(tokens, range(len(lengths))), lengths)

    def __iter__(self) -> Iterator[EncodedRow]:
        return zip(self.examples, self.encoded, strict=True)

    def only(self, indices: Sequence[int]) -> "Part":
        return Part(
            Selection(self.examples, indices), Selection(self.encoded, indices), [self.lengths[i] for i in indices]
        )

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def labels(self) -> dict[str, int]:
        """Each label's number of rows, if a label is all that the rows teach."""
        return label_counts(self.examples) if all(map(teaches_only_its_answer, self.examples[:ROWS_SAMPLED])) else {}

    @property
    def longest(self) -> Encoded:
        return self.encoded[int(np.argmax(self.lengths))]


@dataclass(frozen=True)
class Prepared:
    train: Part
    validation: Part
    test: Part
    rejected: list[Rejection]
    report: dict[str, Any]
    listings: Mapping[str, Sequence[dict[str, Any]]] = field(default_factory=dict)  # further JSONL files, by name

    @property
    def parts(self) -> dict[str, Part]:
        return {name: getattr(self, name) for name in PARTS}

    @property
    def calibration(self) -> list[Example]:
        """The rows that were split off to set a cascade's threshold."""
        return [Example(**row) for row in self.listings.get(CALIBRATION, ())]

    def write(self, folder: Path) -> None:
        for name, part in self.parts.items():
            write_jsonl(folder / f"{name}.jsonl", (example.as_row() for example in part.examples))
        write_jsonl(folder / "rejected.jsonl", map(Rejection.as_row, self.rejected))
        for name, rows in self.listings.items():
            write_jsonl(folder / f"{name}.jsonl", rows)
        write_json(folder / "report.json", self.report)

    @staticmethod
    def load(folder: Path, encoder: Encoder) -> "Prepared":
        train, validation, test = (Part.of(read_jsonl(folder / f"{name}.jsonl"), encoder) for name in PARTS)
        rejected = [Rejection(**row) for row in read_jsonl(folder / "rejected.jsonl")]
        listings = {name: list(read_jsonl(path)) for name in READ_AGAIN if (path := folder / f"{name}.jsonl").exists()}
        return Prepared(train, validation, test, rejected, read_json(folder / "report.json"), listings)
