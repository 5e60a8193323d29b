"""From a record's columns to an Example, in whichever of the usual formats it comes."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from data_prep import logs, marks
from data_prep.chat import chat_messages, history_messages, joined, tool_schemas
from data_prep.columns import Columns, unknown_columns
from data_prep.parts import TEXT_ONLY
from data_prep.records import BadRow, SetAside, as_text, column_key, parse_cell
from retort.example import Example, Message

# What a formula leaves in a cell when it fails, in Excel's commoner languages, Google Sheets and LibreOffice.
SPREADSHEET_ERROR = re.compile(
    r"#(?:N/[ABD]|NV|GETTING_DATA|¿?(?:NAME|NOM|NOMBRE|NOME|NAAM)\?|¡?(?:DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD"
    r"|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR|WERT|BEZUG|ZAHL|VALEUR|VALORE?|RIF|WAARDE)!)|Err:5\d\d"
)


@dataclass
class Reading:
    example: Example
    columns: Columns  # those that this row did use
    unused: set[str] = field(default_factory=set)  # keys inside its messages


def read_row(row_id: str, fields: dict[str, Any], columns: Columns) -> Reading:
    """Raises BadRow for a row that can't be read, and SetAside for one that holds no answer to learn."""
    _refuse_media(fields, columns)
    if any(_is_error_cell(fields[name]) for name in (*columns.prompt, *columns.completion, columns.system) if name):
        raise SetAside("spreadsheet_error")
    logs.refuse_bad_ending({name: fields[name] for name in columns.spare})
    columns, unused = _as_filled(fields, columns), set[str]()
    request, is_logged = _request(fields, columns, unused)
    answer, is_reply = _answer(fields, columns, request if is_logged else None, unused)
    if columns.chat and not _adds_an_answer(request.messages, answer):
        answer, columns = [], replace(columns, completion=())
    if is_reply and not columns.system and "instructions" in columns.spare:  # a stored response of OpenAI's
        columns = replace(columns, system="instructions")

    history = history_messages(fields[columns.history], unused) if columns.history else []
    messages = _with_answer([*history, *request.messages], answer, columns, is_reply)
    for system in (request.system, logs.system_text(fields[columns.system]) if columns.system else ""):
        messages = _with_system(messages, system)
    if columns.reasoning and messages and messages[-1]["role"] == "assistant":
        messages[-1] = {"reasoning_content": fields[columns.reasoning]} | messages[-1]
    tools = request.tools or [tool for name in columns.tools for tool in tool_schemas(fields[name])]
    used = columns.used
    meta = {name: value for name, value in fields.items() if name not in used}
    return Reading(Example(row_id, messages, tools or None, meta), columns, unused)


def _refuse_media(fields: dict[str, Any], columns: Columns) -> None:
    for name in (*columns.spare, *columns.prompt, *columns.completion):
        is_named_so = name in columns.spare and column_key(name) in marks.MEDIA
        if fields[name] in (marks.MEDIA_CELL, [marks.MEDIA_CELL]) or (
            is_named_so and as_text(fields[name] or "").strip() not in ("", "[]")
        ):
            raise BadRow(
                f"its column {name} holds pictures, sounds or files, which the model would never see; {TEXT_ONLY}. "
                f"If the answers don't depend on them, set data.ignore={name}"
            )


def _is_error_cell(value: Any) -> bool:
    return isinstance(value, str) and bool(SPREADSHEET_ERROR.fullmatch(value.strip()))


def _as_filled(fields: dict[str, Any], columns: Columns) -> Columns:
    """Prose in a column called History or Tools, or a setting in one called reasoning, is just another column."""

    def is_prose(name: str) -> bool:
        return isinstance(fields[name], str) and fields[name].lstrip()[:1] not in ("", "[", "{")

    thought = fields[columns.reasoning] if columns.reasoning else None
    is_thought = isinstance(thought, str) and not marks.REASONING_SETTING.fullmatch(thought.strip())
    return replace(
        columns,
        history=None if columns.history and is_prose(columns.history) else columns.history,
        tools=tuple(name for name in columns.tools if not is_prose(name)),
        reasoning=columns.reasoning if is_thought else None,
    )


def _request(fields: dict[str, Any], columns: Columns, unused: set[str]) -> tuple[logs.Request, bool]:
    """Returns the row's prompt or chat, and whether it came as messages."""
    if columns.chat:
        return logs.Request(chat_messages(fields[columns.chat], columns.chat, unused)), True
    filled = [name for name in columns.prompt if as_text(fields[name]).strip()]
    for name in filled:
        if request := logs.read_request(fields[name], name, unused):
            if len(filled) > 1:
                other = next(other for other in filled if other != name)
                raise BadRow(f"{name} holds messages, which can't be joined with {other}")
            # Answers inside the prompt are context, not lessons.
            request.messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in request.messages]
            return request, True
        if name in columns.guessed:
            raise unknown_columns(list(fields))
    return logs.Request([_as_message("user", [fields[name] for name in filled])]), False


def _answer(
    fields: dict[str, Any], columns: Columns, logged: logs.Request | None, unused: set[str]
) -> tuple[list[Message], bool]:
    """Returns the messages of the answer's columns, and whether they came as messages."""
    filled = {name: fields[name] for name in columns.completion if as_text(fields[name]).strip()}
    for name, value in filled.items():
        if logged and logs.is_error(value, logged):
            raise SetAside("failed_request")
        if (messages := logs.read_response(value, name, unused)) is not None:
            if len(filled) > 1:
                raise BadRow(f"{name} holds messages, which can't be joined with another column")
            return messages, True
        if name in columns.guessed:
            if not columns.chat:
                raise unknown_columns(list(fields))
            return [], False
        # An export that wrote its prompt as JSON text has quoted a plain answer too.
        is_quoted = logged and isinstance(value, str) and re.fullmatch(r'"(?:[^"\\\n]|\\.)*"', value)
        if is_quoted and any(isinstance(fields[asked], str) for asked in columns.prompt):
            filled[name] = parse_cell(value, name)
    return [_as_message("assistant", list(filled.values()))], False


def _as_message(role: str, values: list[Any]) -> Message:
    return {"role": role, "content": "\n\n".join(map(as_text, values))}


def _adds_an_answer(chat: list[Message], answer: list[Message]) -> bool:
    """Says whether a column beside a chat is its last turn. It may instead repeat that turn, or its final result."""
    if not answer or not (answer[-1]["content"].strip() or answer[-1].get("tool_calls")):
        return False
    if not chat or chat[-1]["role"] != "assistant":
        return True
    is_repeat = answer[-1]["content"].strip() in chat[-1]["content"]
    return not (is_repeat and answer[-1].get("tool_calls") in (None, chat[-1].get("tool_calls")))


def _with_answer(asked: list[Message], answer: list[Message], columns: Columns, is_reply: bool) -> list[Message]:
    if answer and answer[0]["role"] != "assistant":  # it may repeat the whole conversation
        said, repeated = (
            [(m["role"], m["content"]) for m in part if m["role"] != "system"] for part in (asked, answer)
        )
        if repeated[: len(said)] != said:
            raise BadRow(
                f"{columns.completion[0]} holds a conversation that doesn't start with the prompt. "
                "If the model should write that JSON, put it as text in an assistant message"
            )
        own_system = [m for m in answer[:1] if m["role"] == "system" and asked[0]["role"] != "system"]
        return [*own_system, *asked, *[m for m in answer if m["role"] != "system"][len(said) :]]
    if not (answer and asked and asked[-1]["role"] == "assistant" and (answer[0]["content"] or is_reply)):
        return [*asked, *answer]
    if is_reply and not columns.chat:  # the request began the answer, as Anthropic's API allows
        begun = {key: value for key, value in asked[-1].items() if key != "weight"}
        return [*asked[:-1], joined(begun, answer[0]), *answer[1:]]
    name = columns.completion[0]
    remedy = (
        f"To train on the conversation alone, set data.ignore={name}" if columns.chat else "End it on a user's turn"
    )
    raise BadRow(f"{columns.chat or columns.prompt[0]} ends with an answer, and {name} holds another. {remedy}")


def _with_system(messages: list[Message], system: str) -> list[Message]:
    if not system.strip():
        return messages
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].strip() != system.strip():
        raise BadRow("it has two different system prompts. To use the one among its messages, set data.system=false")
    return messages
