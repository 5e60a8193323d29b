"""Checking that a chat template shows every piece of a row: text, reasoning, tools, and each call's arguments."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from retort.example import Example, Message
from retort.reasoning import split_reasoning
from retort.tokenization.rendering import Renderer, TemplateMismatch

# Templates such as SmolLM3's take these out of a message, and act on them.
_SWITCHES = re.compile(r"/(?:no_)?think\b|/system_override\b")


class OmissionCheck:
    """Renders the row with a marker in place of each piece, since a short piece may appear by chance.

    What a template leaves out follows from the row's shape, so each shape is rendered once.
    """

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._sound_shapes: set[tuple[Any, ...]] = set()

    def check(self, example: Example, prompt: str, answer: str | None = None) -> None:
        """Raises TemplateMismatch, naming the piece. Without `answer`, only the prompt is checked."""
        last = self.renderer.with_reasoning_apart(example.answer)
        shape = (len(example.tools or ()), answer is not None and _shape(last), *map(_shape, example.prompt))
        if shape not in self._sound_shapes:
            self._refuse_missing(replace(example, messages=[*example.prompt, last]), answer is not None)
            self._sound_shapes.add(shape)
        texts = [(message, prompt) for message in example.prompt if message["role"] != "assistant"]
        for message, rendered in texts if answer is None else [*texts, (last, answer)]:
            if not _is_verbatim(message["content"], rendered):
                raise TemplateMismatch(f"alters the text of the {message['role']} message", example)

    def _refuse_missing(self, example: Example, with_answer: bool) -> None:
        markers = _Markers()
        tools = [markers.tool(tool) for tool in example.tools or ()]
        messages = [markers.message(message, is_answer=False) for message in example.prompt]
        answer = markers.message(example.answer, is_answer=True) if with_answer else example.answer
        marked = Example(example.id, [*messages, answer], tools or None)
        text = self.renderer.prompt(marked)
        if with_answer and not any(markers.missing_from(text, in_answer=False)):
            text += self.renderer.turn(marked).answer
        for piece in (*markers.missing_from(text, in_answer=False), *markers.missing_from(text, in_answer=True)):
            is_about_tools = piece in ("the tools", "the tool call")
            raise TemplateMismatch("can't render tools" if is_about_tools else f"leaves out {piece}", example)


class _Markers:
    """Replaces the pieces of a row with markers, and remembers what each stands for."""

    def __init__(self) -> None:
        self._pieces: dict[str, tuple[str, bool]] = {}

    def missing_from(self, text: str, *, in_answer: bool) -> Iterator[str]:
        return (piece for marker, (piece, place) in self._pieces.items() if place == in_answer and marker not in text)

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        piece = f"the tool {tool['function']['name']}" if self._pieces else "the tools"
        return tool | {"function": tool["function"] | {"name": self._mark(piece, False)}}

    def message(self, message: Message, *, is_answer: bool) -> Message:
        """An earlier answer's reasoning, and its text beside a call, are the template's to drop."""
        marked, calls = dict(message), message.get("tool_calls", ())
        if calls:
            marked["tool_calls"] = [self._call(call, n, len(calls), is_answer) for n, call in enumerate(calls, 1)]
        if _text_of(message) and (is_answer or not calls):
            piece = "the text beside a tool call" if calls else f"the {message['role']} message"
            marked["content"] = self._mark(piece, is_answer)
        if message.get("reasoning_content", "").strip() and is_answer:
            marked["reasoning_content"] = self._mark("the reasoning", is_answer)
        return marked

    def _call(self, call: dict[str, Any], number: int, calls: int, is_answer: bool) -> dict[str, Any]:
        piece = "the tool call" if number == 1 else f"tool call {number} of the {calls} in one turn"
        name = self._mark(piece, is_answer)
        arguments = {key: self._mark(f"an argument of {piece}", is_answer) for key in call["function"]["arguments"]}
        return call | {"function": {"name": name, "arguments": arguments}}

    def _mark(self, piece: str, is_answer: bool) -> str:
        self._pieces[marker := f"Zq7piece{len(self._pieces)}x"] = piece, is_answer
        return marker


def _text_of(message: Message) -> str:
    return split_reasoning(message["content"])[1] if message["role"] == "assistant" else str(message["content"].strip())


def _shape(message: Message) -> tuple[Any, ...]:
    calls = [len(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["role"], bool(_text_of(message)), bool(message.get("reasoning_content")), *calls


def _is_verbatim(text: str, rendered: str) -> bool:
    if text.strip() in rendered:
        return True
    pieces = (piece.strip() for piece in _SWITCHES.split(text))
    return all(piece in rendered or json.dumps(piece, ensure_ascii=False)[1:-1] in rendered for piece in pieces)
