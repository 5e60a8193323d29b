"""OpenAI's and ShareGPT's messages and tools, in the one shape that chat templates take."""

from typing import Any

from data_prep.records import BadRow, as_text, parse_json
from retort.example import Message

MAX_MESSAGES = 1000
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in aliases}


def chat_messages(value: Any, column: str) -> list[Message]:
    return [_message(_lowered(message)) for message in _objects(value, column)]


def history_messages(value: Any) -> list[Message]:
    """Alpaca's earlier turns: [[prompt, answer], …]."""
    pairs = _list(value, "history")
    if all(isinstance(pair, dict) for pair in pairs):
        return chat_messages(pairs, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("history must be a list of [prompt, answer] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": as_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def tool_schemas(value: Any) -> list[dict[str, Any]] | None:
    functions = [tool.get("function", tool) for tool in _objects(value, "tools")]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise BadRow("each tool must be a function with a name")
    without_type = [{key: item for key, item in function.items() if key != "type"} for function in functions]
    return [{"type": "function", "function": function} for function in without_type] or None


def _message(given: dict[str, Any]) -> Message:
    speaker = as_text(given.get("role") or given.get("from")).strip().casefold()
    if speaker not in _ROLE_OF:
        raise BadRow(f"a message's role is missing, or is not one of {', '.join(_ROLE_OF)}")
    content = given.get("content", given.get("value"))
    calls = content if speaker == "function_call" else given.get("tool_calls") or given.get("function_call")
    if not calls and "content" not in given and "value" not in given:
        raise BadRow("a message has no content")
    text = "" if speaker == "function_call" else _content(content, speaker)
    message: Message = {"role": _ROLE_OF[speaker], "content": text}
    if calls:
        message["tool_calls"] = [_call(call) for call in _objects(calls, "a tool call", lone=True)]
    message |= {key: as_text(given[key]) for key in ("name", "tool_call_id", "reasoning_content") if given.get(key)}
    if given.get("weight") not in (None, 0, 1):
        raise BadRow("a message's weight must be 0 or 1")
    return message | ({"weight": 0} if given.get("weight") == 0 else {})


def _content(value: Any, speaker: str) -> str:
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if not is_parts:
        return as_text(value)
    if all(isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    if _ROLE_OF[speaker] == "tool":  # a result that merely looks like parts
        return as_text(value)
    raise BadRow("a message has a part that is not text, such as an image; Retort trains on text only")


def _call(given: dict[str, Any]) -> dict[str, Any]:
    function = given.get("function", given)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    # Templates write arguments as JSON, so OpenAI's string would be quoted twice.
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = parse_json(arguments, "a tool call's arguments") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments must be a JSON object")
    identified = {"id": given["id"]} if given.get("id") else {}
    return identified | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _list(value: Any, what: str, lone: bool = False) -> list[Any]:
    if isinstance(value, str):  # a table's cell, or ShareGPT's tools
        value = parse_json(value, what) if value.strip() else None
    if value is None:
        return []
    if lone and isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list")
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"{what} is over the limit of {MAX_MESSAGES:,} entries")
    return value


def _objects(value: Any, what: str, lone: bool = False) -> list[dict[str, Any]]:
    items = _list(value, what, lone)
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} must be a list of objects")
    return items


def _lowered(message: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().casefold(): value for key, value in message.items()}
