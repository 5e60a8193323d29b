"""checksums.json: what each finished stage of a run wrote, so that damage is found before it is trusted."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from retort.io.files import file_digest, is_complete, read_json, write_json
from retort.runs.history import History

FILE = "checksums.json"
UNKNOWN = ""  # the checksum of a file that was already damaged when it was first looked at
ROW_FILES = ("train.jsonl", "validation.jsonl", "test.jsonl")
WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "adapter_config.json", "config.json")
_TOKENIZER = ("tokenizer_config.json", "chat_template.jinja", "generation_config.json")
CHECKED = (
    *ROW_FILES,
    *WEIGHT_FILES,
    *_TOKENIZER,
    *("rejected.jsonl", "scrubbed.jsonl", "report.json", "metrics.jsonl", "system.txt", "trained_on.npy"),
    *("calibration.jsonl", "preferences.jsonl", "cascade.json", "logprobs.npy"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "*processor_config.json"),
    *("gates.json", "junit.xml", "predictions.jsonl", "comparison.json", "exports.json", "model.gguf", "Modelfile"),
)
REWRITTEN = ("README.md", "retort.json")  # by every command, and users may edit the second when the base moves
_REQUIRED = {
    **dict.fromkeys(["data", "teacher", "replay"], (*ROW_FILES, "rejected.jsonl", "report.json")),
    "model": _TOKENIZER,
    "export/merged": (*_TOKENIZER, "config.json"),
    "eval": ("gates.json", "junit.xml", "predictions.jsonl"),
}


@dataclass(frozen=True)
class Checksums:
    """A stage's output is a file, or the files directly in a folder. Names are paths from the run's folder."""

    run: Path

    def damage(self, output: Path) -> dict[str, str]:
        """Returns what is wrong with each damaged file."""
        return {
            name: "has changed" if (self.run / name).is_file() else "is missing"
            for name, checksum in self.expected(output).items()
            if not (self.run / name).is_file() or file_digest(self.run / name) != checksum
        }

    def are_all_sound(self) -> bool:
        return not any(self.damage(self.run / output) for output in self._recorded())

    def expected(self, output: Path) -> dict[str, str]:
        return self._recorded().get(self._name(output)) or self._inferred(output)

    def record(self, output: Path) -> None:
        checksums = {self._name(file): file_digest(file) for file in _files(output)}
        write_json(self.run / FILE, self._recorded() | {self._name(output): checksums})

    def has(self, output: Path) -> bool:
        return self._name(output) in self._recorded()

    def forget(self, output: Path) -> None:
        """Call this before an output is written anew. It covers the folders inside it too."""
        recorded, name = self._recorded(), self._name(output)
        kept = {key: value for key, value in recorded.items() if not Path(key).is_relative_to(name)}
        if kept != recorded:
            write_json(self.run / FILE, kept)

    def _recorded(self) -> dict[str, dict[str, str]]:
        """Only a name inside its own output is read, since the run may come from anyone."""
        with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            return {
                output: {name: value for name, value in files.items() if output in (name, Path(name).parent.as_posix())}
                for output, files in read_json(self.run / FILE).items()
            }
        return {}

    def _name(self, path: Path) -> str:
        return path.relative_to(self.run).as_posix()

    def _inferred(self, output: Path) -> dict[str, str]:
        """For an output with no checksums, as the first release left them: each file is judged by its own form."""
        if not (output.is_file() or is_complete(output)):
            return {}
        found = {file.name: file_digest(file) if _is_well_formed(file) else UNKNOWN for file in _files(output)}
        if output.is_file():
            return {self._name(output): found[output.name]}
        found = dict.fromkeys(_REQUIRED.get(self._name(output), ()), UNKNOWN) | found
        if found.get("report.json"):
            counts = (report := read_json(output / "report.json")).get("windows") or report.get("rows")
            found |= {} if isinstance(counts, dict) else {"report.json": UNKNOWN}
            for part, count in counts.items() if isinstance(counts, dict) else ():
                if found.get(f"{part}.jsonl") and _lines(output / f"{part}.jsonl") != count:
                    found[f"{part}.jsonl"] = UNKNOWN
        if "tokenizer_config.json" in found:
            found = _lacking_in_model(list(found)) | found
        if output == self.run / "model":
            found |= self._kept_weights()
        return {self._name(output / name): checksum for name, checksum in found.items()}

    def _kept_weights(self) -> dict[str, str]:
        """Returns the checksums of the checkpoint that model/ is a copy of, if it is still there."""
        with suppress(OSError, ValueError, LookupError):
            checkpoints = self.run / "checkpoints"
            newest = max(int(path.name.removeprefix("step-")) for path in checkpoints.glob("step-*"))
            if len((history := History.read(self.run / "metrics.jsonl")).rows) == newest:
                listed = read_json(checkpoints / f"step-{history.kept_step}" / FILE)
                return {name: value for name, value in listed.items() if any(map(Path(name).match, WEIGHT_FILES))}
        return {}


def described(damage: dict[str, str]) -> str:
    name, problem = next(iter(damage.items()))
    return f"{name} {problem}" + f", and {len(damage) - 1} more files are damaged" * (len(damage) > 1)


def users_files(folder: Path) -> list[Path]:
    """Returns the files anywhere in a stage's folder that Retort didn't write."""
    return [file for file in folder.rglob("*") if file.is_file() and not any(map(file.match, CHECKED + REWRITTEN))]


def _files(output: Path) -> list[Path]:
    inside = sorted(output.iterdir()) if output.is_dir() else [output]
    return [file for file in inside if file.is_file() and any(map(file.match, CHECKED))]


def _lacking_in_model(names: list[str]) -> dict[str, str]:
    kinds = {
        "*.safetensors": (".safetensors",),
        "tokenizer.json": ("tokenizer.json", ".model", "vocab.json"),
        "config.json": ("config.json",),
    }
    names = [name for name in names if name not in _TOKENIZER]
    return {name: UNKNOWN for name, endings in kinds.items() if not any(each.endswith(endings) for each in names)}


def _lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)


def _is_well_formed(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "np") as weights:
                return bool(weights.keys())
        if file.suffix == ".jsonl":
            with file.open("rb") as lines:
                return all(isinstance(json.loads(line), dict) for line in lines)
        if file.suffix == ".json":
            return isinstance(value := read_json(file), dict) and bool(value)
    except (ValueError, SafetensorError):
        return False
    with file.open("rb") as start:
        return bool(start.read(64).strip(b"\0"))
