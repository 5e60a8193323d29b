"""Keys and columns that change what a row means: marks not to train, thumbs, preferences, reasoning and pictures."""

import re
from functools import lru_cache
from typing import Any, Literal

from data_prep.readers.records import BadRow, as_text, first_of

PREFERENCES = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "response_chosen": "response_rejected",
    "preferred_output": "non_preferred_output",
}
REASONING = (
    *("reasoning_content", "reasoningcontent", "reasoning", "reasoning_trace", "thinking", "think"),
    *("thought", "thoughts", "chain_of_thought", "cot", "complex_cot"),
)
REASONING_SETTING = re.compile(r'(?i)|on|off|yes|no|true|false|none|minimal|low|medium|high|\w+abled|"?\{\W+\w+\W+:.*')
MEDIA = re.compile(r"(?:image|picture|photo|img|video|audio|attachment)_?(?:url|path|file|id|base64|)s?")
MEDIA_CELL = {"type": "image"}  # stands for a Parquet cell that holds a picture, a sound or a file
OBSERVATIONS = {"SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"}
PARTLY_TRAINED = ("train_detail", "training_detail", "train_details", "training_details")

Kind = Literal["trained_if", "trained_unless", "good_if", "good_unless", "label"]
# Names are compared in lower case, with nothing but their letters.
_KINDS: dict[Kind, str] = {
    "trained_if": r"weight|loss(mask|weight|scale)?|train(ing|able|onturn)?",
    "trained_unless": r"mask(ed)?",
    "good_if": r"ktotag|thumbs?(up(down)?)?|(is|was)?(liked|desirable|helpful)|(user)?(feedback|vote)|feedbackrating",
    "good_unless": r"thumbs?down|disliked",
    "label": r"label|(user)?rating",  # these have many other uses
}
YES, NO = {"true", "1", "yes"}, {"false", "0", "no"}
# These say what they mean in any column. The others may be a sentiment or a score.
_DOWN = {"thumbsdown", "thumbdown", "downvote", "dislike", "disliked", "unhelpful", "nothelpful", "👎"}
POOR = {"down", "bad", "negative", "-1", *_DOWN, *NO}
GOOD = {"up", "good", "positive", "thumbsup", "thumbup", "upvote", "like", "liked", "helpful", "👍", *YES}


@lru_cache(maxsize=4096)
def kind_of_mark(name: str) -> Kind | None:
    letters = re.sub(r"[^a-z]", "", name.rpartition(".")[2].lower())
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, letters)), None)


def is_marked_untrained(turn: dict[str, Any]) -> bool:
    """Says whether a message's keys ask that it not be trained on."""
    if any(turn.get(key) for key in PARTLY_TRAINED):
        raise BadRow("a part of a message is marked to be trained; only a whole turn can be")
    marks = {key: _word(value) for key, value in turn.items() if value is not None and kind_of_mark(key)}
    for key, word in marks.items():
        if kind_of_mark(key) in ("trained_if", "trained_unless") and word not in YES | NO:
            raise BadRow(f"a message's {key} must be 0 or 1, or false or true")
    return any(reason_to_set_aside(key, word) for key, word in marks.items())


def verdicts(spare: dict[str, Any]) -> dict[str, str]:
    """Returns the values of those of a row's spare columns that may judge its answer."""
    if isinstance(spare.get("loss_mask"), list):
        raise BadRow("its loss_mask is a list; mark each turn with weight 0 or 1, or set data.ignore=loss_mask")
    return {name: _word(value) for name, value in spare.items() if kind_of_mark(name)}


def reason_to_set_aside(name: str, word: str) -> str | None:
    """Takes a mark's name and its value, as `verdicts` gives them."""
    match kind_of_mark(name):
        case "trained_if" if word in NO:
            return "marked_untrained"
        case "trained_unless" if word in YES:
            return "marked_untrained"
        case "good_if" if word in POOR:
            return "thumbs_down"
        case "good_unless" if word in YES:
            return "thumbs_down"
        case "label" if word in _DOWN or word == "false" or (word == "-1" and "rating" in name.lower()):
            return "thumbs_down"
    return None


def logged_failure(spare: dict[str, Any]) -> str | None:
    """Finds the rows of a trace export that are no model's answer."""
    if not spare.keys() & {"traceId", "trace_id", "run_type", "call_type"} and spare.get("type") != "GENERATION":
        return None
    if as_text(spare.get("type")) in OBSERVATIONS:
        return "not_a_generation"
    has_failed = spare.get("level") == "ERROR" or spare.get("status") in ("error", "failure") or spare.get("error")
    return "failed_request" if has_failed else None


def _word(value: Any) -> str:
    """Returns a mark's value in one spelling: thumbsDown, {"rating": "thumbs_down"} and [0.0] are all plain words."""
    if isinstance(value, dict):
        value = first_of(value, "rating", "value", "score", "vote", "thumbs", "type")
    word = as_text(value).casefold()[:40].strip("[] ").removesuffix(".0")
    return word[:1] + re.sub(r"[\s_-]", "", word[1:])
