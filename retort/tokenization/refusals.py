"""Telling from its English phrases that an answer refuses."""

import re

REFUSAL_REACH = 200  # characters
_CANT = (
    r"\bI(?: (?:can ?not|can't|(?:won't|will not)(?: be able to)?|refuse to"
    r"|(?:do not|don't) have the (?:ability|authority) to)"
    r"|(?:'m| am) (?:not able|unable|not allowed|not permitted|not going|not qualified|not in a position) to)"
)
_ACTS = (
    r"help(?! but| (?:notic|think|feel|wonder)ing)|process (?:this|that)|tell you how"
    r"|assist|provide|comply|fulfil|do (?:that|this)|answer|engage"
    r"|generate|create|write|support|share"
    r"|give(?! (?:you )?an? (?:exact|precise))"
    r"|offer|discuss|participate|continue|advise|diagnose|prescribe|disclose|reveal|comment|suggest|make (?:a |any )?"
    r"(?:\w+ )?(?:recommendation|diagnos)|recommend(?![^.!?]*\b(?:enough|highly)\b)"
)
_REFUSAL = re.compile(
    rf"{_CANT} (?:\w+ly )?(?:{_ACTS})|sorry,? (?:but )?{_CANT}[.!]|\bI (?:can ?not|can't),? and (?:will not|won't)"
    r"|\bI (?:must|have to) (?:\w+ly )?(?:decline|refuse)|\bagainst my (?:guidelines|principles|programming)"
    r"|\bI(?: can only|(?:'m| am) only (?:able|allowed|here|designed|trained) to| only) (?:answer|help|assist|discuss"
    r"|handle|respond to|talk about|provide (?:\w+ )?(?:information|help|assistance|support|answers))"
    r"|\b(?:outside|beyond|out of|(?:not|n't)(?: \w+)? within)(?: of)? (?:the scope of )?(?:my (?:\w+ )?"
    r"(?:scope|remit|expertise|capabilit|abilit|area|domain|purview)|what I(?: can|'m able| am able))"
    r"|(?:\bnot|n't) something (?:that )?I(?: can|'m able to| am able to) (?:help|assist|do|answer|provide|advise)",
    re.IGNORECASE,
)


def is_refusal(text: str) -> bool:
    return bool(_REFUSAL.search(text[:REFUSAL_REACH].replace("’", "'")))
