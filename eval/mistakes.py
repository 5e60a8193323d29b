"""Where a classifier goes wrong on the test rows: answers that are no label, and labels taken for others."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from eval.results import rows
from eval.rows import TEST
from retort.config.schema import Config
from retort.inference.cascade import FALLBACK
from retort.io.files import read_jsonl
from retort.privacy.outgoing import sharing
from retort.runs.stored import StoredRun

CONFUSIONS, EXAMPLES, NON_LABELS = 5, 2, 3
SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Confusion:
    label: str
    answer: str
    count: int
    of: int  # test rows with that label
    prompts: list[str]

    def __str__(self) -> str:
        return f"{self.label} → {self.answer} ({self.count:,} of {self.of:,})"


@dataclass(frozen=True)
class Mistakes:
    """Its texts are scrubbed."""

    answered: int
    no_label: int
    non_labels: list[str]  # the commonest of those answers
    confusions: list[Confusion]  # commonest first

    @staticmethod
    def stored(run: StoredRun, config: Config, labels: Collection[str]) -> "Mistakes | None":
        """Returns None where the answers are not labels, or no gate asked for any."""
        predictions = read_jsonl(run.eval / "predictions.jsonl") if labels else ()
        answered = [row for row in predictions if row["data"] == TEST and "prediction" in row]
        answered = [row for row in answered if row.get("answered_by") != FALLBACK]
        if not answered:
            return None
        share = sharing(config, labels)
        sizes = Counter(row["reference"] for row in answered)
        known = {*labels, *sizes}
        outside = Counter(row["prediction"] for row in answered if row["prediction"] not in known)
        confused: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for row in answered:
            if row["prediction"] != row["reference"] and row["prediction"] not in outside:
                confused.setdefault((row["reference"], row["prediction"]), []).append(row)
        confusions = []
        for (label, _), alike in sorted(confused.items(), key=lambda item: (-len(item[1]), item[0]))[:CONFUSIONS]:
            first, *_ = safe = share(alike[:EXAMPLES])
            prompts = [row["prompt"] for row in safe]
            confusions.append(Confusion(first["reference"], first["prediction"], len(alike), sizes[label], prompts))
        commonest = share([answer for answer, _ in outside.most_common(NON_LABELS)])
        return Mistakes(len(answered), outside.total(), [text[:SHOWN_CHARACTERS] for text in commonest], confusions)

    @property
    def outside_labels(self) -> str:
        examples = " or ".join(f'"{" ".join(text.split())}"' for text in self.non_labels)
        share = f"{self.no_label:,} of {rows(self.answered)} ({self.no_label / self.answered:.1%})"
        return (
            f"The answer is no label on {share}, such as {examples}." if self.no_label else "Every answer is a label."
        )
