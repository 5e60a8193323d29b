"""Text as a person reads it: with escapes decoded, other scripts' digits as plain ones, and Markdown's marks gone."""

import html
import re
import unicodedata
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from urllib.parse import unquote

_ESCAPES = {"n": "\n", "r": "\n", "t": "\t"}
_SEPARATORS = dict.fromkeys("\xa0\u2007\u2009\u202f\u3000", " ") | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
# It starts with one class of characters, which the regex engine skips to quickly.
_DISGUISE = re.compile(
    r"""[\\%&*`\xa0\xad\u0660-\u0e59\u2007-\u2013\u202f\u2060\u2212\u3000\u30fc\ufeff-\uff5e](?:
        (?<=\\) \\{0,7} (?: u[0-9a-fA-F]{4} | [nrt"/_.@*+-] )  # JSON's escapes, perhaps nested, and Markdown's
      | (?<=%) (?:25)? [0-9a-fA-F]{2} (?:%[89abAB][0-9a-fA-F]){0,3}
      | (?<=&) (?: \#\d{2,5} | \#x[0-9a-fA-F]{2,4} | nbsp | commat ) ;
      | (?<=\*) (?: (?<!\w\*) \*+ | \*+ (?!\w) ) | (?<=`)
      | (?<=\d\u30fc) (?=\d) | (?<=\d) | (?<=[\xa0\xad\u2007-\u2013\u202f\u2060\u2212\u3000\ufeff-\uff5e])
    )""",
    re.VERBOSE,
)
# In a URL's query or a form's body, a plus is a space. It is none at a value's start, or in a bare email address.
_FORM_VALUE = re.compile(r"(?<==)[^\s&=\"'@+]++\+[^\s&=\"'@]*+(?=&\w+=)|[?&]\w+=[^\s&=\"'@+]++\+[^\s&=\"'@]*+(?!@)")


@dataclass(frozen=True, slots=True)
class View:
    """The plain text, and the way back from its places to those of the text as it was written."""

    text: str
    # For each stretch that was decoded: where it starts and ends here, and as written.
    starts: list[int]
    ends: list[int]
    written: list[tuple[int, int]]

    @staticmethod
    def of(written: str) -> "View":
        written = _FORM_VALUE.sub(lambda value: value[0].replace("+", " "), written) if "+" in written else written
        pieces, view, done, size = [], View("", [], [], []), 0, 0
        for match in _DISGUISE.finditer(written):
            plain = _decoded(match[0])
            pieces += [written[done : match.start()], plain]
            size += match.start() - done + len(plain)
            view.starts.append(size - len(plain))
            view.ends.append(size)
            view.written.append(match.span())
            done = match.end()
        return View("".join([*pieces, written[done:]]), view.starts, view.ends, view.written)

    def place(self, start: int, end: int) -> tuple[int, int]:
        """Returns the written span of a span of the plain text. It never cuts an escape in two."""
        if (before := bisect_right(self.starts, start) - 1) >= 0:
            gap = start - self.ends[before]
            start = self.written[before][1] + gap if gap >= 0 else self.written[before][0]
        if (before := bisect_left(self.starts, end) - 1) >= 0:
            end = self.written[before][1] + max(0, end - self.ends[before])
        return start, end


def _decoded(piece: str) -> str:
    if piece[0] == "\\":
        escape = piece.lstrip("\\")
        plain = chr(int(escape[1:], 16)) if len(escape) > 1 else _ESCAPES.get(escape, escape)
        plain = "\ufffd" if "\ud800" <= plain <= "\udfff" else plain
    elif piece[0] in "%&":
        plain = (
            unquote(piece.replace("%25", "%", 1) if len(piece) > 3 else piece)
            if piece[0] == "%"
            else html.unescape(piece)
        )
    else:
        plain = {"*": "", "`": "", "\u30fc": "-"}.get(piece[0], piece)
    return "".join(map(_plain_character, plain))


def _plain_character(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    if unicodedata.category(character) == "Cf":  # it has no width
        return ""
    return _SEPARATORS.get(character) or unicodedata.normalize("NFKC", character)
