"""Records to chat messages."""

import json
from typing import Any

from data_prep.read import BadRow
from retort.config import DataConfig
from retort.errors import suggest
from retort.example import Message

PROMPTS = ("prompt", "instruction", "question")
CONTEXTS = ("context", "input")
COMPLETIONS = ("completion", "response", "answer", "output")
ROLES = ("system", "user", "assistant")


def to_messages(fields: dict[str, Any], data: DataConfig) -> tuple[list[Message], dict[str, Any]]:
    """A record's messages, and the columns that are left over."""
    if fields.get("tools") or fields.get("functions") or fields.get("history"):
        raise BadRow("tools and history columns can't be read")
    if "messages" in fields and not (data.prompt or data.completion):
        messages, used = _chat(fields["messages"]), ["messages"]
    else:
        prompt = list(data.prompt) or [name for name in PROMPTS if name in fields][:1]
        completion = list(data.completion) or [name for name in COMPLETIONS if name in fields][:1]
        if not data.prompt:
            prompt += [name for name in CONTEXTS if name in fields]
        if not prompt or not completion:
            raise BadRow(f"its columns are {', '.join(fields)}; set data.prompt=COLUMN and data.completion=COLUMN")
        messages = [
            {"role": "user", "content": _joined(fields, prompt)},
            {"role": "assistant", "content": _joined(fields, completion)},
        ]
        used = prompt + completion
    return messages, {name: value for name, value in fields.items() if name not in used}


def _joined(fields: dict[str, Any], names: list[str]) -> str:
    for name in names:
        if name not in fields:
            raise BadRow(f"it has no column {name}. {suggest(name, fields)}")
    values = [fields[name] for name in names if fields[name] not in (None, "")]
    return "\n\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)


def _chat(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRow("messages must be a list of objects")
    for message in messages:
        if message.get("role") not in ROLES or not isinstance(message.get("content"), str):
            raise BadRow("each message needs a role and text content")
    return messages
