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
_FIELD = r"[\"']?[ \t]*(?:[:=]\s{0,2}|\|[ \t]*)[\"']?"
# After these, any capitalised word is a name.
_SURE = (
    rf"(?:my|{_RELATIVE}'s|{_PERSON}'s) (?:(?:full|first|last|maiden|legal) )?(?:sur)?name(?: is|'s|:)\s{{1,2}}"
    rf"|(?:(?:full|first|last|given|family|middle|maiden|{_PERSON})[ _-]?|sur)name{_FIELD}"
)
# After these, only a listed name is, or words after a title.
_LIKELY = (
    rf"(?:(?<![^\n\"'{{,.?&|;:-])|(?<=[,.|;-] )|(?<=  ))"
    rf"(?:name|{_PERSON}|agent|from|to|cc|attn|signed|sig(?:nature)?){_FIELD}"
    rf"|(?:i am|i'm|this is|calls? me|under the name(?: of)?|my {_RELATIVE},?|patient|c/o|attn) "
    r"|(?P<greeting>(?:dear|hi|hello|hey|good (?:morning|afternoon|evening)),? )"
    r"|(?P<signature>(?:regards|sincerely|(?<![a-z] )best(?: wishes)?|cheers|thanks(?: again)?|thank you"
    r"|yours(?: truly| faithfully)?)(?:[,.!]? {0,2}\n\s{0,3}|, ))"
)
CUE = re.compile(rf"(?<![a-z])(?:(?P<sure>{_SURE})|{_LIKELY})")
_INTRODUCTION = re.compile(r"(?i)\b(?:my (?:\w+ )?name(?: is|['’]s|:)|i am|i['’]m|this is|calls? me)\s+\Z")
# The cues' own words, which are much faster to look for.
_ANCHOR = re.compile(
    r"(?:name|i am |i'm |this is |calls? me |my |patient|c/o|attn|dear|hi|hello|hey|good |regards|sincerely|best|cheers"
    r"|thank|yours)(?<![a-z]hi)(?<![a-z]hey)|[:=|]"
)


def find_names(text: str, lowered: str) -> Iterator[Finding]:
    """Finds those in an introduction, a greeting, a signature or a form's field."""
    done, is_lower = 0, text.islower()
    for anchor in _ANCHOR.finditer(lowered):
        if anchor.start() < done:
            continue
        cues = CUE.finditer(lowered, max(done, anchor.start() - 24), anchor.end() + 40)
        if cue := next((cue for cue in cues if cue.end() > anchor.start() >= cue.start()), None):
            done = cue.end()
            if name := _name_after(cue, text, any_case=is_lower or bool(cue["sure"])):
                yield name


def _name_after(cue: re.Match[str], text: str, any_case: bool) -> Finding | None:
    title = _TITLED.match(text, cue.end())
    start = title.end() if title else cue.end()
    is_heading = text[cue.start() : cue.end()].endswith("Name Is ")
    if is_heading or not (name := name_at(text, start, any_case=any_case)):
        return None
    end, is_listed = start + len(name), lexicon().is_given_name(name.split()[0])
    if (
        is_in_letter := cue["greeting"] or cue["signature"]
    ):  # its place says that it is a name, unless a sentence goes on
        stands_alone = not re.match(r" ?[^\W\d_]|['’]s", text[end : end + 2])
        is_name = (stands_alone and (is_listed or _is_addressee(name, cue))) or bool(cue["greeting"] and is_listed)
    else:
        is_subject = not text.startswith(("'s", "’s"), end) and not is_eponym(text, start, end)
        is_name = bool(cue["sure"]) or (is_listed and is_subject)
    is_own = is_introduction(text, cue.end())
    is_certain = bool((cue["sure"] or is_in_letter) and not is_own and (is_listed or title))
    return Finding("name", name, start, is_certain) if is_name or title else None


def is_introduction(text: str, start: int) -> bool:
    """Says whether the speaker gives their own name here, as an assistant does too."""
    return bool(_INTRODUCTION.search(before(text, start, 24)))


def find_names_beside(text: str, details: Sequence[Finding]) -> Iterator[Finding]:
    """Finds a full name next to an email, a phone number, an address or a date of birth."""
    done = 0
    for detail in sorted(details, key=lambda finding: finding.start):
        in_email = re.split(r"[\W\d_]", detail.text.casefold().partition("@")[0]) if detail.kind == "email" else []
        is_certain = detail.is_certain and not RESERVED_DOMAIN.search(detail.text)
        for word in WORD.finditer(text, max(done, detail.start - DETAILS_REACH), detail.end + DETAILS_REACH // 2):
            if word.start() >= done and word[0][0].isupper() and not text[word.start() - 1 : word.start()].isalpha():
                name = name_at(text, word.start())
                is_firm = CONDITION.search(name) or len(lexicon().ordinary.intersection(name.casefold().split())) > 1
                is_full = " " in name and lexicon().is_given_name(word[0]) and not is_firm
                if is_full or (len(name) > 1 and word[0].casefold() in in_email):
                    yield Finding("name", name, word.start(), is_certain)
                    done = word.start() + len(name)
        done = max(done, detail.end)


def name_at(text: str, start: int, *, any_case: bool = False) -> str:
    """Returns the words from here on that could be one name, or nothing."""
    words, end, place = lexicon(), start, start
    for count in range(MOST_WORDS + 1):
        word = WORD.match(text, place)
        if not word or (following := text[word.end() : word.end() + 1]) in ("@", "_", "(", "/"):
            break
        lower, is_initial = word[0].casefold(), len(word[0]) == 1 and count > 0
        is_label = count > 0 and following == ":"
        if is_label or (lower in words.never_names and not is_initial) or (word[0] == "I" and following != "."):
            break
        if not word[0][0].islower() or (any_case and words.is_listed(lower)):
            end = word.end()
        elif not (lower in PARTICLES or (any_case and is_initial)) or count == 0:
            break
        if not (gap := re.compile(r"\.? " if is_initial else " ").match(text, word.end())):
            break
        place = gap.end()
    return text[start:end]


def _is_addressee(name: str, cue: re.Match[str]) -> bool:
    """An unlisted word is a name after Dear or Regards. After Hi or Thanks, it must be a listed name at least."""
    words, first = lexicon(), name.split()[0].casefold()
    is_formal = cue[0].startswith(("dear", "regards", "sincerely", "yours"))
    return (
        first in words.men or first in words.women or (is_formal and not words.ordinary & set(name.casefold().split()))
    )
