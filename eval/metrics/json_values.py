"""Comparing JSON values, and checking them against a schema."""

from collections.abc import Iterator
from typing import Any

from eval.metrics.definition import Unfit


def same_json(first: Any, second: Any) -> bool:
    """1 equals 1.0, as in JSON, but not true, as it would in Python."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return bool(first == second and isinstance(first, bool) == isinstance(second, bool))


def validator(schema: dict[str, Any]) -> Any:
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise Unfit(f"has an invalid schema: at {error.json_path}, {error.message[:200]}") from error
    if outside := next((ref for ref in _references(schema) if not ref.startswith("#")), None):
        raise Unfit(f"has a schema that refers to {outside}, which is not fetched; put it under $defs")
    return kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


def violations(checker: Any, value: Any) -> tuple[str, ...]:
    """Each names a place in the schema, and nothing of the value."""
    from referencing.exceptions import Unresolvable

    try:
        return tuple(dict.fromkeys("/".join(map(str, e.absolute_schema_path)) for e in checker.iter_errors(value)))
    except Unresolvable as error:
        raise Unfit(f"has a schema whose $ref {error.ref} leads nowhere") from error
    except RecursionError:
        return ("nesting",)


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(item)
