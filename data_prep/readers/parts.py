"""A message's content as a list of parts, in the shapes of OpenAI, Anthropic, Gemini, Bedrock and tracing tools."""

from dataclasses import dataclass, field
from typing import Any

from data_prep.readers.marks import is_marked_untrained
from data_prep.readers.records import BadRow, as_text, first_of, parse_json
from retort.example import Message

# A part's kind is its `type`, or else the name of its one main key. Both are compared in lower case, without _ and -.
KINDS = {
    "text": ("text", "inputtext", "outputtext", "refusal", "summarytext", "reasoningtext", "reasoning.text"),
    "reasoning": ("thinking", "reasoning", "reasoningcontent", "reasoning.summary"),
    "call": ("tooluse", "toolcall", "functioncall"),
    "result": ("toolresult", "functionresponse", "functioncalloutput", "toolcallresponse"),
    "media": (
        *("image", "imageurl", "inputimage", "audio", "inputaudio", "video", "videourl"),
        *("file", "inputfile", "document", "inlinedata", "filedata"),
    ),
    "nothing": ("cachepoint", "redactedthinking", "reasoning.encrypted"),
}
_KIND_OF = {name: kind for kind, names in KINDS.items() for name in names}
# What APIs put beside a part's text. With any other key, a bare list is the user's own JSON.
TEXT_KEYS = {"type", "text", "cachecontrol", "citations", "annotations", "logprobs", "thought", "thoughtsignature"}
MEDIA_KEYS = {"source", "data", "fileuri", "mimetype", "url"}
TEXT_ONLY = "Retort trains on text only"


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tool messages, which some APIs put in a user's turn


def kind_of(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    if isinstance(part.get("type"), str):
        return _KIND_OF.get(_folded(part["type"]))
    return next((_KIND_OF[_folded(key)] for key in _filled(part) if _folded(key) in _KIND_OF), None)


def is_parts(value: Any) -> bool:
    """Says whether a value outside any message is a list of parts, and not JSON that the user means as text."""
    if not isinstance(value, list) or not value or not all(map(kind_of, value)):
        return False
    texts = [part for part in value if kind_of(part) == "text"]
    return all(map(_is_as_apis_write, texts or value))


def read_content(value: Any, *, is_result: bool = False) -> Content:
    """Reads a message's content. What isn't parts is kept as JSON text, as is a tool's result that only looks so."""
    if isinstance(value, dict) and "content_type" in value and isinstance(value.get("parts"), list):  # ChatGPT's export
        return read_parts(value["parts"])
    if isinstance(value, dict) and "type" in value and not is_result and is_parts([value]):
        return read_parts([value])
    if value == [] or is_parts(value):
        return read_parts(value)
    if not isinstance(value, list):
        return Content(as_text(value))
    kinds, is_typed = set(map(kind_of, value)), all(isinstance(part, dict) and "type" in part for part in value)
    holds_parts = (is_typed and kinds != {None}) or any(is_parts([part]) for part in value)
    return read_parts(value) if holds_parts and (kinds == {"text"} or not is_result) else Content(as_text(value))


def read_parts(parts: list[Any]) -> Content:
    content, thoughts = Content(), []
    for part in parts:
        kind, body = ("text", {"text": part}) if isinstance(part, str) else (kind_of(part), part)
        if kind is None:
            raise BadRow(f"a message has a part that is not text, a tool call or a tool's result; {TEXT_ONLY}")
        if kind == "media":
            raise BadRow(f"a message has a picture, a sound or a file; {TEXT_ONLY}")
        if is_marked_untrained(body):
            raise BadRow("a part of a message is marked not to be trained; only a whole turn can be")
        if kind == "text" and not body.get("thought"):
            content.text += as_text(first_of(body, "text", "content", "refusal"))
        elif kind in ("text", "reasoning"):
            thoughts.append(reasoning_text(body))
        elif kind == "call":
            content.calls.append(read_call(_body(body)))
        elif kind == "result":
            content.results.append(_result(_body(body)))
    content.reasoning = "\n\n".join(filter(None, thoughts))
    return content


def reasoning_text(value: Any) -> str:
    """Finds the text in reasoning, however deeply an API nests it."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(reasoning_text, value)))
    if isinstance(value, dict):
        keys = ("thinking", "text", "reasoningContent", "reasoningText", "reasoning", "content", "summary")
        return next(filter(None, (reasoning_text(value.get(key)) for key in keys)), "")
    return value if isinstance(value, str) else ""


def read_call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(name := first_of(function, "name", "toolName"), str):
        raise BadRow("a tool call has no name")
    # Templates write arguments as JSON, so OpenAI's string would be quoted twice.
    arguments = first_of(function, "arguments", "parameters", "input", "args") or {}
    arguments = parse_json(arguments, "a tool call's arguments") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments must be a JSON object")
    identified = {"id": _call_id(given)} if _call_id(given) else {}
    return identified | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _is_as_apis_write(part: dict[str, Any]) -> bool:
    """A user's own JSON may have a type such as file, or a key such as text."""
    kind, keys = kind_of(part), set(map(_folded, _filled(part)))
    if kind == "text":
        return isinstance(part.get("text"), str) and keys <= TEXT_KEYS
    if "type" not in part:
        body = _body(part)
        is_described = kind != "media" or (isinstance(body, dict) and bool(set(map(_folded, body)) & MEDIA_KEYS))
        return isinstance(body, dict) and len(keys - TEXT_KEYS) == 1 and is_described
    if kind == "media":
        return any(isinstance(part.get(key), dict) for key in ("source", part["type"])) or "image_url" in part
    return kind == "nothing" or bool(_call_id(part)) or "thinking" in part


def _result(given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadRow("a tool's result must be an object")
    value = first_of(given, "content", "response", "output", "result")
    if isinstance(value, list) and all(isinstance(part, dict) and set(part) == {"json"} for part in value):  # Bedrock
        value = "".join(as_text(part["json"]) for part in value)
    about = {"name": first_of(given, "name", "toolName"), "tool_call_id": _call_id(given)}
    text = read_content(value, is_result=True).text
    return {"role": "tool", "content": text} | {key: as_text(item) for key, item in about.items() if item}


def _call_id(given: dict[str, Any]) -> Any:
    return first_of(given, "call_id", "tool_use_id", "toolUseId", "toolCallId", "id")


def _body(part: dict[str, Any]) -> Any:
    """Returns what a part holds: itself if it has a type, or else the value of its main key."""
    return part if "type" in part else next(part[key] for key in _filled(part) if _folded(key) in _KIND_OF)


def _filled(part: dict[str, Any]) -> list[str]:
    """SDKs write every field of a part, most of them null."""
    return [key for key, value in part.items() if value is not None]


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
