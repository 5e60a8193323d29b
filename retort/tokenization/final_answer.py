"""The final answer of a worked solution, in a form where equal numbers are equal texts."""

import re
from fractions import Fraction

import regex

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A hyphen after a word, a number or a bracket is a range or a subtraction, and not a sign.
_NUMBER = re.compile(
    rf"(?:(?<![\w)\]}}-])(?P<sign>-)[$€£]?|(?<![\d.a-zA-Z_^])(?<!\^\{{))"
    rf"(?:(?P<whole>\d{{1,9}}) (?=\d/[1-9](?![\d/])))?(?P<value>{_DIGITS})"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d)|/(?P<divisor>0*[1-9]\d*)(?![\d/])|\^(?P<power>\d{1,2}|\{\d{1,2}\})(?!\d))?"
)
_BOXED = regex.compile(r"\\(?:boxed|fbox) *(\{((?:[^{}]++|(?1))*+)\})")
_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_UNIT = re.compile(
    r"(?<=[\d}])(?:\s*(?:\\[, ])?\\text\{[^{}\d]*\}| (?!pi\b)(?:[a-z/]{2,}|[mgls])(?: [a-z]+)?)(?:\^\{?\d\}?)?$"
)
_WRAPPED = re.compile(r"\\(?:text|mathrm|mathbf|textbf)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\[,!;$%()]|\\left|\\right|\^\{?\\circ\}?|[$€£%*°]")
LONGEST_NUMBER = 40  # characters
CLOSING_WORDS = 4
REACH = 20_000  # characters from the end of an answer


def final_answer(text: str, pattern: re.Pattern[str] | None = None) -> str | None:
    """Returns the pattern's last match or its first group, else the last boxed value, else the last number."""
    if pattern:
        matches = [match[1] if pattern.groups else match[0] for match in pattern.finditer(text)]
        return normalized(matches[-1] or "") or None if matches else None
    if boxed := _BOXED.findall(text := text[-REACH:]):
        return normalized(boxed[-1][1]) or None
    numbers = list(_NUMBER.finditer(_plain(text)))
    return _value(numbers[-1]) if numbers else None


def concludes(text: str) -> bool:
    """Says whether a text has a boxed value or ends on a number, as a worked solution does and other prose doesn't."""
    return bool(_BOXED.search(text[-REACH:])) or any(map(_NUMBER.search, _plain(text[-200:]).split()[-CLOSING_WORDS:]))


def normalized(answer: str) -> str:
    """Ignores case, spacing and a closing full stop. A number is given by its value, without its unit."""
    unit = _UNIT.sub("", answer.strip())
    bare = _DECORATION.sub("", _plain(unit)).strip().removesuffix(".")
    if number := _NUMBER.fullmatch(bare.removeprefix("+")):
        return _value(number)
    text = " ".join(_WRAPPED.sub(r"\1", answer).casefold().split()).strip("*").removesuffix(".")
    return re.sub(r" ?([^\w ]) ?", r"\1", text.replace("\\dfrac", "\\frac"))


def _plain(text: str) -> str:
    text = re.sub("[\N{MINUS SIGN}–]", "-", text).replace("{,}", ",").replace("\\,", "").replace("\\$", "$")
    return _FRACTION.sub(r"\1\2/\3\4", re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text))  # 1\frac12 is one and a half


def _value(number: re.Match[str]) -> str:
    if len(number[0]) > LONGEST_NUMBER:
        return number[0]
    value = Fraction(number["value"].replace(",", "")) * Fraction(10) ** int(number["exponent"] or 0)
    value = value ** int((number["power"] or "1").strip("{}")) / int(number["divisor"] or 1) + int(number["whole"] or 0)
    return str(-value if number["sign"] else value)
