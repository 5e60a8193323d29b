"""The folder that holds a run: its layout, its identity, and how it ended. docs/runs.md describes the format."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml

from retort import __version__
from retort.base_model import BaseModel
from retort.config import Config, as_plain
from retort.console import say
from retort.device import Device
from retort.errors import Exit, InputError, RetortError, RunError, Stopped
from retort.files import (
    PARTIAL,
    clear_unfinished,
    digest,
    discard,
    existing_file,
    explaining_full_disk,
    file_digest,
    read_json,
    read_users_text,
    unwritable,
    write_json,
    write_text,
)
from retort.loading import NF4
from retort.sources import KEYS, data_sources, resolve_sources
from retort.stored_run import FORMAT_VERSION, SYSTEM_PROMPT

LIBRARIES = ("torch", "transformers", "peft", "trl", "bitsandbytes", "accelerate", "datasets")
LOCK = ".lock"
# These change how a run is computed or stored, but not what it learns.
INCIDENTAL = ("save_every", "save_minutes", "pack_tokens", "memory_gib", "fast_path", "compile", "shard")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    identity: dict[str, Any]

    @staticmethod
    def locate(config: Config, base: BaseModel, teacher: dict[str, Any] | None = None) -> "RunFolder":
        """Where this config's run lives. Nothing is written, and a folder that holds anything else is refused."""
        return RunFolder.named(
            config.out, config.name, _identity(config, base) | {k: v for k, v in (teacher or {}).items() if v}
        )

    @staticmethod
    def named(out: str | None, name: str, identity: dict[str, Any]) -> "RunFolder":
        path = Path(out).expanduser() if out else Path("runs") / f"{name}-{digest(identity)[:8]}"
        folder = RunFolder(path, identity)
        folder._refuse_foreign()
        return folder

    @staticmethod
    def of_evaluation(path: Path) -> "RunFolder | None":
        """If python -m eval left this folder."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            if "eval.model" in (identity := read_json(path / "manifest.json")["identity"]):
                return RunFolder(path, identity)
        return None

    @property
    def manifest(self) -> Path:
        return self.path / "manifest.json"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def teacher(self) -> Path:
        return self.path / "teacher"

    @property
    def replay(self) -> Path:
        return self.path / "replay"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def eval(self) -> Path:
        return self.path / "eval"

    @property
    def export(self) -> Path:
        return self.path / "export"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @contextmanager
    def open(self, config: Config) -> Iterator[None]:
        """Claim the folder for this process, and record in it any error that ends the block."""
        with self._locked():
            self._refuse_foreign()
            with self._recording_errors(), explaining_full_disk():
                for folder in (self.path, self.checkpoints, self.export):
                    clear_unfinished(folder)
                self._begin(config)
                yield

    def refuse_other_precision(self, device: Device) -> None:
        started = self.model.exists() or any(self.checkpoints.glob("step-*"))
        if started and (settled := read_json(self.manifest)["precision"]) != device.precision:
            raise InputError(
                f"{self.path} was trained in {settled}, and this would go on in {device.precision}. "
                f"Set model.precision={settled}, or set another out for a new run."
            )

    def record_precision(self, device: Device) -> None:
        write_json(self.manifest, read_json(self.manifest) | {"precision": device.precision})

    def forget_verdict(self) -> None:
        """An old verdict must not outlive a run that breaks."""
        if self.eval.exists():
            discard(self.eval)
        for page in (self.report, self.model / "README.md", self.export / "merged" / "README.md"):
            page.unlink(missing_ok=True)

    def record_verdict(self, verdict: str) -> Exit:
        exit_code = Exit.DONE if verdict == "pass" else Exit.NOT_PASSED
        self.record_status(verdict, exit_code)
        return exit_code

    def record_status(self, state: str, exit_code: Exit | None, message: str = "") -> None:
        write_json(self.status, {"state": state, "exit_code": exit_code, "message": message})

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
        if not self.manifest.exists():
            manifest = {
                "format_version": FORMAT_VERSION,
                "id": uuid4().hex[:12],
                "versions": {"retort": __version__} | {name: version(name) for name in LIBRARIES},
                "quantization": NF4 if config.method.name == "qlora" else None,
                "identity": self.identity,
            }
            write_json(self.manifest, manifest)
        write_text(self.path / "config.yaml", yaml.safe_dump(as_plain(config), sort_keys=False, allow_unicode=True))
        if config.data.system_file and "model.name" in self.identity:  # for gates and chats from elsewhere, later
            write_text(self.path / SYSTEM_PROMPT, read_users_text("data.system_file", config.data.system_file))
        self.record_status("running", None)

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            ending = Stopped() if isinstance(error, KeyboardInterrupt) else error
            ending = ending if isinstance(ending, RetortError) else RunError(type(error).__name__)
            with suppress(OSError):  # the disk may be what is wrong
                if self.manifest.exists():
                    self.record_status(ending.exit_code.name.lower(), ending.exit_code, str(ending))
            raise

    def _refuse_foreign(self) -> None:
        if not self.path.exists():
            return
        remedy = "It was left untouched; set another out."
        if self.path.is_dir() and all(p.name == LOCK or p.name.endswith(PARTIAL) for p in self.path.iterdir()):
            return
        try:
            manifest = read_json(self.manifest)
            written_as, stored = manifest["format_version"], dict(manifest["identity"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"out: {self.path} holds files that are not a Retort run. {remedy}") from error
        if written_as > FORMAT_VERSION:
            raise InputError(f"out: {self.path} was written by a newer Retort. Upgrade to open it.")
        if changed := sorted(key for key in stored | self.identity if stored.get(key) != self.identity.get(key)):
            raise InputError(f"out: {self.path} holds another run, which differs in {', '.join(changed)}. {remedy}")


def _identity(config: Config, base: BaseModel) -> dict[str, Any]:
    """What decides the weights. Files count by their contents, so that they can move."""
    sections = {"method": config.method, "data": config.data, "train": config.train}
    identity = {
        f"{name}.{key}": value
        for name, section in sections.items()
        for key, value in as_plain(section).items()
        if key not in INCIDENTAL and not (name == "method" and config.method.name == "full" and key != "name")
    }
    for part, sources in data_sources(config.data).items():
        identity[KEYS[part]] = [file_digest(source.path) for source in sources]
    if config.data.system_file:
        identity["data.system_file"] = file_digest(existing_file("data.system_file", config.data.system_file))
    identity |= _fairness_identity(config) | _replay_identity(config)
    if config.data.privacy.level == "standard":
        del identity["data.privacy"]["level"]
    identity["data.reasoning"] = config.data.reasoning == "remove" and "remove"
    identity["model.new_tokens"] = list(config.model.new_tokens)
    # Leaving out what is switched off lets later releases add keys without renaming runs.
    identity = {key: value for key, value in identity.items() if value}
    template = digest(base.encoder.tokenizer.chat_template)
    return {"model.name": base.fingerprint, "model.template": template, "seed": config.seed, **identity}


def _fairness_identity(config: Config) -> dict[str, Any]:
    """Settings that only the gates use are left out."""
    fairness = config.fairness
    words = file_digest(existing_file("fairness.words", fairness.words)) if fairness.words else None
    settings = as_plain(fairness) | {"name": fairness.name != "none" and fairness.name, "words": words}
    settings |= {} if fairness.swaps else {"words": None, "opt_out": None}
    group = config.data.group if fairness.name == "group" or fairness.balance else None
    return {f"fairness.{key}": value for key, value in settings.items()} | {"data.group": group}


def _replay_identity(config: Config) -> dict[str, Any]:
    if not config.replay.is_on:
        return {}
    files = [file_digest(source.path) for source in resolve_sources("replay.path", config.replay.sources, "train")]
    return {f"replay.{key}": value for key, value in (as_plain(config.replay) | {"path": files}).items()}
