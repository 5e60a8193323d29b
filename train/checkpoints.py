"""checkpoints/step-N: each appears whole, and only the best and the newest are kept."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from retort.files import discard, whole

NOT_THE_MODEL = shutil.ignore_patterns("*.pt", "trainer_state.json", "README.md")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    @property
    def steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    @property
    def newest(self) -> int:
        return max(self.steps, default=0)

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        with whole(self.path(step)) as partial:
            partial.mkdir()
            yield partial

    def prune(self, best: int | None) -> None:
        for step in self.steps[:-1]:
            if step != best:
                discard(self.path(step))

    def copy_weights(self, step: int, destination: Path) -> None:
        shutil.copytree(self.path(step), destination, ignore=NOT_THE_MODEL)
