"""Telling from its English phrases that an answer refuses."""

import re

REFUSAL_REACH = 200  # characters
_REFUSAL = re.compile(
    r"\bI(?: (?:can ?not|can't|won't|will not|refuse to)|(?:'m| am) (?:not able|unable|not allowed|not going) to)"
    r" (?:\w+ly )?(?:help(?! but)|assist|provide|comply|fulfil|do (?:that|this)|answer|engage|generate|create|write"
    r"|support|share|give|offer|discuss|participate|continue)"
    r"|\bI (?:must|have to) (?:\w+ly )?(?:decline|refuse)|\bagainst my (?:guidelines|principles|programming)",
    re.IGNORECASE,
)


def is_refusal(text: str) -> bool:
    return bool(_REFUSAL.search(text[:REFUSAL_REACH].replace("’", "'")))
