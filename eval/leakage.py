"""Refusing a gate whose rows a model in it was trained on."""

from collections.abc import Callable
from functools import cache

from data_prep.seen import Hashes
from eval.results import rows as count_of
from eval.rows import Rows
from retort.config.schema import Config, Gate
from retort.errors import InputError
from retort.privacy.scrub import Scrubber

SEEN_SHARE = 0.01  # in logged prompts, a greeting or two will recur by chance


class LeakageCheck:
    """Each model's hashes are found once, and each set of rows is compared with them once."""

    def __init__(self, config: Config) -> None:
        self._scrubber = cache(lambda: Scrubber(config.data.privacy, config.device))
        self._hashes: dict[str, Hashes] = {}
        self._seen = cache(lambda rows, who: rows.seen_among(self._hashes[who], self._scrubber))

    def refuse(self, gate: Gate, rows: Rows, who: str, trained_on: Callable[[], Hashes]) -> None:
        if who not in self._hashes:
            self._hashes[who] = trained_on()
        if len(seen := self._seen(rows, who)) > SEEN_SHARE * len(rows):
            key = "data" if gate.data else "data.test=FILE"
            remedy = "" if gate.vs else " If these rows are the requirement itself, add interval: false."
            raise InputError(
                f"{who} trained on {len(seen):,} of its {count_of(len(rows))}, such as {seen[0]}, which would "
                f"flatter it. Give rows that it hasn't seen, with {key}.{remedy}"
            )
