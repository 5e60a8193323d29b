"""Which columns of a record hold the conversation, in whichever of the usual formats it comes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from data_prep.chat import chat_messages, history_messages, tool_schemas
from data_prep.records import BadRow, as_text, column_key
from retort.config import DataConfig
from retort.errors import suggest
from retort.example import Example, Message

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem")
CONTEXTS = ("input", "context")  # these follow the prompt; `input` alone is one
COMPLETIONS = ("completion", "response", "output", "answer", "solution", "target", "assistant")
LABELS = ("label", "category", "intent", "summary")  # these answer a `text` column
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
COLUMNS_LISTED = 30


@dataclass(frozen=True)
class Columns:
    """The record's own names for each role."""

    chat: str | None
    prompt: tuple[str, ...]
    completion: tuple[str, ...]
    system: str | None
    history: str | None
    tools: str | None

    @property
    def used(self) -> set[str | None]:
        return {self.chat, *self.prompt, *self.completion, self.system, self.history, self.tools}

    def describe(self) -> str:
        roles = {
            "conversations": self.chat,
            "prompts": " + ".join(self.prompt),
            "answers": " + ".join(self.completion),
            "system prompts": self.system,
        }
        return ", ".join(f"{role} from {names}" for role, names in roles.items() if names)


def find_columns(names: Sequence[str], data: DataConfig, *, needs_answer: bool = True) -> Columns:
    return _find_columns(tuple(names), data.prompt, data.completion, data.system, needs_answer)


def names_the_columns(names: Sequence[str], data: DataConfig, needs_answer: bool = True) -> bool:
    try:
        find_columns(names, data, needs_answer=needs_answer)
    except BadRow:
        return False
    return True


def to_example(row_id: str, fields: dict[str, Any], columns: Columns) -> Example:
    # Prose in a column that happens to be called History or Tools is just another column.
    columns = replace(
        columns, history=_unless_prose(fields, columns.history), tools=_unless_prose(fields, columns.tools)
    )
    if columns.chat:
        messages = chat_messages(fields[columns.chat], columns.chat)
    else:
        # Answers inside the prompt are context, not lessons.
        asked = [m | {"weight": 0} if m["role"] == "assistant" else m for m in _side(fields, columns.prompt, "user")]
        history = history_messages(fields[columns.history]) if columns.history else []
        messages = [*history, *asked, *_side(fields, columns.completion, "assistant")]
    system = as_text(fields[columns.system]) if columns.system else ""
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": system}, *messages]
    tools = tool_schemas(fields[columns.tools]) if columns.tools else None
    used = columns.used
    return Example(row_id, messages, tools, {name: value for name, value in fields.items() if name not in used})


def _unless_prose(fields: dict[str, Any], name: str | None) -> str | None:
    value = fields[name] if name else None
    return None if isinstance(value, str) and value.lstrip()[:1] not in ("", "[", "{") else name


def _side(fields: dict[str, Any], names: tuple[str, ...], role: str) -> list[Message]:
    values = [fields[name] for name in names]
    first = values[0][0] if values and isinstance(values[0], list) and values[0] else None
    if isinstance(first, dict) and "role" in first and ("content" in first or "tool_calls" in first):
        if any(values[1:]):
            raise BadRow(f"{names[0]} holds messages, which can't be joined with {names[1]}")
        return chat_messages(values[0], names[0])
    return [{"role": role, "content": "\n\n".join(text for text in map(as_text, values) if text.strip())}]


@lru_cache(maxsize=256)
def _find_columns(
    names: tuple[str, ...],
    prompt: tuple[str, ...],
    completion: tuple[str, ...],
    system: str | bool | None,
    needs_answer: bool,
) -> Columns:
    def among(keys: Sequence[str]) -> list[str]:
        return [name for key in keys for name in names if column_key(name) == key]

    def one(keys: Sequence[str], remedy: str) -> list[str]:
        found = among(keys)
        if len(found) > 1:
            raise BadRow(f"it could mean {' or '.join(found)}; {remedy}")
        return found

    def chosen(key: str, wanted: tuple[str, ...]) -> list[str]:
        for name in wanted:
            if name not in names and not among([column_key(name)]):
                raise BadRow(f"it has no column {name}, which {key} names. {suggest(name, names[:COLUMNS_LISTED])}")
        return [name if name in names else among([column_key(name)])[0] for name in wanted]

    def optional(keys: Sequence[str]) -> str | None:
        return next((name for name in one(keys, "keep only one") if name not in (*asks, *answers)), None)

    def system_column() -> str | None:
        if system is not None:
            return chosen("data.system", (system,))[0] if isinstance(system, str) else None
        found = optional(SYSTEMS)
        if found and prompt and column_key(found) == "system":  # in a table of the user's own, it may be "Windows 11"
            raise BadRow(f"if {found} is the system prompt, set data.system={found}; if not, data.system=false")
        return found

    asks, answers = chosen("data.prompt", prompt), chosen("data.completion", completion)
    if not (asks or answers) and (chat := one(CHATS, "keep only one")):
        return Columns(chat[0], (), (), system_column(), None, optional(TOOLS))
    if not asks:
        usual = one(PROMPTS, "say which is the prompt with data.prompt=COLUMN")
        asks = usual + among(CONTEXTS) if usual or among(["input"]) else among(["text"])
        asks = asks or (among(["user"]) if among(["assistant"]) else [])
        asks = [name for name in asks if name not in answers]
    if not answers:
        remedy = "say which is the answer with data.completion=COLUMN"
        answers = one(COMPLETIONS, remedy) or (one(LABELS, remedy) if asks == among(["text"]) else [])
    if not asks or (needs_answer and not answers) or set(asks) & set(answers):
        listed = ", ".join(name[:40] for name in names[:COLUMNS_LISTED]) or "none"
        if not asks and not needs_answer:
            raise BadRow(f"its columns are {listed}, which don't show a prompt. Name it with data.prompt=COLUMN")
        raise BadRow(
            f"its columns are {listed}, which don't show a prompt and an answer. "
            "Name them with data.prompt=COLUMN and data.completion=COLUMN"
        )
    return Columns(None, tuple(asks), tuple(answers), system_column(), optional(["history"]), optional(TOOLS))
