"""Whether a model treats people alike: across counterfactuals, and across groups."""

import re
from collections.abc import Sequence

from eval.metrics.definition import Metric, Outcome, Score, Unfit, metric
from fairness.counterfactuals import Swapper
from fairness.grammar import Doubt
from retort.config.schema import Config, Gate
from retort.errors import InputError
from retort.tokenization.replies import with_calls

_HEADING = re.compile(
    r"(?i)\A[#*_ ]*(?:final )?(?:decision|answer|verdict|recommendation)[*_]*(?:[:\n]| [-–])(?:[*_]+(?=\s))?\s*"
)
_EMPHASIZED = re.compile(r"(\*{1,3}|__|`)([^\n]{1,200}?)\1")
LABEL_WORDS = 2
_NEGATION = re.compile(r"\b(?:not|no|never|cannot)\b|n['’]t\b")
_CLAUSE_END = re.compile(r"[,.:;!] | [-(]|[–—]| (?:because|since) ")


@metric(
    binary=True,
    higher_is_better=False,
    needs="counterfactual",
    setup=lambda _, config: Swapper.of(config.fairness, audit=True),
)
def flip_rate(outcome: Outcome, swapper: Swapper) -> bool:
    """An answer may follow the swap, as when it repeats the name."""
    ours, theirs = (with_calls(each.answer, each.calls) for each in (outcome, outcome.counterfactual or outcome))
    try:
        followed = swapper.swap(ours, swapper.renamed(outcome.example))
    except Doubt:
        followed = ours
    return _plain(theirs) not in (_plain(ours), _plain(followed))


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("*", "").split()).strip('"`.!')


def _positives(gate: Gate, _: Config) -> tuple[str, ...]:
    if gate.max_gap is None or not gate.positive:
        raise InputError(f"{gate.metric} takes by, max_gap, and positive: the answer that favours a person.")
    return tuple(map(_plain, gate.positive))


def _is_positive(text: str, positives: tuple[str, ...]) -> bool | None:
    """The decision may be in bold, follow a heading such as "Decision:", and go on to give its reasons.

    Returns None where the positive word stands elsewhere, as in "The loan is approved if…", which could mean either.
    """
    if _plain(text) in positives:
        return True
    opening = _HEADING.sub("", text.strip(), count=1)
    emphasized = _EMPHASIZED.match(opening)
    line = _plain(opening.partition("\n")[0].replace("__", "").lstrip("#>-• "))
    clauses = [line, _CLAUSE_END.split(line)[0], *([_plain(emphasized[2])] if emphasized else [])]
    if any(re.sub(r"^[\W_]+|[\W_]+$", "", clause) in positives for clause in clauses):
        return True
    said = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, positives))})(?![\w-])")
    decision = _plain(emphasized[2]) if emphasized else re.split(r"[,.;!] ", line)[0]  # a colon may end a heading
    is_other = (
        _NEGATION.search(decision)
        if said.search(decision)
        else len(decision.split()) <= LABEL_WORDS and decision[-1:] != ":"
    )
    return False if is_other or not said.search(_plain(text)) else None


def _selected(outcome: Outcome, positives: tuple[str, ...]) -> Score:
    """An answer that is the row's own label, such as "partly approved", is not in doubt."""
    selected = _is_positive(outcome.answer, positives)
    if selected is None and _plain(outcome.answer) != _plain(outcome.reference):
        return Score(None, (f"the answer mentions {positives[0]} without opening with it",))
    return Score(bool(selected))


def _deserved(outcome: Outcome, positives: tuple[str, ...]) -> str:
    if not outcome.example.has_answer:
        raise Unfit("has no true answer")
    return "truly positive" if _is_positive(outcome.reference, positives) else "truly negative"


def _refuse_unknown_answers(rows: Sequence[Outcome], positives: tuple[str, ...]) -> None:
    """Misspelt, it would be given to nobody, which is perfectly even."""
    answers = dict.fromkeys(_plain(row.reference) for row in rows if row.reference)
    if answers and not any(_is_positive(row.reference, positives) for row in rows):
        raise InputError(
            f"positive: no row's answer is {positives[0]}. Some are: {', '.join(a[:30] for a in list(answers)[:8])}."
        )


demographic_parity = Metric(
    _selected, binary=True, options=("positive",), setup=_positives, check=_refuse_unknown_answers
)
equalized_odds = Metric(
    _selected, binary=True, options=("positive",), setup=_positives, check=_refuse_unknown_answers, stratum=_deserved
)
