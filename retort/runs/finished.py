"""finished.json: a command's result, shown again at once while nothing that it depends on has changed.

Nothing here loads torch. In any doubt the command runs in full, and its stages decide what to redo.
"""

import glob
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from retort import __version__
from retort.config.schema import Config, ModelSource, as_plain, is_url
from retort.errors import Exit, InputError
from retort.example import strings
from retort.io import bundled
from retort.io.console import console, say
from retort.io.files import digest, file_digest, read_json, write_json
from retort.io.sources import in_memory
from retort.io.users_code import names_a_function, source_files
from retort.runs.checksums import Checksums

FILE = "finished.json"
NOT_OUTPUTS = (FILE, ".lock", "wandb")


@dataclass(frozen=True)
class Finished:
    path: Path
    exit_code: Exit
    summary: str

    @staticmethod
    def find(config: Config) -> "Finished | None":
        """Returns the result of this same command, if its inputs and its folder are as it left them."""
        folders = [Path(config.out).expanduser()] if config.out else Path("runs").glob(f"{glob.escape(config.name)}-*")
        for folder in () if config.dry_run else folders:
            with suppress(OSError, ValueError, KeyError, TypeError):
                stored = read_json(folder / FILE)
                is_same = stored["config"] == _settings(config) and stored["outputs"] == _outputs(folder)
                if is_same and stored["inputs"] == inputs_of(config) and Checksums(folder).are_all_sound():
                    return Finished(folder, Exit(stored["exit_code"]), str(stored["summary"]))
        return None

    def save(self, config: Config, inputs: str) -> None:
        """`inputs` is from before the command read them, so that an edit during the run counts as a change."""
        state = {"config": _settings(config), "inputs": inputs, "outputs": _outputs(self.path)}
        write_json(self.path / FILE, state | {"exit_code": self.exit_code, "summary": self.summary})

    def show(self) -> Exit:
        say("run", f"{self.path} has finished, and nothing has changed since.")
        console.print(Text.from_ansi(self.summary), soft_wrap=True)
        return self.exit_code


def inputs_of(config: Config) -> str | None:
    """Returns a digest of every file, folder and hub model that the config names, or None if it can't tell them all."""
    gates = config.gates_and_filters
    files = [
        *config.data.path,
        *config.data.train_only,
        config.data.validation,
        config.data.test,
        config.cascade.file,
        *config.replay.path,
    ]
    files += [name for gate in gates for name in (gate.data, gate.labels) if name and name != "replay"]
    if any(":" in gate.metric for gate in gates) or not all(_matches(name) for name in files if isinstance(name, str)):
        return None  # a metric's code may import anything, and a data set on the hub may have changed
    models = [ModelSource(model=config.model.name, revision=config.model.revision), *config.other_models.values()]
    settings = {key: value for key, value in as_plain(config).items() if key not in ("out", "cache_dir")}
    with suppress(OSError, ValueError, InputError):
        named = {name: [file_digest(path) for path in _matches(name)] for name in set(strings(settings))}
        return digest([named, [_version(source) for source in models]])
    return None


def _settings(config: Config) -> str:
    return digest([__version__, as_plain(config)])


def _matches(name: str) -> list[Path]:
    """Any text in the config might name a file, so that a new key can't be overlooked."""
    with suppress(OSError, ValueError, RuntimeError):
        if (path := in_memory.get(name) or bundled.locate(name)).is_file():
            return [path]
        if glob.has_magic(name) and "." in path.name and "**" not in name:
            return [match for match in map(Path, sorted(glob.glob(str(path)))) if match.is_file()]  # noqa: PTH207
    return []


def _version(source: ModelSource) -> Any:
    name = source.model or ""
    if (source.url and not name) or is_url(name):
        raise ValueError("only the server knows which model it offers")
    if source.url:
        return name
    if names_a_function(name):
        return list(map(file_digest, source_files(Path(name.rpartition(":")[0]).expanduser()).values()))
    if (path := Path(name).expanduser()).exists():
        return [str(path.resolve()), *_listing(path)]
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", revision=source.revision)).parent.name


def _outputs(folder: Path) -> str:
    return digest(list(_listing(folder)))


def _listing(folder: Path, prefix: str = "") -> Iterator[tuple[str, int, int]]:
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.name in NOT_OUTPUTS:
            continue
        if path.is_dir():
            yield from _listing(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name, (status := path.stat()).st_size, status.st_ctime_ns
