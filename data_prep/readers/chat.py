"""Messages and tools as the usual APIs and data sets write them, in the one shape that chat templates take."""

import re
from typing import Any

from data_prep.readers import marks
from data_prep.readers.parts import (
    TEXT_ONLY,
    Content,
    is_parts,
    kind_of,
    read_call,
    read_content,
    read_parts,
    reasoning_text,
)
from data_prep.readers.records import BadRow, as_text, first_of, parse_cell
from retort.example import Message

MAX_MESSAGES = 1000
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "chatbot", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in aliases}
CONTENT_KEYS = ("content", "value", "parts")
CALL_KEYS = ("tool_calls", "toolcalls", "function_call")
REASONING_KEYS = (*marks.REASONING, "reasoning_details", "thinking_blocks")
READ_KEYS = {"role", "from", "type", "name", "tool_call_id", "refusal", *CONTENT_KEYS, *CALL_KEYS, *REASONING_KEYS}
_LANGCHAIN_TYPE = re.compile(r"(?i)(system|human|ai|tool)(?:Message(?:Chunk)?)?")
_LANGCHAIN_KEYS = READ_KEYS | {"id", "example", "status", "artifact", "response_metadata", "usage_metadata", "parsed"}
_LANGCHAIN_KEYS |= {"invalid_tool_calls", "tool_call_chunks", "chunk_position"}


def chat_messages(value: Any, column: str, unused: set[str]) -> list[Message]:
    """Reads a list of messages, and adds to `unused` the keys that it passed over."""
    if isinstance(value, str) and value.lstrip().startswith("Human:"):  # as in Anthropic's preference data
        _, *turns = re.split(r"(?:\A\s*|\n\n)(Human|Assistant): ?", value)
        value = [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]
    messages: list[Message] = []
    continues = False
    for given in _objects(value, column):
        if is_item := _is_item(given):
            new = _from_content("assistant", read_parts([given]))
        else:
            given = _flattened(given)
            if is_item := given.get("channel") == "analysis":  # gpt-oss's reasoning
                given = {"role": "assistant", "content": "", "reasoning": given.get("content")}
            new = _messages(given)
            others = (key for key in given.keys() - READ_KEYS if given[key] and not _is_mark(given, key))
            unused.update(f"{column}[].{key}" for key in others)
        # OpenAI's Responses API gives a turn's reasoning, text and calls as an item each.
        if messages and new and messages[-1]["role"] == new[0]["role"] == "assistant" and (is_item or continues):
            new[0] = joined(messages.pop(), new[0])
        messages, continues = [*messages, *new], is_item
    return messages


def is_message(value: Any) -> bool:
    """Says whether this has a known speaker and something said. Other JSON may have a role, such as admin."""
    if not isinstance(value, dict):
        return False
    given = _flattened(value)
    is_silent = given.get("role") == "assistant" and given.keys() <= {"role", "refusal", "annotations", *REASONING_KEYS}
    keys = ["content", "parts", *CALL_KEYS, *["value"] * ("from" in given)]
    keys += ["value", "text", "message"] if _speaker(given) in ("user", "assistant", "chatbot") else []
    return is_silent or (_speaker(given) in _ROLE_OF and any(key in given for key in keys))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(is_message(item) or _is_api_item(item) for item in value)


def joined(first: Message, second: Message) -> Message:
    """Returns one assistant turn that holds both."""
    keys = [key for key in ("content", "reasoning_content", "tool_calls") if key in first and key in second]
    return first | second | {key: first[key] + second[key] for key in keys}


def history_messages(value: Any, unused: set[str]) -> list[Message]:
    """Alpaca's earlier turns: [[prompt, answer], …]."""
    pairs = _list(value, "history")
    if all(isinstance(pair, dict) for pair in pairs):
        return chat_messages(pairs, "history", unused)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BadRow("history must be a list of [prompt, answer] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": as_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def tool_schemas(value: Any) -> list[dict[str, Any]]:
    value = parse_cell(value, "tools")
    if isinstance(value, dict) and value.keys() & {"tools", "functionCallingConfig"}:  # a toolConfig
        value = value.get("tools")
    functions: list[Any] = []
    for tool in _objects(value, "tools"):
        if declared := first_of(tool, "functionDeclarations", "function_declarations"):
            functions += map(_with_json_types, _objects(declared, "tools"))
        elif "cachePoint" not in tool:
            functions.append(first_of(tool, "function", "toolSpec") or tool)
    return [{"type": "function", "function": _function(function)} for function in functions]


def _function(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise BadRow("each tool must be a function with a name")
    function = {}
    for key, value in given.items():
        if key in ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema"):
            function["parameters"] = value["json"] if isinstance(value, dict) and set(value) == {"json"} else value
        elif key not in ("type", "cache_control"):
            function[key] = value
    return function


def _with_json_types(schema: Any) -> Any:
    """Gemini writes OBJECT for JSON Schema's object."""
    if isinstance(schema, dict):
        return {k: v.lower() if k == "type" and isinstance(v, str) else _with_json_types(v) for k, v in schema.items()}
    return list(map(_with_json_types, schema)) if isinstance(schema, list) else schema


def _messages(given: dict[str, Any]) -> list[Message]:
    """One message, or several where it holds tools' results."""
    if (speaker := _speaker(given)) not in _ROLE_OF:
        raise BadRow(f"a message's role is missing, or is not one of {', '.join(_ROLE_OF)}")
    role, said = _ROLE_OF[speaker], first_of(given, *CONTENT_KEYS, "refusal")
    calls = said if speaker == "function_call" else next(filter(None, map(given.get, CALL_KEYS)), None)
    if not calls and not any(key in given for key in (*CONTENT_KEYS, "refusal")):
        raise BadRow("a message has no content")
    if media := next((key for key in given if given[key] and (marks.MEDIA.fullmatch(key) or key == "files")), None):
        raise BadRow(f"a message has {media}; {TEXT_ONLY}")
    said = [said] if said is given.get("parts") and isinstance(said, dict) else said
    if speaker == "function_call":
        content = Content()
    elif isinstance(said, list) and ("parts" in given or any(kind_of(part) == "result" for part in said)):
        content = read_parts(said)
    else:
        content = read_content(said, is_result=role == "tool")
    content.calls = content.calls or [read_call(call) for call in _objects(calls, "a tool call", lone=True)]
    thoughts = (reasoning_text(given.get(key)) for key in REASONING_KEYS)
    content.reasoning = content.reasoning or next(filter(None, thoughts), "")
    about: Message = {key: as_text(given[key]) for key in ("name", "tool_call_id") if given.get(key)}
    about |= {"weight": 0} if marks.is_marked_untrained(given) and role == "assistant" else {}
    return _from_content(role, content, about)


def _from_content(role: str, content: Content, about: Message | None = None) -> list[Message]:
    if content.results and not (content.text or content.calls):
        return content.results
    message: Message = {"role": role, "content": content.text}
    message |= {"tool_calls": content.calls} if content.calls else {}
    message |= {"reasoning_content": content.reasoning} if content.reasoning else {}
    if content.results and role == "assistant":
        raise BadRow("an answer holds a tool's result, which the model didn't write; give that its own message")
    return [*content.results, message | (about or {})]


def _speaker(given: dict[str, Any]) -> str:
    if speaker := given.get("role") or given.get("from"):
        return as_text(speaker).strip().casefold()
    if (kind := _LANGCHAIN_TYPE.fullmatch(as_text(given.get("type")))) and given.keys() <= _LANGCHAIN_KEYS:
        return kind[1].lower()
    return "user" if given.keys() == {"parts"} and is_parts(given["parts"]) else ""  # Gemini's only turn needs no role


def _is_mark(given: dict[str, Any], key: str) -> bool:
    """A rating or a label that isn't a thumbs down goes unused."""
    return marks.kind_of_mark(key) not in (None, "label") or marks.is_marked_untrained({key: given[key]})


def _is_item(given: dict[str, Any]) -> bool:
    return "role" not in given and "type" in given and kind_of(given) in ("reasoning", "call", "result")


def _is_api_item(value: Any) -> bool:
    return isinstance(value, dict) and _is_item(value) and "call_id" in value


def _flattened(message: dict[str, Any]) -> dict[str, Any]:
    """Lowers the keys' case, and lifts the fields that LangChain nests."""
    if "lc" in message and isinstance(message.get("kwargs"), dict):
        path = message.get("id")
        message = {"type": path[-1] if isinstance(path, list) and path else None} | message["kwargs"]
    elif message.keys() == {"type", "data"} and isinstance(message["data"], dict):
        message = message["data"] | {"type": message["type"]}
    own = {str(key).strip().casefold(): value for key, value in message.items()}
    more = own.pop("additional_kwargs", None)
    return own | {key: value for key, value in more.items() if not own.get(key)} if isinstance(more, dict) else own


def _list(value: Any, what: str, lone: bool = False) -> list[Any]:
    if (value := parse_cell(value, what)) is None:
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
