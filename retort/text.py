"""Reading an answer as words or as JSON."""

import json
import unicodedata
from typing import Any

import regex

NOT_JSON = object()
# Scripts that put no space between words count each character as one.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*"
_STANDS_ALONE = regex.compile(rf"{UNSPACED}|(?![\x00-\x7f])\p{{P}}")


def spaced(text: str) -> str:
    """Returns the text with spaces between its words, in any script."""
    return str(_STANDS_ALONE.sub(r" \g<0> ", unicodedata.normalize("NFC", text)))


def parsed(text: str) -> Any:
    """Reads JSON as a strict client would: no code fence, no NaN."""
    try:
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return NOT_JSON
