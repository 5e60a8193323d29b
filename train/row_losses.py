"""Each training row's loss whenever it was trained on. Checkpoints carry the record, so a resumed run has all of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FILE = "row_losses.npy"
VISIT = np.dtype([("row", np.uint32), ("loss", np.float32)])


class RowLosses:
    def __init__(self, earlier: NDArray[Any]) -> None:
        self._parts = [earlier]

    @staticmethod
    def read(checkpoint: Path) -> "RowLosses":
        return RowLosses(np.load(path) if (path := checkpoint / FILE).is_file() else np.empty(0, VISIT))

    def append(self, visits: Sequence[tuple[int, float]]) -> None:
        self._parts.append(np.array(visits, VISIT))

    @property
    def visits(self) -> NDArray[Any]:
        """In the order of training, without those that the objective gave no loss for."""
        visits = np.concatenate(self._parts)
        return visits[np.isfinite(visits["loss"])]

    def save(self, checkpoint: Path) -> None:
        self._parts = [self.visits]
        np.save(checkpoint / FILE, self._parts[0])
