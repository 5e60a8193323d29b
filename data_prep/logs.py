"""Logged requests and responses: finding the messages inside a prompt's or an answer's value.

Each function returns None for a value that wraps no message. That is the user's own text or JSON, and stays so.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from data_prep.chat import chat_messages, is_chat, is_message, tool_schemas
from data_prep.parts import is_parts, read_parts
from data_prep.records import BadRow, SetAside, as_text, first_of, parse_cell
from retort.example import Message

REQUEST_WRAPPERS = ("body", "request", "params", "kwargs", "inputBodyJson", "modelInput")
RESPONSE_WRAPPERS = ("body", "response", "result", "outputBodyJson", "modelOutput", "output", "message", "messages")
SYSTEM_KEYS = ("system", "systemInstruction", "system_instruction", "instructions")
CUT_OFF = {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "incomplete"}
FAILED = {"content_filter", "content_filtered", "guardrail_intervened", "safety", "recitation", "error", "failed"}
FAILED |= {"prohibited_content", "blocklist", "spii", "malformed_function_call", "cancelled"}
ENDING_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
# Only an API's reply has these.
REPLY_KEYS = {"outputBodyJson", "outputContentType", "usageMetadata", "system_fingerprint", "promptFeedback"}
STREAMED = {"chat.completion.chunk", "message_start", "response.created"}
_BROKEN_CHAT = re.compile(r"""(?s)\s*[\[{].{0,200}?\\?['"]role\\?['"]:\s*\\?['"](?:system|user|assistant)\b""")


@dataclass
class Request:
    messages: list[Message]
    system: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)
    is_whole: bool = False  # it is the body that an API was sent, and not only its messages


def read_request(value: Any, column: str, unused: set[str]) -> Request | None:
    value = _structured(value, column)
    if messages := _as_messages(value, "user", column, unused):
        # Langfuse logs LangChain's tools as messages.
        declared = [m for m in messages if m["role"] == "tool" and m["content"].startswith('{"type": "function", ')]
        tools = tool_schemas([parse_cell(message["content"], "tools") for message in declared])
        return Request([message for message in messages if message not in declared], tools=tools)
    if not isinstance(value, dict):
        return None
    if value.get("previous_response_id"):
        raise BadRow("the request goes on from previous_response_id, so the log lacks its earlier turns")
    said = first_of(value, "messages", "contents", "input", "prompt")
    if isinstance(said, str) and "model" in value and not is_chat(_structured(said, column)):
        said = [{"role": "user", "content": said}]
    said = said[0] if isinstance(said, list) and len(said) == 1 and is_chat(said[0]) else said  # LangChain's batch
    if is_chat(_structured(said, column)) and (request := read_request(said, column, unused)):
        settings = value | (value["config"] if isinstance(value.get("config"), dict) else {})  # as Gemini's SDK has it
        tools = [tool for key in ("tools", "functions", "toolConfig") for tool in tool_schemas(settings.get(key))]
        system = system_text(first_of(settings, *SYSTEM_KEYS))
        return Request(request.messages, system, request.tools + tools, is_whole=True)
    inner = (read_request(value[key], column, unused) for key in REQUEST_WRAPPERS if _is_nested(value.get(key)))
    return next(filter(None, inner), None)


def read_response(value: Any, column: str, unused: set[str]) -> list[Message] | None:
    """Raises SetAside for a response that failed or was cut off."""
    value = _structured(value, column)
    if isinstance(value, list) and value and all(map(_is_choice, value)):
        if len(value) > 1:
            raise BadRow(f"{column} holds {len(value)} answers to one request; give each its own row")
        value = value[0]
    if _is_stream(value):
        raise BadRow(f"{column} holds the chunks of a streamed answer; log the whole message")
    if not isinstance(value, dict):
        if is_chat(value) and isinstance(value[-1], dict):
            refuse_bad_ending(value[-1])
        return _as_messages(value, "assistant", column, unused)
    found = _inside_response(value, column, unused)
    if found is not None or _is_choice(value) or value.get("object") == "response":
        refuse_bad_ending(value)
    if found is None and (value.keys() & REPLY_KEYS or _is_choice(value)):
        if value.keys() & {"promptFeedback", *ENDING_KEYS} or first_of(value, "outputBodyJson", "candidates") is None:
            raise SetAside("failed_request")
        raise BadRow(f"{column} holds an API's response in a shape that Retort doesn't know")
    return found


def is_error(value: Any, request: Request) -> bool:
    """Says whether the reply to a logged request is an API's error."""
    value = _structured(value, "the answer")
    if not isinstance(value, dict):
        return False
    status, error = value.get("status_code"), value.get("error")
    if isinstance(status, int) and status >= 400 and "body" in value:
        return True
    is_detailed = isinstance(error, dict) and "message" in error and bool(error.keys() & {"type", "code"})
    return is_detailed or (request.is_whole and bool(error) and len(value) == 1)


def refuse_bad_ending(reply: dict[str, Any]) -> None:
    """Raises SetAside if a reply, or the row that holds it, says that it didn't end by itself."""
    details = reply.get("response_metadata")  # LangChain
    ending = as_text(first_of(details if isinstance(details, dict) else reply, *ENDING_KEYS)).lower()
    ending = as_text(reply.get("status")) if reply.get("object") == "response" else ending
    if ending in CUT_OFF | FAILED:
        raise SetAside("cut_off" if ending in CUT_OFF else "failed_request")


def system_text(value: Any) -> str:
    said = _structured(value, "the system prompt")
    if isinstance(said, dict) and (is_message(said) or said.keys() <= {"parts", "text"}):
        said = first_of(said, "parts", "content") or said
    said = [said] if isinstance(said, dict) else said
    return read_parts(said).text if is_parts(said) else said if isinstance(said, str) else as_text(value or "")


def _inside_response(value: dict[str, Any], column: str, unused: set[str]) -> list[Message] | None:
    if is_message(value):
        messages = chat_messages([value], column, unused)
        return messages if messages[-1]["role"] == "assistant" else None
    if _is_choice(value) and isinstance(value.get("text"), str) and "message" not in value:
        return [{"role": "assistant", "content": value["text"]}]
    for key in ("choices", "candidates", "generations", "content", *RESPONSE_WRAPPERS):
        inner = value.get(key)
        inner = inner[0] if key == "generations" and isinstance(inner, list) and len(inner) == 1 else inner
        if key == "content" and _is_choice(value) and isinstance(inner, dict):
            inner = inner | {"role": "model"}
        is_bare = (
            isinstance(inner, list) and is_parts(inner) and "type" not in inner[0]
        )  # as in the user's own {"content": [{"text": …}]}
        if _is_nested(inner) and not is_bare and (found := read_response(inner, column, unused)) is not None:
            return found
    return None


def _as_messages(value: Any, role: str, column: str, unused: set[str]) -> list[Message] | None:
    if is_chat(value) or is_message(value):
        return chat_messages(value if isinstance(value, list) else [value], column, unused)
    return chat_messages([{"role": role, "content": value}], column, unused) if is_parts(value) else None


def _is_choice(value: Any) -> bool:
    """One of OpenAI's choices, or of Gemini's candidates."""
    if not isinstance(value, dict) or is_message(value):
        return False
    is_candidate = isinstance(value.get("content"), dict) and "parts" in value["content"]
    has_ending = bool(value.keys() & {"finish_reason", "finishReason"})
    return (
        is_candidate or is_message(value.get("message")) or (has_ending and bool(value.keys() & {"index", "content"}))
    )


def _is_stream(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and as_text(first_of(first, "object", "type")) in STREAMED


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.startswith(("[", "{")))


def _structured(value: Any, column: str) -> Any:
    """Parses a cell that holds JSON or a Python literal. Other text is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", '"[', '"{')):
        return value
    try:
        return parse_cell(value, column)
    except BadRow as problem:
        if _BROKEN_CHAT.match(value):  # as when a spreadsheet cuts a long cell
            raise BadRow(f"{column} starts as messages do, but {problem}") from problem
        return value
