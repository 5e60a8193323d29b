"""Finding the rows that repeat a row of a given test or validation file. Each is matched directly, never by a chain."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from data_prep.near_duplicates import Wording, is_near_duplicate
from data_prep.screen import Row
from data_prep.spool import Spool
from retort.config.schema import DataConfig
from retort.errors import InputError
from retort.example import Example
from retort.io.sources import KEYS

PRECEDENCE = {"train": 0, "validation": 1, "test": 2}
TOLERATED_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class Overlap:
    match: Row
    is_asked_for: bool = False  # by data.keep_together


def overlaps(
    rows: Sequence[Row], alike: Sequence[int], examples: Spool[Example], data: DataConfig
) -> dict[int, Overlap]:
    """Returns them by their places. `alike` has a number for each row, which it shares with alike prompts."""
    held_out = sorted((row for row in rows if row.part != "train"), key=lambda row: PRECEDENCE[row.part])
    found: dict[int, Overlap] = {}
    if held_out and data.near_duplicates != "keep":
        found |= {at: Overlap(match) for at, match in _shared_beginnings(rows, held_out)}
        found |= {at: Overlap(match) for at, match in _near_duplicates(rows, alike, examples)}
    owners = {row.together: row for row in held_out if row.together}
    for at, row in enumerate(rows if owners else ()):
        if (match := owners.get(row.together)) and _outranks(match, row):
            found[at] = Overlap(match, is_asked_for=True)
    return found


def refuse_large_overlap(rows: Sequence[Row], found: Mapping[int, Overlap], data: DataConfig) -> None:
    if data.near_duplicates or not found:
        return
    for part, total in Counter(row.part for row in rows).items():
        lost = [(rows[at], each.match) for at, each in found.items() if rows[at].part == part and not each.is_asked_for]
        if len(lost) > TOLERATED_SHARE * total:
            row, match = min(lost, key=lambda pair: (pair[0].file, pair[0].line))
            raise InputError(
                f"{KEYS[part]}: {len(lost):,} of {total:,} rows ({len(lost) / total:.0%}) are near-duplicates of "
                f"held-out rows, as {row.file}:{row.line} is of {match.file}:{match.line}. Set "
                "data.near_duplicates=drop to leave them out, or data.near_duplicates=keep to train on them, "
                "which may flatter the scores."
            )


def _outranks(held_out: Row, row: Row) -> bool:
    return PRECEDENCE[held_out.part] > PRECEDENCE[row.part]


def _shared_beginnings(rows: Sequence[Row], held_out: Sequence[Row]) -> Iterator[tuple[int, Row]]:
    """Finds the conversations that are the start of a held-out one, or that start with one."""
    whole = {row.content_key: row for row in held_out}
    starts = {key: row for row in held_out for key in row.earlier_keys}
    for at, row in enumerate(rows):
        matches = [starts.get(row.content_key), *map(whole.get, row.earlier_keys)]
        yield from ((at, match) for match in matches if match and _outranks(match, row))


def _near_duplicates(rows: Sequence[Row], alike: Sequence[int], examples: Spool[Example]) -> Iterator[tuple[int, Row]]:
    groups: dict[int, list[int]] = {label: [] for row, label in zip(rows, alike, strict=True) if row.part != "train"}
    for at, label in enumerate(alike):
        if label in groups:
            groups[label].append(at)
    for places in (places for places in groups.values() if len({rows[at].part for at in places}) > 1):
        prompts = len({rows[at].folded_key for at in places})
        same_prompt = {rows[at].prompt_key: rows[at] for at in sorted(places, key=lambda at: PRECEDENCE[rows[at].part])}
        held_out = {(rows[at].part, rows[at].content_key): rows[at] for at in places if rows[at].part != "train"}
        candidates = [(row, Wording.of(examples[row.index])) for row in held_out.values()]
        for at in (at for at in places if rows[at].part != "test"):
            if _outranks(match := same_prompt[rows[at].prompt_key], rows[at]):
                yield at, match
                continue
            own = Wording.of(examples[rows[at].index])
            for match, wording in candidates:
                # Documents have no question that a small change could turn into another.
                if _outranks(match, rows[at]) and (match.windows or is_near_duplicate(own, wording, prompts)):
                    yield at, match
                    break
