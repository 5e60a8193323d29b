"""Asking a server with stand-ins in place of private data, and restoring that data in its replies."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from retort.config.schema import Config
from retort.example import Example
from retort.inference.local import Generator, Samplings
from retort.privacy.findings import before, without_overlaps
from retort.privacy.scrub import (
    NEVER_SHARED,
    Scanned,
    Scrubber,
    given_in,
    substituted,
    texts_of,
    with_texts,
)
from retort.privacy.stand_ins import grouped_as, written_like
from retort.privacy.values import Repeats, Value
from retort.privacy.views import View
from retort.tokenization.replies import Prediction, ToolCall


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
