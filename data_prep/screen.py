"""All that is decided about a row on its own: read it, filter it, scrub it, encode it, or set it aside."""

import json
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice, starmap
from typing import Any

import numpy as np
import xxhash

from data_prep import dedup, seen
from data_prep.readers import marks
from data_prep.readers.columns import Columns, find_columns
from data_prep.readers.formats import Reading, read_row
from data_prep.readers.records import BadRow, Record, SetAside, as_text, cell, column_key
from data_prep.styles import answer_format, prompt_style
from data_prep.weights import parse_weight
from retort.config.schema import DataConfig
from retort.example import Example, Message, is_trained, says_something
from retort.io.files import read_users_text
from retort.io.sources import TRAIN_ONLY
from retort.model.base import BaseModel
from retort.privacy.scrub import Scrubbed, Scrubber, texts_of
from retort.reasoning import split_reasoning
from retort.tokenization.encoder import Encoded
from retort.tokenization.rendering import TemplateMismatch
from retort.tokenization.windows import windows_of

LONG_CHAT = 16  # messages
ROWS_TAGGED_TOGETHER = 256
_SORTED_JSON = json.JSONEncoder(sort_keys=True)


@dataclass(slots=True)
class Row:
    """The little that is kept in memory of a usable row. The keys are hashes."""

    length: int
    tokens: int
    supervised_tokens: int
    content_key: int
    prompt_key: int  # the prompt exactly
    folded_key: int  # the prompt, whatever its case, spacing and punctuation
    task_key: int  # the same with the tools and the earlier answers
    letters_key: int  # the user's text with only its letters and digits, and with the answer
    answer_key: int
    earlier_keys: tuple[int, ...]  # the content_key of each shorter conversation inside this one
    meta_key: int
    signatures: bytes
    stratum: str
    together: str
    style: str
    answer_format: str
    replaced: tuple[str, ...]  # the kinds of private data that became stand-ins
    own_system: bool
    windows: tuple[int, ...]  # of a document: the tokens of each
    is_inherited: bool  # the weights that the run starts from were trained on it
    # Filled in once the row has its place.
    index: int = 0
    part: str = ""
    file: str = ""
    line: int = 0
    trains_only: bool = False


@dataclass
class Screened:
    part: str
    file: str
    line: int
    columns: str = ""
    answer_columns: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # columns, and keys of messages
    verdicts: dict[str, str] = field(default_factory=dict)  # of the columns that may judge the answer
    answer_key: int = 0
    unwrapped: dict[str, bool] = field(default_factory=dict)
    has_reasoning: bool = False
    cells: dict[str, str] = field(default_factory=dict)  # of the columns that the config names
    problem: str | None = None  # stops the run, unless the user opts to skip
    set_aside: str | None = None
    length: int = 0
    row: Row | None = None
    example: bytes = b""
    encoded: bytes = b""
    windows: list[tuple[bytes, bytes]] = field(default_factory=list)  # the same for each, of a document
    volunteered: set[str] = field(default_factory=set)
    from_system: set[str] = field(default_factory=set)


def named_columns(data: DataConfig) -> dict[str, str]:
    """The columns that the split, the weights and the filters need, each with the key that names it."""
    named = {
        "stratify": [data.stratify],
        "keep_together": [data.keep_together],
        "weight": [data.weight],
        "only": data.only,
        "exclude": data.exclude,
    }
    return {column: f"data.{key}" for key, columns in named.items() for column in columns if column}


class Screener:
    def __init__(
        self,
        data: DataConfig,
        base: BaseModel,
        max_length: int,
        needs_answers: bool = True,
        device: str = "auto",
        objective: str = "sft",
        inherited: seen.Hashes = seen.NONE,
    ) -> None:
        self.needs_answers, self.objective, self.inherited = needs_answers, objective, inherited
        self._usual = data.with_usual_columns()
        self.data, self.encoder, self.max_length = data, base.encoder, max_length
        self.vocabulary = base.vocabulary
        self.scrubber = Scrubber(data.privacy, device)
        self.system = read_users_text("data.system_file", data.system_file).strip() if data.system_file else ""
        self.named = list(named_columns(data))
        self._spoken_for = set(map(column_key, [*self.named, data.group or ""]))

    def __call__(self, item: tuple[str, str, Record]) -> Screened:
        part, file, record = item
        result = Screened(part, file, record.line)
        try:
            if isinstance(record.fields, BadRow):
                raise record.fields
            result.set_aside = self._screen(record.fields, result)
        except SetAside as reason:
            result.set_aside = str(reason)
        except (BadRow, TemplateMismatch) as problem:
            result.problem = str(problem).rstrip(".")
        return result

    def in_batches(self, items: Iterator[tuple[str, str, Record]]) -> Iterator[Screened]:
        """Screens in this process, where the strict level's models can take many rows at once and use the GPU."""
        while batch := list(islice(items, ROWS_TAGGED_TOGETHER)):
            self.scrubber.expect(
                [self.system, *(text for part, _, record in batch for text in self._texts(part, record))]
            )
            yield from map(self, batch)

    def columns(self, part: str, names: Sequence[str]) -> Columns:
        data = self._usual if part == TRAIN_ONLY else self.data
        return find_columns(names, data, needs_answer=self.needs_answers, objective=self.objective)

    def _texts(self, part: str, record: Record) -> list[str]:
        with suppress(BadRow, SetAside):
            if isinstance(record.fields, dict):
                columns = self.columns(part, list(record.fields))
                return [text for _, text in texts_of(read_row("", record.fields, columns).example)]
        return []

    def _screen(self, fields: dict[str, Any], result: Screened) -> str | None:
        found = {column: cell(fields, column, missing=...) for column in self.named}
        cells = {column: as_text(value).strip() for column, value in found.items() if value is not ...}
        result.cells = cells
        if result.part != TRAIN_ONLY and is_filtered(cells, self.data):
            return "filtered"
        weight = self.data.weight if result.part in ("train", TRAIN_ONLY) else None
        if weight and not parse_weight(cells.get(weight, ""), weight):
            return "zero_weight"
        columns = self.columns(result.part, list(fields))
        spare = self._spare(fields, columns)
        if failure := marks.logged_failure(spare):
            return failure
        reading = read_row(f"{result.file}:{result.line}", fields, columns)
        if (example := reading.example).is_text and reading.columns.is_document:
            if not self.needs_answers or self.objective not in ("auto", "text"):
                raise BadRow("it is a document, with no prompt. Give raw text a run of its own, with objective=text")
        elif self.data.reasoning == "remove":
            example = _without_reasoning(example)
        self._describe(reading, example, result)
        result.verdicts = marks.verdicts(spare)
        result.answer_key = _key([[m["content"], m.get("tool_calls")] for m in _last_answers(example)])
        if reason := next(filter(None, starmap(marks.reason_to_set_aside, result.verdicts.items())), None):
            if self.needs_answers:
                return reason
            example = example.answered("") if example.messages and is_trained(example.answer) else example
        example = _trimmed(example if self.needs_answers else example.awaiting_answer())
        if emptiness := _emptiness(example, self.needs_answers, reading.columns.is_document):
            return emptiness
        own_system = example.messages[0]["role"] == "system"
        if isinstance(vetted := self.vet(example.with_system(self.system), result, self.scrubber.scrub), str):
            return vetted
        example, encoded, replaced = vetted
        result.example, result.encoded = pickle.dumps(example), pickle.dumps(encoded)
        windows = tuple(map(len, encoded.sequences)) if example.is_text else ()
        earlier = example.turns()[:-1]
        earlier += (
            [] if self.needs_answers else [turn.answered("") for turn in earlier]
        )  # a row may be that prompt alone
        asked = dedup.asked(example, with_system=False)
        has_setting = any(message["role"] in ("system", "tool") for message in example.prompt)
        folded_key = _key(dedup.asked(example, with_system=True) if has_setting else asked)
        given = [*(example.tools or ()), *(message for message in example.prompt if message["role"] == "assistant")]
        result.row = Row(
            length=encoded.tokens_in_one_pack,
            tokens=sum(map(len, encoded.sequences)),
            supervised_tokens=encoded.supervised_tokens,
            content_key=_key([example.messages, example.tools, *filter(None, [example.rejected])]),
            prompt_key=_key([example.prompt or example.messages, example.tools]),
            folded_key=folded_key,
            task_key=_key([folded_key, given]) if given else folded_key,
            letters_key=_key([dedup.letters(asked), result.answer_key]),
            answer_key=result.answer_key,
            earlier_keys=tuple(_key([turn.messages, turn.tools]) for turn in earlier),
            meta_key=_key(example.meta),
            signatures=dedup.signatures_of(asked),
            stratum=cells.get(self.data.stratify or "", ""),
            together=cells.get(self.data.keep_together or "", "").casefold(),
            style=prompt_style(example),
            answer_format=answer_format(example),
            replaced=replaced,
            own_system=own_system,
            windows=windows,
            is_inherited=seen.holds(self.inherited, example),
        )
        return None

    def _spare(self, fields: dict[str, Any], columns: Columns) -> dict[str, Any]:
        """Returns the columns that nothing has claimed, with those inside a log's metadata."""
        spare = {name: fields[name] for name in columns.spare}
        if isinstance(inner := spare.get("metadata"), dict):
            spare |= {f"metadata.{name}": value for name, value in inner.items()}
        claimed = self._spoken_for | set(map(column_key, self.data.ignore))
        return {
            name: value for name, value in spare.items() if column_key(name.removeprefix("metadata.")) not in claimed
        }

    def _describe(self, reading: Reading, example: Example, result: Screened) -> None:
        result.columns, result.answer_columns = reading.columns.describe(), reading.columns.completion
        filled = (name for name, value in example.meta.items() if value not in (None, ""))
        result.unused = (
            *(name for name in filled if column_key(name) not in self._spoken_for),
            *sorted(reading.notes.unused),
        )
        result.unwrapped = reading.notes.unwrapped
        result.has_reasoning = any(is_trained(m) and m.get("reasoning_content") for m in example.messages)

    def vet(
        self, example: Example, result: Screened, scrub: Callable[[Example], Scrubbed]
    ) -> tuple[Example, Encoded, tuple[str, ...]] | str:
        """The example scrubbed, its tokens, and the kinds of its stand-ins; or the reason to set it aside."""
        if self.encoder.holds_control_token(example):
            return "control_token"
        scrubbed = scrub(example)
        if scrubbed.set_aside:
            return scrubbed.set_aside
        example = scrubbed.example
        encoded = self._encode_windows(example, result) if example.is_text else self._encode(example, result)
        if isinstance(encoded, str):
            return encoded
        if any(sequence.ids.max() >= self.vocabulary for sequence in encoded.with_rejected):
            raise BadRow("it needs a token that the tokenizer has and the model lacks; resize the model's embeddings")
        result.volunteered, result.from_system = scrubbed.volunteered, scrubbed.from_system
        return example, encoded, scrubbed.kinds

    def _encode_windows(self, document: Example, result: Screened) -> Encoded:
        windows = [(each, self.encoder.encode(each)) for each in windows_of(document, self.encoder, self.max_length)]
        result.windows = [(pickle.dumps(window), pickle.dumps(encoded)) for window, encoded in windows]
        return Encoded(document.id, tuple(encoded.sequences[0] for _, encoded in windows))

    def _encode(self, example: Example, result: Screened) -> Encoded | str:
        # Encoding costs the square of the turns, so a long chat is measured by its last one first.
        result.length = len(self.encoder.encode_last_turn(example)) if len(example.messages) > LONG_CHAT else 0
        if result.length > self.max_length:
            return "too_long"
        encoded = self.encoder.encode(example)
        result.length = encoded.length
        if result.length > self.max_length:
            return "too_long"
        is_tie = encoded.rejected and np.array_equal(encoded.rejected.ids, encoded.sequences[0].ids)
        return "same_answers" if is_tie else encoded


def is_filtered(cells: dict[str, str], data: DataConfig) -> bool:
    wanted = all(is_listed(cells.get(column, ""), values) for column, values in data.only.items())
    return not wanted or any(is_listed(cells.get(column, ""), values) for column, values in data.exclude.items())


def is_listed(text: str, values: tuple[str, ...]) -> bool:
    return text.casefold() in _folded(values)


@cache
def _folded(values: tuple[str, ...]) -> set[str]:
    return {value.strip().casefold() for value in values}


def _without_reasoning(example: Example) -> Example:
    def answer_alone(message: Message) -> Message:
        reasoning, answer = split_reasoning(message["content"])
        kept = {key: value for key, value in message.items() if key != "reasoning_content"}
        return kept | {"content": answer} if reasoning else kept

    messages = [answer_alone(m) if m["role"] == "assistant" else m for m in example.messages]
    return replace(example, messages=messages, rejected=example.rejected and answer_alone(example.rejected))


def _last_answers(example: Example) -> list[Message]:
    return [*example.messages[-1:], *filter(None, [example.rejected])]


def _trimmed(example: Example) -> Example:
    """Returns the row without what follows its last trained answer."""
    messages = list(example.with_greeting_untrained().messages)
    while messages and not is_trained(messages[-1]):
        messages.pop()
    return replace(example, messages=messages)


def _emptiness(example: Example, needs_answers: bool, is_document: bool) -> str | None:
    if is_document:
        return None if example.is_text and example.has_answer else "empty_text"
    answers = list(filter(is_trained, example.messages))
    needed = [*answers, *filter(None, [example.rejected])] if needs_answers else answers[:-1]
    if not answers or not all(map(says_something, needed)):
        return "empty_answer"
    if not any(message["role"] == "user" and message["content"].strip() for message in example.prompt):
        return "empty_prompt"
    return None


def _key(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(_SORTED_JSON.encode(value).encode())
