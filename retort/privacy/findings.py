"""What a detector reports, and what becomes of each kind."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from retort.config.schema import PrivacyConfig

SETS_ROW_ASIDE = ("secret", "card", "iban", "national_id")
CONTACTS = ("email", "phone")
_STANDARD = "secrets, cards, IBANs, national ids, emails, phones, account and record numbers, public IP addresses"
_BY_CONTEXT = "names, addresses and birth dates that their context marks as a private person's"
_STRICT = "dates, ages over 89, home towns, URLs, and device and licence numbers"


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    text: str
    start: int
    is_certain: bool = True  # enough so to rewrite an answer, whose prompt doesn't hold the value

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @staticmethod
    def of(kind: str, match: re.Match[str], group: int | str = 0, *, is_certain: bool = True) -> "Finding":
        return Finding(kind, match[group], match.start(group), is_certain)


def without_overlaps[F: Finding](findings: Iterable[F], length: int) -> Iterator[F]:
    """Yields the findings of a text of this length. Where two overlap, the earlier in the list wins."""
    taken = bytearray()
    for finding in findings:
        taken = taken or bytearray(length)
        if finding.text and not any(taken[finding.start : finding.end]):
            taken[finding.start : finding.end] = b"\1" * len(finding.text)
            yield finding


def scope(config: PrivacyConfig) -> dict[str, str]:
    """Says in words what is looked for, and what is not."""
    own = f", and your patterns ({', '.join(config.patterns)})" * bool(config.patterns)
    if not config.enabled:
        found, missed = "nothing, as data.privacy.enabled is false", "any private data"
    elif config.level == "strict":
        found = f"{_STANDARD}, names, addresses, {_STRICT}{own}"
        missed = "details that identify someone only together, such as an employer and a rare illness"
    else:
        found = f"{_STANDARD}, and {_BY_CONTEXT}{own}"
        missed = f"other names and addresses, {_STRICT}; data.privacy.level=strict finds those"
    return {"level": config.level, "looked_for": found, "not_looked_for": missed}


def before(text: str, start: int, reach: int = 48) -> str:
    return text[max(0, start - reach) : start]
