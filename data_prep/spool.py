"""Rows kept in a temporary file, so that memory doesn't grow with their text."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from typing import Any, overload


class Spool[T]:
    """The file has no name, so nothing else can read it and it goes when the process does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, pickled: bytes) -> int:
        self._ends.append(self._ends[-1] + self._file.write(pickled))
        self._file.flush()
        return len(self._ends) - 2

    def __getitem__(self, index: int) -> T:
        start, end = self._ends[index], self._ends[index + 1]
        row: T = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row


class Selection[T](Sequence[T]):
    def __init__(self, spool: Spool[T] | Sequence[T], indices: Sequence[int]) -> None:
        self._spool, self._indices = spool, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Selection[T]": ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Selection(self._spool, self._indices[index])
        return self._spool[self._indices[index]]
