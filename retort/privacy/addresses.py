"""Finding street addresses: a street, a box or a flat, and the run of words and numbers around it."""

import re
from collections.abc import Iterator, Sequence

from retort.privacy.findings import Finding, before
from retort.privacy.names import is_whole_name
from retort.privacy.wordlists import PARTICLES, lexicon

MOST_PARTS = 20  # words and numbers
REACH = 64  # characters between an address and what marks it
STREET = (
    "street|st|road|rd|avenue|ave|boulevard|blvd|lane|ln|drive|dr|court|ct|place|pl|way|terrace|square|sq|close|crescent"
    "|circle|highway|hwy|parkway|pkwy|turnpike|trail|gardens|grove|mews|row|walk|plaza|alley|str"
)
STREET_FIRST = (
    "rue|avenue|avenida|av|boulevard|bd|chemin|calle|carrer|paseo|plaza|via|viale|piazza|corso|rua|rúa|praça|ul|al|trg"
)
STREET_ENDING = (
    "straße|strasse|str|gasse|weg|platz|allee|straat|laan|plein|vej|gade|vägen|gatan|veien|vegen|gata|katu|tie|utca"
    "|útja|terrasse|braut|ulica|cesta"
)
UNIT = "apt|apartment|suite|ste|unit|flat|floor|box|postbox|psc|apo|fpo|dpo"
_NAME, _NUMBER = r"[^\W\d_][\w'’.-]*", r"\d{1,5}[a-z]?(?:[-/]\d{1,4})?"
_CAPITALISED = r"(?=[^\W\d_a-z])[^\W\d_][\w'’-]*"
ANCHOR = re.compile(
    rf"(?i)(?<![\w$.,:-])(?:{_NUMBER},? (?:(?:{_NAME}|\d+(?:st|nd|rd|th)) ){{1,3}}(?:{STREET})\b"
    rf"|{_NUMBER},? (?:{STREET_FIRST})\b\.?(?: {_NAME})"
    rf"|(?:{STREET_FIRST})\b\.?(?: {_NAME}){{1,4}},? {_NUMBER}\b"
    rf"|{_NAME}(?: ?(?:{STREET_ENDING})| u)\.? {_NUMBER}\b"
    rf"|(?P<unit>(?:apt\.?|apartment|suite|flat|p\.? ?o\.? box|postbox) #?{_NUMBER}\b"
    r"|(?:unit|psc) \d+,? box \d+|[adf]po a[aep] \d{5}))"
)
# Any name with a number counts after a cue. At the strict level, so does a street's name without one, or a corner.
_NUMBERED = re.compile(
    rf"(?<![\w$.,:-])(?:{_NUMBER} {_CAPITALISED}|(?=\w\w[^\W\dA-Z]){_CAPITALISED} {_NUMBER}\b(?![.:]\d))"
)
_UNNUMBERED = re.compile(
    rf"(?<!\w)(?:{_CAPITALISED} (?:{_NUMBER}\.? (?i:street|st)|Street|Road|Avenue|Boulevard|St\.(?! [A-Z]))(?!\w)"
    rf"|(?<=corner of )(?:{_NUMBER} )?{_CAPITALISED}(?=[^\n]{{0,32}} and (?:\w+ )?[^\W_a-z]))"
)
# What marks an address as a person's.
CUE = re.compile(
    r"(?i)(?:(?<![a-z])(?<!\bour )(?<!\bip )(?<!mail )(?<!web )(?<!office )"
    r"(?:address(?:es)?|addr|street)(?:_?(?:line)?_?[12])?\b[\"']?(?:\?? it| is| as| to| with| on file)*"
    r"|\b(?:i|we|he|she|they|you|patient|who) (?:now |currently )?(?:lives?|resides?|moved) (?:at|on|in|to)"
    r"|\b(?:living|lives|resides) (?:at|on)"
    r"|\b(?:ship|send|sent|deliver|return|mail|post|bill)\w*(?: #?\w[\w']*){0,4} to)"
    r"[\s:=|,?]{0,4}[\"']?\Z"
)
_PUBLIC_PLACE = re.compile(
    r"(?:(?i:\b(?:our|its|office|headquarters|store|shop|museum|restaurant|hotel|company)\b)"
    r"|\b[Tt]he(?: [A-Z]\w+)+ address)[^.\n]*\Z"
)
_CUE_WORDS = re.compile(
    r"addr|street\W?[:=_12|]|(?:lives?|living|resides?|moved) (?:at|on|in|to)|ap(?:t|artment)\b|flat \d"
    r"|(?:ship|sen[dt]|deliver|return|mail|post|bill)\w*(?: #?\w[\w']*){0,4} to\b"
)
HOUSE_NUMBER = re.compile(r"[0-9](?:[A-Za-z]?,? \w|(?<=[\w.,] \d)|(?<=#\d))")  # a list's "1." is none
_AFTER_A_NAME = re.compile(r"[\n,] ?\d{1,5} [A-Z]")
_ADDRESSEE = re.compile(rf"({_CAPITALISED}(?:\.? {_CAPITALISED}){{1,2}})(?:,\s+|\s*\n\s*)\Z")
_FIELD = re.compile(
    r"(?i:(?<![a-z])(?:city|town|zip(?:[ _]?code)?|post(?:al)?[ _]?code))[\"']?(?: ?[:=|] ?|>)[\"']?"
    rf"((?:{_CAPITALISED}|\d[\dA-Z-]*)(?: (?:{_CAPITALISED}|\d[A-Z]{{2}}))*(?![\w:(\[]))"
)
_PART = re.compile(r"[^\W_][\w'’/-]*")
_GAP = re.compile(r"\.?\)?[ ,]{0,3}(?:\n[ ,>?]{0,4}){0,2}[(#]?")
_LINKS = {*PARTICLES, "dei", "des", "do", "ten", "upon", "u", "ul", "na", "nad", "am"}
_KEYWORD = re.compile(rf"(?i){STREET}|{STREET_FIRST}|{UNIT}|\w+(?:{STREET_ENDING})")
_SHORT_FORM = re.compile(r"(?i)st|rd|ave?|blvd|ln|dr|ct|pl|apt|ste|ul|al|\w*str|[^\W\d]")
_NUMBER_AFTER = re.compile(rf"(?: {_CAPITALISED})? ({_NUMBER})\b(?![.,:]\d|%| [a-z]+s\b)")
_NUMBER_BEFORE = re.compile(rf"(?<![\w$.,:-])({_NUMBER}) (?:{_CAPITALISED} )?\Z")
_UNIT = re.compile(rf"(?i)(?:{UNIT})\b")
_FLAT = re.compile(r"(?i)\b(?:apt|apartment|flat)\b\.? #?\d")
_OWN = re.compile(r"(?i)\b(?:your|home|shipping|delivery|billing)\b")
_LABEL = re.compile(r"(?: \w+){0,2}:|@|\.\w+@")
_REQUESTS = ("please", "can", "could", "meet", "send", "ship", "visit", "from")
_CORNER = re.compile(r"(?i)(?:the )?corner of \Z")
_TOWN = re.compile(
    r"\b(?:(?:lives?|living|resides?|born|grew up) in|resident of|moved (?:here )?(?:from|to)"
    r"|(?:I'm|I am|originally) from) ([A-ZÀ-Þ][\w'’-]+(?: [A-ZÀ-Þ][\w'’-]+){0,2})"
)


def find_addresses(text: str, lowered: str, people: Sequence[Finding], *, anywhere: bool) -> Iterator[Finding]:
    """Unless `anywhere`, an address counts after words such as "deliver to", or next to a person's name or details."""
    near_people = {place // 32 for person in people for place in range(person.start - 32, person.end + 64, 16)}
    done = 0
    for anchor in _anchors(text, [(0, len(text))] if anywhere else _stretches(text, lowered, people), anywhere):
        if anchor.end() <= done:
            continue
        start, done = grown(text, *anchor.span(), done)
        preceding, address = before(text, start, 80), text[start:done]
        addressee = _ADDRESSEE.search(preceding)
        cue = CUE.search(preceding) or (addressee and CUE.search(preceding[: addressee.start()]))
        is_cued = bool(cue) and (anywhere or not _PUBLIC_PLACE.search(preceding[-48:]))
        is_near = start // 32 in near_people or bool(addressee and is_whole_name(addressee[1]))
        is_lone_unit = anchor.lastgroup == "unit" and address == anchor[0]
        is_home = not is_lone_unit and (is_near or bool(_FLAT.search(address)))
        is_plausible = anchor.re is not ANCHOR or _is_named(anchor[0]) or (is_cued and address.islower())
        if is_plausible and (anywhere or is_cued or is_home):
            yield Finding("address", address, start, anywhere or (is_cued and bool(_OWN.search(preceding))))


def find_address_fields(text: str, is_certain: bool) -> Iterator[Finding]:
    """Finds the town and the postal code where a form gives them apart from the street."""
    return (Finding.of("address", match, 1, is_certain=is_certain) for match in _FIELD.finditer(text))


def find_towns(text: str) -> Iterator[Finding]:
    """Finds the towns where someone is said to live or come from. A state or a country identifies no one."""
    return (Finding.of("address", m, 1) for m in _TOWN.finditer(text) if m[1].casefold() not in lexicon().regions)


def has_number_beside(text: str, start: int, end: int) -> bool:
    """Says whether a house number or a postal code stands by this place's name. A year or a count is neither."""
    match = _NUMBER_AFTER.match(text, end) or _NUMBER_BEFORE.search(before(text, start))
    return bool(match and not re.fullmatch(r"(?:1[5-9]|20)\d\d", match[1]))


def is_bridge(between: str) -> bool:
    words = re.findall(r"\w+", between.casefold())
    is_short = len(between) <= 32 and len(words) <= 2 and not re.search(r"[!:;]|\w{4}\. ", between)
    return is_short and not any(word in lexicon().never_names for word in words)


def grown(text: str, start: int, end: int, earliest: int = 0) -> tuple[int, int]:
    """Returns the span of the whole address that this is a part of."""
    is_lower = text[max(0, start - 40) : end + 40].islower()
    start = _first_of_address(text, start, earliest, is_lower)
    start -= len(corner[0]) if (corner := _CORNER.search(before(text, start, 16))) else 0
    end = _last_of_address(text, end, is_lower, is_corner=bool(corner))
    return start, end + (text.startswith(")", end) and text.count("(", start, end) > text.count(")", start, end))


def _first_of_address(text: str, start: int, earliest: int, is_lower: bool) -> int:
    """It goes back within its line, or from a flat's line to its street's."""
    place = start
    for part in reversed(list(_PART.finditer(text, max(earliest, start - 80), start))):
        gap = text[part.end() : place]
        is_street_line = re.fullmatch(r"\s*\n[ ,>?]*", gap) and _UNIT.match(text, place)
        is_joined = re.fullmatch(r",? +", gap) or is_street_line or (gap == ". " and _SHORT_FORM.fullmatch(part[0]))
        is_link = part[0] in _LINKS or (part[0] == "and" and "corner of " in before(text, part.start()))
        is_cut = text[part.start() - 1 : part.start()].isalnum()
        is_addressee = "," in gap and text[place].isdecimal() and part[0].isalpha() and not _KEYWORD.fullmatch(part[0])
        if is_cut or is_addressee or not is_joined or not (is_link or _could_belong(part[0], is_lower)):
            break
        place, start = part.start(), start if is_link else part.start()
    return start


def _last_of_address(text: str, end: int, is_lower: bool, is_corner: bool) -> int:
    place = end
    for _ in range(MOST_PARTS):
        gap = _GAP.match(text, place)
        if not gap or not gap[0] or not (part := _PART.match(text, gap.end())):
            break
        ends_sentence = gap[0].startswith(".") and not _SHORT_FORM.fullmatch(
            re.split(r"\W", before(text, place, 12))[-1]
        )
        is_last_line = part[0][0].isdecimal() or _UNIT.match(part[0]) or part[0].casefold() in lexicon().regions
        ends_sentence &= not (text[place - 1].isdecimal() and (_KEYWORD.fullmatch(part[0]) or "," in gap[0]))  # u. 15.,
        ends_paragraph = gap[0].count("\n") > 1 and not is_last_line
        is_link = part[0] in _LINKS or (part[0] == "and" and is_corner)
        belongs = is_link or _could_belong(part[0], is_lower, after_comma=gap[0] != " ")
        if ends_sentence or ends_paragraph or _LABEL.match(text, part.end()) or not belongs:
            break
        place, end = part.end(), end if is_link else part.end()
    return end


def _stretches(text: str, lowered: str, people: Sequence[Finding]) -> list[tuple[int, int]]:
    """Returns the parts of a text where a person's address could be, since searching for streets is slow."""
    signs = [*_CUE_WORDS.finditer(lowered), *_AFTER_A_NAME.finditer(text)]
    stretches: list[tuple[int, int]] = []
    for start, end in sorted([*(sign.span() for sign in signs), *((person.start, person.end) for person in people)]):
        first = stretches.pop()[0] if stretches and stretches[-1][1] >= start - REACH else max(0, start - REACH)
        stretches.append((first, end + 2 * REACH))
    return stretches


def _anchors(text: str, stretches: Sequence[tuple[int, int]], anywhere: bool) -> list[re.Match[str]]:
    """Returns the matches that may be part of an address, in order."""

    def matches(pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        return (match for stretch in stretches for match in pattern.finditer(text, *stretch))

    words = lexicon()
    unknown = (match for match in matches(_NUMBERED) if words.ordinary.isdisjoint(match[0].casefold().split()))
    cued = (match for match in unknown if CUE.search(before(text, grown(text, *match.span())[0])))
    unnumbered = (match for match in matches(_UNNUMBERED) if match[0].split()[0].casefold() not in words.never_names)
    return sorted([*matches(ANCHOR), *cued, *(unnumbered if anywhere else ())], key=lambda match: match.start())


def _is_named(street: str) -> bool:
    """Tells a street, such as 12 Oak Road, from 12 miles of road."""
    words = [word for word in _PART.findall(street) if not word[0].isdecimal() and word not in _LINKS]
    own = [word for word in words if not re.fullmatch(rf"(?i){STREET}|{STREET_FIRST}|{UNIT}", word)]
    return all(word[0].isupper() and word.casefold() not in lexicon().never_names for word in own) or (
        street.islower()
        and not set(own) & lexicon().ordinary
        and len(own) < len(words)
        and not any(word.endswith("s") for word in own)
    )


def _could_belong(word: str, is_lower: bool, after_comma: bool = False) -> bool:
    lower, words = word.casefold(), lexicon()
    if word[0].isdecimal():
        return sum(map(str.isdecimal, word)) <= 9
    if _KEYWORD.fullmatch(word) or (len(word) == 2 and word.isupper()):
        return True
    if word[0].islower():
        return (
            (is_lower or (after_comma and len(word) <= 3))
            and lower not in words.ordinary
            and not lower.endswith(("ing", "ed"))
        )
    return lower not in words.never_names and lower not in _REQUESTS
