"""Telling a person's name from that of a disease, a test or an institution, which models often confuse."""

import re
from collections.abc import Collection, Iterable

from retort.privacy.findings import Finding, before
from retort.privacy.wordlists import TITLE, lexicon

_NOUNS = (
    "disease|syndrome|disorder|palsy|palsie|sign|reflex|tumou?r|cyst|malformation|chorea|dementia|bod(?:y|ie)|cell|virus"
    "|area|test|scale|score|criteria|maneuver|manoeuvre|procedure|fracture|ulcer|esophagus|tendon|phenomenon|variant"
    "|type|complex|triad|stain|node|gland|tube|catheter|method|seizure|fever|herpe|institute|foundation|hospital"
    "|university|center|clinic|school|college|association|society|administration|inc|ltd|llc"
)
# The Greek and Latin parts that medical terms are built from.
_TERMS = (
    r"(?:encephal|neur|cerebr|cerebell|spin[ao]|myo|myel|dys|hypo|hyper|pseudo|cardi[ao]|hemi|poly)\w+"
    r"|\w*(?:pathy|itis|os[ie]s|lysis|plegia|phasia|trophy|emia|oma|cephaly|myelia|tonia|taxia|praxia|gnosia|asthenia"
    r"|kinesia|algia|ectasia|oxia|lepsy|spasm|clonus|plasia|ectomy|otomy|plasty|scopy)"
)
CONDITION = re.compile(rf"(?i)\b(?:{_NOUNS}|{_TERMS})s?\b")
_NAMES_A_CONDITION = re.compile(rf"(?i)(?:[- ](?-i:[A-Z])\w+){{0,2}}(?:['’]s?)? (?:[a-z]+ )??(?:{_NOUNS}|{_TERMS})s?\b")
# These are commonly said with no word after them.
_FAMOUS = re.compile(
    r"(?:Parkinson|Alzheimer|Huntington|Crohn|Hodgkin|Asperger|Tourette|Hashimoto|Addison|Cushing)['’]s|Apgar"
)
_IN_FULL = re.compile(r"(?i)\b(?:disease|syndrome|institute|hospital|school|university)\b")  # may take a full name
_PERSON_BEFORE = re.compile(rf"(?i)\b(?:{TITLE}\.?|patient) \Z")


class PossibleName(Finding):
    """Only a model says that this is a name, so the rest of its row may show otherwise."""


def terms_among(names: Collection[str], texts: Iterable[str]) -> set[str]:
    """Returns those of the names that the texts also write in lower case, or in an eponym."""
    wanted, words = {word for name in names for word in name.lower().split()}, set()
    for text in texts if wanted else ():
        has_capitals = not text.islower()
        for word in re.finditer(r"(?<![^\s(])[\w-]+(?![\w@]|\.\w)", text):
            if word[0].lower() in wanted and ((has_capitals and word[0].islower()) or is_eponym(text, *word.span())):
                words.add(word[0].lower())
    return {name for name in names if words.issuperset(name.lower().split())}


def is_eponym(text: str, start: int, end: int) -> bool:
    """Says whether these words are a medical term, or name one, as in Parkinson's disease."""
    words, name = lexicon(), text[start:end].split()
    if is_titled(text, start):
        return False
    is_full_name = len(name) > 1 and words.is_given_name(name[0])
    has_term = not all(map(words.is_listed, CONDITION.findall(text, start, end)))
    if _FAMOUS.match(text, start) or (has_term and not is_full_name) or _IN_FULL.search(text, start, end):
        return True
    if not (following := _NAMES_A_CONDITION.match(text, start + len(name[0]) if has_term else end, end + 80)):
        return False
    # "Ann has dementia" and "Ann Lee's test" are about Ann.
    between = following[0].split()[:-1]
    is_sentence = any(word in words.ordinary or word in ("has", "had") or word.endswith("ed") for word in between)
    return not is_sentence and (not is_full_name or bool(_IN_FULL.search(following[0])))


def is_titled(text: str, start: int) -> bool:
    return bool(_PERSON_BEFORE.search(before(text, start, 10)))
