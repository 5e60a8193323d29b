"""metrics.jsonl, and all that follows from it: the best step, early stopping and divergence.

Since nothing else remembers these, a resumed run decides as an unbroken one does.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

from retort.io.files import read_jsonl, sync, write_jsonl

RECENT_STEPS = 10
LOSS, ERROR = "validation_loss", "validation_error"  # the second is the mean chance of a wrong label
# Under loss scaling, gradients overflow until the scale has come down, and those updates are skipped.
OVERFLOWS_IN_A_ROW = 30


def described_validation(row: Mapping[str, Any]) -> str:
    return f"loss {row[LOSS]:.4f}" + (f", error {row[ERROR]:.2%}" if ERROR in row else "")


class History:
    def __init__(self, path: Path, rows: list[dict[str, Any]], file: TextIO | None = None) -> None:
        self.path, self.rows, self._file = path, rows, file

    @staticmethod
    def read(path: Path) -> "History":
        return History(path, list(read_jsonl(path)))

    @staticmethod
    @contextmanager
    def resumed(path: Path, saved: Path, step: int) -> Iterator["History"]:
        """From a checkpoint's copy, so later steps are forgotten. The file stays open, since a bucket can't append."""
        rows = list(islice(read_jsonl(saved), step)) if step else []
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
            file.flush()
            yield History(path, rows, file)
        sync(path)

    def append(self, row: dict[str, Any]) -> None:
        """A figure that isn't finite is kept as null, since JSON has no NaN."""
        self.rows.append({key: value if math.isfinite(value) else None for key, value in row.items()})
        print(json.dumps(self.rows[-1]), file=self._file, flush=True)

    def choose_among(self, steps: Collection[int]) -> None:
        """Rule out the better steps whose checkpoints are gone."""
        while (best := self.best) and best["step"] not in steps:
            best["checkpoint_lost"] = True
        write_jsonl(self.path, self.rows)

    @property
    def validated(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if row.get("validation_loss") is not None]

    @property
    def criterion(self) -> str:
        """The figure that chooses the checkpoint. Lower is better."""
        return ERROR if (rows := self.validated) and all(ERROR in row for row in rows) else LOSS

    @property
    def keeps_last(self) -> bool:
        """A fairness term gives up some cross-entropy, so the lowest would be where it had worked least."""
        return bool(self.rows) and "fairness" in self.rows[0]

    @property
    def best(self) -> dict[str, Any] | None:
        candidates = [row for row in self.validated if not row.get("checkpoint_lost")]
        if self.keeps_last:
            return next(reversed(candidates), None)
        return min(candidates, key=itemgetter(self.criterion, LOSS), default=None)

    @property
    def kept_step(self) -> int:
        return int(self.best["step"]) if self.best else len(self.rows)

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
