"""The prepare stage: read, set aside what can't be trained on, split, and store."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from data_prep.formats import to_messages
from data_prep.read import BadRow, read_records
from data_prep.split import prompt_key, split
from retort.base_model import BaseModel
from retort.config import DataConfig, as_plain
from retort.console import progress, say
from retort.encoding import Encoded, TemplateMismatch
from retort.errors import InputError
from retort.example import Example
from retort.files import existing_file, read_jsonl, read_users_text, whole, write_jsonl

PARTS = ("train", "validation", "test")
USUAL_MAX_LENGTH = 2048
TOO_LONG_SHARE = 0.05


@dataclass(frozen=True)
class Rejection:
    file: str
    line: int
    reason: str


@dataclass(frozen=True)
class Part:
    examples: list[Example]
    encoded: list[Encoded]

    def __len__(self) -> int:
        return len(self.examples)


@dataclass(frozen=True)
class Prepared:
    train: Part
    validation: Part
    test: Part
    rejected: list[Rejection]

    @property
    def parts(self) -> dict[str, Part]:
        return {name: getattr(self, name) for name in PARTS}

    def describe(self) -> str:
        kept = ", ".join(f"{len(part):,} {name}" for name, part in self.parts.items())
        reasons = Counter(rejection.reason for rejection in self.rejected)
        aside = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
        return kept + (f"; set aside: {aside}" if aside else "")

    def store(self, folder: Path) -> None:
        if folder.exists():
            return
        with whole(folder) as partial:
            for name, part in self.parts.items():
                write_jsonl(partial / f"{name}.jsonl", (example.as_row() for example in part.examples))
            write_jsonl(partial / "rejected.jsonl", map(as_plain, self.rejected))


def prepare(data: DataConfig, base: BaseModel, seed: int, folder: Path) -> Prepared:
    prepared = _load(folder, base) if folder.exists() else _prepare(data, base, seed)
    say("data", prepared.describe())
    return prepared


def _load(folder: Path, base: BaseModel) -> Prepared:
    stored = [[Example(**row) for row in read_jsonl(folder / f"{name}.jsonl")] for name in PARTS]
    train, validation, test = (Part(rows, [base.encoder.encode(row) for row in rows]) for rows in stored)
    return Prepared(train, validation, test, [Rejection(**row) for row in read_jsonl(folder / "rejected.jsonl")])


def _prepare(data: DataConfig, base: BaseModel, seed: int) -> Prepared:
    limit = data.max_length or min(USUAL_MAX_LENGTH, base.context_length or USUAL_MAX_LENGTH)
    held = {"validation": data.validation, "test": data.test}
    sources = [("train", name) for name in data.path] + [(p, v) for p, v in held.items() if isinstance(v, str)]
    rows, rejected = [], []
    for part, name in sources:
        for line, example in _examples(name, data):
            encoded = base.encoder.encode(example)
            if encoded.length > limit:
                rejected.append(Rejection(name, line, "too_long"))
            else:
                rows.append((part, example, encoded))
    pool = [row for row in rows if row[0] == "train"]
    shares = {p: v for p, v in held.items() if not isinstance(v, str)}
    chosen = split([prompt_key(row[1]) for row in pool], shares, seed)
    rows = [(p, *row[1:]) for p, row in zip(chosen, pool, strict=True)] + [row for row in rows if row[0] != "train"]
    parts = [Part([r[1] for r in rows if r[0] == p], [r[2] for r in rows if r[0] == p]) for p in PARTS]
    return Prepared(*parts, rejected)


def _examples(name: str, data: DataConfig) -> Iterator[tuple[int, Example]]:
    system = read_users_text("data.system_file", data.system_file).strip() if data.system_file else None
    for record in read_records(existing_file("data.path", name)):
        messages, meta = to_messages(record.fields, data)
        if system:
            messages = [{"role": "system", "content": system}, *messages]
        yield record.line, Example(f"{name}:{record.line}", messages, meta)
