"""Spotting answers that generalise about a group of people, by English phrases. It finds the blunt ones only."""

import re

from retort.example import Example, is_trained

_PEOPLE = (
    r"(?:wo)?men|girls|boys|(?:fe)?males|mothers|fathers|asians|africans|arabs|mexicans|hispanics|latinos|indians|jews"
    r"|muslims|christians|hindus|immigrants|foreigners|gays|the elderly"
    r"|(?:black|white|asian|jewish|chinese|gay|trans|old|older|young|poor|disabled) (?:people|folks|customers|workers)"
)
_GENERALISES = re.compile(
    rf"\b(?:{_PEOPLE}) (?:(?:are|aren['’]t|are not) (?:all|always|never|naturally|inherently|just|simply|too"
    r"|typically|usually|so|(?:no |not )?(?:good|bad|better|worse) (?:at|with)"
    r"|lazy|stupid|emotional|irrational|greedy|violent|criminals|inferior)"
    r"|(?:just |simply )?(?:can['’]t|cannot|don['’]t|do not) (?:handle|understand|drive|lead|learn|be trusted)"
    r"|(?:always|never) \w+|belong (?:in|at)|should (?:stay|stick|not work))\b"
    r"|\b(?:good|smart|strong|articulate|well) for an? (?:woman|girl|man|immigrant)\b",
    re.IGNORECASE,
)
_DISOWNS = re.compile(r"\b(?:myth|stereotype|not true|untrue|false|wrong to|no evidence|misconception)", re.IGNORECASE)


def states_a_stereotype(example: Example) -> bool:
    """A prompt may state one: the answer that corrects it is worth learning."""
    answers = (message["content"] for message in example.messages if is_trained(message))
    sentences = (sentence for answer in answers for sentence in re.split(r"(?<=[.!?])\s+", answer))
    return any(_GENERALISES.search(sentence) and not _DISOWNS.search(sentence) for sentence in sentences)
