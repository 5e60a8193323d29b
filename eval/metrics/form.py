"""Metrics of an answer's form: JSON, stopping, and empty, repeating or refusing answers."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from eval.metrics.definition import Outcome, Score, Unfit, metric
from eval.metrics.json_values import same_json, validator, violations
from eval.metrics.reference import words
from retort.config.schema import Config, Gate
from retort.errors import InputError, suggest
from retort.io.files import read_users_text
from retort.text import NOT_JSON, parsed

LOOP_WORDS = 4
LOOP_SHORTEST = 20  # words
LOOP_SHARE = 0.6  # of an answer's four-word runs that it has said before
_STUCK = re.compile(r"(\S.{0,19}?)\1{99,}", re.DOTALL)


@metric(binary=True)
def valid_json(outcome: Outcome) -> bool:
    return parsed(outcome.answer) is not NOT_JSON


def _schema(gate: Gate, _: Config) -> Any:
    if gate.schema is None:
        raise InputError("json_schema needs schema: a JSON file, or the schema itself.")
    try:
        schema = json.loads(read_users_text("schema", gate.schema)) if isinstance(gate.schema, str) else gate.schema
        for wrapper in ("json_schema", "schema"):  # of OpenAI's response_format
            schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
        if not isinstance(schema, dict) or not schema.keys() & (checker := validator(schema)).VALIDATORS.keys():
            raise Unfit("has a schema that asks for nothing. It needs keywords such as type, properties and required")
        return checker
    except json.JSONDecodeError as error:
        raise InputError(f"{gate.schema}:{error.lineno}: not valid JSON ({error.msg}).") from error
    except Unfit as problem:
        raise InputError(f"it {problem}.") from problem


@metric(binary=True, options=("schema",), setup=_schema)
def json_schema(outcome: Outcome, checker: Any) -> Score:
    value = parsed(outcome.answer)
    reasons = ("not JSON",) if value is NOT_JSON else violations(checker, value)
    return Score(not reasons, reasons)


def _refuse_unknown_fields(rows: Sequence[Outcome], fields: tuple[str, ...]) -> None:
    objects = (value for row in rows if isinstance(value := parsed(row.reference), dict))
    known = {path for value in objects for path, _ in _leaves(value)}
    for field in fields if known else ():
        if not any(f"{path}.".startswith(f"{field}.") for path in known):
            raise InputError(f"fields: no row's answer has {field}. {suggest(field, sorted(known)[:50])}")


@metric(uses_reference=True, options=("fields",), setup=lambda gate, _: gate.fields, check=_refuse_unknown_fields)
def field_accuracy(outcome: Outcome, fields: tuple[str, ...]) -> Score:
    references = [reference for reference in map(parsed, outcome.references) if isinstance(reference, dict)]
    if not references:
        raise Unfit("has no JSON object as its answer")
    answer = parsed(outcome.answer)
    scores = [_fields_right(answer if isinstance(answer, dict) else {}, reference, fields) for reference in references]
    return (
        max(scores, key=lambda score: score.value or 0)
        if isinstance(answer, dict)
        else Score(0, ("not a JSON object",))
    )


def _fields_right(answer: dict[str, Any], reference: dict[str, Any], fields: tuple[str, ...]) -> Score:
    def chosen(value: dict[str, Any]) -> dict[str, Any]:
        return {p: leaf for p, leaf in _leaves(value) if not fields or any(f"{p}.".startswith(f"{f}.") for f in fields)}

    given, expected = chosen(answer), chosen(reference)
    if fields and not expected:
        raise Unfit(f"has none of the fields {', '.join(fields)}")
    wrong = [path for path in expected if not same_json(given.get(path, NOT_JSON), expected[path])]
    extra = given.keys() - expected.keys()
    reasons = (*(f"field {path}" for path in wrong), *["an extra field"] * bool(extra))
    return Score(1 - (len(wrong) + len(extra)) / max(1, len(expected) + len(extra)), reasons)


def _leaves(value: dict[str, Any], path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, dict) and item and depth < 64:
            yield from _leaves(item, f"{path}{key}.", depth + 1)
        else:
            yield path + key, item


@metric(binary=True)
def stops(outcome: Outcome) -> bool:
    return bool(outcome.prediction and outcome.prediction.stopped)


@metric(binary=True, higher_is_better=False)
def empty(outcome: Outcome) -> bool:
    return not outcome.answer and not outcome.calls


@metric(binary=True, higher_is_better=False)
def repetition(outcome: Outcome) -> bool:
    return is_looping(outcome.answer)


@metric(binary=True, higher_is_better=False, either_way=True)
def refusal(outcome: Outcome) -> bool:
    return bool(outcome.prediction and outcome.prediction.refuses)


def is_looping(text: str) -> bool:
    said = words(text)
    runs = list(zip(*(said[start:] for start in range(LOOP_WORDS)), strict=False))
    if len(said) >= LOOP_SHORTEST and len(set(runs)) < (1 - LOOP_SHARE) * len(runs):
        return True
    return any(len(stuck[0]) > len(text) / 2 for stuck in _STUCK.finditer(text))
