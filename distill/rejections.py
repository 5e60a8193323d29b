"""Why a prompt ended with no answer: by the user's own choice, or by a fault, which may pass."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import mode

from data_prep.prepared import Rejection
from retort.io.console import counted

REMEDIES = {
    "cut_off": "Raise teacher.max_new_tokens, which covers reasoning too, or",
    "too_long": "Raise data.max_length, or",
    "no_label": "Set teacher.show_labels=true or teacher.choose_label=true, list them all in teacher.labels, or",
    "no_answer": "teacher.request changes what is sent. Or",
}
_WITH_REASON = re.compile(r"(no_answer: HTTP \d+): (.*)", re.DOTALL)


def is_chosen(reason: str) -> bool:
    """Filters, votes, principles and drop_refusals lose prompts by design."""
    return reason in ("no_majority", "refusal", "breach", "other_label") or (
        reason.startswith("filter: ") and not reason.endswith("(unscored)")
    )


def may_pass(reason: str) -> bool:
    """Says whether the same request could get an answer later."""
    is_refused = re.match(r"no_answer: (HTTP 4(?!08|09)|the server's content filter|the prompt is longer)", reason)
    return reason == "empty" or (reason.startswith("no_answer") and not is_refused)


def main_reason(reasons: Sequence[str]) -> str:
    """Of a prompt's samples. It is a fault only if none was sound enough to be turned down by choice."""
    return mode(list(filter(is_chosen, reasons)) or reasons)


def causes(rejected: Sequence[Rejection]) -> dict[str, int]:
    """Counts the reasons without the server's own words, which differ from prompt to prompt."""
    return dict(Counter(_WITH_REASON.sub(r"\1", rejection.reason) for rejection in rejected).most_common())


def servers_reason(rejected: Sequence[Rejection]) -> str:
    said = ((rejection.id, _WITH_REASON.fullmatch(rejection.reason)) for rejection in rejected)
    return next((f"Of {id}, the server said: {found[2]}." for id, found in said if found), "")


def too_many_faults(rejected: Sequence[Rejection], asked: int, what: str, max_lost: float) -> str | None:
    faults = [rejection for rejection in rejected if not is_chosen(rejection.reason)]
    if len(faults) <= max_lost * asked:
        return None
    remedy = REMEDIES.get(next(iter(causes(faults))).partition(":")[0], "If that is as it should be,")
    return (
        f"The teacher gave no usable answer to {len(faults):,} of {asked:,} {what}: {counted(causes(faults))}. "
        f"{servers_reason(faults) or f'The first is {faults[0].id}.'} {remedy} raise teacher.max_lost."
    )
