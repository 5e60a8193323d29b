"""Tool calls, checked at every assistant turn of a row, with each kind of mistake counted apart."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from eval.metrics.definition import Metric, Outcome, Score, Unfit, metric
from eval.metrics.json_values import same_json, validator, violations
from retort.tokenization.replies import UNREADABLE_CALL, ToolCall

UNKNOWN, INVALID, VALUES, SEQUENCE = "unknown tool", "invalid arguments", "wrong values", "wrong sequence"


@metric(binary=True, needs="turns", uses_reference=True)
def tool_calls(outcome: Outcome) -> Score:
    _refuse_without_answer(outcome)
    kinds = tuple(dict.fromkeys(kind for kind, _ in _mistakes(outcome)))
    return Score(not kinds, kinds)


def _counting(kind: str) -> Metric:
    def score(outcome: Outcome) -> Score:
        if kind in (VALUES, SEQUENCE):
            _refuse_without_answer(outcome)
        reasons = tuple(dict.fromkeys(reason for found, reason in _mistakes(outcome) if found == kind))
        return Score(bool(reasons), reasons)

    return Metric(score, higher_is_better=False, binary=True, needs="turns", uses_reference=kind in (VALUES, SEQUENCE))


unknown_tool = _counting(UNKNOWN)
invalid_arguments = _counting(INVALID)
wrong_values = _counting(VALUES)
wrong_sequence = _counting(SEQUENCE)


def _refuse_without_answer(outcome: Outcome) -> None:
    if not outcome.example.has_answer:
        raise Unfit("has no answer to compare the calls with")


def _mistakes(outcome: Outcome) -> Iterator[tuple[str, str]]:
    """Each one's kind, and a reason that names only what the row itself names."""
    offered = {tool["function"]["name"]: tool["function"].get("parameters") for tool in outcome.example.tools or ()}
    checkers = {name: _checker(json.dumps(schema or {})) for name, schema in offered.items()}
    for turn in (*outcome.earlier_turns, outcome):
        faults = [_fault(call, checkers) for call in turn.calls]
        yield from filter(None, faults)
        made, expected = ([call.name for call in calls] for calls in (turn.calls, turn.expected_calls))
        if made == expected:
            for call, wanted, fault in zip(turn.calls, turn.expected_calls, faults, strict=True):
                if not fault and not same_json(call.arguments, wanted.arguments):
                    yield VALUES, f"wrong values for {call.name}"
        elif all(name in offered for name in made):
            yield SEQUENCE, f"called {', '.join(made) or 'nothing'} instead of {', '.join(expected) or 'nothing'}"


def _fault(call: ToolCall, checkers: dict[str, Any]) -> tuple[str, str] | None:
    if call == UNREADABLE_CALL:
        return INVALID, "a call that can't be read"
    if call.name not in checkers:
        return UNKNOWN, "a tool that was not offered"
    broken = ("not a JSON object",) if call.arguments is None else violations(checkers[call.name], call.arguments)
    return (INVALID, f"{call.name}: {broken[0]}") if broken else None


@lru_cache(maxsize=1024)
def _checker(parameters: str) -> Any:
    """A function takes no argument that it doesn't declare, though JSON Schema allows any by default."""
    schema = json.loads(parameters)
    if not isinstance(schema, dict):
        raise Unfit("has a tool whose parameters are not a JSON Schema")
    is_composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return validator(schema if is_composed else {"additionalProperties": False} | schema)
