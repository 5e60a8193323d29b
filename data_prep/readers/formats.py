"""From a record's columns to an Example, in whichever of the usual formats it comes."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from data_prep.readers import logs, marks
from data_prep.readers.chat import chat_messages, history_messages, joined, tool_schemas
from data_prep.readers.columns import PROMPTS, Columns, unknown_columns
from data_prep.readers.documents import read_document
from data_prep.readers.pairs import as_pair, pair_columns
from data_prep.readers.parts import TEXT_ONLY, reasoning_text
from data_prep.readers.records import BadRow, SetAside, as_text, column_key, is_blank, parse_cell
from retort.example import Example, Message

# What a formula leaves in a cell when it fails, in Excel's commoner languages, Google Sheets and LibreOffice.
SPREADSHEET_ERROR = re.compile(
    r"#(?:N/[ABD]|NV|GETTING_DATA|¿?(?:NAME|NOM|NOMBRE|NOME|NAAM)\?|¡?(?:DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD"
    r"|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR|WERT|BEZUG|ZAHL|VALEUR|VALORE?|RIF|WAARDE)!)|Err:5\d\d"
)


_QUOTED = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"')  # a JSON string
_PICTURE_PLACE = re.compile(r"\A<(?:image|video|audio)>|\n<(?:image|video|audio)>\Z")


@dataclass
class Notes:
    """What reading a row came across."""

    unused: set[str] = field(default_factory=set)  # keys inside its messages
    unwrapped: dict[str, bool] = field(default_factory=dict)  # for each column that holds JSON, if that held messages


@dataclass
class Reading:
    example: Example
    columns: Columns  # those that this row did use
    notes: Notes


def read_row(row_id: str, fields: dict[str, Any], columns: Columns) -> Reading:
    """Raises BadRow for a row that can't be read, and SetAside for one that holds no answer to learn."""
    if columns.is_document:
        return Reading(read_document(row_id, fields, columns), columns, Notes())
    _refuse_media(fields, columns)
    said = (*columns.prompt, *columns.completion, columns.system, columns.rejected)
    if any(_is_error_cell(fields[name]) for name in said if name):
        raise SetAside("spreadsheet_error")
    if spare := {name: fields[name] for name in columns.spare}:
        logs.refuse_bad_ending(spare)
        logs.refuse_missing_turns(spare)
    columns, notes = _as_filled(fields, columns), Notes()
    columns = pair_columns(fields, columns) if columns.rejected else columns
    fields = _unquoted(fields, columns)
    request, is_logged = _request(fields, columns, notes)
    answer, is_reply = _answer(fields, columns, request if is_logged else None, notes)
    if columns.chat and not _adds_an_answer(request.messages, answer):
        answer, columns = [], replace(columns, completion=())
    elif columns.chat:
        _refuse_question_beside(request.messages, spare)
    if is_reply and not columns.system and "instructions" in columns.spare:  # a stored response of OpenAI's
        columns = replace(columns, system="instructions")

    history = history_messages(fields[columns.history], notes.unused) if columns.history else []
    messages = _with_answer([*history, *request.messages], answer, columns, is_reply)
    for system in (request.system, logs.system_text(fields[columns.system]) if columns.system else ""):
        messages = _with_system(messages, system)
    if not columns.is_literal and any(_PICTURE_PLACE.search(m["content"]) for m in messages if m["role"] == "user"):
        raise BadRow(f"its prompt has a tag such as <image>; {TEXT_ONLY}. To train on the tag, set data.literal=true")
    if columns.reasoning and messages and messages[-1]["role"] == "assistant":
        messages[-1] = {"reasoning_content": reasoning_text(fields[columns.reasoning])} | messages[-1]
    tools = request.tools or [tool for name in columns.tools for tool in tool_schemas(fields[name])]
    used = columns.used
    meta = {name: value for name, value in fields.items() if name not in used}
    example = Example(row_id, messages, tools or None, meta)
    if columns.rejected:
        example = as_pair(example, answer, _rejected_messages(fields, columns, notes), columns.rejected)
    elif example.is_text and fields.keys() == {"id", "messages", "meta"}:  # as a run stores a window
        columns = replace(columns, chat=None, completion=("messages",), is_document=True)
        example = read_document(row_id, fields, columns)
    return Reading(example, columns, notes)


def _rejected_messages(fields: dict[str, Any], columns: Columns, notes: Notes) -> list[Message]:
    name = str(columns.rejected)
    if columns.chat and column_key(columns.chat) in marks.PREFERENCES:  # each side is a whole conversation
        return chat_messages(logs.structured(fields[name], name), name, notes.unused)
    return _answer(fields, replace(columns, completion=(name,), guessed=()), None, notes)[0]


def _refuse_media(fields: dict[str, Any], columns: Columns) -> None:
    for name in (*columns.spare, *columns.prompt, *columns.completion):
        is_named_so = name in columns.spare and marks.MEDIA.fullmatch(column_key(name))
        if fields[name] in (marks.MEDIA_CELL, [marks.MEDIA_CELL]) or (
            is_named_so and as_text(fields[name] or "").strip().casefold() not in ("", "[]", "none", *marks.NO)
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
        return isinstance(fields[name], str) and fields[name].lstrip(' \t\n"')[:1] not in ("", "[", "{")

    given = fields[columns.reasoning] if columns.reasoning else None
    thought = "" if isinstance(given, dict) else reasoning_text(given).strip()
    is_thought = not marks.REASONING_SETTING.fullmatch(thought) and not _is_error_cell(thought)
    return replace(
        columns,
        history=None if columns.history and is_prose(columns.history) else columns.history,
        tools=tuple(name for name in columns.tools if not is_prose(name)),
        reasoning=columns.reasoning if is_thought else None,
    )


def _unquoted(fields: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """A trace export writes every input and output as JSON text, so a plain one is in quotes."""
    if columns.is_literal or not columns.prompt or not isinstance(asked := fields[columns.prompt[0]], str):
        return fields
    is_export = fields.keys() & {"traceId", "trace_id"} or (
        asked.startswith(("[", "{", '"[', '"{')) and logs.read_request(asked, columns.prompt[0], set())
    )
    cells = {name: fields[name] for name in (*columns.prompt, *columns.completion) if is_export}
    return fields | {n: parse_cell(v, n) for n, v in cells.items() if isinstance(v, str) and _QUOTED.fullmatch(v)}


def _request(fields: dict[str, Any], columns: Columns, notes: Notes) -> tuple[logs.Request, bool]:
    """Returns the row's prompt or chat, and whether it came as messages."""
    if columns.chat:
        given = logs.structured(fields[columns.chat], columns.chat)
        if isinstance(given, dict) and (whole := logs.read_request(given, columns.chat, notes.unused)):
            return whole, True
        return logs.Request(chat_messages(given, columns.chat, notes.unused)), True
    filled = [name for name in columns.prompt if not is_blank(fields[name])]
    for name in () if columns.is_literal else filled:
        if request := logs.read_request(fields[name], name, notes.unused):
            if len(filled) > 1:
                other = next(other for other in filled if other != name)
                raise BadRow(f"{name} holds messages, which can't be joined with {other}. {logs.AS_WRITTEN}")
            # Answers inside the prompt are context, not lessons.
            request.messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in request.messages]
            notes.unwrapped[name] = True
            return request, True
        if name in columns.guessed:
            raise unknown_columns(list(fields))
        notes.unwrapped |= {name: False} if _is_json(fields[name], name) else {}
    return logs.Request([_as_message("user", [fields[name] for name in filled])]), False


def _answer(
    fields: dict[str, Any], columns: Columns, logged: logs.Request | None, notes: Notes
) -> tuple[list[Message], bool]:
    """Returns the messages of the answer's columns, and whether they came as messages."""
    filled = [name for name in columns.completion if not is_blank(fields[name])]
    for name in () if columns.is_literal else filled:
        if logged and logs.is_error(fields[name], logged):
            raise SetAside("failed_request")
        if (messages := logs.read_response(fields[name], name, notes.unused)) is not None:
            if len(filled) > 1:
                raise BadRow(f"{name} holds messages, which can't be joined with another column. {logs.AS_WRITTEN}")
            notes.unwrapped[name] = True
            return messages, True
        if name in columns.guessed:
            if not columns.chat:
                raise unknown_columns(list(fields))
            return [], False
        notes.unwrapped |= {name: False} if _is_json(fields[name], name) else {}
    return [_as_message("assistant", [fields[name] for name in filled])], False


def _is_json(value: Any, column: str) -> bool:
    return isinstance(logs.structured(value, column), list | dict)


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


def _refuse_question_beside(chat: list[Message], spare: dict[str, Any]) -> None:
    """The answer beside a chat may be to a question that is also beside it."""
    for name in (name for name in spare if column_key(name) in PROMPTS and isinstance(spare[name], str)):
        if not any(spare[name].strip() in message["content"] for message in chat):
            raise BadRow(
                f"its {name} is not among its messages. If those are its earlier turns, rename their column history; "
                f"if {name} isn't needed, set data.ignore={name}"
            )


def _with_answer(asked: list[Message], answer: list[Message], columns: Columns, is_reply: bool) -> list[Message]:
    if answer and answer[0]["role"] != "assistant":  # it may repeat the whole conversation
        said, repeated = (
            [(m["role"], m["content"]) for m in part if m["role"] != "system"] for part in (asked, answer)
        )
        if repeated[: len(said)] != said:
            raise BadRow(
                f"{columns.completion[0]} holds a conversation that doesn't start with the prompt. {logs.AS_WRITTEN}"
            )
        own_system = [m for m in answer[:1] if m["role"] == "system" and not any(a["role"] == "system" for a in asked)]
        return [*own_system, *asked, *[m for m in answer if m["role"] != "system"][len(said) :]]
    if not (answer and asked and asked[-1]["role"] == "assistant" and (answer[0]["content"] or is_reply)):
        return [*asked, *answer]
    if is_reply and not columns.chat:  # the request began the answer, as Anthropic's API allows
        begun = {key: value for key, value in asked[-1].items() if key != "weight"}
        return [*asked[:-1], joined(begun, answer[0]), *answer[1:]]
    name = columns.completion[0]
    remedy = f"To train on the conversation alone, set data.ignore={name}" if columns.chat else logs.AS_WRITTEN
    raise BadRow(f"{columns.chat or columns.prompt[0]} ends with an answer, and {name} holds another. {remedy}")


def _with_system(messages: list[Message], system: str) -> list[Message]:
    if not system.strip():
        return messages
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].strip() != system.strip():
        raise BadRow("it has two different system prompts. To use the one among its messages, set data.system=false")
    return messages
