"""`vs: prompted`: an untuned model with a fair prompt, which is what tuning has to beat to be worth it.

Every row gets the same instruction and examples, so that a user can serve the prompt as it is.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from data_prep.labels import SHORT_SHARE, answer_of, is_json, label_counts
from eval.gates import PROMPTED
from retort.config.schema import Config
from retort.example import Example
from retort.inference.briefing import Briefing
from retort.inference.cached_model import CachedModel
from retort.inference.models import GgufModel, LocalModel, Model
from retort.io.files import digest
from retort.text import parsed
from retort.tokenization.encoder import HELLO
from retort.tokenization.rendering import TemplateMismatch

ROWS_READ = 20_000
MOST_CHARACTERS = 6000  # of the examples together, and at most one for each token of the model's context
MOST_KEYS = 30


def prompted(model: Model, config: Config, training_rows: Iterable[Example]) -> CachedModel:
    """A model that runs on this machine is also held to the labels, as a server's grammar would hold it."""
    rows = list(islice((row for row in training_rows if row.has_answer and not row.is_text), ROWS_READ))
    labels = sorted(label_counts(rows))
    context = model.base.context_length if isinstance(model, LocalModel) else None
    shown = list(islice(_examples(rows, min(MOST_CHARACTERS, context or MOST_CHARACTERS)), config.eval.examples))
    shows_working = any(row.answer.get("reasoning_content") or row.answer["content"] != answer_of(row) for row in shown)
    if isinstance(model, LocalModel | GgufModel) and not shows_working:
        model = replace(model, labels=labels)
    briefing = Briefing(labels, bool(labels), rows=shown, rows_shown=len(shown), is_fixed=True)
    asked = CachedModel(PROMPTED, model, config.cache_dir, _format_of(rows), briefing=briefing)
    try:
        if model.encoder:
            model.encoder.check_prompt(HELLO.with_system("Be brief."))
    except TemplateMismatch:
        return replace(asked, has_no_system_role=True)
    return asked


def _examples(rows: Sequence[Example], characters: int) -> Iterator[Example]:
    """Yields rows that fit together, and no answer twice until each has had its turn."""
    turns: Counter[str] = Counter()

    def turn_of(row: Example) -> int:
        turns[answer := answer_of(row)] += 1
        return turns[answer]

    fit = sorted(
        (row for row in rows if row.is_single_turn and not row.answer.get("tool_calls")),
        key=lambda row: digest(row.request),
    )
    for row in sorted(fit, key=turn_of):
        if (size := len(row.request) + len(row.answer["content"])) <= characters / 2:
            characters -= size
            yield row


def _format_of(rows: Sequence[Example]) -> str:
    """Returns an instruction where the answers are JSON. The examples show any other format."""
    values = [parsed(answer) for row in rows if is_json(answer := row.answer["content"])]
    if not values or len(values) < SHORT_SHARE * len(rows):
        return ""
    keys = Counter(key for value in values if isinstance(value, dict) for key in value).most_common(MOST_KEYS)
    listed = ", ".join(json.dumps(key, ensure_ascii=False) for key, _ in keys)
    return "Answer with JSON and nothing else." + f" Its keys are {listed}." * bool(keys)
