"""The final answer of a worked solution, in a form where equal numbers are equal texts."""

import re
from fractions import Fraction

import regex

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A hyphen after a word, a number or a bracket is a range or a subtraction, and not a sign.
_NUMBER = re.compile(
    rf"(?:(?<![\w)\]}}-])(?P<sign>-)[$€£]?|(?<![\d.a-zA-Z_^]))(?P<value>{_DIGITS})"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d)|/(?P<divisor>0*[1-9]\d*)(?![\d/]))?"
)
_BOXED = regex.compile(r"\\(?:boxed|fbox) *(\{((?:[^{}]++|(?1))*+)\})")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_WRAPPED = re.compile(r"\\(?:text|mathrm|mathbf|textbf)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\[,!;$%()]|\\left|\\right|\^\{?\\circ\}?|[$€£%*°]")
LONGEST_NUMBER = 400  # characters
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


def normalized(answer: str) -> str:
    """Ignores case, spacing and a closing full stop. A number is given by its value, without its unit."""
    unit = re.sub(r"(?<=[\d}])\s*(?:\\[, ])?\\text\{[^{}\d]*\}$", "", answer.strip())
    bare = _DECORATION.sub("", _plain(unit)).strip().removesuffix(".")
    if number := _NUMBER.fullmatch(bare.removeprefix("+")):
        return _value(number)
    text = " ".join(_WRAPPED.sub(r"\1", answer).casefold().split()).strip("*").removesuffix(".")
    return re.sub(r" ?([^\w ]) ?", r"\1", text.replace("\\dfrac", "\\frac"))


def _plain(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\,", "").replace("\\$", "$")
    return _FRACTION.sub(r"\1/\2", text)


def _value(number: re.Match[str]) -> str:
    if len(number[0]) > LONGEST_NUMBER:
        return number[0]
    value = Fraction(number["value"].replace(",", "")) * Fraction(10) ** int(number["exponent"] or 0)
    return str(value / int(number["divisor"] or 1) * (-1 if number["sign"] else 1))
