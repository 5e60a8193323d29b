"""Taking in every file: each row is screened, and ends up usable, rejected with a reason, or stopping the run."""

import math
import sys
from collections.abc import Generator
from functools import partial

from data_prep.doubts import ContactTally, VerdictTally, WrapperTally
from data_prep.parallel import parallel_map
from data_prep.prepared import Rejection
from data_prep.readers.columns import names_the_columns
from data_prep.readers.files import read_records
from data_prep.readers.records import Record
from data_prep.screen import Row, Screened, Screener, is_listed, named_columns
from data_prep.spool import Spool
from retort.config.schema import DataConfig
from retort.errors import InputError
from retort.example import Example
from retort.io.console import progress
from retort.io.sources import DOCUMENTS, KEYS, TABLES, TRAIN_ONLY, data_sources, data_suffix
from retort.model.base import BaseModel
from retort.tokenization.encoder import Encoded

USUAL_MAX_LENGTH = 2048
TOO_LONG_SHARE = 0.05
PROBLEMS_SHOWN = 20
VALUES_SHOWN = 10
MOST_UNUSED = 200  # columns that are named


class Intake:
    def __init__(self, screener: Screener, context_length: int | None) -> None:
        self._screener, self._context_length, data = screener, context_length, screener.data
        self.data, self.max_length = data, screener.max_length
        self.needs_answers, self.objective = screener.needs_answers, screener.objective
        self.read = 0
        self.rows: list[Row] = []
        self.rejected: list[Rejection] = []
        self.examples: Spool[Example] = Spool()
        self.encoded: Spool[Encoded] = Spool()
        self.columns: dict[str, None] = {}
        self.answer_columns: set[str] = set()
        self.unused: dict[str, None] = {}
        self.with_reasoning = 0
        self.verdicts = VerdictTally()
        self._wrappers = WrapperTally()
        self.contacts = ContactTally(data.privacy)
        self._problems: list[Screened] = []
        self._too_long: dict[str, list[int]] = {}
        self._cells: dict[str, set[str]] = {}  # a few values of each column that the config names
        self._idle_filters = {("only", c): v for c, v in data.only.items()} | {
            ("exclude", c): v for c, v in data.exclude.items()
        }

    def run(self, drops_long_rows: bool = False) -> "Intake":
        screener = self._screener
        with progress("data", None) as advance:
            screen = screener.in_batches if screener.scrubber.is_strict else partial(parallel_map, screener)
            for result in screen(records_of(self.data, self.needs_answers, self.objective)):
                self._take(result)
                advance(1, "rows read")
                if len(self._problems) == PROBLEMS_SHOWN and not self.data.skip_unreadable:
                    break
        self._refuse_unreadable()
        if odd := self._wrappers.unreadable(self.data.skip_unreadable):
            self.rejected += [Rejection(file, line, "unreadable") for file, line in odd]
            self.rows = [row for row in self.rows if (row.file, row.line) not in odd]
        self._refuse_missing_columns()
        self._refuse_idle_filters()
        for part, lengths in () if drops_long_rows else self._too_long.items():
            self._refuse_too_many_long_rows(part, sorted(lengths))
        self.verdicts.refuse_doubtful()
        self.contacts.refuse_doubtful(len(self.rows))
        return self

    def _take(self, result: Screened) -> None:
        self.read += 1
        for column, cell in result.cells.items():
            if len(seen := self._cells.setdefault(column, set())) < VALUES_SHOWN:
                seen.add(cell[:40])
        for rule, values in list(self._idle_filters.items()):
            if is_listed(result.cells.get(rule[1], ""), values):
                del self._idle_filters[rule]
        if result.problem and len(self._problems) < PROBLEMS_SHOWN:
            self._problems.append(result)
        if result.set_aside == "too_long":
            self._too_long.setdefault(result.part, []).append(result.length)
        if self.needs_answers:
            self.verdicts.add(result.verdicts, result.answer_key)
        if (row := result.row) is None:
            self.rejected.append(Rejection(result.file, result.line, result.set_aside or "unreadable"))
            return
        row.index, row.line = self.examples.append(result.example), result.line
        row.trains_only = result.part == TRAIN_ONLY
        row.part, row.file = "train" if row.trains_only else sys.intern(result.part), sys.intern(result.file)
        self.encoded.append(result.encoded)
        for example, encoded in result.windows:  # they follow their document
            self.examples.append(example)
            self.encoded.append(encoded)
        self.rows.append(row)
        self.columns[result.columns] = None
        self.unused |= dict.fromkeys(result.unused if len(self.unused) < MOST_UNUSED else ())
        self._wrappers.add(result.file, result.line, result.unwrapped)
        self.with_reasoning += result.has_reasoning
        self.answer_columns.update(result.answer_columns)
        self.contacts.volunteered.update(result.volunteered)
        self.contacts.from_system |= result.from_system

    def _refuse_unreadable(self) -> None:
        if not self._problems or (self.data.skip_unreadable and self.rows):
            return
        lines: dict[tuple[str, str | None], list[int]] = {}
        for result in self._problems:
            lines.setdefault((result.file, result.problem), []).append(result.line)
        message = [
            f"{file}:{first}: {problem}."
            + (f" The same on line {', '.join(map(str, rest))}." if rest and self.rows else "")
            for (file, problem), (first, *rest) in lines.items()
        ]
        if self.rows:
            more = f"Reading stopped after these {PROBLEMS_SHOWN}. " * (len(self._problems) == PROBLEMS_SHOWN)
            message.append(f"{more}Mend these rows, or set data.skip_unreadable=true to leave such rows out.")
        raise InputError("\n".join(message))

    def _refuse_missing_columns(self) -> None:
        for column, key in named_columns(self.data).items():
            if column not in self._cells:
                fields = next(records_of(self.data, self.needs_answers, self.objective))[2].fields
                listed = f" The first row has: {', '.join(fields)}." if isinstance(fields, dict) else ""
                raise InputError(f"{key}: no row has a column {column}.{listed}")

    def _refuse_idle_filters(self) -> None:
        """A misspelt value would otherwise let through the very rows that it was meant to stop."""
        for (key, column), values in self._idle_filters.items():
            raise InputError(
                f"data.{key}: no row's {column} is {' or '.join(values[:VALUES_SHOWN])}. "
                f"Among its values are: {', '.join(sorted(self._cells[column]))}."
            )

    def _refuse_too_many_long_rows(self, part: str, long: list[int]) -> None:
        measured = len(long) + sum(row.part == part for row in self.rows)
        tolerated = math.floor(TOO_LONG_SHARE * measured)
        if len(long) <= tolerated:
            return
        remedy = f"Set data.max_length={long[-1]} to keep them all"
        if (enough := long[-1 - tolerated]) < long[-1]:
            remedy += f", or {enough} to lose only 5%"
        if (context := self._context_length) and long[-1] > context:
            remedy += f"; but this model reads at most {context:,} tokens, so rows beyond that need another model"
        raise InputError(
            f"{KEYS[part]}: {len(long):,} of {measured:,} rows are longer than {self.max_length:,} tokens, "
            f"and Retort never cuts an answer. {remedy}."
        )


def records_of(data: DataConfig, needs_answers: bool, objective: str) -> Generator[tuple[str, str, Record], None, None]:
    """Yields every file's records, each with its part and its file's name."""
    parts = data_sources(data)
    # Beside a table or a document, which is what gets saved in a code page, JSON is UTF-8 as its standard says.
    typed = {s for sources in parts.values() for s in sources if data_suffix(s.path) in (*TABLES, *DOCUMENTS)}
    for part, sources in parts.items():
        named = data.with_usual_columns() if part == TRAIN_ONLY else data
        is_header = partial(names_the_columns, data=named, needs_answer=needs_answers, objective=objective)
        for source in sources:
            record, encoding = None, data.encoding if source in typed or not typed else None
            for record in read_records(source, is_header, encoding, objective == "text"):
                yield part, source.name, record
            if record is None and len(sources) == 1:
                may_be_prose = data_suffix(source.path) == ".txt" and objective != "text"
                raise InputError(f"{source.name} has no rows." + " For a document, set objective=text." * may_be_prose)


def max_length_of(data: DataConfig, base: BaseModel) -> int:
    context = base.context_length
    if data.max_length and context and data.max_length > context:
        raise InputError(
            f"{data.SECTION}.max_length={data.max_length} is more than the {context:,} tokens that this model reads."
        )
    return data.max_length or min(USUAL_MAX_LENGTH, context or USUAL_MAX_LENGTH)
