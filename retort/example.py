"""The one shape that every row takes, whatever file it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

# {"role", "content"}, and where they apply "tool_calls", "tool_call_id", "name", "reasoning_content" and "weight"
Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    messages: list[Message]  # ends with the assistant's answer
    tools: list[dict[str, Any]] | None = None
    meta: dict[str, Any] = field(default_factory=dict)

    @property
    def prompt(self) -> list[Message]:
        return self.messages[:-1]

    def as_row(self) -> dict[str, Any]:
        tools = {"tools": self.tools} if self.tools else {}
        return {"id": self.id, "messages": self.messages, **tools, "meta": self.meta}


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def strings(value: Any) -> Iterator[str]:
    """Every piece of text in nested lists and dicts, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from strings(item)
