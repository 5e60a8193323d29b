"""Metrics of the whole set. Each row gives counts, and the score is a function of their totals."""

import math
from collections import Counter
from functools import cache
from typing import Any

import numpy as np

from eval.metrics.definition import Aggregate, Counts, Outcome, Score, Totals, Unfit, Values, metric
from eval.metrics.reference import bleu_texts, texts

BLEU_ORDERS, CHRF_ORDERS, CHRF_BETA = range(4), range(6), 2
RAREST_LABELS = 10  # one more row moves the score most in one of these
MODEL, REFERENCES = "model", "references"


@cache
def _scorers() -> tuple[Any, Any]:
    from sacrebleu import BLEU, CHRF

    return BLEU(effective_order=True), CHRF()


def _bleu(totals: Totals) -> Values:
    """sacreBLEU's formula, with its smoothing for an order that has no match."""
    logs, halvings = np.zeros(1), np.zeros(1)
    for order in BLEU_ORDERS:
        matched, written = totals["matched", order], totals["written", order]
        halvings = halvings + (matched == 0)
        logs = logs + np.log(np.where(matched > 0, matched, 0.5**halvings) / np.where(written > 0, written, math.inf))
    brevity = np.minimum(0, 1 - totals["wanted", 0] / totals["written", 0])
    return np.where(totals["matched", 0] > 0, np.minimum(1, np.exp(logs / len(BLEU_ORDERS) + brevity)), 0)


def _chrf(totals: Totals) -> Values:
    matched, written, wanted = (
        np.array([totals[kind, order] for order in CHRF_ORDERS]) for kind in ("matched", "written", "wanted")
    )
    counted = (written > 0) & (wanted > 0)
    precision, recall = (np.where(counted, matched / each, 0).sum(0) / counted.sum(0) for each in (written, wanted))
    return np.nan_to_num((1 + CHRF_BETA**2) * precision * recall / (CHRF_BETA**2 * precision + recall))


def _extreme_texts(totals: Counts, rows: int) -> list[Counts]:
    """A row of the usual length: all wrong, not answered, and all right."""
    orders = [order for kind, order in totals if kind == "written"]
    length = max(totals["written", 0], totals["wanted", 0]) / rows
    filled = (("wanted", "written"), ("wanted",), ("wanted", "written", "matched"))
    return [{(kind, order): length for kind in kinds for order in orders} for kinds in filled]


@metric(uses_reference=True, pools_references=True, aggregate=Aggregate(_bleu, _extreme_texts))
def corpus_bleu(outcome: Outcome) -> Score:
    row = _scorers()[0].sentence_score(*bleu_texts(outcome))
    counts = {("wanted", 0): row.ref_len}
    for order in BLEU_ORDERS:
        counts |= {("matched", order): row.counts[order], ("written", order): row.totals[order]}
    return Score(min(1.0, row.score / 100), counts=counts)


@metric(uses_reference=True, pools_references=True, aggregate=Aggregate(_chrf, _extreme_texts))
def corpus_chrf(outcome: Outcome) -> Score:
    answer, references = texts(outcome)
    # sacreBLEU has no public way to a row's counts.
    (row,) = _scorers()[1]._extract_corpus_statistics([answer], [[reference] for reference in references])
    names = [(kind, order) for order in CHRF_ORDERS for kind in ("written", "wanted", "matched")]
    counts = dict(zip(names, row, strict=True))
    return Score(min(1.0, _scorers()[1]._compute_score_from_stats(row).score / 100), counts=counts)


def _macro_f1(totals: Totals) -> Values:
    """Over the labels of the references. An answer that is none of them is a miss, and no label of its own."""
    labels = [label for kind, label in totals if kind == "true"]
    scores = [2 * totals["right", x] / (totals["true", x] + totals["given", x]) for x in labels]
    return np.mean(scores, axis=0)


def _extreme_labels(totals: Counts, _: int) -> list[Counts]:
    sizes = {
        label: count + totals.get(("given", label), 0) for (kind, label), count in totals.items() if kind == "true"
    }
    rare = sorted(sizes, key=sizes.__getitem__)[:RAREST_LABELS]
    return [_confusion(true, given) for true in rare for given in [*rare, ""]]


def _confusion(true: str, given: str) -> Counts:
    return {("true", true): 1, ("given", given): 1, ("right", true): true == given}


@metric(uses_reference=True, aggregate=Aggregate(_macro_f1, _extreme_labels))
def macro_f1(outcome: Outcome) -> Score:
    given, references = texts(outcome)
    true = given if given in references else references[0]
    return Score(true == given, counts=_confusion(true, given))


def _entropies(totals: Totals) -> list[Values]:
    sides = [np.array([totals[key] for key in totals if key[0] == side]) for side in (MODEL, REFERENCES)]
    shares = [side / side.sum(0) for side in sides]
    return [np.nansum(-share * np.log2(share), axis=0) + 0.0 for share in shares]


def _extreme_choices(totals: Counts, rows: int) -> list[Counts]:
    """Each side makes its commonest choice, or a new one."""
    turns = sum(count for (side, _), count in totals.items() if side == MODEL) / rows
    ours, theirs = (
        [max((key for key in totals if key[0] == side), key=totals.__getitem__), (side, None)]
        for side in (MODEL, REFERENCES)
    )
    return [{first: turns, second: turns} for first in ours for second in theirs]


@metric(
    needs="turns",
    bounds=(-math.inf, math.inf),
    either_way=True,
    aggregate=Aggregate(lambda totals: np.subtract(*_entropies(totals)), _extreme_choices, sides=_entropies),
)
def tool_entropy(outcome: Outcome) -> Score:
    """A turn's choice is the tools that it calls, and calling none is a choice too."""
    if not outcome.example.has_answer:
        raise Unfit("has no answer to compare the calls with")
    turns = [*outcome.earlier_turns, outcome]
    ours = [tuple(call.name for call in turn.calls) for turn in turns]
    theirs = [tuple(call.name for call in turn.expected_calls) for turn in turns]
    counts = Counter([*((MODEL, choice) for choice in ours), *((REFERENCES, choice) for choice in theirs)])
    return Score(ours == theirs, counts=counts)
