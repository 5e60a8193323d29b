"""What a preference pair adds to the reading of a row."""

from dataclasses import replace
from typing import Any

from data_prep.readers import logs
from data_prep.readers.chat import chat_messages, is_chat
from data_prep.readers.columns import Columns
from data_prep.readers.records import BadRow, SetAside
from retort.example import Example, Message


def pair_columns(fields: dict[str, Any], columns: Columns) -> Columns:
    """Returns the columns to read the chosen side by. A prompt beside whole conversations may only repeat a turn."""
    if columns.reasoning:
        raise BadRow(
            f"its {columns.reasoning} could belong to either answer, or to whoever judged them. "
            f"Put each answer's reasoning in its own message, or set data.ignore={columns.reasoning}"
        )
    name = columns.chat or columns.completion[0]
    chosen = logs.structured(fields[name], name)
    if columns.chat and isinstance(chosen, str) and not chosen.lstrip().startswith(("Human:", "[", "{")):
        raise BadRow(f"{name} is plain text, and the pair has no prompt. Give it a prompt column")
    if len(columns.prompt) == len(columns.completion) == 1 and is_chat(chosen) and not columns.is_literal:
        turns = [turn["content"] for turn in chat_messages(chosen, name, set()) if turn["role"] == "user"]
        if fields[columns.prompt[0]] in turns:
            return replace(columns, chat=name, prompt=(), completion=())
    return columns


def as_pair(chosen: Example, answer: list[Message], rejected: list[Message], column: str) -> Example:
    """`answer` is what the chosen answer's column held. Each side is one answer, or the whole conversation."""
    if not chosen.messages or chosen.answer["role"] != "assistant" or not rejected:
        raise SetAside("empty_answer")
    has_one_chosen = len(answer) < 2 or answer[0]["role"] != "assistant"
    has_one_rejected = rejected[-1]["role"] == "assistant" and _said(rejected[:-1]) in ([], _said(chosen.prompt))
    if not (has_one_chosen and has_one_rejected):
        raise BadRow(f"{column} and the chosen answer must each be one last answer to the same conversation")
    return replace(chosen.last_turn(), rejected=rejected[-1])


def _said(messages: list[Message]) -> list[Any]:
    return [(each["role"], each["content"], each.get("tool_calls")) for each in messages if each["role"] != "system"]
