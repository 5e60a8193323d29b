"""Which columns of a record hold the conversation, going by their names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from data_prep.readers import marks
from data_prep.readers.records import BadRow, column_key
from retort.config.schema import DataConfig
from retort.errors import suggest

CHATS = ("messages", "conversations", "conversation", "contents")
PROMPTS = ("prompt", "instruction", "question", "query", "problem")
CONTEXTS = ("input", "context")  # these follow the prompt; `input` alone is one
COMPLETIONS = ("completion", "response", "output", "answer", "solution", "target", "assistant")
LABELS = ("label", "category", "intent", "summary")  # these answer a `text` column
# Logs' names, which count where none of the above is there. Those in ONLY_IF_LOGGED have other meanings too.
REQUESTS = (
    "request",
    "request_body",
    "requestbody",
    "modelinput",
    "inputs",
    "input_messages",
    "body",
    "params",
    "item",
)
RESPONSES = (
    *("response_body", "responsebody", "modeloutput", "outputs", "output_messages", "expected_output"),
    *("expectedoutput", "choices", "candidates", "sample", "result"),
)
ONLY_IF_LOGGED = {"body", "params", "item", "choices", "candidates", "sample", "result"}
SYSTEMS = ("system", "system_prompt", "system_instruction", "systeminstruction")
TOOLS = ("tools", "functions", "toolconfig")
COLUMNS_LISTED = 30


@dataclass(frozen=True)
class Columns:
    """The record's own names for each role."""

    chat: str | None
    prompt: tuple[str, ...]
    completion: tuple[str, ...]
    system: str | None
    history: str | None
    tools: tuple[str, ...]
    reasoning: str | None
    spare: tuple[str, ...]  # the others, apart from those of data.ignore
    guessed: tuple[str, ...] = ()  # of the prompt and the answer, those that count only if they hold messages
    is_literal: bool = False  # no messages are looked for in the prompt and the answer

    @property
    def used(self) -> set[str | None]:
        return {self.chat, *self.prompt, *self.completion, self.system, self.history, *self.tools, self.reasoning}

    def describe(self) -> str:
        roles = {
            "conversations": self.chat,
            "prompts": " + ".join(self.prompt),
            "answers": " + ".join(self.completion),
            "system prompts": self.system,
            "reasoning": self.reasoning,
        }
        return ", ".join(f"{role} from {names}" for role, names in roles.items() if names)


def find_columns(names: Sequence[str], data: DataConfig, *, needs_answer: bool = True) -> Columns:
    found = _find_columns(
        tuple(names), data.prompt, data.completion, data.system, data.ignore, needs_answer, data.SECTION
    )
    return replace(found, is_literal=True) if data.literal else found


def names_the_columns(names: Sequence[str], data: DataConfig, needs_answer: bool = True) -> bool:
    try:
        find_columns(names, data, needs_answer=needs_answer)
    except BadRow:
        return False
    return True


def unknown_columns(names: Sequence[str], needs_answer: bool = True, section: str = "data") -> BadRow:
    listed = ", ".join(name[:40] for name in names[:COLUMNS_LISTED]) or "none"
    if not needs_answer:
        return BadRow(f"its columns are {listed}, which don't show a prompt. Name it with {section}.prompt=COLUMN")
    return BadRow(
        f"its columns are {listed}, which don't show a prompt and an answer. "
        f"Name them with {section}.prompt=COLUMN and {section}.completion=COLUMN"
    )


@dataclass(frozen=True)
class _Names:
    names: tuple[str, ...]

    def among(self, keys: Sequence[str]) -> list[str]:
        return [name for key in keys for name in self.names if column_key(name) == key]

    def one(self, keys: Sequence[str], remedy: str) -> list[str]:
        found = self.among(keys)
        if len(found) > 1:
            raise BadRow(f"it could mean {' or '.join(found)}; {remedy}")
        return found

    def optional(self, keys: Sequence[str]) -> str | None:
        return next(iter(self.one(keys, "keep only one, or name the others in data.ignore")), None)

    def chosen(self, key: str, wanted: Sequence[str]) -> list[str]:
        for name in wanted:
            if name not in self.names and not self.among([column_key(name)]):
                hint = suggest(name, self.names[:COLUMNS_LISTED])
                raise BadRow(f"it has no column {name}, which {key} names. {hint}")
        return [name if name in self.names else self.among([column_key(name)])[0] for name in wanted]

    def without(self, taken: Sequence[str | None]) -> "_Names":
        return _Names(tuple(name for name in self.names if name not in taken))


@lru_cache(maxsize=256)
def _find_columns(
    names: tuple[str, ...],
    prompt: tuple[str, ...],
    completion: tuple[str, ...],
    system: str | bool | None,
    ignore: tuple[str, ...],
    needs_answer: bool,
    section: str,
) -> Columns:
    every = _Names(names)
    asks, answers = every.chosen(f"{section}.prompt", prompt), every.chosen(f"{section}.completion", completion)
    named, free = (*asks, *answers), every.without([*asks, *answers, *every.among(list(map(column_key, ignore)))])
    if needs_answer and not answers:
        _refuse_preferences(free, section)
    chat = None if asks else _find_chat(free, answers)
    asks = asks or ([] if chat else _find_prompt(free, answers, section))
    answers = answers or _find_answer(free.without(asks), asks, section, is_chat=bool(chat))
    if not (chat or asks) and answers and column_key(answers[0]) in marks.PREFERENCES:  # it holds the whole chat
        chat, answers = answers[0], []
    if not chat and (not asks or (needs_answer and not answers) or set(asks) & set(answers)):
        raise unknown_columns(names, needs_answer or bool(asks), section)

    free = free.without([chat, *asks, *answers])
    if asks and not prompt and (options := free.among(["choices", "options"])):
        raise BadRow(
            f"the model wouldn't see its {options[0]}. Set '{section}.prompt=[{','.join([*asks, options[0]])}]', "
            f"or data.ignore={options[0]}"
        )
    system_column = _find_system(every, free, system, has_own_names=bool(prompt))
    history = None if chat else free.optional(["history"])
    guessed = tuple(name for name in (*asks, *answers) if name not in named and column_key(name) in ONLY_IF_LOGGED)
    tools, reasoning = tuple(free.among(TOOLS)), free.optional(marks.REASONING)
    spare = free.without([system_column, history, *tools, reasoning]).names
    return Columns(chat, tuple(asks), tuple(answers), system_column, history, tools, reasoning, spare, guessed)


def _refuse_preferences(free: _Names, section: str) -> None:
    for keys in marks.PREFERENCES.items():
        if len(pair := free.among(keys)) == 2:
            raise BadRow(
                f"its columns {pair[0]} and {pair[1]} make a preference pair, which Retort doesn't train on. "
                f"To tune on the preferred answers alone, set {section}.completion={pair[0]}"
            )
    if alone := free.among(["rejected_response", "rejected_messages"]):
        raise BadRow(
            f"its column {alone[0]} makes it a preference pair, which Retort doesn't train on. "
            f"To tune on the preferred answers alone, set data.ignore={alone[0]}"
        )


def _find_chat(free: _Names, answers: Sequence[str]) -> str | None:
    has_prompt = bool(free.among([*PROMPTS, "input", "text"]))
    if answers and has_prompt:
        return None
    is_stored_response = len(free.among(["input", "output", "object"])) == 3  # its conversation is an id
    return None if is_stored_response else free.optional(CHATS[: -1 if has_prompt else None])


def _find_prompt(free: _Names, answers: Sequence[str], section: str) -> list[str]:
    usual = free.one(PROMPTS, f"say which is the prompt with {section}.prompt=COLUMN")
    if usual or free.among(["input"]):
        return usual + free.among(CONTEXTS)
    is_dialogue = bool(free.among(["assistant"])) or list(map(column_key, answers)) == ["assistant"]
    return free.among(["text"]) or (free.among(["user"]) if is_dialogue else []) or free.among(REQUESTS)[:1]


def _find_answer(free: _Names, asks: Sequence[str], section: str, is_chat: bool) -> list[str]:
    remedy = f"say which is the answer with {section}.completion=COLUMN"
    is_labelled = list(map(column_key, asks)) == ["text"]
    found = free.one(COMPLETIONS, remedy + ", or name the others in data.ignore" * is_chat)
    return found or (free.one(LABELS, remedy) if is_labelled else []) or free.among(RESPONSES)[:1]


def _find_system(every: _Names, free: _Names, system: str | bool | None, has_own_names: bool) -> str | None:
    if system is not None:
        return every.chosen("data.system", [system])[0] if isinstance(system, str) else None
    found = free.optional(SYSTEMS)
    if found and has_own_names and column_key(found) == "system":  # in such a table, it may be "Windows 11"
        raise BadRow(f"if {found} is the system prompt, set data.system={found}; if not, data.system=false")
    return found
