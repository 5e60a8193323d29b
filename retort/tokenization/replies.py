"""What a model replied, in one shape for local and served models: its text, its reasoning and its tool calls."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from retort.example import Example, Message
from retort.reasoning import split_reasoning
from retort.tokenization.encoder import Encoder
from retort.tokenization.refusals import is_refusal
from retort.tokenization.rendering import CALL_PROBE, REASONING_KEYS, TemplateMismatch

DEEPEST_ARGUMENTS = 64


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] | None  # None where they can't be read


UNREADABLE_CALL = ToolCall("", None)


@dataclass(frozen=True)
class Prediction:
    id: str
    text: str  # without reasoning and tool calls
    stopped: bool  # by itself, not at the token limit
    tokens: int | None  # a server may not say
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    seconds: float = 0
    prompt_tokens: int | None = None
    error: str | None = None  # why there is no answer
    share_of_time: float | None = None  # seconds since the answer before it, so that a set's shares add up
    flagged_as_refusal: bool = False  # by the server
    confidence: float | None = None  # the probability of the whole answer, where it is whole and the model tells

    @property
    def refuses(self) -> bool:
        return self.flagged_as_refusal or is_refusal(self.text)

    @property
    def is_empty(self) -> bool:
        """It ended by itself with nothing said, as an overloaded server's reply can."""
        return self.stopped and not self.text and not self.tool_calls

    def as_message(self) -> Message:
        """Returns it as a row's answer, without its reasoning."""
        calls = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in self.tool_calls]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})

    def serves(self, limit: int, asked_with: int) -> bool:
        """One that ended by itself serves any token limit that it fits. One that was cut off serves only its own."""
        return asked_with == limit or (self.stopped and (self.tokens or asked_with) <= limit)

    @staticmethod
    def failed(id: str, error: str) -> "Prediction":
        return Prediction(id, "", stopped=False, tokens=None, error=error)


def calls_of(message: Message) -> tuple[ToolCall, ...]:
    return tuple(_call(call.get("function")) for call in message.get("tool_calls") or ())


def _call(function: Any) -> ToolCall:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return UNREADABLE_CALL
    arguments = function.get("arguments")
    if isinstance(arguments, str):  # as servers send them
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    return ToolCall(function["name"], arguments if isinstance(arguments, dict) and _is_sound(arguments) else None)


def _is_sound(value: Any, depth: int = 0) -> bool:
    """Python's parser takes NaN, half a surrogate pair and deep nesting, which a tool would refuse."""
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < DEEPEST_ARGUMENTS and all(_is_sound(item, depth + 1) for item in items)
    if isinstance(value, str):
        return not re.search("[\ud800-\udfff]", value)
    return not isinstance(value, float) or math.isfinite(value)


def with_calls(text: str, calls: Sequence[ToolCall]) -> str:
    """For a person or a judge to read."""
    lines = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in calls]
    return "\n".join([text, *lines]).strip()


class ReplyReader:
    """Reads a local model's tokens. transformers does the parsing, by a schema that can read back a probe call."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    @property
    def reads_tool_calls(self) -> bool:
        return self._schema is not None

    def read(self, example: Example, ids: Sequence[int], stopped: bool) -> tuple[str, str, tuple[ToolCall, ...]]:
        """The text, the reasoning and the calls."""
        reply = self.encoder.decode(ids[:-1] if stopped else ids)
        reasoning, text = self.encoder.renderer.split_reply(example, reply, stopped)
        if not (example.tools or example.answer.get("tool_calls")) or not self._schema:
            return text, reasoning, ()
        try:
            message = self._parse(self.encoder.decode(ids), example, self._schema)
        except (ValueError, KeyError, TypeError, RecursionError):
            return text, reasoning, (UNREADABLE_CALL,)
        if not (calls := calls_of(message)):
            return text, reasoning, ()
        reasoning = next((message[key].strip() for key in REASONING_KEYS if message.get(key)), reasoning)
        content = (message.get("content") or "").strip().removesuffix(self.encoder.decode(ids[-1:]) * stopped)
        return split_reasoning(content)[1], reasoning, calls

    def expected(self, example: Example) -> tuple[str, tuple[ToolCall, ...]]:
        """The row's own answer, as `read` would give it."""
        if example.answer.get("tool_calls") and not self._schema:
            with suppress(TemplateMismatch):
                return self.encoder.reference(example), ()
        answer = self.encoder.renderer.with_reasoning_apart(example.answer)["content"]
        return split_reasoning(answer)[1], calls_of(example.answer)

    def _parse(self, text: str, example: Example, schema: dict[str, Any]) -> Message:
        prefix = self.encoder.prompt_text(example)
        return dict(self.encoder.tokenizer.parse_response(text, schema, prefix=prefix, tools=example.tools))

    @cached_property
    def _schema(self) -> dict[str, Any] | None:
        """Prefers one that reads the probe as a call and nothing else."""
        readers = []
        for schema in self._candidates():
            with suppress(TemplateMismatch, ValueError, KeyError, TypeError):
                turn = self.encoder.renderer.turn(CALL_PROBE)
                message = self._parse(turn.answer + turn.end, CALL_PROBE, schema)
                if calls_of(message) == calls_of(CALL_PROBE.answer):
                    if not any((message.get(key) or "").strip() for key in ("content", *REASONING_KEYS)):
                        return schema
                    readers.append(schema)
        return next(iter(readers), None)

    def _candidates(self) -> Iterator[dict[str, Any]]:
        """The tokenizer's own, then TRL's, starting with the <tool_call> tags that many templates share."""
        if own := getattr(self.encoder.tokenizer, "response_template", None):
            yield own
        from trl import chat_template_utils

        yield chat_template_utils.qwen3_template
        yield from (
            v for name, v in vars(chat_template_utils).items() if name.endswith("_template") and isinstance(v, dict)
        )
