"""Cutting a document into windows that each fit the model, and putting them together again."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from retort.errors import InputError
from retort.example import CONTINUES, Example
from retort.tokenization.encoder import Encoder

SHORTEST = 16  # tokens
SPECIAL = 2  # BOS and EOS
LOOK_BACK = 0.1  # of a window, for a space to cut at


def windows_of(document: Example, encoder: Encoder, max_length: int) -> list[Example]:
    """Returns windows of about equal length, each a row of its own. Their texts add up to the document's."""
    if max_length < SHORTEST:
        raise InputError(f"A max_length of {max_length} is too short for windows of text. Give {SHORTEST} or more.")
    text, room = document.answer["content"], max_length - SPECIAL
    tokens = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts = [start for start, _ in tokens["offset_mapping"]]
    if text and len(starts) <= max_length and len(encoder.encode_last_turn(document)) <= max_length:
        return [document]
    found, begin = list[Example](), 0
    while begin < len(text):
        first = bisect_left(starts, begin)
        left = max(1, len(starts) - first)
        size = math.ceil(left / math.ceil(left / room))
        while True:  # on its own, a piece may take a token or two more than inside the document
            end = len(text) if size >= left else max(begin + 1, _cut(text, starts, first, size))
            continues = {CONTINUES: True} if end < len(text) else {}
            window = replace(document, messages=[document.answer | {"content": text[begin:end]} | continues])
            if len(encoder.encode_last_turn(window)) <= max_length:
                break
            size -= 1
        found.append(window)
        begin = end
    return [replace(each, id=f"{each.id}#{number}") for number, each in enumerate(found, 1)]


def documents_of(rows: Iterable[Example]) -> Iterator[Example]:
    """Yields the whole documents that these rows' windows were cut from. Windows must be in their order."""
    for id, windows in groupby((row for row in rows if row.is_text), key=lambda row: row.source_id):
        yield Example.of_text(id, "".join(window.answer["content"] for window in windows))


def _cut(text: str, starts: list[int], first: int, size: int) -> int:
    """Returns where a window of up to `size` tokens ends: between words, if the script has spaces."""
    places = (starts[at] for at in range(first + size, first + size - math.ceil(LOOK_BACK * size), -1))
    return next((at for at in places if text[at].isspace() or text[at - 1].isspace()), starts[first + size])
