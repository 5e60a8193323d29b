"""The one shape that every row takes, whatever file it came from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from retort.reasoning import split_reasoning

# {"role", "content"}, and where they apply "tool_calls", "tool_call_id", "name", "reasoning_content" and "weight"
Message = dict[str, Any]
ObjectiveName = Literal["sft", "dpo", "text"]
CONTINUES = "continues"  # a key of a window's message, where the document goes on after it


@dataclass(frozen=True, slots=True)
class Example:
    """A conversation, a preference pair, or raw text, which is one assistant message with no prompt."""

    id: str
    messages: list[Message]  # ends with the assistant's answer
    tools: list[dict[str, Any]] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    is_sent_as_written: bool = field(default=False, repr=False)  # to a server, as its gate has `scrub: false`
    rejected: Message | None = field(default=None, repr=False)  # of a pair, whose `answer` is the chosen one

    @staticmethod
    def of_text(id: str, text: str, meta: dict[str, Any] | None = None) -> "Example":
        return Example(id, [{"role": "assistant", "content": text}], meta=meta or {})

    @property
    def is_text(self) -> bool:
        return len(self.messages) == 1 and self.answer["role"] == "assistant"

    @property
    def source_id(self) -> str:
        """The id of the row in the user's file, which a document's windows and a row's variants share."""
        file, colon, place = self.id.rpartition(":")
        return file + colon + place.partition("#")[0]

    def sides(self) -> list["Example"]:
        """Returns the row with its chosen answer and, for a pair, with its rejected one."""
        answers = filter(None, [self.answer, self.rejected])
        return [replace(self, messages=[*self.prompt, answer], rejected=None) for answer in answers]

    @property
    def prompt(self) -> list[Message]:
        return self.messages[:-1]

    @property
    def answer(self) -> Message:
        """Empty where the row is only a prompt."""
        return self.messages[-1]

    @property
    def has_answer(self) -> bool:
        return says_something(self.answer)

    @property
    def request(self) -> str:
        """The text of the user's last turn."""
        return str(next((each["content"] for each in reversed(self.prompt) if each["role"] == "user"), ""))

    @property
    def is_single_turn(self) -> bool:
        return [message["role"] for message in self.prompt if message["role"] != "system"] == ["user"]

    def last_turn(self) -> "Example":
        """Returns the row with only its last answer trained."""
        context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in self.prompt]
        return replace(self, messages=[*context, self.answer])

    def answered(self, content: str) -> "Example":
        return replace(self, messages=[*self.prompt, {"role": "assistant", "content": content}], rejected=None)

    def with_system(self, system: str) -> "Example":
        """Gives the row this system prompt, unless it has its own."""
        if not system or self.is_text or self.messages[0]["role"] == "system":
            return self
        return replace(self, messages=[{"role": "system", "content": system}, *self.messages])

    def awaiting_answer(self) -> "Example":
        """Ends a row that is only a prompt with an empty answer."""
        if not self.messages or self.answer["role"] == "assistant":
            return self
        return replace(self, messages=[*self.messages, {"role": "assistant", "content": ""}])

    def with_greeting_untrained(self) -> "Example":
        """What the assistant says before any user's turn answers nothing, unless it is the last message."""
        opening = list(takewhile(lambda message: message["role"] != "user", self.prompt))
        if not any(map(is_trained, opening)):
            return self
        untrained = [message | {"weight": 0} if is_trained(message) else message for message in opening]
        return replace(self, messages=[*untrained, *self.messages[len(opening) :]])

    def turns(self) -> list["Example"]:
        """The conversation up to each answer that is trained on."""
        ends = [turn + 1 for turn, message in enumerate(self.messages) if is_trained(message)]
        return [replace(self, messages=self.messages[:end]) for end in ends]

    def as_row(self) -> dict[str, Any]:
        tools = {"tools": self.tools} if self.tools else {}
        rejected = {"rejected": self.rejected} if self.rejected else {}
        return {"id": self.id, "messages": self.messages, **rejected, **tools, "meta": self.meta}


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def says_something(answer: Message) -> bool:
    """Says whether an answer has a call, or text beyond its think block."""
    return bool(answer.get("tool_calls") or split_reasoning(answer["content"])[1])


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Gives each call without an id one of nine characters, and each result without one its call's."""
    found, unanswered = [], list[str]()
    for turn, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [{"id": f"call{turn:03}{number:02}"} | call for number, call in enumerate(calls)]
            message = message | {"tool_calls": calls}
            unanswered += [call["id"] for call in calls]
        elif message["role"] == "tool":
            message = {"tool_call_id": unanswered.pop(0) if unanswered else ""} | message
        found.append(message)
    return found


def usual_system_prompt(examples: Iterable[Example]) -> str:
    """The one that every row has, if there is one."""
    found = set()
    for example in examples:
        found.add(example.messages[0]["content"] if example.messages[0]["role"] == "system" else "")
        if len(found) > 1:
            return ""
    return str(found.pop()) if found else ""


def usual_tools(examples: Iterable[Example]) -> list[dict[str, Any]] | None:
    """The ones that every row has, if they all have the same."""
    lists = (example.tools for example in examples)
    first = next(lists, None)
    return first if first and all(tools == first for tools in lists) else None


def strings(value: Any) -> Iterator[str]:
    """Every piece of text in nested lists and dicts, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from strings(item)


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns nested lists and dicts with every text but the keys changed."""
    if isinstance(value, dict):
        return {key: with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
