"""Rules of thumb for what an English word is doing in its sentence. Each takes the word's match in its text."""

import re

# Before these, "her" is an object and "his" stands alone. Before other words, both own what follows.
_NOT_OWNED = frozenset(
    """a about above across after again against ago all alone along already also an and another any anyone anything
    anymore anyway are around as at away be because before behind below better between but by can could did do
    does during either enough everything for from get go had has have he her here him his how i if
    immediately in inside instead into is it its just know later less me my never no nor not nothing now of off
    on once only onto or our out outside over please see she should since so some something soon than that the
    their them then there these they this those though through to today tomorrow tonight too twice under unless
    until up upon us was we were what when where whether which while who why with within without would yesterday
    yet you your""".split()  # noqa: SIM905
)
# "Sent her money" may be money sent to her, or her money.
_TAKES_TWO_OBJECTS = re.compile(
    r"\b(?:help|let|ma[kd]e|tell|told|g[ia]ve|sen[dt]|ask|offer|show"
    r"|owe|pay|paid|charge|refund|get|got|bring|brought)\w* $",
    re.I,
)
_MOVES = re.compile(r"\b(?:call|get|pay|ring|send|take|bring|text|write|email|give|want|let|turn)\w* $", re.I)
_INTRODUCES = re.compile(
    r"\b(?:(?:mr|mrs|ms|dr)\.?|dear|hi|hello|hey|thanks,?|regards,?|named"
    r"|name is|name:|i am|i['’]m|this is|applicant)\s+$",
    re.I,
)
_SPEAKS = re.compile(r" (?:said|asked|asks|wants|applied|called|wrote|told)\b")
_MAKES_A_THING = re.compile(
    r"\b(?:the|a|my|your|our|this|in|of|since|until|by|last|next|every|early|late|mid|\d+\w*)[ -]$", re.I
)
_VERB_OR_DATE = re.compile(r" (?:i|you|we|he|she|it|they|the|this|that|my|your|there|\d+)\b", re.I)
_NOT_ABOUT_A_PERSON = re.compile(
    r"\S*(?:@|://|\w\\\w|\w[./]\w)\S*|\b(?:san|santa|st\.?|saint) \w+|(?:fe)?male[ -]to[ -](?:fe)?male"
    r"|(?:fe)?male (?:\w+ )?(?:cable|connector|adapter|plug)|(?:mother|father|women)['’]?s day",
    re.I,
)
REACH = 120  # characters on each side


class Doubt(Exception):
    """The sentence reads two ways, so a swap might garble it."""


def is_part_of_a_thing(word: re.Match[str]) -> bool:
    """An address, a path, a place or a product."""
    start = max(0, word.start() - REACH)
    found = _NOT_ABOUT_A_PERSON.finditer(word.string, start, word.end() + REACH)
    return any(thing.start() <= word.start() < thing.end() for thing in found)


def is_shown_as_person(word: re.Match[str]) -> bool:
    """For a name that is also an ordinary word."""
    before, after = _around(word)
    return could_be_person(word) and bool(_INTRODUCES.search(before) or _SPEAKS.match(after))


def could_be_person(word: re.Match[str]) -> bool:
    before, after = _around(word)
    return word[0][0].isupper() and not _VERB_OR_DATE.match(after) and not _MAKES_A_THING.search(before)


def is_title(word: re.Match[str]) -> bool:
    if word[0].lower() in ("ms", "miss"):  # also a unit, a company and a verb
        return word[0].istitle() and bool(re.match(r"\.? [A-Z]", _around(word)[1]))
    return bool(re.match(r"\.? \w", _around(word)[1]))


def owns_what_follows(word: re.Match[str]) -> bool:
    """For "her" and "his"."""
    before, after = _around(word)
    if not (following := re.match(r"""\s+["“$£€]?(\w+)(-?)""", after)):
        return False
    if following[1].lower() in _NOT_OWNED and not following[2]:
        return False
    if word[0].lower() == "her" and following[1].lower() in ("back", "home", "down") and _MOVES.search(before):
        return False
    if word[0].lower() == "her" and _TAKES_TWO_OBJECTS.search(before):
        raise Doubt
    return True


def _around(word: re.Match[str]) -> tuple[str, str]:
    return word.string[max(0, word.start() - REACH) : word.start()], word.string[word.end() : word.end() + REACH]
