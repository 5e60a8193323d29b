"""Private values, and the ways that real files write them."""

import json
import re
import unicodedata
from urllib.parse import quote, quote_plus, unquote_plus

# Each with words that may lead up to it, and the part of it that must never be seen again.
VALUES = {
    "card": ("Pay with card", "4111 1111 1111 1111", "4111111111111111"),
    "national_id": ("SSN", "536-90-4399", "536904399"),
    "iban": ("IBAN", "DE89 3704 0044 0532 0130 00", "370400440532013000"),
    "secret": ("Password", "Xk29dk2Lq0z", "xk29dk2lq0z"),
    "email": ("Email", "jo.roe@acme-mail.com", "joroe"),
    "phone": ("Phone", "415-867-5309", "8675309"),
    "name": ("Full name", "Margarethe Okafor", "okafor"),
    "address": ("Home address", "742 Evergreen Terrace", "evergreen"),
    "birth_date": ("Date of birth", "1962-03-24", "19620324"),
    "record_number": ("Member number", "48213377", "48213377"),
    "ip_address": ("IP", "81.2.69.142", "81269142"),
}


def shifted(text, characters, offset):
    return re.sub(characters, lambda match: chr(ord(match[0]) + offset), text)


WRAPPINGS = {
    "plain": lambda label, value: f"{label}: {value} thanks",
    "next line": lambda label, value: f"{label}:\n{value}\nthanks",
    "tab": lambda label, value: f"{label}:\t{value}\tUSD 50",
    "markdown": lambda label, value: f"- **{label}:** `{value}`",
    "table": lambda label, value: f"| {label} | {value} |",
    "json": lambda label, value: json.dumps({"body": f"Note\n{label}:\n{value}\nthanks"}),
    "json key": lambda label, value: json.dumps({label.lower().replace(" ", "_"): value}),
    "json in json": lambda label, value: json.dumps({"result": json.dumps({"body": f"Note\n{label}:\n{value}\n"})}),
    "json escapes": lambda label, value: json.dumps({"body": f"{label}:\xa0{shifted(value, '[0-9]', 0xFEE0)}"}),
    "url": lambda label, value: f"https://example.com/u?q={quote(f'{label}: {value}')}&page=2",
    "form": lambda label, value: f"https://example.com/u?q={quote_plus(f'{label}: {value}')}&page=2",
    "full width": lambda label, value: f"{label}: {shifted(value, '[!-~]', 0xFEE0)}",
    "arabic digits": lambda label, value: f"{label}: {shifted(value, '[0-9]', 0x630)}",
}


def leaks(text):
    """Returns the kinds whose value the text holds, however it is written. It shares no code with the scrub."""
    text = re.sub(r"\\+u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text)
    text = unicodedata.normalize("NFKC", unquote_plus(text))
    bare = "".join(str(unicodedata.decimal(c, c)) for c in text if c.isalnum()).lower()
    return [kind for kind, (_, _, core) in VALUES.items() if core in bare]
