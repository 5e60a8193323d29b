"""How a row is written, for the report on data that mixes ways of writing."""

import json
import re

from retort.example import Example

PLAIN = "plain"
_SPEAKER = re.compile(r"\s*((?:#+ *)?(?:q|question|user|human|customer|prompt|instruction|input) *:|\[INST\])", re.I)
_FORMATS = {
    "code block": re.compile(r"^```", re.MULTILINE),
    "table": re.compile(r"^\|?(?: *:?-{3,}:? *\|)+", re.MULTILINE),
    "list": re.compile(r"\A\s*(?:[-*•]|1[.)]) .*\n\s*(?:[-*•]|2[.)]) "),
}


def prompt_style(example: Example) -> str:
    first = next((message["content"] for message in example.prompt if message["role"] == "user"), "")
    label = _SPEAKER.match(first)
    return " ".join(label[1].title().split()) if label else PLAIN


def answer_format(example: Example) -> str:
    if example.is_text:
        return PLAIN
    answer = example.messages[-1]
    if answer.get("tool_calls"):
        return "tool call"
    if answer["content"].lstrip().startswith(("{", "[")):
        try:
            json.loads(answer["content"])
        except (ValueError, RecursionError):
            pass
        else:
            return "JSON"
    return next((name for name, pattern in _FORMATS.items() if pattern.search(answer["content"])), PLAIN)
