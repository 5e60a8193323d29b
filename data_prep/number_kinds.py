"""Telling card, social security and phone numbers from order numbers, prices and dates.

A checksum or a numbering plan says what a number could be, and the words before it say what it is: one order number
in ten passes the card checksum.
"""

import re
from collections.abc import Iterator

import phonenumbers
from stdnum import luhn
from stdnum.us import ssn

CUE_REACH = 48  # characters before a number in which a word says what it is
MOST_GAPS = 7  # a longer run of numbers is a list

NUMBER = re.compile(
    r"(?<![A-Za-z\d_+])(?<!\d\.)"  # not inside a word or a decimal
    r"\+?\(?\d(?:(?:[ ./-]|\)[ -]?|[ -]?\()?\d){6,40}"  # seven digits or more, grouped in any way
    r"(?: ?(?:x|ext\.?) ?\d{1,5})?(?![A-Za-z\d_])"
)
DATE_OR_AMOUNT = re.compile(
    r"(?:1[5-9]|20)\d\d([-./])[01]?\d\1[0-3]?\d(?: \d\d?)?"  # a date, perhaps with its hour
    r"|[0-3]?\d([-./])[0-3]?\d\2(?:1[5-9]|20)?\d\d(?: \d\d?)?"
    r"|(?:1\d|20)\d\d ?[-/ (]\(?(?:1\d|20)\d\d"  # years
    r"|\d+\.\d+|\d{1,3}(?:\.\d{1,3}){3}|\d{1,3}(?:[ .]\d{3})*[ .]000"  # a decimal, an IP address, a round amount
)
CURRENCY_BEFORE = re.compile(r"(?:[$€£¥₹]|USD|EUR|GBP) ?$")
UNIT_AFTER = re.compile(r" ?(?:[$€£¥₹](?! ?\d)|%|USD|EUR|GBP|dollars|euros)")
REFERENCE_CUE = re.compile(
    r"(?:\b(?:order|purchase|invoice|bill|tracking|ticket|case|ref|reference|booking|confirmation|transaction|shipment"
    r"|parcel|account|policy|serial|sku|item|part|isbn|version)|订单号?)"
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
NORTH_AMERICAN_SHAPE = re.compile(r"(?:\(\d{3}\) ?|\d{3}-)\d{3}-\d{4}")


def private_numbers(text: str, region: str) -> Iterator[tuple[str, int, int]]:
    """The kind, start and end of each."""
    for match in NUMBER.finditer(text):
        start, end = match.start() + (match[0][0] == "(" and ")" not in match[0]), match.end()
        before, after = text[max(0, start - CUE_REACH) : start], text[end : end + 16]
        if CURRENCY_BEFORE.search(before) or UNIT_AFTER.match(after) or DATE_OR_AMOUNT.fullmatch(text, start, end):
            continue
        if kind := _kind(text[start:end], before, after, region):
            yield kind, start, end
            continue
        # Perhaps two numbers side by side, such as a card and its expiry date. Only a card's cue counts for a part.
        cuts = [start + gap.start() for gap in re.finditer("[ /]", text[start:end])]
        if len(cuts) > MOST_GAPS:
            continue
        for first, last in [*((start, cut) for cut in reversed(cuts)), *((cut + 1, end) for cut in cuts)]:
            if first == start and _is_card(text[first:last], before):
                yield "card", first, last
            elif not REFERENCE_CUE.search(before) and (kind := _kind(text[first:last], "", "", region)):
                yield kind, first, last


def _kind(number: str, before: str, after: str, region: str) -> str | None:
    if _is_card(number, before):
        return "card"
    if re.fullmatch(r"\d{3}-\d\d-\d{4}", number) and ssn.is_valid(number) and not REFERENCE_CUE.search(before):
        return "national_id"
    return "phone" if _is_phone(number, before, after, region) else None


def _is_card(number: str, before: str) -> bool:
    digits = re.sub(r"[ .-]", "", number)
    if not (CARD_GROUPS.fullmatch(number) and 12 <= len(digits) <= 19 and luhn.is_valid(digits)):
        return False
    issued, called_a_card = bool(CARD_SHAPE.fullmatch(digits)), bool(CARD_CUE.search(before))
    if REFERENCE_CUE.search(before):  # as in "the card for this order is …", so strong signs outweigh it
        return issued and (called_a_card or digits != number)
    return issued or called_a_card


def _is_phone(number: str, before: str, after: str, region: str) -> bool:
    if not 7 <= len(re.sub(r"\D|(?:x|ext)\D*\d+$", "", number)) <= 15 or len(re.findall(r"\b\d\b", number)) > 2:
        return False
    cued = bool(PHONE_CUE.search(before))
    if REFERENCE_CUE.search(before):  # as in "the phone for my booking is …"
        return cued and not number.isdecimal() and _is_dialable(number, region)
    if PHONE_LABEL_BEFORE.search(before) or PHONE_LABEL_AFTER.match(after):
        return True
    if number.isdecimal():
        return cued and _is_dialable(number, region)
    inside_a_name = before.endswith(("/", "#", "=")) or re.search(r"[A-Za-z]-$", before)
    return cued or (not inside_a_name and _is_dialable(number, region))


def _is_dialable(number: str, region: str) -> bool:
    leniency = phonenumbers.Leniency.POSSIBLE if number[0] == "+" else phonenumbers.Leniency.STRICT_GROUPING
    matches = phonenumbers.PhoneNumberMatcher(number, region, leniency=leniency)
    return bool(NORTH_AMERICAN_SHAPE.fullmatch(number)) or any(match.raw_string == number for match in matches)
