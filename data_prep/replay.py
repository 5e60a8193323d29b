"""General samples to replay: prepared as any data is, and kept clear of the task's held-out rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from data_prep import twins
from data_prep.prepare import prepare_anew
from data_prep.prepared import Prepared, Rejection
from retort.base_model import BaseModel
from retort.config import Config, DataConfig
from retort.errors import InputError
from retort.example import Example
from retort.files import digest

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 300


def prepare_replay(config: Config, base: BaseModel, task: Prepared) -> Prepared:
    """Its test part is for measuring forgetting. None of the task's column names, filters or system prompt apply."""
    wanted = config.replay
    data = DataConfig(
        path=wanted.sources,
        prompt=wanted.prompt,
        completion=wanted.completion,
        validation=0,
        test=HELD_OUT_SHARE,
        max_length=wanted.max_length or task.report["max_length"],
        skip_unreadable=config.data.skip_unreadable,
        privacy=config.data.privacy,
    )
    try:
        general = prepare_anew(data, base, config.seed, needs_answers=not wanted.own_answers, drops_long_rows=True)
    except InputError as error:
        message = str(error)
        for key in ("path", "prompt", "completion", "max_length"):
            message = message.replace(f"data.{key}", f"replay.{key}")
        raise InputError(message) from error

    held_out = sorted(range(len(general.test)), key=lambda at: digest(general.test.examples[at].messages))
    related = _twins_among(general.train.examples, [*task.validation.examples, *task.test.examples])
    rejected = [
        *general.rejected,
        *(Rejection.of(general.train.examples[at], "twin_of_held_out") for at in sorted(related)),
    ]
    train = general.train.only([at for at in range(len(general.train)) if at not in related])
    if not train:
        raise InputError(
            "replay.path: every row is a twin of a validation or test row. Replay needs other, general data."
        )
    test = general.test.only(held_out[:MOST_HELD_OUT])
    report = {
        "rows": {"train": len(train), "test": len(test)},
        "rejected": dict(Counter(r.reason for r in rejected).most_common()),
    }
    return replace(general, train=train, test=test, rejected=rejected, report=report | {"max_length": data.max_length})


def _twins_among(rows: Sequence[Example], held_out: Sequence[Example]) -> set[int]:
    """By what the user says alone, since the two differ in their system prompts anyway."""
    asked = [twins.asked(example, with_system=False) for part in (rows, held_out) for example in part]
    distinct = list(dict.fromkeys(asked))
    labels = twins.twin_groups(list(map(twins.signatures_of, distinct)), distinct.__getitem__).tolist()
    group = dict(zip(distinct, labels, strict=True))
    taken = {group[text] for text in asked[len(rows) :]}
    return {at for at, text in enumerate(asked[: len(rows)]) if group[text] in taken}
