"""Which columns of a record hold the conversation, going by their names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from data_prep.readers import marks
from data_prep.readers.records import BadRow, column_key
from retort.config.schema import DataConfig
from retort.errors import suggest
from retort.example import ObjectiveName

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
REJECTED = ("rejected", "rejected_response", "rejected_messages")  # beside a row that has its answer as usual
# Any other column beside `text` may be its label, so only these leave no doubt that the row is a document.
ABOUT_A_DOCUMENT = {"id", "url", "title", "source", "timestamp", "date", "language", "lang", "meta", "metadata", "path"}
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
    rejected: str | None = None
    is_document: bool = False  # whose text is in `completion`

    @property
    def objective(self) -> ObjectiveName:
        return "dpo" if self.rejected else "text" if self.is_document else "sft"

    @property
    def used(self) -> set[str | None]:
        lone = {self.chat, self.system, self.history, self.reasoning, self.rejected}
        return {*lone, *self.prompt, *self.completion, *self.tools}

    def describe(self) -> str:
        roles = {
            "conversations": self.chat,
            "prompts": " + ".join(self.prompt),
            "documents" if self.is_document else "answers": " + ".join(self.completion),
            "rejected answers": self.rejected,
            "system prompts": self.system,
            "reasoning": self.reasoning,
        }
        return ", ".join(f"{role} from {names}" for role, names in roles.items() if names)


def find_columns(
    names: Sequence[str], data: DataConfig, *, needs_answer: bool = True, objective: str = "sft"
) -> Columns:
    """With the objective `auto`, the row may be of any kind."""
    named = data.prompt, data.completion, data.rejected, data.system, data.ignore
    found = _find_columns(tuple(names), *named, needs_answer, objective, data.SECTION)
    return replace(found, is_literal=True) if data.literal else found


def names_the_columns(
    names: Sequence[str], data: DataConfig, needs_answer: bool = True, objective: str = "sft"
) -> bool:
    try:
        find_columns(names, data, needs_answer=needs_answer, objective=objective)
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
        + ", or for raw text set objective=text"
        * (section == "data" and ("text" in names or len(names) < 2))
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
    rejected: str | None,
    system: str | bool | None,
    ignore: tuple[str, ...],
    needs_answer: bool,
    objective: str,
    section: str,
) -> Columns:
    every = _Names(names)
    asks, answers = every.chosen(f"{section}.prompt", prompt), every.chosen(f"{section}.completion", completion)
    named, free = (*asks, *answers), every.without([*asks, *answers, *every.among(list(map(column_key, ignore)))])
    if objective == "text" or (objective == "auto" and needs_answer and not named and _is_document(free)):
        return _document_columns(free, asks, answers, section)
    worse = None
    if rejected or objective == "dpo" or (not answers and (needs_answer or objective == "auto")):
        answers, worse = _find_pair(free, answers, rejected, objective, section)
        free = free.without([*answers, worse])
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
    return Columns(
        chat, tuple(asks), tuple(answers), system_column, history, tools, reasoning, spare, guessed, False, worse
    )


def _is_document(free: _Names) -> bool:
    return set(map(column_key, free.names)) - ABOUT_A_DOCUMENT == {"text"}


def _document_columns(free: _Names, asks: Sequence[str], given: Sequence[str], section: str) -> Columns:
    if asks:
        raise BadRow(f"a document has no prompt. Name its text with {section}.completion, not {section}.prompt")
    if not (texts := given or free.among(["text"]) or free.among(["messages"])):
        raise BadRow(
            f"its columns are {', '.join(name[:40] for name in free.names[:COLUMNS_LISTED])}, and the objective is "
            f"text. Name the document's column with {section}.completion=COLUMN"
        )
    return Columns(None, (), tuple(texts), None, None, (), None, free.without(texts).names, is_document=True)


def _find_pair(
    free: _Names, answers: list[str], named: str | None, objective: str, section: str
) -> tuple[list[str], str | None]:
    """Returns the chosen answer's columns, if they are not the usual answer's, and the rejected answer's."""
    pairs = [pair for keys in marks.PREFERENCES.items() if len(pair := free.among(keys)) == 2]
    if named:
        found = answers or free.among(list(marks.PREFERENCES))[:1], free.chosen("data.rejected", [named])[0]
    elif pairs:
        found = answers or pairs[0][:1], pairs[0][1]
    else:
        # On its own, a column called rejected may well be a flag.
        is_stored = set(free.names) >= {"id", "messages", "meta"}
        alone = free.among(
            [*REJECTED, *marks.PREFERENCES.values()] if objective == "dpo" else REJECTED[not is_stored :]
        )
        found = answers, next(iter(alone), "")
    if objective == "dpo" and not found[1]:
        raise BadRow(
            "it has no rejected answer, and the objective is dpo. Name a pair's columns with "
            f"{section}.completion=COLUMN and data.rejected=COLUMN"
        )
    if objective == "sft" and found[1]:
        remedy = f"{section}.completion={found[0][0]}" if found[0] else f"data.ignore={found[1]}"
        raise BadRow(
            f"its column {found[1]} makes it a preference pair, and the objective is sft. Give pairs a run of their "
            f"own; or, to tune on the chosen answers alone, set {remedy}"
        )
    return found[0], found[1] or None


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
