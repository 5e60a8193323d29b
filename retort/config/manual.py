"""The config's keys with their defaults and meanings, read from the schema, for --help and docs/config.md."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from retort.config import schema

START, END = "<!-- The tables below are made from retort/config/schema.py by make docs. -->", "<!-- End of them. -->"
SHARED = [
    ("A gate", schema.Gate, "These go under `eval.gates.NAME` and `teacher.filters.NAME`."),
    (
        "A model",
        schema.ModelSource,
        "These go under `teacher`, `eval.models.NAME`, and for `python -m eval` under `eval`.",
    ),
]
TITLES = {
    "": "The run",
    **{
        name: name.capitalize()
        for name in ("model", "method", "data", "fairness", "replay", "teacher", "cascade", "export")
    },
    **{"train": "Training", "dpo": "DPO", "eval": "Evaluation", "wandb": "Weights & Biases"},
}
KEY_WIDTH = 30


@dataclass(frozen=True)
class Key:
    name: str
    default: str
    meaning: str  # in Markdown


def keys_of(section: Any = schema.Config, prefix: str = "") -> Iterator[Key]:
    """Yields a section's keys, with those of the sections inside it."""
    for field in fields(section):
        if is_dataclass(field.type):
            yield from keys_of(field.type, f"{prefix}{field.name}.")
            continue
        owner = next(each for each in section.__mro__ if field.name in inspect.get_annotations(each))
        meaning, _, default = _docstrings()[owner.__name__, field.name].removesuffix(".").partition(". Default: ")
        value = field.default_factory() if callable(field.default_factory) else field.default
        yield Key(prefix + field.name, default or _shown(value), meaning)


def help_lines(names: Sequence[str], width: int) -> list[str]:
    """Returns lines that explain these keys, and every key of these sections."""
    known = [*keys_of(), *keys_of(schema.Gate, "eval.gates.NAME.")]
    chosen = [key for name in names for key in known if f"{key.name}.".startswith(f"{name}.")]
    lines = []
    for key in chosen:
        default = (
            "" if key.default == "none" else " Required." if key.default == "required" else f" Default: {key.default}."
        )
        text = re.sub(r"\[([^\]]+)\]\([^)]*\)", r"\1", f"{key.meaning}.{default}").replace("`", "")
        opening = f"  {key.name}  ".ljust(KEY_WIDTH)
        lines += textwrap.wrap(text, width, initial_indent=opening, subsequent_indent=" " * KEY_WIDTH)
    return lines


def with_tables(page: str) -> str:
    """Returns docs/config.md with its tables made anew."""
    source = {key.name for key in keys_of(schema.ModelSource)}
    sections: dict[str, list[Key]] = {}
    for key in keys_of():
        section, _, name = key.name.partition(".")
        if section not in ("teacher", "eval") or name not in source:
            sections.setdefault(section if name else "", []).append(key)
    parts = [_table(TITLES[name], sections[name]) for name in sorted(sections, key=bool)]
    parts += [_table(title, list(keys_of(kind)), note) for title, kind, note in SHARED]
    return "\n\n".join([page[: page.index(START)] + START, *parts, page[page.index(END) :]])


def _table(title: str, keys: Sequence[Key], note: str = "") -> str:
    rows = [
        "| Key | Default | Meaning |",
        "|---|---|---|",
        *(f"| `{k.name}` | {k.default} | {k.meaning} |" for k in keys),
    ]
    return "\n\n".join(filter(None, [f"## {title}", note, "\n".join(rows)]))


def _shown(value: Any) -> str:
    if value is MISSING:
        return "required"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,}"
    return f"`{', '.join(value) if isinstance(value, tuple) else value}`" if value else "none"


@cache
def _docstrings() -> dict[tuple[str, str], str]:
    """Python keeps no docstring for a field, so they are read from the source."""
    return {
        (section.name, ast.unparse(field.target)): " ".join(ast.literal_eval(text.value).split())
        for section in ast.parse(inspect.getsource(schema)).body
        if isinstance(section, ast.ClassDef)
        for field, text in pairwise(section.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


if __name__ == "__main__":
    (path := Path(sys.argv[1])).write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
