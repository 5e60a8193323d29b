"""Running one model over the gates' rows. It answers each prompt once, however many gates and files hold it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from eval.metrics.definition import NEED_TOKENS, Need, Outcome
from eval.results import Cost
from eval.rows import Rows
from fairness.counterfactuals import Swapper
from retort.config.schema import Config
from retort.example import Example
from retort.inference.local import Generator, TokenGenerator, answer_each, prompt_key
from retort.inference.models import Model
from retort.io.console import progress
from retort.reasoning import split_reasoning
from retort.tokenization.encoder import Encoder
from retort.tokenization.replies import Prediction, ReplyReader, calls_of

ANSWERED: set[Need] = {"answer", "turns", "counterfactual"}
SPARE_TOKENS = 16
ROOMY_TOKENS = {"tuned": 256, "other": 1024}
PROBED_TOKENS = 32


@dataclass(frozen=True)
class Measurement:
    outcomes: dict[Rows, list[Outcome]]
    cost: Cost | None


def measure(label: str, model: Model, asks: Mapping[Rows, set[Need]], limit: int, config: Config) -> Measurement:
    reader = ReplyReader(model.encoder) if model.encoder else None
    outcomes = {
        rows: [blank_outcome(example, reader, "turns" in needs) for example in rows.examples]
        for rows, needs in asks.items()
    }
    answered = [rows for rows, needs in asks.items() if needs & ANSWERED]
    for rows in (rows for rows, needs in asks.items() if "counterfactual" in needs):
        swapper = Swapper.of(config.fairness, audit=True)
        outcomes[rows] = [
            replace(row, counterfactual=Outcome(swapper.counterfactual(row.example) or row.example))
            for row in outcomes[rows]
        ]
    turns = [
        t.example
        for rows in answered
        for row in outcomes[rows]
        for t in (*row.earlier_turns, row, row.counterfactual)
        if t
    ]
    cost = None
    with model.load([example for rows in asks for example in rows.examples], limit, config) as generator:
        if turns:
            answers, cost = _answers(label, generator, turns, limit)
            outcomes |= {rows: [_with_answers(row, answers) for row in outcomes[rows]] for rows in answered}
        for rows, needs in asks.items():
            if needs & set(NEED_TOKENS):
                assert isinstance(generator, TokenGenerator) and model.encoder  # the plan has refused any other
                if "loss" in needs:
                    outcomes[rows] = _with_losses(label, generator, model.encoder, outcomes[rows])
                if "pair" in needs:
                    outcomes[rows] = _with_pairs(label, generator, model.encoder, outcomes[rows])
                if "memorized" in needs:
                    outcomes[rows] = _with_memorization(label, generator, model.encoder, outcomes[rows])
    return Measurement(outcomes, cost)


def blank_outcome(example: Example, reader: ReplyReader | None, with_turns: bool = False) -> Outcome:
    """What is known before the model is asked."""
    plain = split_reasoning(example.answer["content"])[1], calls_of(example.answer)
    earlier = tuple(blank_outcome(turn, reader) for turn in example.turns()[:-1]) if with_turns else ()
    return Outcome(example, *(reader.expected(example) if reader else plain), earlier_turns=earlier)


def token_limit(encoder: Encoder | None, examples: Iterable[Example], *, tight: bool, tuned: bool) -> int:
    """Room for the longest answer. `tight` is for where a longer one would be wrong whatever it said."""
    answered = [turn for example in examples for turn in example.turns() if turn.has_answer]
    if encoder:
        lengths = [encoder.approximate(turn).supervised_tokens for turn in answered]
    else:
        lengths = [len(str(turn.answer).encode()) // 3 for turn in answered]
    longest = max(lengths, default=0)
    return (
        longest + SPARE_TOKENS if tight else max(2 * longest, ROOMY_TOKENS["tuned" if tuned and longest else "other"])
    )


def _answers(
    label: str, generator: Generator, examples: Sequence[Example], limit: int
) -> tuple[dict[str, Prediction], Cost | None]:
    answers: dict[str, Prediction] = {}
    tokens, seconds = 0, 0.0

    def note(answer: Prediction, askers: int) -> None:
        nonlocal tokens, seconds
        answers[answer.id] = answer
        tokens, seconds = tokens + (answer.tokens or 0), seconds + (answer.share_of_time or 0)
        advance(askers, f"answering  {tokens / (seconds or 1):,.0f} tokens/s")

    with progress(label, len(examples)) as advance:
        answer_each(generator, examples, limit, note)
    if not (given := [answer for answer in answers.values() if not answer.error]):
        return answers, None
    lengths = [answer.tokens for answer in given if answer.tokens is not None]
    p50, p95, p99 = np.percentile(lengths, [50, 95, 99], method="inverted_cdf").tolist() if lengths else [None] * 3
    speeds = [count / seconds if seconds and count else None for count in (tokens, len(answers))]
    return answers, Cost(len(given), sum(not answer.stopped for answer in given), p50, p95, p99, *speeds)


def _with_answers(outcome: Outcome, answers: Mapping[str, Prediction]) -> Outcome:
    earlier = tuple(_with_answers(turn, answers) for turn in outcome.earlier_turns)
    counterfactual = _with_answers(outcome.counterfactual, answers) if outcome.counterfactual else None
    return replace(
        outcome, prediction=answers[prompt_key(outcome.example)], earlier_turns=earlier, counterfactual=counterfactual
    )


def _with_losses(label: str, generator: TokenGenerator, encoder: Encoder, outcomes: list[Outcome]) -> list[Outcome]:
    owned = [
        (at, t)
        for at, row in enumerate(outcomes)
        if row.example.has_answer
        for t in encoder.encode(row.example).sequences
    ]
    losses: dict[int, list[NDArray[np.float32]]] = {}
    with progress(label, len(owned)) as advance:
        for index, part in generator.token_losses([sequence for _, sequence in owned]):
            losses.setdefault(owned[index][0], []).append(part)
            advance(1, "scoring")
    return [
        replace(row, loss=float(np.concatenate(losses[at]).mean())) if at in losses else row
        for at, row in enumerate(outcomes)
    ]


def _with_pairs(label: str, generator: TokenGenerator, encoder: Encoder, outcomes: list[Outcome]) -> list[Outcome]:
    places = [at for at, row in enumerate(outcomes) if row.example.rejected]
    sequences = [encoder.encode_last_turn(side) for at in places for side in outcomes[at].example.sides()]
    logprobs = {}
    with progress(label, len(sequences)) as advance:
        for index, losses in generator.token_losses(sequences):
            logprobs[index] = -losses.astype(np.float64)
            advance(1, "scoring pairs")
    pairs = {at: (logprobs[2 * number], logprobs[2 * number + 1]) for number, at in enumerate(places)}
    return [replace(row, pair=pairs.get(at)) for at, row in enumerate(outcomes)]


def _with_memorization(
    label: str, generator: TokenGenerator, encoder: Encoder, outcomes: list[Outcome]
) -> list[Outcome]:
    """Given the prompt and the start of the answer, does the model write the next tokens exactly?"""
    prompts, sequels = [], []
    for outcome in outcomes:
        sequence = encoder.encode_last_turn(outcome.example)
        answer = np.flatnonzero(sequence.weights)
        start = answer[0] + min(len(answer) // 2, PROBED_TOKENS)
        prompts.append(sequence.ids[:start])
        sequels.append(sequence.ids[start:][:PROBED_TOKENS].tolist())
    memorized = {}
    with progress(label, len(prompts)) as advance:
        for index, ids in generator.continue_prompts(prompts, PROBED_TOKENS):
            memorized[index] = ids[: len(sequels[index])] == sequels[index]
            advance(1, "probing memorization")
    return [replace(outcome, memorized=memorized[at]) for at, outcome in enumerate(outcomes)]
