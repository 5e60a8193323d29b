"""metrics.jsonl, and all that follows from it: the best step, early stopping and divergence.

Since nothing else remembers these, a resumed run decides as an unbroken one does.
"""

import json
import math
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from retort.files import read_jsonl, write_jsonl

RECENT_STEPS = 10
# Under loss scaling, gradients overflow until the scale has come down, and those updates are skipped.
OVERFLOWS_IN_A_ROW = 30


class History:
    def __init__(self, path: Path, rows: list[dict[str, Any]]) -> None:
        self.path, self.rows = path, rows

    @staticmethod
    def read(path: Path) -> "History":
        return History(path, list(read_jsonl(path)))

    @staticmethod
    def resume(path: Path, step: int) -> "History":
        """Forget the steps after `step`, which are about to be taken again."""
        rows = list(islice(read_jsonl(path), step)) if step and path.exists() else []
        write_jsonl(path, rows)
        return History(path, rows)

    def append(self, row: dict[str, Any]) -> None:
        """A figure that isn't finite is kept as null, since JSON has no NaN."""
        self.rows.append({key: value if math.isfinite(value) else None for key, value in row.items()})
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")

    @property
    def validated(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if row.get("validation_loss") is not None]

    @property
    def keeps_last(self) -> bool:
        """A fairness term gives up some cross-entropy, so the lowest would be where it had worked least."""
        return bool(self.rows) and "fairness" in self.rows[0]

    @property
    def best(self) -> dict[str, Any] | None:
        if self.keeps_last:
            return next(reversed(self.validated), None)
        return min(self.validated, key=lambda row: row["validation_loss"], default=None)

    def out_of_patience(self, patience: int) -> bool:
        best = self.best
        return bool(patience and best and sum(row["step"] > best["step"] for row in self.validated) >= patience)

    def tokens_per_second(self, last: int = 0) -> float:
        rows = self.rows[-last:]
        return float(sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows))

    def divergence(self, *, loss_scaling: bool, final: bool) -> str | None:
        """What shows that training has gone wrong, if anything does."""
        first, last = self.rows[0], self.rows[-1]
        if last["loss"] is None or last.get("validation_loss", 0) is None:
            return "the loss is not finite"
        tolerated = OVERFLOWS_IN_A_ROW if loss_scaling else 1
        if len(self.rows) >= tolerated and all(row["grad_norm"] is None for row in self.rows[-tolerated:]):
            return "the gradient is not finite"
        start = max(first["loss"], first.get("base_validation_loss") or 0)
        recent = fmean(row["loss"] for row in self.rows[-RECENT_STEPS:])
        if recent > 1.5 * start + 1 and (final or len(self.rows) >= RECENT_STEPS):
            return f"the loss has risen from {start:.3g} to {recent:.3g}"
        # Overfitting also raises the validation loss, but only once the training loss is far down.
        before, now = first.get("base_validation_loss"), last.get("validation_loss")
        if before is not None and now is not None and now > 1.1 * before + 0.5 and last["loss"] > before / 2:
            return f"the validation loss has risen from {before:.3g} to {now:.3g}"
        return None
