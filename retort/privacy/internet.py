"""Finding email addresses, IP addresses and URLs, and telling them from code and versions."""

import ipaddress
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from retort.privacy.findings import Finding, before
from retort.privacy.wordlists import SPACED_LETTER as _LETTER

_LOCAL = re.compile(rf"(?:{_LETTER}|[.%+'-]){{1,64}}\Z")
_DOMAIN = re.compile(rf"(?:{_LETTER}(?:{_LETTER}|-){{0,62}}\.){{1,8}}(?:(?![\d_]){_LETTER}){{2,24}}(?!{_LETTER})")
_SPELLED_OUT = re.compile(
    r"(?i)(?<![\w.+-])[\w.+-]{2,64} ?(?:[\[(]at[\])]|[ \n]@|@(?=\s))\s?"
    r"(?:[\w-]{2,63}(?:\.| ?[\[(]dot[\])] ?| dot )){1,3}(?:com|org|net|edu|gov)\b(?![(\[])"
)
_MAIL_CUE = re.compile(r"(?i)mail|contact|write to|reach|from:|to:|\b(?:outlook|yahoo|icloud|corp|local|internal)\b")
_LOGIN = re.compile(r"(?:\b(?:ssh|scp|sftp|rsync|mosh|ssh-copy-id)(?: +(?:-\w+|\S*[./~\d]\S*))* +|://(?:[^\s/@]*:)?)\Z")
IP_ADDRESS = re.compile(
    r"(?<![\w.:-])(?:\d{1,3}(?:\.\d{1,3}){3}(?![\w-]|\.\d|/\d)|[23][\da-fA-F]{3}(?::[\da-fA-F]{0,4}){2,7}(?![\w:/]))"
)
_IP_CUE = re.compile(r"(?i)\bip(?:v[46])?(?:\b|_)|_ip\b|address|addr\b|logged in|login|client")
_VERSION_CUE = re.compile(r"(?i)(?:version|release|build|section|update|firmware|oid|rfc|==|>=|\bv)\W{0,3}(?:\w+ )?\Z")
RESERVED_DOMAIN = re.compile(r"(?i)[@.](?:example(?:\.com|\.org|\.net)?|test|invalid)$")  # RFC 2606's
FILE_ENDINGS = ("py", "sh", "md", "rs", "so", "zip")  # that are also top-level domains
PUBLIC_SERVERS = {"8.8.8.8", "8.8.4.4", "1.1.1.1", "1.0.0.1", "9.9.9.9", "208.67.222.222", "208.67.220.220", "1.2.3.4"}
URL = re.compile(r"(?i)\b(?:https?://|www\.)[^\s<>\"')\]]*[^\s<>\"')\].,;:!?]")
_PUBLIC_SITE = re.compile(r"(?i)(?:https?://)?[\w.-]*(?:\.gov|\.int|example\.(?:com|org|net))(?:[/:]|$)")


@cache
def public_suffixes() -> Any:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList(accept_unknown=False, only_icann=True)


def find_emails(text: str, lowered: str) -> Iterator[Finding]:
    for at in re.finditer("@", text) if "@" in text else ():
        local, domain = _LOCAL.search(before(text, at.start(), 65)), _DOMAIN.match(text, at.end())
        if local and domain and (name := local[0].lstrip("'.")):
            start = at.start() - len(name)
            is_certain = _is_email(name, domain[0], before(text, start, 80), text[domain.end() : domain.end() + 2])
            if is_certain is not None:
                yield Finding("email", text[start : domain.end()], start, is_certain)
    if "@" in text or "[at]" in lowered or "(at)" in lowered:
        for match in _SPELLED_OUT.finditer(text):
            if match[0].count(" ") != 1 or "@" not in match[0] or _MAIL_CUE.search(before(text, match.start())):
                yield Finding.of("email", match, is_certain="@" not in match[0])


def _is_email(name: str, domain: str, preceding: str, following: str) -> bool | None:
    """Returns whether it is certain, or None for a matrix product, a login on a host, a remote or an image's name."""
    if name == "git" or re.match(r"\dx\.", domain) or re.match(r"[(\[]\S|:[/~]", following) or _LOGIN.search(preceding):
        return None
    ending = domain.rpartition(".")[2]
    if _MAIL_CUE.search(f"{preceding[-32:]} {domain}") or ending.lower() in ("com", "org", "net", "edu", "gov"):
        return True
    is_code = (len(name) == 1 and domain[1] == ".") or "self." in (name[:5], domain[:5]) or "_" in domain
    if is_code or ending not in (ending.lower(), ending.upper()) or not public_suffixes().publicsuffix(domain):
        return None
    return ending not in FILE_ENDINGS and (len(ending) == 2 or len(name) > 2)


def find_ip_addresses(text: str, *, private_too: bool) -> Iterator[Finding]:
    for match in IP_ADDRESS.finditer(text) if re.search(r"[0-9](?:\.\d+\.\d|:\w*:)", text) else ():
        try:
            address = ipaddress.ip_address(match[0])
        except ValueError:
            continue
        preceding = before(text, match.start())
        is_cued = bool(_IP_CUE.search(preceding))
        is_local = private_too and match[0].startswith(("10.", "172.", "192.168."))
        # Most versions and section numbers have only small parts.
        is_version = _VERSION_CUE.search(preceding) or (not is_cued and sum(part > 20 for part in address.packed) < 2)
        is_shared = match[0] in PUBLIC_SERVERS or match[0].endswith((".0", "::")) or address.is_multicast
        if (address.is_global or is_local) and not is_version and not is_shared:
            yield Finding.of("ip_address", match, is_certain=is_cued)


def find_urls(text: str) -> Iterator[Finding]:
    """A government's pages identify no one."""
    return (Finding.of("url", match) for match in URL.finditer(text) if not _PUBLIC_SITE.match(match[0]))
