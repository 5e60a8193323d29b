"""Finding private people's names by the words around them."""

import re
from collections.abc import Iterator, Sequence

from retort.privacy.eponyms import CONDITION, is_eponym
from retort.privacy.findings import Finding, before
from retort.privacy.internet import RESERVED_DOMAIN
from retort.privacy.wordlists import PARTICLES, TITLE, lexicon

MOST_WORDS = 4
DETAILS_REACH = 60  # characters between a name and its owner's email, phone or address
WORD = re.compile(r"[^\W\d_]+(?:[-'’](?!s\b|ll\b|m\b|d\b|re\b|ve\b)[^\W\d_]+)*")
_TITLED = re.compile(rf"(?i){TITLE}\.? ")
_RELATIVE = (
    r"(?:wife|husband|partner|son|daughter|mother|mom|mum|father|dad|sister|brother|child|grand(?:mother|father))"
)
_PERSON = r"(?:patient|customer|client|member|employee|applicant|guest|passenger|recipient|holder|contact|guardian)"
_FIELD = r"[\"']?[ \t]*(?:[:=]\s{0,2}|\|[ \t]*|(?<=name )- )[\"']?"
# After these, any capitalised word is a name.
_SURE = (
    rf"(?:my|{_RELATIVE}'s|{_PERSON}'s) (?:(?:full|first|last|maiden|legal) )?(?:sur)?name(?: is|'s|:)\s{{1,2}}"
    rf"|(?:(?:full|first|last|given|family|middle|maiden|{_PERSON})[ _-]?|sur)name{_FIELD}"
)
# After these, only a listed name is, or words after a title.
_LIKELY = (
    rf"(?:(?<![^\n\"'{{,.?&|;:-])|(?<=[,.|;-] )|(?<=  ))"
    rf"(?:name|{_PERSON}|agent|from|to|cc|attn|signed|sig(?:nature)?){_FIELD}"
    rf"|(?:i am|i'?m|this is|calls? me|under the name(?: of)?|my {_RELATIVE},?|patient|c/o|attn) "
    r"|(?P<greeting>(?:dear|hi|hello|hey|good (?:morning|afternoon|evening)),? )"
    r"|(?P<signature>(?:regards|sincerely|(?<![a-z] )best(?: wishes)?|cheers|thanks(?: again)?|thank you"
    r"|yours(?: truly| faithfully)?)(?:[,.!]? {0,2}\n\s{0,3}|, ))"
)
CUE = re.compile(rf"(?<![a-z])(?:(?P<sure>{_SURE})|{_LIKELY})")
_INTRODUCTION = re.compile(r"(?i)\b(?:my (?:\w+ )?name(?: is|['’]s|:)|i am|i['’]?m|this is|calls? me)\s+\Z")
_SECOND_NAME = re.compile(r" (?:and|&) ([^\W\d_]+)")
_END_OF_CLAUSE = re.compile(r"[,.!?;\n]|\Z| (?:and|from|here)\b")
_HISTORY = re.compile(r"(?i)(?:born|birth).{0,40}\b1[0-8]\d\d\b(?! [A-Z])|\bdied\W{0,3}[:|]")
# A name between "To:" and an email or a postal address.
_RECIPIENT = re.compile(
    r"(?i)\b(?:to:?|from:|cc:|address:)\s+\"?(\w[\w'’.-]*,?(?: [\w'’.-]+){1,2})\"?"
    r"(?: <|,\s+|\s*\n\s*)\Z"
)
# The cues' own words, which are much faster to look for.
_ANCHOR = re.compile(
    r"name|i am |i'm |im (?<![a-z]im )|this is |calls? me |my |patient|c/o|attn|dear|hi(?<![a-z]hi)|hello"
    r"|hey(?<![a-z]hey)|good |regards|sincerely|best|cheers|thank|yours(?!elf)|:|=|\|"
)
_FIELD_WORDS = (*_PERSON.strip("(?:)").split("|"), "name", "agent", "from", "to", "cc", "signed", "sig", "signature")


def find_names(text: str, lowered: str, *, has_details: bool) -> Iterator[Finding]:
    """Finds those in an introduction, a greeting, a signature or a form's field.

    `has_details` says that the text holds someone's contacts or birth date, so that a bare "name" is a person's.
    """
    done, is_lower = 0, text.islower()
    for anchor in _ANCHOR.finditer(lowered):
        if anchor.start() < done or (anchor[0] in ":=|" and not _word_before(lowered, anchor).endswith(_FIELD_WORDS)):
            continue
        cues = CUE.finditer(lowered, max(done, anchor.start() - 24), anchor.end() + 40)
        if cue := next((cue for cue in cues if cue.end() > anchor.start() >= cue.start()), None):
            done = cue.end()
            if name := _name_after(cue, text, is_lower or bool(cue["sure"]), has_details):
                yield name
                if cue["greeting"] and (second := _SECOND_NAME.match(text, name.end)):
                    yield from [Finding.of("name", second, 1)] * lexicon().is_given_name(second[1])


def _word_before(text: str, match: re.Match[str]) -> str:
    return before(text, match.start()).rstrip("\"' \t")


def _name_after(cue: re.Match[str], text: str, any_case: bool, has_details: bool) -> Finding | None:
    title = _TITLED.match(text, cue.end())
    start = title.end() if title else cue.end()
    is_heading = text[cue.start() : cue.end()].endswith("Name Is ")
    if is_heading or not (name := name_at(text, start, any_case=any_case)):
        return None
    end, preceding, words = start + len(name), before(text, cue.start(), 4), name.casefold().split()
    is_known = lexicon().is_given_name(words[0]) or _is_full_name(words)
    if is_in_letter := cue["greeting"] or cue["signature"]:
        is_name = _is_addressee(cue, text, words, end, is_known)
    elif cue["sure"]:  # in code, a key is followed by a type or a variable
        is_code = re.match(r"\w*(?:_|[a-z]N)\w*: ?\Z|\w+ ?= ?\Z", text[cue.start() : cue.end()])
        is_name = not is_code or is_known or lexicon().is_listed(words[-1])
    else:
        is_name = _is_person(cue, words, is_known, has_details) and not text.startswith(("'s", "’s"), end)
        is_name = is_name and not is_eponym(text, start, end) and not _HISTORY.search(text, end, end + 160)
    is_literal = preceding.endswith(("('", '("', '= "', "= '"))
    is_certain = (cue["sure"] or is_in_letter) and (is_known or title) and not is_literal
    is_certain = is_certain and not is_introduction(text, cue.end())
    return Finding("name", name, start, bool(is_certain)) if is_name or title else None


def _is_full_name(words: Sequence[str]) -> bool:
    """Mark Hill is one, though both are ordinary words."""
    known = lexicon()
    return len(words) > 1 and (words[0] in known.men or words[0] in known.women) and words[-1] in known.surnames


def _is_person(cue: re.Match[str], words: Sequence[str], is_known: bool, has_details: bool) -> bool:
    """Products and companies have a name too, above all in JSON."""
    if not cue[0].startswith("name"):
        return is_known
    is_unusual = len(words) > 1 and lexicon().ordinary.isdisjoint(words)
    is_thing = cue[0].startswith(('name"', "name'")) and len(words) > 1 and words[-1] not in lexicon().surnames
    return (has_details and (is_known or is_unusual)) or (is_known and not is_thing)


def _is_addressee(cue: re.Match[str], text: str, words: Sequence[str], end: int, is_known: bool) -> bool:
    """Its place says that it is a name, unless it is in a sentence. An unlisted word needs Dear or Regards."""
    known, stands_alone = lexicon(), not re.match(r" ?[^\W\d_]|['’]s", text[end : end + 2])
    is_quoted = text[cue.start()].isupper() and re.search(r"[a-z] \Z", before(text, cue.start(), 2))
    if cue["greeting"] and (
        is_quoted or re.match(r" (?:is|was|has|by|\w{3,}ed)\b(?! (?:it|th|my))", text[end : end + 24])
    ):
        return False
    is_formal = cue[0].startswith(("dear", "regards", "sincerely", "yours")) and known.ordinary.isdisjoint(words)
    could_be = words[0] in known.men or words[0] in known.women or is_formal
    return (stands_alone and could_be) or bool(cue["greeting"] and is_known)


def is_introduction(text: str, start: int) -> bool:
    """Says whether the speaker gives their own name here, as an assistant does too."""
    return bool(_INTRODUCTION.search(before(text, start, 24)))


def find_names_beside(text: str, details: Sequence[Finding]) -> Iterator[Finding]:
    """Finds a full name next to an email, a phone number, an address or a date of birth."""
    done = 0
    for detail in sorted(details, key=lambda finding: finding.start):
        in_email = re.split(r"[\W\d_]", detail.text.casefold().partition("@")[0]) if detail.kind == "email" else []
        is_certain = detail.is_certain and not RESERVED_DOMAIN.search(detail.text)
        recipient = _RECIPIENT.search(text, max(done, detail.start - DETAILS_REACH), detail.start)
        if recipient and recipient[1][0].isupper() and is_nameable(recipient[1]):
            yield Finding.of("name", recipient, 1, is_certain=is_certain)
        for word in WORD.finditer(text, max(done, detail.start - DETAILS_REACH), detail.end + DETAILS_REACH // 2):
            if word.start() >= done and word[0][0].isupper() and not text[word.start() - 1 : word.start()].isalpha():
                name = name_at(text, word.start())
                if is_whole_name(name) or (len(name) > 2 and word[0].casefold() in in_email):
                    yield Finding("name", name, word.start(), is_certain)
                    done = word.start() + len(name)
        done = max(done, detail.end)


def is_whole_name(name: str) -> bool:
    """Says whether these words are a listed given name and more, and no firm's or disease's name."""
    words = name.casefold().split()
    is_firm = CONDITION.search(name) or len(lexicon().ordinary.intersection(words)) > 1
    return _is_full_name(words) or (len(words) > 1 and lexicon().is_given_name(words[0]) and not is_firm)


def is_nameable(text: str) -> bool:
    """Says whether a text that should be a person's name could be one."""
    words = WORD.findall(text.casefold())
    is_unusual = lexicon().ordinary.isdisjoint(words) and not CONDITION.search(text)
    is_words = re.fullmatch(r"(?:[^\W\d_]|[ ,.'’-])+", text) and len(words) <= MOST_WORDS
    return bool(is_words) and (_is_full_name(words) or (is_unusual and (len(words) > 1 or lexicon().is_listed(text))))


def name_at(text: str, start: int, *, any_case: bool = False) -> str:
    """Returns the words from here on that could be one name, or nothing."""
    words, end, place = lexicon(), start, start
    for count in range(MOST_WORDS + 1):
        word = WORD.match(text, place)
        if not word or (following := text[word.end() : word.end() + 1]) in ("@", "_", "(", "/", "["):
            break
        lower, is_initial = word[0].casefold(), len(word[0]) == 1 and count > 0 and (word[0] != "I" or following == ".")
        if (count > 0 and following == ":") or (lower in words.never_names and not is_initial):
            break
        if not word[0][0].islower() or (any_case and _is_name_in_lower_case(text, start, word)):
            end = word.end()
        elif not (lower in PARTICLES or (any_case and is_initial)) or count == 0:
            break
        if not (gap := re.compile(r"\.? " if is_initial else " ").match(text, word.end())):
            break
        place = gap.end()
    return text[start:end]


def _is_name_in_lower_case(text: str, start: int, word: re.Match[str]) -> bool:
    """A listed name is. So is the first of a full name, and a last word that ends its clause and may be a surname."""
    words = lexicon()
    if words.is_listed(word[0]):
        return True
    if word.start() == start:
        return _is_full_name(WORD.findall(text, start, start + 40)[:2])
    could_be = word[0] in words.surnames or (word[0] not in words.ordinary and not word[0].endswith(("ly", "ing")))
    return could_be and text[start].islower() and bool(_END_OF_CLAUSE.match(text, word.end()))
