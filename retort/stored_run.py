"""Reading a training run that some earlier command left. Nothing here loads torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from retort.errors import InputError
from retort.example import Example
from retort.files import is_whole, read_json, read_jsonl

FORMAT_VERSION = 1
SYSTEM_PROMPT = "system.txt"
# Where a run keeps models, from the run's folder.
MODEL_PLACES = ("model", "export/merged", "export/model.gguf", "checkpoints/step-*")
OF_DATA_FILES = ("path", "validation", "test", "encoding")


@dataclass(frozen=True)
class StoredRun:
    path: Path

    @staticmethod
    def around(name: str) -> "StoredRun | None":
        """The run that `name` is, or whose model or export it is."""
        path = Path(name).expanduser().resolve()
        for folder in [path, *path.parents[:2]] if name and path.exists() else ():
            place = path.relative_to(folder)
            is_model = folder == path or any(place.match(pattern) for pattern in MODEL_PLACES)
            if is_model and all(
                (folder / file).is_file() for file in ("manifest.json", "config.yaml", "data/test.jsonl")
            ):
                if read_json(folder / "manifest.json").get("format_version", 0) > FORMAT_VERSION:
                    raise InputError(f"{folder} was written by a newer Retort. Upgrade to open it.")
                return StoredRun(folder)
        return None

    def examples(self, part: str) -> Iterator[Example]:
        """With the answers that the model learned or was tested on: the teacher's, if it had one."""
        stage = "teacher" if is_whole(self.path / "teacher") else "data"
        return (Example(**row) for row in read_jsonl(self.path / stage / f"{part}.jsonl"))

    def held_out_replay(self) -> list[Example]:
        path = self.path / "replay" / "test.jsonl"
        return [Example(**row) for row in read_jsonl(path)] if path.is_file() else []

    def is_tested_against_teacher(self) -> bool:
        report = self.path / "teacher" / "report.json"
        return report.is_file() and read_json(report)["test_answers"] == "teacher"

    def data_report(self) -> dict[str, Any]:
        return dict(read_json(self.path / "data" / "report.json"))

    def recipe_for_gates(self) -> dict[str, Any]:
        """The run's gates and its way of reading rows, without its model, its data files or its folder."""
        config = yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))
        data = {key: value for key, value in config["data"].items() if key not in OF_DATA_FILES}
        kept = {
            key: config[key]
            for key in ("name", "fairness", "teacher", "eval", "wandb", "cache_dir", "export")
            if key in config
        }
        if (self.path / SYSTEM_PROMPT).is_file():
            data["system_file"] = str(self.path / SYSTEM_PROMPT)
        return kept | {"data": data, "model": {"precision": config["model"]["precision"]}}
