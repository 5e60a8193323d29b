"""Telling card, social security and phone numbers from order numbers, prices and dates.

A checksum or a numbering plan says what a number could be, and the words before it say what it is: one order number
in ten passes the card checksum.
"""

import re
from collections.abc import Iterator

import phonenumbers
from stdnum import luhn
from stdnum.us import ssn

from retort.privacy.findings import Finding, before

MOST_GAPS = 7  # a longer run of numbers is a list

NUMBER = re.compile(
    r"(?<![A-Za-z\d_+])(?<!\d[.:])"  # not inside a word, a decimal or a time
    r"\+?\(?\d(?:(?:[ ./-]|\)[ -]?|[ -]?\()?\d){6,40}"  # seven digits or more, grouped in any way
    r"(?: ?(?:x|ext\.?) ?\d{1,5})?(?![A-Za-z\d_])"
)
# The groups of a number that was spread over tabs, lines or a table's cells.
SPREAD = re.compile(r"(?<![\w+.])\+?\(?\d{1,6}\)?(?:(?:\s{0,4}[|-]\s{0,4}|\s{1,8})\(?\d{2,7}\)?){2,4}(?![\w.]\d|\w)")
_WIDE_GAP = re.compile(r"\s{0,4}[|-]\s{0,4}|\s{1,8}")
DATE_OR_AMOUNT = re.compile(
    r"(?:1[5-9]|20)\d\d([-./])[01]?\d\1[0-3]?\d(?: \d\d?)?"  # a date, perhaps with its hour
    r"|[0-3]?\d([-./])[0-3]?\d\2(?:1[5-9]|20)?\d\d(?: \d\d?)?"
    r"|(?:1\d|20)\d\d ?[-/ (]\(?(?:1\d|20)\d\d"  # years
    r"|(?:\+\d{3})?\d+\.\d+|\d{1,3}(?:\.\d{1,3}){3}|\d{1,3}(?:[ .]\d{3})*[ .]000"  # decimals, IP addresses, amounts
)
NOT_A_PHONE = re.compile(
    r"(?:[01]\d|2[0-4])[03]0 ?- ?(?:[01]\d|2[0-4])[03]0|\d\d?\.[0-5]\d-\d\d?\.[0-5]\d"  # opening hours
    r"|\d+00-\d+00|\d{5}-\d{4}|\d+(?:\.\d+)*\.\d(?:\.\d+)+|\d+ \d+(?:\.\d+)+"  # a range, a ZIP code, a version
    r"|0?123456789?0?|9876543210?|(\d)\1+|\d{1,3}0{5,}|299792458|1000000007|998244353"  # constants
)
CURRENCY_BEFORE = re.compile(r"(?:[$€£¥₹]|USD|EUR|GBP) ?$")
UNIT_AFTER = re.compile(r" ?(?:[$€£¥₹](?! ?\d)|%|USD|EUR|GBP|dollars|euros)")
REFERENCE_CUE = re.compile(
    r"(?:\b(?:order|purchase|invoice|bill|tracking|ticket|case|ref|reference|booking|confirmation|transaction|shipment"
    r"|parcel|policy|serial|sku|item|part|isbn|version)|订单号?)"
    r"(?:[\W_]{1,3}(?:number|no\.?|nr\.?|id|code|is|was))*[\s:#=\"'(*：]{0,4}$",  # noqa: RUF001
    re.IGNORECASE,
)

# Visa, Mastercard, American Express, and Discover, UnionPay and JCB.
CARD_SHAPE = re.compile(r"4\d{15}|(?:5[1-5]|2[2-7])\d{14}|3[47]\d{13}|(?:6011|6[245]\d\d|35\d\d)\d{12}")
CARD_GROUPS = re.compile(r"\d{4,}(?:[ .-]\d{3,})*")
CARD_CUE = re.compile(r"\b(?:cards?|cc|visa|mastercard|amex|maestro|debit|credit)\b|card_|_card|卡", re.IGNORECASE)

_PHONE = (
    r"phone|\b(?:tel|mobile|cell|fax|whatsapp|hotline|(?:my|his|her|our|their|contact|callback) number)\b|电话|手机"
)
_PHONING = r"\b(?:call(?:s|ed|ing)?|ring|dial|text|sms|reach|contact|voicemail|answering|messages?|desk|office)\b"
PHONE_CUE = re.compile(f"{_PHONE}|{_PHONING}", re.IGNORECASE)
# Such as "phone: " or "call me on ". Nothing less makes a phone number of digits that no numbering plan knows.
PHONE_LABEL_BEFORE = re.compile(
    rf"(?:(?:{_PHONE})(?:[\W_]?(?:number|no|nr|is|号码?|是))*\W*|{_PHONING}(?:: ?|(?: \w+){{0,2}} (?:at|on) ))$",
    re.IGNORECASE,
)
PHONE_LABEL_AFTER = re.compile(r"[ -]\(?(?:office|fax|mobile|cell|home|work)\b(?! [a-z])", re.IGNORECASE)
TOLL_FREE = re.compile(r"(?:\+?1)?8(?:00|33|44|55|66|77|88)[2-9]\d{6}")
NORTH_AMERICAN_SHAPE = re.compile(r"(?:\(\d{3}\) ?|\d{3}-)\d{3}-\d{4}")


def find_numbers(text: str, region: str) -> Iterator[Finding]:
    for match in NUMBER.finditer(text):
        start, end = match.start() + (match[0][0] == "(" and ")" not in match[0]), match.end()
        preceding, following = before(text, start), text[end : end + 16]
        if DATE_OR_AMOUNT.fullmatch(text, start, end):
            continue
        is_amount = CURRENCY_BEFORE.search(preceding) or UNIT_AFTER.match(following)
        found = _kind(text[start:end], preceding, following, region)
        # An amount may follow a card or a phone number. It seldom has the very form of one.
        if found and (not is_amount or CARD_SHAPE.fullmatch(_digits(match[0])) or (found[1] and "-" in match[0])):
            yield Finding(found[0], text[start:end], start, found[1])
        elif not found:
            yield from _side_by_side(text, start, end, preceding, region)
    for match in SPREAD.finditer(text):
        number, preceding = _WIDE_GAP.sub(" ", match[0]), before(text, match.start())
        if not NUMBER.fullmatch(match[0]) and not re.search(r"\d{4}\W{1,4}\Z", preceding):  # else it is a table's
            if _is_card(number, preceding) and re.fullmatch(r"(?:\d{4} ){3}\d{4}|\d{4} \d{6} \d{5}", number):
                yield Finding.of("card", match)
            elif (number[0] in "+(" or PHONE_LABEL_BEFORE.search(preceding)) and _is_dialable(number, region):
                yield Finding.of("phone", match)


def _side_by_side(text: str, start: int, end: int, preceding: str, region: str) -> Iterator[Finding]:
    """Finds a number next to another, such as a card and its expiry date. Only a card's cue counts for a part."""
    cuts = [start + gap.start() for gap in re.finditer("[ /]", text[start:end])]
    if len(cuts) > MOST_GAPS:
        return
    for first, last in [*((start, cut) for cut in reversed(cuts)), *((cut + 1, end) for cut in cuts)]:
        if first == start and _is_card(text[first:last], preceding):
            yield Finding("card", text[first:last], first)
        elif not REFERENCE_CUE.search(preceding) and (found := _kind(text[first:last], "", "", region)):
            yield Finding(found[0], text[first:last], first, found[1])


def _kind(number: str, preceding: str, following: str, region: str) -> tuple[str, bool] | None:
    """Returns the kind, and whether it is certain."""
    if _is_card(number, preceding):
        return "card", True
    if re.fullmatch(r"\d{3}-\d\d-\d{4}", number) and ssn.is_valid(number) and not REFERENCE_CUE.search(preceding):
        return "national_id", True
    is_certain = _is_phone(number, preceding, following, region)
    return None if is_certain is None else ("phone", is_certain)


def _is_card(number: str, preceding: str) -> bool:
    digits = _digits(number)
    could_be = CARD_GROUPS.fullmatch(number) and 12 <= len(digits) <= 19 and luhn.is_valid(digits)
    if not could_be or _is_constant(digits):
        return False
    issued, called_a_card = bool(CARD_SHAPE.fullmatch(digits)), bool(CARD_CUE.search(preceding))
    if REFERENCE_CUE.search(preceding):  # as in "the card for this order is …", so strong signs outweigh it
        return issued and (called_a_card or digits != number)
    return issued or called_a_card


def _is_phone(number: str, preceding: str, following: str, region: str) -> bool | None:
    """Returns whether it is certain, or None if it is no phone number."""
    if not 7 <= len(re.sub(r"\D|(?:x|ext)\D*\d+$", "", number)) <= 15 or len(re.findall(r"\b\d\b", number)) > 2:
        return None
    cued, is_bare = bool(PHONE_CUE.search(preceding)), number.isdecimal()
    if REFERENCE_CUE.search(preceding):  # as in "the phone for my booking is …"
        return (cued and not is_bare and _is_dialable(number, region)) or None
    is_labelled = PHONE_LABEL_BEFORE.search(preceding) or PHONE_LABEL_AFTER.match(following)
    if NOT_A_PHONE.fullmatch(number) or (is_bare and _is_constant(number)):
        return False if is_labelled and re.search(_PHONE, preceding[-16:], re.IGNORECASE) else None
    if not is_bare and TOLL_FREE.fullmatch(re.sub(r"[ ().-]", "", number)):  # an organisation's, such as a helpline
        return False
    if is_labelled:
        return True
    if is_bare:
        return False if cued and _is_dialable(number, region) else None
    inside_a_name = preceding.endswith(("/", "#", "=")) or re.search(r"[A-Za-z]-$", preceding)
    if (cued or not inside_a_name) and _is_dialable(number, region):
        return cued or not re.fullmatch(r"[1-9][\d ]+", number)  # it may be three numbers
    return False if cued else None


def _is_constant(digits: str) -> bool:
    """Says whether it is a power of two, or one less, as the limits of integers are."""
    number = int(digits)
    return number & (number - 1) == 0 or number & (number + 1) == 0


def _digits(number: str) -> str:
    return re.sub(r"[ .-]", "", number)


def _is_dialable(number: str, region: str) -> bool:
    leniency = phonenumbers.Leniency.POSSIBLE if number[0] == "+" else phonenumbers.Leniency.STRICT_GROUPING
    matches = phonenumbers.PhoneNumberMatcher(number, region, leniency=leniency)
    return bool(NORTH_AMERICAN_SHAPE.fullmatch(number)) or any(match.raw_string == number for match in matches)
