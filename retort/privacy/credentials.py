"""Finding keys, tokens and passwords."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from retort.privacy.findings import Finding

# Kingfisher knows providers' formats. This is for the rest: a value with letters and digits, called a secret.
NAMED_SECRET = re.compile(
    r"(?:(?:pass(?:word|phrase|code|wd)|(?<![a-z])pwd?|secret(?:[ _-]?key)?|(?:api|access|auth)[ _-]?(?:key|token))"
    r"[\"']?(?P<joint>(?: (?:for|on|of|to)(?: \w+){1,3})? is:?\s{1,4}|(?<=[yrs] password) to | - |[ \t]?[:=]\s{0,4}"
    r"|[ \t]*\|[ \t]*)|bearer |\bmysql\w* [^\n]{0,80}?(?-i:(?<= )-p))(?P<quote>[\"']?)"
    r"(?=[^\s\"']{0,99}\d)(?=\d*[^\s\d])(?![/~])(?P<value>[\w!#$%&*+./=?@^~-]{7,200}+)(?![(\[])",
    re.IGNORECASE | re.ASCII,
)
_CUES = ("pass", "pw", "secret", "key", "token", "bearer", "mysql")
PLACEHOLDER = re.compile(
    r"(?i)x{5}|\*{4}|\.{3}|0{8}|your|example|placeholder|change_?me|redacted|dummy|_here\b|1234567890|abcdefg|^\$[A-Z_]"
    r"|://\w+:(?:pass(?:word|wd)?|pwd|secret)@|^(?:pass(?:word|wd)?|pwd|secret)$"
)
_VARIABLE = re.compile(r"[a-z_][a-z_\d]*(?:[._][a-z_\d]+)+|[A-Z_]+\d*[A-Z_]*|[a-z]+\d")


@cache
def secret_scanner() -> Any:
    """It matches in this process, and never checks a secret against its service."""
    from kingfisher_sdk import Scanner

    return Scanner()


def find_secrets(text: str, lowered: str) -> Iterator[Finding]:
    for found in secret_scanner().scan(text):
        if found.visible and not PLACEHOLDER.search(found.secret):
            start = text.find(found.secret)  # it isn't there if the scanner decoded it, as from base64
            yield Finding("secret", found.secret, start) if start >= 0 else Finding("secret", text, 0)
    for match in NAMED_SECRET.finditer(text) if any(map(lowered.__contains__, _CUES)) else ():
        value = match["value"].rstrip(".")
        is_code = "=" in (match["joint"] or "") and not match["quote"] and _VARIABLE.fullmatch(value)
        is_phrase = re.fullmatch(r"\d+-[a-z]+|(?:sha|md|utf|base|argon)-?\d+\w{0,2}|[\d.-]+", value, re.IGNORECASE)
        if not is_code and not is_phrase and not PLACEHOLDER.search(value):
            yield Finding("secret", value, match.start("value"))
