"""General samples to replay: prepared as any data is, and kept clear of the task's held-out rows."""

from collections import Counter
from dataclasses import replace
from itertools import chain

from data_prep import dedup
from data_prep.prepared import Part, Prepared, Rejection
from data_prep.stage import prepare_anew
from retort.config.schema import Config, DataConfig
from retort.errors import InputError
from retort.io.files import digest
from retort.io.sources import DOCUMENTS, data_sources, data_suffix
from retort.model.base import BaseModel
from retort.tokenization.windows import documents_of

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 300


class ReplayData(DataConfig):
    SECTION = "replay"


def prepare_replay(config: Config, base: BaseModel, task: Prepared) -> Prepared:
    """Its test part is for measuring forgetting. None of the task's column names, filters or system prompt apply."""
    wanted = config.replay
    data = ReplayData(
        path=wanted.sources,
        prompt=wanted.prompt,
        completion=wanted.completion,
        validation=0,
        test=HELD_OUT_SHARE,
        max_length=wanted.max_length or task.report["max_length"],
        reasoning=config.data.reasoning,
        ignore=config.data.ignore,
        skip_unreadable=config.data.skip_unreadable,
        privacy=config.data.privacy,
    )
    are_files = all(data_suffix(source.path) in DOCUMENTS for source in data_sources(data)["train"])
    # Rows of any kind can be replayed. Of a pair, only the chosen answer is trained.
    general = prepare_anew(
        data,
        base,
        config.seed,
        needs_answers=not wanted.own_answers,
        drops_long_rows=True,
        device=config.device,
        objective="sft" if wanted.own_answers else "text" if config.objective == "text" and are_files else "auto",
    )
    rows = Part.of_encoded(chain(general.train, general.test))
    drawn = sorted(range(len(general.train), len(rows)), key=lambda at: digest(rows.examples[at].messages))
    # A row that the task trains on can't show forgetting. DPO only shares its prompt.
    taught = {dedup.asked(row, with_system=False) for row in task.train.examples if not row.rejected}
    held_out = [at for at in drawn if dedup.asked(rows.examples[at], with_system=False) not in taught][:MOST_HELD_OUT]
    test, others = rows.only(held_out), rows.only(sorted(set(range(len(rows))) - set(held_out)))
    judged = [*task.validation.examples, *task.test.examples]
    related = dedup.among(others.examples, [*judged, *documents_of(judged), *test.examples])
    dropped = [Rejection.of(others.examples[at], "twin_of_held_out", match) for at, match in related.items()]
    rejected = [*general.rejected, *dropped]
    train = others.only([at for at in range(len(others)) if at not in related])
    if not train or not test:
        raise InputError("replay.path: its rows repeat the task's. Replay needs other, general data.")
    report = {
        "rows": {"train": len(train), "test": len(test)},
        "rejected": dict(Counter(r.reason for r in rejected).most_common()),
    }
    return replace(general, train=train, test=test, rejected=rejected, report=report | {"max_length": data.max_length})
