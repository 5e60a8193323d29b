"""What happens to private data: rows that can't be mended are set aside, and contacts become stand-ins."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import phonenumbers

from data_prep.detect import CONTACTS, Finding, find_private, secret_scanner
from retort.config import PrivacyConfig
from retort.errors import InputError
from retort.example import Example, Message

# RFC 2606's domains, and the 555-01xx numbers that North America keeps for fiction.
RESERVED = re.compile(r"[@.](?:example(?:\.com|\.org|\.net)?|test|invalid)$|^\d{3}55501\d\d$")
SEPARATOR = r"[ \xa0\u2009\u202f()./\u2010-\u2013-]"  # between the digits of a number
AREA_CODES = (202, 206, 212, 303, 312, 404, 415, 512, 617, 702)
NAMES = ("alex", "casey", "jamie", "jordan", "kim", "morgan", "robin", "sam")
STAND_IN = re.compile(rf"(?:{'|'.join(NAMES)})\d+@example\.com|\d{{3}}-?555-?01\d\d")
RECURRING_ANSWERS = 5  # or one row in a thousand, if that is more
SYSTEM_CONTACTS = 10  # more than this are hardly the organisation's own
LISTED = 10


@dataclass
class Scrubbed:
    example: Example
    set_aside: str | None = None
    replaced: bool = False
    volunteered: set[str] = field(default_factory=set)  # contacts that an answer gave and no prompt did
    from_system: set[str] = field(default_factory=set)


class Scrubber:
    def __init__(self, config: PrivacyConfig) -> None:
        if config.region not in phonenumbers.SUPPORTED_REGIONS:
            raise InputError(f"data.privacy.region: {config.region} is not a country code such as US, GB or DE.")
        self.config = config
        self._allowed = set(map(canonical, config.allow))
        self._findings = lru_cache(maxsize=64)(self._find)  # system prompts and tools come again on every row
        if config.enabled:
            secret_scanner()  # compiled once, before workers fork

    def scrub(self, example: Example) -> Scrubbed:
        if not self.config.enabled:
            return Scrubbed(example)
        found = [(message["role"], f) for message in example.messages for f in self.in_message(message)]
        found += [("system", f) for f in self._findings(json.dumps(example.tools, ensure_ascii=False)) if example.tools]
        if blocked := next((finding.kind for _, finding in found if finding.kind not in CONTACTS), None):
            return Scrubbed(example, set_aside=blocked)
        if not found:
            return Scrubbed(example)

        def contacts(*roles: str) -> set[str]:
            return {canonical(finding.text) for role, finding in found if role in roles}

        kept = set() if self.config.system_contacts == "replace" else contacts("system")
        doomed = [finding for _, finding in found if canonical(finding.text) not in kept]
        return Scrubbed(
            _with_stand_ins(example, doomed) if doomed else example,
            replaced=bool(doomed),
            volunteered=contacts("assistant") - contacts("system", "user", "tool"),
            from_system=kept,
        )

    def in_message(self, message: Message) -> list[Finding]:
        texts = [message["content"], message.get("reasoning_content"), message.get("name")]
        texts += [_spelled_out(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        return [finding for text in texts if text for finding in self._findings(text)]

    def _find(self, text: str) -> list[Finding]:
        own = [
            Finding(f"pattern:{name}", match[0], match.start())
            for name, pattern in self.config.patterns.items()
            for match in pattern.finditer(text)
            if match[0]
        ]
        return [finding for finding in own + find_private(text, self.config.region) if not self._is_allowed(finding)]

    def _is_allowed(self, finding: Finding) -> bool:
        key = canonical(finding.text)
        if finding.kind == "email" and key[key.index("@") :] in self._allowed:
            return True
        return key in self._allowed or (finding.kind in CONTACTS and bool(RESERVED.search(key)))


class ContactTally:
    """Stops the run where only the user can tell whose a contact is."""

    def __init__(self, config: PrivacyConfig) -> None:
        self.config = config
        self.volunteered: Counter[str] = Counter()
        self.from_system: set[str] = set()

    def refuse_doubtful(self, rows: int) -> None:
        decided = set(map(canonical, self.config.replace))
        recurring = [
            f"  {contact} in {count:,} answers"
            for contact, count in self.volunteered.most_common()
            if count >= max(RECURRING_ANSWERS, rows / 1000) and not decided & {contact, "@" + contact.partition("@")[2]}
        ]
        if recurring:
            raise InputError(
                "\n".join(
                    ["These contacts recur, and may be your organisation's or an employee's:", *recurring[:LISTED]]
                )
                + "\nList each under data.privacy.allow=[…] to train on it, or data.privacy.replace=[…] for a stand-in."
            )
        if self.config.system_contacts == "auto" and len(self.from_system) > SYSTEM_CONTACTS:
            raise InputError(
                f"The system prompts give {len(self.from_system):,} different contacts, which may be customers'. "
                "Set data.privacy.system_contacts=replace for stand-ins, or =keep to train on them."
            )


def canonical(value: str) -> str:
    """One spelling for a value. A phone number counts by its last ten digits, so its country code may be left out."""
    number = re.fullmatch(rf"((?:[\d+]|{SEPARATOR})+?)(?:(?:x|ext\.?) ?\d+)?", value.strip())
    return re.sub(r"\D", "", number[1])[-10:] if number else value.strip().casefold()


def _spelled_out(value: Any) -> str:
    """Arguments as `key: value` lines, so that a key such as `phone` says what its number is."""
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_spelled_out(item)}" for key, item in value.items())
    return ", ".join(map(_spelled_out, value)) if isinstance(value, list) else str(value)


def _with_stand_ins(example: Example, findings: list[Finding]) -> Example:
    kinds = {canonical(finding.text): finding.kind for finding in findings}
    # A phone number found once is replaced wherever the row repeats its digits, however they are spaced.
    spellings = {re.escape(finding.text) for finding in findings}
    spellings |= {
        r"(?:\((?=\d{1,4}\)))?" + f"{SEPARATOR}{{0,3}}".join(key) for key, kind in kinds.items() if kind == "phone"
    }
    pattern = re.compile(rf"(?<!\d)(?:{'|'.join(sorted(spellings, key=len, reverse=True))})(?!\d)")

    def rewritten(stand_in: Callable[[re.Match[str]], str]) -> Any:
        return _map_text([example.messages, example.tools], lambda text: pattern.sub(stand_in, text))

    # Seeded by the rest of the row: stand-ins vary, so none is learned by heart, and say nothing of the real value.
    chance = random.Random(json.dumps(rewritten(lambda _: "")))
    numbers = chance.sample(range(max(1000, len(kinds))), len(kinds))
    stand_ins = {key: _stand_in(kind, number) for (key, kind), number in zip(kinds.items(), numbers, strict=True)}

    def written_alike(match: re.Match[str]) -> str:
        stand_in = stand_ins[canonical(match[0])]
        return stand_in.replace("-", "") if match[0].isdecimal() else stand_in  # a number in JSON stays one

    messages, tools = rewritten(written_alike)
    return replace(example, messages=messages, tools=tools)


def _stand_in(kind: str, number: int) -> str:
    if kind == "email":
        return f"{NAMES[number % len(NAMES)]}{number // len(NAMES)}@example.com"
    return f"{AREA_CODES[number // 100 % len(AREA_CODES)]}-555-01{number % 100:02}"


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    if isinstance(value, int) and change(str(value)) != str(value):  # a phone number given as a number
        return int(change(str(value)) or 0)
    return change(value) if isinstance(value, str) else value
