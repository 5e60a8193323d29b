"""Lists of names, places and ordinary words. The large ones are Faker's, which ship with it."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

# Chinese, Japanese and Thai put no space around a name or an address, so their letters don't prolong a word.
SPACED_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]"
TITLE = r"(?:mr|mrs|ms|mx|miss|dr|prof)"
PARTICLES = {"van", "von", "der", "den", "de", "da", "del", "della", "di", "du", "la", "le", "bin", "al", "dos"}
# Capitalised words that stand where a name could, and that the ordinary words lack.
_NOT_NAMES = """
i im hi hello hey dear thanks sir madam ma'am mr mrs ms miss dr prof team all everyone everybody folks guys there
customer client user support admin assistant bot ai chatgpt gpt claude siri alexa friend friends colleague colleagues
valued hiring sirs world sorry ok okay yes no none null unknown na anonymous not please regards sincerely cheers
monday tuesday wednesday thursday friday saturday sunday january february march july september october november
december mom mum dad mommy daddy grandma grandpa santa god lord diary reader name email phone tel mobile fax address
subject an the and or of in on at to is was it he she we they you my our your his her their this that what when where
who why how son daughter wife husband mother father sister brother pt german
string str optional text varchar field charfield column any
"""


@dataclass(frozen=True)
class Lexicon:
    """All in lower case."""

    men: frozenset[str]
    women: frozenset[str]
    surnames: frozenset[str]
    ordinary: frozenset[str]  # words, some of which are names too
    never_names: frozenset[str]
    regions: frozenset[str]  # countries, and the states of the US

    def is_given_name(self, word: str) -> bool:
        """Says whether this is a given name and no ordinary word."""
        word = word.casefold()
        return (word in self.men or word in self.women) and word not in self.ordinary

    def is_listed(self, word: str) -> bool:
        return self.is_given_name(word) or (word.casefold() in self.surnames and word.casefold() not in self.ordinary)


@cache
def own_names() -> dict[str, list[str]]:
    """Returns the lists men, women and ambiguous."""
    return dict(yaml.load((Path(__file__).parent / "names.yaml").read_text(encoding="utf-8"), yaml.BaseLoader))


@cache
def lexicon() -> Lexicon:
    from faker.providers import person
    from faker.providers.address.en_US import Provider as Places
    from faker.providers.lorem.en_US import Provider as Words

    locales = {
        m.name: importlib.import_module(f"{person.__name__}.{m.name}") for m in pkgutil.iter_modules(person.__path__)
    }

    def listed(attribute: str, *names: str) -> set[str]:
        lists = (getattr(locales[name].Provider, attribute, ()) for name in names or locales)
        return {name.casefold() for names in lists if not isinstance(names, property) for name in names}

    men, women = listed("first_names_male"), listed("first_names_female")
    # A name's usual gender in English, or in our own list, settles it where some other language differs.
    for usual_men, usual_women in (
        (listed("first_names_male", "en_US"), listed("first_names_female", "en_US")),
        (set(map(str.casefold, own_names()["men"])), set(map(str.casefold, own_names()["women"]))),
    ):
        men, women = (men - usual_women) | usual_men, (women - usual_men) | usual_women
    never = frozenset(_NOT_NAMES.split())
    ordinary = [
        *Words.word_list,
        *(w for words in Words.parts_of_speech.values() for w in words),
        *own_names()["ambiguous"],
    ]
    regions = [*Places.countries, *Places.states, *Places.states_abbr, "USA", "US", "UK", "United States", "England"]
    return Lexicon(
        men=frozenset(men),
        women=frozenset(women),
        surnames=frozenset(listed("last_names") | listed("last_names_male") | listed("last_names_female")),
        ordinary=never | set(map(str.casefold, ordinary)),
        never_names=never,
        regions=frozenset(map(str.casefold, regions)),
    )
