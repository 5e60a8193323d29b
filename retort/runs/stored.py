"""A run's folder: where its files are, and reading them. Nothing here loads torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from retort.errors import InputError
from retort.example import Example, with_strings
from retort.io.files import is_complete, read_json, read_jsonl
from retort.runs.checksums import Checksums, described

FORMAT_VERSION = 1
CONFIG, SYSTEM_PROMPT = "config.yaml", "system.txt"
# Where a run keeps models, from the run's folder.
MODEL_PLACES = ("model", "export/merged", "export/model.gguf", "checkpoints/step-*")
OF_DATA_FILES = ("path", "train_only", "validation", "test", "encoding", "drop")
OF_GATES = ("gates", "models", "judges", "judge_controls", "judge_tokens", "max_new_tokens", "labels_only", "examples")
RENAMED_METRICS = {"recall": "memorization"}
ESCAPED = "# A backslash before ${ keeps it as text.\n"
_INTERPOLATION = re.compile(r"(\\*)\$\{")


@dataclass(frozen=True)
class StoredRun:
    """Whatever reads a stage's files checks them first."""

    path: Path

    @staticmethod
    def is_at(folder: Path) -> bool:
        """A run that has lost a file is still a run, so that the loss is reported."""
        has_data = any((folder / "data" / name).is_file() for name in ("test.jsonl", "report.json"))
        return has_data and sum((folder / name).is_file() for name in ("manifest.json", CONFIG, "status.json")) > 1

    @staticmethod
    def around(name: str) -> "StoredRun | None":
        """The run that `name` is, or whose model or export it is."""
        given = Path(name).expanduser().absolute()
        paths = (given.resolve(), given) if name and given.exists() else ()  # a run's model/ may be a link
        for path, folder in [(each, parent) for each in paths for parent in [each, *each.parents[:2]]]:
            place, folder = path.relative_to(folder), folder.resolve()
            if (not place.parts or any(map(place.match, MODEL_PLACES))) and StoredRun.is_at(folder):
                if StoredRun(folder).manifest().get("format_version", 0) > FORMAT_VERSION:
                    raise InputError(f"{folder} was written by a newer Retort. Upgrade to open it.")
                return StoredRun(folder)
        return None

    @staticmethod
    def named(name: str) -> "StoredRun":
        if not (run := StoredRun.around(name)):
            raise InputError(f"{name} is not the folder of a training run.")
        return run

    @property
    def manifest_file(self) -> Path:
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
    def base(self) -> Path:
        """A copy of the weights under the run's adapter, where those were another run's."""
        return self.path / "base"

    @property
    def parent(self) -> Path:
        """A copy of the adapter that the run went on from."""
        return self.path / "parent"

    @property
    def reference(self) -> Path:
        return self.path / "reference"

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
    def merged(self) -> Path:
        return self.export / "merged"

    @property
    def cascade(self) -> Path:
        return self.path / "cascade.json"

    @property
    def labels_alone(self) -> Path:
        return self.path / "labels-alone"

    @property
    def suspects(self) -> Path:
        """It has no checksum, since users delete the lines of the rows that they want to keep."""
        return self.data / "suspects.jsonl"

    @property
    def grammar(self) -> Path:
        return self.path / "labels.gbnf"

    @property
    def curve(self) -> Path:
        return self.path / "learning-curve"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def checksums(self) -> Checksums:
        return Checksums(self.path)

    def is_sound(self, stage: Path) -> bool:
        """Says whether the stage has finished, and its files are as it wrote them."""
        return is_complete(stage) and not self.checksums.damage(stage)

    def checked(self, output: Path, only: str = "*") -> Path:
        """Returns a stage's folder or file, unless it is damaged. `only` is a pattern for the files that matter."""
        if damage := {name: why for name, why in self.checksums.damage(output).items() if Path(name).match(only)}:
            raise self._damaged(described(damage))
        return output

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = read_json(self.manifest_file)
            return dict(manifest, identity=dict(manifest["identity"]))
        except (OSError, ValueError, TypeError, KeyError):
            raise InputError(f"{self.path} is damaged: manifest.json is missing or unreadable. Restore it.") from None

    def examples(self, part: str) -> Iterator[Example]:
        """With the answers that the model learned or was tested on: the teacher's, if it had one."""
        return self._rows("teacher" if self.has_teacher else "data", part)

    def replayed(self, part: str) -> list[Example]:
        return list(self._rows("replay", part)) if "replay.path" in self.manifest()["identity"] else []

    @property
    def has_teacher(self) -> bool:
        return "teacher.model" in self.manifest()["identity"]

    def is_tested_against_teacher(self) -> bool:
        return self.has_teacher and read_json(self._stage("teacher") / "report.json")["test_answers"] == "teacher"

    def is_cascade(self, name: str) -> bool:
        """Says whether `name` is this run itself, and the run a cascade. Its model/ is the student alone."""
        is_itself = Path(name).expanduser().resolve() == self.path.resolve()
        return is_itself and bool(self.settings().get("cascade", {}).get("margin"))

    def prepared_rows(self, part: str) -> Iterator[Example]:
        """Returns the rows as they were before any teacher answered."""
        return self._rows("data", part)

    def teachers_rejections(self) -> dict[str, str]:
        """Returns the reason for each prompt that the teacher left with no answer, by the row's id."""
        rows = read_jsonl(self._stage("teacher") / "rejected.jsonl") if self.has_teacher else ()
        return {f"{row['file']}:{row['line']}": row["reason"] for row in rows}

    def data_report(self) -> dict[str, Any]:
        return dict(read_json(self._stage("data") / "report.json"))

    def system_file(self) -> Path | None:
        """Returns the copy of data.system_file, if the run had one."""
        if (path := self.checked(self.path / SYSTEM_PROMPT)).is_file():
            return path
        if "data.system_file" in self.manifest()["identity"]:
            raise self._damaged(f"{SYSTEM_PROMPT} is missing")
        return None

    def settings(self) -> dict[str, Any]:
        """Returns the run's config with today's names. It was resolved before it was stored, so all of it is text."""
        try:
            text = (self.path / CONFIG).read_text(encoding="utf-8")
            settings = dict(yaml.safe_load(text))
            _ = settings["dry_run"]  # the last key, since half a YAML file still parses
        except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
            raise self._damaged(f"{CONFIG} is missing, cut short or unreadable") from None
        for gate in filter(None, settings.get("eval", {}).get("gates", {}).values()):
            gate["metric"] = RENAMED_METRICS.get(gate.get("metric"), gate.get("metric"))
        return with_strings(settings, _unescape) if text.startswith(ESCAPED) else settings

    def recipe_for_gates(self) -> dict[str, Any]:
        """The run's gates and its way of reading rows, without its model, its data files or its folder."""
        config = self.settings()
        data = {key: value for key, value in config["data"].items() if key not in OF_DATA_FILES}
        data["system_file"] = (path := self.system_file()) and str(path)
        kept = {key: config[key] for key in ("name", "fairness", "teacher", "wandb", "cache_dir", "export")}
        kept |= {key: config[key] for key in ("objective", "dpo") if key in config}
        return kept | {"data": data, "eval": {key: value for key, value in config["eval"].items() if key in OF_GATES}}

    def _rows(self, stage: str, part: str) -> Iterator[Example]:
        return (Example(**row) for row in read_jsonl(self._stage(stage) / f"{part}.jsonl"))

    def _stage(self, name: str) -> Path:
        if not is_complete(self.checked(self.path / name)):
            raise InputError(f"The run in {self.path} has no {name}/. Run its training command again.")
        return self.path / name

    def _damaged(self, problem: str) -> InputError:
        return InputError(
            f"{self.path} is damaged: {problem}. Run its training command again to repair it, "
            "or restore it from a backup."
        )


def as_recipe(settings: dict[str, Any]) -> str:
    """Returns YAML that gives these same settings when it is read as a recipe."""
    safe = escaped(settings)
    return ESCAPED * (safe != settings) + str(yaml.safe_dump(safe, sort_keys=False, allow_unicode=True))


def escaped(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with every ${ kept from interpolation."""
    return dict(with_strings(settings, lambda text: _INTERPOLATION.sub(r"\1\1\\${", text)))


def _unescape(text: str) -> str:
    """An interpolation that a user has since written into the file stays text too."""
    return _INTERPOLATION.sub(lambda found: "\\" * (len(found[1]) // 2) + "${", text)
