"""data.drop: leaving out the training rows that an earlier run's suspects.jsonl lists.

Rows are matched by what they say, so a row that has been corrected since is kept, and line numbers may shift.
"""

from collections.abc import Sequence

from data_prep.intake import Intake
from data_prep.readers.records import BadRow, parse_json
from data_prep.screen import Row
from retort.errors import InputError
from retort.example import Example
from retort.io.console import say
from retort.io.files import digest, read_users_text

REASON = "listed_in_data_drop"


def key_of(example: Example) -> str:
    return digest([[message for message in example.messages if message["role"] != "system"], example.rejected])


def listed_keys(files: Sequence[str]) -> set[str]:
    keys = set()
    for file in files:
        for number, line in enumerate(read_users_text("data.drop", file).split("\n"), 1):
            try:
                keys |= {parse_json(line)["key"] + ""} if line.strip() else set()
            except (BadRow, KeyError, TypeError):
                raise InputError(
                    f"data.drop: {file}:{number} is not a line of a run's data/suspects.jsonl. "
                    "To keep a row, delete its whole line."
                ) from None
    return keys


def listed_rows(rows: Sequence[Row], intake: Intake) -> set[int]:
    """Returns the indices of the listed rows. A document is listed if any of its windows is."""
    if not (keys := listed_keys(intake.data.drop)):
        return set()
    owners = ((row.index, row.index + at) for row in rows for at in range(len(row.windows) + 1))
    found = [(owner, key) for owner, at in owners if (key := key_of(intake.examples[at])) in keys]
    if not found:
        raise InputError(
            f"data.drop: none of its {len(keys):,} rows is among the training rows. "
            "It may be another file's list. If you have corrected them all, remove the setting."
        )
    if missing := len(keys - {key for _, key in found}):
        say("data", f"{missing:,} of the rows in data.drop have changed, or are not among the training rows")
    return {owner for owner, _ in found}
