"""What happens to private data: a row that can't be mended is set aside, and other values become stand-ins."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any
from urllib.parse import quote

import phonenumbers

from retort.config.schema import PatternConfig, PrivacyConfig
from retort.errors import InputError
from retort.example import Example, Message
from retort.model.device import Device
from retort.privacy import tagger
from retort.privacy.credentials import secret_scanner
from retort.privacy.detect import find_labelled, find_private
from retort.privacy.eponyms import PossibleName, terms_among
from retort.privacy.findings import CONTACTS, SETS_ROW_ASIDE, Finding, without_overlaps
from retort.privacy.internet import public_suffixes
from retort.privacy.labels import Labelled, answer_to
from retort.privacy.names import is_introduction
from retort.privacy.stand_ins import StandIns, is_stand_in
from retort.privacy.values import Repeats, Value, canonical, values_of
from retort.privacy.views import View
from retort.privacy.wordlists import lexicon

NEVER_SHARED = ("date", "birth_date", "age", *SETS_ROW_ASIDE)  # whatever a system prompt says


@dataclass(frozen=True)
class Scanned:
    """One text of a row."""

    role: str
    written: str
    view: View
    findings: Sequence[Finding]

    def values(self) -> list[Value]:
        return [value for finding in self.findings for value in values_of(finding, self.view.text)]


@dataclass
class Scrubbed:
    example: Example
    set_aside: str | None = None
    kinds: tuple[str, ...] = ()  # of what became stand-ins
    volunteered: set[str] = field(default_factory=set)  # contacts that an answer gave and no prompt did
    from_system: set[str] = field(default_factory=set)  # what was kept because a system prompt gives it


@dataclass
class Rewritten:
    texts: list[str]
    originals: dict[Value, Value]  # each stand-in, with what it stands for


class Scrubber:
    def __init__(self, config: PrivacyConfig, device: str = "auto") -> None:
        if config.region not in phonenumbers.SUPPORTED_REGIONS:
            raise InputError(f"data.privacy.region: {config.region} is not a country code such as US, GB or DE.")
        self.config, self.device = config, device
        self._allowed = set(map(canonical, config.allow))
        self._patterns = {
            f"pattern:{name}": rule if isinstance(rule, PatternConfig) else PatternConfig(regex=rule)
            for name, rule in config.patterns.items()
        }
        self._scores: dict[str, tagger.Scores] = {}
        self._scan = lru_cache(maxsize=64)(self._scan_anew)  # system prompts and tools come again on every row
        if config.enabled:  # these load once, before workers fork
            secret_scanner(), lexicon(), public_suffixes()

    @property
    def is_strict(self) -> bool:
        return self.config.enabled and self.config.level == "strict"

    def expect(self, texts: Iterable[str]) -> None:
        """At the strict level, tags these texts together and forgets the last ones. Any other text is tagged alone."""
        if self.is_strict:
            plain = dict.fromkeys(View.of(text).text for text in texts)
            new = [text for text in plain if text not in self._scores]
            tagged = dict(zip(new, tagger.tag(new, Device.choose(self.device)), strict=True))
            self._scores = {text: self._scores[text] for text in plain if text in self._scores} | tagged

    def scrub(self, example: Example) -> Scrubbed:
        # A document has no prompt to confirm a doubtful value, so it is read as strictly as a prompt is.
        said = [("user" if example.is_text else role, text) for role, text in texts_of(example)]
        texts = self.scan(said) if self.config.enabled else []
        if not any(text.findings for text in texts):
            return Scrubbed(example)
        values = credible_values(texts)
        if blocked := self._blocked(values):
            return Scrubbed(example, set_aside=blocked)
        system = [text for text in texts if text.role == "system" and self.config.system_contacts != "replace"]
        kept = given_in(system, [value for value in values if value.of_kind not in NEVER_SHARED])
        prompts = [text for text in texts if text.role != "assistant" and not example.is_text]
        scrubbed = self._with_stand_ins(example, texts, [value for value in values if value.key not in kept])
        scrubbed.volunteered = _contacts(values) - _contacts(value for text in prompts for value in text.values())
        scrubbed.from_system = kept
        return scrubbed

    def scrub_answer(self, example: Example, also_given: str = "") -> Scrubbed:
        """Scrubs the last answer to a prompt that is clean. It may repeat that prompt's stand-ins, and `also_given`."""
        if not self.config.enabled:
            return Scrubbed(example)
        texts, values = self.volunteered(example, also_given)
        if blocked := self._blocked(values):
            return Scrubbed(example, set_aside=blocked)
        scrubbed = self._with_stand_ins(replace(example, messages=[example.answer], tools=None), texts, values)
        answered = replace(example, messages=[*example.prompt, scrubbed.example.answer])
        return replace(scrubbed, example=answered, volunteered=_contacts(values))

    def volunteered(self, example: Example, also_given: str = "") -> tuple[list[Scanned], list[Value]]:
        """Returns the last answer's texts, and the private values in them that the prompt doesn't hold."""
        texts = self.scan(texts_of(Example("", [example.answer])))
        if not (values := credible_values(texts)):
            return texts, []
        prompt = [("system", also_given), *texts_of(replace(example, messages=example.prompt, rejected=None))]
        given = given_in([Scanned(role, text, View.of(text), ()) for role, text in prompt], values)
        return texts, [value for value in values if value.key not in given]

    def scan(self, texts: Iterable[tuple[str, str]]) -> list[Scanned]:
        """Takes each text with the role that says it."""
        scanned = [Scanned(role, text, *self._scan(text)) for role, text in texts]
        for at, (question, reply) in enumerate(pairwise(scanned), 1):
            if (question.role, reply.role) == ("assistant", "user"):
                scanned[at] = self.with_labels(reply, answer_to(question.view.text, reply.view.text))
        return _without_terms(scanned) if self.is_strict else scanned

    def with_labels(self, text: Scanned, values: Iterable[Labelled]) -> Scanned:
        """Adds what these labels show the text to hold."""
        more = [f for f in find_labelled(text.view.text, values, self.config.region) if not self._is_allowed(f)]
        return replace(text, findings=list(without_overlaps([*text.findings, *more], len(text.view.text))))

    def rewrite(self, texts: Sequence[Scanned], values: Sequence[Value]) -> Rewritten:
        """Puts stand-ins for these values, wherever the texts hold them. It takes time linear in the texts' length."""
        known = {value.key: value for value in reversed(values)}
        if self.is_strict:  # a date of birth is cut to its year, as any date is
            known |= {key: replace(value, kind="date") for key, value in known.items() if value.kind == "birth_date"}
        repeats, places = Repeats(values), []
        for text in texts:
            found = {value: known[value.key] for value in text.values() if value.key in known}
            found |= {value: known[first.key] for value, first in repeats.find(text.view.text) if value not in found}
            places.append(
                {v: found[v] for v in sorted(without_overlaps(found, len(text.view.text)), key=lambda v: v.start)}
            )
        rest = " ".join(substituted(text, dict.fromkeys(own, "")) for text, own in zip(texts, places, strict=True))
        stand_ins = StandIns(rest, {*re.findall(r"\w+", rest.casefold()), *known})
        new = [{value: stand_ins.of(value, first) for value, first in own.items()} for own in places]
        originals = {
            replace(value, text=stand_in, start=0, kind=place[value].kind): value
            for place, own in zip(reversed(places), reversed(new), strict=True)
            for value, stand_in in own.items()
        }
        return Rewritten(list(map(substituted, texts, new)), originals)

    def _with_stand_ins(self, example: Example, texts: Sequence[Scanned], values: Sequence[Value]) -> Scrubbed:
        new = self.rewrite(texts, values).texts if values else []
        if new in ([], [text.written for text in texts]):
            return Scrubbed(example)
        return Scrubbed(with_texts(example, new), kinds=tuple(sorted({value.of_kind for value in values})))

    def _blocked(self, values: Iterable[Value]) -> str | None:
        own = [kind for kind, rule in self._patterns.items() if rule.action == "set_aside"]
        return next((value.of_kind for value in values if value.of_kind in (*SETS_ROW_ASIDE, *own)), None)

    def _scan_anew(self, written: str) -> tuple[View, list[Finding]]:
        view = View.of(written)
        scores = self._scores.get(view.text)
        if self.is_strict and scores is None:
            (scores,) = tagger.tag([view.text], Device.choose(self.device))
        own = [Finding.of(kind, m) for kind, rule in self._patterns.items() for m in rule.regex.finditer(view.text)]
        found = [f for f in (*own, *find_private(view.text, self.config.region, scores)) if not self._is_allowed(f)]
        return view, list(without_overlaps(found, len(view.text))) if own else found

    def _is_allowed(self, finding: Finding) -> bool:
        key = canonical(finding.text)
        is_of_domain = finding.kind == "email" and "@" + key.partition("@")[2] in self._allowed
        return is_of_domain or key in self._allowed or is_stand_in(finding.kind, finding.text)


def _without_terms(texts: list[Scanned]) -> list[Scanned]:
    possible = {finding.text for text in texts for finding in text.findings if isinstance(finding, PossibleName)}
    terms = terms_among(possible, (text.view.text for text in texts))
    return [
        replace(text, findings=[f for f in text.findings if not (isinstance(f, PossibleName) and f.text in terms)])
        for text in texts
    ]


def credible_values(texts: Sequence[Scanned]) -> list[Value]:
    """Rewriting an answer would teach something false, so a doubtful value there counts only if a prompt holds it.

    An assistant's own name doesn't count, even if the user says it.
    """
    values: list[Value] = []
    names: list[list[Value]] = []
    for text in texts:
        for finding in text.findings:
            if text.role != "assistant" or finding.is_certain:
                values += values_of(finding, text.view.text)
            elif finding.kind == "name" and not is_introduction(text.view.text, finding.start):
                names.append(values_of(finding, text.view.text))
    users_names = given_in([text for text in texts if text.role in ("user", "tool")], list(chain(*names)))
    return [*values, *chain(*(parts for parts in names if all(part.key in users_names for part in parts)))]


def given_in(texts: Sequence[Scanned], values: Sequence[Value]) -> set[str]:
    """Returns the keys of those of the values that these texts hold."""
    if not texts or not values:
        return set()
    repeats, keys = Repeats(values), {value.key for value in values}
    found = {known.key for text in texts for _, known in repeats.find(text.view.text)}
    return found | ({value.key for text in texts for value in text.values()} & keys)


def substituted(text: Scanned, new: dict[Value, str]) -> str:
    """Returns the text as written, with these values replaced. They are in order, and don't overlap."""
    pieces, done = [], 0
    for value, replacement in new.items():
        start, end = text.view.place(value.start, value.end)
        is_in_url = re.search(r"%[0-9A-Fa-f]{2}|\w\+\w+(?![\w.+]*@)", text.written[start:end])
        pieces += [text.written[done:start], quote(replacement) if is_in_url else replacement]
        done = end
    return "".join([*pieces, text.written[done:]])


def texts_of(example: Example) -> list[tuple[str, str]]:
    """Returns every text of a row with the role that says it. Tools and arguments are JSON, whose keys give context."""
    found: list[tuple[str, str]] = []

    def note(role: str, text: str) -> str:
        found.append((role, text))
        return text

    _map_texts(example, note, parses=False)
    return found


def with_texts(example: Example, texts: Iterable[str]) -> Example:
    """Returns the row with these in place of its `texts_of`."""
    new: Iterator[str] = iter(texts)
    return _map_texts(example, lambda *_: next(new), parses=True)


def _map_texts(example: Example, change: Callable[[str, str], str], parses: bool) -> Example:
    def as_json(role: str, value: Any) -> Any:
        text = change(role, json.dumps(value, ensure_ascii=False))
        return json.loads(text) if parses else value

    def changed(message: Message) -> Message:
        role, new = message["role"], dict(message)
        new |= {key: change(role, message[key]) for key in ("content", "reasoning_content") if message.get(key)}
        new |= as_json(role, {"name": message["name"]}) if message.get("name") else {}
        if calls := message.get("tool_calls"):
            arguments = [{"arguments": as_json(role, call["function"]["arguments"])} for call in calls]
            new["tool_calls"] = [c | {"function": c["function"] | own} for c, own in zip(calls, arguments, strict=True)]
        return new

    messages = list(map(changed, example.messages))
    tools = as_json("system", example.tools) if example.tools else example.tools
    rejected = changed(example.rejected) if example.rejected else None
    return replace(example, messages=messages, tools=tools, rejected=rejected) if parses else example


def _contacts(values: Iterable[Value]) -> set[str]:
    return {value.key for value in values if value.kind in CONTACTS}
