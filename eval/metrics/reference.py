"""Metrics that compare an answer with the row's own."""

import math
import re
import unicodedata
from functools import cache
from types import SimpleNamespace
from typing import Any

import regex

from eval.metrics.definition import Outcome, Score, Unfit, metric
from eval.metrics.json_values import same_json
from retort.text import UNSPACED, spaced
from retort.tokenization.final_answer import final_answer as extract
from retort.tokenization.final_answer import normalized
from retort.tokenization.replies import with_calls

BARE_WORDS = 4


def words(text: str) -> list[str]:
    """On English, the words of ROUGE's own tokenizer, which drops every other letter."""
    return list(regex.findall(r"[\p{L}\p{M}\p{N}]+", spaced(text).lower()))


@metric(needs="loss", higher_is_better=False, bounds=(0, math.inf), surprise=3, uses_reference=True)
def loss(outcome: Outcome) -> float | None:
    if outcome.loss is None:
        raise Unfit("has no answer to take the loss of")
    return outcome.loss


@metric(binary=True, uses_reference=True, pools_references=True)
def exact_match(outcome: Outcome) -> bool:
    made, expected = ([[call.name, call.arguments] for call in c] for c in (outcome.calls, outcome.expected_calls))
    references = [unicodedata.normalize("NFC", reference) for reference in outcome.references]
    return unicodedata.normalize("NFC", outcome.answer) in references and same_json(made, expected)


@metric(uses_reference=True, pools_references=True)
def rouge_l(outcome: Outcome) -> float:
    answer, references = texts(outcome)
    return float(answer in references or _rouge().score_multi(references, answer)["rougeL"].fmeasure)


@metric(uses_reference=True, pools_references=True)
def bleu(outcome: Outcome) -> float:
    from sacrebleu import sentence_bleu

    return min(1.0, sentence_bleu(*bleu_texts(outcome)).score / 100)


@metric(uses_reference=True, pools_references=True)
def chrf(outcome: Outcome) -> float:
    from sacrebleu import sentence_chrf

    return min(1.0, sentence_chrf(*texts(outcome)).score / 100)


@metric(binary=True, uses_reference=True, options=("pattern",), setup=lambda gate, _: gate.pattern)
def final_answer(outcome: Outcome, pattern: re.Pattern[str] | None) -> Score:
    """A reference may be a worked solution too, or the bare answer."""
    expected = [found for text in outcome.references if (found := _final_or_bare(text, pattern))]
    if not expected:
        raise Unfit("has an answer with no number, no boxed value and no match of pattern")
    given = extract(outcome.answer, pattern) if pattern else _final_or_bare(outcome.answer, None)
    return Score(given in expected, ("no final answer",) * (not given))


def _final_or_bare(text: str, pattern: re.Pattern[str] | None) -> str | None:
    if not pattern and _is_formula(text):
        return normalized(text)
    return extract(text, pattern) or (normalized(text) if len(text.split()) <= BARE_WORDS else None)


def _is_formula(text: str) -> bool:
    """The last number of 2\\sqrt{3} or of (1, 3) is not its value."""
    has_prose = re.search(r"(?<![\\a-z])[a-z]{3}|[=#]|boxed", text, re.IGNORECASE)
    return not has_prose and len(text.split()) <= 2 * BARE_WORDS


def bleu_texts(outcome: Outcome) -> tuple[str, list[str]]:
    """sacreBLEU's tokenizer would take a sentence of Chinese for one word. Other texts reach it as they are."""
    answer, references = texts(outcome)
    if not regex.search(UNSPACED, "".join(references)):
        return answer, references
    return spaced(answer), list(map(spaced, references))


def texts(outcome: Outcome) -> tuple[str, list[str]]:
    references = [with_calls(reference, outcome.expected_calls) for reference in outcome.references]
    answer, *references = (
        unicodedata.normalize("NFC", t) for t in [with_calls(outcome.answer, outcome.calls), *references]
    )
    return answer, references


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # it takes a second to import

    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words))
