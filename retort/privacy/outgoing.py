"""The one way out. Whatever goes to a server, to W&B or into a shareable file passes through here."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from retort.config import Config
from retort.example import Example, with_strings
from retort.generation import Generator, Samplings
from retort.privacy.findings import Finding, before, without_overlaps
from retort.privacy.labels import PERSON_COLUMN, answer_to
from retort.privacy.names import is_nameable, is_whole_name
from retort.privacy.scrub import (
    NEVER_SHARED,
    Scanned,
    Scrubber,
    credible_values,
    given_in,
    substituted,
    texts_of,
    with_texts,
)
from retort.privacy.stand_ins import grouped_as, written_like
from retort.privacy.values import Repeats, Value
from retort.privacy.views import View
from retort.replies import Prediction, ToolCall


class ScrubbedGenerator:
    """Sends a server stand-ins, and turns those in its replies back into what they stand for."""

    def __init__(self, server: Generator, config: Config) -> None:
        self.server, self.scrubber = server, Scrubber(config.data.privacy, config.device)

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        scrubbed = [row.answered("") for row in examples if self.scrubber.config.enabled and not row.is_sent_as_written]
        self.scrubber.expect(text for example in scrubbed for _, text in texts_of(example))
        systems = Counter(map(_system_of, scrubbed))
        sent = {row.id: self._for_sending(row, is_shared=systems[_system_of(row)] > 1) for row in scrubbed}
        requests = [sent[example.id][0] if example.id in sent else example for example in examples]
        for reply in self.server.generate(requests, max_new_tokens, samplings):
            yield _restored(reply, sent[reply.id][1]) if reply.id in sent and sent[reply.id][1] else reply

    def _for_sending(self, example: Example, is_shared: bool) -> tuple[Example, dict[Value, Value]]:
        """A system prompt that several requests share is the organisation's, and so are its contacts."""
        texts, choice = self.scrubber.scan(texts_of(example)), self.scrubber.config.system_contacts
        values = [value for text in texts for value in text.values()]  # doubtful ones too, as nothing is taught here
        if choice == "keep" or (choice == "auto" and is_shared):
            system = [text for text in texts if text.role == "system"]
            kept = given_in(system, [value for value in values if value.of_kind not in NEVER_SHARED])
            values = [value for value in values if value.key not in kept]
        if not values:
            return example, {}
        rewritten = self.scrubber.rewrite(texts, values)
        return with_texts(example, rewritten.texts), rewritten.originals


def shareable(value: Any, scrubber: Scrubber, columns: Mapping[str, str] | None = None) -> Any:
    """Returns nested lists and dicts with stand-ins in every text but the keys.

    `columns` gives the column of each cell that the texts hold. Its name may show what the cell is.
    """
    if not scrubber.config.enabled:
        return value
    columns = columns or {}
    written = dict.fromkeys(columns, "")
    with_strings(value, lambda text: written.setdefault(text, ""))
    scrubber.expect(written)
    texts = scrubber.scan(("user", text) for text in written)
    texts[1:] = [
        scrubber.with_labels(text, answer_to(last.view.text, text.view.text)) for last, text in pairwise(texts)
    ]
    texts = [_in_column(text, columns[text.written], scrubber) if text.written in columns else text for text in texts]
    if not (values := credible_values(texts)):
        return value
    return with_strings(value, dict(zip(written, scrubber.rewrite(texts, values).texts, strict=True)).__getitem__)


def _in_column(text: Scanned, column: str, scrubber: Scrubber) -> Scanned:
    plain = text.view.text
    if is_whole_name(plain) or (PERSON_COLUMN.search(column.replace("_", " ")) and is_nameable(plain)):
        return replace(text, findings=text.findings or [Finding("name", plain, 0)])
    return scrubber.with_labels(text, [(column, 0, len(plain))])


def _restored(reply: Prediction, originals: dict[Value, Value]) -> Prediction:
    """A year or a pooled age stands for many values, and stays."""
    sent = {new: old for new, old in originals.items() if new.kind not in ("date", "age", "initial")}
    repeats, as_sent = Repeats(sent), {new.text: old.text for new, old in sent.items()}

    def restore(written: str, is_json: bool = False) -> str:
        view, found = View.of(written), {}
        is_json = is_json or written.lstrip().startswith(("{", "[", "```json"))
        for value, new in repeats.find(view.text):
            old = as_sent.get(value.text) or _rewritten(value, new, sent[new].text)
            is_number = value.text.isdecimal() and bool(re.search(r"[:,\[] ?\Z", before(view.text, value.start, 2)))
            found[value] = _inside_json(old, is_number) if is_json else old
        chosen = sorted(without_overlaps(found, len(view.text)), key=lambda value: value.start)
        return substituted(Scanned("assistant", written, view, ()), {value: found[value] for value in chosen})

    calls = (
        ToolCall(call.name, json.loads(restore(json.dumps(call.arguments, ensure_ascii=False), is_json=True)))
        for call in reply.tool_calls
    )
    return replace(reply, text=restore(reply.text), reasoning=restore(reply.reasoning), tool_calls=tuple(calls))


def _rewritten(value: Value, stand_in: Value, original: str) -> str:
    """The model wrote the stand-in in another form, which the original gets too."""
    digits, own = re.sub(r"\D", "", value.text), re.sub(r"\D", "", original)
    if stand_in.kind == "phone" and len(own.removeprefix("1")) == 10:  # North American, as the stand-in is
        return grouped_as(value.text, digits[:-10] + own[-10:])
    return written_like(value, stand_in, original)


def _inside_json(original: str, is_number: bool) -> str:
    """A JSON number takes no separators and no leading zero."""
    return str(int("0" + re.sub(r"\D", "", original))) if is_number else json.dumps(original, ensure_ascii=False)[1:-1]


def _system_of(example: Example) -> str:
    return str(example.messages[0]["content"]) if example.messages[0]["role"] == "system" else ""
