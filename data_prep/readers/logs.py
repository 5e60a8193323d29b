"""Logged requests and responses: finding the messages inside a prompt's or an answer's value.

A value that wraps no message is the user's own text or JSON, and stays so. One that has an API's keys, in a shape that
isn't known here, is refused.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from data_prep.readers.chat import chat_messages, is_chat, is_message, tool_schemas
from data_prep.readers.parts import is_parts, read_parts
from data_prep.readers.records import BadRow, SetAside, as_text, first_of, parse_cell
from retort.example import Message

REQUEST_WRAPPERS = ("body", "request", "params", "kwargs", "args", "inputBodyJson", "modelInput")
RESPONSE_WRAPPERS = (
    *("choices", "candidates", "generations", "results", "content", "body", "response", "result"),
    *("outputBodyJson", "modelOutput", "output", "message", "messages"),
)
SYSTEM_KEYS = ("system", "systemInstruction", "system_instruction", "instructions")
# Keys that a user's own JSON is unlikely to have.
REQUEST_KEYS = {"max_tokens", "max_gen_len", "textGenerationConfig", "generationConfig", "inferenceConfig"}
REQUEST_KEYS |= {"inputBodyS3Path", "inputContentType", "anthropic_version"}
ENDING_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "completionReason")
RESPONSE_KEYS = {"outputBodyJson", "outputContentType", "usageMetadata", "usage_metadata", "system_fingerprint"}
RESPONSE_KEYS |= {"llm_output", "generation_info", "eval_count", "inputTextTokenCount", *ENDING_KEYS}
CUT_OFF = {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "incomplete", "pause_turn"}
FAILED = {"error", "errored", "failed", "failure", "cancelled", "canceled", "expired", "malformed_function_call"}
BLOCKED = {"content_filter", "content_filtered", "guardrail_intervened", "refusal", "safety", "recitation", "spii"}
BLOCKED |= {"prohibited_content", "blocklist"}
STREAMED = {"chat.completion.chunk", "message_start", "response.created"}
AS_WRITTEN = "If it is JSON for the model to read or write, set data.literal=true"
_BROKEN_CHAT = re.compile(r"""(?s)\s*[\[{].{0,200}?\\?['"]role\\?['"]:\s*\\?['"](?:system|user|assistant)\b""")
_SERVER_EVENTS = re.compile(r'(?:event: [\w.]+\n)?data: \{.*"(?:chat\.completion\.chunk|message_start|candidates)"')
_PYTHON_OBJECT = re.compile(r"(?:ChatCompletion(?:Message)?|ModelResponse|AIMessage|Message)\((?:id|content)=['N]")


@dataclass
class Request:
    messages: list[Message]
    system: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)
    is_complete: bool = False  # it is the body that an API was sent, and not only its messages


def read_request(value: Any, column: str, unused: set[str]) -> Request | None:
    value = _alone(structured(value, column))
    if messages := _as_messages(value, "user", column, unused):
        # Langfuse logs LangChain's tools as messages.
        declared = [m for m in messages if m["role"] == "tool" and m["content"].startswith('{"type": "function", ')]
        tools = tool_schemas([parse_cell(message["content"], "tools") for message in declared])
        return Request([message for message in messages if message not in declared], tools=tools)
    if not isinstance(value, dict):
        return None
    refuse_missing_turns(value)
    if request := read_request(_asked_in(value, column), column, unused):
        settings = value | (value["config"] if isinstance(value.get("config"), dict) else {})  # as Gemini's SDK has it
        tools = [tool for key in ("tools", "functions", "toolConfig") for tool in tool_schemas(settings.get(key))]
        system = system_text(first_of(settings, *SYSTEM_KEYS))
        return Request(request.messages, system, request.tools + tools, is_complete=True)
    inner = (read_request(value[key], column, unused) for key in REQUEST_WRAPPERS if _is_nested(value.get(key)))
    if not (request := next(filter(None, inner), None)) and value.keys() & REQUEST_KEYS:
        raise BadRow(f"{column} holds an API's request with no messages that Retort can read. {AS_WRITTEN}")
    return request


def read_response(value: Any, column: str, unused: set[str]) -> list[Message] | None:
    """Raises SetAside for a response that failed or was cut off."""
    value = _alone(structured(value, column))
    if isinstance(value, str) and _PYTHON_OBJECT.match(value):
        raise BadRow(f"{column} holds a Python object as it prints; log it as JSON, with model_dump()")
    if _is_stream(value):
        raise BadRow(f"{column} holds the chunks of a streamed answer; log the whole message")
    if isinstance(value, list) and value and all(map(_is_choice, value)):
        if len(value) > 1:
            raise BadRow(f"{column} holds {len(value)} answers to one request; give each its own row")
        value = value[0]
    if not isinstance(value, dict):
        if is_chat(value) and isinstance(value[-1], dict):
            refuse_bad_ending(value[-1])
        return _as_messages(value, "assistant", column, unused)
    found, is_from_api = _inside_response(value, column, unused), _is_from_api(value)
    if found is not None or is_from_api:
        refuse_bad_ending(value)
    if found is None and is_from_api:
        if "promptFeedback" in value or value.get("generations") in ([], [[]]) or value.get("choices") == []:
            raise SetAside("failed_request")
        raise BadRow(f"{column} holds an API's response in a shape that Retort doesn't know. {AS_WRITTEN}")
    return found


def is_error(value: Any, request: Request) -> bool:
    """Says whether the reply to a logged request is an error, or nothing."""
    if (value := structured(value, "the answer")) == "null":
        return True
    if not isinstance(value, dict) or is_message(value):
        return False
    status, error = value.get("status_code"), value.get("error")
    if (isinstance(status, int) and status >= 400 and "body" in value) or value.get("object") == "error":
        return True
    if request.is_complete:
        return as_text(value.get("type")) in FAILED or any(key.endswith("error") and value[key] for key in value)
    return isinstance(error, dict) and "message" in error and bool(error.keys() & {"type", "code"})


def refuse_bad_ending(reply: dict[str, Any]) -> None:
    """Raises SetAside if a reply, or the row that holds it, says that it didn't end by itself."""
    details = first_of(reply, "response_metadata", "generation_info")  # LangChain
    ending = as_text(first_of(details if isinstance(details, dict) else reply, *ENDING_KEYS)).lower()
    ending = as_text(reply.get("status")) if reply.get("object") == "response" else ending
    if ending in CUT_OFF:
        raise SetAside("cut_off")
    if ending in FAILED or ending in BLOCKED:
        raise SetAside("failed_request")


def refuse_missing_turns(request: dict[str, Any]) -> None:
    if request.get("previous_response_id"):
        raise BadRow("the request goes on from previous_response_id, so the log lacks its earlier turns")


def system_text(value: Any) -> str:
    said = structured(value, "the system prompt")
    if isinstance(said, dict) and (is_message(said) or said.keys() <= {"parts", "text"}):
        said = first_of(said, "parts", "content") or said
    said = [said] if isinstance(said, dict) else said
    return read_parts(said).text if is_parts(said) else said if isinstance(said, str) else as_text(value or "")


def structured(value: Any, column: str) -> Any:
    """Parses a cell that holds JSON or a Python literal. Other text is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", '"[', '"{')):
        return value
    try:
        return parse_cell(value, column)
    except BadRow as problem:
        if _BROKEN_CHAT.match(value):  # as when a spreadsheet cuts a long cell
            raise BadRow(f"{column} starts as messages do, but {problem}. {AS_WRITTEN}") from problem
        return value


def _asked_in(request: dict[str, Any], column: str) -> Any:
    """Returns a request's messages, or None. Plain text counts only beside a model's name or a system prompt."""
    said = _alone(structured(first_of(request, "messages", "contents", "input", "prompt", "prompts"), column))
    if is_chat(said) or is_message(said):
        return said
    texts = said if isinstance(said, list) else [said]
    is_call = "model" in request or request.keys() & SYSTEM_KEYS or request.keys() == {"prompts"}
    is_plain = is_call and texts and all(isinstance(text, str) for text in texts)
    return [{"role": "user", "content": "".join(texts)}] if is_plain else None


def _inside_response(value: dict[str, Any], column: str, unused: set[str]) -> list[Message] | None:
    if is_message(value):
        messages = chat_messages([value], column, unused)
        return messages if messages[-1]["role"] == "assistant" else None
    is_from_api = _is_from_api(value)
    for key in (key for key in RESPONSE_WRAPPERS if isinstance(value.get(key), list | dict) or key == "body"):
        inner = value.get(key)
        if key == "content" and is_from_api and isinstance(inner, dict):
            inner = inner | {"role": "model"}
        if key == "choices" and isinstance(inner, list) and all(map(_lacks_only_a_role, inner)):
            inner = [choice | {"message": choice["message"] | {"role": "assistant"}} for choice in inner]
        if (is_from_api or not is_parts(inner)) and (found := read_response(inner, column, unused)) is not None:
            return found
    is_chains = column == "outputs" and value.keys() == {"output"}  # LangSmith
    text = first_of(value, "text", "response", "completion", "output") if is_from_api or is_chains else None
    return [{"role": "assistant", "content": text}] if isinstance(text, str) else None


def _as_messages(value: Any, role: str, column: str, unused: set[str]) -> list[Message] | None:
    if is_chat(value) or is_message(value):
        return chat_messages(value if isinstance(value, list) else [value], column, unused)
    # Several bare texts are likelier a list of the user's own, such as tasks or entities.
    is_content = is_parts(value) and (len(value) == 1 or not all("text" in p and "type" not in p for p in value))
    return chat_messages([{"role": role, "content": value}], column, unused) if is_content else None


def _is_from_api(value: dict[str, Any]) -> bool:
    usage = value.get("usage")
    counts_tokens = isinstance(usage, dict) and any("token" in key.lower() for key in usage)
    is_named = value.get("object") == "response" or value.keys() >= {"model", "done"} or "promptFeedback" in value
    return counts_tokens or is_named or bool(value.keys() & RESPONSE_KEYS) or _is_choice(value)


def _is_choice(value: Any) -> bool:
    """One of OpenAI's choices, Gemini's candidates or LangChain's generations."""
    if not isinstance(value, dict) or is_message(value):
        return False
    is_candidate = isinstance(value.get("content"), dict) and is_parts(value["content"].get("parts"))
    return is_candidate or is_message(value.get("message")) or bool(value.keys() & {"generation_info", *ENDING_KEYS})


def _lacks_only_a_role(choice: Any) -> bool:
    return isinstance(choice, dict) and isinstance(choice.get("message"), dict) and "content" in choice["message"]


def _is_stream(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_SERVER_EVENTS.match(value))
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return as_text(first_of(first, "object", "type")) in STREAMED or (first is not value and "candidates" in first)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.startswith(("[", "{")))


def _alone(value: Any) -> Any:
    """LangChain and tracing tools put a call in a batch of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value
