"""The calibration rows: asked as in service, kept apart from all other rows, and with related ones counted once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from data_prep import dedup
from data_prep.readers.as_is import read_as_is
from eval.rows import Rows
from retort.config.schema import Config
from retort.example import Example, usual_system_prompt, usual_tools
from retort.io.files import digest
from retort.privacy.scrub import Scrubber


@dataclass(frozen=True)
class CalibrationRows:
    examples: list[Example]  # one of each related group
    group_sizes: dict[str, int]  # by that one's id
    read: int

    @staticmethod
    def of(
        config: Config, split_off: Sequence[Example], like: Sequence[Example], others: Iterable[Example]
    ) -> "CalibrationRows":
        """A file's rows get the system prompt and tools that `like` share. `others` train, validate or feed a gate."""
        rows = scrubbed = list(split_off)
        if file := config.cascade.file:
            key, system, tools = "cascade.data", usual_system_prompt(like), usual_tools(like)
            read = read_as_is(key, [file], config.data, with_system=not system).examples
            rows = [replace(row.with_system(system), tools=row.tools or tools) for row in read]
            scrubber = Scrubber(config.data.privacy, config.device)
            scrubbed = [scrubber.scrub(row).example for row in rows]  # as the training rows were

        def grouped(examples: Sequence[Example]) -> Rows:
            return Rows("", examples, keep_together=config.data.keep_together)

        others = list(others)
        repeats, owners = dedup.among(scrubbed, others) if rows else {}, set(grouped(others).owners) - {""}
        is_owned = [owner in owners for owner in grouped(rows).owners]
        unseen = [row for at, row in enumerate(rows) if at not in repeats and not is_owned[at]]
        unseen.sort(key=lambda row: digest([config.seed, row.prompt]))
        groups = grouped(unseen).groups.tolist() if unseen else []
        chosen, sizes = dict(zip(groups, unseen, strict=True)), Counter(groups)
        return CalibrationRows(list(chosen.values()), {row.id: sizes[at] for at, row in chosen.items()}, len(rows))

    def __str__(self) -> str:
        count, unseen = len(self.examples), sum(self.group_sizes.values())
        related = (
            f" of {self.read:,}; {self.read - unseen:,} repeat other parts' rows, and {unseen - count:,} each other"
        )
        return f"{count:,} calibration rows" + related * (count < self.read)
