"""Keys and columns that change what a row means: marks not to train, thumbs, preferences, reasoning and pictures."""

import re
from typing import Any

from data_prep.records import BadRow, as_text, column_key
from retort.errors import InputError

TRAINED_IF = ("weight", "loss", "train", "training", "trainable", "train_on_turn", "loss_mask", "loss_weight")
TRAINED_UNLESS = ("mask", "masked")
PARTLY_TRAINED = ("train_detail", "training_detail", "train_details", "training_details")
THUMBS_UP = ("kto_tag", "thumbs_up", "thumbsup", "thumb_up", "thumbs", "thumb", "liked", "desirable", "helpful")
THUMBS_DOWN = ("thumbs_down", "thumbsdown", "thumb_down", "disliked")
FEEDBACK = ("feedback", "user_feedback", "userfeedback", "vote", "rating", "reaction")
ON_A_TURN = {*TRAINED_IF, *TRAINED_UNLESS, *THUMBS_UP, *THUMBS_DOWN, *FEEDBACK}
ON_A_ROW = {*ON_A_TURN, "label"}
PREFERENCES = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "response_chosen": "response_rejected",
    "preferred_output": "non_preferred_output",
}
REASONING = (
    *("reasoning_content", "reasoning", "reasoning_trace", "thinking", "think", "thought", "thoughts"),
    *("chain_of_thought", "cot", "complex_cot"),
)
REASONING_SETTING = re.compile(r'(?i)|on|off|true|false|none|minimal|low|medium|high|(?:en|dis)abled|"?\{\W+\w+\W+:.*')
MEDIA = tuple(
    f"{kind}{ending}"
    for kind in ("image", "picture", "img", "video", "audio", "attachment")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_base64")
)
MEDIA_CELL = {"type": "image"}  # stands for a Parquet cell that holds a picture, a sound or a file
OBSERVATIONS = {"SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"}

_YES, _NO = {"true", "1", "1.0", "yes"}, {"false", "0", "0.0", "no"}
_DOWN = {"false", "downvote", "dislike", "disliked", "👎"}
_DOWN |= {f"{thumb}{gap}down" for thumb in ("thumb", "thumbs") for gap in ("", " ", "_", "-")}
_POOR = {"down", "bad", "negative", "unhelpful", "-1", "-1.0"}
FEW_ANSWERS = 3


def is_marked_untrained(turn: dict[str, Any]) -> bool:
    """Says whether a message's keys ask that it not be trained on."""
    if any(turn.get(key) for key in PARTLY_TRAINED):
        raise BadRow("a part of a message is marked to be trained; only a whole turn can be")
    marked = {key: _word(turn[key]) for key in turn.keys() & ON_A_TURN if turn[key] is not None}
    for key in marked.keys() & {*TRAINED_IF, *TRAINED_UNLESS}:
        if marked[key] not in _YES | _NO:
            raise BadRow(f"a message's {key} must be 0 or 1, or false or true")
    return any(
        word in (_NO if key in TRAINED_IF else _YES) if key in TRAINED_IF + TRAINED_UNLESS else _is_down(key, word)
        for key, word in marked.items()
    )


def verdicts(spare: dict[str, Any]) -> dict[str, str]:
    """Returns the values of those of a row's spare columns that may judge its answer."""
    return {name: _word(value) for name, value in spare.items() if column_key(name) in ON_A_ROW}


def reason_to_set_aside(column: str, word: str) -> str | None:
    """Takes one of a row's `verdicts`."""
    if (key := column_key(column)) in TRAINED_IF:
        return "marked_untrained" if word == "false" or (word in _NO and key != "loss") else None
    return "thumbs_down" if _is_down(key, word) else None


def logged_failure(spare: dict[str, Any]) -> str | None:
    """Finds the rows of a trace export that are no model's answer."""
    if not spare.keys() & {"traceId", "trace_id"} and spare.get("type") != "GENERATION":
        return None
    if as_text(spare.get("type")) in OBSERVATIONS:
        return "not_a_generation"
    return "failed_request" if spare.get("level") == "ERROR" else None


class VerdictTally:
    """Stops the run where a column may be a verdict on the answers, or may be the class that they name."""

    def __init__(self) -> None:
        self._answers: dict[str, dict[str, set[int]]] = {}  # a few for each value of each column
        self.honoured: dict[str, None] = {}  # the columns that set rows aside

    def add(self, row_verdicts: dict[str, str], answer: int) -> None:
        for column, word in row_verdicts.items():
            by_value = self._answers.setdefault(column, {})
            if reason_to_set_aside(column, word):
                self.honoured[column] = None
            if word and (word in by_value or len(by_value) <= FEW_ANSWERS):
                seen = by_value.setdefault(word, set())
                seen.update([answer] if len(seen) <= FEW_ANSWERS else [])

    def refuse_doubtful(self) -> None:
        for column, by_value in self._answers.items():
            counts = list(map(len, by_value.values()))
            is_class = max(counts, default=0) <= FEW_ANSWERS and sum(counts) == len(set().union(*by_value.values()))
            is_binary = len(by_value) == 2 and by_value.keys() <= {"0", "1", "-1"} and column_key(column) == "label"
            if (column in self.honoured and is_class and len(counts) > 1) or (is_binary and not is_class):
                poor = min(word for word in by_value if word in _NO | _POOR or reason_to_set_aside(column, word))
                raise InputError(
                    f"The column {column} may be a thumbs up or down on each answer, or may mean something else. "
                    f"To leave out the poor answers, set 'data.exclude={{{column}:\"{poor}\"}}'. "
                    f"To train on every row, set data.ignore={column}."
                )


def _is_down(key: str, word: str) -> bool:
    if key in THUMBS_DOWN:
        return word in _YES
    if key in THUMBS_UP or (key in FEEDBACK and key != "rating"):
        return word in _DOWN | _POOR | _NO
    return word in (_DOWN | _POOR if key == "rating" else _DOWN if key == "label" else ())


def _word(value: Any) -> str:
    return as_text(value).strip().casefold()[:20]
