"""Writing to a run's folder: its lock, its cached stages, and how it ended. docs/runs.md describes the format."""

import errno
import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from retort import __version__
from retort.config.schema import Config, as_plain
from retort.errors import Exit, InputError, RetortError, RunError, Stopped
from retort.io.console import say
from retort.io.files import (
    PARTIAL,
    atomic_write,
    clear_unfinished,
    digest,
    discard,
    explaining_full_disk,
    file_digest,
    is_complete,
    move,
    read_json,
    read_users_text,
    sync,
    unwritable,
    write_json,
    write_text,
)
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.model.loading import NF4
from retort.runs.checksums import ROW_FILES, WEIGHT_FILES, described, users_files
from retort.runs.identity import ADDED_IN_2, identity_of, upgraded
from retort.runs.identity import VERSION as IDENTITY_VERSION
from retort.runs.stored import CONFIG, FORMAT_VERSION, SYSTEM_PROMPT, StoredRun, as_recipe

LIBRARIES = ("torch", "transformers", "peft", "trl", "bitsandbytes", "accelerate", "datasets")
DEFAULTS_VERSION = 2  # of the rules for settings that a job leaves open
LOCK = ".lock"
SET_ASIDE = "set-aside"
TRAINING = ("checkpoints", "model")
USED_BY = {"data": ("teacher", "replay", *TRAINING), "teacher": TRAINING, "replay": TRAINING}


@dataclass(frozen=True)
class RunFolder(StoredRun):
    """A run that this process may write to."""

    identity: dict[str, Any]

    @staticmethod
    def locate(config: Config, base: BaseModel, teacher: dict[str, Any] | None = None) -> "RunFolder":
        """Where this config's run lives. Nothing is written, and a folder that holds anything else is refused."""
        identity = identity_of(config, base) | {key: value for key, value in (teacher or {}).items() if value}
        earlier = {key: value for key, value in identity.items() if key not in ADDED_IN_2}
        if not config.out and (path := _default_path(config.name, earlier)).exists():
            with suppress(InputError):  # the first release gave it this name
                return RunFolder.at(str(path), config.name, identity)
        return RunFolder.at(config.out, config.name, identity)

    @staticmethod
    def at(out: str | None, name: str, identity: dict[str, Any]) -> "RunFolder":
        folder = RunFolder(Path(out).expanduser() if out else _default_path(name, identity), identity)
        folder._refuse_foreign()
        return folder

    @staticmethod
    def of_evaluation(path: Path) -> "RunFolder | None":
        """If python -m eval left this folder."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            if "eval.model" in (identity := read_json(StoredRun(path).manifest_file)["identity"]):
                return RunFolder(path, identity)
        return None

    def is_built_on(self, stage: Path) -> bool:
        """Says whether a later stage has used this one."""
        later = (self.path / name for name in USED_BY.get(stage.name, ()))
        return any(is_complete(folder) and any(folder.glob("[!.]*")) for folder in later)

    @property
    def has_begun_training(self) -> bool:
        return self.is_built_on(self.replay)

    def store(self, stage: Path, write: Callable[[Path], object]) -> None:
        """Has `write` fill the stage's folder, unless it is sound. What was built on must come out the same again."""
        if self.is_sound(stage):
            if not self.checksums.has(stage):
                self.checksums.record(stage)
            return
        if not is_complete(stage):
            with atomic_write(stage) as partial:
                partial.mkdir()
                write(partial)
                if self.is_built_on(stage):
                    self._refuse_other_files(stage, partial)
                self.checksums.forget(stage)
        else:
            with TemporaryDirectory(PARTIAL, ".rebuilt-", self.path) as scratch:
                write(rebuilt := Path(scratch))
                if stage == self.model or self.is_built_on(stage):
                    self._refuse_other_files(stage, rebuilt)
                self.set_aside(self.checksums.damage(stage))
                _move_files(rebuilt, stage)
        self.checksums.record(stage)

    def rewrite(self, stage: Path, write: Callable[[Path], object]) -> None:
        """Has `write` give a sound stage new files."""
        with TemporaryDirectory(PARTIAL, ".rebuilt-", self.path) as scratch:
            write(Path(scratch))
            self.checksums.forget(stage)
            _move_files(Path(scratch), stage)
        self.checksums.record(stage)

    def set_aside(self, damage: dict[str, str]) -> None:
        """Moves changed files out of the way of new ones. They are kept, since the change may be a user's edit."""
        changed = [self.path / name for name in damage if (self.path / name).is_file()]
        kept = f" What was there is in {self.path / SET_ASIDE}." * bool(changed)
        for file in changed:
            self._move_aside(file)
        say("repair", f"{described(damage)}, so its stage is run again.{kept}", "yellow")

    def delete(self, output: Path, keep: bool = False) -> None:
        """Deletes a stage's output, but sets aside any file that a user put there, or with `keep` all of it."""
        self.checksums.forget(output)
        kept = [output] if keep else [] if output.is_symlink() else users_files(output)
        for path in kept:
            self._move_aside(path)
        if kept:
            say("run", f"Moved {kept[0]}{' and more' * (len(kept) > 1)} to {self.path / SET_ASIDE}.", "yellow")
        if output.exists():
            discard(output)

    def _move_aside(self, path: Path) -> None:
        place = self.path / SET_ASIDE / path.relative_to(self.path)
        place.parent.mkdir(parents=True, exist_ok=True)
        names = chain([place], (place.with_name(f"{place.name}.{number}") for number in count(2)))
        move(path, next(name for name in names if not name.exists()))

    def unrepairable(self, output: Path) -> InputError:
        damage = self.checksums.damage(output) or {output.name: "is missing"}
        remedy = {
            self.model: f"delete {self.model} to train again",
            self.metrics: f"judge the model with python -m eval eval.model={self.path}",
        }.get(output, "set another out to start afresh")
        return InputError(
            f"{self.path} is damaged: {described(damage)}, and it can't be made again as it was. "
            f"Restore it from a backup, or {remedy}."
        )

    def _refuse_other_files(self, stage: Path, rebuilt: Path) -> None:
        expected = {Path(name).name: checksum for name, checksum in self.checksums.expected(stage).items()}
        vital = [name for name in expected if any(map(Path(name).match, ROW_FILES + WEIGHT_FILES))]
        if not vital or not all((rebuilt / n).is_file() and file_digest(rebuilt / n) == expected[n] for n in vital):
            raise self.unrepairable(stage)

    @contextmanager
    def open(self, config: Config) -> Iterator[None]:
        """Claim the folder for this process, and record in it any error that ends the block."""
        with self._locked():
            self._refuse_foreign()
            with self._recording_death(), self._recording_errors(), explaining_full_disk():
                for folder in (self.path, self.checkpoints, self.export):
                    clear_unfinished(folder)
                self._begin(config)
                yield

    def refuse_other_precision(self, device: Device) -> None:
        if self.has_begun_training and (settled := read_json(self.manifest_file)["precision"]) != device.precision:
            raise InputError(
                f"{self.path} was trained in {settled}, and this would go on in {device.precision}. "
                f"Set model.precision={settled}, or set another out for a new run."
            )

    def record_precision(self, device: Device) -> None:
        write_json(self.manifest_file, read_json(self.manifest_file) | {"precision": device.precision})

    def forget_verdict(self) -> None:
        """An old verdict must not outlive a run that breaks."""
        self.delete(self.eval)
        for page in (self.report, self.model / "README.md", self.merged / "README.md"):
            page.unlink(missing_ok=True)

    def forget_cascade(self) -> None:
        self.checksums.forget(self.cascade)
        self.cascade.unlink(missing_ok=True)

    def record_verdict(self, verdict: str) -> Exit:
        exit_code = Exit.DONE if verdict == "pass" else Exit.NOT_PASSED
        self.record_status(verdict, exit_code)
        return exit_code

    def record_status(self, state: str, exit_code: Exit | None, message: str = "") -> None:
        write_text(self.status, _status(state, exit_code, message))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system holds the lock for this process, and lets go however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise unwritable("out", self.path, error) from None
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
                    raise InputError(
                        f"out: another process is using {self.path}. Wait for it, or set another out."
                    ) from error
                say("run", f"{self.path} is on a file system without locks. Start no second job on it.", "yellow")
            yield
        finally:
            os.close(descriptor)

    def _begin(self, config: Config) -> None:
        if not self.manifest_file.exists():
            manifest = {
                "format_version": FORMAT_VERSION,
                "identity_version": IDENTITY_VERSION,
                "defaults_version": DEFAULTS_VERSION,
                "id": uuid4().hex[:12],
                "versions": {"retort": __version__} | {name: version(name) for name in LIBRARIES},
                "quantization": NF4 if config.method.name == "qlora" else None,
                "identity": self.identity,
            }
            write_json(self.manifest_file, manifest)
        elif (manifest := read_json(self.manifest_file)).get("identity_version") != IDENTITY_VERSION:
            write_json(self.manifest_file, manifest | {"identity_version": IDENTITY_VERSION, "identity": self.identity})
        write_text(self.path / CONFIG, as_recipe(as_plain(config)))
        if config.data.system_file and "model.name" in self.identity:  # for gates and chats from elsewhere, later
            write_text(self.path / SYSTEM_PROMPT, read_users_text("data.system_file", config.data.system_file))
            self.checksums.record(self.path / SYSTEM_PROMPT)
        self.record_status("running", None)

    @contextmanager
    def _recording_death(self) -> Iterator[None]:
        """A process that is killed can't write its status, so a shell waits for its end and does."""
        status = _status("broke", Exit.BROKE, "The process died. What was saved is kept: run the same command again.")
        script = 'trap "" INT TERM USR1; read -r _ || { printf %s "$1" > "$2" && mv "$2" "$3"; }'
        paths = [self.path / f".died{PARTIAL}", self.status]
        command = ["/bin/sh", "-c", script, "retort-status", status, *(str(path.absolute()) for path in paths)]
        with Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True) as watcher:
            try:
                yield
            finally:
                watcher.communicate(b"\n")

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            ending = Stopped() if isinstance(error, KeyboardInterrupt) else error
            ending = ending if isinstance(ending, RetortError) else RunError(type(error).__name__)
            with suppress(OSError):  # the disk may be what is wrong
                if self.manifest_file.exists():
                    self.record_status(ending.exit_code.name.lower(), ending.exit_code, str(ending))
            raise

    def _refuse_foreign(self) -> None:
        if not self.path.exists():
            return
        remedy = "It was left untouched; set another out."
        if self.path.is_dir() and all(p.name == LOCK or p.name.endswith(PARTIAL) for p in self.path.iterdir()):
            return
        try:
            manifest = read_json(self.manifest_file)
            written_as = manifest["format_version"]
            stored = upgraded(manifest, self) if written_as <= FORMAT_VERSION else {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            if self.status.is_file() and (self.path / CONFIG).is_file():
                raise InputError(
                    f"out: {self.manifest_file} is missing or damaged, so nothing shows which run the folder holds. "
                    "Restore it from a backup, or set another out."
                ) from error
            raise InputError(f"out: {self.path} holds files that are not a Retort run. {remedy}") from error
        if written_as > FORMAT_VERSION:
            raise InputError(f"out: {self.path} was written by a newer Retort. Upgrade to open it.")
        if changed := sorted(key for key in stored | self.identity if stored.get(key) != self.identity.get(key)):
            raise InputError(f"out: {self.path} holds another run, which differs in {', '.join(changed)}. {remedy}")


def _move_files(source: Path, destination: Path) -> None:
    for file in list(source.iterdir()):
        sync(file)
        move(file, destination / file.name)


def _default_path(name: str, identity: dict[str, Any]) -> Path:
    return Path("runs") / f"{name}-{digest(identity)[:8]}"


def _status(state: str, exit_code: Exit | None, message: str) -> str:
    return json.dumps({"state": state, "exit_code": exit_code, "message": message}, indent=2) + "\n"
