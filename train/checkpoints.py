"""checkpoints/step-N: each appears whole, is checked before use, and is the same however many devices wrote it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from retort.io.console import say
from retort.io.files import atomic_write, discard, file_digest, read_json, write_json
from train import row_losses, tokens

CHECKSUMS, METRICS, STATE = "checksums.json", "metrics.jsonl", "trainer_state.json"
OPTIMIZER, SCHEDULER = "optimizer.pt", "scheduler.pt"
NOT_THE_MODEL = ("*.pt", CHECKSUMS, METRICS, STATE, tokens.FILE, row_losses.FILE, "README.md")
NEWEST_KEPT = 2


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    @property
    def steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def newest_sound(self) -> int:
        """0 if there is none."""
        return next(filter(self.keep_if_sound, reversed(self.steps)), 0)

    def keep_if_sound(self, step: int) -> bool:
        if not self.path(step).exists():
            return False
        if damage := _damage(self.path(step)):
            say("train", f"The checkpoint of step {step} is damaged ({damage}), so it is dropped.", "yellow")
            discard(self.path(step))
        return not damage

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        with atomic_write(self.path(step)) as partial:
            partial.mkdir()
            yield partial
            write_json(partial / CHECKSUMS, {file.name: file_digest(file) for file in sorted(partial.iterdir())})

    def prune(self, best: int | None) -> None:
        for step in self.steps[:-NEWEST_KEPT]:
            if step != best:
                discard(self.path(step))

    def drop_optimizer_states(self) -> None:
        """They are twice the size of the weights, and only resuming needs them."""
        for folder in (self.path(step) for step in self.steps if (self.path(step) / CHECKSUMS).is_file()):
            with suppress(ValueError):  # a damaged one is dropped when it is next needed
                write_json(
                    folder / CHECKSUMS, {k: v for k, v in read_json(folder / CHECKSUMS).items() if k != OPTIMIZER}
                )
                (folder / OPTIMIZER).unlink(missing_ok=True)

    def can_resume_from(self, step: int) -> bool:
        return (self.path(step) / OPTIMIZER).is_file()

    def copy_weights(self, step: int, destination: Path) -> None:
        for file in self.path(step).iterdir():
            if not any(map(file.match, NOT_THE_MODEL)):
                shutil.copyfile(file, destination / file.name)  # a bucket refuses to copy times and modes


def _damage(folder: Path) -> str | None:
    """Any other error in reading is raised, since it may pass and the checkpoint be sound."""
    names = {file.name for file in folder.iterdir()}
    try:
        expected = dict(read_json(folder / CHECKSUMS))
    except (FileNotFoundError, ValueError, TypeError):
        return f"{CHECKSUMS} is missing or unreadable"
    if missing := sorted((expected.keys() | {STATE}) - (names & expected.keys())):
        return f"{missing[0]} is missing"
    return next((f"{name} has changed" for name in expected if file_digest(folder / name) != expected[name]), None)
