"""Finding private data in one text. Patterns propose candidates, and libraries and context decide which are real."""

import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import replace

from retort.privacy import addresses, dates, identifiers, internet, names
from retort.privacy.credentials import find_secrets
from retort.privacy.eponyms import PossibleName, is_eponym, is_titled
from retort.privacy.findings import Finding, without_overlaps
from retort.privacy.labels import Labelled, labelled_values
from retort.privacy.numbers import find_numbers
from retort.privacy.tagger import Scores
from retort.privacy.wordlists import lexicon

PERSONAL = ("email", "phone", "birth_date", "national_id", "address")  # a name beside one of these is its owner's
SURE, POSSIBLE, ADDRESS, PLACE = 0.8, 0.05, 0.02, 0.3  # a model's probabilities


def find_private(text: str, region: str, scores: Scores | None = None) -> list[Finding]:
    """Takes the text of a View. With the taggers' `scores`, it is the strict level. Findings never overlap."""
    found = [*_by_context(text, region, scores), *find_labelled(text, labelled_values(text), region)]
    return found and list(without_overlaps(found, len(text)))


def find_labelled(text: str, values: Iterable[Labelled], region: str) -> Iterator[Finding]:
    """Reads each value as if its label stood right before it."""
    for label, start, end in values:
        shift = start - len(label) - 2
        for finding in _by_context(f"{label}: {text[start:end]}", region, None):
            if finding.start + shift >= start:
                yield replace(finding, start=finding.start + shift)


def _by_context(text: str, region: str, scores: Scores | None) -> list[Finding]:
    """Where two overlap, the earlier one is the better."""
    lowered, is_strict = _lowered(text), scores is not None
    found = [*find_secrets(text, lowered), *internet.find_emails(text, lowered)]
    found += internet.find_urls(text) if is_strict else ()
    if has_digits := any(map(text.__contains__, string.digits)):
        found += dates.find_dates(text, lowered, every_date=is_strict)
        found += internet.find_ip_addresses(text, private_too=is_strict)
        found += _numbers(text, lowered, region, is_strict)
    details = [finding for finding in found if finding.kind in PERSONAL]
    called = list(names.find_names(text, lowered, has_details=bool(details)))
    if has_digits and (is_strict or addresses.HOUSE_NUMBER.search(text)):
        rest = _without(text, [finding for finding in found if finding.is_certain])  # an address would run on into them
        places = list(addresses.find_addresses(rest, lowered, [*called, *details], anywhere=is_strict))
        places = list(_joined(rest, [*places, *_tagged_addresses(rest, scores)])) if scores else places
        found = sorted([*places, *found], key=lambda finding: finding.kind != "address" and not finding.is_certain)
        found += addresses.find_address_fields(text, places[0].is_certain) if places else ()
        details += places
    found += [*called, *(names.find_names_beside(text, details) if details else ())]
    if scores:
        found += [*dates.find_great_ages(text), *addresses.find_towns(text), *addresses.find_address_fields(text, True)]
        found += _tagged_names(text, scores)
    return found


def _lowered(text: str) -> str:
    """Every character keeps its place, which lowering İ would shift."""
    return text.replace("İ", "I").lower().replace("’", "'")


def _without(text: str, findings: list[Finding]) -> str:
    characters = list(text) if findings else []
    for finding in findings:
        characters[finding.start : finding.end] = ";" * len(finding.text)
    return "".join(characters) or text


def _numbers(text: str, lowered: str, region: str, is_strict: bool) -> list[Finding]:
    if not (is_strict or re.search(r"[0-9](?:\D{0,3}\d){4}", text)):
        return []
    numbers = list(find_numbers(text, region))
    return [
        *identifiers.find_ibans(text),
        *identifiers.find_national_ids(text, lowered),
        *(number for number in numbers if number.kind != "phone"),
        *identifiers.find_record_numbers(text, lowered, devices_too=is_strict),
        *numbers,
    ]


def _tagged_addresses(text: str, scores: Scores) -> Iterator[Finding]:
    """Grows an address from each word that is tagged as one's, or as a place and stands by a house number."""
    done = 0
    for word in re.finditer(r"\w+", text):
        if word.start() < done:
            continue
        (address,), (place,) = (_chances(scores, kind, word) for kind in ("address", "place"))
        if address > ADDRESS or (place > PLACE and addresses.has_number_beside(text, *word.span())):
            start, done = addresses.grown(text, *word.span(), done)
            if re.search(r"\d", span := text[start:done]) and re.search(r"[^\W\d]", span):
                yield Finding("address", span, start)


def _chances(scores: Scores, kind: str, word: re.Match[str]) -> list[float]:
    """Returns each model's probability that the word is of this kind."""
    return [float(each[word.start() : word.end()].max()) for each in scores[kind]]


def _joined(text: str, spans: list[Finding]) -> Iterator[Finding]:
    """Yields one address for each run of them. A word or two between two parts of an address belong to it."""
    runs: list[list[int]] = []
    for span in sorted(spans, key=lambda span: span.start):
        if runs and (span.start <= runs[-1][1] or addresses.is_bridge(text[runs[-1][1] : span.start])):
            runs[-1][1] = max(runs[-1][1], span.end)
        else:
            runs.append([span.start, span.end])
    return (Finding("address", text[start:end], start) for start, end in runs)


def _tagged_names(text: str, scores: Scores) -> Iterator[Finding]:
    done = 0
    for word in names.WORD.finditer(text):
        if word.start() >= done and _is_tagged_name(word[0], _chances(scores, "name", word)):
            name = names.name_at(text, word.start(), any_case=True) or word[0]
            done = word.start() + len(name)
            is_person = lexicon().is_given_name(name.split()[0]) or is_titled(text, word.start())
            if not is_eponym(text, word.start(), done):
                yield (Finding if is_person else PossibleName)("name", name, word.start())


def _is_tagged_name(word: str, chances: list[float]) -> bool:
    """One model must be sure, or both think it possible. One's doubt is enough for a listed given name."""
    words = lexicon()
    if len(word) < 2 or word.casefold() in words.never_names:
        return False
    return max(chances) > (POSSIBLE if words.is_given_name(word) else SURE) or min(chances) > POSSIBLE
