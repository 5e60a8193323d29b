"""Stand-ins for whatever goes to W&B or into a file that can be shared."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from retort.config.schema import Config
from retort.example import with_strings
from retort.privacy.findings import Finding
from retort.privacy.labels import PERSON_COLUMN, answer_to
from retort.privacy.names import is_nameable, is_whole_name
from retort.privacy.scrub import (
    Scanned,
    Scrubber,
    credible_values,
)


def shareable(value: Any, scrubber: Scrubber, columns: Mapping[str, str] | None = None) -> Any:
    """Returns nested lists and dicts with stand-ins in every text but the keys.

    `columns` gives the column of each cell that the texts hold. Its name may show what the cell is.
    """
    if not scrubber.config.enabled:
        return value
    columns = columns or {}
    written = dict.fromkeys(columns, "")
    with_strings(value, lambda text: written.setdefault(text, ""))
    scrubber.expect(written)
    texts = scrubber.scan(("user", text) for text in written)
    texts[1:] = [
        scrubber.with_labels(text, answer_to(last.view.text, text.view.text)) for last, text in pairwise(texts)
    ]
    texts = [_in_column(text, columns[text.written], scrubber) if text.written in columns else text for text in texts]
    if not (values := credible_values(texts)):
        return value
    return with_strings(value, dict(zip(written, scrubber.rewrite(texts, values).texts, strict=True)).__getitem__)


def sharing(config: Config, labels: Iterable[str] = ()) -> Callable[[Any], Any]:
    """Returns `shareable` for a run's texts. Its labels count as cells, since they may be people, as assignees are."""
    columns = dict.fromkeys(sorted(labels), next(iter(config.data.completion), "answer"))
    return partial(shareable, scrubber=Scrubber(config.data.privacy, config.device), columns=columns)


def _in_column(text: Scanned, column: str, scrubber: Scrubber) -> Scanned:
    plain = text.view.text
    if is_whole_name(plain) or (PERSON_COLUMN.search(column.replace("_", " ")) and is_nameable(plain)):
        return replace(text, findings=text.findings or [Finding("name", plain, 0)])
    return scrubber.with_labels(text, [(column, 0, len(plain))])
