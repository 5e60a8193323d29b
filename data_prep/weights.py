"""How much each training row counts: by a column of weights, and by signal words in its prompt."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import regex
from numpy.typing import NDArray

from data_prep.readers.records import BadRow, as_text, cell
from retort.config.schema import Config, TrainConfig
from retort.errors import InputError
from retort.example import Example
from retort.io.files import read_users_text

SIGNAL_WEIGHT = 3
LARGEST = 1e6
VALUES_SHOWN = 5
# Scripts that put no space between words have no word boundaries to look for.
_IN_A_WORD = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]"


def parse_weight(text: str, column: str) -> float:
    """A blank counts as 1."""
    if not re.fullmatch(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|", text, re.ASCII) or float(text or 1) > LARGEST:
        raise BadRow(f"its {column} is not a weight, which is a number from 0 to {LARGEST:,.0f} such as 2 or 0.5")
    return float(text or 1)


def row_weights(rows: Sequence[Example], config: Config) -> NDArray[np.float64] | None:
    """Returns each row's weight, or None where no setting gives any."""
    column, words = config.data.weight, signal_words(config.train)
    if not column and not words:
        return None
    weights = np.ones(len(rows))
    if column:
        weights *= [parse_weight(as_text(cell(row.meta, column)).strip(), column) for row in rows]
    if words:
        pattern = _any_word(words)
        asked = (" ".join(turn["content"] for turn in row.prompt if turn["role"] == "user") for row in rows)
        if not (signalled := np.array([bool(pattern.search(_folded(text))) for text in asked])).any():
            raise InputError(f"train.signal_words: no training prompt has any of them, such as {words[0]}.")
        weights[signalled] *= SIGNAL_WEIGHT
    return weights


def describe_weights(weights: NDArray[np.float64]) -> str:
    values, counts = np.unique(weights, return_counts=True)
    if len(values) > VALUES_SHOWN:
        return f"from {values[0]:g} to {values[-1]:g}, with a mean of {weights.mean():.3g}"
    return ", ".join(f"{count:,} rows × {value:g}" for value, count in zip(values, counts, strict=True))


def signal_words(config: TrainConfig) -> list[str]:
    file = config.signal_words_file
    given = read_users_text("train.signal_words", file).splitlines() if file else config.signal_words
    if not (words := list(filter(None, map(_folded, given)))) and config.signal_words:
        raise InputError("train.signal_words has no words.")
    return words


def _any_word(words: Iterable[str]) -> regex.Pattern[str]:
    boundary = rf"(?:(?<!{_IN_A_WORD})|(?!{_IN_A_WORD}))"
    return regex.compile(rf"{boundary}\L<words>{boundary}", regex.V1, words=list(words))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().replace("’", "'").split())
