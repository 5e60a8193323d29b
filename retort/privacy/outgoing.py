"""The one way out. Whatever goes to a server, to W&B or into a shareable file passes through here."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from retort.config import Config
from retort.example import Example, strings
from retort.generation import Generator, Samplings
from retort.privacy.findings import Finding, without_overlaps
from retort.privacy.names import name_at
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
from retort.privacy.stand_ins import given_names
from retort.privacy.values import Repeats, Value
from retort.privacy.views import View
from retort.privacy.wordlists import lexicon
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
        values = _not_yet_stand_ins(texts)
        if choice == "keep" or (choice == "auto" and is_shared):
            system = [text for text in texts if text.role == "system"]
            kept = given_in(system, [value for value in values if value.of_kind not in NEVER_SHARED])
            values = [value for value in values if value.key not in kept]
        if not values:
            return example, {}
        rewritten = self.scrubber.rewrite(texts, values)
        return with_texts(example, rewritten.texts), rewritten.originals


def shareable(value: Any, scrubber: Scrubber) -> Any:
    """Returns nested lists and dicts with stand-ins in every text. A key that is a full name gets one too."""
    if not scrubber.config.enabled:
        return value
    written = list(dict.fromkeys(strings(value)))
    scrubber.expect(written)
    keys = set(_keys(value))
    texts = [_as_a_name(text) if text.written in keys else text for text in scrubber.scan(("user", t) for t in written)]
    if not (values := _not_yet_stand_ins(texts)):
        return value
    return _with_strings(value, dict(zip(written, scrubber.rewrite(texts, values).texts, strict=True)))


def _not_yet_stand_ins(texts: Sequence[Scanned]) -> list[Value]:
    """A lone given name from our own list is a stand-in already, or a counterfactual's, which its gate needs."""
    own = {*given_names("men"), *given_names("women"), *given_names("")}
    others = [[f for f in text.findings if f.kind != "name" or f.text.title() not in own] for text in texts]
    return credible_values([replace(text, findings=found) for text, found in zip(texts, others, strict=True)])


def _as_a_name(text: Scanned) -> Scanned:
    plain = text.view.text
    is_name = " " in plain and name_at(plain, 0) == plain and lexicon().is_given_name(plain.split()[0])
    return replace(text, findings=[Finding("name", plain, 0)]) if is_name and not text.findings else text


def _restored(reply: Prediction, originals: dict[Value, Value]) -> Prediction:
    """A year or a pooled age stands for many values, and stays."""
    by_key = {
        new.key: old for new, old in originals.items() if old.of_kind not in ("date", "age") and new.kind != "initial"
    }
    repeats = Repeats(new for new in originals if new.key in by_key)
    as_sent = {new.text: old.text for new, old in originals.items()}

    def restore(written: str, is_json: bool = False) -> str:
        view = View.of(written)
        found = {value: as_sent.get(value.text) or by_key[new.key].text for value, new in repeats.find(view.text)}
        if is_json or written.lstrip().startswith(("{", "[", "```json")):
            found = {value: _inside_json(value, old) for value, old in found.items()}
        chosen = sorted(without_overlaps(found, len(view.text)), key=lambda value: value.start)
        return substituted(Scanned("assistant", written, view, ()), {value: found[value] for value in chosen})

    calls = (
        ToolCall(call.name, json.loads(restore(json.dumps(call.arguments, ensure_ascii=False), is_json=True)))
        for call in reply.tool_calls
    )
    return replace(reply, text=restore(reply.text), reasoning=restore(reply.reasoning), tool_calls=tuple(calls))


def _inside_json(stand_in: Value, original: str) -> str:
    """A stand-in of digits alone may be a JSON number, which takes no separators and no leading zero."""
    if stand_in.text.isdecimal() and stand_in.kind == "phone":
        return "".join(filter(str.isdecimal, original)).lstrip("0")
    return json.dumps(original, ensure_ascii=False)[1:-1]


def _system_of(example: Example) -> str:
    return str(example.messages[0]["content"]) if example.messages[0]["role"] == "system" else ""


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        yield from value if isinstance(value, dict) else ()
        for item in value.values() if isinstance(value, dict) else value:
            yield from _keys(item)


def _with_strings(value: Any, new: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {new.get(key, key): _with_strings(item, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_strings(item, new) for item in value]
    return new[value] if isinstance(value, str) else value
