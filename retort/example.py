"""The one shape that every row takes, whatever file it came from."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    messages: list[Message]  # ends with the assistant's answer
    meta: dict[str, Any] = field(default_factory=dict)

    @property
    def prompt(self) -> list[Message]:
        return self.messages[:-1]

    @property
    def answer(self) -> str:
        return str(self.messages[-1]["content"])

    def as_row(self) -> dict[str, Any]:
        return {"id": self.id, "messages": self.messages, "meta": self.meta}
